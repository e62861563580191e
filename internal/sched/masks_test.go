package sched

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/sample"
	"lathe/internal/spec"
)

// forcedAfter is the fake grammar. It dictates three tokens in every eight, by a hash of the whole reply.
func forcedAfter(reply []int32) (token int32, forced bool) {
	return (successor(reply) + 2) % vocab, len(reply)%8 >= 5
}

// A fakeGuide follows that grammar, and fails the test if it is used while a mask is pending.
type fakeGuide struct {
	rig   *rig
	rng   *rand.Rand // if set, makes some masks slow
	reply []int32
	// pending is how many more calls will find the next token's mask not ready.
	pending int
	known   bool // that mask has been asked for
	// inPlan counts the masks that were asked for while a step was being planned.
	inPlan int
}

func (g *fakeGuide) Mask(drafts []int32) (sample.Mask, bool) {
	if g.rig.planning {
		g.inPlan++
	}
	slow := g.rng != nil && g.rng.IntN(6) == 0
	if len(drafts) > 0 && (g.Validate(drafts) < len(drafts) || slow && !g.rig.planning) {
		return nil, false
	}
	if !g.known && slow {
		g.pending = 2 + g.rng.IntN(4)
	}
	g.known = true
	g.pending = max(0, g.pending-1)
	if g.pending > 0 {
		g.rig.maskPending = true
		return nil, false
	}
	if token, forced := forcedAfter(slices.Concat(g.reply, drafts)); forced {
		return sample.NewMask(vocab, []int32{token}), true
	}
	return nil, true
}

func (g *fakeGuide) mustBeIdle() {
	if g.pending > 0 {
		g.rig.device.t.Fatal("a guide was used while its mask was pending")
	}
}

func (g *fakeGuide) Validate(drafts []int32) int {
	g.mustBeIdle()
	for n, draft := range drafts {
		if token, forced := forcedAfter(slices.Concat(g.reply, drafts[:n])); forced && draft != token {
			return n
		}
	}
	return len(drafts)
}

func (g *fakeGuide) Accept(token int32) {
	g.mustBeIdle()
	g.reply = append(g.reply, token)
	g.known = false
}

func (g *fakeGuide) Forced() (tokens []int32) {
	g.mustBeIdle()
	for {
		token, forced := forcedAfter(slices.Concat(g.reply, tokens))
		if !forced {
			return tokens
		}
		tokens = append(tokens, token)
	}
}

// deferring returns the configuration of a GPU, with a recurrent state of some pages.
func deferring(statePages int) Config {
	c := roomy
	c.Limits.Outputs, c.Limits.SpecRows = 16, 16
	c.StatePages = statePages
	c.DefersMasks = true
	return c
}

func (r *rig) mustGivePlainResults(all ...*Seq) {
	r.device.t.Helper()
	r.drain()
	for i, q := range all {
		if want, _ := plain(q); !slices.Equal(r.results[q], want) {
			r.device.t.Errorf("sequence %d got %v, want %v", i, r.results[q], want)
		}
	}
}

func TestAGrammarLeavesTwoStepsInFlight(t *testing.T) {
	for statePages := range 2 {
		r := newRig(t, deferring(statePages), 2)
		guide := &fakeGuide{rig: r}
		guided := r.add(&Seq{Tokens: []int32{1}, MaxNew: 40, Guide: guide})
		free := r.add(&Seq{Tokens: []int32{2}, MaxNew: 40})
		for step := range 39 {
			r.tick()
			if len(r.inFlight) != 1 || len(r.inFlight[0].Batch.Seqs) != 2 {
				t.Fatalf("%d state pages: no step of both sequences was queued behind step %d", statePages, step)
			}
		}
		r.mustGivePlainResults(guided, free)
		if guide.inPlan != 1 {
			t.Errorf("%d masks were made ahead of their steps, want only the first token's", guide.inPlan)
		}
	}
}

func TestAMaskThatNeverComesDelaysNoOtherSequence(t *testing.T) {
	for statePages := range 2 {
		r := newRig(t, deferring(statePages), 2)
		guide := &fakeGuide{rig: r}
		stuck := r.add(&Seq{Tokens: []int32{1}, MaxNew: 40, Guide: guide})
		free := r.add(&Seq{Tokens: []int32{2}, MaxNew: 40})
		r.tick()
		guide.pending = 1000
		for range 39 {
			r.tick()
		}
		// The second row was planned before the first was withheld.
		if free.End != ReachedLimit || stuck.replyLen() != 1 || r.withheld != 2 {
			t.Errorf("the replies have %d and %d tokens, and %d rows were withheld", free.replyLen(), stuck.replyLen(),
				r.withheld)
		}
		r.mustGivePlainResults(stuck, free)
	}
}

func TestForcedTextIsDraftedFromItsStartWithDeferredMasks(t *testing.T) {
	steps := map[bool]int{}
	for _, defers := range []bool{false, true} {
		c := deferring(0)
		c.DefersMasks = defers
		r := newDraftingRig(t, c, 2, spec.Config{Program: drafting(0), Depth: 4, FlopsPerByte: 1}, oracle{})
		guide := &fakeGuide{rig: r}
		q := r.add(&Seq{Tokens: []int32{1}, MaxNew: 400, Guide: guide})
		for r.tick() {
			steps[defers]++
		}
		r.mustGivePlainResults(q)
		if defers && guide.inPlan != 1 {
			t.Errorf("%d masks were made ahead of their steps, want only the first token's", guide.inPlan)
		}
	}
	// Only the first run of forced text comes as a surprise.
	if steps[false] > 260 || steps[true] > steps[false]+3 {
		t.Errorf("400 tokens took %d steps with deferred masks, and %d without", steps[true], steps[false])
	}
}

func TestASnapshotWaitsForAWithheldRow(t *testing.T) {
	r := newRig(t, deferring(1), 2)
	guide := &fakeGuide{rig: r}
	leader := r.add(&Seq{Tokens: make([]int32, 20), MaxNew: 40, Guide: guide})
	for leader.replyLen() == 0 {
		r.tick()
	}
	common := len(leader.Tokens)
	leader.addSnapshotPoint(snapshotPoint{tokens: common})
	guide.pending = 4
	r.mustGivePlainResults(leader)

	follower := r.add(&Seq{Tokens: append(slices.Clone(leader.Tokens[:common]), vocab, vocab), MaxNew: 1})
	r.mustGivePlainResults(follower)
	if r.withheld == 0 || follower.CachedTokens != common {
		t.Errorf("%d rows were withheld, and %d of %d tokens were reused", r.withheld, follower.CachedTokens, common)
	}
}
