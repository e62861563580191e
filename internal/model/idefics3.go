package model

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

var idefics3TowerPrefixes = []string{"model.vision_model.", "model.connector."}

// buildIdefics3 builds Idefics3 and SmolVLM, which are Llama with a SigLIP tower.
func buildIdefics3(config []byte) (*Model, error) {
	c, err := llama.read(config)
	if err != nil {
		return nil, err
	}
	// Image tokens have consecutive positions, like text. A tile is a grid of one row, so the width axis has those.
	const widthAxis = 2
	c.rope.Axes = slices.Repeat([]uint8{widthAxis}, len(c.rope.Freqs))

	m := c.record()
	m.skippedPrefixes = idefics3TowerPrefixes
	m.nesting = insideTextModel
	m.tower = sigLIPTower
	return m, nil
}

// sigLIPConfig has the settings of Idefics3's tower.
type sigLIPConfig struct {
	Layers     int     `json:"num_hidden_layers"`
	Hidden     int     `json:"hidden_size"`
	MLPWidth   int     `json:"intermediate_size"`
	Heads      int     `json:"num_attention_heads"`
	Activation string  `json:"hidden_act"`
	Eps        float32 `json:"layer_norm_eps"`
	Channels   int     `json:"num_channels"`
	Patch      int     `json:"patch_size"`
	Tile       int     `json:"image_size"`

	// top has the settings from the top level of the config.
	top struct {
		Token int32 `json:"image_token_id"`
		Side  int   `json:"scale_factor"`
	}
}

func readSigLIP(m *Model) (*sigLIPConfig, error) {
	c := &sigLIPConfig{Layers: 12, Hidden: 1152, MLPWidth: 3072, Heads: 16, Activation: tanhGELU, Eps: 1e-6,
		Channels: 3, Patch: 32, Tile: 224}
	c.top.Token = 128257
	c.top.Side = 2
	config := *m.visionConfig()
	if err := cmp.Or(decode(config, c), decode(m.config, &c.top), checkFixed(config, fixedInTowers)); err != nil {
		return nil, err
	}
	err := checkSizes(
		size{"num_hidden_layers", c.Layers, 1 << 8},
		size{"hidden_size", c.Hidden, 1 << 14},
		size{"intermediate_size", c.MLPWidth, 1 << 18},
		size{"num_attention_heads", c.Heads, 1 << 8},
		size{"patch_size", c.Patch, 64},
		size{"image_size", c.Tile, 1 << 12},
		size{"scale_factor", c.top.Side, 8},
	)
	switch {
	case err != nil:
		return nil, err
	case c.Channels != 3:
		return nil, unsupported("num_channels", c.Channels, "three colours")
	case c.Activation != tanhGELU && c.Activation != "gelu":
		return nil, unsupported("hidden_act", strconv.Quote(c.Activation), "gelu or "+tanhGELU)
	case c.Eps < 0:
		return nil, fmt.Errorf("layer_norm_eps is %v; it must not be negative", c.Eps)
	}
	const across = "image_size / patch_size"
	return c, cmp.Or(
		checkSizes(size{across, c.Tile / c.Patch, 1 << 8}),
		checkMultiple(across, c.Tile/c.Patch, "scale_factor", c.top.Side),
		checkMultiple("hidden_size", c.Hidden, "num_attention_heads", c.Heads),
		m.checkImageToken(c.top.Token),
	)
}

func sigLIPTower(m *Model) (*Vision, error) {
	c, err := readSigLIP(m)
	if err != nil {
		return nil, err
	}
	vit := nn.ViT{
		Patch: c.Patch, Frames: 1, Side: c.top.Side, Hidden: c.Hidden, Heads: c.Heads, Layers: c.Layers, Bias: true,
		Norm: func(s nn.Scope, x *graph.Value) *graph.Value { return nn.LayerNorm(s, x, c.Hidden, c.Eps) },
		MLP:  nn.GELUMLP{Width: c.MLPWidth, Out: c.Hidden, Tanh: c.Activation == tanhGELU},
		Names: nn.ViTNames{
			Patches: "embeddings.patch_embedding", Layers: "encoder.layers", Norm1: "layer_norm1",
			Attention: "self_attn", AttentionOut: "out_proj", Norm2: "layer_norm2", SeparateQKV: true,
		},
	}
	root := nn.Root()
	s := root.In("model.vision_model")
	x := vit.Embed(s) // [patches, hidden]
	x = vit.AddTilePositions(s.In("embeddings.position_embedding"), x, c.Tile/c.Patch)
	x = vit.Forward(s, x) // [tokens, patches of a token, hidden], which is the result of the pixel shuffle
	x = vit.Norm(s.In("post_layernorm"), x)
	connector := root.In("model.connector.modality_projection.proj")
	s.EmbeddingOutput(nn.Linear(connector, x, m.hiddenSize(), graph.Replicated, false))
	return &Vision{Program: s.Program, Token: c.top.Token, Patch: c.Patch, Frames: 1, Tile: c.Tile}, nil
}
