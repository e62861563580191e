package model

import (
	"fmt"
	"slices"
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// llamaConfig describes Llama and its close relatives: Qwen2 adds biases to q, k and v, and Qwen3
// normalises q and k.
type llamaConfig struct {
	Vocab         int     `json:"vocab_size"`
	Hidden        int     `json:"hidden_size"`
	MLPWidth      int     `json:"intermediate_size"`
	Layers        int     `json:"num_hidden_layers"`
	Heads         int     `json:"num_attention_heads"`
	KVHeads       *int    `json:"num_key_value_heads"` // nil: as many as Heads
	HeadDim       *int    `json:"head_dim"`            // nil: Hidden / Heads
	MaxLen        int     `json:"max_position_embeddings"`
	Eps           float32 `json:"rms_norm_eps"`
	Tied          bool    `json:"tie_word_embeddings"`
	AttentionBias bool    `json:"attention_bias"`
	MLPBias       bool    `json:"mlp_bias"`

	// These are read only to refuse what is not implemented.
	Activation string         `json:"hidden_act"`
	Causal     bool           `json:"is_causal"`
	LayerTypes []string       `json:"layer_types"`
	Sliding    bool           `json:"use_sliding_window"`
	Window     *int           `json:"sliding_window"`
	FullLayers int            `json:"max_window_layers"`
	DualChunk  map[string]any `json:"dual_chunk_attention_config"`
}

func buildLlama(modelType string, config []byte) (*Model, error) {
	c, err := readLlama(modelType, config)
	if err != nil {
		return nil, err
	}
	rope, err := readRope(config, *c.HeadDim, c.MaxLen)
	if err != nil {
		return nil, err
	}
	attention := nn.Attention{
		Heads: c.Heads, KVHeads: *c.KVHeads, Rope: rope, Eps: c.Eps,
		QKVBias: c.AttentionBias || modelType == "qwen2",
		OutBias: c.AttentionBias && modelType != "qwen2",
		QKNorm:  modelType == "qwen3",
	}
	mlp := nn.MLP{Width: c.MLPWidth, Bias: c.MLPBias && modelType == "llama"}

	s := nn.Root()
	table := s.Param("model.embed_tokens.weight", graph.ByOutputs, c.Vocab, c.Hidden)
	x := s.Embed(table) // [tokens, hidden]
	for i := range c.Layers {
		layer := s.In("model.layers." + strconv.Itoa(i))
		x = s.Add(x, attention.Forward(layer.In("self_attn"), nn.RMSNorm(layer.In("input_layernorm"), x, c.Hidden, c.Eps)))
		x = s.Add(x, mlp.Forward(layer.In("mlp"), nn.RMSNorm(layer.In("post_attention_layernorm"), x, c.Hidden, c.Eps)))
	}
	x = nn.RMSNorm(s.In("model.norm"), s.Select(x), c.Hidden, c.Eps) // [outputs, hidden]
	if c.Tied {
		table.Alias = "lm_head.weight"
	} else {
		table = s.Param("lm_head.weight", graph.ByOutputs, c.Vocab, c.Hidden)
	}
	s.Sample(s.Linear(x, table, nil))
	return &Model{Program: s.Program, MaxLen: c.MaxLen}, nil
}

// readLlama starts from transformers' defaults, since it may leave those out of a file.
func readLlama(modelType string, config []byte) (*llamaConfig, error) {
	c := &llamaConfig{Vocab: 32000, Hidden: 4096, MLPWidth: 11008, Layers: 32, Heads: 32, MaxLen: 2048,
		Eps: 1e-6, Activation: "silu", Causal: true, Sliding: true}
	if modelType != "llama" {
		c.Vocab, c.MLPWidth, c.KVHeads, c.MaxLen = 151936, 22016, new(32), 32768
		c.Sliding, c.Window, c.FullLayers = false, new(4096), 28
	}
	if modelType == "qwen3" {
		c.HeadDim = new(128)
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
	return c, c.check()
}

func (c *llamaConfig) check() error {
	err := checkSizes(
		size{"vocab_size", c.Vocab, 1 << 22}, size{"hidden_size", c.Hidden, 1 << 18},
		size{"intermediate_size", c.MLPWidth, 1 << 20}, size{"num_hidden_layers", c.Layers, 1 << 10},
		size{"num_attention_heads", c.Heads, 1 << 10}, size{"num_key_value_heads", *c.KVHeads, 1 << 10},
		size{"head_dim", *c.HeadDim, 1 << 12}, size{"max_position_embeddings", c.MaxLen, 1 << 30})
	windowed := c.Sliding && c.Window != nil && *c.Window < c.MaxLen && c.FullLayers < c.Layers
	switch {
	case err != nil:
		return err
	case c.Heads%*c.KVHeads != 0:
		return fmt.Errorf("num_attention_heads is %d; it must be a multiple of num_key_value_heads, %d", c.Heads, *c.KVHeads)
	case c.Eps < 0:
		return fmt.Errorf("rms_norm_eps is %v; it must not be negative", c.Eps)
	case c.Activation != "silu" && c.Activation != "swish":
		return unsupported("hidden_act", strconv.Quote(c.Activation), "silu")
	case !c.Causal:
		return unsupported("is_causal", false, "causal attention")
	case slices.ContainsFunc(c.LayerTypes, func(t string) bool { return t != "full_attention" }):
		return unsupported("layer_types", slices.Compact(slices.Sorted(slices.Values(c.LayerTypes))), "full_attention in every layer")
	case c.LayerTypes == nil && windowed:
		return unsupported("sliding_window", *c.Window, "full attention in every layer")
	case len(c.DualChunk) > 0:
		return unsupported("dual_chunk_attention_config", "set", "plain attention")
	}
	return nil
}
