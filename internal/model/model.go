// Package model turns a config.json into a recorded graph.Program, and binds that program's weights to a checkpoint.
// Any setting that would change the model's mathematics and is not implemented is refused here, by name, before any
// weight is read.
//
// Each architecture has one forward pass, written with the blocks of package nn. A close relative of Llama is only a
// llamaVariant.
package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// Model is an architecture at one size.
type Model struct {
	Type    string
	Program *graph.Program
	// MaxLen is the longest context that the model was configured for.
	MaxLen int
	// Untied says that Bind found an LM head that differs from the embeddings, although the config ties the two.
	Untied bool
	// ActivationScales says that Bind found scales for quantized activations, which are not used.
	ActivationScales bool
	// KVScales is set by UseKVScales.
	KVScales []KVScale
	// UnimplementedTower says that the architecture has a vision tower, but that only its text model is implemented.
	UnimplementedTower bool

	declaredDType arith.DType     // the type of the weights, according to the config
	quantization  *quant.Config   // nil if the config declares none
	formats       map[string]bool // the names of the quantized weights' formats
	// skippedPrefixes start the names of the tensors that the target model does not use.
	skippedPrefixes []string
	trunk           *trunk
	mtp             *mtpHead // nil if the architecture has no MTP head
	tower           tower    // nil if the architecture has no vision tower
	nesting         nesting  // that of the released multimodal checkpoints
	config          []byte
	// rearrange, if set, presents a checkpoint's tensors in the form that the program's weights describe.
	rearrange func(*checkpoint.Weights) *checkpoint.Weights
}

type architecture struct {
	class string // the name of transformers' class, without ForCausalLM
	build func(config []byte) (*Model, error)
	fixed []fixedSetting
}

// architectures is keyed by model_type.
var architectures = map[string]architecture{
	"llama":      {"Llama", llama.build, fixedInLlama},
	"qwen2":      {"Qwen2", qwen2.build, nil},
	"qwen3":      {"Qwen3", qwen3.build, fixedInQwen3},
	"qwen3_moe":  {"Qwen3Moe", qwen3MoE.build, fixedInQwen3MoE},
	"smollm3":    {"SmolLM3", smolLM3.build, nil},
	"mistral":    {"Mistral", mistral.build, fixedInMistral},
	"ministral":  {"Ministral", mistral.build, fixedInMistral},
	"granitemoe": {"GraniteMoe", graniteMoE.build, nil},

	"qwen3_next": {"Qwen3Next", buildQwen3Next, fixedInQwen3Next},
	"glm4_moe":   {"Glm4Moe", buildGLM4, fixedInEveryGLM},
	"gpt_oss":    {"GptOss", buildGPTOSS, nil},
	"minimax_m2": {"MiniMaxM2", buildMiniMax, fixedInMiniMax},

	"gemma4": {"Gemma4", buildGemma4, fixedInGemma4},

	"qwen3_vl":     {"Qwen3VL", qwen3VL.buildQwen3VL, fixedInQwen3VL},
	"qwen3_vl_moe": {"Qwen3VLMoe", qwen3VLMoE.buildQwen3VL, fixedInQwen3VLMoE},

	"idefics3": {"Idefics3", buildIdefics3, fixedInIdefics3},
	"smolvlm":  {"SmolVLM", buildIdefics3, fixedInIdefics3},

	"qwen3_5":     {"Qwen3_5", qwen35Variant{dense: true}.build, fixedInQwen35},
	"qwen3_5_moe": {"Qwen3_5Moe", qwen35Variant{}.build, fixedInQwen35MoE},
	"qwen4_exp":   {"Qwen4Exp", buildQwen4, fixedInQwenHybrids},
	"glm_moe_dsa": {"GlmMoeDsa", glmDSA.build, fixedInGLM},
	"glm5_next":   {"Glm5Next", buildGLMNext, fixedInGLMNext},

	"glm4_moe_lite": {"Glm4MoeLite", glmLite.build, fixedInDeepSeekV3},
	"deepseek_v3":   {"DeepseekV3", deepSeekV3.build, fixedInDeepSeekV3},
	"deepseek_v32":  {"DeepseekV32", deepSeekV32.build, fixedInDeepSeekV32},
	"kimi_k2":       {"DeepseekV3", deepSeekV3.build, fixedInDeepSeekV3},
	"kimi_k25":      {"KimiK25", buildKimiK25, fixedInDeepSeekV3},
}

