package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"lathe/internal/quant"
)

// eagleSettings are what an EAGLE-3 drafter's config adds to the settings of its decoder layers.
type eagleSettings struct {
	// A config in the format of the speculators library has Algorithm, and keeps the layers' settings in LayerConfig.
	Algorithm   string           `json:"speculators_model_type"`
	LayerConfig *json.RawMessage `json:"transformer_layer_config"`

	DraftVocab   int      `json:"draft_vocab_size"`
	TargetHidden int      `json:"target_hidden_size"`
	AuxLayers    []int    `json:"eagle_aux_hidden_state_layer_ids"`
	AuxCount     int      `json:"num_aux_hidden_states"`
	LogitScale   *float64 `json:"logit_scale"`

	NormBeforeResidual *bool `json:"norm_before_residual"`
	NormBeforeFC       bool  `json:"norm_before_fc"`
	NormEachAux        bool  `json:"fc_norm"`
	NormOutput         bool  `json:"norm_output"`

	// SpecForge and NVIDIA's Model Optimizer write this object.
	Nested struct {
		UsesAux      *bool `json:"use_aux_hidden_state"`
		NormBeforeFC *bool `json:"norm_before_fc"`
		AuxLayers    []int `json:"layer_ids"`
		OutputsOf    []int `json:"eagle_aux_hidden_state_layer_ids"`
	} `json:"eagle_config"`
}

// eagleConfig describes an EAGLE-3 drafter for one target model. Its settings have their defaults filled in.
type eagleConfig struct {
	eagleSettings
	layers       *llamaConfig
	quantization *quant.Config
}

// eagleLayers is keyed by the model_type of the drafter's layers.
var eagleLayers = map[string]llamaVariant{"llama": llama, "qwen3": qwen3}

var (
	fixedInEAGLE = []fixedSetting{
		{"parallel_drafting", off, "one pass for each draft"},
		{"efficient_lm_head_config", unset, "a plain LM head"},
	}
	// No server reads these settings of Model Optimizer's, which has other values for them only in other methods.
	fixedInEAGLEConfig = []fixedSetting{
		{"use_input_layernorm_in_first_layer", on, "a norm on the first layer's inputs"},
		{"use_last_layernorm", on, "a norm before the LM head"},
		{"use_mtp_layernorm", off, "EAGLE-3's own norms"},
		{"parallel_draft_step", one, "one pass for each draft"},
	}
)

// isEAGLE3 reports whether a config is an EAGLE-3 drafter's. The original releases name Llama's own class, and differ
// from a Llama only by their settings.
func isEAGLE3(config []byte) bool {
	var c struct {
		Classes    []string `json:"architectures"`
		Algorithm  string   `json:"speculators_model_type"`
		DraftVocab any      `json:"draft_vocab_size"`
		Nested     any      `json:"eagle_config"`
	}
	_ = decode(config, &c) // the reader of the config reports any error
	if c.Algorithm != "" {
		return c.Algorithm == "eagle3"
	}
	return slices.ContainsFunc(c.Classes, func(class string) bool {
		return strings.Contains(class, "Eagle3") || class == "LlamaForCausalLM" && cmp.Or(c.DraftVocab, c.Nested) != nil
	})
}

func readEAGLE3(config []byte, target *Model) (*eagleConfig, error) {
	c := &eagleConfig{}
	if err := cmp.Or(decode(config, &c.eagleSettings), checkFixedInEAGLE(config)); err != nil {
		return nil, err
	}
	var err error
	c.layers, err = readEAGLELayers(*cmp.Or(c.LayerConfig, new(json.RawMessage(config))), target.MaxLen)
	if err != nil {
		return nil, err
	}
	c.quantization, err = quant.ReadConfig(func(v any) error { return decode(config, v) }, "")
	if err != nil {
		return nil, err
	}
	c.DraftVocab = cmp.Or(c.DraftVocab, c.layers.Vocab)
	c.TargetHidden = cmp.Or(c.TargetHidden, c.layers.Hidden)
	c.LogitScale = cmp.Or(c.LogitScale, new(1.0))
	c.NormBeforeResidual = cmp.Or(c.NormBeforeResidual, new(c.Algorithm != ""))
	c.NormBeforeFC = *cmp.Or(c.Nested.NormBeforeFC, &c.NormBeforeFC)
	c.AuxLayers = c.auxLayers(target.trunk.layers())
	return c, c.check(target)
}

