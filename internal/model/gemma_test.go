package model_test

import (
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
