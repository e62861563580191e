package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

var fixedInGemma4 = []fixedSetting{
	{"per_layer_config", readByModel, ""},
	{"num_kv_shared_layers", zero, "a KV cache for every layer, which the E2B and E4B models lack"},
	{"hidden_activation", `["gelu_pytorch_tanh"]`, "gelu_pytorch_tanh"},
	{"use_bidirectional_attention", `[null, "vision"]`, "causal attention in text"},
	{"attn_logit_softcapping", zero, "no soft-cap on attention scores"},
	{"rope_scaling", unset, "rope_parameters for each layer type"},
	{"partial_rotary_factor", `[null]`, "rope_parameters for each layer type"},
}

// gemmaConfig describes the text model of Gemma 4.
type gemmaConfig struct {
	commonConfig
	Type string `json:"model_type"`
	// This hides commonConfig's field, since Gemma names its activation in hidden_activation.
	UnusedActivation string   `json:"hidden_act"`
	MLPWidth         int      `json:"intermediate_size"`
	LogitCap         *float32 `json:"final_logit_softcapping"`
	PerLayerInputs   int      `json:"hidden_size_per_layer_input"`

	KVHeads       int  `json:"num_key_value_heads"`
	HeadDim       int  `json:"head_dim"`
	Window        int  `json:"sliding_window"`
	GlobalKVHeads *int `json:"num_global_key_value_heads"` // counts only with KeysAsValues
	GlobalHeadDim int  `json:"global_head_dim"`
	KeysAsValues  bool `json:"attention_k_eq_v"` // in the layers with full attention
	// PerLayer replaces GlobalKVHeads and GlobalHeadDim in the files that later releases of transformers write. Its
	// keys are the layers' numbers.
	PerLayer map[int]map[string]json.RawMessage `json:"per_layer_config"`
	Ropes    map[string]json.RawMessage         `json:"rope_parameters"` // by layer type

	HasExperts  bool `json:"enable_moe_block"`
	Experts     int  `json:"num_experts"`
	TopK        int  `json:"top_k_experts"`
	ExpertWidth int  `json:"moe_intermediate_size"`

	attention []nn.Attention // by layer
}

func readGemma4(config []byte) (*gemmaConfig, error) {
	c := &gemmaConfig{
		commonConfig: commonDefaults(262144, 2304, 30, 8, 131072, 1e-6),
		MLPWidth:     9216, PerLayerInputs: 256, KVHeads: 4, HeadDim: 256, Window: 512, GlobalHeadDim: 512,
	}
	c.Tied = true
	if err := decode(config, c); err != nil {
		return nil, err
	}
	if err := c.check(); err != nil {
		return nil, err
	}
	if c.Ropes == nil {
		c.Ropes = map[string]json.RawMessage{
			"sliding_attention": []byte(`{"rope_type": "default", "rope_theta": 1e4}`),
			"full_attention": []byte(`{"rope_type": "proportional", "rope_theta": 1e6,
				"partial_rotary_factor": 0.25}`),
		}
	}
	return c, c.readAttention()
}

func (c *gemmaConfig) check() error {
	err := cmp.Or(c.checkUnbiased(),
		checkSizes(size{"intermediate_size", c.MLPWidth, 1 << 18}, size{"sliding_window", c.Window, 1 << 30}))
	switch {
	case err != nil:
		return err
	case c.PerLayerInputs != 0:
		return unsupported("hidden_size_per_layer_input", c.PerLayerInputs,
			"no per-layer embeddings, which the E2B and E4B models have")
	case c.LogitCap != nil && (*c.LogitCap < 0x1p-10 || *c.LogitCap > maxLogitCap):
		return fmt.Errorf("final_logit_softcapping is %v; it must be positive and at most %d, or null",
			*c.LogitCap, maxLogitCap)
	case !c.HasExperts:
		return nil
	}
	return cmp.Or(
		checkSizes(size{"num_experts", c.Experts, 1 << 12}, size{"top_k_experts", c.TopK, min(c.Experts, 64)},
			size{"moe_intermediate_size", c.ExpertWidth, 1 << 18}),
		checkRouting("num_experts", c.Experts, c.TopK, c.Layers),
	)
}

// maxLogitCap keeps the error of graph.SoftCap, which grows with the cap, near 1e-4 or below.
const maxLogitCap = 1000

