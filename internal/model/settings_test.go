package model_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/testenv"
)

// inert lists the settings that Lathe passes over, by the reason why that is right. A name alone holds for every
// architecture, and type:name for one, or for one of the families below. A tower's settings start with vision_config.
var inert = map[string]string{
	"only training uses it": `attention_dropout initializer_range output_router_logits router_aux_loss_coef
		aux_loss_alpha seq_aux ignore_index router_jitter_noise
		pretraining_tp vision_config.attention_dropout vision_config.initializer_range`,
	"it describes the file, or how another program runs it": `transformers_version use_cache ep_size language_model_only
		_attn_implementation_autoset transformers.js_config
		_name_or_path auto_map vision_config.model_type vision_config.dtype`,
	"the tokenizer, the chat template or the generation defaults apply it": `bos_token_id eos_token_id pad_token_id
		vision_start_token_id vision_end_token_id image_start_token_id image_end_token_id`,
	"no request may hold a video":             `video_token_id video_start_token_id video_end_token_id`,
	"it chooses a precision, and not a model": `mamba_ssm_dtype moe_router_dtype ple_embedding_dtype`,
	"it affects only drafts": `mtp mtp_num_hidden_layers mtp_use_dedicated_embeddings index_share_for_mtp_iteration
		target_layer_count num_nextn_predict_layers num_mtp_layers num_mtp_modules mtp_transformer_layers use_mtp`,
	"latent attention derives it from other settings": `glm_moe_dsa:head_dim glm_moe_dsa:qk_head_dim
		glm_moe_dsa:num_key_value_heads glm5_next:head_dim glm5_next:qk_head_dim glm5_next:num_key_value_heads
		mla:head_dim mla:num_key_value_heads`,
	"the model has no indexer": `dense-mla:index_head_dim dense-mla:index_n_heads dense-mla:index_skip_topk_offset
		dense-mla:index_topk_freq dense-mla:index_topk_pattern dense-mla:indexer_rope_interleave`,
	"it has no effect on the text model": `kimi_k25:media_placeholder_token_id kimi_k25:use_unified_vision_chunk
		kimi_k25:video_placeholder`,
	"old releases of transformers wrote it into every config, and no text generator's forward pass reads it": `
		add_cross_attention bad_words_ids begin_suppress_tokens chunk_size_feed_forward cross_attention_hidden_size
		decoder_start_token_id diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
		exponential_decay_length_penalty finetuning_task forced_bos_token_id forced_eos_token_id id2label is_decoder
		is_encoder_decoder label2id length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams
		num_return_sequences output_attentions output_hidden_states output_scores prefix problem_type pruned_heads
		remove_invalid_values repetition_penalty return_dict return_dict_in_generate sep_token_id suppress_tokens
		task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p torchscript
		typical_p use_bfloat16`,
	"it belongs to a tower that is not implemented": `gemma4:audio_config gemma4:audio_token_id gemma4:boa_token_id
		gemma4:boi_token_id gemma4:eoa_token_id gemma4:eoa_token_index gemma4:eoi_token_id gemma4:image_token_id
		gemma4:vision_soft_tokens_per_image gemma4:standardize gemma4:use_clipped_linears gemma4:hidden_act`,
	"it is a name in transformers' code, and no setting": `gemma4:default_rope_params gemma4:kv_sharing_modes
		gemma4:layer_overrides`,
	"it counts only in the Gemma configs that are refused": `gemma4:use_double_wide_mlp
		gemma4:vocab_size_per_layer_input gemma4:rope_local_base_freq`,
	"it is an early name of moe_intermediate_size, which must be given": `gemma4:expert_intermediate_size`,

	"the model has no rotary embedding":              `glm5_next:rope_parameters glm5_next:indexer_rope_interleave`,
	"the checkpoint stores the hashes that it seeds": `qwen4_exp:seed`,
	"the model has no experts": `qwen3_5:moe_intermediate_size qwen3_5:norm_topk_prob qwen3_5:num_experts_per_tok
		qwen3_5:shared_expert_intermediate_size`,
	"it counts only beside a setting that is refused": `ada_rms_norm_t_cond_dim deepseek_v32:index_skip_topk_offset
		qwen3_next:use_sliding_window qwen3_vl:max_window_layers`,
	"only OpenAI's own code reads it, and it repeats another setting": `gpt_oss:experts_per_token
		gpt_oss:initial_context_length`,
	"only the tower reads it, from vision_config": `idefics:layer_norm_eps`,
	"it comes from the code that trained SmolVLM, and neither transformers nor vLLM reads it": `
		idefics:_flash_attn_2_enabled idefics:is_llama_config idefics:neftune_noise_alpha idefics:perceiver_config
		idefics:pixel_shuffle_factor idefics:qk_layer_norms idefics:rope_interleaved idefics:use_resampler
		idefics:vision_config.max_image_size idefics:vision_config.size idefics:vision_config.use_base_siglip`,
	"it only raises vLLM's limit on the context": `minimax_m2:max_model_len`,
	"the model has no dense MLP": `qwen3_5_moe:intermediate_size qwen4_exp:intermediate_size
		qwen3_next:intermediate_size`,
	"transformers and vLLM both pass it over in this architecture": `glm_moe_dsa:mlp_bias glm5_next:first_k_dense_replace
		glm5_next:vision_config.image_size qwen3_moe:max_window_layers smollm3:max_window_layers
		deepseek_v32:mlp_bias qwen3_5:decoder_sparse_step qwen3_5:mlp_only_layers
		qwen3_5_moe:decoder_sparse_step qwen3_5_moe:mlp_only_layers qwen4_exp:decoder_sparse_step
		qwen4_exp:mlp_only_layers`,
}

