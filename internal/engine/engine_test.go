package engine_test

import (
	"context"
	"errors"
	"iter"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/sample"
	"lathe/internal/spec"
)

const vocab = 100

// A gated executor finishes one step for each nil that is sent to its gate, and fails with any other value.
type gated struct {
	backend.Executor
	gate chan error
}

func (g gated) Wait(result *graph.BatchResult) error {
	if err := <-g.gate; err != nil {
		return err
	}
	return g.Executor.Wait(result)
}

var shape = conformance.Shape{Vocab: vocab, Hidden: 64, MLP: 96, Heads: 4, KVHeads: 2, Dim: 32, Rotary: 16}

func compile(t *testing.T, slots, threads int) (backend.Executor, engine.Config) {
	return compileProgram(t, shape.Program(), slots, threads)
}

func compileProgram(t *testing.T, program *graph.Program, slots, threads int) (backend.Executor, engine.Config) {
	c := engine.Config{
		Program:       program,
		Limits:        backend.Limits{Rows: 32, Outputs: 8, SpecRows: 8, Slots: slots, Pages: 200},
		MaxLen:        800,
		PrefixCaching: true,
	}
	return compileConfig(t, c, threads), c
}

func compileConfig(t *testing.T, c engine.Config, threads int) backend.Executor {
	executor, err := cpu.Compile(c.Program, c.Limits, cpu.Options{Threads: threads, ISA: kernel.Available()[0]})
	if err != nil {
		t.Fatal(err)
	}
	return executor
}

func start(t *testing.T) *engine.Engine {
	executor, c := compile(t, 4, 2)
	return enginetest.Start(t, executor, c)
}

func ids(tokens []engine.Token) (ids []int32) {
	for _, token := range tokens {
		ids = append(ids, token.ID)
	}
	return ids
}

func TestDecodeStepAllocatesNothing(t *testing.T) {
	windowed := shape
	windowed.Window = 20
	for name, program := range map[string]*graph.Program{
		"plain":          shape.Program(),
		"self-drafter":   shape.WithDrafter(false),
		"MTP head":       shape.WithDrafter(true),
		"sliding window": windowed.Program(),
	} {
		t.Run(name, func(t *testing.T) { decodeAllocatesNothing(t, program, false) })
	}
	t.Run("deferred masks", func(t *testing.T) { decodeAllocatesNothing(t, shape.WithDrafter(true), true) })
}

// A pipelined executor keeps two steps in flight, as a GPU does.
type pipelined struct{ backend.Executor }

func (pipelined) Depth() int { return 2 }

// A fixedGuide has the same mask for every token.
type fixedGuide struct{ mask sample.Mask }

func (g fixedGuide) Mask([]int32) (sample.Mask, bool) { return g.mask, true }
func (fixedGuide) Validate(drafts []int32) int        { return len(drafts) }
func (fixedGuide) Accept(int32)                       {}
func (fixedGuide) Forced() []int32                    { return nil }
func (fixedGuide) Start(context.Context, func())      {}
func (fixedGuide) Err() error                         { return nil }

func decodeAllocatesNothing(t *testing.T, program *graph.Program, defersMasks bool) {
	executor, c := compileProgram(t, program, 4, 2)
	defer executor.Close()
	if defersMasks {
		executor = pipelined{executor}
	}
	if len(program.Drafters) > 0 {
		c.Speculation = &spec.Config{Suffix: true, FlopsPerByte: 100}
	}
	e := engine.New(executor, c)
	for i, p := range []sample.Params{
		{},
		{Temperature: 1},
		{Temperature: 0.7, TopK: 20, TopP: 0.8, MinP: 0.01},
		{Temperature: 1, RepetitionPenalty: 1.1, PresencePenalty: 1, Bias: []sample.Bias{{Token: 1, Value: 1}}},
	} {
		r := engine.Request{
			Prompt:      []int32{int32(i), 7},
			MaxTokens:   700,
			Sampling:    p,
			Logprobs:    i > 1,
			TopLogprobs: 5,
			Allowed:     []int32{1, 2, 3}[:i],
		}
		if defersMasks && i > 1 {
			r.Guide = fixedGuide{sample.NewMask(vocab, r.Allowed)}
			r.Allowed = nil
		}
		if _, err := e.Submit(t.Context(), r); err != nil {
			t.Fatal(err)
		}
	}
	// Each run crosses a page boundary. AllocsPerRun does not count its first run, which admits the requests.
	run := func() {
		for range graph.PageTokens + 1 {
			e.StepAndDiscard()
		}
	}
	allocations := testing.AllocsPerRun(3, run)
	if allocations > 0 { // the count is the whole process's, and the runtime allocates as it starts a thread
		allocations = testing.AllocsPerRun(3, run)
	}
	stats := e.Stats()
	if allocations != 0 || stats.Running != 4 {
		t.Errorf("%v allocations, with %d requests running", allocations, stats.Running)
	}
	if hasDrafter := len(program.Drafters) > 0; (stats.Drafts.Tokens > 0) != hasDrafter {
		t.Errorf("%d drafts were verified; the program has a drafter: %v", stats.Drafts.Tokens, hasDrafter)
	}
}

