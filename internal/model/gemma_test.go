package model_test

import (
	"fmt"
	"math"
	"reflect"
	"strings"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/model"
)

// The releases name the global layers' shape in settings that later versions of transformers no longer write.
func TestGemmasTwoWaysToGiveTheGlobalHeadsAgree(t *testing.T) {
	const released = `"per_layer_config": null, "global_head_dim": 16, "num_global_key_value_heads": 1`
	// In the dense model, the values have their own projection, and so num_global_key_value_heads does not count.
	if !reflect.DeepEqual(must(model.Build(edited("gemma4-dense", released))).Program,
		must(model.Build(edited("gemma4-dense", ""))).Program) {
		t.Error("the dense programs differ")
	}
	if !reflect.DeepEqual(must(buildAll(withSetting("gemma4", "global_head_dim", "16"))),
		must(buildAll(withSetting("gemma4", "head_dim", "")))) {
		t.Error("the programs with experts differ")
	}
}

func TestGemmasUnimplementedSettingsAreRefusedByName(t *testing.T) {
	ropes := func(full string) string {
		return `"rope_parameters": {"sliding_attention": {"rope_theta": 10}, "full_attention": ` + full + `}`
	}
	for changes, cause := range map[string]string{
		`"hidden_size_per_layer_input": 256`:                      "hidden_size_per_layer_input is 256",
		`"num_kv_shared_layers": 1`:                               "num_kv_shared_layers is 1",
		`"use_bidirectional_attention": "all"`:                    `use_bidirectional_attention is "all"`,
		`"attn_logit_softcapping": 50`:                            "attn_logit_softcapping is 50",
		`"final_logit_softcapping": 0`:                            "final_logit_softcapping is 0",
		`"per_layer_config": {"0": {"intermediate_size": 8}}`:     "per_layer_config.0.intermediate_size is set",
		`"enable_moe_block": true`:                                "num_experts is 0",
		ropes(`null`):                                             "full_attention: rope_theta must be given",
		ropes(`{"rope_type": "yarn", "rope_theta": 10}`):          `full_attention: rope_type is "yarn"`,
		ropes(`{"partial_rotary_factor": 0.5, "rope_theta": 10}`): "partial_rotary_factor is 0.5",
	} {
		_, err := model.Build(edited("gemma4-dense", changes))
		wantError(t, err, cause)
	}
}

func TestGemmasReleasesHaveTheirSizes(t *testing.T) {
	for release, want := range map[string]struct {
		billions float64
		// globalBytes is for one token in BF16: layers × KV heads × head_dim × 4.
		globalBytes, windowTables int
	}{
		"google--gemma-4-26B-A4B":      {25, 5 * 2 * 512 * 4, 13}, // a page has room for 2.5 of the 25 sliding layers
		"nvidia--Gemma-4-31B-IT-NVFP4": {31, 10 * 4 * 512 * 4, 10},
	} {
		m := must(model.Build(releasedConfig(t, release)))
		parameters := 0
		for _, w := range m.Program.Weights {
			parameters += w.Len()
		}
		groups, _ := m.Program.CacheGroups()
		if math.Round(float64(parameters)/1e9) != want.billions || m.HasMTP(nil) ||
			groups != (graph.CacheGroups{Window: 1024, WindowTables: want.windowTables}) {
			t.Errorf("%s has %d parameters and the cache groups %+v", release, parameters, groups)
		}

		limits := backend.Limits{Rows: 16, Outputs: 1, Slots: 1, Pages: 100, Context: 16}
		pageBytes := graph.PageTokens * want.globalBytes
		card := &driver.Device{Capability: 90, SMs: 132, SharedBytes: 227 << 10}
		if got := must(cuda.Footprint(card, m.Program, limits)).Page; got != pageBytes {
			t.Errorf("a page of %s has %d bytes on a GPU, want %d", release, got, pageBytes)
		}
		const oneHead = graph.PageTokens * 512 * 4 // by which the CPU may skew its pages
		if got := cpu.Footprint(m.Program, limits, 1).Page; got > pageBytes+oneHead {
			t.Errorf("a page of %s has %d bytes on the CPU, want about %d", release, got, pageBytes)
		}
	}
}

func TestGemmasNVFP4ReleaseQuantizesOnlyItsMLPs(t *testing.T) {
	m := must(model.Build(releasedConfig(t, "nvidia--Gemma-4-31B-IT-NVFP4")))
	m.AssumeFormats()
	for _, w := range m.Program.Weights {
		if want := strings.Contains(w.Name, ".mlp."); w.Scheme.Quantized() != want {
			t.Fatalf("%s is quantized: %t", w.Name, !want)
		}
	}
}

// The tensors have transformers' names and ModelOpt's form. A global layer has a scale for values, but no v_proj.
func TestGemmasNVFP4ReleaseBinds(t *testing.T) {
	const hidden, width, root = 5376, 21504, "model.language_model."
	tensors := map[string]tensor{}
	add := func(name, dtype string, shape ...int) {
		tensors[name] = tensor{DType: dtype, Shape: append([]int{}, shape...)}
	}
	add(root+"embed_tokens.weight", "BF16", 262144, hidden)
	add(root+"norm.weight", "BF16", hidden)
	add("model.vision_tower.std_bias", "BF16", 1152)
	add("model.embed_vision.embedding_projection.weight", "BF16", hidden, 1152)
	for i := range 60 {
		layer := fmt.Sprintf("%slayers.%d.", root, i)
		kvHeads, dim := 4, 512
		if i%6 != 5 {
			kvHeads, dim = 16, 256
			add(layer+"self_attn.v_proj.weight", "BF16", kvHeads*dim, hidden)
		}
		add(layer+"self_attn.q_proj.weight", "BF16", 32*dim, hidden)
		add(layer+"self_attn.k_proj.weight", "BF16", kvHeads*dim, hidden)
		add(layer+"self_attn.o_proj.weight", "BF16", hidden, 32*dim)
		add(layer+"self_attn.q_norm.weight", "BF16", dim)
		add(layer+"self_attn.k_norm.weight", "BF16", dim)
		add(layer+"self_attn.k_proj.k_scale", "F32")
		add(layer+"self_attn.v_proj.v_scale", "F32")
		add(layer+"layer_scalar", "BF16", 1)
		for _, norm := range []string{"input", "post_attention", "pre_feedforward", "post_feedforward"} {
			add(layer+norm+"_layernorm.weight", "BF16", hidden)
		}
		projections := map[string][2]int{"gate": {width, hidden}, "up": {width, hidden}, "down": {hidden, width}}
		for name, shape := range projections {
			module := layer + "mlp." + name + "_proj."
			add(module+"weight", "U8", shape[0], shape[1]/2)
			add(module+"weight_scale", "F8_E4M3", shape[0], shape[1]/16)
			add(module+"weight_scale_2", "F32")
			add(module+"input_scale", "F32")
		}
	}
	if _, err := open(t, writeSparse(t, releasedConfig(t, "nvidia--Gemma-4-31B-IT-NVFP4"), tensors)); err != nil {
		t.Error(err)
	}
}
