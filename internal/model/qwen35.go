package model

import (
	"cmp"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// qwen35Config describes Qwen3-Next, and Qwen3.5 to Qwen3.8: Gated DeltaNet, with gated attention in every fourth
// layer.
type qwen35Config struct {
	commonConfig
	qwenExperts
	MLPWidth    int `json:"intermediate_size"`
	SharedWidth int `json:"shared_expert_intermediate_size"`
	KVHeads     int `json:"num_key_value_heads"`
	HeadDim     int `json:"head_dim"`
	Interval    int `json:"full_attention_interval"`
	Taps        int `json:"linear_conv_kernel_dim"`
	KeyHeads    int `json:"linear_num_key_heads"`
	KeyDim      int `json:"linear_key_head_dim"`
	ValueHeads  int `json:"linear_num_value_heads"`
	ValueDim    int `json:"linear_value_head_dim"`
}

// qwenExperts has the MoE settings that every Qwen shares.
type qwenExperts struct {
	Experts      int  `json:"num_experts"`
	LocalExperts int  `json:"num_local_experts"` // another name for num_experts, which takes precedence
	TopK         int  `json:"num_experts_per_tok"`
	ExpertWidth  int  `json:"moe_intermediate_size"`
	Normalize    bool `json:"norm_topk_prob"`
}

func (c *qwenExperts) moe() nn.MoE {
	experts := cmp.Or(c.LocalExperts, c.Experts)
	return nn.MoE{Experts: experts, TopK: c.TopK, Width: c.ExpertWidth, Normalize: c.Normalize, RoutedScale: 1}
}

func (c *qwenExperts) checkExperts(layers int) error {
	return cmp.Or(
		checkRouting("num_experts", c.moe().Experts, c.TopK, layers),
		checkSizes(size{"moe_intermediate_size", c.ExpertWidth, 1 << 18}),
	)
}

const qwenMTPPrefix = "mtp."

var qwenSkippedPrefixes = []string{towerPrefix, qwenMTPPrefix}

// qwen35Sections is the default of mrope_section.
var qwen35Sections = []int{11, 11, 10}

// A qwen35Variant has an MoE in every layer, unless it is dense.
type qwen35Variant struct{ dense bool }

func (v qwen35Variant) build(config []byte) (*Model, error) {
	c := defaultQwen35()
	if v.dense {
		c.Hidden = 4096
		c.Layers = 32
		c.KVHeads = 4
	}
	if err := decode(config, &c); err != nil {
		return nil, err
	}
	blocks, err := c.blocks(config, ropeDefaults{partial: 0.25, sections: qwen35Sections})
	if err != nil {
		return nil, err
	}
	var mlp nn.Block = c.sharedMoE()
	if v.dense {
		mlp = nn.MLP{Width: c.MLPWidth}
	}
	m := c.record(blocks, mlp)
	m.skippedPrefixes = qwenSkippedPrefixes
	m.tower = qwenTower
	return m, nil
}

// buildQwen3Next builds Qwen3.5's predecessor, which has no vision tower and stores its projections in another order.
func buildQwen3Next(config []byte) (*Model, error) {
	c := defaultQwen35()
	c.Vocab = 151936
	c.Layers = 48
	c.Experts = 512
	c.TopK = 10
	if err := decode(config, &c); err != nil {
		return nil, err
	}
	blocks, err := c.blocks(config, ropeDefaults{partial: 0.25})
	if err != nil {
		return nil, err
	}
	blocks.delta.Interleaved = true
	m := c.record(blocks, c.sharedMoE())
	m.skippedPrefixes = []string{qwenMTPPrefix}
	return m, nil
}

// record records the text model, and describes its MTP head.
func (c *qwen35Config) record(blocks *qwen35Blocks, mlp nn.Block) *Model {
	s := nn.Root()
	norm := blocks.norm
	vocabulary := c.vocabulary()
	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		name, attention := blocks.attentionOf(i)
		x = decoderLayer(layerScope(s, i), x, norm, name, attention, mlp)
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), s.GatherOutputRows(x)))

	mtp := &mtpHead{prefix: qwenMTPPrefix}
	mtp.targetHidden = func() *graph.Value { return norm.Of(s.In("model.norm"), x) }
	mtp.forward = func(hidden *graph.Value) (logits, next *graph.Value) {
		s := s.In("mtp")
		names := [3]string{"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"}
		y := fuseMTPInputs(s, norm, names, vocabulary.EmbedNext(s, false), hidden)
		y = decoderLayer(s.In("layers.0"), y, norm, "self_attn", blocks.attention, mlp)
		next = norm.Of(s.In("norm"), s.GatherOutputRows(y))
		return vocabulary.Logits(s, next), next
	}
	return &Model{Program: s.Program, MaxLen: c.MaxLen, mtp: mtp, trunk: trunk}
}

