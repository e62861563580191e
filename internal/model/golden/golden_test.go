// Package golden checks that every processor gives the same bits. It is separate from the other model tests so that it
// builds quickly for an emulator, and links statically.
package golden

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/checkpoint"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/fingerprint/pinned"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/sample"
)

// golden lists the tiny models whose results are pinned.
var golden = strings.Fields(`llama llama-odd smollm3 granitemoe mistral ministral gemma4 gpt_oss-mxfp4 minimax_m2
	qwen3-yarn qwen3_5_moe qwen4_exp-fp8 glm_moe_dsa-yarn glm5_next-images
	quantized/modelopt-nvfp4-moe quantized/mxfp4-blocks quantized/awq-moe
	quantized/gptq-int8`)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type image struct{ At, Rows, Columns int }

func (i image) Digest() [32]byte          { return [32]byte{byte(i.At)} }
func (i image) Grid() (rows, columns int) { return i.Rows, i.Columns }

func (i image) Open(context.Context) (func([]float32, int), error) {
	return func(dst []float32, patch int) {
		for j := range dst {
			n := i.At + patch*len(dst) + j
			dst[j] = float32(n*n%1009)/256 - 2
		}
	}, nil
}

// A setup is one way to run a model. Its zero value is greedy, on one rank, with a BF16 cache.
type setup struct {
	sampling sample.Params
	tokens   int
	layout   parallel.Layout
	cache    arith.DType
}

// reply scores the prompt of a tiny model's reference, and samples a few more tokens.
func reply(t *testing.T, name string, s setup) engine.Update {
	var text struct {
		Tokens    []int32
		Overrides json.RawMessage
		Images    []image
	}
	if err := json.Unmarshal(must(os.ReadFile("../testdata/"+name+".json")), &text); err != nil {
		t.Fatal(err)
	}
	files := must(checkpoint.Open("../testdata/" + strings.TrimSuffix(name, "-yarn")))
	if text.Overrides != nil {
		files.Config = must(checkpoint.Override(files.Config, text.Overrides, model.Rejects))
	}
	m, weights := must(model.Build(files.Config)), must(files.Weights())
	t.Cleanup(func() { weights.Close() })
	if err := m.Bind(weights); err != nil {
		t.Fatal(err)
	}

	options := cpu.Options{Threads: 1, ISA: kernel.Available()[0]}
	c := engine.Config{Program: m.Program, MaxLen: 320,
		Limits: backend.Limits{Rows: 64, Outputs: 64, Slots: 1, Pages: 20, Context: 320, Cache: s.cache}}
	s.layout.Ranks = max(s.layout.Ranks, 1)
	ranks := must(parallel.Split(m.Program, s.layout))
	c.Limits.Pages += cpu.Footprint(ranks[0], c.Limits, 1).StatePages
	groups, _ := m.Program.CacheGroups()
	c.Limits.Pages += groups.WindowBlocks() * groups.WindowTables
	r := engine.Request{Prompt: text.Tokens[:min(70, len(text.Tokens))], ScorePrompt: true, MaxTokens: s.tokens,
		Logprobs: true, TopLogprobs: 3, Sampling: s.sampling}
	if text.Images != nil {
		c.Vision = &engine.Vision{Program: must(m.Vision(weights)).Program,
			Limits: backend.TowerLimits(64, 400, arith.BF16)}
		c.Vision.Encoder = must(cpu.CompileTower(c.Vision.Program, c.Vision.Limits, options))
		t.Cleanup(c.Vision.Close)
		r.Prompt = text.Tokens
		for _, i := range text.Images {
			r.Images = append(r.Images, engine.PromptImage{At: i.At, Image: i})
		}
	}
	executor := must(cpu.CompileRanks(ranks, c.Limits, options, 0))
	return enginetest.Generate(t, enginetest.Start(t, executor, c), r)[0]
}

func TestEveryProcessorGivesTheGoldenBits(t *testing.T) {
	for _, name := range golden {
		t.Run(name, func(t *testing.T) {
			sampling := sample.Params{Temperature: 0.7, TopP: 0.95, FrequencyPenalty: 0.1, Seed: 1}
			u := reply(t, name, setup{sampling: sampling, tokens: 8})
			pinned.Check(t, "cpu/"+name, results(u.Prompt), results(u.Tokens))
		})
	}
}

// A result is a token without the fields that are not about arithmetic.
type result struct {
	id      int32
	logprob float32
	top     []sample.Scored
}

func results(tokens []engine.Token) (all []result) {
	for _, token := range tokens {
		all = append(all, result{token.ID, token.Logprob, token.Top})
	}
	return all
}

// rotaryTables has the settings whose frequencies are pinned, with the sines and cosines at positions up to 16 million.
var rotaryTables = []string{
	`{"rope_theta": 1e4}`,
	`{"rope_theta": 1e5}`,
	`{"rope_theta": 1e7}`,
	`{"rope_theta": 1e6, "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768, "truncate": false}`,
	`{"rope_theta": 5e5, "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}`,
}

func TestEveryProcessorGivesTheGoldenRotaryTables(t *testing.T) {
	for i, parameters := range rotaryTables {
		m := must(model.Build(fmt.Appendf(nil, `{"model_type": "llama", "num_hidden_layers": 1, "rope_parameters": %s}`,
			parameters)))
		first := slices.IndexFunc(m.Program.Ops, func(op graph.Op) bool { _, ok := op.(*graph.Rotary); return ok })
		rope, hash := m.Program.Ops[first].(*graph.Rotary).Rope, sha256.New()
		fmt.Fprint(hash, rope.Freqs, rope.ExtraScale)
		n := len(rope.Freqs)
		angles := make([]float32, 2*n)
		for position := 0; position < 1<<24; position += 1 + position/256 {
			rope.Angles(angles[:n], angles[n:], nil, position)
			hash.Write(kernel.Bytes(angles))
			// Rounding to FP32 would hide nearly every difference in the last place.
			sin, cos := arith.Sincos(float64(position) * rope.Freqs[position%n])
			fmt.Fprint(hash, sin, cos)
		}
		pinned.Check(t, fmt.Sprint("rope/", i), hash.Sum(nil))
	}
}
