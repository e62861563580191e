package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// glmConfig describes GLM-5.3: sparse MLA over the tokens that an indexer selects, and an MoE with a sigmoid router.
// It also describes the relatives in deepseek.go.
type glmConfig struct {
	commonConfig
	QLoRARank  int `json:"q_lora_rank"`
	KVLoRARank int `json:"kv_lora_rank"`
	NopeDim    int `json:"qk_nope_head_dim"`
	RopeDim    int `json:"qk_rope_head_dim"`
	ValueDim   int `json:"v_head_dim"`

	// noIndexer says that the architecture attends to every token, so that the indexer's settings do not apply.
	noIndexer    bool
	IndexHeads   int             `json:"index_n_heads"`
	IndexDim     int             `json:"index_head_dim"`
	IndexTokens  int             `json:"index_topk"`
	IndexTypes   []string        `json:"indexer_types"`
	IndexPattern json.RawMessage `json:"index_topk_pattern"`
	IndexEvery   int             `json:"index_topk_freq"`
	IndexOffset  int             `json:"index_skip_topk_offset"`

	glmMLPs
	MLPTypes []string `json:"mlp_layer_types"`

	// A checkpoint stores its MTP heads as layers after the last one.
	MTPLayers          int  `json:"num_nextn_predict_layers"`
	MTPReusesSelection bool `json:"index_share_for_mtp_iteration"`
}

// An mlaVariant is one of the architectures that have DeepSeek-V3's layers, of which GLM-5.3 is one.
type mlaVariant struct {
	defaults func() glmConfig
	// halfSplitIndexer makes the indexer's RoPE pair column j with column j + half. MLA's own pairs are interleaved.
	halfSplitIndexer bool
}

var glmDSA = mlaVariant{defaults: defaultGLM}

func (v mlaVariant) build(config []byte) (*Model, error) {
	c := v.defaults()
	if err := cmp.Or(decode(config, &c), checkNotNull(config)); err != nil {
		return nil, err
	}
	aliases := struct {
		Experts   *int `json:"num_experts"` // a third name for n_routed_experts
		MTPLayers *int `json:"num_mtp_layers"`
	}{&c.Experts, &c.MTPLayers}
	if err := decode(config, &aliases); err != nil {
		return nil, err
	}
	blocks, err := c.blocks(1, 0)
	if err != nil {
		return nil, err
	}
	maxRopeDim := 1 << 8
	layerTypes := []string{"full_attention"}
	if !c.noIndexer {
		maxRopeDim = c.IndexDim
		layerTypes = []string{"indexed_attention", "deepseek_sparse_attention", "full_attention"}
	}
	_, err = c.perLayer("layer_types", c.LayerTypes, func(int) bool { return true }, layerTypes...)
	err = cmp.Or(checkSizes(size{"qk_rope_head_dim", c.RopeDim, maxRopeDim}), err)
	if err != nil {
		return nil, err
	}
	rope, err := readRope(config, c.RopeDim, c.MaxLen, ropeDefaults{})
	err = cmp.Or(err, blocks.checkSharing(make([]bool, c.Layers)))
	if err != nil {
		return nil, err
	}
	rope.Interleaved = true
	blocks.mla.Rope = rope.Rope
	blocks.mla.MScale = rope.mlaScale - 1
	if !c.noIndexer {
		indexRope := *rope.Rope
		indexRope.HeadDim = c.IndexDim
		indexRope.Interleaved = !v.halfSplitIndexer
		blocks.mla.Indexer.Rope = &indexRope
	}

	s := nn.Root()
	norm := nn.Norm{Eps: c.Eps}
	vocabulary := c.vocabulary()
	x := vocabulary.Embed(s) // [tokens, hidden]
	trunk := newTrunk(vocabulary, x)
	for i := range c.Layers {
		x = decoderLayer(layerScope(s, i), x, norm, "self_attn", blocks.attention(i), blocks.mlps[i])
		trunk.addLayer(x)
	}
	vocabulary.Sample(s, norm.Of(s.In("model.norm"), s.GatherOutputRows(x)))
	mtp := c.mtpHead(s, vocabulary, blocks, func() *graph.Value { return norm.Of(s.In("model.norm"), x) })
	skipped := c.mtpPrefixes()
	return &Model{Program: s.Program, MaxLen: rope.maxLen, skippedPrefixes: skipped, mtp: mtp, trunk: trunk}, nil
}

// mtpHead returns the first MTP layer, or nil if there is none. That layer has a plain residual and shares no indexer.
func (c *glmConfig) mtpHead(
	root nn.Scope, vocabulary *nn.Vocabulary, blocks *glmBlocks, targetHidden func() *graph.Value,
) *mtpHead {
	if c.MTPLayers < 1 {
		return nil
	}
	attention := blocks.mla
	attention.SharesIndexer = false
	mtp := c.appendedMTP(root, vocabulary, &attention, blocks.moe)
	mtp.targetHidden = targetHidden
	mtp.reusesSelection = c.MTPReusesSelection && !c.noIndexer
	return mtp
}

