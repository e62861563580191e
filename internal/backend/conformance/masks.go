package conformance

import (
	"math/rand/v2"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/sample"
)

// A deferringStep is a batch whose decodes defer their masks. It is also the batch's MaskSource.
type deferringStep struct {
	batch   graph.Batch
	drafter *graph.Drafter
	seqs    []deferringSeq // parallel to batch.Seqs
	// oldest says that all earlier steps have been waited for, and early that a mask was asked for before that.
	oldest, early bool
}

type deferringSeq struct {
	*cursor
	// masks is how many rows the source has masks for. With none, the row is withheld.
	masks int
	// allowed is the last list of drafts that the source has allowed.
	allowed []int32
}

func (step *deferringStep) Mask(seq int, drafts []int32) (sample.Mask, bool) {
	q := &step.seqs[seq]
	step.early = step.early || !step.oldest
	if len(drafts) >= q.masks {
		return nil, false
	}
	q.allowed = slices.Clone(drafts)
	return q.task.masks[1+len(q.results)+len(drafts)], true
}

// deferredMasks runs the two short tasks as the scheduler runs replies under a grammar on a GPU. Two steps are in
// flight, and the decodes defer their masks. Some drafts are refused, and some rows are withheld.
func (s *suite) deferredMasks(d *device, drafters []*graph.Drafter) {
	const first = 2
	rng := newRand(s.Seed)
	d.slots = 0
	cursors := []*cursor{d.start(s.tasks[first]), d.start(s.tasks[first+1])}
	var ahead *deferringStep
	seeded := 0
	for ahead != nil || !cursors[0].done() || !cursors[1].done() {
		step := &deferringStep{oldest: ahead == nil, drafter: drafters[seeded]}
		step.batch = graph.Batch{Drafter: seeded, SeedMTP: true, SeedDrafter: rng.IntN(len(drafters))}
		seeded = step.batch.SeedDrafter
		for i, c := range cursors {
			if !c.done() {
				s.addDeferring(step, c, s.plain[first+i], rng)
			}
		}
		if len(step.seqs) > 0 {
			d.Submit(&step.batch, step)
		}
		if ahead != nil {
			ahead.finish(d)
		}
		ahead = nil
		if len(step.seqs) > 0 {
			step.oldest = true
			ahead = step
		}
	}
	for i, c := range cursors {
		same(c.results, s.plain[first+i])
	}
}

// addDeferring adds a task's next rows to a step. The cursor moves on as if every draft will be accepted.
func (s *suite) addDeferring(step *deferringStep, c *cursor, reply []graph.Result, rng *rand.Rand) {
	var seq graph.Seq
	if c.at < c.open.Prompt {
		seq = c.next(1 + rng.IntN(8))
	} else {
		room := c.open.Limit - 2 - c.at
		drafts := s.draftsFor(reply[c.at:][:min(rng.IntN(2)*rng.IntN(3), room)], rng.IntN(8))
		seq = c.draft(drafts, min(rng.IntN(3), room-len(drafts)))
		if step.drafter.Kind == graph.BlockDrafter {
			fitBlock(&seq, step.drafter.Block, min(rng.IntN(8), room-seq.SpecRows()))
		}
		seq.Guided = true
		seq.Masks = nil
		c.at += seq.SpecRows()
	}
	step.batch.Seqs = append(step.batch.Seqs, seq)
	step.seqs = append(step.seqs, deferringSeq{cursor: c, masks: rng.IntN(6)})
}

// finish waits for the step, checks it against what its source allowed, and gives the cursors their results.
func (step *deferringStep) finish(d *device) {
	var result graph.BatchResult
	must(d.Wait(&result))
	if step.early {
		fail("a deferred mask was asked for while an earlier step was in flight")
	}
	for i, q := range step.seqs {
		seq, got := &step.batch.Seqs[i], result.Seqs[i]
		q.results = append(q.results, got.Accepted...)
		q.at -= seq.OutputRows() - len(got.Accepted)
		q.computed += seq.Rows - seq.Outputs + len(got.Accepted)
		if !seq.Guided {
			continue
		}
		rows := min(q.masks, seq.OutputRows())
		if len(got.Accepted) > rows || len(got.Accepted) < min(rows, 1) {
			fail("%d rows with deferred masks yielded %d tokens", rows, len(got.Accepted))
		}
		verified := slices.Clone(seq.HostDrafts[:min(len(seq.HostDrafts), max(0, rows-1))])
		for _, draft := range got.DeviceDrafts {
			verified = append(verified, draft.Token)
		}
		if len(verified) != max(0, rows-1) || !slices.Equal(verified, q.allowed) {
			fail("%d rows had deferred masks for the drafts %v, but the drafts were %v", rows, q.allowed, verified)
		}
	}
}