// Build records the model that a config.json describes. The model's weights are not yet bound. The error may join
// several reasons for refusal, and an unsupported architecture comes first.
func Build(config []byte) (*Model, error) {
	m, err := build(config)
	if err != nil {
		return nil, inConfigFile(err)
	}
	m.config = config
	return m, nil
}

// inConfigFile names the file in each of the errors that err joins.
func inConfigFile(err error) error {
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return fmt.Errorf("config.json: %w", err)
	}
	var each []error
	for _, err := range joined.Unwrap() {
		each = append(each, inConfigFile(err))
	}
	return errors.Join(each...)
}

func build(config []byte) (*Model, error) {
	config, err := flatten(config)
	if err != nil {
		return nil, err
	}
	var c struct {
		Type       string   `json:"model_type"`
		Classes    []string `json:"architectures"`
		DType      string   `json:"dtype"`
		TorchDType string   `json:"torch_dtype"`
	}
	if err := decode(config, &c); err != nil {
		return nil, err
	}
	modelType := strings.TrimSuffix(c.Type, "_text")
	dtype := cmp.Or(c.DType, c.TorchDType)
	arch, badArchitecture := findArchitecture(modelType, c.Classes)
	quantization, badFormat := quant.ReadConfig(func(v any) error { return decode(config, v) }, dtype)
	if badArchitecture != nil {
		return nil, errors.Join(badArchitecture, badFormat)
	}
	m, err := arch.build(config)
	badSettings := checkFixed(config, withFixedEverywhere(arch.fixed))
	if err := errors.Join(badFormat, badSettings, err); err != nil {
		return nil, err
	}
	m.Type = modelType
	m.quantization = quantization
	m.formats = map[string]bool{}
	m.declaredDType = map[string]arith.DType{"float16": arith.F16, "float32": arith.F32}[dtype]
	return m, nil
}

func findArchitecture(modelType string, classes []string) (architecture, error) {
	arch, ok := architectures[modelType]
	if !ok {
		name := fmt.Sprintf("model_type %q", modelType)
		if len(classes) > 0 {
			name = fmt.Sprintf("%q (%s)", classes[0], name)
		}
		return arch, fmt.Errorf("the architecture %s is not supported; use a model of type %s",
			name, strings.Join(slices.Sorted(maps.Keys(architectures)), ", "))
	}
	generatesText := func(class string) bool {
		return sameClass(class, arch.class+"ForCausalLM") || sameClass(class, arch.class+"ForConditionalGeneration")
	}
	if len(classes) > 0 && !slices.ContainsFunc(classes, generatesText) {
		return arch, fmt.Errorf("architectures is %q, not a text generator that Lathe knows; "+
			"use a %sForCausalLM checkpoint", classes, arch.class)
	}
	return arch, nil
}

// sameClass ignores case and underscores, in which a release's own code and transformers may differ.
func sameClass(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, "_", ""), strings.ReplaceAll(b, "_", ""))
}

// textTypeSetting is the name under which flatten keeps the model_type of a text_config.
const textTypeSetting = "text_config.model_type"

// flatten moves the settings of a multimodal model's text_config to the top level. The few settings that describe the
// whole checkpoint keep their top-level values.
func flatten(config []byte) ([]byte, error) {
	var top map[string]json.RawMessage
	var nested struct {
		Text map[string]json.RawMessage `json:"text_config"`
	}
	if err := cmp.Or(decode(config, &top), decode(config, &nested)); err != nil || nested.Text == nil {
		return config, err
	}
	if textType, set := nested.Text["model_type"]; set {
		nested.Text[textTypeSetting] = textType
	}
	wholeCheckpoint := []string{"model_type", "architectures", "dtype", "torch_dtype", "tie_word_embeddings",
		"quantization_config", "compression_config", "quantization", "vision_config"}
	for _, s := range fixedEverywhere {
		wholeCheckpoint = append(wholeCheckpoint, s.name)
	}
	for _, key := range wholeCheckpoint {
		if value, set := top[key]; set && string(value) != "null" {
			nested.Text[key] = value
		}
	}
	return json.Marshal(nested.Text)
}

// Rejects reports whether a config is refused, for its text model or for its vision tower. checkpoint.Override uses it
// to find out which settings are read.
func Rejects(config []byte) bool {
	m, err := Build(config)
	if err == nil && m.HasTower() {
		_, err = m.Vision(nil)
	}
	return err != nil
}
