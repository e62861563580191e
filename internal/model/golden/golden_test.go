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
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/sample"
)

// golden has hashes of what amd64 computes. They change only with the arithmetic, or with the test data.
var golden = map[string]string{
	"llama":            "53b3aa964019dc01",
	"llama-odd":        "cef787ba49f694c1",
	"smollm3":          "6d03840ed60cf945",
	"granitemoe":       "f58485b62332cf60",
	"mistral":          "20fef0e60a34cb5c",
	"ministral":        "ab1f9d135d56b6ac",
	"gemma4":           "9022cc9631616df2",
	"gpt_oss-mxfp4":    "23a13d47260775ab",
	"minimax_m2":       "48d5d04d2b717036",
	"qwen3-yarn":       "1d7aa153b058fa6a",
	"qwen3_5_moe":      "2e18ab6b2450d9de",
	"qwen4_exp-fp8":    "7584d40e4e795ba4",
	"glm_moe_dsa-yarn": "ad54c2cff719289d",
	"glm5_next-images": "5465bf107fe61346",

	"quantized/modelopt-nvfp4-moe": "1d8deb2e6b2d829c",
	"quantized/mxfp4-blocks":       "ec9a5b3dc1e94dec",
	"quantized/awq-moe":            "f5fbd96128bd6596",
	"quantized/gptq-int8":          "92de875ce47a25ac",
}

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

// reply scores the prompt of a tiny model's reference, and samples a few more tokens.
func reply(t *testing.T, name string) engine.Update {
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
		Limits: backend.Limits{Rows: 64, Outputs: 64, Slots: 1, Pages: 20, Context: 320}}
	c.Limits.Pages += cpu.Footprint(m.Program, c.Limits, 1).StatePages
	groups, _ := m.Program.CacheGroups()
	c.Limits.Pages += groups.WindowBlocks() * groups.WindowTables
	r := engine.Request{Prompt: text.Tokens[:min(70, len(text.Tokens))], ScorePrompt: true, MaxTokens: 8,
		Logprobs: true, TopLogprobs: 3,
		Sampling: sample.Params{Temperature: 0.7, TopP: 0.95, FrequencyPenalty: 0.1, Seed: 1}}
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
	return enginetest.Generate(t, enginetest.Start(t, must(cpu.Compile(m.Program, c.Limits, options)), c), r)[0]
}

func TestEveryProcessorGivesTheGoldenBits(t *testing.T) {
	for name, want := range golden {
		t.Run(name, func(t *testing.T) {
			u := reply(t, name)
			// A float32 prints with enough digits to tell it from any other.
			hash := sha256.Sum256(fmt.Append(nil, u.Prompt, u.Tokens))
			if got := fmt.Sprintf("%x", hash[:8]); got != want {
				t.Errorf("the hash is %s, want %s", got, want)
			}
		})
	}
}

// rotaryTables has hashes of the frequencies, and of the sines and cosines at positions up to 16 million.
var rotaryTables = map[string]string{
	`{"rope_theta": 1e4}`: "16294c3ecfa6a100",
	`{"rope_theta": 1e5}`: "490b5b4bfc97589d",
	`{"rope_theta": 1e7}`: "efd6549466494c24",

	`{"rope_theta": 1e6, "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768, "truncate": false}`: "38b5e7a579b4de1e",

	`{"rope_theta": 5e5, "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}`: "97ead37a13a2bed0",
}

func TestEveryProcessorGivesTheGoldenRotaryTables(t *testing.T) {
	for parameters, want := range rotaryTables {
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
		if got := fmt.Sprintf("%x", hash.Sum(nil)[:8]); got != want {
			t.Errorf("%s: the hash is %s, want %s", parameters, got, want)
		}
	}
}
