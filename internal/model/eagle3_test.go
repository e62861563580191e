package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/spec"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// eagleTargets has the target model of each drafter that tools/eagle_reference.py writes.
var eagleTargets = map[string]string{
	"original": "qwen3_5", "speculators": "llama", "nvidia": "gpt_oss",
	"specforge": "glm5_next", "last_hidden": "gemma4",
}

func eagleDir(name string) string { return filepath.Join("testdata", "eagle3", name) }

func openDrafterIn(t *testing.T, dir string) model.SeparateDrafter {
	files := must(checkpoint.Open(dir))
	weights := must(files.Weights())
	t.Cleanup(func() { weights.Close() })
	return model.SeparateDrafter{Config: files.Config, Weights: weights}
}

func withEAGLE(t *testing.T, m *model.Model, name string) *model.Model {
	if method := must(m.AddDrafter(openDrafterIn(t, eagleDir(name)))); method != "eagle3" {
		t.Fatalf("the method is %s", method)
	}
	return m
}

func TestEAGLE3DraftersMatchTheirReferences(t *testing.T) {
	for name, target := range eagleTargets {
		eachOf(t, []string{target}, func(t *testing.T, m *model.Model, text reference, _ bool) {
			withEAGLE(t, m, name)
			want := referenceDrafts(filepath.Join("eagle3", name+".json"))
			run := func(t *testing.T, s setup) { checkDrafts(t, s, m, text.Tokens, want) }
			two := parallel.Layout{Ranks: 2}
			t.Run("cpu", func(t *testing.T) { run(t, setup{threads: 2}) })
			t.Run("two ranks", func(t *testing.T) { run(t, setup{threads: 1, layout: two}) })
			if name == "speculators" || testenv.Long() {
				t.Run("cuda", func(t *testing.T) { run(t, setup{gpu: emulatedGPU(t)}) })
			}
			if !testenv.Long() {
				return
			}
			t.Run("reference", func(t *testing.T) { run(t, setup{}) })
			t.Run("two GPUs", func(t *testing.T) { run(t, setup{gpus: emulatedRanks(t, 2), layout: two}) })
		})
	}
}

func emulatedGPU(t *testing.T) *cuda.GPU {
	cudatest.EmulateQuickly(t)
	gpu := must(cuda.Open())
	t.Cleanup(gpu.Close)
	return gpu
}

// The two heads' hidden states have different widths.
func TestAnMTPHeadAndAnEAGLE3DrafterWorkSideBySide(t *testing.T) {
	eachOf(t, []string{"glm5_next"}, func(t *testing.T, plain *model.Model, text reference, _ bool) {
		run := func(t *testing.T, s setup) {
			m := withEAGLE(t, withMTP(t, "glm5_next"), "specforge")
			checkDrafts(t, s, m, text.Tokens, referenceDrafts(filepath.Join("eagle3", "specforge.json")))
			slices.Reverse(m.Program.Drafters)
			checkDrafts(t, s, m, text.Tokens, referenceDrafts("glm5_next-head.json"))

			selfdraft.QuantizeDrafter(m.Program)
			s.drafts = &spec.Config{FlopsPerByte: 5000, Suffix: true}
			if counts := draftingRun(t, s, m, plain, text.Tokens); counts.Tokens == 0 {
				t.Error("nothing was drafted")
			}
		}
		t.Run("cpu", func(t *testing.T) { run(t, setup{threads: 2, planAhead: true}) })
		if testenv.Long() {
			t.Run("cuda", func(t *testing.T) { run(t, setup{gpu: emulatedGPU(t)}) })
		}
	})
}

func TestEAGLE3DraftersChangeNoReply(t *testing.T) {
	for name, target := range eagleTargets {
		eachOf(t, []string{target}, func(t *testing.T, plain *model.Model, text reference, _ bool) {
			m := withEAGLE(t, tinyModel(t, target), name)
			selfdraft.QuantizeDrafter(m.Program)
			s := setup{threads: 1, layout: parallel.Layout{Ranks: 2}, drafts: &spec.Config{Depth: 3, FlopsPerByte: 50}}
			if counts := draftingRun(t, s, m, plain, text.Tokens); counts.Tokens < 40 {
				t.Errorf("%d tokens were drafted", counts.Tokens)
			}
		})
	}
}

