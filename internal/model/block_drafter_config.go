package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
)

// A blockFamily is one of the designs of block drafter, by the name that the speculators library gives it.
type blockFamily string

const (
	dflash  blockFamily = "dflash"
	dflash2 blockFamily = "dflash2"
	dspark  blockFamily = "dspark"
)

// method returns vLLM's name for the family's method.
func (f blockFamily) method() string { return strings.TrimSuffix(string(f), "2") }

// blockClasses has the family of each entry of architectures. A speculators_model_type takes precedence.
var blockClasses = map[string]blockFamily{
	"DFlashDraftModel":  dflash,
	"DFlash2DraftModel": dflash2,
	"DSparkDraftModel":  dspark,
	"Qwen3DSparkModel":  dspark,
}

// blockFamilyOf returns the family that a drafter's config names, or false if it is no block drafter's.
func blockFamilyOf(config []byte) (blockFamily, bool) {
	var c struct {
		Classes    []string `json:"architectures"`
		Speculator string   `json:"speculators_model_type"`
	}
	_ = decode(config, &c) // whichever reader gets a malformed config reports it
	family := blockFamily(c.Speculator)
	if family == "" && len(c.Classes) > 0 {
		family = blockClasses[c.Classes[0]]
	}
	return family, slices.Contains([]blockFamily{dflash, dflash2, dspark}, family)
}

// blockConfig has the settings of every blockFamily, after flattenBlockConfig.
type blockConfig struct {
	commonConfig
	MLPWidth    int  `json:"intermediate_size"`
	KVHeads     int  `json:"num_key_value_heads"`
	HeadDim     int  `json:"head_dim"`
	DraftVocab  int  `json:"draft_vocab_size"`
	NeoxRope    bool `json:"is_neox_style"`
	TargetWidth int  `json:"target_hidden_size"`

	BlockSize  int   `json:"block_size"`
	MaskToken  int   `json:"mask_token_id"`
	FromAnchor *bool `json:"sample_from_anchor"`
	// The publishers' TargetLayers counts from the first layer's output. The speculators library's AuxLayers counts
	// from the embedding.
	TargetLayers     []int `json:"target_layer_ids"`
	AuxLayers        []int `json:"aux_hidden_state_layer_ids"`
	TargetLayerCount int   `json:"num_target_layers"`

	// These say which layers have a window, and which are causal within the block.
	Window          int   `json:"sliding_window"`
	OwnWindow       int   `json:"swa_window_size"`
	AllSliding      bool  `json:"use_swa"`
	IsCausal        *bool `json:"is_causal"`
	OwnCausal       *bool `json:"causal"`
	WindowNonCausal *bool `json:"sliding_window_non_causal"`

	EmbeddingScale float32 `json:"input_embedding_scale"`
	LogitScale     float32 `json:"output_multiplier"`
	LogitCap       float32 `json:"final_logit_softcapping"`

	ConvTaps     int `json:"conv_kernel_size"`
	ConvGroup    int `json:"conv_group_size"`
	SelectorRank int `json:"selector_rank"`
	SelectorTopK int `json:"selector_top_k"`

	MarkovRank            int  `json:"markov_rank"`
	MarkovTopK            int  `json:"dspark_draft_topk"`
	Confidence            bool `json:"enable_confidence_head"`
	ConfidenceReadsMarkov bool `json:"confidence_head_with_markov"`

	family       blockFamily
	rope         *graph.Rope
	layers       []nn.BlockLayer
	quantization *quant.Config
}

// markovCandidates is how many of a position's likeliest tokens the Markov head chooses among, unless the config says.
// Scoring every token would read the head's whole matrix once for each draft.
const markovCandidates = 256

// fixedInBlockDrafters are the variants of other publishers that are not implemented.
var fixedInBlockDrafters = []fixedSetting{
	{"model_type", `[null, "qwen3", "llama"]`, "Qwen3's layers"},
	{"attention_mode", `[null, "gqa", "mha"]`, "grouped-query attention"},
	{"projector_type", `[null, "dspark"]`, "the heads of DFlash, DFlash2 or DSpark"},
	{"markov_head_type", `[null, "vanilla"]`, "the vanilla Markov head"},
	{"use_aux_hidden_state", `[null, true]`, "hidden states from the target model's layers"},
	{"attention_sink_bias", off, "attention without sinks"},
	{"add_swa_attention_sink_bias", off, "attention without sinks"},
	{"attention_value_scale", one, "unscaled values"},
	{"target_streams_per_layer", one, "the mean of the target model's streams"},
	{"logit_scale", one, "output_multiplier in its place"},
}

// flattenBlockConfig moves the nested settings to the top level. The publishers nest the drafter's own settings, and
// the speculators library nests those of the layers.
func flattenBlockConfig(config []byte) ([]byte, error) {
	var all map[string]json.RawMessage
	var nested struct {
		Own    map[string]json.RawMessage `json:"dflash_config"`
		Layers map[string]json.RawMessage `json:"transformer_layer_config"`
	}
	if err := cmp.Or(decode(config, &all), decode(config, &nested)); err != nil {
		return nil, err
	}
	if nested.Layers != nil {
		delete(all, "model_type") // it names the speculator, and the nested one names the layers
	}
	maps.Copy(all, nested.Layers)
	maps.Copy(all, nested.Own)
	return json.Marshal(all)
}

