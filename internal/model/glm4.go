package model

import (
	"cmp"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// glm4Config describes GLM-4.5: GQA that rotates a part of each head, and an MoE with a sigmoid router.
type glm4Config struct {
	commonConfig
	KVHeads int  `json:"num_key_value_heads"`
	HeadDim *int `json:"head_dim"` // nil means Hidden / Heads
	QKNorm  bool `json:"use_qk_norm"`

	MLPWidth     int     `json:"intermediate_size"`
	DenseLayers  int     `json:"first_k_dense_replace"`
	Experts      int     `json:"n_routed_experts"`
	LocalExperts *int    `json:"num_local_experts"` // another name for n_routed_experts, which takes precedence
	TopK         int     `json:"num_experts_per_tok"`
	ExpertWidth  int     `json:"moe_intermediate_size"`
	Shared       int     `json:"n_shared_experts"`
	Normalize    bool    `json:"norm_topk_prob"`
	RoutedScale  float32 `json:"routed_scaling_factor"`
	Groups       int     `json:"n_group"`
	TopKGroups   int     `json:"topk_group"`

	MTPLayers      int  `json:"num_nextn_predict_layers"`
	SavedMTPLayers *int `json:"num_mtp_layers"` // transformers' own name for it, which takes precedence
}

func buildGLM4(config []byte) (*Model, error) {
	c, err := readGLM4(config)
	if err != nil {
		return nil, err
	}
	rope, err := readRope(config, *c.HeadDim, c.MaxLen, ropeDefaults{partial: 0.5})
	if err != nil {
		return nil, err
	}
	groups, err := expertGroups(c.Groups, c.TopKGroups, c.Experts, c.TopK)
	if err != nil {
		return nil, err
	}
	norm := nn.Norm{Eps: c.Eps}
	attention := nn.Attention{
		Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: *c.HeadDim, Rope: rope.Rope, QKVBias: c.AttentionBias,
	}
	if c.QKNorm {
		attention.QKNorm = &norm
	}
	moe := nn.MoE{
		Experts: c.Experts, TopK: c.TopK, Width: c.ExpertWidth, Shared: c.Shared * c.ExpertWidth,
		Sigmoid: true, Normalize: c.Normalize, RoutedScale: c.RoutedScale, Groups: groups,
	}

	s := nn.Root()
	vocabulary := c.vocabulary()
	x := vocabulary.Embed(s) // [tokens, hidden]
	for i := range c.Layers {
		var mlp nn.Block = moe
		if i < c.DenseLayers {
			mlp = nn.MLP{Width: c.MLPWidth}
		}
		x = decoderLayer(layerScope(s, i), x, norm, "self_attn", attention, mlp)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), s.GatherOutputRows(x)))

	m := &Model{Program: s.Program, MaxLen: rope.maxLen, skippedPrefixes: appendedLayers(c.Layers, c.MTPLayers)}
	if c.MTPLayers > 0 {
		m.mtp = c.appendedMTP(s, vocabulary, attention, moe)
		m.mtp.targetHidden = func() *graph.Value { return norm.Of(s.In("model.norm"), x) }
	}
	return m, nil
}

func readGLM4(config []byte) (*glm4Config, error) {
	c := &glm4Config{
		commonConfig: commonDefaults(151552, 4096, 46, 96, 131072, 1e-5),
		KVHeads:      8, MLPWidth: 10944, DenseLayers: 1,
		Experts: 128, TopK: 8, ExpertWidth: 1408, Shared: 1, Normalize: true, RoutedScale: 1, Groups: 1, TopKGroups: 1,
		MTPLayers: 1,
	}
	if err := cmp.Or(decode(config, c), checkNotNull(config)); err != nil {
		return nil, err
	}
	if err := c.checkCommon(); err != nil {
		return nil, err
	}
	c.HeadDim = cmp.Or(c.HeadDim, new(c.Hidden/c.Heads))
	c.Experts = *cmp.Or(c.LocalExperts, &c.Experts)
	c.MTPLayers = *cmp.Or(c.SavedMTPLayers, &c.MTPLayers)
	return c, cmp.Or(
		c.checkFullAttention(),
		checkHeads(c.Heads, c.KVHeads, *c.HeadDim),
		checkRouting("n_routed_experts", c.Experts, c.TopK, c.Layers),
		checkSizes(
			size{"intermediate_size", c.MLPWidth, 1 << 20},
			size{"moe_intermediate_size", c.ExpertWidth, 1 << 18},
			size{"n_shared_experts", c.Shared, 64},
		),
	)
}
