package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// edited returns a tiny model's config with the members of a JSON object changed.
func edited(name, changes string) []byte {
	var config, changed map[string]any
	original := must(os.ReadFile(filepath.Join("testdata", name, "config.json")))
	if err := errors.Join(json.Unmarshal(original, &config),
		json.Unmarshal([]byte("{"+changes+"}"), &changed)); err != nil {
		panic(err)
	}
	maps.Copy(config, changed)
	return must(json.Marshal(config))
}

func wantError(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("got error %v, want one naming %s", err, cause)
	}
}

func sameModel(a, b *model.Model) bool {
	return a.Type == b.Type && a.MaxLen == b.MaxLen && reflect.DeepEqual(a.Program, b.Program)
}

func TestOtherSpellingsBuildTheSameProgram(t *testing.T) {
	const llama3 = `"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128`
	for _, c := range [][2]string{
		{"llama", `"rope_parameters": null, "rope_theta": 10000.0, "rope_scaling": {"rope_type": "llama3", ` + llama3 + `}`},
		{"llama", `"rope_parameters": null, "rope_scaling": {"type": "llama3", ` + llama3 + `}`},
		{"llama", `"rope_scaling": {}, "rope_theta": 5, "architectures": null, "quantization_config": null`},
		{"qwen3_5", `"layer_types": null, "rope_parameters": {"mrope_section": [2, 1, 1]}, "partial_rotary_factor": null`},
		{"glm_moe_dsa", `"indexer_types": null, "index_topk_pattern": "FSFS", "mlp_layer_types": null, "first_k_dense_replace": 1`},
		{"glm_moe_dsa", `"indexer_types": null, "index_topk_freq": 2, "index_skip_topk_offset": 1`},
		{"smollm3", `"rope_parameters": null, "use_sliding_window": true, "sliding_window": 4`},
		{"qwen3", `"rope_parameters": null, "rope_theta": 1000000, "rope_scaling": null`},
		{"qwen2", `"layer_types": null, "use_sliding_window": false, "sliding_window": 4, "max_window_layers": 0`},
		{"qwen2", `"layer_types": null, "use_sliding_window": true, "sliding_window": 4, "max_window_layers": 2`},
	} {
		got, err := model.Build(edited(c[0], c[1]))
		if want := must(model.Build(edited(c[0], ""))); err != nil || !sameModel(got, want) {
			t.Errorf("%s changes the model (error %v)", c[1], err)
		}
	}
}

func TestUnservableConfigsAreRefusedByName(t *testing.T) {
	for changes, cause := range map[string]string{
		`"model_type": "mamba"`:                                  `"mamba"`,
		`"architectures": ["Qwen2ForSequenceClassification"]`:    "Qwen2ForSequenceClassification",
		`"quantization_config": {"quant_method": "hqq"}`:         "quantization_config",
		`"hidden_act": "gelu"`:                                   `hidden_act is "gelu"`,
		`"is_causal": false`:                                     "is_causal",
		`"rope_scaling": {"type": "longrope", "factor": 4}`:      "longrope",
		`"rope_scaling": {"type": "yarn", "factor": 0.5}`:        "factor 0.5",
		`"rope_scaling": {"type": "yarn", "factor": 1e9}`:        "at most",
		`"rope_parameters": {"rope_type": "llama3"}`:             "factor",
		`"rope_parameters": {"full_attention": {}}`:              "each layer type",
		`"rope_parameters": {"rope_theta": 0}`:                   "rope_theta",
		`"partial_rotary_factor": 0.5`:                           "partial_rotary_factor",
		`"layer_types": ["full_attention", "sliding_attention"]`: "sliding_attention",
		`"dual_chunk_attention_config": {"chunk_size": 8}`:       "dual_chunk_attention_config",
		`"num_key_value_heads": 3`:                               "num_key_value_heads",
		`"num_attention_heads": 0, "head_dim": null`:             "num_attention_heads",
		`"num_hidden_layers": 1000000000`:                        "num_hidden_layers",
		`"head_dim": 15`:                                         "head_dim",
		`"hidden_size": "32"`:                                    "hidden_size has the wrong type",
		`"use_sliding_window": true, "sliding_window": -4`:       "sliding_window is -4",
	} {
		_, err := model.Build(edited("qwen2", changes))
		wantError(t, err, cause)
	}
}