// families has the architectures that share the entries of inert.
var families = map[string][]string{
	"idefics":   {"idefics3", "smolvlm"},
	"mla":       {"glm4_moe_lite", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"},
	"dense-mla": {"glm4_moe_lite", "deepseek_v3", "kimi_k2", "kimi_k25"},
}

// enabling has, for a setting that counts only beside certain others, the changes that make it count.
var enabling = map[string]string{
	"sliding_window":          `"use_sliding_window": true, "layer_types": null, "max_window_layers": 0`,
	"use_sliding_window":      `"sliding_window": 4, "layer_types": null, "max_window_layers": 0, "use_sliding_window": false`,
	"max_window_layers":       `"use_sliding_window": true, "layer_types": null, "sliding_window": 4, "max_window_layers": 9`,
	"no_rope_layer_interval":  `"no_rope_layers": null`,
	"full_attention_interval": `"layer_types": null`,
	"first_k_dense_replace":   `"mlp_layer_types": null`,
	"index_topk_pattern":      `"indexer_types": null`,
	"index_topk_freq":         `"indexer_types": null`,
	"index_skip_topk_offset":  `"indexer_types": null, "index_topk_freq": 2`,
	"rope_theta":              `"rope_parameters": null`,
	"partial_rotary_factor":   `"rope_parameters": null, "partial_rotary_factor": 0.25`,
	"rotary_dim":              `"rope_parameters": null, "partial_rotary_factor": null`,
	"torch_dtype":             `"dtype": null`,
	"num_experts":             `"num_local_experts": null`,

	"global_head_dim":            `"per_layer_config": null, "num_global_key_value_heads": 1`,
	"num_global_key_value_heads": `"per_layer_config": null`,
}

// probes has some values of every type that a setting may have.
var probes = []string{`true`, `false`, `1`, `2`, `3`, `6`, `64`, `0.5`, `"other"`, `"float16"`, `[0]`, `["other"]`,
	`{"rope_theta": 7, "quant_method": "other", "num_heads": 2}`, `{"0": {"head_dim": 4}}`}

// A built is all that a config decides.
type built struct {
	MaxLen      int
	Text, Tower *graph.Program
	ImageToken  int32
}

func buildAll(config map[string]any) (built, error) {
	m, err := model.Build(must(json.Marshal(config)))
	if err != nil {
		return built{}, err
	}
	m.Randomize()
	b := built{MaxLen: m.MaxLen, Text: m.Program}
	if m.HasTower() {
		v, err := m.Vision(nil)
		if err != nil {
			return built{}, err
		}
		b.Tower, b.ImageToken = v.Program, v.Token
	}
	return b, nil
}

// withSetting returns a tiny model's config with one setting changed, or left as it is if value is empty.
func withSetting(modelType, setting, value string) map[string]any {
	name, inTower := strings.CutPrefix(setting, "vision_config.")
	folder := cmp.Or(onlyWithImages[modelType], modelType)
	if modelType == "qwen3_5" && (inTower || name == "image_token_id") {
		folder = "qwen3_5-images" // the other has no tower
	}
	changes := ""
	if modelType == "kimi_k2" {
		folder, changes = "deepseek_v3", asKimiK2
	}
	if modelType == "smolvlm" {
		changes = asSmolVLM
	}
	var config map[string]any
	must(0, json.Unmarshal(edited(folder, changes), &config))
	section := config
	if text, nested := config["text_config"].(map[string]any); nested {
		config["image_token_id"] = 1 // the default lies outside a tiny vocabulary
		if inTower {
			section = config["vision_config"].(map[string]any)
		} else if _, atTop := config[name]; !atTop {
			section = text
		}
	}
	if setting == "max_position_embeddings" && slices.Contains(families["mla"], modelType) {
		delete(section, "rope_parameters") // under YaRN, it counts only if it exceeds the scaled context
	}
	if setting == "max_position_embeddings" && modelType == "gpt_oss" {
		section["rope_parameters"] = map[string]any{"rope_type": "default"} // likewise, and its default is YaRN
	}
	must(0, json.Unmarshal([]byte("{"+enabling[setting]+"}"), &section))
	if value != "" {
		must(0, json.Unmarshal(fmt.Appendf(nil, "{%q: %s}", name, value), &section))
	}
	return config
}

// heeds reports whether some value of a setting changes the model or is refused. Refusing only a wrong type does not
// count.
func heeds(modelType, setting string) bool {
	usual, usualErr := buildAll(withSetting(modelType, setting, ""))
	return slices.ContainsFunc(probes, func(value string) bool {
		changed, err := buildAll(withSetting(modelType, setting, value))
		if err != nil {
			return usualErr == nil && !strings.Contains(err.Error(), "wrong type")
		}
		return !reflect.DeepEqual(changed, usual)
	})
}

func isInert(modelType, setting string) bool {
	for _, names := range inert {
		listed := strings.Fields(names)
		if slices.Contains(listed, setting) || slices.Contains(listed, modelType+":"+setting) {
			return true
		}
		for family, members := range families {
			if slices.Contains(members, modelType) && slices.Contains(listed, family+":"+setting) {
				return true
			}
		}
	}
	return false
}

func wantDecisions(t *testing.T, modelType string, settings []string) {
	for _, setting := range settings {
		if !isInert(modelType, setting) && !heeds(modelType, setting) {
			t.Errorf("%s:%s is accepted and ignored; implement it, add it to fixed.go, or say in this test why it is inert", modelType, setting)
		}
	}
}

// upstreamSettings returns what tools/config_settings.py found in the source of transformers and vLLM.
func upstreamSettings(modelType string) []string {
	var listed map[string]struct{ Text, Vision string }
	must(0, json.Unmarshal(must(os.ReadFile("testdata/settings.json")), &listed))
	settings := strings.Fields(listed[modelType].Text)
	for name := range strings.FieldsSeq(listed[modelType].Vision) {
		settings = append(settings, "vision_config."+name)
	}
	return settings
}

func TestEverySettingOfTransformersAndVLLMIsDecided(t *testing.T) {
	for _, modelType := range model.Types {
		settings := upstreamSettings(modelType)
		if len(settings) == 0 {
			t.Errorf("no settings are listed for %s", modelType)
		}
		wantDecisions(t, modelType, settings)
	}
}

func TestReleasedConfigsAreServedOrRefused(t *testing.T) {
	for release, cause := range map[string]string{
		"Qwen--Qwen3-8B": "", "Qwen--Qwen3-32B-FP8": "", "Qwen--Qwen3-Coder-480B-A35B-Instruct": "",
		"meta-llama--Llama-3.1-70B-Instruct": "", "mistralai--Mistral-Nemo-Instruct-2407": "",
		"Qwen--Qwen3.5-397B-A17B": "", "Qwen--Qwen3.6-35B-A3B": "", "Qwen--Qwen3.8-27B": "",
		"Qwen--Qwen3.8-Flash-Next": "",
		"zai-org--GLM-4.7-Flash":   "", "deepseek-ai--DeepSeek-R1": "", "deepseek-ai--DeepSeek-V3.2": "",
		"moonshotai--Kimi-K2.5": "",
		"zai-org--GLM-5.2-FP8":  "", "zai-org--GLM-5.3-Flash": "",
		"Qwen--Qwen3-Next-80B-A3B-Instruct": "", "zai-org--GLM-4.5-Air": "", "MiniMaxAI--MiniMax-M2.7": "",
		"Qwen--Qwen3-32B-FP8-Static-PerTensor": "", "nvidia--Llama-3.1-70B-Instruct-FP8": "",
		"nvidia--Qwen3-235B-A22B-NVFP4": "", "nvidia--Qwen3.6-27B-NVFP4": "",
		"Qwen--Qwen3-VL-8B-Instruct": "", "Qwen--Qwen3-VL-30B-A3B-Instruct": "",
		"google--gemma-4-26B-A4B": "", "nvidia--Gemma-4-31B-IT-NVFP4": "",
		"openai--gpt-oss-20b": "", "openai--gpt-oss-120b": "",

		"nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": `(model_type "nemotron_h") is not supported`,
	} {
		t.Run(release, func(t *testing.T) {
			config := must(checkpoint.Open(testenv.Data(t, filepath.Join("released", release)))).Config
			m, err := model.Build(config)
			if cause != "" {
				wantError(t, err, cause)
				return
			}
			if err == nil && m.HasTower() {
				_, err = m.Vision(nil)
			}
			if err != nil {
				t.Fatal(err)
			}
			// The test above covers the settings that upstream's source names.
			known := upstreamSettings(m.Type)
			wantDecisions(t, m.Type, slices.DeleteFunc(settingsOf(config), func(s string) bool {
				return slices.Contains(known, s) || m.UnimplementedTower && strings.HasPrefix(s, "vision_config.")
			}))
		})
	}
}

func settingsOf(config []byte) (settings []string) {
	var top map[string]any
	must(0, json.Unmarshal(config, &top))
	text, _ := top["text_config"].(map[string]any)
	tower, _ := top["vision_config"].(map[string]any)
	delete(top, "text_config")
	delete(top, "vision_config")
	maps.Copy(top, text)
	for name := range tower {
		settings = append(settings, "vision_config."+name)
	}
	return slices.AppendSeq(settings, maps.Keys(top))
}

func TestSettingsThatChangeTheMathematicsAreRefusedByName(t *testing.T) {
	for _, c := range [][3]string{
		{"glm_moe_dsa", "scoring_func", `"softmax"`},
		{"glm_moe_dsa", "topk_method", `"greedy"`},
		{"glm_moe_dsa", "rope_interleave", `false`},
		{"glm_moe_dsa", "indexer_rope_interleave", `null`},
		{"glm_moe_dsa", "moe_layer_freq", `2`},
		{"glm_moe_dsa", "swiglu_limit", `7`},
		{"glm_moe_dsa", "layer_types", `["linear_attention", "full_attention", "full_attention", "full_attention"]`},
		{"glm_moe_dsa", "rope_parameters", `{"indexed_attention": {"rope_theta": 5}}`},
		{"deepseek_v3", "topk_method", `"group_limited_greedy"`},
		{"deepseek_v3", "index_topk", `2048`},
		{"deepseek_v32", "indexer_rope_interleave", `true`},
		{"glm4_moe_lite", "rope_interleave", `false`},
		{"kimi_k25", "q_lora_rank", `null`},
		{"glm5_next", "scoring_func", `"softmax"`},
		{"glm5_next", "mhc", `false`},
		{"qwen3_next", "mlp_only_layers", `[0]`},
		{"minimax_m2", "attn_type_list", `[0, 1]`},
		{"minimax_m2", "qk_norm_type", `"per_head"`},
		{"llama", "logit_scale", `0.5`},
		{"llama", "qkv_bias", `true`},
		{"llama", "per_layer_config", `{"1": {"intermediate_size": 8}}`},
		{"qwen3", "attention_chunk_size", `8`},
		{"qwen3_5", "output_gate_type", `"sigmoid"`},
		{"qwen3_5_moe", "norm_topk_prob", `false`},
		{"qwen4_exp", "linear_allow_neg_eigval", `true`},
		{"qwen4_exp", "vision_config.deepstack_visual_indexes", `[0]`},
		{"qwen3_vl_moe", "norm_topk_prob", `false`},
		{"glm5_next", "vision_config.head_dim", `4`},
	} {
		_, err := buildAll(withSetting(c[0], c[1], c[2]))
		wantError(t, err, strings.TrimPrefix(c[1], "vision_config."))
		wantError(t, err, "changes the model's mathematics")
	}
	for _, c := range [][3]string{
		{"qwen3_5", `"rope_parameters": {"mrope_interleaved": false}`, "mrope_interleaved is false"},
		{"llama", `"rope_parameters": {"rope_dim": 8}`, "rope_dim is 8"},
		{"qwen3_5_moe", `"rswa_window": 8`, "rswa_window is 8"}, // beside text_config, where vLLM looks
		{"qwen3_moe", `"use_sliding_window": true, "sliding_window": 4,
			"layer_types": ["sliding_attention", "full_attention", "full_attention"]`, "layer_types is full_attention"},
		{"ministral", `"sliding_window": null`, "layer_types is sliding_attention"},
		{"ministral", `"layer_types": ["full_attention"]`, "layer_types has 1 entries"},
		{"mistral", `"attention_bias": true`, "attention_bias is true"},
		{"smollm3", `"no_rope_layers": [1, 0]`, "no_rope_layers has 2 entries"},
		{"smollm3", `"no_rope_layers": null, "no_rope_layer_interval": 0`, "no_rope_layer_interval is 0"},
		{"granitemoe", `"sliding_window": 4`, "sliding_window is 4"},
		{"granitemoe", `"attention_multiplier": null`, "attention_multiplier is null"},
		{"granitemoe", `"logits_scaling": 0`, "logits_scaling is 0"},
		{"granitemoe", `"num_experts_per_tok": 9`, "num_experts_per_tok is 9"},
		// The window holds the original context, but not the one that YaRN gives.
		{"llama", `"sliding_window": 512, "rope_parameters": {"rope_type": "yarn", "factor": 2}`,
			"sliding_window is 512"},
	} {
		_, err := model.Build(edited(c[0], c[1]))
		wantError(t, err, c[2])
	}
}

func TestOtherNamesOfSettingsBuildTheSameModel(t *testing.T) {
	for _, c := range [][4]string{
		{"glm_moe_dsa", "num_experts", "n_routed_experts", `6`},
		{"glm_moe_dsa", "num_local_experts", "n_routed_experts", `6`},
		{"glm5_next", "num_local_experts", "n_routed_experts", `6`},
		{"glm5_next", "vision_config.num_hidden_layers", "vision_config.depth", `3`},
		{"qwen4_exp", "vision_config.num_attention_heads", "vision_config.num_heads", `2`},
	} {
		if !reflect.DeepEqual(must(buildAll(withSetting(c[0], c[1], c[3]))),
			must(buildAll(withSetting(c[0], c[2], c[3])))) {
			t.Errorf("in %s, %s is not %s", c[0], c[1], c[2])
		}
	}
}

// Package quant tests each method's own settings.
func TestOtherFormatsAreRefusedFromTheConfig(t *testing.T) {
	for changes, cause := range map[string]string{
		`"quantization_config": {"quant_method": "bitsandbytes"}`:              "bitsandbytes",
		`"quantization_config": {"group_size": 64, "bits": 4}`:                 "no quant_method",
		`"quantization_config": {"quantization": {"quant_algo": "NVFP4_AWQ"}}`: "NVFP4_AWQ",
		`"compression_config": {"format": "float-quantized"}`:                  "compressed-tensors",
		`"quantization": {"group_size": 64, "bits": 4}`:                        "MLX",
		`"dtype": "float8_e4m3fn"`:                                             "float8_e4m3fn",
	} {
		for _, name := range []string{"qwen3", "qwen3_5_moe"} { // flat, and with a text_config
			_, err := model.Build(edited(name, changes))
			wantError(t, err, cause)
		}
	}
}

// An epsilon moves a tiny model's results by less than the tolerance against transformers, so it is checked directly.
func TestGLMsNormsHaveVLLMsEpsilons(t *testing.T) {
	const configured = 0.25
	latent := must(buildAll(withSetting("glm_moe_dsa", "rms_norm_eps", fmt.Sprint(configured)))).Text
	tower := must(buildAll(withSetting("glm5_next", "vision_config.rms_norm_eps", fmt.Sprint(configured)))).Tower
	found := map[string]float32{}
	for _, op := range slices.Concat(latent.AllOps(), tower.AllOps()) {
		if norm, ok := op.(*graph.Norm); ok && norm.Weight != nil {
			found[norm.Weight.Name] = norm.Eps
		}
	}
	for name, want := range map[string]float32{
		"model.layers.1.self_attn.q_a_layernorm":  configured,
		"model.layers.1.self_attn.kv_a_layernorm": configured,
		"model.layers.0.self_attn.indexer.k_norm": 1e-6,
		"model.visual.blocks.0.norm1":             1e-6,
		"model.visual.blocks.0.norm2":             1e-6,
		"model.visual.blocks.0.attn.q_norm":       configured,
		"model.visual.post_layernorm":             configured,
	} {
		if got := found[name+".weight"]; got != want {
			t.Errorf("%s has the epsilon %v, want %v", name, got, want)
		}
	}
}
