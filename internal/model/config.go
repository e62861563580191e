package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// commonConfig has the settings of every architecture.
type commonConfig struct {
	Vocab         int      `json:"vocab_size"`
	Hidden        int      `json:"hidden_size"`
	Layers        int      `json:"num_hidden_layers"`
	Heads         int      `json:"num_attention_heads"`
	MaxLen        int      `json:"max_position_embeddings"`
	Eps           float32  `json:"rms_norm_eps"`
	Tied          bool     `json:"tie_word_embeddings"`
	AttentionBias bool     `json:"attention_bias"`
	MLPBias       bool     `json:"mlp_bias"`
	Activation    string   `json:"hidden_act"`
	Causal        bool     `json:"is_causal"`
	LayerTypes    []string `json:"layer_types"`
}

// commonDefaults returns a commonConfig with an architecture's defaults. Those must be the defaults of transformers,
// since it may leave such values out of a file.
func commonDefaults(vocab, hidden, layers, heads, maxLen int, eps float32) commonConfig {
	return commonConfig{
		Vocab: vocab, Hidden: hidden, Layers: layers, Heads: heads, MaxLen: maxLen, Eps: eps,
		Activation: "silu", Causal: true,
	}
}

func (c *commonConfig) checkCommon() error {
	err := checkSizes(
		size{"vocab_size", c.Vocab, 1 << 22},
		size{"hidden_size", c.Hidden, 1 << 18},
		size{"num_hidden_layers", c.Layers, 1 << 10},
		size{"num_attention_heads", c.Heads, 1 << 10},
		size{"max_position_embeddings", c.MaxLen, 1 << 30},
	)
	switch {
	case err != nil:
		return err
	case c.Eps < 0:
		return fmt.Errorf("rms_norm_eps is %v; it must not be negative", c.Eps)
	case c.Activation != "silu" && c.Activation != "swish":
		return unsupported("hidden_act", strconv.Quote(c.Activation), "silu")
	case !c.Causal:
		return unsupported("is_causal", false, "causal attention")
	}
	return nil
}

// checkUnbiased is checkCommon for the architectures in which attention biases are not implemented.
func (c *commonConfig) checkUnbiased() error {
	if c.AttentionBias {
		return unsupported("attention_bias", true, "no biases in attention")
	}
	return c.checkCommon()
}

func (c *commonConfig) vocabulary() *nn.Vocabulary {
	return &nn.Vocabulary{Size: c.Vocab, Hidden: c.Hidden, Tied: c.Tied}
}

// recurrent reports which layers of a hybrid model are linear attention. If layer_types is absent, every interval-th
// layer is full attention and the rest are linear. Configs have used several names for the layers that are not linear;
// whichever name they have, the architecture decides what those layers compute.
func (c *commonConfig) recurrent(interval int) ([]bool, error) {
	return c.perLayer("layer_types", c.LayerTypes, func(i int) bool { return (i+1)%interval != 0 },
		"linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention")
}

// checkFullAttention refuses a layer_types that has any other kind of layer.
func (c *commonConfig) checkFullAttention() error {
	_, err := c.perLayer("layer_types", c.LayerTypes, func(int) bool { return true }, "full_attention")
	return err
}

// perLayer reads a setting that gives each layer one of several kinds, and reports which layers have the first kind. If
// the setting is absent, byDefault decides.
func (c *commonConfig) perLayer(
	setting string, listed []string, byDefault func(layer int) bool, kinds ...string,
) ([]bool, error) {
	if listed != nil && len(listed) < c.Layers {
		return nil, fmt.Errorf("%s has %d entries, and num_hidden_layers is %d", setting, len(listed), c.Layers)
	}
	isFirstKind := make([]bool, c.Layers)
	for i := range isFirstKind {
		switch {
		case listed == nil:
			isFirstKind[i] = byDefault(i)
		case !slices.Contains(kinds, listed[i]):
			entry := fmt.Sprintf("%s[%d]", setting, i)
			return nil, unsupported(entry, strconv.Quote(listed[i]), fmt.Sprintf("one of %q", kinds))
		default:
			isFirstKind[i] = listed[i] == kinds[0]
		}
	}
	return isFirstKind, nil
}

func checkHeads(heads, kvHeads, dim int) error {
	return cmp.Or(
		checkSizes(size{"num_key_value_heads", kvHeads, 1 << 10}, size{"head_dim", dim, 1 << 12}),
		checkMultiple("num_attention_heads", heads, "num_key_value_heads", kvHeads),
	)
}

// checkRouting checks an MoE's sizes. It also limits the number of experts in all layers together, since each expert is
// several tensors to look up.
func checkRouting(setting string, experts, topK, layers int) error {
	return checkSizes(
		size{setting, experts, min(1<<12, 1<<18/max(layers, 1))},
		size{"num_experts_per_tok", topK, min(experts, 64)},
	)
}

// checkIndexer checks a sparse indexer's number of heads, their width, the number of tokens that it selects and the
// size of its pools.
func checkIndexer(heads, dim, tokens, pool size, maxLen int) error {
	// An indexer lists token indexes as float32, which is exact up to 1<<24.
	return cmp.Or(
		checkSizes(heads, dim, tokens, pool, size{"max_position_embeddings", maxLen, 1 << 24}),
		checkMultiple(tokens.setting, tokens.value, pool.setting, pool.value),
		checkMultiple("the length of a cache page", graph.PageTokens, pool.setting, pool.value),
	)
}

// decode reads a config into v. Fields whose settings are absent keep their values, which serve as defaults.
func decode(config []byte, v any) error {
	err := json.Unmarshal(config, v)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		setting := goName.ReplaceAllString(wrong.Field, "")
		return fmt.Errorf("%s has the wrong type (%s); correct it or download the file again", setting, wrong.Value)
	}
	return err
}

// goName matches the names of embedded Go structs at the start of a field's path, which mean nothing to a user.
var goName = regexp.MustCompile(`^(\w*[A-Z]\w*\.)+`)

// unsupported returns the error for a setting that changes the mathematics and is not implemented.
func unsupported(setting string, value any, supported string) error {
	return fmt.Errorf("%s is %v, which changes the model's mathematics and is not implemented; "+
		"use a checkpoint with %s", setting, value, supported)
}

// A size is a setting's value and its limit. The limit is far above any real model, and keeps products of sizes from
// overflowing.
type size struct {
	setting      string
	value, limit int
}

func checkSizes(sizes ...size) error {
	for _, s := range sizes {
		if s.value < 1 || s.value > s.limit {
			return fmt.Errorf("%s is %d; it must be from 1 to %d", s.setting, s.value, s.limit)
		}
	}
	return nil
}

// checkMultiple checks that one setting is a multiple of another. checkSizes reports a divisor that is not positive.
func checkMultiple(setting string, value int, of string, divisor int) error {
	if divisor > 0 && value%divisor != 0 {
		return fmt.Errorf("%s is %d; it must be a multiple of %s, %d", setting, value, of, divisor)
	}
	return nil
}
