package model_test

import (
	"encoding/json"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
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

// blockDrafters has the method of each drafter that tools/block_reference.py writes.
var blockDrafters = map[string]string{
	"dflash": "dflash", "dflash-speculators": "dflash", "dflash2": "dflash", "dflash2-speculators": "dflash",
	"dspark": "dspark", "dspark-speculators": "dspark",
}

// blockReference is what that tool wrote for one drafter. Drafts has a whole block after each number of tokens.
type blockReference struct {
	Target string
	Drafts map[int][]graph.DraftToken
}

func blockDir(name string) string { return filepath.Join("testdata", "block", name) }

// eachBlockDrafter runs a subtest on each drafter. m is its target model with the drafter, and plain is without.
func eachBlockDrafter(t *testing.T, test func(t *testing.T, m, plain *model.Model, text []int32, want blockReference)) {
	for name, method := range blockDrafters {
		t.Run(name, func(t *testing.T) {
			var want blockReference
			must(0, json.Unmarshal(must(os.ReadFile(blockDir(name)+".json")), &want))
			eachOf(t, []string{want.Target}, func(t *testing.T, plain *model.Model, text reference, _ bool) {
				m := tinyModel(t, want.Target)
				if got := must(m.AddDrafter(openDrafterIn(t, blockDir(name)))); got != method {
					t.Fatalf("the method is %s", got)
				}
				test(t, m, plain, text.Tokens, want)
			})
		})
	}
}

// checkBlocks compares some of a block's drafts with those wanted after the same tokens. The context arrives first as a
// prompt and then beside blocks, whose own keys and values must not stay in the cache.
func checkBlocks(t *testing.T, e backend.Executor, m *model.Model, tokens []int32, want map[int][]graph.DraftToken) {
	const pages = 20
	rng := rand.New(rand.NewPCG(1, 1))
	block := m.Program.Drafters[0].Block
	step := func(seq graph.Seq, sampled []int32) graph.SeqResult {
		for i := range seq.OutputRows() { // masks dictate the sampled tokens
			seq.Masks = append(seq.Masks, sample.NewMask(m.Program.Vocab(), sampled[i:][:1]))
		}
		seq.Lookahead = max(0, block.Rows-1-seq.SpecRows())
		var result graph.BatchResult
		e.Submit(&graph.Batch{Seqs: []graph.Seq{seq}}, nil)
		must(0, e.Wait(&result))
		return result.Seqs[0]
	}
	for i, length := range slices.Sorted(maps.Keys(want)) {
		known := max(1, length-rng.IntN(5))
		seq := graph.Seq{Open: graph.Open{Tokens: tokens[:known], Limit: length + 20}, Rows: known, Outputs: 1}
		for page := range int32(pages + e.StatePages()) {
			seq.Pages = append(seq.Pages, page)
		}
		seq.Pages, seq.Open.State = seq.Pages[:pages], seq.Pages[pages:]
		for known <= length {
			// The host draft is wrong, so that no device draft can be accepted by chance.
			known += len(step(seq, tokens[known:]).Accepted)
			seq = graph.Seq{Rows: 1, Outputs: 1, PagesFrom: pages,
				HostDrafts: []int32{tokens[known] ^ 1}, DeviceDrafts: 1}
		}

		// Some blocks are wanted whole. Others start with host drafts, or are wanted only in part.
		drafts := want[length]
		seq.HostDrafts = nil
		if i%2 == 1 {
			for ; len(seq.HostDrafts) < i/2%3; drafts = drafts[1:] {
				seq.HostDrafts = append(seq.HostDrafts, drafts[0].Token)
			}
			drafts = drafts[:1+rng.IntN(len(drafts))]
		}
		seq.DeviceDrafts = len(drafts)
		got := step(seq, tokens[known:]).DeviceDrafts
		near := func(a, b graph.DraftToken) bool {
			return a.Token == b.Token && math.Abs(float64(a.Margin-b.Margin)) <= 1e-3
		}
		if !slices.EqualFunc(got, drafts, near) {
			t.Errorf("after %d tokens and %d host drafts:\n got %v\nwant %v", length, len(seq.HostDrafts), got, drafts)
		}
	}
}

func TestBlockDraftersMatchTheirReferences(t *testing.T) {
	eachBlockDrafter(t, func(t *testing.T, m, _ *model.Model, text []int32, want blockReference) {
		run := func(t *testing.T, s setup) {
			s.rows, s.pages, s.cache = 300, 20, arith.F32
			s.drafts = &spec.Config{}
			e, _ := s.compile(t, m)
			defer e.Close()
			checkBlocks(t, e, m, text, want.Drafts)
		}
		two := parallel.Layout{Ranks: 2}
		t.Run("cpu", func(t *testing.T) { run(t, setup{threads: 2}) })
		t.Run("two ranks", func(t *testing.T) { run(t, setup{threads: 1, layout: two}) })
		if !testenv.Long() {
			return
		}
		t.Run("reference", func(t *testing.T) { run(t, setup{}) })
		t.Run("cuda", func(t *testing.T) { run(t, setup{gpu: emulatedGPU(t)}) })
		t.Run("two GPUs", func(t *testing.T) { run(t, setup{gpus: emulatedRanks(t, 2), layout: two}) })
	})
}

// The first reply ends at the end of the context, and the KV cache is too small for all the requests at once.
func TestBlockDraftersChangeNoReply(t *testing.T) {
	eachBlockDrafter(t, func(t *testing.T, m, plain *model.Model, text []int32, _ blockReference) {
		const pages = 6
		var requests []engine.Request
		for i, prompt := range []int{pages*graph.PageTokens - 30, 3, 14, 31, 9} {
			requests = append(requests, engine.Request{Prompt: text[:prompt], MaxTokens: 30, Logprobs: true,
				Sampling: sample.Params{Temperature: float32(i % 3), FrequencyPenalty: 0.1, Seed: uint64(i)}})
		}
		selfdraft.QuantizeDrafter(m.Program)
		run := func(t *testing.T, s setup, c spec.Config) {
			s.rows, s.pages, s.states, s.hostPages = 20, pages, 3, 900
			want := enginetest.Generate(t, s.start(t, plain), requests...)
			s.reuse, s.without, s.drafts = true, sched.Growth, &c
			e := s.start(t, m)
			for range 2 {
				for i, got := range enginetest.Generate(t, e, requests...) {
					if !reflect.DeepEqual(got.Tokens, want[i].Tokens) {
						t.Errorf("request %d differs from its plain run", i)
					}
				}
			}
			if drafts := e.Stats().Drafts; drafts.Accepted == 0 {
				t.Errorf("none of %d drafts was accepted", drafts.Tokens)
			}
		}
		fixed := spec.Config{Depth: 2, FlopsPerByte: 50}
		t.Run("two ranks", func(t *testing.T) {
			run(t, setup{threads: 1, layout: parallel.Layout{Ranks: 2}, planAhead: true}, fixed)
		})
		t.Run("with suffixes", func(t *testing.T) {
			run(t, setup{threads: 2}, spec.Config{Depth: 12, FlopsPerByte: 50, Suffix: true})
		})
		if testenv.Long() && strings.Contains(t.Name(), "/dflash2/") {
			t.Run("cuda", func(t *testing.T) { run(t, setup{gpu: emulatedGPU(t)}, fixed) })
		}
	})
}

// These targets have window tables, only window tables, several residual streams, and a cache that is split by token.
func TestABlockDrafterServesEveryKindOfTarget(t *testing.T) {
	targets := []string{"gemma4", "mistral", "qwen4_exp", "glm5_next", "glm_moe_dsa"}
	eachOf(t, targets, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		name := filepath.Base(t.Name())
		m := tinyModel(t, name)
		must(m.AddDrafter(openDrafterIn(t, blockDir("dflash2-speculators"))))
		selfdraft.QuantizeDrafter(m.Program)
		s := setup{threads: 1, planAhead: true, drafts: &spec.Config{Depth: 1, FlopsPerByte: 50}}
		if name == "glm_moe_dsa" {
			s.layout = parallel.Layout{Ranks: 4, Context: 2}
		}
		if counts := draftingRun(t, s, m, plain, text.Tokens); counts.Tokens < 40 {
			t.Errorf("%d tokens were drafted", counts.Tokens)
		}
	})
}