func TestAnUnsuitableEAGLE3DrafterIsRefusedByName(t *testing.T) {
	for change, want := range map[string]string{
		`{"vocab_size": 256}`:                                         "vocab_size is 256, and the target",
		`{"target_hidden_size": 64}`:                                  "hidden states of width 64",
		`{"draft_vocab_size": 129}`:                                   "draft_vocab_size is 129",
		`{"draft_vocab_size": 51}`:                                    "tensor d2t",
		`{"draft_vocab_size": "50"}`:                                  "draft_vocab_size has the wrong type",
		`{"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}`:             "after 5 layers, and the target model has 4",
		`{"eagle_aux_hidden_state_layer_ids": [1, 2]}`:                "tensor fc.weight",
		`{"num_aux_hidden_states": 4}`:                                "num_aux_hidden_states is 4",
		`{"model_type": "deepseek_v3"}`:                               `model_type is "deepseek_v3"`,
		`{"norm_before_fc": true}`:                                    "lacks tensor input_norm.weight",
		`{"hidden_size": 16, "target_hidden_size": 32}`:               "tensor fc.weight",
		`{"parallel_drafting": true}`:                                 "parallel_drafting is true",
		`{"eagle_config": {"use_last_layernorm": false}}`:             "use_last_layernorm is false",
		`{"logit_scale": 0}`:                                          "logit_scale is 0",
		`{"layer_types": ["sliding_attention"]}`:                      "a sliding_window that is in use",
		`{"sliding_window": 8, "layer_types": ["sliding_attention"]}`: "has recurrent state",
	} {
		drafter := openDrafterIn(t, eagleDir("original"))
		var config, changed map[string]any
		must(0, json.Unmarshal(drafter.Config, &config))
		must(0, json.Unmarshal([]byte(change), &changed))
		maps.Copy(config, changed)
		drafter.Config = must(json.Marshal(config))
		if _, err := tinyModel(t, "qwen3_5").AddDrafter(drafter); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", change, err, want)
		}
	}
}

func TestAReducedVocabularyMustLieWithinTheTargets(t *testing.T) {
	d2t, _ := openDrafterIn(t, eagleDir("original")).Weights.Tensor("d2t")
	stored := make([]byte, d2t.Size())
	must(d2t.ReadAt(stored, 0))
	for _, offset := range []int64{-1, 128, 1<<63 - 1} {
		dir := t.TempDir()
		must(0, os.CopyFS(dir, os.DirFS(eagleDir("original"))))
		path := filepath.Join(dir, "model.safetensors")
		file := must(os.ReadFile(path))
		spoiled := slices.Clone(stored)
		binary.LittleEndian.PutUint64(spoiled, uint64(offset))
		must(0, os.WriteFile(path, bytes.Replace(file, stored, spoiled, 1), 0o600))
		_, err := tinyModel(t, "qwen3_5").AddDrafter(openDrafterIn(t, dir))
		if err == nil || !strings.Contains(err.Error(), "d2t puts token 0 outside the vocabulary") {
			t.Errorf("an offset of %d gave %v", offset, err)
		}
	}
}

// withholding is a MaskSource that refuses every row.
type withholding struct{}

func (withholding) Mask(int, []int32) (sample.Mask, bool) { return nil, false }

// A withheld row seeds no head, so the step behind it drafts from what the other head left in the slot. This EAGLE-3
// drafter's hidden state is wider than the MTP head's, whose list of selected tokens would follow that.
func TestAnMTPHeadTakesNoHiddenStateForItsSelection(t *testing.T) {
	const eagle, head, pages = 0, 1, 4
	eachOf(t, []string{"glm5_next"}, func(t *testing.T, _ *model.Model, text reference, _ bool) {
		dir := filepath.Join("testdata", "glm5_next")
		m := must(openWith(t, dir, []byte(`{"text_config": {"index_share_for_mtp_iteration": true}}`)))
		must(0, withEAGLE(t, m, "specforge").AddMTP(openDrafterIn(t, dir).Weights))
		for _, w := range m.Program.Weights {
			if w.Name == "drafter.midlayer.self_attn.o_proj.bias" { // puts the hidden state near 12,000
				w.Data = bytes.NewReader(bytes.Repeat([]byte{0x46}, w.Bytes()))
			}
		}
		e, _ := setup{threads: 1, rows: 40, pages: pages, drafts: &spec.Config{}}.compile(t, m)
		defer e.Close()

		prompt := graph.Seq{Open: graph.Open{Tokens: text.Tokens[:40], Prompt: 40, Limit: 50}, Rows: 40, Outputs: 1}
		for page := range int32(pages + e.StatePages()) {
			prompt.Pages = append(prompt.Pages, page)
		}
		prompt.Pages, prompt.Open.State = prompt.Pages[:pages], prompt.Pages[pages:]
		withheld := graph.Seq{Rows: 1, Outputs: 1, PagesFrom: pages, Guided: true}
		drafting := graph.Seq{Rows: 1, Outputs: 1, PagesFrom: pages, DeviceDrafts: 2}
		var result graph.BatchResult
		for _, b := range []*graph.Batch{
			{Seqs: []graph.Seq{prompt}, SeedMTP: true, SeedDrafter: eagle},
			{Seqs: []graph.Seq{withheld}, SeedMTP: true, SeedDrafter: head},
			{Seqs: []graph.Seq{drafting}, Drafter: head},
		} {
			e.Submit(b, withholding{})
			must(0, e.Wait(&result))
		}
		if got := len(result.Seqs[0].DeviceDrafts); got != drafting.DeviceDrafts {
			t.Errorf("the head made %d drafts", got)
		}
	})
}
