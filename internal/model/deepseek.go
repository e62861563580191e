package model

import (
	"encoding/json"
	"slices"
)

// These architectures differ from GLM-5.3 only in their defaults and their indexers. Kimi K2 is DeepSeek-V3.
var (
	deepSeekV3  = mlaVariant{defaults: defaultDeepSeekV3}
	deepSeekV32 = mlaVariant{defaults: defaultDeepSeekV32, halfSplitIndexer: true}
	glmLite     = mlaVariant{defaults: defaultGLMLite}
)

var (
	// vLLM gives an indexer to any of these models whose config has index_topk, and transformers does not.
	fixedInDeepSeekV3 = slices.Concat(fixedInMLA, []fixedSetting{
		{"index_topk", `[null]`, "attention without an indexer"},
	})
	fixedInDeepSeekV32 = slices.Concat(fixedInMLA, []fixedSetting{
		{"indexer_rope_interleave", off, "half-split rotary pairs in the indexer"},
		{"indexer_types", `[null]`, "an indexer in every layer"},
		{"index_topk_pattern", `[null]`, "an indexer in every layer"},
		{"index_topk_freq", one, "an indexer in every layer"},
	})
)

func defaultDeepSeekV32() glmConfig {
	c := defaultGLM()
	c.commonConfig = commonDefaults(129280, 7168, 61, 128, 163840, 1e-6)
	c.QLoRARank = 1536
	c.NopeDim = 128
	c.ValueDim = 128
	c.IndexHeads = 64
	c.MLPWidth = 18432
	c.Groups = 8
	c.TopKGroups = 4
	return c
}

func defaultDeepSeekV3() glmConfig {
	c := defaultDeepSeekV32()
	c.noIndexer = true
	c.MaxLen = 4096
	return c
}

func defaultGLMLite() glmConfig {
	c := defaultGLM()
	c.commonConfig = commonDefaults(154880, 2048, 47, 20, 202752, 1e-5)
	c.noIndexer = true
	c.QLoRARank = 768
	c.MLPWidth = 10240
	c.DenseLayers = 1
	c.Experts = 64
	c.TopK = 4
	c.ExpertWidth = 1536
	c.RoutedScale = 1.8
	return c
}

// buildKimiK25 records the text model of Kimi K2.5. Its vision tower is not implemented.
func buildKimiK25(config []byte) (*Model, error) {
	m, err := deepSeekV3.build(config)
	if err != nil {
		return nil, err
	}
	m.UnimplementedTower = true
	m.nesting = aroundModel
	m.skippedPrefixes = append(m.skippedPrefixes,
		"vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")
	return m, nil
}

// checkNotNull refuses the settings for which null does not mean the default.
func checkNotNull(config []byte) error {
	var given map[string]json.RawMessage
	if err := decode(config, &given); err != nil {
		return err
	}
	for _, s := range []struct{ name, meaning string }{
		{"q_lora_rank", "a low-rank query projection"},
		{"norm_topk_prob", "true or false there"},
	} {
		if string(given[s.name]) == "null" {
			return unsupported(s.name, "null", s.meaning)
		}
	}
	return nil
}
