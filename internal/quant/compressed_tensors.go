package quant

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"lathe/internal/arith"
)

// A configGroup is a member of compressed-tensors' config_groups.
type configGroup struct {
	Targets []string    `json:"targets"`
	Format  string      `json:"format"`
	Weights *weightArgs `json:"weights"`
}

// weightArgs is compressed-tensors' QuantizationArgs.
type weightArgs struct {
	Bits      int    `json:"num_bits"`
	Type      string `json:"type"`
	Symmetric *bool  `json:"symmetric"`
	Strategy  string `json:"strategy"`
	Group     int    `json:"group_size"`
	Block     []int  `json:"block_structure"`
	ActOrder  any    `json:"actorder"`
	Dynamic   any    `json:"dynamic"`
}

func readCompressedTensors(c *Config, decode Decoder, dtype arith.DType) error {
	var s struct {
		Format   string                 `json:"format"`
		Groups   map[string]configGroup `json:"config_groups"`
		Ignored  []string               `json:"ignore"`
		KVCache  any                    `json:"kv_cache_scheme"`
		Sparsity struct {
			Format string `json:"format"`
		} `json:"sparsity_config"`
		Transforms struct {
			Groups map[string]json.RawMessage `json:"config_groups"`
		} `json:"transform_config"`
	}
	if err := decode(&s); err != nil {
		return err
	}
	switch {
	case !isOneOf(s.Sparsity.Format, "", "dense"): // a dense file simply has zeros among its weights
		return unsupportedf("a sparsity_config with the format %q", s.Sparsity.Format)
	case len(s.Transforms.Groups) > 0:
		return unsupported("rotations (transform_config)")
	case len(s.Groups) == 0 && s.KVCache == nil && s.Sparsity.Format == "":
		return unsupported("compressed-tensors settings without config_groups")
	}
	ignored, err := c.targets(s.Ignored)
	if err != nil {
		return err
	}
	c.add(ignored.exactly, Format{})

	// A module takes the group that names it, or else one whose pattern matches it, or else one that has its class.
	var byName, byPattern, byClass []rule
	for _, name := range slices.Sorted(maps.Keys(s.Groups)) {
		group := s.Groups[name]
		format, err := group.format(cmp.Or(group.Format, s.Format), dtype)
		if err != nil {
			return err
		}
		targets, err := c.targets(group.Targets)
		if err != nil {
			return err
		}
		c.allow(format)
		byName = append(byName, rule{func(q *query) bool { return targets.names[q.plain] }, format})
		byPattern = append(byPattern, rule{targets.exactly, format})
		if targets.names["Linear"] {
			byClass = append(byClass, rule{linearModules, format})
		}
	}
	c.rules = slices.Concat(c.rules, byName, byPattern, byClass)
	return nil
}

// targets reads a list of names, classes, and regular expressions that start with "re:".
func (c *Config) targets(entries []string) (*moduleList, error) {
	list := &moduleList{}
	for _, entry := range entries {
		expression, isPattern := strings.CutPrefix(entry, "re:")
		if !isPattern {
			list.addName(entry)
		} else if err := c.addPattern(list, expression); err != nil {
			return nil, err
		}
	}
	return list, nil
}

// format returns the format of a group's weights. compression is the name of the compressor that stored them.
func (g configGroup) format(compression string, dtype arith.DType) (Format, error) {
	w := g.Weights
	if w == nil {
		return Format{}, nil // only activations are quantized
	}
	isEmbeddings := func(target string) bool {
		return target == "Embedding" || strings.Contains(target, "embed_tokens")
	}
	switch {
	case slices.ContainsFunc(g.Targets, isEmbeddings):
		return Format{}, unsupported("embeddings among its targets")
	case w.ActOrder != nil && w.ActOrder != false && w.ActOrder != "weight" && w.ActOrder != "static":
		return Format{}, unsupportedf("groups in activation order (actorder %v)", w.ActOrder)
	case w.Dynamic != nil && w.Dynamic != false:
		return Format{}, unsupported("dynamic scales for weights")
	}
	block, err := w.block()
	if err != nil {
		return Format{}, err
	}
	zeroPoints := w.Symmetric != nil && !*w.Symmetric
	bits := cmp.Or(w.Bits, 8)
	if isOneOf(w.Type, "", "int") {
		packing := PackedRows
		switch {
		case isOneOf(compression, "int-quantized", "naive-quantized") && (bits == 4 || bits == 8):
			packing = RowMajor
			bits = 8 // these compressors give even a 4-bit code a whole byte
		case !isOneOf(compression, "pack-quantized", "int-quantized", "naive-quantized"):
			return Format{}, unsupportedf("integers in the format %q", compression)
		}
		format, err := integerFormat(packing, bits, -1, dtype, zeroPoints)
		format.Block = block
		return format, err
	}
	fp4 := Format{Packing: PackedRows}
	switch {
	case !isOneOf(w.Type, "float"):
		return Format{}, unsupportedf("weights of the type %q", w.Type)
	case zeroPoints:
		return Format{}, unsupported("floats that are not symmetric")
	case bits == 8 && isOneOf(compression, "float-quantized", "naive-quantized"):
		return fp8Format(block), nil
	case bits == 4 && isOneOf(compression, "nvfp4-pack-quantized"):
		fp4.Scheme = NVFP4(GlobalDivisor)
	case bits == 4 && isOneOf(compression, "mxfp4-pack-quantized"):
		fp4.Scheme = MXFP4
	default:
		return Format{}, unsupportedf("floats of %d bits in the format %q", bits, compression)
	}
	if block != fp4.Block {
		return Format{}, unsupportedf("%v with the group_size %d", fp4, w.Group)
	}
	return fp4, nil
}

// block returns the weights that share a scale. Without a strategy, the group size implies one.
func (w *weightArgs) block() (Block, error) {
	switch {
	case isOneOf(w.Strategy, "tensor"), w.Strategy == "" && w.Group == 0:
		return Block{}, nil
	case isOneOf(w.Strategy, "channel"), w.Strategy == "" && w.Group == -1:
		return Block{Outputs: 1}, nil
	case isOneOf(w.Strategy, "block"):
		return readBlock("block_structure", w.Block)
	case !isOneOf(w.Strategy, "", "group", "tensor_group"):
		return Block{}, unsupportedf("the strategy %q for weights", w.Strategy)
	case w.Group < 1 || w.Group > maxBlockSize:
		return Block{}, unsupportedf("the group_size %d", w.Group)
	}
	return Block{Outputs: 1, Inputs: w.Group}, nil
}
