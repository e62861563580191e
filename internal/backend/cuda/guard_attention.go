package cuda

import (
	"math"
	"math/rand/v2"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file stages the guard's trials for attention.

// trialSeqs is the most sequences in a trial.
const trialSeqs = 5

// poisonPage stands in the page tables wherever a sequence has no page that it may read.
const poisonPage = 0

// A trialSeq is a sequence of a trial, with its page table.
type trialSeq struct {
	tiledSeq
	pages []int32
}

// newTrialSeqs returns a chunk on a long context, a few rows each of two sequences with a common prefix, a single row,
// and a fresh prompt. No context ends with its page. The variants split different contexts into partials.
func newTrialSeqs(allRows, longest, variant int) (seqs []trialSeq) {
	leads := [trialsPerBucket][2]int{{math.MaxInt, 1}, {2, math.MaxInt}}[variant]
	room := allRows
	add := func(rows, context, lead int) {
		context = min(context, longest)
		if context%graph.PageTokens == 0 {
			context -= 3
		}
		rows = min(rows, room, context)
		if rows > 0 {
			seqs = append(seqs, trialSeq{tiledSeq: tiledSeq{slot: len(seqs), firstRow: allRows - room, rows: rows,
				context: context, lead: lead}})
			room -= rows
		}
	}
	add(allRows/2|1, longest-5, leads[0])
	add(2, graph.SpanTokens+37, 1)
	add(3, graph.SpanTokens+71, 1)
	add(1, longest/2+9, leads[1])
	add(room, room, leads[1])
	return seqs
}

// givePages deals the pages at random, and poisons the tokens past each context. Only the pages that it deals hold
// numbers. The second and third sequences share their first span.
func (a *attentionLaunch) givePages(pr *prober, seqs []trialSeq) {
	const sharedPages = graph.SpanTokens / graph.PageTokens
	entries := graph.PageTokens / a.shards
	pages := a.cache
	pages.width *= entries
	pr.poison(region{pages, pr.limits.Pages})
	random := probeInputs[pages.format]
	random.Seed = pr.rng.Uint64()
	randomize(pr.scratch, pages.from(poisonPage+1), pr.limits.Pages-1, random)

	free := pr.rng.Perm(pr.limits.Pages - 1)
	for i := range seqs {
		seq := &seqs[i]
		seq.pages = slices.Repeat([]int32{poisonPage}, pr.tablePages)
		used := ceilDiv(seq.context, graph.PageTokens)
		for n := a.FirstKey(seq.context-seq.rows) / graph.PageTokens; n < used; n++ {
			seq.pages[n] = int32(poisonPage + 1 + free[0])
			free = free[1:]
		}
		seq.settled = seq.pages[:(seq.context-seq.rows)/graph.PageTokens]
		if i == 2 && a.Window == 0 && min(len(seq.settled), len(seqs[1].settled)) >= sharedPages {
			copy(seq.pages, seqs[1].pages[:sharedPages])
		}

		// A page is [KV head][keys, values][entry][column].
		entry := view{buffer: pages.buffer, offset: pages.from(int(seq.pages[used-1])).offset,
			stride: padded(a.HeadDim), format: pages.format}
		written := ceilDiv(seq.context-(used-1)*graph.PageTokens, a.shards)
		for part := range a.cache.width / entry.stride {
			pr.poison(region{entry.from(part*entries + written), entries - written})
		}
	}
}

// listTokens fills a sparse row's list, given the length of its sequence up to that row. The tokens are spread over the
// context, and the unused part of the list points past it. One rank's share of a list has any length, even none.
func (a *attentionLaunch) listTokens(rng *rand.Rand, list []float32, length, context int) {
	held := ceilDiv(length, a.shards)
	count := min(length/a.poolTokens, a.topK)*a.poolTokens + length%a.poolTokens
	if a.shards > 1 {
		most := a.maxContext(length)
		count = []int{0, most, rng.IntN(most + 1), rng.IntN(most + 1)}[rng.IntN(4)]
	}
	for i := range list {
		list[i] = float32(ceilDiv(context, a.shards) * a.shards)
		if i < count {
			list[i] = float32(((i+1)*held/count - 1) * a.shards)
		}
	}
	if a.shards > 1 {
		list[len(list)-1] = float32(count)
	}
}

// stageTrial ignores the bucket, since an attention kernel serves them all.
func (a *attentionLaunch) stageTrial(pr *prober, _, variant int) *trial {
	seqs := newTrialSeqs(liveRows(pr.limits.Rows, variant), pr.limits.Context, variant)
	a.givePages(pr, seqs)
	var rows []kernel.Row
	for _, seq := range seqs {
		for r := range seq.rows {
			rows = append(rows, kernel.Row{Slot: int32(seq.slot), Offset: int32(r)})
		}
	}
	t := &trial{rows: len(rows), seqs: seqs}
	for _, input := range []view{a.queries, a.ropeQueries, a.angles} {
		pr.fillLive(input, t.rows)
	}
	if a.Sparse {
		delete(pr.filled, a.tokenLists)
		pr.fillIndices(a.tokenLists, t.rows, func(row int, list []float32) {
			seq := seqs[rows[row].Slot]
			a.listTokens(pr.rng, list, seq.context-seq.rows+int(rows[row].Offset)+1, seq.context)
		})
	}
	pr.setRows(t.rows)
	pr.upload(func(f *frame) {
		patch(f, pr.rows, 0, rows...)
		for _, seq := range seqs {
			slot := kernel.Slot{Computed: int32(seq.context - seq.rows), Length: int32(seq.context)}
			patch(f, pr.slots, seq.slot, slot)
			if a.tableAt > 0 {
				patch(f, pr.pages, seq.slot*pr.slotPages, make([]int32, pr.tablePages)...) // all poisonPage
			}
			patch(f, pr.pages, seq.slot*pr.slotPages+a.tableAt, seq.pages...)
		}
	})
	return t
}

// prepareTrial lays out the tiles. Its work includes the merge, and the used partials are not compared, because the
// tile height decides whether a row gets a partial for a span that lies after it.
func (a *attentionLaunch) prepareTrial(pr *prober, t *trial, k attentionKernel) (work func()) {
	g := a.group
	// With a shuffle, sequences share tiles whether or not that pays. Every lead is given, so nothing is random.
	how := tiling{only: a.list, shuffle: pr.rng}
	how.heights[a.list] = k.tileHeight()
	how.blocks[a.list] = k.residentBlocks(a.card, a.attentionShape)
	for _, seq := range t.seqs {
		g.addSeq(seq.tiledSeq)
	}
	g.layOut(how)

	// The partials that follow the used ones must stay poison. They are taken in pairs, which checksum.cu can read.
	partials := view{buffer: g.partials, stride: a.partialFloats(), format: arith.F32}
	used := ceilDiv(g.usedPartials, 2) * 2
	spare := max(0, min(g.maxPartials-used, 16)/2*2)
	t.poisoned = []region{{a.out, pr.limits.Rows}, {partials, min(used+spare, g.maxPartials)}}
	t.compared = []region{{a.out, pr.limits.Rows}, {partials.from(used), spare}}
	pr.upload(g.upload)
	return func() {
		a.run(pr.scratch, k, t.rows)
		if !a.Sparse {
			pr.scratch.launch(a.mergeKernel(), driver.Grid{8 * a.card.SMs, 1},
				a.step, g.work, g.partials, a.Heads, a.out, a.sinks)
		}
	}
}

func (s attentionShape) mergeKernel() kernel.Spec {
	return kernel.Spec{Name: "paged_attention_merge", Macros: s.macros()}
}
