package model_test

import (
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/spec"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// draftModelCases have each kind of state: a KV cache, windows, recurrent state, and a sparse indexer's pools.
var draftModelCases = []string{"qwen2", "ministral", "qwen3_5_moe", "glm5_next"}

func tinyModel(t *testing.T, name string) *model.Model {
	return must(open(t, filepath.Join("testdata", name)))
}

// draftingRun answers some requests twice, so that the second round starts from cached pages. It checks the replies
// against those of the plain model, and returns the counts of drafts.
func draftingRun(t *testing.T, s setup, m, plain *model.Model, text []int32) spec.Counts {
	var requests []engine.Request
	for i := range 3 {
		requests = append(requests, engine.Request{Prompt: text[i:][:5+17*i], MaxTokens: 14 + i, Logprobs: true,
			Sampling: sample.Params{FrequencyPenalty: 0.1}})
	}
	s.rows, s.pages, s.states = 40, 40, 12
	drafts := s.drafts
	s.drafts = nil
	want := enginetest.Generate(t, s.start(t, plain), requests...)
	s.drafts = drafts
	s.reuse = true
	e := s.start(t, m)
	for range 2 {
		for i, got := range enginetest.Generate(t, e, requests...) {
			if !reflect.DeepEqual(got.Tokens, want[i].Tokens) {
				t.Errorf("request %d differs from its plain run", i)
			}
		}
	}
	return e.Stats().Drafts
}

// A draft model that equals its target is always right, but only if its own KV cache and state are.
func TestACopyOfTheTargetAsItsDraftModelIsAlwaysAccepted(t *testing.T) {
	eachOf(t, draftModelCases, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		name := filepath.Base(t.Name())
		run := func(t *testing.T, s setup) {
			m := tinyModel(t, name)
			m.Program.RecordDraftModel(tinyModel(t, name).Program)
			s.drafts = &spec.Config{Depth: 3, FlopsPerByte: 50}
			counts := draftingRun(t, s, m, plain, text.Tokens)
			if counts.Tokens < 40 || counts.Accepted < counts.Tokens {
				t.Errorf("%d of %d drafts were accepted", counts.Accepted, counts.Tokens)
			}
		}
		t.Run("cpu", func(t *testing.T) { run(t, setup{threads: 2}) })
		t.Run("two ranks", func(t *testing.T) {
			run(t, setup{threads: 1, layout: parallel.Layout{Ranks: 2}, planAhead: true})
		})
		if name != "qwen2" && !testenv.Long() {
			return
		}
		t.Run("cuda", func(t *testing.T) {
			cudatest.EmulateQuickly(t)
			gpu := must(cuda.Open())
			t.Cleanup(gpu.Close)
			run(t, setup{gpu: gpu})
		})
	})
}

// The self-drafter is exact here, and the draft model has 4 bits. So the target accepts every draft, but only if the
// self-drafter has replaced every wrong guess.
func TestACascadeMakesTheSelfDraftersDrafts(t *testing.T) {
	eachOf(t, draftModelCases, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		name := filepath.Base(t.Name())
		m := tinyModel(t, name)
		m.Program.RecordDraftModel(tinyModel(t, name).Program)
		selfdraft.QuantizeDrafter(m.Program)
		m.Program.RecordSelfDrafter()
		s := setup{threads: 2, drafts: &spec.Config{Depth: 6, FlopsPerByte: 50}}
		if alone := draftingRun(t, s, m, plain, text.Tokens); alone.Accepted == alone.Tokens {
			t.Fatal("the draft model made no wrong guess")
		}
		slices.Reverse(m.Program.Drafters) // a fixed depth uses the first drafter
		if counts := draftingRun(t, s, m, plain, text.Tokens); counts.Tokens < 40 || counts.Accepted < counts.Tokens {
			t.Errorf("%d of %d drafts were accepted", counts.Accepted, counts.Tokens)
		}
	})
}

func TestStepsThatChangeDraftersChangeNoReply(t *testing.T) {
	eachOf(t, []string{"qwen3_5_moe"}, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		name := filepath.Base(t.Name())
		for _, kind := range []graph.DrafterKind{graph.DraftModel, graph.MTPHead} {
			run := func(t *testing.T, s setup) {
				m := withMTP(t, name)
				m.Program.RecordDraftModel(tinyModel(t, name).Program)
				if m.Program.Drafters[0].Kind != kind {
					slices.Reverse(m.Program.Drafters)
				}
				s.drafts = &spec.Config{FlopsPerByte: 5000, Suffix: true}
				if counts := draftingRun(t, s, m, plain, text.Tokens); counts.Tokens == 0 {
					t.Error("nothing was drafted")
				}
			}
			t.Run(fmt.Sprint("cpu/", kind), func(t *testing.T) { run(t, setup{threads: 2, planAhead: true}) })
			if testenv.Long() {
				t.Run(fmt.Sprint("cuda/", kind), func(t *testing.T) {
					cudatest.EmulateQuickly(t)
					gpu := must(cuda.Open())
					t.Cleanup(gpu.Close)
					run(t, setup{gpu: gpu})
				})
			}
		}
	})
}
