package quant

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

func readSettings(settings string) (*Config, error) {
	config := `{"quantization_config": {` + settings + `}}`
	return ReadConfig(func(v any) error { return json.Unmarshal([]byte(config), v) }, "bfloat16")
}

// compressed returns compressed-tensors' settings for one group of all the linear modules.
func compressed(format, weights string) string {
	return fmt.Sprintf(`"quant_method": "compressed-tensors", "format": %q,
		"config_groups": {"a": {"targets": ["Linear"], "weights": {%s}}}`, format, weights)
}

const (
	gptq4  = `"quant_method": "gptq", "bits": 4, "group_size": 128, `
	group4 = `"num_bits": 4, "group_size": 128`
)

func TestUnimplementedVariantsAreRefusedByName(t *testing.T) {
	packed := compressed("pack-quantized", group4)
	for _, c := range [][2]string{
		{`"quant_method": "fp8", "fmt": "e5m2"`, `fmt "e5m2"`},
		{`"quant_method": "fp8", "scale_fmt": "other"`, "scale_fmt"},
		{`"quant_method": "fp8", "store_dtype": "mxfp4"`, "mxfp4"},
		{`"quant_method": "fp8", "weight_block_size": [128]`, "weight_block_size [128]"},
		{`"quant_method": "fp8", "ignored_layers": 3`, "has ignored_layers of the wrong type"},
		{`"quant_algo": "W4A8_AWQ"`, "W4A8_AWQ"},
		{`"quant_algo": "NVFP4", "group_size": 32`, "group_size 32"},
		{`"quantization": {"quant_algo": "NVFP4", "pre_quant_scale": true}`, "pre_quant_scale"},
		{`"quant_algo": "MIXED_PRECISION"`, "quantized_layers"},
		{`"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "MXFP8"}}`, `"MXFP8" for "a.b"`},
		{gptq4 + `"desc_act": true`, "desc_act"},
		{gptq4 + `"bits": 3`, "3 bits"},
		{gptq4 + `"group_size": 0`, "group_size 0"},
		{gptq4 + `"checkpoint_format": "bitblas"`, "bitblas"},
		{gptq4 + `"is_marlin_format": true`, "is_marlin_format"},
		{gptq4 + `"pack_dtype": "int16"`, "pack_dtype"},
		{gptq4 + `"rotation": "hadamard"`, "rotation"},
		{gptq4 + `"dynamic": {"+:.*up_proj": {"bits": 2}}`, "2 bits"},
		{`"quant_method": "awq", "version": "GEMV"`, "GEMV"},
		{`"quant_method": "awq", "bits": 8`, "8 bits"},
		{`"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp"`, "mx_fp"},
		{`"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"`, "packing_format"},
		{`"quant_method": "intel/auto-round", "backend": "auto_round:gptq:marlin"`, "gptq:marlin"},
		{`"quant_method": "intel/auto-round", "backend": "itrex"`, `backend "itrex"`},
		{compressed("pack-quantized", group4+`, "actorder": "group"`), "actorder"},
		{compressed("pack-quantized", group4+`, "actorder": true`), "actorder"},
		{compressed("pack-quantized", group4+`, "actorder": {}`), "actorder"},
		{compressed("pack-quantized", `"num_bits": 2`), "2 bits"},
		{compressed("marlin-24", group4), "marlin-24"},
		{compressed("dense", `"type": "float"`), `format "dense"`},
		{compressed("mxfp8-quantized", `"type": "float", "group_size": 32`), "mxfp8-quantized"},
		{compressed("float-quantized", `"type": "float", "symmetric": false`), "not symmetric"},
		{compressed("nvfp4-pack-quantized", group4+`, "type": "float"`), "NVFP4 with the group_size 128"},
		{strings.Replace(packed, "Linear", "Embedding", 1), "embeddings"},
		{packed + `, "sparsity_config": {"format": "sparse-24-bitmask"}`, "sparsity_config"},
		{packed + `, "transform_config": {"config_groups": {"u": {}}}`, "transform_config"},
		{packed + `, "ignore": ["re:(a"]`, `regular expression "(a"`},
		{packed + `, "ignore": ["re:` + strings.Repeat("a", maxPatternBytes) + `"]`, "bytes of patterns"},
	} {
		if _, err := readSettings(c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.200s: got the error %v, want one naming %s", c[0], err, c[1])
		}
	}
}