// The budget says that a draft is accepted if its margin is over a threshold. DSpark's margin is its confidence.
func TestABudgetCutsABlockAtItsFirstDoubtfulDraftWithoutAllocating(t *testing.T) {
	var want blockReference
	must(0, json.Unmarshal(must(os.ReadFile(blockDir("dspark")+".json")), &want))
	eachOf(t, []string{want.Target}, func(t *testing.T, m *model.Model, text reference, _ bool) {
		must(m.AddDrafter(openDrafterIn(t, blockDir("dspark"))))
		const length, pages = 275, 18
		e, _ := setup{threads: 2, rows: 300, pages: pages, cache: arith.F32, drafts: &spec.Config{}}.compile(t, m)
		defer e.Close()
		drafts := want.Drafts[length]
		seq := graph.Seq{Open: graph.Open{Tokens: text.Tokens[:length+1], Limit: length + 10}, Rows: length}
		for page := range int32(pages + e.StatePages()) {
			seq.Pages = append(seq.Pages, page)
		}
		seq.Pages, seq.Open.State = seq.Pages[:pages], seq.Pages[pages:]
		prefill := &graph.Batch{Seqs: []graph.Seq{seq}}
		decode := &graph.Batch{Seqs: []graph.Seq{{Rows: 1, Outputs: 1, PagesFrom: pages, DeviceDrafts: len(drafts)}}}
		var budget graph.DraftBudget
		var result graph.BatchResult
		run := func() {
			e.Submit(prefill, nil)
			must(0, e.Wait(&result))
			e.(backend.DraftBudgeter).SubmitWithBudget(decode, nil, &budget)
			must(0, e.Wait(&result))
		}
		counts := map[int]bool{}
		for threshold := graph.MarginBuckets - 1; threshold >= 0; threshold-- {
			budget.AcceptRate[threshold] = 1
			run()
			confident := 0
			for confident < len(drafts) && graph.MarginBucket(drafts[confident].Margin) >= threshold {
				confident++
			}
			counts[confident] = true
			if got := len(result.Seqs[0].DeviceDrafts); got != max(confident, 1) {
				t.Errorf("from bucket %d on, %d drafts are confident, and %d were verified", threshold, confident, got)
			}
		}
		if len(counts) < 3 {
			t.Errorf("the thresholds gave only the counts %v", counts)
		}
		if n := testing.AllocsPerRun(5, run); n > 0 {
			t.Errorf("%v allocations", n)
		}
	})
}

