package model

import (
	"slices"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// A llamaVariant says how Llama, or a close relative, departs from their common form.
type llamaVariant struct {
	// qkvBias gives attention biases on q, k and v alone, whatever attention_bias says.
	qkvBias bool
	// mlpBias says that the setting mlp_bias applies.
	mlpBias bool
	// qkNorm normalises each head of q and k.
	qkNorm bool
	// noRopeLayers says that the settings no_rope_layers and no_rope_layer_interval apply.
	noRopeLayers bool
	// multipliers says that Granite's four scalar multipliers apply.
	multipliers bool
	experts     expertStyle
	window      windowRule
	// ropeTheta is transformers' default for rope_theta, unless it is zero.
	ropeTheta float64
	// partialRope is the default of partial_rotary_factor, or zero if that setting does not apply.
	partialRope float64
	// sections is transformers' default for mrope_section, if the architecture uses M-RoPE.
	sections []int
	// defaults are the members of a config.json whose defaults in transformers differ from Llama's.
	defaults string
}

// Llama and its relatives.
var (
	llama = llamaVariant{mlpBias: true}
	qwen2 = llamaVariant{qkvBias: true, window: windowInLaterLayers, defaults: denseQwenDefaults}
	qwen3 = llamaVariant{qkNorm: true, window: windowInLaterLayers, defaults: denseQwenDefaults + `, "head_dim": 128`}

	qwen3MoE = llamaVariant{
		qkNorm:  true,
		experts: qwenStyle,
		window:  windowEverywhere,
		defaults: qwenDefaults + `, "hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 6144,
			"num_key_value_heads": 4, "decoder_sparse_step": 1, "num_experts": 128, "num_experts_per_tok": 8,
			"moe_intermediate_size": 768`,
	}
	smolLM3 = llamaVariant{
		mlpBias:      true,
		noRopeLayers: true,
		window:       windowWithoutRope,
		ropeTheta:    2e6,
		defaults: `"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
			"num_key_value_heads": 4, "max_position_embeddings": 32768, "use_sliding_window": false,
			"no_rope_layer_interval": 4, "tie_word_embeddings": true`,
	}
	// mistral serves Ministral too, which is Mistral with layer_types.
	mistral = llamaVariant{
		window: mistralWindow,
		defaults: `"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
			"sliding_window": 4096`,
	}
	graniteMoE = llamaVariant{
		multipliers: true,
		experts:     graniteStyle,
		defaults:    `"num_local_experts": 8, "num_experts_per_tok": 2`,
	}
)

const (
	qwenDefaults = `"vocab_size": 151936, "max_position_embeddings": 32768, "use_sliding_window": false,
		"sliding_window": 4096`
	denseQwenDefaults = qwenDefaults + `, "intermediate_size": 22016, "num_key_value_heads": 32,
		"max_window_layers": 28`
)

// An expertStyle says which MoE replaces the MLP. Zero means none.
type expertStyle uint8

const (
	// qwenStyle has experts in the layers that decoder_sparse_step and mlp_only_layers leave.
	qwenStyle expertStyle = iota + 1
	// graniteStyle has experts in every layer, stored as fused tensors.
	graniteStyle
)

func (v llamaVariant) build(config []byte) (*Model, error) {
	c, err := v.read(config)
	if err != nil {
		return nil, err
	}
	return c.record(), nil
}

// record records the forward pass.
func (c *llamaConfig) record() *Model {
	s := nn.Root()
	norm := nn.Norm{Eps: c.Eps}
	vocabulary := c.vocabulary()
	vocabulary.EmbeddingScale = c.scales.embedding
	vocabulary.LogitScale = c.scales.logits

	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		layer := layerScope(s, i)
		addBranch := func(x, branch *graph.Value) *graph.Value { return s.Add(x, s.Scale(branch, c.scales.residual)) }

		normed := norm.Of(layer.In("input_layernorm"), x)
		x = addBranch(x, c.attention(i).Forward(layer.In("self_attn"), normed))
		if i == c.Layers-1 {
			x = s.GatherOutputRows(x) // [outputs, hidden]; nothing reads the other rows again
		}

		name, mlp := c.mlp(i)
		normed = norm.Of(layer.In("post_attention_layernorm"), x)
		x = addBranch(x, mlp.Forward(layer.In(name), normed))
		if i < c.deepStack {
			x = s.AddImageFeatures(x, (i+1)*c.Hidden)
		}
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), x))
	return &Model{Program: s.Program, MaxLen: c.rope.maxLen, trunk: trunk}
}

// attention returns the attention block of a layer.
func (c *llamaConfig) attention(layer int) nn.Attention {
	attention := nn.Attention{
		Heads:   c.Heads,
		KVHeads: *c.KVHeads,
		HeadDim: *c.HeadDim,
		Scale:   c.scales.attention,
		Window:  c.windows[layer],
		QKVBias: c.AttentionBias || c.variant.qkvBias,
		OutBias: c.AttentionBias && !c.variant.qkvBias,
	}
	if c.hasRope(layer) {
		attention.Rope = c.rope.Rope
	}
	if c.variant.qkNorm {
		attention.QKNorm = &nn.Norm{Eps: c.Eps}
	}
	return attention
}

// hasRope reports whether a layer uses RoPE. Despite its name, no_rope_layers has 1 for the layers that do.
func (c *llamaConfig) hasRope(layer int) bool {
	switch {
	case !c.variant.noRopeLayers:
		return true
	case c.NoRopeLayers != nil:
		return c.NoRopeLayers[layer] != 0
	}
	return (layer+1)%c.NoRopeInterval != 0
}

// mlp returns the feed-forward block of a layer, and that block's name in a checkpoint.
func (c *llamaConfig) mlp(layer int) (name string, block nn.Block) {
	switch {
	case c.variant.experts == graniteStyle:
		return "block_sparse_moe", nn.MoE{
			Experts: c.LocalExperts, TopK: c.TopK, Width: c.MLPWidth, Normalize: true, RoutedScale: 1,
			Names: nn.MoENames{Router: "router.layer", GateUp: "input_linear.weight", Down: "output_linear.weight"},
		}
	case c.variant.experts == qwenStyle && (layer+1)%c.ExpertStep == 0 && !slices.Contains(c.DenseLayers, layer):
		return "mlp", c.moe()
	}
	return "mlp", nn.MLP{Width: c.MLPWidth, Bias: c.MLPBias && c.variant.mlpBias}
}