func TestEachSpellingPredictsItsFormats(t *testing.T) {
	const up, none = "model.language_model.layers.1.mlp.up_proj", "unquantized"
	for _, c := range [][3]string{
		{`"quant_method": "FP8", "activation_scheme": "static"`, up, "FP8 per tensor"},
		{`"quant_method": "fp8", "weight_block_size": [64, 32], "scale_fmt": "ue8m0"`, up, "FP8 in blocks of 64x32"},
		{`"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp"]`, up, none},
		{`"quant_method": "fp8", "ignored_layers": ["p_proj", "layers.11"]`, up, "FP8 per tensor"},
		{`"quant_method": "fp8"`, "model.layers.1.mlp.gate", none},
		{`"quant_method": "fp8"`, "lm_head", none},
		{`"quant_method": "fbgemm_fp8"`, up, "FP8 per row"},
		{`"quant_method": "mxfp4"`, up, none},
		{`"quant_algo": "FP8_PB_WO"`, up, "FP8 in blocks of 128x128"},
		{`"quant_algo": "NVFP4", "ignore": ["*.layers.1*"]`, up, none},
		{`"quant_algo": "NVFP4", "ignore": ["*.layers.?.self_attn"]`, up, "NVFP4"},
		{`"quant_algo": "NVFP4", "ignore": ["mtp*"]`, "lm_head", "NVFP4"},
		{`"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}`, up, none},
		{`"w_bit": 4, "q_group_size": 64, "version": "GEMM"`, up, "AWQ INT4 in groups of 64 with zero points"},
		{`"bits": 8, "desc_act": true, "source_file": "quantize_config.json"`, up, "GPTQ INT8 per row"},
		{gptq4 + `"desc_act": true, "static_groups": true`, up, "GPTQ INT4 in groups of 128"},
		{gptq4 + `"lm_head": true`, "lm_head", "GPTQ INT4 in groups of 128"},
		{gptq4 + `"modules_in_block_to_quantize": [["self_attn.q_proj"]]`, up, none},
		{gptq4 + `"dynamic": {"-:.*up_": {}, "+:.*mlp": {"bits": 8}}`, up, none},
		{gptq4 + `"dynamic": {"-:.*down_": {}, "+:.*mlp": {"bits": 8}}`, up, "GPTQ INT8 in groups of 128"},
		{gptq4 + `"dynamic": null`, up, "GPTQ INT4 in groups of 128"},
		{gptq4 + `"quant_method": "auto-round", "extra_config": {"` + up + `": {"bits": 16}}`, up, none},
		{gptq4 + `"quant_method": "auto-round", "extra_config": {"mlp.*": {"bits": 8}}`, up,
			"GPTQ INT8 in groups of 128"},
		{compressed("pack-quantized", group4+`, "actorder": "weight"`), "lm_head", "INT4 in groups of 128"},
		{compressed("naive-quantized", group4), up, "INT8 in groups of 128"},
		{compressed("naive-quantized", `"type": "float"`) + `, "ignore": ["model.layers.1.mlp"]`, up, "FP8 per tensor"},
	} {
		config, err := readSettings(c[0])
		if err != nil {
			t.Errorf("%s: %v", c[0], err)
		} else if got := config.Format(c[1]).String(); got != c[2] {
			t.Errorf("%s: %s is %s, want %s", c[0], c[1], got, c[2])
		}
	}
}

func TestPatternsMatchAsInPython(t *testing.T) {
	const module = "model.layers.12.mlp.gate_proj"
	for expression, want := range map[string]bool{
		`.*mlp\.gate`: true, `.*mlp\.gate$`: false, `mlp`: false, `.*proj\Z`: true, `(?i)MODEL`: true, `MODEL`: false,
		`model\.layers\.\d{2}\.`: true, `model\.layers\.\d{,1}\.`: false, `.*\.(1[0-2]|3)\.`: true, `.*\.[^1]2`: false,
		`(?!.*attn).*_proj`: true, `(?!.*mlp).*_proj`: false, `(?=model)m`: true, `(?=layers)m`: false,
		`.*(?<=gate)_proj`: true, `.*(?<!gate)_proj`: false, `.*\bgate\b`: false, `.*\bmlp\b`: true,
		`(?P<x>\w+\.)+gate`: true, `(x*)*model`: true, `\(?!x`: false, `(?:a|b)?m.+?j$`: true,
	} {
		p, err := parsePattern(expression)
		if err != nil || p.matches(newQuery(module)) != want {
			t.Errorf("%s: want %v; the error is %v", expression, want, err)
		}
	}
}

// Without the limit, neither of these would ever end.
func TestAPatternsWorkIsLimited(t *testing.T) {
	for _, expression := range []string{`((.*)*)*x`, `(?!(.|.?)+x)`} {
		p, err := parsePattern(expression)
		if err != nil {
			t.Fatal(err)
		}
		q := newQuery("model.language_model.layers.12.self_attn.q_proj")
		if p.matches(q) || q.steps >= 0 {
			t.Errorf("%s matched, or left %d steps", expression, q.steps)
		}
	}
}
