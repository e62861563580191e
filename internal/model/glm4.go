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

	glmMLPs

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
	moe, err := c.moe(c.Layers)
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

	s := nn.Root()
	vocabulary := c.vocabulary()
	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		var mlp nn.Block = moe
		if i < c.DenseLayers {
			mlp = nn.MLP{Width: c.MLPWidth}
		}
		x = decoderLayer(layerScope(s, i), x, norm, "self_attn", attention, mlp)
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), s.GatherOutputRows(x)))

	m := &Model{Program: s.Program, MaxLen: rope.maxLen, trunk: trunk}
	m.skippedPrefixes = appendedLayers(c.Layers, c.MTPLayers)
	if c.MTPLayers > 0 {
		m.mtp = c.appendedMTP(s, vocabulary, attention, moe)
		m.mtp.targetHidden = func() *graph.Value { return norm.Of(s.In("model.norm"), x) }
	}
	return m, nil
}

func readGLM4(config []byte) (*glm4Config, error) {
	c := &glm4Config{
		commonConfig: commonDefaults(151552, 4096, 46, 96, 131072, 1e-5),
		KVHeads:      8,
		glmMLPs: glmMLPs{
			MLPWidth: 10944, DenseLayers: 1, Experts: 128, TopK: 8, ExpertWidth: 1408, Shared: 1,
			Normalize: true, RoutedScale: 1, Groups: 1, TopKGroups: 1,
		},
		MTPLayers: 1,
	}
	if err := cmp.Or(decode(config, c), checkNotNull(config)); err != nil {
		return nil, err
	}
	if err := c.checkCommon(); err != nil {
		return nil, err
	}
	c.HeadDim = cmp.Or(c.HeadDim, new(c.Hidden/c.Heads))
	c.MTPLayers = *cmp.Or(c.SavedMTPLayers, &c.MTPLayers)
	return c, cmp.Or(c.checkFullAttention(), checkHeads(c.Heads, c.KVHeads, *c.HeadDim))
}
