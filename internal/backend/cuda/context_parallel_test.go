package cuda_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/parallel"
	"lathe/internal/testenv"
)

// denseMLA returns one layer of MLA without an indexer. Its softmax is sharp, so that a wrong key shows in the logits.
func denseMLA(heads int) *graph.Program {
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 4096, Hidden: 16}
	norm := nn.Norm{Eps: 1e-20}
	mla := &nn.MLA{Heads: heads, QLoRARank: 16, KVLoRARank: 16, NopeDim: 16, ValueDim: 16, MScale: 300, Norm: norm,
		Rope: &graph.Rope{HeadDim: 4, Freqs: []float64{1, 0.01}}}
	x := mla.Forward(s, norm.Of(s, vocabulary.Embed(s)))
	vocabulary.Sample(s, s.GatherOutputRows(norm.Of(s, x)))
	s.Randomize(arith.F32)
	return s.Program
}

// branchingSteps prefills a prompt, and then runs a few rows each of sequences that share its pages. The first step has
// one row, so only the first rank has a key.
func branchingSteps(shared int) []graph.Batch {
	const branches, branchRows = 3, 3
	rng := rand.New(rand.NewPCG(1, 1))
	tokens := func(n int) (ids []int32) {
		for range n {
			ids = append(ids, rng.Int32N(4096))
		}
		return ids
	}
	open := func(prompt []int32, computed int) graph.Open {
		return graph.Open{Tokens: prompt, Computed: computed, Prompt: len(prompt), Limit: len(prompt) + 1,
			Logprobs: true}
	}
	prefix := tokens(shared)
	var pages []int32
	for _, page := range rng.Perm(shared/graph.PageTokens + branches) {
		pages = append(pages, int32(page))
	}
	own, pages := pages[:branches], pages[branches:]
	steps := []graph.Batch{
		{Seqs: []graph.Seq{{Open: open(prefix, 0), Pages: pages, Rows: 1, Outputs: 1}}},
		{Seqs: []graph.Seq{{PagesFrom: len(pages), Rows: 11, Outputs: 11}}},
		{Seqs: []graph.Seq{{PagesFrom: len(pages), Rows: shared - 12, Outputs: 12}}},
		{},
	}
	for i := range branches {
		steps[3].Seqs = append(steps[3].Seqs, graph.Seq{Slot: 1 + i, Rows: branchRows, Outputs: branchRows,
			Open: open(slices.Concat(prefix, tokens(branchRows)), shared), Pages: slices.Concat(pages, own[i:i+1])})
	}
	return steps
}

func runSteps(t *testing.T, e backend.Executor, steps []graph.Batch) (results []graph.Result) {
	for i := range steps {
		var step graph.BatchResult
		e.Submit(&steps[i], nil)
		must(t, e.Wait(&step))
		for _, seq := range step.Seqs {
			results = append(results, seq.Accepted...)
		}
	}
	return results
}

func TestRanksSplitADenseLatentCacheByToken(t *testing.T) {
	for _, n := range []int{2, 4} {
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			if n > 2 && !testenv.Long() {
				t.Skip("this is a long test")
			}
			cudatest.EmulateQuickly(t)
			t.Setenv("EMULATOR_GPUS", fmt.Sprint(n))
			shared := n*kernel.ShardSpanTokens + 3*graph.PageTokens // every rank has a second span
			steps := branchingSteps(shared)
			limits := backend.Limits{Rows: shared, Outputs: 12, Slots: 4, Pages: shared/graph.PageTokens + 3,
				Context: shared + graph.PageTokens, Cache: arith.BF16}
			one, err := cpu.Compile(denseMLA(n), limits, cpu.Options{Threads: 1})
			must(t, err)
			defer one.Close()
			want := runSteps(t, one, steps)

			programs, err := parallel.Split(denseMLA(n), parallel.Layout{Ranks: n})
			must(t, err)
			ranks, err := cuda.OpenRanks(0, n)
			must(t, err)
			defer ranks.Close()
			e, err := ranks.Compile(programs, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 2))}, time.Minute)
			must(t, err)
			defer e.Close()
			got := runSteps(t, e, steps)
			worst := 0.
			for i := range want {
				worst = max(worst, math.Abs(float64(got[i].Logprob-want[i].Logprob)))
			}
			t.Logf("within %.1e of one rank on the CPU", worst)
			if !(worst <= 3e-4) {
				t.Error("the error is too large")
			}
			for range 4 {
				branches := runSteps(t, e, steps[3:])
				if !reflect.DeepEqual(branches, got[len(got)-len(branches):]) {
					t.Error("other tiles give other bits")
				}
			}
		})
	}
}