// readAttention sets the attention block of each layer.
func (c *gemmaConfig) readAttention() error {
	const period = 6
	sliding, err := c.perLayer("layer_types", c.LayerTypes, func(i int) bool { return (i+1)%period != 0 },
		"sliding_attention", "full_attention")
	if err != nil {
		return err
	}
	sliding[c.Layers-1] = false // transformers insists on this, and vLLM takes its config from transformers

	type ropeKey struct {
		layerType string
		headDim   int
	}
	ropes := map[ropeKey]*graph.Rope{} // layers that share a Rope also share its angles
	for i := range c.Layers {
		// The norms of queries and keys have learned the scale of the scores.
		a := nn.Attention{Heads: c.Heads, Scale: 1, QKNorm: &nn.Norm{Eps: c.Eps}, ValueNorm: true,
			KeysAsValues: c.KeysAsValues && !sliding[i]}
		if a.KVHeads, a.HeadDim, err = c.heads(i, sliding[i]); err != nil {
			return err
		}
		key := ropeKey{"full_attention", a.HeadDim}
		if sliding[i] {
			key.layerType = "sliding_attention"
		}
		if sliding[i] && c.Window < c.MaxLen {
			a.Window = c.Window
		}
		if ropes[key] == nil {
			if ropes[key], err = readGemmaRope(c.Ropes[key.layerType], a.HeadDim); err != nil {
				return fmt.Errorf("rope_parameters.%s: %w", key.layerType, err)
			}
		}
		a.Rope = ropes[key]
		c.attention = append(c.attention, a)
	}
	return nil
}

// heads returns the number of a layer's KV heads, and their width.
func (c *gemmaConfig) heads(layer int, sliding bool) (kvHeads, dim int, _ error) {
	kvHeads, dim = c.KVHeads, c.HeadDim
	if c.PerLayer == nil && !sliding {
		dim = c.GlobalHeadDim
		if c.KeysAsValues && c.GlobalKVHeads != nil {
			kvHeads = *c.GlobalKVHeads
		}
		err := cmp.Or(
			checkSizes(size{"global_head_dim", dim, 1 << 12}, size{"num_global_key_value_heads", kvHeads, 1 << 10}),
			checkMultiple("num_attention_heads", c.Heads, "num_global_key_value_heads", kvHeads),
		)
		return kvHeads, dim, err
	}
	fields := map[string]*int{"num_key_value_heads": &kvHeads, "head_dim": &dim}
	for _, name := range slices.Sorted(maps.Keys(c.PerLayer[layer])) {
		setting := fmt.Sprintf("per_layer_config.%d.%s", layer, name)
		if fields[name] == nil {
			return 0, 0, unsupported(setting, "set", "only head_dim and num_key_value_heads there")
		}
		if json.Unmarshal(c.PerLayer[layer][name], fields[name]) != nil {
			return 0, 0, fmt.Errorf("%s has the wrong type; correct it or download the file again", setting)
		}
	}
	return kvHeads, dim, checkHeads(c.Heads, kvHeads, dim)
}

// readGemmaRope reads the RoPE of one layer type. A proportional RoPE has the frequencies and the pairs of a whole
// head, but rotates only the fastest of those pairs. The others get a frequency of zero.
func readGemmaRope(settings json.RawMessage, headDim int) (*graph.Rope, error) {
	var c ropeConfig
	if settings != nil {
		if err := cmp.Or(decode(settings, &c), checkFixed(settings, fixedInGemmaRope)); err != nil {
			return nil, err
		}
	}
	kind := cmp.Or(c.Type, c.OldType, "default")
	share := *cmp.Or(c.Partial, new(1.0))
	switch {
	case kind != "default" && kind != "proportional":
		return nil, unsupported("rope_type", strconv.Quote(kind), "default or proportional rotary embeddings")
	case c.Theta == nil || *c.Theta < 1:
		return nil, errors.New("rope_theta must be given, and be at least 1")
	case kind == "default" && share != 1: // vLLM applies it, and transformers does not
		return nil, unsupported("partial_rotary_factor", share, "a factor of 1, or a proportional rotary embedding")
	case share < 0 || share > 1:
		return nil, fmt.Errorf("partial_rotary_factor is %v; it must be from 0 to 1", share)
	case headDim%2 != 0:
		return nil, fmt.Errorf("head_dim is %d; a rotary embedding needs an even one", headDim)
	}
	freqs := make([]float64, headDim/2)
	for j := range int(share*float64(headDim)) / 2 {
		freqs[j] = arith.Pow(*c.Theta, -float64(2*j)/float64(headDim))
	}
	return &graph.Rope{HeadDim: headDim, Freqs: freqs}, nil
}

var fixedInGemmaRope = slices.Concat(fixedInRope, []fixedSetting{
	{"factor", one, "frequencies that are not scaled"},
	{"mrope_section", `[null]`, "one position for each token"},
})
