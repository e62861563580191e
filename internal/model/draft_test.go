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
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/sched"
	"lathe/internal/spec"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

var withMTPHeads = []string{"qwen3_5", "qwen3_5_moe", "qwen4_exp", "glm_moe_dsa", "glm5_next",
	"glm4_moe_lite", "deepseek_v3", "deepseek_v32", "qwen3_next", "glm4_moe"}

func withMTP(t *testing.T, name string) *model.Model { return withMTPUnder(t, name, nil) }

func withMTPUnder(t *testing.T, name string, overrides []byte) *model.Model {
	dir := filepath.Join("testdata", name)
	m, weights := must(openWith(t, dir, overrides)), must(must(checkpoint.Open(dir)).Weights())
	t.Cleanup(func() { weights.Close() })
	must(0, m.AddMTP(weights))
	return m
}

// draftsAfter returns the drafts of a program's last MTP head after some tokens, which masks dictate. The tokens arrive
// first as a prompt and then among partly wrong drafts, so that its KV cache is filled in every possible way.
func draftsAfter(e backend.Executor, rng *rand.Rand, p *graph.Program, tokens []int32) []graph.DraftToken {
	head := len(p.Drafters) - 1
	open := graph.Open{Tokens: tokens[:max(1, len(tokens)-1-rng.IntN(12))], Limit: len(tokens) + 9}
	seq := graph.Seq{Open: open, Rows: len(open.Tokens), Outputs: 1}
	for page := range int32(20 + e.StatePages()) {
		seq.Pages = append(seq.Pages, page)
		if page >= 20 {
			seq.Open.State = append(seq.Open.State, page)
			seq.Pages = seq.Pages[:20]
		}
	}
	groups, _ := p.CacheGroups()
	for page := range int32(20 * groups.WindowTables) {
		seq.WindowPages = append(seq.WindowPages, 20+page)
	}
	for known := len(open.Tokens); ; {
		for i := range seq.OutputRows() {
			seq.Masks = append(seq.Masks, sample.NewMask(p.Vocab(), tokens[min(known+i, len(tokens)-1):][:1]))
		}
		var result graph.BatchResult
		e.Submit(&graph.Batch{Seqs: []graph.Seq{seq}, Drafter: head, SeedMTP: true, SeedDrafter: head}, nil)
		must(0, e.Wait(&result))
		if known == len(tokens) {
			return result.Seqs[0].DeviceDrafts
		}
		known += len(result.Seqs[0].Accepted)
		seq = graph.Seq{Rows: 1, Outputs: 1, PagesFrom: 20, WindowFrom: 20}
		if known == len(tokens) {
			seq.DeviceDrafts = 4
			continue
		}
		right := rng.IntN(min(4, len(tokens)-known))
		seq.HostDrafts = append(slices.Clone(tokens[known:][:right]), tokens[known+right]^1)
		seq.DeviceDrafts = rng.IntN(3)
	}
}

// checkDrafts compares an MTP head's drafts with those wanted after each number of tokens.
func checkDrafts(t *testing.T, s setup, m *model.Model, tokens []int32, want map[int][]graph.DraftToken) {
	s.cache = arith.F32
	checkDraftsWithin(t, s, m, tokens, want, 1e-3)
}

func checkDraftsWithin(t *testing.T, s setup, m *model.Model, tokens []int32, want map[int][]graph.DraftToken,
	tolerance float64) {
	rng := rand.New(rand.NewPCG(1, 1))
	worst := 0.
	s.rows = 300
	s.pages = 20
	s.states = 10 // which also makes room for whole window tables
	s.drafts = &spec.Config{}
	e, _ := s.compile(t, m)
	defer e.Close()
	for length, drafts := range want {
		for depth, got := range draftsAfter(e, rng, m.Program, tokens[:length+1]) {
			off := math.Abs(float64(got.Margin - drafts[depth].Margin))
			worst = max(worst, off)
			if got.Token != drafts[depth].Token || !(off <= tolerance) {
				t.Errorf("draft %d after %d tokens is %v, want %v", depth, length, got, drafts[depth])
			}
		}
	}
	t.Logf("%d contexts, margins within %.1e", len(want), worst)
}

