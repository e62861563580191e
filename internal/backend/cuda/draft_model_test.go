package cuda_test

import (
	"math/rand/v2"
	"reflect"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/sample"
)

func oneDeltaNetLayer() *graph.Program {
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 16, Hidden: 16}
	norm := nn.Norm{Eps: 1e-20}
	layer := nn.DeltaNet{KeyHeads: 1, KeyDim: 16, Heads: 1, ValueDim: 16, Taps: 2, Eps: 1e-30}
	vocabulary.Sample(s, s.GatherOutputRows(layer.Forward(s, norm.Of(s, vocabulary.Embed(s)))))
	s.Randomize(arith.F32)
	return s.Program
}

// A draft model's recurrent state takes the previous step's accepted rows only after this step's drafts have been
// verified. Both drafters are copies of the target model, so they must agree however those two counts differ.
func TestADraftModelsRecurrentStateFollowsTheAcceptedRows(t *testing.T) {
	cudatest.Emulate(t)
	p := oneDeltaNetLayer()
	p.RecordSelfDrafter()
	p.RecordDraftModel(oneDeltaNetLayer())
	limits := backend.Limits{Rows: 4, Outputs: 4, SpecRows: 4, Slots: 1, Pages: 64, Context: 32, Cache: arith.F32}
	e, err := open(t).Compile(p, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))})
	must(t, err)
	defer e.Close()

	draftsOf := func(drafter int) (drafts []graph.DraftToken) {
		seq := graph.Seq{Rows: 3, Outputs: 1, Pages: []int32{0, 1}, Open: graph.Open{Tokens: []int32{1, 2, 3},
			Prompt: 3, Limit: limits.Context, Sampling: sample.Params{FrequencyPenalty: 1e-3}}}
		for page := range int32(e.StatePages()) {
			seq.Open.State = append(seq.Open.State, 2+page)
		}
		for _, depth := range []int{0, 3, 1, 2, 0, 3, 1} {
			seq.DeviceDrafts = depth
			var result graph.BatchResult
			e.Submit(&graph.Batch{Seqs: []graph.Seq{seq}, Drafter: drafter}, nil)
			must(t, e.Wait(&result))
			drafts = append(drafts, result.Seqs[0].DeviceDrafts...)
			seq = graph.Seq{Rows: 1, Outputs: 1, PagesFrom: 2}
		}
		return drafts
	}
	if got, want := draftsOf(1), draftsOf(0); !reflect.DeepEqual(got, want) {
		t.Errorf("the draft model's drafts are\n%v, and the self-drafter's are\n%v", got, want)
	}
}
