package model_test

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/checkpoint"
	"lathe/internal/model"
	"lathe/internal/testenv"
)

const asKimiK2 = `"model_type": "kimi_k2"`

func TestKimiK2IsDeepSeekV3(t *testing.T) {
	kimi := must(model.Build(edited("deepseek_v3", asKimiK2)))
	deepSeek := must(model.Build(edited("deepseek_v3", "")))
	if kimi.Type != "kimi_k2" || !reflect.DeepEqual(kimi.Program, deepSeek.Program) {
		t.Errorf("the %s model has another program", kimi.Type)
	}
}

func TestKimiK25LoadsWithItsOlderLayerNames(t *testing.T) {
	eachOf(t, []string{"kimi_k25"}, func(t *testing.T, _ *model.Model, want reference, _ bool) {
		m, err := open(t, writeEdited(t, "kimi_k25", "", func(all map[string]storedTensor) {
			for _, name := range slices.Collect(maps.Keys(all)) {
				if rest, ok := strings.CutPrefix(name, "language_model.model.layers."); ok {
					all["language_model.layers."+rest] = all[name]
					delete(all, name)
				}
			}
		}))
		if err != nil {
			t.Fatal(err)
		}
		wantMatch(t, setup{threads: 1}, m, want)
	})
}

func TestKimiK25IsSizedWithExclusionsUnderItsOlderLayerNames(t *testing.T) {
	m := must(model.Build(edited("kimi_k25", `"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8",
		"ignore": ["language_model.layers.0.self_attn*"]}`)))
	m.AssumeFormats()
	var quantized []string
	for _, w := range m.Program.Weights {
		if strings.HasSuffix(w.Name, "o_proj.weight") && w.Scales != nil {
			quantized = append(quantized, w.Name)
		}
	}
	if want := []string{"model.layers.1.self_attn.o_proj.weight"}; !slices.Equal(quantized, want) {
		t.Errorf("%v are quantized, want %v", quantized, want)
	}
}

func TestReleasedMLAModelsHaveTheirPublishedSizes(t *testing.T) {
	const latent = 512 + 64
	for release, want := range map[string]struct {
		billions, tokenState int
		hasMTP               bool
	}{
		"zai-org--GLM-4.7-Flash":     {29, 47 * latent, true},
		"deepseek-ai--DeepSeek-R1":   {671, 61 * latent, true},
		"deepseek-ai--DeepSeek-V3.2": {671, 61 * latent, true},
		"moonshotai--Kimi-K2.5":      {1026, 61 * latent, false},
	} {
		m := must(model.Build(must(checkpoint.Open(testenv.Data(t, "released/"+release))).Config))
		parameters := 0
		for _, w := range m.Program.Weights {
			parameters += w.Len()
		}
		tokenState := m.Program.Work().TokenState
		if parameters/1e9 != want.billions || tokenState != want.tokenState || m.HasMTP(nil) != want.hasMTP {
			t.Errorf("%s has %d parameters, %d cached numbers a token, and an MTP head: %t; want %+v",
				release, parameters, tokenState, m.HasMTP(nil), want)
		}
	}
}
