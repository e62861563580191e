package cuda_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/ref"
	"lathe/internal/engine"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/parallel"
)

// mixedAttention records a model in which no two attention layers are alike. Its weights are FP32, so that only
// attention uses the tensor cores.
func mixedAttention() *graph.Program {
	const hidden = 12
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 21, Hidden: hidden}
	x := vocabulary.Embed(s)
	// The norms keep each layer's share of the logits large.
	norm := nn.Norm{Eps: 1e-12}
	project := func(in *graph.Value, width int) *graph.Value {
		return norm.Of(s, nn.Linear(s, in, width, graph.Replicated, false))
	}
	add := func(attended *graph.Value) { x = s.Add(x, project(attended, hidden)) }

	x = norm.Of(s, x)
	rope := &graph.Rope{HeadDim: 8, Freqs: []float64{1, 0.3, 0.1}}
	add(nn.Attention{Heads: 4, KVHeads: 2, HeadDim: 8, Rope: rope, QKNorm: &norm}.Forward(s, x))
	add(nn.Attention{Heads: 3, KVHeads: 1, HeadDim: 20, QKNorm: &norm}.Forward(s, x)) // no RoPE
	denseMLA := graph.AttentionSpec{Heads: 2, KVHeads: 1, HeadDim: 24, ValueDim: 18, Scale: 0.3, Latent: true}
	q := project(x, 2*24)
	add(s.Attention(denseMLA, q, project(x, 24), nil, nil))
	vocabulary.Sample(s, norm.Of(s, s.GatherOutputRows(x)))
	s.Randomize(arith.F32)
	return s.Program
}

func TestLayersMayHaveDifferentAttention(t *testing.T) {
	cudatest.Emulate(t)
	g, p := open(t), mixedAttention()
	rng := rand.New(rand.NewPCG(1, 1))
	var requests []engine.Request
	for _, length := range []int{graph.SpanTokens + 3, 5} {
		r := engine.Request{MaxTokens: 2, Logprobs: true, TopLogprobs: 3}
		for range length {
			r.Prompt = append(r.Prompt, rng.Int32N(int32(p.Vocab())))
		}
		requests = append(requests, r)
	}
	limitsFor := func(cache arith.DType) backend.Limits {
		return backend.Limits{Rows: 48, Outputs: 2, Slots: 2, Pages: 24, Cache: cache}
	}
	onGPU := func(cache arith.DType, o cuda.Options) [][]engine.Token {
		e, err := g.Compile(p, limitsFor(cache), o)
		must(t, err)
		return generate(t, e, p, limitsFor(cache), requests...)
	}
	onReference := func(cache arith.DType) [][]engine.Token {
		e, err := ref.Compile(p, limitsFor(cache))
		must(t, err)
		return generate(t, e, p, limitsFor(cache), requests...)
	}

	if got, want := onGPU(arith.F32, cuda.Options{}), onReference(arith.F32); !reflect.DeepEqual(got, want) {
		t.Errorf("in FP32, got %v\nwant %v", got, want)
	}
	tuned := onGPU(arith.BF16, cuda.Options{})
	if got := onGPU(arith.BF16, cuda.Options{Shuffle: rng}); !reflect.DeepEqual(got, tuned) {
		t.Errorf("with other tiles, got %v\nwant %v", got, tuned)
	}
	tunedFP8 := onGPU(arith.FP8, cuda.Options{})
	if got := onGPU(arith.FP8, cuda.Options{Shuffle: rng}); !reflect.DeepEqual(got, tunedFP8) {
		t.Errorf("with an FP8 cache and other tiles, got %v\nwant %v", got, tunedFP8)
	}
	// The errors are about 3e-5. A softmax scale that is 10% too small in one layer gives 2e-3.
	for i, reply := range onReference(arith.BF16) {
		for j, want := range reply {
			got := tuned[i][j]
			if !(math.Abs(float64(got.Logprob-want.Logprob)) < 5e-4) {
				t.Errorf("on the tensor cores, got %v, want %v", got, want)
			}
			if got.ID != want.ID {
				break // two tokens were nearly tied
			}
		}
	}
}

// The tuner makes up the token lists of sparse attention. They must be in bounds, and must reach real keys.
func TestSparseAttentionIsTunedOnOneRankAndOnTwo(t *testing.T) {
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 16, Hidden: 16}
	rope := &graph.Rope{HeadDim: 4, Freqs: []float64{1, 0.5}, Interleaved: true}
	mla := nn.MLA{Heads: 20, QLoRARank: 4, KVLoRARank: 12, NopeDim: 2, ValueDim: 2, Rope: rope,
		Norm:    nn.Norm{Eps: 1e-6},
		Indexer: &nn.TokenIndexer{Heads: 1, Dim: 4, Tokens: graph.SpanTokens + 12, Rope: rope, Pool: 1}}
	vocabulary.Sample(s, s.GatherOutputRows(mla.Forward(s, vocabulary.Embed(s))))
	s.Randomize(arith.F32)

	compile := func(t *testing.T, count int) error {
		programs, err := parallel.Split(s.Program, parallel.Layout{Ranks: count})
		must(t, err)
		ranks, err := cuda.OpenRanks(0, count)
		must(t, err)
		defer ranks.Close()
		e, err := ranks.Compile(programs, backend.Limits{Rows: 4, Outputs: 1, Slots: 2, Pages: 20}, cuda.Options{}, 0)
		if err == nil {
			e.Close()
		} else if count > 1 {
			// Ranks.Close leaves the GPUs of a broken mesh open. While any GPU is open, the emulator keeps a kernel's
			// error, which would pass from each later test to the next.
			for _, g := range ranks.GPUs {
				t.Cleanup(g.Close)
			}
		}
		return err
	}
	for _, count := range []int{1, 2} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			cudatest.Emulate(t)
			t.Setenv("EMULATOR_GPUS", "2")
			must(t, compile(t, count))
			cuda.ReplaceInKernel(t, "paged_attention_wide.cu",
				"s[OWN_TILES][4] = {}", "s[OWN_TILES][4] = {TILES * 1e-2f}")
			if err := compile(t, count); err == nil || !strings.Contains(err.Error(), "give different bits") {
				t.Errorf("with a planted bug, got error %v", err)
			}
		})
	}
}