func referenceDrafts(file string) (byLength map[int][]graph.DraftToken) {
	must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", file))), &byLength))
	return byLength
}

func TestMTPHeadsMatchTheirReferences(t *testing.T) {
	eachOf(t, withMTPHeads, func(t *testing.T, _ *model.Model, text reference, _ bool) {
		name := filepath.Base(t.Name())
		want := referenceDrafts(name + "-head.json")
		run := func(t *testing.T, s setup) { checkDrafts(t, s, withMTP(t, name), text.Tokens, want) }
		t.Run("cpu", func(t *testing.T) { run(t, setup{threads: 2}) })
		if name != "qwen4_exp" && name != "glm_moe_dsa" && !testenv.Long() {
			return
		}
		t.Run("cuda", func(t *testing.T) {
			cudatest.EmulateQuickly(t)
			gpu := must(cuda.Open())
			defer gpu.Close()
			run(t, setup{gpu: gpu})
		})
	})
}

func TestLaterDraftsReuseTheFirstOnesSelection(t *testing.T) {
	eachOf(t, []string{"glm_moe_dsa", "glm5_next"}, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		name := filepath.Base(t.Name())
		setting := `{"index_share_for_mtp_iteration": true}`
		if name == "glm5_next" {
			setting = `{"text_config": ` + setting + `}`
		}
		m := withMTPUnder(t, name, []byte(setting))
		if work := m.Program.PassWork(graph.DraftPass(0)); work.IndexFlops > 0 || work.MaxSparseKeys == 0 {
			t.Errorf("a later draft costs %+v", work)
		}
		want := referenceDrafts(name + "-reusing-head.json")
		run := func(t *testing.T, s setup) { checkDrafts(t, s, m, text.Tokens, want) }
		replicated := parallel.Layout{Ranks: 2, Context: 1}
		split := parallel.Layout{Ranks: 2, Context: 2}
		t.Run("cpu", func(t *testing.T) { run(t, setup{threads: 2}) })
		t.Run("replicated cache", func(t *testing.T) { run(t, setup{threads: 1, layout: replicated}) })
		t.Run("split cache", func(t *testing.T) { run(t, setup{threads: 1, layout: split}) })
		t.Run("replies", func(t *testing.T) {
			s := setup{threads: 1, layout: split, planAhead: true, drafts: &spec.Config{Depth: 4, FlopsPerByte: 50}}
			if counts := draftingRun(t, s, m, plain, text.Tokens); counts.Tokens < 40 {
				t.Errorf("%d tokens were drafted", counts.Tokens)
			}
		})
		if name == "glm_moe_dsa" || testenv.Long() {
			t.Run("cuda", func(t *testing.T) { run(t, setup{gpu: emulatedGPU(t)}) })
		}
		if testenv.Long() {
			t.Run("two GPUs", func(t *testing.T) { run(t, setup{gpus: emulatedRanks(t, 2), layout: split}) })
			// Contexts this short select every token, so rounding cannot change the selection.
			t.Run("tensor cores", func(t *testing.T) {
				short := map[int][]graph.DraftToken{1: want[1], 3: want[3]}
				checkDraftsWithin(t, setup{gpu: emulatedGPU(t), cache: arith.BF16}, m, text.Tokens, short, 0.1)
			})
		}
	})
}

// An oracle knows the replies, and gets a share of their tokens wrong.
type oracle struct {
	texts [][]int32
	wrong float64
	rng   *rand.Rand
}

func (o oracle) Propose(to []spec.Draft, s *spec.Sequence, n int) []spec.Draft {
	for _, text := range o.texts {
		if len(text) > len(s.Tokens) && slices.Equal(text[:len(s.Tokens)], s.Tokens) {
			for _, token := range text[len(s.Tokens):min(len(s.Tokens)+n, len(text))] {
				if o.rng.Float64() < o.wrong {
					token = (token + 1) % 100
				}
				to = append(to, spec.Draft{Token: token, AcceptRate: 0.7 + 0.3*o.rng.Float32()})
			}
			break
		}
	}
	return to
}