func TestRepliesEndAtTheirLimitOrAtAStopToken(t *testing.T) {
	e := start(t)
	r := engine.Request{Prompt: []int32{5, 6, 7}, MaxTokens: 12, Sampling: sample.Params{Temperature: 1}}
	full := enginetest.Generate(t, e, r)[0]
	if len(full.Tokens) != 12 || full.Finish != engine.FinishLength || full.Started.IsZero() {
		t.Fatalf("without a stop token, got %+v", full)
	}

	stopToken := full.Tokens[4].ID
	r.Sampling.StopTokens = []int32{stopToken}
	upToStop := ids(full.Tokens)[:slices.Index(ids(full.Tokens), stopToken)+1]
	stopped := enginetest.Generate(t, e, r)[0]
	if !slices.Equal(ids(stopped.Tokens), upToStop) || stopped.Finish != engine.FinishStop || stopped.Cached != 2 {
		t.Errorf("with a stop token, got %+v", stopped)
	}

	r.Sampling.MinTokens = 6
	r.Allowed = []int32{stopToken, 99}
	if got := ids(enginetest.Generate(t, e, r)[0].Tokens); !slices.Equal(got[:6], slices.Repeat([]int32{99}, 6)) {
		t.Errorf("with MinTokens, got %v", got)
	}

	for score, want := range map[bool][]int32{false: nil, true: {6, 7}} {
		got := enginetest.Generate(t, e, engine.Request{Prompt: r.Prompt, ScorePrompt: score})[0]
		if !slices.Equal(ids(got.Prompt), want) || len(got.Tokens) > 0 || got.Finish != engine.FinishLength {
			t.Errorf("with no reply, got %+v", got)
		}
	}
}

func TestBadRequestsFailWithoutHarmingOthers(t *testing.T) {
	e := start(t)
	one := []int32{1}
	for _, r := range []engine.Request{
		{MaxTokens: 1},
		{Prompt: one, MaxTokens: 800},
		{Prompt: one, MaxTokens: math.MaxInt},
		{Prompt: one, MaxTokens: -1},
		{Prompt: []int32{vocab}},
		{Prompt: one, Allowed: []int32{-1}},
		{Prompt: one, LogprobTokens: []int32{0}},
		{Prompt: one, LogprobTokens: []int32{vocab}, TopLogprobs: 1},
		{Prompt: one, ScorePrompt: true, ScoreStart: 1},
		{Prompt: one, TopLogprobs: sample.MaxTopLogprobs + 1},
		{Prompt: one, Sampling: sample.Params{StopTokens: []int32{vocab}}},
		{Prompt: one, Sampling: sample.Params{Bias: []sample.Bias{{Token: vocab}}}},
		{Prompt: one, Sampling: sample.Params{Temperature: float32(math.NaN())}},
		{Prompt: one, Sampling: sample.Params{MinP: 2}},
	} {
		if _, err := e.Submit(t.Context(), r); !errors.Is(err, engine.ErrInvalid) {
			t.Errorf("%+v gave %v", r, err)
		}
	}

	impossible, err := e.Submit(t.Context(), engine.Request{
		Prompt:    one,
		MaxTokens: 5,
		Allowed:   one,
		Sampling:  sample.Params{StopTokens: one, MinTokens: 1},
	})
	if err != nil {
		t.Fatal(err)
	}
	if got := enginetest.Generate(t, e, engine.Request{Prompt: one, MaxTokens: 799})[0]; len(got.Tokens) != 799 {
		t.Errorf("the concurrent request got %d tokens", len(got.Tokens))
	}
	for u, err := range impossible {
		if err == nil {
			t.Errorf("a request that excludes every token got %+v", u)
		}
	}
}