func TestSparseLayersMayHaveTheirOlderNames(t *testing.T) {
	for name, kind := range map[string]string{"glm-5.3-flash": "deepseek_sparse_attention",
		"qwen3.8-flash-next": "qwen_sparse_attention"} {
		got, err := model.Build(shapes.Slice(name,
			`"layer_types": ["linear_attention", "linear_attention", "linear_attention", "`+kind+`"]`))
		if err != nil || !sameModel(got, must(model.Build(shapes.Slice(name, "")))) {
			t.Errorf("%s changes the model (error %v)", kind, err)
		}
	}
}

func TestUnservableHybridsAreRefusedByName(t *testing.T) {
	for _, c := range [][3]string{
		{"glm-5.3", `"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 0]}`,
			"weight_block_size"},
		{"glm-5.3", `"quantization_config": {"quant_method": "compressed-tensors"}`, "compressed-tensors"},
		{"glm-5.3", `"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}`, "e5m2"},
		{"glm-5.3", `"n_group": 8, "topk_group": 9`, "topk_group is 9"},
		{"glm-5.3", `"n_group": 64, "topk_group": 4`, "n_group is 64"},
		{"glm-5.3", `"n_group": 7, "topk_group": 4`, "a multiple of n_group"},
		{"glm-5.3", `"n_group": 32, "topk_group": 1, "num_experts_per_tok": 9`, "only 8 experts"},
		{"glm-5.3", `"q_lora_rank": null`, "q_lora_rank is null"},
		{"glm-5.3", `"index_topk_pattern": "FS"`, "has 2 entries"},
		{"glm-5.3", `"index_topk_pattern": "SF", "num_hidden_layers": 2`, "share an indexer"},
		{"glm-5.3-flash", `"index_kpool": 32`, "index_kpool"},
		{"glm-5.3-flash", `"linear_attn_config": {"head_dim": 126}`, "linear_head_dim"},
		{"qwen3.8-27b", `"layer_types": ["sliding_attention"], "num_hidden_layers": 1`, "sliding_attention"},
		{"qwen3.8-27b", `"attention_bias": true`, "attention_bias"},
		{"qwen3.8-flash-next", `"ple_layer_ids": [4]`, "ple_layer_ids"},
		{"qwen3.8-flash-next", `"eos_token_id": null`, "eos_token_id"},
	} {
		_, err := model.Build(shapes.Config(c[0], c[1]))
		wantError(t, err, c[2])
	}
}

// A model that is built must also be one whose memory the back ends can plan.
func TestAnySettingGivesAModelOrAnError(t *testing.T) {
	values := []any{nil, -1, 0, 1, 2, 3, 5, 16, 0.5, 1e12, "", true, []int{}, []int{0}, []string{"full_attention"},
		map[string]any{}}
	rng, built := rand.New(rand.NewPCG(1, 1)), 0
	for trial := range 4000 {
		name := tinyModels[trial%len(tinyModels)]
		var config map[string]any
		must(0, json.Unmarshal(edited(name, ""), &config))
		settings, isNested := config["text_config"].(map[string]any)
		if !isNested {
			settings = config
		}
		keys := slices.Sorted(maps.Keys(settings))
		for range 2 {
			settings[keys[rng.IntN(len(keys))]] = values[rng.IntN(len(values))]
		}
		m, err := model.Build(must(json.Marshal(config)))
		if err != nil || len(m.Program.Ops) > 500 {
			continue
		}
		m.Randomize()
		limits := backend.Limits{Rows: 8, Outputs: 8, Slots: 1, Pages: 9}
		if _, err := cuda.Footprint(&driver.Device{SMs: 4, SharedBytes: 99 << 10}, m.Program, limits); err != nil ||
			cpu.Footprint(m.Program, limits, 1).Page == 0 {
			t.Fatalf("%s: %v", must(json.Marshal(config)), err)
		}
		built++
	}
	if built < 100 {
		t.Errorf("only %d were built", built)
	}
}

