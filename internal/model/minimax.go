package model

import (
	"cmp"
	"slices"

	"lathe/internal/nn"
)

// miniMaxConfig describes MiniMax-M2: GQA with one norm across all query heads and one across all key heads, and an MoE
// with a sigmoid router.
type miniMaxConfig struct {
	commonConfig
	KVHeads        int   `json:"num_key_value_heads"`
	HeadDim        int   `json:"head_dim"`
	RotaryDim      *int  `json:"rotary_dim"`     // gives the default of partial_rotary_factor
	AttentionTypes []int `json:"attn_type_list"` // by layer; 0 is the linear attention of earlier models

	Experts     int  `json:"num_local_experts"`
	NumExperts  *int `json:"num_experts"` // another name for num_local_experts, which takes precedence
	TopK        int  `json:"num_experts_per_tok"`
	ExpertWidth int  `json:"intermediate_size"`

	// Neither transformers nor vLLM runs this model's MTP modules. A checkpoint that has them loads without them.
	MTPModules int `json:"num_mtp_modules"`
}

func buildMiniMax(config []byte) (*Model, error) {
	c, err := readMiniMax(config)
	if err != nil {
		return nil, err
	}
	defaults := ropeDefaults{theta: 5e6, partial: float64(*c.RotaryDim) / float64(c.HeadDim)}
	rope, err := readRope(config, c.HeadDim, c.MaxLen, defaults)
	if err != nil {
		return nil, err
	}
	norm := nn.Norm{Eps: c.Eps}
	attention := nn.Attention{
		Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, Rope: rope.Rope, QKNorm: &norm, NormAcrossHeads: true,
	}
	moe := nn.MoE{
		Experts: c.Experts, TopK: c.TopK, Width: c.ExpertWidth,
		Sigmoid: true, Normalize: true, RoutedScale: 1, MixtralNames: true,
	}

	s := nn.Root()
	vocabulary := c.vocabulary()
	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		s := layerScope(s, i)
		x = s.Add(x, attention.Forward(s.In("self_attn"), norm.Of(s.In("input_layernorm"), x)))
		x = s.Add(x, moe.Forward(s.In("block_sparse_moe"), norm.Of(s.In("post_attention_layernorm"), x)))
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), s.GatherOutputRows(x)))
	skipped := appendedLayers(c.Layers, c.MTPModules)
	return &Model{Program: s.Program, MaxLen: rope.maxLen, skippedPrefixes: skipped, trunk: trunk}, nil
}

func readMiniMax(config []byte) (*miniMaxConfig, error) {
	c := &miniMaxConfig{
		commonConfig: commonDefaults(200064, 3072, 62, 48, 196608, 1e-6),
		KVHeads:      8, HeadDim: 128, Experts: 256, TopK: 8, ExpertWidth: 1536,
	}
	if err := decode(config, c); err != nil {
		return nil, err
	}
	if err := c.checkUnbiased(); err != nil {
		return nil, err
	}
	c.Experts = *cmp.Or(c.NumExperts, &c.Experts)
	c.RotaryDim = cmp.Or(c.RotaryDim, &c.HeadDim)
	if slices.ContainsFunc(c.AttentionTypes, func(kind int) bool { return kind != 1 }) {
		return nil, unsupported("attn_type_list", "not all 1", "full attention in every layer")
	}
	return c, cmp.Or(
		c.checkFullAttention(),
		checkHeads(c.Heads, c.KVHeads, c.HeadDim),
		checkRouting("num_local_experts", c.Experts, c.TopK, c.Layers),
		checkSizes(size{"intermediate_size", c.ExpertWidth, 1 << 18}, size{"rotary_dim", *c.RotaryDim, c.HeadDim}),
	)
}