func defaultGLM() glmConfig {
	return glmConfig{
		commonConfig: commonDefaults(154880, 6144, 78, 64, 202752, 1e-5),
		QLoRARank:    2048, KVLoRARank: 512, NopeDim: 192, RopeDim: 64, ValueDim: 256,
		IndexHeads: 32, IndexDim: 128, IndexTokens: 2048, IndexEvery: 1, IndexOffset: 2,
		glmMLPs: glmMLPs{
			MLPWidth: 12288, DenseLayers: 3, Experts: 256, TopK: 8, ExpertWidth: 2048, Shared: 1,
			Normalize: true, RoutedScale: 2.5, Groups: 1, TopKGroups: 1,
		},
		MTPLayers: 1,
	}
}

// mtpPrefixes returns the prefixes of the tensors of every MTP layer.
func (c *glmConfig) mtpPrefixes() []string { return appendedLayers(c.Layers, c.MTPLayers) }

// glmBlocks are the blocks from which the layers are made.
type glmBlocks struct {
	mla nn.MLA
	moe nn.MoE
	// These have an entry for each layer.
	sharesIndexer []bool
	mlps          []nn.Block
}

// attention returns the MLA block, set up for a layer. All layers use the same block, since it remembers the last
// indexer.
func (b *glmBlocks) attention(layer int) nn.Block {
	b.mla.SharesIndexer = b.sharesIndexer[layer]
	return &b.mla
}

// checkSharing refuses a config whose first MLA layer has no indexer of its own.
func (b *glmBlocks) checkSharing(recurrent []bool) error {
	if first := slices.Index(recurrent, false); first >= 0 && b.sharesIndexer[first] {
		return fmt.Errorf("indexer_types has layer %d share an indexer, and no layer before it has one", first)
	}
	return nil
}

// blocks checks the settings and returns the blocks. pool is the size of the indexer's pools, and limit is SwiGLU's.
func (c *glmConfig) blocks(pool int, limit float32) (*glmBlocks, error) {
	moe, badMLPs := c.moe(c.Layers)
	err := cmp.Or(
		c.checkUnbiased(),
		badMLPs,
		checkSizes(
			size{"q_lora_rank", c.QLoRARank, 1 << 16},
			size{"kv_lora_rank", c.KVLoRARank, 1 << 11},
			size{"qk_nope_head_dim", c.NopeDim, 1 << 12},
			size{"v_head_dim", c.ValueDim, 1 << 12},
		),
	)
	if err == nil && !c.noIndexer {
		err = checkIndexer(
			size{"index_n_heads", c.IndexHeads, 128},
			size{"index_head_dim", c.IndexDim, 256},
			size{"index_topk", c.IndexTokens, 1 << 16},
			size{"index_kpool", pool, graph.PageTokens},
			c.MaxLen,
		)
	}
	if err != nil {
		return nil, err
	}
	// The two latent norms use rms_norm_eps, as they do in vLLM and SGLang, on which these models are served.
	// transformers leaves them at its class's default of 1e-6.
	b := &glmBlocks{moe: moe}
	b.moe.Limit = limit
	b.mla = nn.MLA{
		Heads: c.Heads, QLoRARank: c.QLoRARank, KVLoRARank: c.KVLoRARank, NopeDim: c.NopeDim, ValueDim: c.ValueDim,
		Norm: nn.Norm{Eps: c.Eps},
	}
	if !c.noIndexer {
		b.mla.Indexer = &nn.TokenIndexer{Heads: c.IndexHeads, Dim: c.IndexDim, Tokens: c.IndexTokens}
	}
	denseByDefault := func(layer int) bool { return layer < c.DenseLayers }
	dense, err := c.perLayer("mlp_layer_types", c.MLPTypes, denseByDefault, "dense", "sparse")
	for _, dense := range dense {
		var mlp nn.Block = nn.MLP{Width: c.MLPWidth, Limit: limit}
		if !dense {
			mlp = b.moe
		}
		b.mlps = append(b.mlps, mlp)
	}
	if err == nil {
		b.sharesIndexer, err = c.sharing()
	}
	return b, err
}

// sharing reports which layers have no indexer of their own. A config can say so with indexer_types, index_topk_pattern
// or index_topk_freq, in that order of precedence.
func (c *glmConfig) sharing() ([]bool, error) {
	if c.noIndexer {
		return make([]bool, c.Layers), nil
	}
	types := c.IndexTypes
	if types == nil && c.IndexPattern != nil {
		var letters string
		parsed := json.Unmarshal(c.IndexPattern, &letters) == nil || json.Unmarshal(c.IndexPattern, &types) == nil
		if !parsed {
			return nil, errors.New("index_topk_pattern must be a string of F and S, or a list")
		}
		for _, letter := range letters {
			types = append(types, cmp.Or(map[rune]string{'F': "full", 'S': "shared"}[letter], string(letter)))
		}
	}
	sharesByDefault := func(layer int) bool { return max(layer-c.IndexOffset+1, 0)%max(c.IndexEvery, 1) != 0 }
	return c.perLayer("indexer_types", types, sharesByDefault, "shared", "full")
}