func (oracle) Learn(*spec.Sequence, *graph.Seq, *graph.SeqResult) {}

func TestRepliesAreBitIdenticalWhateverDraftsThem(t *testing.T) {
	eachOf(t, tinyModels, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		skipRelativesUnlessLong(t, plain)
		name, rng := filepath.Base(t.Name()), rand.New(rand.NewPCG(1, 1))
		var requests []engine.Request
		for i := range 9 {
			requests = append(requests, engine.Request{Prompt: text.Tokens[:2+i+i/3*rng.IntN(80)],
				MaxTokens: []int{270, 20, 20}[i/3] + i, Logprobs: true, TopLogprobs: 3,
				Sampling: sample.Params{Temperature: float32(i % 3), TopP: 0.95, FrequencyPenalty: 0.1,
					RepetitionPenalty: 1.1, Seed: uint64(i), StopTokens: []int32{7, 8}[:i/4]}})
		}
		want := enginetest.Generate(t, setup{threads: 1, rows: 512, pages: 30}.start(t, plain), requests...)
		var texts [][]int32
		for i, reply := range want {
			texts = append(texts, slices.Clone(requests[i].Prompt))
			for _, token := range reply.Tokens {
				texts[i] = append(texts[i], token.ID)
			}
		}

		// Each way is run with room, and then tightly with a host tier and two steps in flight.
		try := func(way string, m *model.Model, c spec.Config, minShare, maxShare float64) {
			c.FlopsPerByte = 50
			var total spec.Counts
			for _, s := range []setup{{rows: 100, pages: 300, states: 40},
				{rows: 23, pages: 22, states: 3, hostPages: 9000, planAhead: true, without: sched.Growth}} {
				s.threads = 2
				s.reuse = true
				s.drafts = &c
				e := s.start(t, m)
				for range 2 {
					for i, got := range enginetest.Generate(t, e, requests...) {
						if !reflect.DeepEqual(got.Tokens, want[i].Tokens) || got.Finish != want[i].Finish {
							t.Errorf("%s: request %d differs from its plain run", way, i)
						}
					}
				}
				stats := e.Stats()
				total.Tokens, total.Accepted = total.Tokens+stats.Drafts.Tokens, total.Accepted+stats.Drafts.Accepted
				if s.planAhead && (stats.Preemptions == 0 || stats.Restored == 0) {
					t.Errorf("%s missed a case: %+v", way, stats)
				}
			}
			if share := float64(total.Accepted) / float64(total.Tokens); !(share >= minShare && share <= maxShare) {
				t.Errorf("%s: %d of %d drafts were accepted", way, total.Accepted, total.Tokens)
			}
		}
		for wrong, bounds := range map[float64][2]float64{0: {0.95, 1}, 0.3: {0.2, 0.8}, 1: {0, 0}} {
			try(fmt.Sprint("wrong by ", wrong), plain, spec.Config{HostDrafter: oracle{texts, wrong, rng}, Depth: 5},
				bounds[0], bounds[1])
		}
		try("suffix", plain, spec.Config{Suffix: true, Depth: 9}, 0.1, 1)

		// An unquantized copy equals the target model, so its acceptance rate shows that a draft has the right state
		// and the right noise.
		plain.Program.RecordSelfDrafter()
		try("an exact copy", plain, spec.Config{Depth: 4}, 0.9, 1)
		selfdraft.QuantizeDrafter(plain.Program)
		try("a copy in INT4", plain, spec.Config{Depth: 3, Suffix: true}, 0.1, 1)
		if slices.Contains(withMTPHeads, name) {
			m := withMTP(t, name)
			selfdraft.QuantizeDrafter(m.Program)
			try("the MTP head", m, spec.Config{Depth: 3}, 0.001, 1)
			try("the MTP head, fed and chosen", m, spec.Config{HostDrafter: oracle{texts, 0.2, rng}}, 0.1, 1)
		}
	})
}
