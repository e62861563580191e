package golden

import (
	"os"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/fingerprint"
	"lathe/internal/fingerprint/pinned"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/vision/preprocess"
)

// The long replies reach a second span of attention. The ranks compute in FP32, because rounding to BF16 would
// hide a change in the order of their sums.
func TestEveryProcessorGivesTheGoldenBitsInOtherSetups(t *testing.T) {
	for name, c := range map[string]struct {
		model string
		setup
	}{
		"float32":         {"qwen3", setup{cache: arith.F32, tokens: 200}},
		"fp8-cache":       {"qwen3", setup{cache: arith.FP8, tokens: 200}},
		"tensor-parallel": {"qwen3_moe", setup{layout: parallel.Layout{Ranks: 2}, cache: arith.F32}},
		"expert-parallel": {"qwen3_moe",
			setup{layout: parallel.Layout{Ranks: 2, WholeExperts: true}, cache: arith.F32}},
		"context-parallel": {"glm_moe_dsa", setup{layout: parallel.Layout{Ranks: 2, Context: 2}, cache: arith.F32}},
	} {
		c.tokens = max(c.tokens, 8)
		u := reply(t, c.model, c.setup)
		pinned.Check(t, "cpu/"+name, results(u.Prompt), results(u.Tokens))
	}
}

func TestEveryProcessorGivesTheGoldenSamples(t *testing.T) {
	var tokens [][]int32
	for _, p := range []sample.Params{
		{},
		{Temperature: 1, Seed: 1<<53 - 1, Choice: 2},
		{Temperature: 1.9, TopK: 5, Seed: 1 << 63},
		{Temperature: 0.4, MinP: 0.2, RepetitionPenalty: 1.3},
		{Temperature: 1, TopP: 0.3, PresencePenalty: -0.5, Bias: []sample.Bias{{Token: 7, Value: 2}}},
	} {
		var ids []int32
		for _, token := range reply(t, "llama", setup{sampling: p, tokens: 200}).Tokens {
			ids = append(ids, token.ID)
		}
		tokens = append(tokens, ids)
	}
	pinned.Check(t, "sampler", tokens)
}

// Go's own decoders take part, so this test also notices when a new Go rounds differently.
func TestEveryProcessorGivesTheGoldenPatches(t *testing.T) {
	tiled := preprocess.Geometry{Patch: 14, Frames: 1, Merge: 2, Tile: 56}
	whole := preprocess.Geometry{Patch: 14, Frames: 2, Merge: 2}
	var results []any
	for _, p := range []*preprocess.Processor{
		must(preprocess.NewProcessor(preprocess.Qwen, whole, []byte(`{}`), nil, 0)),
		must(preprocess.NewProcessor(preprocess.GLM, whole, []byte(`{}`), nil, 0)),
		must(preprocess.NewProcessor(preprocess.Idefics3, tiled,
			[]byte(`{"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}`), nil, 0)),
	} {
		for _, name := range []string{"420.jpg", "cmyk.jpg", "progressive.jpg", "rgba.png", "lossy.webp", "still.gif"} {
			file := must(os.ReadFile("../../vision/preprocess/testdata/" + name))
			for _, tile := range must(p.Admit(t.Context(), "", file)) {
				patch := make([]float32, 3*14*14*2)
				must(tile.Open(t.Context()))(patch, 0)
				results = append(results, tile.Digest(), patch)
			}
		}
	}
	pinned.Check(t, "images", results...)
}

// A program's hash changes with the names of the operations and of their fields. That does not make a fingerprint
// wrong, but it makes users' recorded fingerprints useless. If it cannot be avoided, change the hash below, and say so
// in the changelog.
func TestEveryProcessorGivesTheGoldenProgramHashes(t *testing.T) {
	var hashes [][32]byte
	for _, name := range []string{"llama", "qwen3_5_moe", "glm_moe_dsa-fp8", "quantized/awq-moe"} {
		files := must(checkpoint.Open("../testdata/" + name))
		m, weights := must(model.Build(files.Config)), must(files.Weights())
		t.Cleanup(func() { weights.Close() })
		if err := m.Bind(weights); err != nil {
			t.Fatal(err)
		}
		var watched fingerprint.Weights
		for _, w := range m.Program.Weights {
			watched.Watch(w)
		}
		hashes = append(hashes, must(watched.Hash(m.Program.Ops)))
	}
	if got, want := fingerprint.Of(hashes), "fp_91e60449ab97a1ea"; got != want {
		t.Errorf("the hashes come to %s, want %s", got, want)
	}
}