func TestANaNAmongFP8WeightsIsRefused(t *testing.T) {
	dir := t.TempDir()
	must(0, os.CopyFS(dir, os.DirFS("testdata/glm_moe_dsa-fp8")))
	file := must(os.ReadFile(filepath.Join(dir, "model.safetensors")))
	file[len(file)-1] = 0xff // the smallest type is stored last
	must(0, os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600))
	_, err := cpu.Compile(must(open(t, dir)).Program, backend.Limits{Rows: 1, Outputs: 1, Slots: 1, Pages: 1},
		cpu.Options{Threads: 1})
	wantError(t, err, "_proj.weight: it holds a NaN")
}

// variant opens a copy of a tiny model with changes to its config and to its safetensors header.
func variant(t *testing.T, name, changes, old, replacement string) (*model.Model, error) {
	dir := t.TempDir()
	file := must(os.ReadFile(filepath.Join("testdata", name, "model.safetensors")))
	end := 8 + binary.LittleEndian.Uint64(file)
	header := bytes.Replace(file[8:end], []byte(old), []byte(replacement), 1)
	file = append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), file[end:]...)
	if err := errors.Join(
		os.WriteFile(filepath.Join(dir, "config.json"), edited(name, changes), 0o600),
		os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600)); err != nil {
		t.Fatal(err)
	}
	return open(t, dir)
}

func TestMismatchedTensorsAreRefusedByName(t *testing.T) {
	for _, c := range []struct{ name, changes, old, replacement, cause string }{
		{"llama", `"num_hidden_layers": 3`, "", "", "lacks tensor model.layers.2."},
		{"llama", `"num_hidden_layers": 1`, "", "", `"model.layers.1.input_layernorm.weight" has no place`},
		{"llama", `"intermediate_size": 64`, "", "",
			"gate_proj.weight in model.safetensors has shape [48 32], but config.json implies [64 32]"},
		{"llama", `"tie_word_embeddings": false`, "", "", "lacks tensor lm_head.weight"},
		{"llama", "", "BF16", "I16", "has type I16"},
		{"llama-odd", `"mlp_bias": false`, "", "", "down_proj.bias"},
	} {
		_, err := variant(t, c.name, c.changes, c.old, c.replacement)
		wantError(t, err, c.cause)
	}
}

func TestTiedEmbeddingsMayBeStoredUnderEitherNameOrBoth(t *testing.T) {
	if _, err := variant(t, "llama", "", "model.embed_tokens.weight", "lm_head.weight"); err != nil {
		t.Error(err)
	}
	// The LM head and the embeddings are the first two tensors of this file, and have one size.
	dir := t.TempDir()
	file := must(os.ReadFile("testdata/qwen3/model.safetensors"))
	const size = 128 * 32 * 2
	data := file[8+binary.LittleEndian.Uint64(file):]
	copy(data, data[size:2*size])
	if err := errors.Join(
		os.WriteFile(filepath.Join(dir, "config.json"), edited("qwen3", `"tie_word_embeddings": true`), 0o600),
		os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600)); err != nil {
		t.Fatal(err)
	}
	if m := must(open(t, dir)); m.Untied {
		t.Error("a copy of the embeddings was loaded as a separate LM head")
	}
}

func TestAnLMHeadThatDiffersFromTiedEmbeddingsIsUsed(t *testing.T) {
	for _, name := range []string{"qwen3", "qwen3_5_moe", "glm_moe_dsa"} {
		var want reference
		must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", name+".json"))), &want))
		m := must(variant(t, name, `"tie_word_embeddings": true`, "", ""))
		found := compare(t, setup{threads: 1, rows: 256, pages: 20, cache: arith.F32}.start(t, m), want)
		if !m.Untied || !(found.worst <= 1e-3) {
			t.Errorf("%s: untied %t, %v", name, m.Untied, found)
		}
	}
}

func TestSmolLM3LeavesRoPEOutOfEveryFourthLayerByDefault(t *testing.T) {
	const layers = `"num_hidden_layers": 5, "layer_types": null, `
	listed := must(model.Build(edited("smollm3", layers+`"no_rope_layers": [1, 1, 1, 0, 1]`)))
	if !sameModel(must(model.Build(edited("smollm3", layers+`"no_rope_layers": null`))), listed) {
		t.Error("the default differs from the list")
	}
}
