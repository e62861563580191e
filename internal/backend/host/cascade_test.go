package host

import (
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// counters is a Computer whose models all count upward, except that every fourth token is a narrow miss for
// the draft model.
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
		logits[next] = 9
		if pass == graph.DraftPass(draftModel) && next%4 == 0 {
			logits[0] = 9.1
		}
		if pass == graph.TargetPass {
			c.Sample(o, sampler, logits)
		} else {
			c.DraftSample(o, sampler, logits, nil)
		}
	}
}

// countingStep runs one step of a cascade, and returns its tokens and how often the self-drafter ran.
func countingStep(drafts int, budget *graph.DraftBudget) (tokens []int32, checks int) {
	drafters := []*graph.Drafter{draftModel: {Kind: graph.DraftModel}, selfDrafter: {Kind: graph.SelfDrafter}}
	c := &counters{Slots: NewSlots(backend.Limits{Rows: 32, Outputs: 32, Slots: 1}, drafters)}
	var result graph.BatchResult
	seq := graph.Seq{Open: graph.Open{Tokens: []int32{0}, Prompt: 1, Limit: 40}, Rows: 1, Outputs: 1,
		DeviceDrafts: drafts}
	c.Step(Job{Batch: &graph.Batch{Seqs: []graph.Seq{seq}, Drafter: selfDrafter}, Budget: budget}, &result, c)
	for _, accepted := range result.Seqs[0].Accepted {
		tokens = append(tokens, accepted.Token)
	}
	return tokens, c.passes[graph.DraftPass(selfDrafter)]
}

func countTo(last int32) (tokens []int32) {
	for token := range last {
		tokens = append(tokens, token+1)
	}
	return tokens
}

func TestACascadeNeedsOnePassOfTheSelfDrafterForEachWrongGuess(t *testing.T) {
	if tokens, checks := countingStep(12, nil); !slices.Equal(tokens, countTo(13)) || checks != 3 {
		t.Errorf("the step yielded %v from %d checks", tokens, checks)
	}
}

func TestGuessesGoUncheckedWhenACheckWouldNotPay(t *testing.T) {
	budget := &graph.DraftBudget{MeanAcceptRate: 0.9, PassCost: 1}
	for bucket := range budget.AcceptRate {
		budget.AcceptRate[bucket] = 1
	}
	// The first check is certain, and yields 1 to 4. The guesses 5 to 7 are right, and the target model adds 8.
	if tokens, checks := countingStep(12, budget); !slices.Equal(tokens, countTo(8)) || checks != 1 {
		t.Errorf("the step yielded %v from %d checks", tokens, checks)
	}
}
