package cuda_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/spec"
)

// A lateGuide is an alternatingGuide whose every third mask is not ready when it is first asked for.
type lateGuide struct {
	alternatingGuide
	wake     func()
	accepted int
	late     bool
}

func (g *lateGuide) Start(_ context.Context, wake func()) { g.wake = wake }

func (g *lateGuide) Mask(drafts []int32) (sample.Mask, bool) {
	if g.late {
		g.late = false
		g.wake()
		return nil, false
	}
	return g.alternatingGuide.Mask(drafts)
}

func (g *lateGuide) Accept(token int32) {
	g.alternatingGuide.Accept(token)
	g.accepted++
	g.late = g.accepted%3 == 0
}

// A gatherWatcher counts the answers that steps which gather keys get from their MaskSource.
type gatherWatcher struct {
	unclosed
	firstRank *cuda.Executor
	depth     int

	given, givenAfterDrafts, withheld int
}

func (w *gatherWatcher) Depth() int { return w.depth }

func (w *gatherWatcher) Submit(b *graph.Batch, masks backend.MaskSource) {
	w.Executor.Submit(b, watchedMasks{masks, w})
}

type watchedMasks struct {
	backend.MaskSource
	*gatherWatcher
}

func (m watchedMasks) Mask(seq int, drafts []int32) (sample.Mask, bool) {
	mask, ok := m.MaskSource.Mask(seq, drafts)
	_, share := m.firstRank.GatheredRows()
	switch {
	case share == 0:
	case ok && len(drafts) == 0:
		m.given++
	case ok:
		m.givenAfterDrafts++
	case len(drafts) == 0:
		m.withheld++
	}
	return mask, ok
}

// A long prompt is prefilled in chunks beside two guided replies. The sparse indexer's pools are PerSequence state,
// which a withheld row must leave alone.
func TestDeferredMasksChangeNoReplyInStepsThatGatherKeys(t *testing.T) {
	c := sensitiveGatherCase
	count := cudatest.Counter(t)
	t.Setenv("EMULATOR_GPUS", fmt.Sprint(c.layout.Ranks))
	p := c.program()
	p.RecordSelfDrafter()
	programs, err := parallel.Split(p, c.layout)
	must(t, err)
	ranks, err := cuda.OpenRanks(0, c.layout.Ranks)
	must(t, err)
	defer ranks.Close()
	limits := backend.Limits{Rows: 24, Outputs: 9, SpecRows: 9, Slots: 3, Pages: 400, Context: 144, Cache: c.cache}
	e, err := ranks.Compile(programs, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 2))}, time.Minute)
	must(t, err)
	defer e.Close()

	run := func(depth int, drafts *spec.Config) (replies [][]engine.Token, w *gatherWatcher) {
		w = &gatherWatcher{unclosed: unclosed{e}, firstRank: ranks.Executors[0], depth: depth}
		rng := rand.New(rand.NewPCG(1, 1))
		var requests []engine.Request
		for i, length := range []int{2, 5, 120} {
			r := engine.Request{MaxTokens: 1, Sampling: sample.Params{Temperature: 1, Seed: uint64(i)}, Logprobs: true}
			for range length {
				r.Prompt = append(r.Prompt, rng.Int32N(int32(p.Vocab())))
			}
			if length < limits.Rows {
				r.MaxTokens = 10
				r.Guide = &lateGuide{alternatingGuide: alternatingGuide{onMask: func() {}}}
			}
			requests = append(requests, r)
		}
		t.Run("serving", func(t *testing.T) {
			config := engine.Config{Program: p, Limits: limits, MaxLen: limits.Context, Speculation: drafts}
			for _, reply := range enginetest.Generate(t, enginetest.Start(t, w, config), requests...) {
				replies = append(replies, reply.Tokens)
			}
		})
		return replies, w
	}
	misuses := count("NCCL misuses")
	got, w := run(2, &spec.Config{Depth: 1})
	if w.given == 0 || w.givenAfterDrafts == 0 || w.withheld == 0 {
		t.Errorf("steps that gathered keys got %d deferred masks and %d for drafts, and withheld %d rows",
			w.given, w.givenAfterDrafts, w.withheld)
	}
	if n := count("NCCL misuses") - misuses; n > 0 {
		t.Errorf("NCCL was misused %d times", n)
	}
	for _, rank := range ranks.Executors {
		rank.StopGatheringKeys()
	}
	if want, _ := run(1, nil); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
