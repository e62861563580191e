package model_test

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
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
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/sched"
	"lathe/internal/spec"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// dividing has the tiny checkpoints that ranks divide.
var dividing = slices.DeleteFunc(slices.Clone(tinyModels), func(name string) bool { return name == "llama-odd" })

func TestRanksMatchTransformers(t *testing.T) {
	eachOf(t, dividing, func(t *testing.T, m *model.Model, want reference, _ bool) {
		layouts := []parallel.Layout{{Ranks: 2}, {Ranks: 2, WholeExperts: true, Context: 1}}
		// The Qwen hybrids have six recurrent heads, which four ranks do not divide.
		if !strings.Contains(t.Name(), "qwen3_5") && !strings.Contains(t.Name(), "qwen4") &&
			!strings.Contains(t.Name(), "qwen3_next") {
			layouts = append(layouts, parallel.Layout{Ranks: 4})
		}
		if parallel.Latent(m.Program) {
			layouts = append(layouts, parallel.Layout{Ranks: 4, Context: 2})
		}
		for _, l := range layouts {
			found := compare(t, setup{threads: 1, layout: l, rows: 256, pages: 20, cache: arith.F32}.start(t, m), want)
			t.Logf("%+v: %v", l, found)
			if !(found.worst <= 1e-3) {
				t.Error("the error is too large")
			}
		}
	})
}

// forEightRanks returns a tiny model with more heads, random weights and a drafter.
func forEightRanks(name string) *model.Model {
	var config map[string]any
	must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", name, "config.json"))), &config))
	text, nested := config["text_config"].(map[string]any)
	if !nested {
		text = config
	}
	must(0, json.Unmarshal([]byte(`{"num_attention_heads": 8, "linear_num_value_heads": 8, "linear_num_heads": 8, "num_experts": 9, "n_routed_experts": 9}`), &text))
	if text["n_group"] == 4.0 {
		text["n_group"] = 3 // which divides the experts
	}
	m := must(model.Build(must(json.Marshal(config))))
	m.Randomize()
	if m.AddMTP(nil) != nil {
		m.Program.RecordSelfDrafter()
	}
	selfdraft.QuantizeDrafter(m.Program)
	return m
}

// checkLayout checks that the ranks come close to one rank's log-probabilities, and that they give the same bits
// however they are run.
func checkLayout(t *testing.T, m *model.Model, ranks setup, requests, longest int) {
	rng, text := rand.New(rand.NewPCG(1, 1)), make([]int32, longest)
	for i := range text {
		text[i] = rng.Int32N(100)
	}
	ranks.cache = arith.F32
	ranks.rows = 40
	ranks.pages = longest/16 + 3
	scored := engine.Request{Prompt: text, ScorePrompt: true}
	plain, worst := ranks.start(t, m), 0.
	one := enginetest.Generate(t, setup{threads: 1, cache: arith.F32, rows: 64, pages: 30}.start(t, m),
		scored)[0].Prompt
	for i, got := range enginetest.Generate(t, plain, scored)[0].Prompt {
		worst = max(worst, math.Abs(float64(got.Logprob-one[i].Logprob)))
	}
	// Random weights move a log-probability by only about 0.1.
	t.Logf("within %.1e of one rank", worst)
	if !(worst <= 1e-5) {
		t.Error("the error is too large")
	}

	var all []engine.Request
	var want []engine.Update
	for i := range requests {
		all = append(all, engine.Request{Prompt: text[i%2 : longest-i*longest/requests], MaxTokens: 8, Logprobs: true,
			TopLogprobs: 2,
			Sampling:    sample.Params{Temperature: float32(i % 2), Seed: uint64(i)}})
		want = append(want, enginetest.Generate(t, plain, all[i])...)
	}
	ranks.states = 3
	if m.Program.Work().Window > 0 {
		ranks.states = 1 // with room for three windows, no page that is needed again would be evicted
	}
	ranks.hostPages = 4000
	ranks.reuse = true
	ranks.planAhead = true
	ranks.without = sched.Growth
	ranks.drafts = &spec.Config{Depth: 3, Suffix: true, FlopsPerByte: 50}
	e := ranks.start(t, m)
	for range 2 {
		for i, got := range enginetest.Generate(t, e, all...) {
			if !reflect.DeepEqual(got.Tokens, want[i].Tokens) {
				t.Errorf("request %d differs from its plain run", i)
			}
		}
	}
	if s := e.Stats(); s.PrefixHits == 0 || s.Restored == 0 || s.Drafts.Tokens == 0 {
		t.Errorf("a case was missed: %+v", s)
	}
}

func TestRanksMatchOneRankAndKeepTheirBits(t *testing.T) {
	for _, name := range dividing {
		for _, n := range parallel.Counts[1:] {
			t.Run(fmt.Sprint(name, "/", n), func(t *testing.T) {
				checkLayout(t, forEightRanks(name),
					setup{threads: 1, layout: parallel.Layout{Ranks: n, WholeExperts: n == 4}}, 6, 150)
			})
		}
	}
}

func emulatedRanks(t *testing.T, n int) *cuda.Ranks {
	cudatest.EmulateQuickly(t)
	t.Setenv("EMULATOR_GPUS", "8")
	gpus := must(cuda.OpenRanks(0, n))
	t.Cleanup(gpus.Close)
	return gpus
}

func TestEmulatedGPUsMatchOneRankAndKeepTheirBits(t *testing.T) {
	usual := map[string]int{"qwen2": 8, "qwen3_5_moe": 4, "qwen4_exp-fp8": 2, "glm_moe_dsa": 4, "glm5_next": 2,
		"ministral": 2, "granitemoe": 4}
	for _, name := range dividing {
		for _, n := range parallel.Counts[1:] {
			if usual[name] == n || testenv.Long() {
				t.Run(fmt.Sprint(name, "/", n), func(t *testing.T) {
					m := forEightRanks(name)
					longest := 50
					if m.Program.Work().Window > 0 {
						longest = 150 // several windows
					}
					checkLayout(t, m, setup{gpus: emulatedRanks(t, n),
						layout: parallel.Layout{Ranks: n, WholeExperts: n == 4}}, 3, longest)
				})
			}
		}
	}
}

func TestEmulatedGPUsMatchTransformersOnTheTensorCores(t *testing.T) {
	eachOf(t, []string{"glm_moe_dsa"}, func(t *testing.T, m *model.Model, want reference, _ bool) {
		forceChoices(t, m, want)
		s := setup{gpus: emulatedRanks(t, 4), layout: parallel.Layout{Ranks: 4, Context: 1}, rows: 64, pages: 20}
		copied := compare(t, s.start(t, m), want)
		if !copied.rounded(t) {
			t.Errorf("with a copy of the cache on each rank: %v", copied)
		}
		// These ranks select their own tokens, so flipped choices add to the error.
		const measuredMedian = 3.5e-2
		s.layout.Context = 4
		split := compare(t, s.start(t, m), want)
		if !(split.median <= 1.5*measuredMedian) {
			t.Errorf("with the cache split: %v", split)
		}
	})
}
