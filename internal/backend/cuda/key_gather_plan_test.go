package cuda

import (
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/parallel"
)

// A sizedSeq is a sequence's rows in a step, and its length with them.
type sizedSeq struct{ rows, context int }

// stageSizes stages a step without a device, and returns its rows.
func stageSizes(p *plan, seqs ...sizedSeq) int {
	var t tables
	for slot, seq := range seqs {
		t.seqs = append(t.seqs, kernel.Seq{Slot: int32(slot), FirstRow: int32(len(t.rows)), Rows: int32(seq.rows)})
		t.rows = append(t.rows, slices.Repeat([]kernel.Row{{Slot: int32(slot)}}, seq.rows)...)
	}
	p.gather.stage(p, &t, func(i int) (int, []int32) { return seqs[i].context, make([]int32, p.tablePages) })
	return len(t.rows)
}

func planShardedGLM(t *testing.T) *plan {
	return planOnH200(t, "glm-5.3", "", parallel.Layout{Ranks: 8},
		backend.Limits{Rows: 4096, Outputs: 256, SpecRows: 256, Slots: 64, Pages: 100000, Context: 1 << 20}, Options{})
}

func TestTheBytesThatARankSendsForALongGLMPrefill(t *testing.T) {
	const layers, indexers, context = 78, 21, 100000
	p := planShardedGLM(t)
	rows := stageSizes(p, sizedSeq{4096, context})
	body := p.passes[graph.TargetPass].body
	// sent adds up the tasks that change when keys are gathered. The indexer's are just ahead of the global top-k.
	sent := func(gathering bool) (attention, indexer int) {
		for i, own := range body {
			if own.gathering == nil {
				continue
			}
			if gathering {
				own = &task{issue: func(q *queue, _ int) { body[i].gathering(q) }}
			}
			if bytes := countLaunches(h200, []*task{own}, rows).sentBytes; body[i+1].name == "global top-k" {
				indexer += bytes
			} else {
				attention += bytes
			}
		}
		return attention, indexer
	}
	attention, indexer := sent(false)
	gatheredAttention, gatheredIndexer := sent(true)
	t.Logf("MB for a layer's attention: %.1f, or %.1f with keys gathered; for an indexer: %.1f, or %.1f",
		float64(attention)/layers/1e6, float64(gatheredAttention)/layers/1e6,
		float64(indexer)/indexers/1e6, float64(gatheredIndexer)/indexers/1e6)

	// Seven other ranks each have eight heads, an eighth of the keys, and an eighth of the rows.
	if attention != layers*7*rows*8*(2*576+4*514) || indexer != indexers*7*rows*2*4*2048 ||
		gatheredAttention != layers*7*(rows/8*8*2*(576+512)+context/8*2*576) || gatheredIndexer != indexer/8 {
		t.Error("the plan sends other bytes than the model's sizes imply")
	}
	rule := p.gather.rule.Step(p.limits.Cache)
	rule.Offer(rows, context)
	if saved := attention + indexer - gatheredAttention - gatheredIndexer; rule.Saving() != saved {
		t.Errorf("the plan saves %d bytes, and the rule expects %d", saved, rule.Saving())
	}
}

func TestKeysAreGatheredWhereThatSendsFewerBytes(t *testing.T) {
	p := planShardedGLM(t)
	decode := sizedSeq{4, 100000}
	for _, c := range []struct {
		name                  string
		seqs                  []sizedSeq
		common, share, tokens int
	}{
		{"decodes", slices.Repeat([]sizedSeq{decode}, 64), 0, 0, 0},
		{"a short turn on a long context", []sizedSeq{{500, 100000}}, 0, 0, 0},
		{"a prompt too short to do without a CUDA graph", []sizedSeq{{200, 200}}, 0, 0, 0},
		{"a prefill among decodes", []sizedSeq{decode, {4003, 262144}, decode}, 11, 500, 262144},
		{"two prefills", []sizedSeq{{2000, 2000}, decode, {2000, 48000}}, 4, 500, 50000},
		{"keys that do not fit", []sizedSeq{{4096, 500000}}, 0, 0, 0},
		{"keys of which some fit", []sizedSeq{{2048, 240000}, {2048, 240000}}, 2048, 256, 240000},
	} {
		stageSizes(p, c.seqs...)
		common, share := p.gather.counts()
		tokens := len(p.gather.pages) * graph.PageTokens
		if common != c.common || share != c.share || share > 0 && tokens != c.tokens {
			t.Errorf("%s: %d common rows, a share of %d, and %d tokens", c.name, common, share, tokens)
		}
	}
	if unmerged := 4096 * 64 * 4 * 514; p.collectives.inbox.size != unmerged {
		t.Errorf("the keys grew the inbox from %d bytes to %d", unmerged, p.collectives.inbox.size)
	}
}
