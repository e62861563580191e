package quant

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"lathe/internal/arith"
)

// This file reads GPTQ, AWQ, and AutoRound, which writes the packings of those two.

// integerSettings describe a whole checkpoint. Some modules may override them.
type integerSettings struct {
	Bits      int  `json:"bits"`
	Group     int  `json:"group_size"`
	Symmetric bool `json:"sym"`
	// ActOrder puts the inputs in groups by the size of their activations, unless the groups are static.
	ActOrder     bool   `json:"desc_act"`
	StaticGroups bool   `json:"static_groups"`
	DataType     string `json:"data_type"`
}

func (s integerSettings) format(p Packing) (Format, error) {
	switch {
	case s.ActOrder && !s.StaticGroups && s.Group != -1:
		return Format{}, unsupported("groups in activation order (desc_act)")
	case !isOneOf(s.DataType, "", "int"):
		return Format{}, unsupportedf("the data_type %q", s.DataType)
	}
	return integerFormat(p, s.Bits, s.Group, arith.F16, p == AWQ || !s.Symmetric)
}

// overridden returns the format of a module that has settings of its own. With 16 bits or more, it is not quantized.
func (s integerSettings) overridden(p Packing, changes []byte) (Format, error) {
	if err := json.Unmarshal(changes, &s); err != nil || s.Bits >= 16 {
		return Format{}, err
	}
	return s.format(p)
}

// gptqSettings are those of AutoGPTQ, GPTQModel and transformers. GPTQModel writes them for AWQ too.
type gptqSettings struct {
	integerSettings
	excludedModules
	Format           string          `json:"format"`
	CheckpointFormat string          `json:"checkpoint_format"`
	Marlin           bool            `json:"is_marlin_format"`
	PackDType        string          `json:"pack_dtype"`
	LMHead           bool            `json:"lm_head"`
	Rotation         any             `json:"rotation"`
	Adapter          any             `json:"adapter"`
	Dynamic          json.RawMessage `json:"dynamic"`
	// InBlock, if it is set, lists the modules of a decoder layer that are quantized. It may be a list of lists.
	InBlock json.RawMessage `json:"modules_in_block_to_quantize"`
}

func readGPTQ(c *Config, decode Decoder, _ arith.DType) error {
	s := gptqSettings{integerSettings: integerSettings{Group: -1, Symmetric: true}}
	if err := decode(&s); err != nil {
		return err
	}
	format := cmp.Or(s.CheckpointFormat, s.Format, "gptq")
	packing, known := map[string]Packing{"gptq": GPTQ, "gptq_v2": GPTQv2}[strings.ToLower(format)]
	if !known {
		return unsupportedf("the checkpoint_format %q", format)
	}
	return s.addRules(c, packing)
}

func readAWQ(c *Config, decode Decoder, _ arith.DType) error {
	var s struct {
		gptqSettings
		Version  string `json:"version"`
		Backend  string `json:"backend"`
		OldBits  int    `json:"w_bit"`
		OldGroup int    `json:"q_group_size"`
	}
	if err := decode(&s); err != nil {
		return err
	}
	for _, version := range []string{s.Version, s.Format, s.CheckpointFormat} {
		if !isOneOf(version, "", "gemm") {
			return unsupportedf("AWQ's version %q", version)
		}
	}
	if isOneOf(s.Backend, "llm-awq") {
		return unsupportedf("AWQ's backend %q", s.Backend)
	}
	s.Bits = cmp.Or(s.OldBits, s.Bits, 4)
	s.Group = cmp.Or(s.OldGroup, s.Group, 128)
	return s.addRules(c, AWQ)
}

func (s *gptqSettings) addRules(c *Config, packing Packing) error {
	switch {
	case s.Marlin:
		return unsupported("Marlin's packing (is_marlin_format)")
	case !isOneOf(s.PackDType, "", "int32", "torch.int32"):
		return unsupportedf("the pack_dtype %q", s.PackDType)
	case s.Rotation != nil:
		return unsupportedf("the rotation %v", s.Rotation)
	case s.Adapter != nil:
		return unsupported("an adapter")
	}
	format, err := s.format(packing)
	if err != nil {
		return err
	}
	c.allow(format)
	quantized := s.quantizedModules()
	c.add(func(q *query) bool { return !quantized(q) }, Format{})
	// The first pattern that matches decides, so the members are read in their order.
	gjson.ParseBytes(s.Dynamic).ForEach(func(key, changes gjson.Result) bool {
		if key.Exists() {
			err = s.addDynamicRule(c, packing, key.String(), changes.Raw)
		}
		return err == nil
	})
	return cmp.Or(err, c.addExcept(s.excludedModules, quantized, format))
}