func TestCancellationFreesEverything(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		executor, c := compile(t, 2, 1)
		gate := make(chan error)
		e := enginetest.Start(t, gated{executor, gate}, c)
		ctx, cancel := context.WithCancel(t.Context())
		// The first request decodes, and its reader will stop reading. The second is in its prefill and the third
		// waits. Those two are never read, and their context will be cancelled.
		decoding, _ := e.Submit(t.Context(), engine.Request{Prompt: []int32{1}, MaxTokens: 500})
		for range 2 {
			if _, err := e.Submit(ctx, engine.Request{Prompt: make([]int32, 500), MaxTokens: 1}); err != nil {
				t.Fatal(err)
			}
		}
		gate <- nil
		gate <- nil
		synctest.Wait()
		if s := e.Stats(); s.Running != 2 || s.Waiting != 1 || s.HeldPages == 0 {
			t.Fatalf("before the cancellations: %+v", s)
		}

		cancel()
		decoding(func(engine.Update, error) bool { return false })
		synctest.Wait()
		gate <- nil             // the step under way
		time.Sleep(time.Second) // pages stay pinned for a moment, in case their conversation returns
		synctest.Wait()
		if s := e.Stats(); s.Running+s.Waiting+s.HeldPages != 0 {
			t.Errorf("after the cancellations: %+v", s)
		}
	})
}

func TestDeviceFaultReachesEveryRequest(t *testing.T) {
	executor, c := compile(t, 1, 1)
	defer executor.Close()
	fault := errors.New("fault")
	gate := make(chan error, 2)
	gate <- nil
	gate <- fault
	e := engine.New(gated{executor, gate}, c)
	r := engine.Request{Prompt: []int32{1}, MaxTokens: 9}
	running, _ := e.Submit(t.Context(), r)
	waiting, _ := e.Submit(t.Context(), r)

	lastError := func(stream iter.Seq2[engine.Update, error]) (last error) {
		for _, err := range stream {
			last = err
		}
		return last
	}
	runErr := e.Run(t.Context())
	_, submitErr := e.Submit(t.Context(), r)
	for name, err := range map[string]error{
		"Run":                 runErr,
		"a later Submit":      submitErr,
		"Err":                 e.Err(),
		"the running request": lastError(running),
		"the waiting request": lastError(waiting),
	} {
		if !errors.Is(err, fault) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestSaltsAreIsolatedAndEndedRequestsForgotten(t *testing.T) {
	executor, c := compile(t, 1, 1)
	defer executor.Close()
	e := engine.New(executor, c)
	for _, salt := range []string{"a", "b", "a"} {
		r := engine.Request{Prompt: make([]int32, 20), MaxTokens: 1, Salt: salt}
		if _, err := e.Submit(t.Context(), r); err != nil {
			t.Fatal(err)
		}
		if open := e.StepAndDiscard(); open != 0 {
			t.Errorf("%d streams outlive their requests", open)
		}
	}
	if hits := e.Stats().PrefixHits; hits != 19 {
		t.Errorf("%d tokens were reused, want the third request's 19", hits)
	}
}

func TestAHungStepFailsRequestsUntilItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		executor, c := compile(t, 4, 1)
		c.StepTimeout = time.Minute
		gate := make(chan error)
		e := enginetest.Start(t, gated{executor, gate}, c)
		r := engine.Request{Prompt: []int32{1, 2, 3}, MaxTokens: 2}
		time.Sleep(time.Hour)
		if err := e.Err(); err != nil {
			t.Fatalf("an idle engine reports %v", err)
		}

		began := time.Now()
		stream, _ := e.Submit(t.Context(), r)
		for _, err := range stream {
			waited := time.Since(began)
			if !errors.Is(err, engine.ErrHung) || waited < time.Minute || waited > 70*time.Second {
				t.Errorf("got %v after %v", err, waited)
			}
		}
		if _, err := e.Submit(t.Context(), r); !errors.Is(err, engine.ErrHung) || !errors.Is(e.Err(), engine.ErrHung) {
			t.Errorf("while it hangs, got %v and %v", err, e.Err())
		}

		close(gate)
		time.Sleep(time.Minute)
		if got := enginetest.Generate(t, e, r)[0]; len(got.Tokens) != 2 || e.Err() != nil {
			t.Errorf("afterwards, got %+v and %v", got, e.Err())
		}
		if s := e.Stats(); s.Steps[0] != 2 || s.Steps[2] != 1 || s.StepTokens != 5 {
			t.Errorf("steps of %v tokens, %d in all", s.Steps[:3], s.StepTokens)
		}
	})
}
