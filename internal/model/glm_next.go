package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// glmNextConfig describes GLM-5.3-Flash. It differs from GLM-5.3 in four ways: three of every four layers are KDA, the
// indexer scores pools of tokens, there is no RoPE, and hyper-connections replace the residual.
type glmNextConfig struct {
	glmConfig
	Limit       float32 `json:"swiglu_limit"`
	Pool        int     `json:"index_kpool"`
	Tail        bool    `json:"index_kpool_always_select_tail"`
	Streams     int     `json:"hc_mult"`
	SinkhornEps float32 `json:"hc_eps"`
	Rounds      int     `json:"hc_sinkhorn_iters"`

	KDAHeads int      `json:"linear_num_heads"`
	KDADim   int      `json:"linear_head_dim"`
	Taps     int      `json:"linear_conv_kernel_dim"`
	Floor    *float32 `json:"linear_lower_bound"`
}

func buildGLMNext(config []byte) (*Model, error) {
	c, err := readGLMNext(config)
	if err != nil {
		return nil, err
	}
	blocks, err := c.blocks(c.Pool, c.Limit)
	if err != nil {
		return nil, err
	}
	recurrent, err := c.recurrent(4)
	err = cmp.Or(err, blocks.checkSharing(recurrent))
	if err != nil {
		return nil, err
	}
	blocks.mla.Indexer.Pool = c.Pool
	kda := nn.KDA{Heads: c.KDAHeads, Dim: c.KDADim, Taps: c.Taps, Eps: c.Eps, Floor: *cmp.Or(
		c.Floor,
		new(float32),
	)}
	residual := nn.HyperConnection{
		Streams: nn.Streams{Count: c.Streams, Hidden: c.Hidden}, Rounds: c.Rounds, Eps: c.SinkhornEps, NormEps: c.Eps,
	}

	s := nn.Root()
	norm := nn.Norm{Eps: c.Eps}
	vocabulary := c.vocabulary()
	x := residual.Spread(s, vocabulary.Embed(s)) // [tokens, streams, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		layer := layerScope(s, i)
		attention := blocks.attention(i)
		if recurrent[i] {
			attention = kda
		}
		x = residual.Around(layer, "hc_attn", x, func(x *graph.Value) *graph.Value {
			return attention.Forward(layer.In("self_attn"), norm.Of(layer.In("input_layernorm"), x))
		})
		x = residual.Around(layer, "hc_ffn", x, func(x *graph.Value) *graph.Value {
			return blocks.mlps[i].Forward(layer.In("mlp"), norm.Of(layer.In("post_attention_layernorm"), x))
		})
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), residual.Mean(s, s.GatherOutputRows(x))))
	targetHidden := func() *graph.Value { return norm.Of(s.In("model.norm"), residual.Mean(s, x)) }
	return &Model{
		Program:         s.Program,
		MaxLen:          c.MaxLen,
		skippedPrefixes: append(c.mtpPrefixes(), towerPrefix),
		mtp:             c.mtpHead(s, vocabulary, blocks, targetHidden),
		trunk:           trunk,
		tower:           glmTower,
	}, nil
}

// defaultKDAFloor is the default of linear_lower_bound.
const defaultKDAFloor float32 = -5

func defaultGLMNext() *glmNextConfig {
	c := &glmNextConfig{
		glmConfig: defaultGLM(),
		Limit:     10, Pool: 16, Tail: true, Streams: 4, SinkhornEps: 1e-6, Rounds: 20,
		KDAHeads: 64, KDADim: 128, Taps: 4, Floor: new(defaultKDAFloor),
	}
	c.Hidden = 4096
	c.Layers = 45
	c.MaxLen = 1 << 20
	c.Experts = 288
	c.QLoRARank = 1536
	c.NopeDim = 256
	c.RopeDim = 0
	return c
}

func readGLMNext(config []byte) (*glmNextConfig, error) {
	c := defaultGLMNext()
	if err := decode(config, c); err != nil {
		return nil, err
	}
	c.DenseLayers = 3 // transformers and vLLM both ignore first_k_dense_replace here

	// The release keeps KDA's settings in linear_attn_config, which then takes precedence.
	type grouped struct {
		Heads *int     `json:"num_heads"`
		Dim   *int     `json:"head_dim"`
		Taps  *int     `json:"short_conv_kernel_size"`
		Floor *float32 `json:"gate_lower_bound"`
		Safe  *bool    `json:"safe_gate"`
	}
	var file struct {
		KDA *json.RawMessage `json:"linear_attn_config"`
	}
	_ = decode(config, &file) // cannot fail, since any value is a raw message
	if file.KDA != nil {
		g := grouped{&c.KDAHeads, &c.KDADim, &c.Taps, c.Floor, nil}
		if err := decode(*file.KDA, &g); err != nil {
			return nil, fmt.Errorf("linear_attn_config: %w", err)
		}
		c.Floor = g.Floor
		if c.Floor == nil && *cmp.Or(g.Safe, new(true)) {
			c.Floor = new(defaultKDAFloor)
		}
	}

	switch {
	case c.RopeDim != 0:
		return nil, unsupported("qk_rope_head_dim", c.RopeDim, "no rotary columns")
	case !c.Tail:
		return nil, unsupported("index_kpool_always_select_tail", false, "the incomplete pool always selected")
	case c.Limit <= 0 || c.SinkhornEps < 0 || c.Floor != nil && *c.Floor >= 0:
		return nil, errors.New("swiglu_limit must be positive, hc_eps not negative, and linear_lower_bound negative")
	}
	return c, cmp.Or(
		checkSizes(
			size{"hc_mult", c.Streams, 8},
			size{"hc_sinkhorn_iters", c.Rounds, 1 << 10},
			size{"linear_num_heads", c.KDAHeads, 1 << 10},
			size{"linear_head_dim", c.KDADim, 256},
			size{"linear_conv_kernel_dim", c.Taps, 16},
		),
		checkMultiple("linear_head_dim", c.KDADim, "the kernels' step", graph.DeltaChains),
	)
}