func readBlockConfig(config []byte, family blockFamily) (*blockConfig, error) {
	config, err := flattenBlockConfig(config)
	if err != nil {
		return nil, err
	}
	c := &blockConfig{commonConfig: commonDefaults(0, 0, 0, 0, 32768, 1e-6), NeoxRope: true, MaskToken: -1,
		MarkovTopK: markovCandidates, family: family}
	if err := cmp.Or(checkFixed(config, fixedInBlockDrafters), decode(config, c)); err != nil {
		return nil, err
	}
	c.KVHeads = cmp.Or(c.KVHeads, c.Heads)
	c.HeadDim = cmp.Or(c.HeadDim, c.Hidden/max(c.Heads, 1))
	c.DraftVocab = cmp.Or(c.DraftVocab, c.Vocab)
	err = cmp.Or(
		c.checkCommon(),
		checkHeads(c.Heads, c.KVHeads, c.HeadDim),
		checkSizes(size{"intermediate_size", c.MLPWidth, 1 << 20}, size{"draft_vocab_size", c.DraftVocab, c.Vocab}),
		c.checkBlock(),
		c.checkHeadsOfFamily(),
	)
	if err != nil {
		return nil, err
	}
	rope, err := readRope(config, c.HeadDim, c.MaxLen, ropeDefaults{theta: 1e6, partial: 1})
	if err != nil {
		return nil, err
	}
	c.quantization, err = quant.ReadConfig(func(v any) error { return decode(config, v) }, "")
	if err != nil {
		return nil, err
	}
	c.rope = rope.Rope
	c.rope.Interleaved = !c.NeoxRope
	return c, c.readLayers()
}

func (c *blockConfig) checkBlock() error {
	switch {
	case c.BlockSize < 2:
		return fmt.Errorf("block_size is %d; it must be at least 2", c.BlockSize)
	case c.MaskToken < 0 || c.MaskToken >= c.Vocab:
		return errors.New("mask_token_id must be one of the vocabulary's tokens")
	}
	return checkSizes(size{"the length of target_layer_ids", len(c.auxLayers()), 64})
}

func (c *blockConfig) checkHeadsOfFamily() error {
	switch {
	case c.family == dflash2:
		return cmp.Or(
			checkSizes(size{"conv_kernel_size", c.ConvTaps, 16}, size{"conv_group_size", c.ConvGroup, c.Hidden},
				size{"selector_rank", c.SelectorRank, 1 << 12}, size{"selector_top_k", c.SelectorTopK, 1 << 12}),
			checkMultiple("hidden_size", c.Hidden, "conv_group_size", c.ConvGroup),
		)
	case c.family == dspark && c.MarkovRank != 0:
		return checkSizes(size{"markov_rank", c.MarkovRank, 1 << 12}, size{"dspark_draft_topk", c.MarkovTopK, 1 << 12})
	}
	return nil
}

// auxLayers returns the numbers of the target model's layers after which the drafter reads the hidden state.
func (c *blockConfig) auxLayers() (after []int) {
	if c.AuxLayers != nil {
		return c.AuxLayers
	}
	for _, layer := range c.TargetLayers {
		after = append(after, layer+1)
	}
	return after
}

// block returns the block that the drafter was trained on, cut to the most drafts that a step can have.
func (c *blockConfig) block() graph.DraftBlock {
	// The publishers' DSpark drafts from the anchor. vLLM takes it that the speculators library's does not.
	fromAnchor := c.family == dspark && c.AuxLayers == nil
	if c.FromAnchor != nil {
		fromAnchor = *c.FromAnchor
	}
	return graph.DraftBlock{Rows: min(c.BlockSize, graph.MaxDrafts), MaskToken: int32(c.MaskToken),
		FromAnchor: fromAnchor}
}

// readLayers decides what each layer attends to. Unless a setting says otherwise, the layers that layer_types gives a
// window are causal, and the others are bidirectional.
func (c *blockConfig) readLayers() error {
	listedSliding, err := c.perLayer("layer_types", c.LayerTypes, func(int) bool { return false },
		"sliding_attention", "full_attention")
	if err != nil {
		return err
	}
	window := cmp.Or(c.OwnWindow, c.Window)
	for i, listed := range listedSliding {
		causal := listed && (c.WindowNonCausal == nil || !*c.WindowNonCausal)
		if setting := cmp.Or(c.IsCausal, c.OwnCausal); setting != nil {
			causal = *setting
		}
		layer := nn.BlockLayer{Bidirectional: !causal}
		if listed || c.AllSliding && !slices.Contains(listedSliding, true) {
			if err := checkSizes(size{"sliding_window of layer " + strconv.Itoa(i), window, 1 << 30}); err != nil {
				return err
			}
			layer.Window = window
			if layer.Bidirectional {
				layer.Window += c.block().Rows // the rows share one window, which is counted back from the anchor
			}
		}
		c.layers = append(c.layers, layer)
	}
	return nil
}

// network returns the drafter that the config describes.
func (c *blockConfig) network() nn.BlockDrafter {
	norm := nn.Norm{Eps: c.Eps}
	d := nn.BlockDrafter{
		Block: c.block(),
		Attention: nn.Attention{Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, Rope: c.rope, QKNorm: &norm,
			QKVBias: c.AttentionBias, OutBias: c.AttentionBias},
		Layers: c.layers,
		MLP:    nn.MLP{Width: c.MLPWidth},
		Norm:   norm,
	}
	switch c.family {
	case dflash2:
		d.ConvTaps, d.ConvGroup = c.ConvTaps, c.ConvGroup
		d.Candidates, d.Rank = c.SelectorTopK, c.SelectorRank
	case dspark:
		d.Confidence, d.ConfidenceReadsMarkov = c.Confidence, c.ConfidenceReadsMarkov
		if c.MarkovRank > 0 {
			d.Markov = true
			d.Candidates, d.Rank = c.MarkovTopK, c.MarkovRank
		}
	}
	return d
}