func defaultQwen35() qwen35Config {
	return qwen35Config{
		commonConfig: commonDefaults(248320, 2048, 40, 16, 32768, 1e-6),
		qwenExperts:  qwenExperts{Experts: 256, TopK: 8, ExpertWidth: 512, Normalize: true},
		MLPWidth:     12288, SharedWidth: 512,
		KVHeads: 2, HeadDim: 256, Interval: 4,
		Taps: 4, KeyHeads: 16, KeyDim: 128, ValueHeads: 32, ValueDim: 128,
	}
}

// sharedMoE returns the MoE with its gated shared expert.
func (c *qwen35Config) sharedMoE() nn.MoE {
	moe := c.moe()
	moe.Shared = c.SharedWidth
	moe.SharedGate = true
	return moe
}

// qwen35Blocks are the blocks from which the layers are made.
type qwen35Blocks struct {
	norm      nn.Norm
	attention nn.Attention
	delta     nn.DeltaNet
	recurrent []bool // by layer
}

// attentionOf returns a layer's linear or full attention, and that block's name in a checkpoint.
func (b *qwen35Blocks) attentionOf(layer int) (name string, block nn.Block) {
	if b.recurrent[layer] {
		return "linear_attn", b.delta
	}
	return "self_attn", b.attention
}

// blocks checks the settings and returns the blocks. It raises MaxLen if RoPE scaling extends the context.
func (c *qwen35Config) blocks(config []byte, defaults ropeDefaults) (*qwen35Blocks, error) {
	err := cmp.Or(
		c.checkUnbiased(),
		checkHeads(c.Heads, c.KVHeads, c.HeadDim),
		c.checkExperts(c.Layers),
		checkSizes(
			size{"intermediate_size", c.MLPWidth, 1 << 20},
			size{"shared_expert_intermediate_size", c.SharedWidth, 1 << 20},
			size{"full_attention_interval", c.Interval, 1 << 10},
			size{"linear_conv_kernel_dim", c.Taps, 16},
			size{"linear_num_key_heads", c.KeyHeads, 1 << 10},
			size{"linear_key_head_dim", c.KeyDim, 256},
			size{"linear_num_value_heads", c.ValueHeads, 1 << 10},
			size{"linear_value_head_dim", c.ValueDim, 1 << 10},
		),
		checkMultiple("linear_num_value_heads", c.ValueHeads, "linear_num_key_heads", c.KeyHeads),
		checkMultiple("linear_key_head_dim", c.KeyDim, "the kernels' step", graph.DeltaChains),
	)
	if err != nil {
		return nil, err
	}
	b := &qwen35Blocks{norm: nn.Norm{Eps: c.Eps, WeightOffset: 1}}
	b.delta = nn.DeltaNet{
		KeyHeads: c.KeyHeads, KeyDim: c.KeyDim, Heads: c.ValueHeads, ValueDim: c.ValueDim, Taps: c.Taps, Eps: c.Eps,
	}
	b.attention = nn.Attention{Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, QKNorm: &b.norm, Gated: true}
	rope, err := readRope(config, c.HeadDim, c.MaxLen, defaults)
	if err != nil {
		return nil, err
	}
	b.attention.Rope = rope.Rope
	c.MaxLen = rope.maxLen
	b.recurrent, err = c.recurrent(c.Interval)
	return b, err
}