func checkFixedInEAGLE(config []byte) error {
	nested := struct {
		Config json.RawMessage `json:"eagle_config"`
	}{Config: json.RawMessage("null")}
	_ = decode(config, &nested) // cannot fail, since any value is a raw message
	return errors.Join(checkFixed(config, fixedInEAGLE), checkFixed(nested.Config, fixedInEAGLEConfig))
}

// readEAGLELayers reads the settings of the drafter's layers. maxLen is the target model's longest context, which
// replaces the drafter's own: many drafters declare only the length that they were trained on.
func readEAGLELayers(config []byte, maxLen int) (*llamaConfig, error) {
	c := struct {
		Type string `json:"model_type"`
	}{Type: "llama"}
	if err := decode(config, &c); err != nil {
		return nil, err
	}
	variant, known := eagleLayers[c.Type]
	if !known {
		return nil, unsupported("model_type", strconv.Quote(c.Type), "llama or qwen3 layers in an EAGLE-3 drafter")
	}
	variant.window = windowWhereListed
	variant.partialRope = 1
	layers, err := variant.read(config)
	if err = cmp.Or(err, checkFixed(config, fixedEverywhere)); err != nil {
		return nil, err
	}
	layers.rope.maxLen = maxLen
	layers.windows, err = layers.readWindows()
	return layers, err
}

// auxLayers returns, in ascending order, the numbers of the target model's layers after which the drafter reads the
// hidden state. It returns nil if the drafter reads only the input of the target model's LM head.
func (c *eagleSettings) auxLayers(targetLayers int) []int {
	var after []int
	switch {
	case !*cmp.Or(c.Nested.UsesAux, new(true)):
		return nil
	case len(c.AuxLayers) > 0:
		after = c.AuxLayers
	case len(c.Nested.AuxLayers) > 0:
		after = c.Nested.AuxLayers
	case len(c.Nested.OutputsOf) > 0:
		// This list has the indexes of the layers whose outputs are read, as SGLang takes it. vLLM ignores it.
		for _, layer := range c.Nested.OutputsOf {
			after = append(after, layer+1)
		}
	default:
		after = []int{2, targetLayers / 2, targetLayers - 3}
	}
	return slices.Sorted(slices.Values(after))
}

func (c *eagleConfig) check(target *Model) error {
	vocabulary := target.trunk.vocabulary
	switch {
	case c.layers.Vocab != vocabulary.Size:
		return fmt.Errorf("vocab_size is %d, and the target model's is %d", c.layers.Vocab, vocabulary.Size)
	case c.TargetHidden != vocabulary.Hidden:
		return fmt.Errorf("it reads hidden states of width %d, and the target model's hidden_size is %d",
			c.TargetHidden, vocabulary.Hidden)
	case c.AuxLayers == nil && c.layers.Hidden != vocabulary.Hidden:
		return errors.New("use_aux_hidden_state is false, so hidden_size must be the target model's")
	case c.AuxLayers != nil && c.AuxCount != 0 && c.AuxCount != len(c.AuxLayers):
		return fmt.Errorf("num_aux_hidden_states is %d, so eagle_aux_hidden_state_layer_ids must list as many layers",
			c.AuxCount)
	}
	return cmp.Or(
		checkSizes(
			size{"draft_vocab_size", c.DraftVocab, vocabulary.Size},
			size{"the length of eagle_aux_hidden_state_layer_ids", max(len(c.AuxLayers), 1), 64},
		),
		checkMultiplier("logit_scale", c.LogitScale),
	)
}
