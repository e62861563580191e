package model

import (
	"math"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// buildGemma4 records the text model of Gemma 4, dense or MoE. Each block has a norm after it as well as before it. The
// checkpoints have no MTP head: Gemma's drafters are models of their own.
func buildGemma4(config []byte) (*Model, error) {
	c, err := readGemma4(config)
	if err != nil {
		return nil, err
	}
	s := nn.Root()
	norm := nn.Norm{Eps: c.Eps}
	vocabulary := c.vocabulary()
	vocabulary.EmbeddingScale = float32(math.Sqrt(float64(c.Hidden)))
	if c.LogitCap != nil {
		vocabulary.LogitCap = *c.LogitCap
	}

	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i, attention := range c.attention {
		s := layerScope(s, i)
		attended := attention.Forward(s.In("self_attn"), norm.Of(s.In("input_layernorm"), x))
		x = s.Add(x, norm.Of(s.In("post_attention_layernorm"), attended))
		if i == c.Layers-1 {
			x = s.GatherOutputRows(x) // [outputs, hidden]; nothing reads the other rows again
		}

		y := nn.GeGLUMLP{Width: c.MLPWidth}.Forward(s.In("mlp"), norm.Of(s.In("pre_feedforward_layernorm"), x))
		if c.HasExperts { // they work beside the dense MLP
			routed := nn.GeGLUMoE{Experts: c.Experts, TopK: c.TopK, Width: c.ExpertWidth, Norm: norm}.Forward(s, x)
			y = norm.Of(s.In("post_feedforward_layernorm_1"), y)
			y = s.Add(y, norm.Of(s.In("post_feedforward_layernorm_2"), routed))
		}
		x = s.Add(x, norm.Of(s.In("post_feedforward_layernorm"), y))
		x = s.LearnedScale(x, s.Param("layer_scalar", graph.Replicated, 1))
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), x))

	m := &Model{Program: s.Program, MaxLen: c.MaxLen, trunk: trunk}
	if c.Type == "gemma4" { // and not gemma4_text
		m.UnimplementedTower = true
		m.nesting = insideModel
		m.skippedPrefixes = []string{
			"model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.",
		}
	}
	return m, nil
}
