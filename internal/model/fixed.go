package model

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// A fixedSetting would change the model's mathematics in transformers, vLLM or SGLang, and Lathe implements only one of
// its values. A config may omit the setting or give that value. Any other value is refused.
//
// Most of these settings are read by only some of those three programs, which then compute different models from one
// checkpoint. No released model depends on that, so Lathe does not choose between them.
type fixedSetting struct {
	name string
	// accepted lists, in JSON, the values that mean what Lathe computes.
	accepted string
	// meaning completes the sentence "use a checkpoint with".
	meaning string
}

const (
	unset = `[null, {}]`
	off   = `[null, false]`
	on    = `[true]` // null is not accepted, since Python treats it as false
	one   = `[null, 1]`
	zero  = `[null, 0]`

	// readByModel exempts an architecture from an entry of fixedEverywhere, because it implements that setting.
	readByModel = ""
)

// fixedEverywhere are read by the code that transformers or vLLM shares among architectures.
var fixedEverywhere = []fixedSetting{
	{"per_layer_config", `[null, {}, []]`, "the same settings in every layer"},
	{"attention_chunk_size", zero, "attention that is not chunked"},
	{"rswa_window", unset, "attention without a window"},
	{"is_mm_prefix_lm", off, "causal attention"},
	{"modeling_overrides", unset, "a text generator's LM head"},
	{"unpadded_vocab_size", zero, "a vocab_size that counts only real tokens"},
	{"rotary_pct", one, "partial_rotary_factor in its place"},
	{"rotary_emb_fraction", one, "partial_rotary_factor in its place"},
}

var (
	noSlidingWindow = fixedSetting{"sliding_window", zero, "attention without a window"}

	fixedInLlama = []fixedSetting{
		{"logit_scale", one, "unscaled logits"},
	}
	fixedInIdefics3 = slices.Concat(fixedInLlama, []fixedSetting{
		{textTypeSetting, `["llama"]`, "Llama as its text model"},
	})
	fixedInMistral = slices.Concat(fixedInLlama, []fixedSetting{
		{"attention_bias", off, "no biases in attention"},
		{"mlp_bias", off, "no biases in the MLP"},
		{"interleaved_sliding_window", `[null]`, "sliding_window and layer_types in its place"},
		{"llama_4_scaling", unset, "queries that are not scaled by their position"},
		{"ada_rms_norm_t_cond", off, "norms that are not conditioned on time"},
	})
	fixedInQwen3 = []fixedSetting{
		{"qk_norm", on, "norms on queries and keys"},
		{"use_qk_norm", on, "norms on queries and keys"},
	}
	fixedInQwen3MoE = slices.Concat(fixedInQwen3, []fixedSetting{
		{"shared_expert_intermediate_size", zero, "no shared expert"},
	})

	fixedInQwen3VL = slices.Concat(fixedInQwen3, []fixedSetting{
		{"use_sliding_window", off, noSlidingWindow.meaning},
	})
	fixedInQwen3VLMoE = slices.Concat(fixedInQwen3MoE, []fixedSetting{
		{"use_sliding_window", off, noSlidingWindow.meaning},
		{"norm_topk_prob", on, "experts' weights that sum to 1"},
	})

	fixedInQwenHybrids = []fixedSetting{
		noSlidingWindow,
		{"qkv_bias", off, "no biases in attention"},
		{"attn_output_gate", on, "gated attention"},
		{"layer_scale", off, "no learned scale on a layer's output"},
		{"linear_allow_neg_eigval", off, "a delta rule whose beta is at most 1"},
	}
	fixedInQwen35 = slices.Concat(fixedInQwenHybrids, []fixedSetting{
		{"output_gate_type", `[null, "silu", "swish"]`, "a SiLU gate on linear attention"},
	})
	fixedInQwen3Next = slices.Concat(fixedInQwen35, []fixedSetting{
		{"decoder_sparse_step", `[1]`, "experts in every layer"},
		{"mlp_only_layers", `[null, []]`, "experts in every layer"},
		{"dual_chunk_attention_config", unset, "plain attention"},
	})
	fixedInQwen35MoE = slices.Concat(fixedInQwen35, []fixedSetting{
		{"norm_topk_prob", on, "experts' weights that sum to 1"},
	})

	fixedInEveryGLM = []fixedSetting{
		noSlidingWindow,
		{"scoring_func", `["sigmoid"]`, "a sigmoid router"},
		{"topk_method", `["noaux_tc"]`, "a router that chooses by biased scores (noaux_tc)"},
		{"moe_layer_freq", one, "experts in every layer after the dense ones"},
	}
	fixedInMLA = slices.Concat(fixedInEveryGLM, []fixedSetting{
		{"rope_interleave", on, "interleaved rotary pairs"},
		{"llama_4_scaling", unset, "queries that are not scaled by their position"},
		{"swiglu_limit", `[null]`, "SwiGLU without a limit"},
	})
	fixedInGLM = slices.Concat(fixedInMLA, []fixedSetting{
		{"indexer_rope_interleave", on, "interleaved rotary pairs in the indexer"},
	})
	fixedInGLMNext = slices.Concat(fixedInEveryGLM, []fixedSetting{
		{"mhc", on, "hyper-connections"},
		{"mla_use_nope", on, "no rotary embedding"},
		{"index_kpool_compress", on, "a learned average of each pool's keys"},
	})

	fixedInMiniMax = []fixedSetting{
		noSlidingWindow,
		{"scoring_func", `["sigmoid"]`, "a sigmoid router"},
		{"use_routing_bias", on, "a router that chooses by biased scores"},
		{"use_qk_norm", on, "norms on queries and keys"},
		{"qk_norm_type", `["per_layer"]`, "one norm across all heads (per_layer)"},
		{"shared_intermediate_size", zero, "no shared expert"},
	}

	fixedInRope = []fixedSetting{
		{"rope_dim", zero, "partial_rotary_factor in its place"},
		{"use_fope", off, "rotary and not Fourier position embeddings"},
		{"mrope_interleaved", on, "interleaved M-RoPE"},
	}
	fixedInTowers = []fixedSetting{
		{"per_layer_config", `[null, {}, []]`, "the same settings in every layer"},
	}
)

// withFixedEverywhere returns all the fixed settings of an architecture, given its own.
func withFixedEverywhere(own []fixedSetting) []fixedSetting {
	return slices.DeleteFunc(slices.Concat(fixedEverywhere, own), func(s fixedSetting) bool {
		return slices.Contains(own, fixedSetting{name: s.name, accepted: readByModel})
	})
}

// checkFixed returns an error for each setting of a JSON object whose value is not accepted.
func checkFixed(config []byte, settings []fixedSetting) error {
	var given map[string]any
	if err := decode(config, &given); err != nil {
		return err
	}
	var refusals []error
	for _, s := range settings {
		if value, set := given[s.name]; set && !s.accepts(value) {
			refusals = append(refusals, unsupported(s.name, quoteValue(value), s.meaning))
		}
	}
	return errors.Join(refusals...)
}

func (s fixedSetting) accepts(value any) bool {
	var accepted []any
	if err := json.Unmarshal([]byte(s.accepted), &accepted); err != nil {
		panic(fmt.Sprintf("the accepted values of %s: %v", s.name, err))
	}
	return slices.ContainsFunc(accepted, func(a any) bool { return reflect.DeepEqual(a, value) })
}

// quoteValue formats a decoded value for a message. An object or a list may be long, so it is only described as set.
func quoteValue(value any) string {
	text, err := json.Marshal(value)
	if err != nil || strings.ContainsAny(string(text[:1]), "{[") {
		return "set"
	}
	return string(text)
}
