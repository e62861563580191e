package model_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/sched"
	"lathe/internal/spec"
	"lathe/internal/testenv"
)

// routingReferences returns what tools/routing_reference.py wrote.
func routingReferences() (byModel map[string][]string) {
	must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", "routed_experts.json"))), &byModel))
	return byModel
}

// spellExperts puts routed experts in the form of routingReferences.
func spellExperts(experts []byte, r graph.Routing) (tokens []string) {
	for token := range slices.Chunk(experts, r.Width()) {
		var layers []string
		for layer := range slices.Chunk(token, r.TopK) {
			list := fmt.Sprintf("%d", slices.Sorted(slices.Values(layer)))
			spelled := strings.ReplaceAll(strings.Trim(list, "[]"), " ", ",")
			if slices.Max(layer) == 0 {
				spelled = "-"
			}
			layers = append(layers, spelled)
		}
		tokens = append(tokens, strings.Join(layers, " "))
	}
	return tokens
}

func checkRouting(t *testing.T, s setup, m *model.Model, tokens []int32, want []string) {
	t.Helper()
	r := engine.Request{Prompt: tokens[:len(want)], MaxTokens: 1, Experts: true}
	got := spellExperts(enginetest.Generate(t, s.start(t, m), r)[0].Experts, m.Program.Routing())
	if !slices.Equal(got, want) {
		t.Errorf("in the layout %+v:\n got %q\nwant %q", s.layout, got, want)
	}
}

func TestRoutedExpertsMatchTransformers(t *testing.T) {
	want := routingReferences()
	eachOf(t, slices.Sorted(maps.Keys(want)), func(t *testing.T, m *model.Model, text reference, _ bool) {
		must(0, m.ReportRouting())
		for _, layout := range []parallel.Layout{{}, {Ranks: 2}, {Ranks: 2, WholeExperts: true}} {
			s := setup{threads: 1, layout: layout, rows: 17, pages: 20, cache: arith.F32}
			checkRouting(t, s, m, text.Tokens, want[filepath.Base(t.Name())])
		}
	})
}

// Some models move their GatherOutputRows to report the last layer's experts.
func TestRoutedExpertsChangeNoLogprob(t *testing.T) {
	eachOf(t, dividing, func(t *testing.T, m *model.Model, text reference, _ bool) {
		if m.Program.Work().ExpertShare == 0 {
			if m.ReportRouting() == nil {
				t.Error("a dense model reports its routing")
			}
			return
		}
		s := setup{threads: 1, layout: parallel.Layout{Ranks: 2}, rows: 16, pages: 20}
		r := engine.Request{Prompt: text.Tokens[:20], MaxTokens: 3, Logprobs: true}
		want := enginetest.Generate(t, s.start(t, m), r)[0]

		m = must(open(t, filepath.Join("testdata", filepath.Base(t.Name()))))
		must(0, m.ReportRouting())
		r.Experts = true
		got := enginetest.Generate(t, s.start(t, m), r)[0]
		if !reflect.DeepEqual(got.Tokens, want.Tokens) || len(got.Experts) != 22*m.Program.Routing().Width() {
			t.Errorf("got %v and %d experts, want %v", got.Tokens, len(got.Experts), want.Tokens)
		}
	})
}

// checkRoutingUnderLoad compares plain runs with runs that have prefix hits, drafts, preemption and a host tier.
func checkRoutingUnderLoad(t *testing.T, plain, busy setup, m *model.Model, tokens []int32, count, reply int) {
	var requests []engine.Request
	var want []engine.Update
	e := plain.start(t, m)
	for i := range count {
		requests = append(requests, engine.Request{Prompt: tokens[i%2 : 45-3*i], MaxTokens: reply, Experts: true,
			ExpertsStart: i / 2 * 5, Sampling: sample.Params{Temperature: float32(i % 2), Seed: uint64(i)}})
		want = append(want, enginetest.Generate(t, e, requests[i])...)
	}
	busy.reuse = true
	busy.hostPages = 2000
	busy.without = sched.Growth
	busy.drafts = &spec.Config{Depth: 3, Suffix: true, FlopsPerByte: 50}
	e = busy.start(t, m)
	for range 2 {
		for i, got := range enginetest.Generate(t, e, requests...) {
			size := (len(requests[i].Prompt) + reply - 1 - requests[i].ExpertsStart) * m.Program.Routing().Width()
			if len(got.Experts) != size || !bytes.Equal(got.Experts, want[i].Experts) {
				t.Errorf("request %d has the experts\n%v, want\n%v", i, got.Experts, want[i].Experts)
			}
		}
	}
	if s := e.Stats(); s.PrefixHits == 0 || s.Restored == 0 || s.Drafts.Accepted == 0 || s.Preemptions == 0 {
		t.Errorf("a case was missed: %+v", s)
	}
}

func TestRoutedExpertsAreTheSameHoweverTheyAreRun(t *testing.T) {
	eachOf(t, []string{"qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_oss"},
		func(t *testing.T, m *model.Model, text reference, _ bool) {
			if m.Type == "qwen3_next" {
				m = withMTP(t, m.Type)
			}
			must(0, m.ReportRouting())
			if len(m.Program.Drafters) == 0 {
				m.Program.RecordSelfDrafter()
			}
			checkRoutingUnderLoad(t, setup{threads: 1, rows: 64, pages: 20},
				setup{threads: 2, rows: 23, pages: 8, states: 3, planAhead: true}, m, text.Tokens, 6, 40)
		})
}

func TestRoutedExpertsOnTheEmulatedGPU(t *testing.T) {
	want := routingReferences()
	names := []string{"qwen3_moe"}
	if testenv.Long() {
		names = slices.Sorted(maps.Keys(want))
	}
	eachOf(t, names, func(t *testing.T, m *model.Model, text reference, _ bool) {
		cudatest.EmulateQuickly(t)
		gpu := must(cuda.Open())
		t.Cleanup(gpu.Close)
		must(0, m.ReportRouting())
		s := setup{gpu: gpu, rows: 64, pages: 20, cache: arith.F32}
		checkRouting(t, s, m, text.Tokens, want[m.Type])
		if testenv.Long() {
			m.Program.RecordSelfDrafter()
			s.cache = arith.BF16
			checkRoutingUnderLoad(t, s, setup{gpu: gpu, rows: 23, pages: 8, states: 3}, m, text.Tokens, 6, 80)
		}
	})
}
