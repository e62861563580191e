package model_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/model"
	"lathe/internal/parallel"
)

// Qwen3-Next's heads start inside FP8 blocks. This GLM has groups of experts, and no norms on queries and keys.
func TestFP8MoEsWithGQAMatchTransformers(t *testing.T) {
	names := []string{"qwen3_next-fp8", "glm4_moe-fp8", "minimax_m2-fp8"}
	eachOf(t, names, func(t *testing.T, m *model.Model, want reference, _ bool) {
		for _, ranks := range []int{1, 2} {
			s := setup{threads: 1, layout: parallel.Layout{Ranks: ranks}, rows: 256, pages: 20, cache: arith.F32}
			found := compare(t, s.start(t, m), want)
			t.Logf("%d ranks: %v", ranks, found)
			if !(found.worst <= 1e-3) {
				t.Error("the error is too large")
			}
		}
	})
}

func TestReleasedMoEsWithGQAHaveTheirSizes(t *testing.T) {
	for release, want := range map[string]struct {
		billions float64
		kvBytes  int // for one token in BF16: layers × KV heads × head_dim × 4
		mtp      bool
	}{
		"Qwen--Qwen3-Next-80B-A3B-Instruct": {80, 12 * 2 * 256 * 4, true},
		"zai-org--GLM-4.5-Air":              {107, 46 * 8 * 128 * 4, true},
		"MiniMaxAI--MiniMax-M2.7":           {229, 62 * 8 * 128 * 4, false},
		"Qwen--Qwen3-VL-8B-Instruct":        {8, 36 * 8 * 128 * 4, false},
		"Qwen--Qwen3-VL-30B-A3B-Instruct":   {31, 48 * 4 * 128 * 4, false},
	} {
		m := must(model.Build(releasedConfig(t, release)))
		parameters := 0
		for _, w := range m.Program.Weights {
			parameters += w.Len()
		}
		kvBytes := 2 * m.Program.Work().TokenState
		billions := math.Round(float64(parameters) / 1e9)
		if billions != want.billions || kvBytes != want.kvBytes || m.HasMTP(nil) != want.mtp {
			t.Errorf("%s has %d parameters and %d bytes a token; MTP: %t", release, parameters, kvBytes, m.HasMTP(nil))
		}
	}
}

// The release excludes "gate", which names the routers and no other module.
func TestMiniMaxsReleaseQuantizesAllButItsRouters(t *testing.T) {
	m := must(model.Build(releasedConfig(t, "MiniMaxAI--MiniMax-M2.7")))
	m.AssumeFormats()
	for _, w := range m.Program.Weights {
		want := slices.ContainsFunc([]string{"_proj.", ".experts."}, func(s string) bool {
			return strings.Contains(w.Name, s)
		})
		if w.Scheme.Quantized() != want {
			t.Fatalf("%s is quantized: %t", w.Name, !want)
		}
	}
}
