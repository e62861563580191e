// Package sim is a back end that computes nothing. It advances a virtual clock by each batch's time, and answers with
// arbitrary tokens. The same batches always give the same tokens and times.
//
// A batch's time is the sum over the kinds of kernel, each of which has its own Price. The prices of Lathe's kernels
// are estimates (estimates.go) until timings replace them (calibrate.go). Those of vLLM's and SGLang's kernels are
// fitted to published timings (open.go).
package sim

import (
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Executor implements backend.Executor.
type Executor struct {
	// Now is the clock, in seconds. Wait advances it, and so may the caller.
	Now float64

	model      Model
	statePages int
	queue      []*graph.Batch // oldest first
	computed   []int          // the computed tokens of each slot
	shared     []int          // the SeqLoad.Shared of each slot in the current step
	draws      uint64         // how many random numbers have been drawn
	tables     *pageTables    // nil unless shared prefixes change the time of a step
	seqs       []SeqLoad      // reused by each Load
}

// New returns an executor at time zero.
func New(m Model, limits backend.Limits, statePages int) *Executor {
	e := &Executor{model: m, statePages: statePages, computed: make([]int, limits.Slots)}
	e.shared = make([]int, limits.Slots)
	e.seqs = make([]SeqLoad, 0, limits.Slots)
	if m.Kernels.SharesPrefixes && m.Uses(backend.WideAttentionKernel) {
		e.tables = newPageTables(limits.Slots)
	}
	return e
}

// Submit implements backend.Executor. Masks are ignored here.
func (e *Executor) Submit(b *graph.Batch, _ backend.MaskSource) { e.queue = append(e.queue, b) }

// Wait implements backend.Executor. Device drafts are accepted at random, and host drafts never are.
func (e *Executor) Wait(result *graph.BatchResult) error {
	b := e.queue[0]
	e.queue = slices.Delete(e.queue, 0, 1)
	result.Reset(b)
	for i := range b.Seqs {
		if seq := &b.Seqs[i]; seq.Opens() {
			e.computed[seq.Slot] = seq.Open.Computed
		}
		outputs := result.Seqs[i].Accepted
		for o := range outputs {
			outputs[o].Scored = sample.Scored{Token: int32(e.random() >> 48)}
		}
	}

	e.findSharedPrefixes(b)

	drafter := e.model.Drafter.Drafter
	if drafter != nil {
		result.DraftSeconds = e.draftSeconds(b)
	}
	load := e.targetLoad(b)
	e.Now += e.model.Seconds(load) + result.DraftSeconds
	if drafter != nil && drafter.Extend != nil {
		seconds := e.extendSeconds(load, b.SeedMTP)
		e.Now += seconds
		if b.SeedMTP {
			result.DraftSeconds += seconds
		}
	}

	for i := range b.Seqs {
		seq := &b.Seqs[i]
		accepted := e.acceptDrafts(seq, &result.Seqs[i])
		e.computed[seq.Slot] += seq.Rows + accepted
	}
	return nil
}

// findSharedPrefixes sets shared for the slots of a batch. Only decodes share their reads.
func (e *Executor) findSharedPrefixes(b *graph.Batch) {
	if e.tables == nil {
		return
	}
	e.tables.beginStep(b)
	for i := range b.Seqs {
		seq := &b.Seqs[i]
		e.shared[seq.Slot] = 0
		if seq.Rows == 1 {
			e.shared[seq.Slot] = e.tables.sharedTokens(seq.Slot, e.computed[seq.Slot])
		}
	}
}

// targetLoad returns the size of a batch's target pass, with its page copies.
func (e *Executor) targetLoad(b *graph.Batch) Load {
	l := Load{Seqs: e.seqs, Copies: len(b.Copies), Evictions: len(b.Evictions), Transfers: len(b.Saves) + len(b.Loads)}
	for i := range b.Seqs {
		seq := &b.Seqs[i]
		l.Seqs = append(l.Seqs, SeqLoad{e.computed[seq.Slot], seq.Rows + seq.SpecRows(), e.shared[seq.Slot]})
		l.Outputs += seq.OutputRows()
		if seq.SpecRows() > 0 {
			l.SpecSeqs++
		}
	}
	return l
}

// draftSeconds returns the time of all the draft passes before a batch's target pass. It assumes that the drafter
// scores the whole vocabulary.
func (e *Executor) draftSeconds(b *graph.Batch) (seconds float64) {
	drafter := &e.model.Drafter
	for n := 0; ; n++ {
		l := Load{Seqs: e.seqs}
		for i := range b.Seqs {
			seq := &b.Seqs[i]
			if offset, rows := drafter.Rows(seq, n); rows > 0 {
				l.Seqs = append(l.Seqs, SeqLoad{e.computed[seq.Slot] + offset, rows, e.shared[seq.Slot]})
				l.Outputs += drafter.Outputs(seq)
			}
		}
		if len(l.Seqs) == 0 {
			return seconds
		}
		seconds += e.model.passSeconds(&drafter.DraftPass, l)
	}
}

// extendSeconds returns the time of the drafter's Extend over the rows of a target pass.
func (e *Executor) extendSeconds(target Load, seedMTP bool) float64 {
	l := Load{Seqs: target.Seqs}
	if seedMTP {
		l.Outputs = min(len(target.Seqs), target.Outputs)
	}
	return e.model.passSeconds(&e.model.Drafter.ExtendPass, l)
}

// acceptDrafts makes up a sequence's device drafts, cuts its results after the accepted ones, and returns their number.
func (e *Executor) acceptDrafts(seq *graph.Seq, result *graph.SeqResult) (accepted int) {
	for i := range result.DeviceDrafts {
		result.DeviceDrafts[i] = graph.DraftToken{Token: -1}
		if len(seq.HostDrafts) > 0 || accepted < i {
			continue // an earlier draft was rejected
		}
		uniform := float64(e.random()) * 0x1p-64
		if uniform < e.model.Drafter.Acceptance {
			result.DeviceDrafts[i].Token = result.Accepted[i].Token
			accepted++
		}
	}
	result.Accepted = result.Accepted[:seq.Outputs+accepted]
	return accepted
}

func (e *Executor) random() uint64 {
	e.draws++
	return arith.SplitMix(0, e.draws)
}

// Depth implements backend.Executor. Planning takes no simulated time, so planning ahead would hide nothing.
func (e *Executor) Depth() int { return 1 }

// StatePages implements backend.Executor.
func (e *Executor) StatePages() int { return e.statePages }

// HostPage implements backend.Executor. Pages have no contents here.
func (e *Executor) HostPage(int32) [][]byte { return nil }

// Close implements backend.Executor.
func (e *Executor) Close() {}
