package model_test

import (
	"reflect"
	"testing"

	"lathe/internal/model"
)

// The sizes are worked out from the shapes and dtypes of the releases' tensors.
func TestGPTOSSsReleasesHaveTheirSizes(t *testing.T) {
	const hidden = 2880
	for release, c := range map[string]struct{ layers, experts int }{
		"openai--gpt-oss-20b": {24, 32}, "openai--gpt-oss-120b": {36, 128},
	} {
		m := must(model.Build(releasedConfig(t, release)))
		m.AssumeFormats()
		attention := (4096+2*512)*(hidden+1) + hidden*(4096+1) + 64
		expert := 3*hidden*hidden/32*17 + 2*3*hidden
		layer := 2*(attention+2*hidden+c.experts*(hidden+1)) + c.experts*expert
		if got, want := m.Program.WeightBytes(), c.layers*layer+2*(2*201088+1)*hidden; got != want {
			t.Errorf("%s has %d bytes of weights, want %d", release, got, want)
		}
		work := m.Program.Work()
		if work.TokenState != c.layers*2*8*64 || 2*work.WindowState != work.TokenState || work.Window != 128 {
			t.Errorf("%s has the KV cache %+v", release, work)
		}
	}
}

func TestGPTOSSsDefaultsAreThoseOfItsLargerRelease(t *testing.T) {
	released := must(model.Build(releasedConfig(t, "openai--gpt-oss-120b")))
	byDefault := must(model.Build([]byte(`{"model_type": "gpt_oss"}`)))
	if !reflect.DeepEqual(byDefault.Program, released.Program) || byDefault.MaxLen != released.MaxLen {
		t.Error("the models differ")
	}
}

func TestGPTOSSsWrongSettingsAreRefused(t *testing.T) {
	for changes, cause := range map[string]string{
		`"sliding_window": null`: "sliding_window is null",
		`"swiglu_limit": 0`:      "swiglu_limit",
		`"swiglu_alpha": 0`:      "swiglu_alpha",
		`"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}`: "not supported for gpt-oss",
	} {
		_, err := model.Build(edited("gpt_oss", changes))
		wantError(t, err, cause)
	}
}
