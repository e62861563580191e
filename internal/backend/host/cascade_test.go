package host

import (
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// counters is a Computer whose models all count upward, except that the draft model misses every fourth token.
type counters struct {
	*Slots
	passes [graph.Passes]int
}

const (
	draftModel, selfDrafter = 0, 1
	countingVocab           = 64
)

func (*counters) Replay() {}

func (c *counters) Compute(pass graph.Pass) {
	c.passes[pass]++
	sampler := sample.New(countingVocab, arith.Vector{})
	for o, r := range c.Outputs {
		logits := make([]float32, countingVocab)
		next := c.Rows[r].Token + 1
		if pass == graph.DraftPass(draftModel) && next%4 == 0 {
			next = 0
		}
		logits[next] = 9
		if pass == graph.TargetPass {
			c.Sample(o, sampler, logits)
		} else {
			c.DraftSample(o, sampler, logits, nil)
		}
	}
}

func TestACascadeNeedsOnePassOfTheSelfDrafterForEachWrongGuess(t *testing.T) {
	const drafts = 12
	drafters := []*graph.Drafter{draftModel: {Kind: graph.DraftModel}, selfDrafter: {Kind: graph.SelfDrafter}}
	c := &counters{Slots: NewSlots(backend.Limits{Rows: 16, Outputs: 16, Slots: 1}, drafters)}
	var result graph.BatchResult
	seq := graph.Seq{Open: graph.Open{Tokens: []int32{0}, Prompt: 1, Limit: 20}, Rows: 1, Outputs: 1,
		DeviceDrafts: drafts}
	c.Step(Job{Batch: &graph.Batch{Seqs: []graph.Seq{seq}, Drafter: selfDrafter}}, &result, c)

	var got []int32
	for _, accepted := range result.Seqs[0].Accepted {
		got = append(got, accepted.Token)
	}
	if !slices.Equal(got, []int32{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}) {
		t.Errorf("the step yielded %v", got)
	}
	if passes := c.passes[graph.DraftPass(selfDrafter)]; passes != drafts/4 {
		t.Errorf("the self-drafter ran %d times", passes)
	}
}
