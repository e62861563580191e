package model

import (
	"fmt"
	"strings"

	"lathe/internal/checkpoint"
	"lathe/internal/quant/packing"
)

// The text models of Qwen3-VL are those of Qwen3, with M-RoPE and DeepStack. In DeepStack, the outputs of a few of the
// tower's layers each pass through a merger of their own, and are added to the outputs of the first text layers.
var (
	qwen3VL = llamaVariant{
		qkNorm:    true,
		ropeTheta: 5e5,
		sections:  qwen3VLSections,
		defaults:  qwen3VLDefaults + `, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128`,
	}
	qwen3VLMoE = llamaVariant{
		qkNorm:    true,
		experts:   qwenStyle,
		ropeTheta: 5e5,
		sections:  qwen3VLSections,
		defaults: qwen3VLDefaults + `, "hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 5632,
			"num_attention_heads": 16, "num_key_value_heads": 16, "decoder_sparse_step": 1, "num_experts": 60,
			"num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": true`,
	}
	qwen3VLSections = []int{24, 20, 20}
)

const qwen3VLDefaults = `"vocab_size": 151936, "max_position_embeddings": 128000`

func (v llamaVariant) buildQwen3VL(config []byte) (*Model, error) {
	c, err := v.read(config)
	if err != nil {
		return nil, err
	}
	taps, err := readDeepStack(config)
	if err != nil {
		return nil, err
	}
	if len(taps) >= c.Layers {
		return nil, fmt.Errorf("vision_config.deepstack_visual_indexes has %d entries; "+
			"it must have fewer than num_hidden_layers, %d", len(taps), c.Layers)
	}
	c.deepStack = len(taps)
	m := c.record()
	m.skippedPrefixes = []string{towerPrefix}
	m.tower = qwenTowerVariant{token: 151655, taps: taps}.record
	m.rearrange = transposeFusedExperts
	return m, nil
}

// readDeepStack returns the tower's layers whose outputs are added to the text model's. It returns none if the config
// has no tower.
func readDeepStack(config []byte) ([]int, error) {
	var top struct {
		Vision *struct {
			Taps *[]int `json:"deepstack_visual_indexes"`
		} `json:"vision_config"`
	}
	switch err := decode(config, &top); {
	case err != nil || top.Vision == nil:
		return nil, err
	case top.Vision.Taps == nil:
		return []int{8, 16, 24}, nil
	}
	return *top.Vision.Taps, nil
}

// transposeFusedExperts presents the fused experts as [experts, outputs, inputs], like those of other models. Qwen3-VL
// was released with [experts, inputs, outputs], and with its FP8 block scales in that order too. transformers reads
// both orders, so the shapes decide. Only in the released order are the two tensors' hidden dimensions the ones that
// are compared here.
func transposeFusedExperts(weights *checkpoint.Weights) *checkpoint.Weights {
	var transposed []string
	for _, name := range weights.Names() {
		t, _ := weights.Tensor(name)
		mlp, _, isExperts := strings.Cut(name, ".experts.")
		if !isExperts || len(t.Shape) != 3 {
			continue
		}
		gateUp, hasGateUp := weights.Tensor(mlp + ".experts.gate_up_proj")
		down, hasDown := weights.Tensor(mlp + ".experts.down_proj")
		if hasGateUp && hasDown && len(gateUp.Shape) == 3 && len(down.Shape) == 3 && gateUp.Shape[1] == down.Shape[2] {
			transposed = append(transposed, name)
		}
	}
	return packing.Transpose(weights, transposed)
}