func (s *gptqSettings) quantizedModules() selector {
	var inBlock moduleList
	for _, entry := range gjson.ParseBytes(s.InBlock).Array() {
		for _, name := range entry.Array() {
			inBlock.addName(name.String())
		}
	}
	return func(q *query) bool {
		if lmHead(q) {
			return s.LMHead
		}
		return decoderMatrices(q) && (inBlock.names == nil || inBlock.loosely(q))
	}
}

// addDynamicRule adds a member of GPTQModel's "dynamic". A pattern that starts with "-:" excludes modules.
func (s *gptqSettings) addDynamicRule(c *Config, packing Packing, key, changes string) error {
	var list moduleList
	expression, excludes := strings.CutPrefix(key, "-:")
	if err := c.addPattern(&list, strings.TrimPrefix(expression, "+:")); err != nil {
		return err
	}
	if excludes {
		c.add(list.exactly, Format{})
		return nil
	}
	format, err := s.overridden(packing, []byte(changes))
	c.add(list.exactly, format)
	return err
}

// autoRoundPackings has AutoRound's names for its packings. Its own packing is GPTQ's with plain zero points.
var autoRoundPackings = map[string]Packing{
	"auto_round:auto_gptq": GPTQ, "auto_round:auto_awq": AWQ, "auto_round": GPTQv2, "auto_round:gptqmodel": GPTQv2,
}

// backendPacking returns the packing of an early AutoRound release. That has no packing_format, and names the kernel
// for which it was packed, such as "auto_round:exllamav2" or "auto_round:gptq:exllamav2".
func backendPacking(backend string) (Packing, error) {
	switch {
	case strings.Contains(backend, "marlin"):
		return 0, unsupportedf("the backend %q", backend)
	case strings.Contains(backend, "awq"):
		return AWQ, nil
	case strings.Contains(backend, "gptqmodel"):
		return GPTQv2, nil
	case strings.Contains(backend, "gptq"), isOneOf(backend, "", "auto"):
		return GPTQ, nil
	case strings.HasPrefix(backend, "auto_round"):
		return GPTQv2, nil
	}
	return 0, unsupportedf("the backend %q", backend)
}

func autoRoundPacking(packingFormat, backend string) (Packing, error) {
	if packingFormat == "" {
		return backendPacking(backend)
	}
	packing, known := autoRoundPackings[packingFormat]
	if !known {
		return 0, unsupportedf("the packing_format %q", packingFormat)
	}
	return packing, nil
}

func readAutoRound(c *Config, decode Decoder, _ arith.DType) error {
	var s struct {
		integerSettings
		Packing string                     `json:"packing_format"`
		Backend string                     `json:"backend"`
		Modules map[string]json.RawMessage `json:"extra_config"`
	}
	s.Symmetric = true
	if err := decode(&s); err != nil {
		return err
	}
	packing, err := autoRoundPacking(s.Packing, s.Backend)
	if err != nil {
		return err
	}
	format, err := s.format(packing)
	if err != nil {
		return err
	}
	lists := map[Format]*moduleList{}
	for _, module := range slices.Sorted(maps.Keys(s.Modules)) {
		own, err := s.overridden(packing, s.Modules[module])
		if err != nil {
			return err
		}
		if lists[own] == nil {
			lists[own] = &moduleList{}
			c.add(lists[own].exactly, own)
		}
		if !strings.ContainsAny(module, `*+?^$([|\`) {
			lists[own].addName(module)
		} else if err := c.addPattern(lists[own], ".*(?:"+module+")"); err != nil {
			return err
		}
	}
	c.add(decoderMatrices, format)
	return nil
}
