package cuda_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/parallel"
	"lathe/internal/sample"
	"lathe/internal/testenv"
)

// A gatherCase is two layers of sparse MLA on some ranks. The second layer reuses the first one's selection.
type gatherCase struct {
	layout parallel.Layout
	// With F32 weights, nothing rounds attention's output, so its last bit reaches the logits.
	weights, cache arith.DType
	selected, pool int
}

// With pools of eight tokens, the indexer has only two shards.
var sensitiveGatherCase = gatherCase{parallel.Layout{Ranks: 4}, arith.F32, arith.BF16, 32, 8}

func (c gatherCase) program() *graph.Program {
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 16, Hidden: 16}
	norm := nn.Norm{Eps: 1e-20} // it keeps the small random weights from making every token equally likely
	mla := &nn.MLA{Heads: 8, QLoRARank: 16, KVLoRARank: 16, NopeDim: 16, ValueDim: 16, MScale: 100, Norm: norm,
		Indexer: &nn.TokenIndexer{Heads: 2, Dim: 16, Tokens: c.selected, Pool: c.pool}}
	x := norm.Of(s, vocabulary.Embed(s))
	for range 2 {
		x = norm.Of(s, s.Add(x, norm.Of(s, mla.Forward(s, x))))
		mla.SharesIndexer = true
	}
	vocabulary.Sample(s, s.GatherOutputRows(x))
	s.Randomize(c.weights)
	return s.Program
}

// mixedSteps returns steps in which three prompts of different lengths start in turn, and then decode with drafts.
func mixedSteps(longest, statePages int) (steps []graph.Batch) {
	const decodes = 3
	rng := rand.New(rand.NewPCG(1, 1))
	slotPages := longest/graph.PageTokens + 2 + statePages
	pages := rng.Perm(3 * slotPages)
	for slot, prompt := range []int{longest / 5, longest, longest / 2} {
		seq := graph.Seq{Slot: slot, Open: graph.Open{Prompt: prompt, Limit: prompt + graph.PageTokens,
			Logprobs: true, TopLogprobs: min(16, sample.UsualTopLogprobs)}}
		for range prompt {
			seq.Open.Tokens = append(seq.Open.Tokens, rng.Int32N(16))
		}
		for _, page := range pages[slot*slotPages:][:slotPages] {
			seq.Pages = append(seq.Pages, int32(page))
		}
		seq.Open.State, seq.Pages = seq.Pages[:statePages], seq.Pages[statePages:]
		for step, left := slot, prompt+decodes; left > 0; step++ {
			if left > decodes {
				seq.Rows = min(left-decodes, longest/6+rng.IntN(longest/6))
			} else {
				seq.Rows = 1
				seq.HostDrafts = []int32{rng.Int32N(16), rng.Int32N(16)}
			}
			seq.Outputs = seq.Rows
			left -= seq.Rows
			if step == len(steps) {
				steps = append(steps, graph.Batch{})
			}
			steps[step].Seqs = append(steps[step].Seqs, seq)
			seq = graph.Seq{Slot: slot}
		}
	}
	return steps
}

// sameBits runs the steps with keys gathered at random and then with none gathered, two steps at a time.
func (c gatherCase) sameBits(t *testing.T) bool {
	count := cudatest.Counter(t)
	t.Setenv("EMULATOR_GPUS", fmt.Sprint(c.layout.Ranks))
	programs, err := parallel.Split(c.program(), c.layout)
	must(t, err)
	ranks, err := cuda.OpenRanks(0, c.layout.Ranks)
	must(t, err)
	defer ranks.Close()
	longest := 2*c.selected + 27
	e, err := ranks.Compile(programs, backend.Limits{Rows: longest, Outputs: longest, SpecRows: 9, Slots: 3,
		Pages: 400 + longest/4, Context: longest + 3*graph.PageTokens, Cache: c.cache},
		cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 2))}, time.Minute)
	must(t, err)
	defer e.Close()

	steps := mixedSteps(longest, e.StatePages())
	run := func() (results []graph.BatchResult, mixed int) {
		results = make([]graph.BatchResult, len(steps))
		for i := range len(steps) + 1 {
			if i < len(steps) {
				e.Submit(&steps[i], nil)
				if common, share := ranks.Executors[0].GatheredRows(); common >= c.layout.Ranks && share > 0 {
					mixed++
				}
			}
			if i > 0 {
				must(t, e.Wait(&results[i-1]))
			}
		}
		return results, mixed
	}
	unchanging := func() (counts []int32) {
		for _, what := range []string{"compilations", "modules", "allocations", "graphs", "NCCL misuses"} {
			counts = append(counts, count(what))
		}
		return counts
	}
	before := unchanging()
	got, mixed := run()
	if after := unchanging(); mixed < 2 || !reflect.DeepEqual(before, after) {
		t.Errorf("%d steps gathered the keys of only some sequences; the counts went from %v to %v", mixed, before, after)
	}
	for _, rank := range ranks.Executors {
		rank.StopGatheringKeys()
	}
	want, _ := run()
	return reflect.DeepEqual(got, want)
}

func TestGatheringKeysChangesNoBit(t *testing.T) {
	cases := []gatherCase{sensitiveGatherCase, {parallel.Layout{Ranks: 4, Context: 2}, arith.BF16, arith.BF16, 32, 0}}
	if testenv.Long() {
		// In the second of these, a shard's list of tokens has more than one span.
		cases = append(cases, gatherCase{parallel.Layout{Ranks: 8}, arith.BF16, arith.FP8, 32, 4},
			gatherCase{parallel.Layout{Ranks: 2}, arith.F32, arith.BF16, 4*graph.SpanTokens + 40, 0})
	}
	for _, c := range cases {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			if !c.sameBits(t) {
				t.Error("the results differ")
			}
		})
	}
}

func TestAShareThatIsMergedInAnotherOrderIsFound(t *testing.T) {
	cudatest.Emulate(t)
	// Only the merge of a share has several ranges of heads.
	cuda.ReplaceInKernel(t, "merge_attn_states.cu", "+ shard * shard_stride",
		"+ (gridDim.y > RANGE_HEADS ? SHARDS - 1 - shard : shard) * shard_stride")
	if sensitiveGatherCase.sameBits(t) {
		t.Error("the results are the same")
	}
}
