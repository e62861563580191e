package cuda_test

import (
	"context"
	"math/rand/v2"
	"reflect"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/sample"
	"lathe/internal/spec"
)

// An alternatingGuide allows odd tokens after an even one, and even tokens after an odd one.
type alternatingGuide struct {
	last   int32
	onMask func()
}

func (g *alternatingGuide) Mask(drafts []int32) (sample.Mask, bool) {
	g.onMask()
	last := g.last
	for _, draft := range drafts {
		if draft%2 == last%2 {
			return nil, false
		}
		last = draft
	}
	mask := sample.NewMask(small.Vocab, nil)
	for token := 1 - last%2; int(token) < small.Vocab; token += 2 {
		mask.Set(token, true)
	}
	return mask, true
}

func (g *alternatingGuide) Accept(token int32)          { g.last = token }
func (*alternatingGuide) Validate(drafts []int32) int   { return len(drafts) }
func (*alternatingGuide) Forced() []int32               { return nil }
func (*alternatingGuide) Start(context.Context, func()) {}
func (*alternatingGuide) Err() error                    { return nil }

// A maskWatcher notes what the device has been given, and what it has finished, whenever a mask is made. The emulator
// runs queued work only when the host waits for it, so finished work is work that the host has waited for.
type maskWatcher struct {
	*cuda.Executor
	depth    int
	replays  func() int32
	inFlight int
	// These describe the last batch, if it was queued behind unfinished work.
	queuedReplays int32
	finished      func() bool

	// overlapped counts the masks made while their step's layers were queued and unfinished, and stalled the others.
	overlapped, stalled int
}

func (w *maskWatcher) Depth() int { return w.depth }

func (w *maskWatcher) Submit(b *graph.Batch, masks backend.MaskSource) {
	before := w.replays()
	earlierFinished := w.MarkQueue()
	w.Executor.Submit(b, masks)
	w.finished = nil
	if w.inFlight > 0 && !earlierFinished() {
		w.queuedReplays = w.replays() - before
		w.finished = w.MarkQueue()
	}
	w.inFlight++
}

func (w *maskWatcher) Wait(result *graph.BatchResult) error {
	w.inFlight--
	return w.Executor.Wait(result)
}

func (w *maskWatcher) onMask() {
	if w.finished != nil && w.queuedReplays > 0 && !w.finished() {
		w.overlapped++
	} else {
		w.stalled++
	}
}

func TestMasksAreMadeWhileTheLayersRun(t *testing.T) {
	const tokens = 12
	count := cudatest.Counter(t)
	limits := backend.Limits{Rows: 8, Outputs: 8, SpecRows: 8, Slots: 2, Pages: 8}
	p := small.WithDrafter(true)
	e, err := open(t).Compile(p, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))})
	must(t, err)
	defer e.Close()

	run := func(depth int, drafts *spec.Config) (replies [][]engine.Token, w *maskWatcher) {
		w = &maskWatcher{Executor: e, depth: depth, replays: func() int32 { return count("replays") }}
		t.Run("serving", func(t *testing.T) {
			config := engine.Config{Program: p, Limits: limits, MaxLen: 64, Speculation: drafts}
			noisy := sample.Params{Temperature: 1, Seed: 1}
			running := enginetest.Start(t, unclosed{w}, config)
			for _, reply := range enginetest.Generate(t, running,
				engine.Request{Prompt: []int32{1}, MaxTokens: tokens, Sampling: noisy, Logprobs: true,
					Guide: &alternatingGuide{onMask: w.onMask}},
				engine.Request{Prompt: []int32{2}, MaxTokens: tokens, Sampling: noisy, Logprobs: true}) {
				replies = append(replies, reply.Tokens)
			}
			if drafts != nil && running.Stats().Drafts.Accepted == 0 {
				t.Error("no draft was accepted")
			}
		})
		return replies, w
	}
	want, _ := run(1, nil)
	for name, drafts := range map[string]*spec.Config{"no drafts": nil, "device drafts": {Depth: 2}} {
		got, w := run(2, drafts)
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
		// The first token's mask is in its batch. With drafts, the last tokens may not be planned ahead, because the
		// drafts in flight could reach the limit.
		allowed := 1
		if drafts != nil {
			allowed += 2 * drafts.Depth
		}
		if w.stalled > allowed || w.overlapped < tokens-allowed {
			t.Errorf("%s: %d masks were made while the layers ran, and %d were not", name, w.overlapped, w.stalled)
		}
	}
}

// An unclosed executor outlives its engine.
type unclosed struct{ backend.Executor }

func (unclosed) Close() {}
