package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"lathe/internal/nn"
)

// gptOSSConfig describes gpt-oss: GQA with attention sinks, a sliding window in every other layer, and an MoE with
// biases. vLLM has the released values of the window's layers, the biases, the epsilon and the SwiGLU built in. Lathe
// reads them from the config, as transformers does.
type gptOSSConfig struct {
	commonConfig
	KVHeads int  `json:"num_key_value_heads"`
	HeadDim int  `json:"head_dim"`
	Window  *int `json:"sliding_window"`

	Experts     int     `json:"num_local_experts"`
	NumExperts  *int    `json:"num_experts"` // another name for num_local_experts, which takes precedence
	TopK        int     `json:"num_experts_per_tok"`
	ExpertWidth int     `json:"intermediate_size"`
	Limit       float32 `json:"swiglu_limit"`
	Alpha       float32 `json:"swiglu_alpha"`

	Quantization struct {
		Method string `json:"quant_method"`
	} `json:"quantization_config"`

	// readGPTOSS fills these in.
	rope    *ropeSettings
	sliding []bool // by layer
}

func buildGPTOSS(config []byte) (*Model, error) {
	c, err := readGPTOSS(config)
	if err != nil {
		return nil, err
	}
	norm := nn.Norm{Eps: c.Eps}
	moe := nn.BiasedMoE{Experts: c.Experts, TopK: c.TopK, Width: c.ExpertWidth, Limit: c.Limit, Alpha: c.Alpha}

	s := nn.Root()
	vocabulary := c.vocabulary()
	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		attention := nn.Attention{
			Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, Rope: c.rope.Rope,
			QKVBias: c.AttentionBias, OutBias: c.AttentionBias, Sinks: true,
		}
		if c.sliding[i] && *c.Window < c.rope.maxLen { // a window that holds the longest context changes nothing
			attention.Window = *c.Window
		}
		x = decoderLayer(layerScope(s, i), x, norm, "self_attn", attention, moe)
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), s.GatherOutputRows(x)))
	return &Model{Program: s.Program, MaxLen: c.rope.maxLen, trunk: trunk}, nil
}

func readGPTOSS(config []byte) (*gptOSSConfig, error) {
	c := &gptOSSConfig{
		commonConfig: commonDefaults(201088, 2880, 36, 64, 131072, 1e-5),
		KVHeads:      8, HeadDim: 64, Window: new(128),
		Experts: 128, TopK: 4, ExpertWidth: 2880, Limit: 7, Alpha: 1.702,
	}
	c.AttentionBias = true
	if err := decode(config, c); err != nil {
		return nil, err
	}
	c.Experts = *cmp.Or(c.NumExperts, &c.Experts)
	err := cmp.Or(
		c.checkCommon(),
		checkHeads(c.Heads, c.KVHeads, c.HeadDim),
		checkRouting("num_local_experts", c.Experts, c.TopK, c.Layers),
		checkSizes(size{"intermediate_size", c.ExpertWidth, 1 << 18}),
	)
	if err != nil {
		return nil, err
	}
	isEven := func(layer int) bool { return layer%2 == 0 }
	c.sliding, err = c.perLayer("layer_types", c.LayerTypes, isEven, "sliding_attention", "full_attention")
	switch {
	case err != nil:
		return nil, err
	case slices.Contains(c.sliding, true) && (c.Window == nil || *c.Window < 1):
		return nil, fmt.Errorf("sliding_window is %s; it must be positive, since some layers use it",
			quoteValue(c.Window))
	case c.Limit <= 0 || c.Alpha <= 0:
		return nil, errors.New("swiglu_limit and swiglu_alpha must be positive")
	case !slices.Contains([]string{"", "mxfp4", "gpt_oss_mxfp4"}, c.Quantization.Method):
		// Other tools each arrange the fused experts in a way of their own.
		return nil, fmt.Errorf("quant_method is %s, which is not supported for gpt-oss; use its release in MXFP4, "+
			"or a checkpoint that is not quantized", strconv.Quote(c.Quantization.Method))
	}
	c.rope, err = readRope(withGPTOSSRope(config), c.HeadDim, c.MaxLen, ropeDefaults{theta: 150000})
	return c, err
}

// withGPTOSSRope gives a config the released YaRN as rope_parameters, unless it has some. That is transformers'
// default. Any rope_scaling still takes precedence.
func withGPTOSSRope(config []byte) []byte {
	var settings map[string]any
	_ = json.Unmarshal(config, &settings) // cannot fail, since the config has been read
	if settings["rope_parameters"] == nil {
		settings["rope_parameters"] = map[string]any{
			"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
		}
	}
	edited, _ := json.Marshal(settings) // cannot fail on decoded JSON
	return edited
}
