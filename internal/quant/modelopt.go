package quant

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lathe/internal/arith"
)

// modelOptFormats maps each quant_algo of NVIDIA's ModelOpt to the format of its weights.
var modelOptFormats = map[string]Format{
	"FP8":                       fp8PerTensor,
	"W8A16_FP8":                 fp8PerTensor,
	"FP8_PER_CHANNEL_PER_TOKEN": fp8PerRow,
	"FP8_PB_WO":                 fp8PerBlock,
	"FP8_BLOCK_SCALES":          fp8PerBlock,
	"NVFP4":                     {Scheme: NVFP4(GlobalFactor)},
	"W4A16_NVFP4":               {Scheme: NVFP4(GlobalFactor)},
}

// modelOptAlgorithm describes a whole checkpoint, or one module of a mixed one.
type modelOptAlgorithm struct {
	Name          string `json:"quant_algo"`
	Group         int    `json:"group_size"`
	PreQuantScale bool   `json:"pre_quant_scale"`
}

func (a modelOptAlgorithm) format() (Format, error) {
	format, known := modelOptFormats[strings.ToUpper(a.Name)]
	switch {
	case !known:
		return Format{}, unsupportedf("ModelOpt's quant_algo %q", a.Name)
	case a.PreQuantScale:
		return Format{}, unsupported("scales for the inputs (pre_quant_scale)")
	case format.Element == E2M1 && a.Group != 0 && a.Group != format.Block.Inputs:
		return Format{}, unsupportedf("NVFP4 with the group_size %d", a.Group)
	}
	return format, nil
}

// modelOptSettings are at the top of a quantization_config, or in the member "quantization" of hf_quant_config.json.
type modelOptSettings struct {
	modelOptAlgorithm
	KVCache  string                       `json:"kv_cache_quant_algo"`
	Excluded []string                     `json:"exclude_modules"`
	Ignored  []string                     `json:"ignore"`
	Modules  map[string]modelOptAlgorithm `json:"quantized_layers"`
	Groups   map[string]configGroup       `json:"config_groups"`
}

func readModelOpt(c *Config, decode Decoder, _ arith.DType) error {
	var top struct {
		modelOptSettings
		Nested *modelOptSettings `json:"quantization"`
	}
	if err := decode(&top); err != nil {
		return err
	}
	s := cmp.Or(top.Nested, &top.modelOptSettings)
	excluded := slices.Concat(s.Excluded, s.Ignored)
	listed, err := c.wildcards(excluded)
	if err != nil {
		return err
	}
	c.add(listed, Format{})
	switch {
	case s.Name == "" && s.KVCache != "":
		return nil // only the KV cache has scales
	case strings.EqualFold(s.Name, "MIXED_PRECISION"):
		return c.addMixedPrecision(s)
	}
	for _, group := range s.Groups {
		if group.Weights != nil && group.Weights.Group > s.Group {
			s.Group = group.Weights.Group
		}
	}
	format, err := s.format()
	c.add(decoderMatrices, format)
	if len(excluded) > 0 { // ModelOpt's list has the LM head, unless that is quantized
		c.add(lmHead, format)
	}
	return err
}

func (c *Config) addMixedPrecision(s *modelOptSettings) error {
	if len(s.Modules) == 0 {
		return unsupported(`the quant_algo "MIXED_PRECISION" without quantized_layers`)
	}
	lists := map[Format]*moduleList{}
	for _, module := range slices.Sorted(maps.Keys(s.Modules)) {
		format, err := s.Modules[module].format()
		if err != nil {
			return fmt.Errorf("%w for %.200q", err, module)
		}
		if lists[format] == nil {
			lists[format] = &moduleList{}
			c.add(lists[format].loosely, format)
		}
		lists[format].addName(module)
	}
	return nil
}
