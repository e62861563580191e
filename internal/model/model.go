// Package model turns a config.json into a recorded program, and binds its weights to a checkpoint.
// Whatever would change the mathematics and is not implemented is refused here, by name, before any
// weight is read.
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
	"lathe/internal/graph"
)

// Model is an architecture at one size.
type Model struct {
	Type    string
	Program *graph.Program
	// MaxLen is the longest context that the model was configured for.
	MaxLen int

	declared arith.Format // what the config says its weights are
}

type architecture struct {
	class string // transformers' class for text generation
	build func(modelType string, config []byte) (*Model, error)
}

// architectures is keyed by model_type.
var architectures = map[string]architecture{
	"llama": {"LlamaForCausalLM", buildLlama},
	"qwen2": {"Qwen2ForCausalLM", buildLlama},
	"qwen3": {"Qwen3ForCausalLM", buildLlama},
}

// Build records the model that a config.json describes. Its weights are not yet bound.
func Build(config []byte) (*Model, error) {
	m, err := build(config)
	if err != nil {
		return nil, fmt.Errorf("config.json: %w", err)
	}
	return m, nil
}

func build(config []byte) (*Model, error) {
	var c struct {
		Type         string         `json:"model_type"`
		Classes      []string       `json:"architectures"`
		DType        string         `json:"dtype"`
		TorchDType   string         `json:"torch_dtype"`
		Quantization map[string]any `json:"quantization_config"`
	}
	if err := decode(config, &c); err != nil {
		return nil, err
	}
	arch, ok := architectures[c.Type]
	if !ok {
		return nil, fmt.Errorf("the architecture (model_type) %q is not supported; use a model of type %s",
			c.Type, strings.Join(slices.Sorted(maps.Keys(architectures)), ", "))
	}
	if len(c.Classes) > 0 && !slices.ContainsFunc(c.Classes, func(class string) bool { return strings.EqualFold(class, arch.class) }) {
		return nil, fmt.Errorf("architectures is %q, not a text generator that Lathe knows; use a %s checkpoint", c.Classes, arch.class)
	}
	if len(c.Quantization) > 0 {
		return nil, errors.New("quantization_config is not supported; use the model's BF16, F16 or F32 release")
	}
	m, err := arch.build(c.Type, config)
	if err != nil {
		return nil, err
	}
	m.Type = c.Type
	m.declared = map[string]arith.Format{"float16": arith.F16, "float32": arith.F32}[cmp.Or(c.DType, c.TorchDType)]
	return m, nil
}

// decode fills in the settings that config has, over the defaults already in v.
func decode(config []byte, v any) error {
	err := json.Unmarshal(config, v)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s has the wrong type (%s); correct it or download the file again", wrong.Field, wrong.Value)
	}
	return err
}

// unsupported is the error for a setting that changes the mathematics.
func unsupported(setting string, value any, supported string) error {
	return fmt.Errorf("%s is %v, which changes the model's mathematics and is not implemented; use a checkpoint with %s",
		setting, value, supported)
}

// A size is a setting and its limit, which is far above any real model and keeps products in range.
type size struct {
	setting      string
	value, limit int
}

func checkSizes(sizes ...size) error {
	for _, s := range sizes {
		if s.value < 1 || s.value > s.limit {
			return fmt.Errorf("%s is %d; it must be from 1 to %d", s.setting, s.value, s.limit)
		}
	}
	return nil
}
