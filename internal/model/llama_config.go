package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
)

// llamaConfig has the settings of Llama and all its relatives. The variant says which of them apply.
type llamaConfig struct {
	commonConfig
	MLPWidth int  `json:"intermediate_size"`
	KVHeads  *int `json:"num_key_value_heads"` // nil means as many as Heads
	HeadDim  *int `json:"head_dim"`            // nil means Hidden / Heads

	qwenExperts
	ExpertStep  int   `json:"decoder_sparse_step"`
	DenseLayers []int `json:"mlp_only_layers"`

	NoRopeLayers   []int `json:"no_rope_layers"`
	NoRopeInterval int   `json:"no_rope_layer_interval"`

	Sliding    bool `json:"use_sliding_window"`
	Window     *int `json:"sliding_window"`
	FullLayers int  `json:"max_window_layers"`

	// These are read only to refuse what is not implemented.
	Bias      bool           `json:"bias"`     // vLLM's other name for Llama's attention_bias
	QKVBias   *bool          `json:"qkv_bias"` // in vLLM's Llama, it overrides both bias and attention_bias
	DualChunk map[string]any `json:"dual_chunk_attention_config"`

	// read fills these in.
	variant llamaVariant
	rope    *ropeSettings
	scales  scales
	windows []int // by layer; zero for full attention

	// deepStack is how many layers, from the first, have an image's features added to their outputs.
	deepStack int
}

// read parses and checks a config. It starts from transformers' defaults, since transformers may leave those out of a
// file.
func (v llamaVariant) read(config []byte) (*llamaConfig, error) {
	c := &llamaConfig{
		commonConfig: commonDefaults(32000, 4096, 32, 32, 2048, 1e-6),
		MLPWidth:     11008,
		Sliding:      true,
		variant:      v,
		scales:       scales{embedding: 1, residual: 1, logits: 1},
	}
	defaults := json.NewDecoder(strings.NewReader("{" + v.defaults + "}"))
	defaults.DisallowUnknownFields()
	if err := defaults.Decode(c); err != nil {
		panic(err)
	}
	if err := decode(config, c); err != nil {
		return nil, err
	}
	if c.KVHeads == nil {
		c.KVHeads = &c.Heads
	}
	if c.HeadDim == nil {
		c.HeadDim = new(c.Hidden / max(c.Heads, 1))
	}
	err := cmp.Or(
		c.checkCommon(),
		checkSizes(size{"intermediate_size", c.MLPWidth, 1 << 20}),
		checkHeads(c.Heads, *c.KVHeads, *c.HeadDim),
		c.checkMoE(),
		c.checkNoRopeLayers(),
	)
	if err != nil {
		return nil, err
	}
	if v.multipliers {
		c.scales, err = readMultipliers(config)
		if err != nil {
			return nil, err
		}
	}
	rope := ropeDefaults{theta: v.ropeTheta, partial: v.partialRope, sections: v.sections}
	c.rope, err = readRope(config, *c.HeadDim, c.MaxLen, rope)
	if err != nil {
		return nil, err
	}
	c.windows, err = c.readWindows()
	return c, cmp.Or(err, c.checkAttention())
}

func (c *llamaConfig) checkMoE() error {
	switch c.variant.experts {
	case qwenStyle:
		return cmp.Or(checkSizes(size{"decoder_sparse_step", c.ExpertStep, 1 << 10}), c.checkExperts(c.Layers))
	case graniteStyle:
		return checkRouting("num_local_experts", c.LocalExperts, c.TopK, c.Layers)
	default:
		return nil
	}
}

func (c *llamaConfig) checkNoRopeLayers() error {
	switch {
	case !c.variant.noRopeLayers:
		return nil
	case c.NoRopeLayers == nil:
		return checkSizes(size{"no_rope_layer_interval", c.NoRopeInterval, 1 << 20})
	case len(c.NoRopeLayers) < c.Layers:
		return fmt.Errorf("no_rope_layers has %d entries, and num_hidden_layers is %d", len(c.NoRopeLayers), c.Layers)
	}
	return nil
}

// checkAttention refuses the kinds of attention that are not implemented.
func (c *llamaConfig) checkAttention() error {
	biased := c.AttentionBias || c.variant.qkvBias
	switch {
	case len(c.DualChunk) > 0:
		return unsupported("dual_chunk_attention_config", "set", "plain attention")
	case c.Bias && !biased:
		return unsupported("bias", true, "attention_bias in its place")
	case c.QKVBias != nil && *c.QKVBias != biased:
		return unsupported("qkv_bias", *c.QKVBias, "the biases that attention_bias gives")
	}
	return nil
}

// scales multiply the embeddings, the attention scores, each residual branch and the logits. An attention scale of zero
// means the usual 1/√head_dim.
type scales struct{ embedding, attention, residual, logits float32 }

// readMultipliers reads Granite's scales. Each defaults to one, even that of attention.
func readMultipliers(config []byte) (scales, error) {
	var c struct {
		Embedding *float64 `json:"embedding_multiplier"`
		Attention *float64 `json:"attention_multiplier"`
		Residual  *float64 `json:"residual_multiplier"`
		Logits    *float64 `json:"logits_scaling"` // a divisor
	}
	for _, setting := range []**float64{&c.Embedding, &c.Attention, &c.Residual, &c.Logits} {
		*setting = new(1.0)
	}
	if err := decode(config, &c); err != nil {
		return scales{}, err
	}
	err := cmp.Or(
		checkMultiplier("embedding_multiplier", c.Embedding),
		checkMultiplier("attention_multiplier", c.Attention),
		checkMultiplier("residual_multiplier", c.Residual),
		checkMultiplier("logits_scaling", c.Logits),
	)
	if err != nil {
		return scales{}, err
	}
	return scales{
		embedding: float32(*c.Embedding),
		attention: float32(*c.Attention),
		residual:  float32(*c.Residual),
		logits:    float32(1 / *c.Logits),
	}, nil
}

// checkMultiplier refuses null too, on which transformers and vLLM either fail or disagree.
func checkMultiplier(setting string, value *float64) error {
	if value == nil || *value < 1e-6 || *value > 1e6 {
		return fmt.Errorf("%s is %s; it must be a number from 1e-6 to 1e6", setting, quoteValue(value))
	}
	return nil
}
