package model_test

import (
	"reflect"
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