// A blockWatcher notes the rows of each block that is submitted.
type blockWatcher struct {
	backend.Executor
	drafter *graph.Drafter
	rows    []int
}

func (w *blockWatcher) Submit(b *graph.Batch, masks backend.MaskSource) {
	for i := range b.Seqs {
		if _, rows := w.drafter.Rows(&b.Seqs[i], 0); rows > 0 {
			w.rows = append(w.rows, rows)
		}
	}
	w.Executor.Submit(b, masks)
}

func TestABlockIsWholeUntilTheEndOfTheReplyCutsIt(t *testing.T) {
	m := tinyModel(t, "qwen3_5_moe")
	must(m.AddDrafter(openDrafterIn(t, blockDir("dflash2"))))
	s := setup{threads: 1, rows: 40, pages: 10, drafts: &spec.Config{Depth: 1, FlopsPerByte: 50}}
	executor, limits := s.compile(t, m)
	watcher := &blockWatcher{Executor: executor, drafter: m.Program.Drafters[0]}
	config := engine.Config{Program: m.Program, Limits: limits, MaxLen: 160, Speculation: s.drafts}
	e := enginetest.Start(t, watcher, config)
	enginetest.Generate(t, e, engine.Request{Prompt: []int32{5, 6, 7}, MaxTokens: 40})
	rows := watcher.rows
	if whole := len(rows) - 5; whole < 10 || slices.Min(rows[:whole]) != 8 || rows[len(rows)-1] > 4 {
		t.Errorf("the blocks had %v rows", rows)
	}
}

func TestAnUnsuitableBlockDrafterIsRefusedByName(t *testing.T) {
	for change, want := range map[string]string{
		`{"vocab_size": 256}`:           "vocab_size is 256, and the target model's is 128",
		`{"hidden_size": 64}`:           "hidden_size is 64, and the target model's is 32",
		`{"num_target_layers": 5}`:      "num_target_layers is 5, and the target model has 4",
		`{"target_layer_ids": [1, 4]}`:  "after 5 layers, and the target model has 4",
		`{"target_layer_ids": [1]}`:     "tensor fc.weight",
		`{"target_layer_ids": null}`:    "the length of target_layer_ids is 0",
		`{"block_size": 1}`:             "block_size is 1",
		`{"block_size": "7"}`:           "block_size has the wrong type",
		`{"mask_token_id": 128}`:        "mask_token_id must be",
		`{"mask_token_id": null}`:       "mask_token_id must be",
		`{"markov_head_type": "rnn"}`:   `markov_head_type is "rnn"`,
		`{"markov_rank": -1}`:           "markov_rank is -1",
		`{"markov_rank": 0}`:            "tensor confidence_head.proj.weight",
		`{"attention_mode": "mla"}`:     `attention_mode is "mla"`,
		`{"model_type": "deepseek_v4"}`: `model_type is "deepseek_v4"`,
		`{"use_swa": true}`:             "sliding_window of layer 0 is 0",
		`{"draft_vocab_size": 50}`:      "lacks tensor d2t",
		`{"num_hidden_layers": 1}`:      `"layers.1.input_layernorm.weight" has no place`,
	} {
		drafter := openDrafterIn(t, blockDir("dspark"))
		var config, changed map[string]any
		must(0, json.Unmarshal(drafter.Config, &config))
		must(0, json.Unmarshal([]byte(change), &changed))
		maps.Copy(config, changed)
		drafter.Config = must(json.Marshal(config))
		_, err := tinyModel(t, "qwen3_5_moe").AddDrafter(drafter)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", change, err, want)
		}
	}
}

func TestReleasedBlockDraftersHaveTheirPublishedSizes(t *testing.T) {
	for _, c := range []struct {
		drafter, target string
		billions        float64
	}{
		{"incoai--Qwen3.8-27B-DFlash2", "Qwen--Qwen3.8-27B", 1.92},
		{"incoai--GLM-5.3-Flash-DFlash2", "zai-org--GLM-5.3-Flash", 1.17},
	} {
		config := func(release string) []byte {
			return must(checkpoint.Open(testenv.Data(t, filepath.Join("released", release)))).Config
		}
		m := must(model.Build(config(c.target)))
		must(m.AddDrafter(model.SeparateDrafter{Config: config(c.drafter)}))
		if billions := float64(m.Program.DraftBytes()) / 2e9; math.Abs(billions-c.billions) > 0.005 {
			t.Errorf("%s has %.3f billion weights, want %v", c.drafter, billions, c.billions)
		}
	}
}
