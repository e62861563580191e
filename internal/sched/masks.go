package sched

import (
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// A grammar's mask depends on the reply's latest token. Where the host can work while the device computes, a decode
// defers its masks: it is planned like any other, even before that token is known, and the back end calls Step.Mask
// once the earlier steps have been committed. If the mask is not ready then, the back end withholds the row, and the
// sequence is left out of the steps until it is.
//
// Otherwise the masks are in the batch, and the next step is planned only after this one has been committed.

// A Guide constrains one reply, for structured output.
type Guide interface {
	// Mask returns the tokens that may follow the reply so far and some drafts, or nil for all tokens. It reports false
	// if the drafts are not allowed, or if the mask would take long to find. If it does so without drafts, it gets only
	// that same call until it reports true.
	Mask(drafts []int32) (mask sample.Mask, ok bool)
	// Validate returns how many of some drafts, from the first, may be allowed. It makes no mask.
	Validate(drafts []int32) int
	// Accept takes the reply's next token. It invalidates the masks that were returned earlier.
	Accept(token int32)
	// Forced returns tokens that spell the text which must come next.
	Forced() []int32
}

// canDeferMasks reports whether the decodes of the step being planned may defer their masks. Recurrent state cannot
// give back a withheld row, so in a hybrid model each such decode takes a speculative row. Drafts gain more from those
// rows, so half are left to them.
func (s *Scheduler) canDeferMasks() bool {
	if !s.config.DefersMasks || !s.recurrent() {
		return s.config.DefersMasks
	}
	guided := 0
	for _, q := range s.running {
		if q.Guide != nil {
			guided++
		}
	}
	return guided <= s.config.Limits.SpecRows/2
}

// defers reports whether a sequence's decode in the step would defer its masks. A withheld row would leave the
// recurrent state short of a snapshot point.
func (step *Step) defers(q *Seq) bool {
	return q.Guide != nil && step.defersMasks && len(q.snapshotPoints) == 0
}

// canDecode reports whether a sequence's masks allow it a decode row in the step.
func (step *Step) canDecode(q *Seq) bool {
	switch {
	case q.Guide == nil:
		return true
	case step.defers(q):
		return !q.maskLate || q.maskReady()
	}
	latestTokenKnown := q.planned < len(q.Tokens)
	return latestTokenKnown && q.maskReady()
}

// maskReady fetches the mask for the sequence's next token, and reports whether that token can be sampled yet.
func (q *Seq) maskReady() (ok bool) {
	if q.Guide == nil {
		return true
	}
	q.Mask, ok = q.Guide.Mask(nil)
	q.maskLate = q.maskLate || !ok
	return ok
}

// setMasks gives a sequence's entry in the batch the masks of its output rows.
func (step *Step) setMasks(q *Seq, seq *graph.Seq) {
	if q.Mask == nil && q.Guide == nil {
		return
	}
	rows := seq.OutputRows()
	if seq.Guided {
		rows -= seq.DeviceDrafts // the back end asks for these rows' masks once it has made the drafts
	}
	from := len(step.masks)
	for range rows {
		step.masks = append(step.masks, q.Mask)
	}
	seq.Masks = step.masks[from:]
	for n := 1; seq.Guided && n <= len(seq.HostDrafts); n++ {
		seq.Masks[n], _ = q.Guide.Mask(seq.HostDrafts[:n]) // allowedDrafts has checked that there is a mask
	}
}

// allowedDrafts returns how many of some host drafts, from the first, may join the sequence's entry in the batch.
func (q *Seq) allowedDrafts(seq *graph.Seq, drafts []int32) int {
	if seq.DefersMasks() {
		return q.Guide.Validate(drafts)
	}
	for n := 0; q.Guide != nil && n < len(drafts); n++ {
		if _, ok := q.Guide.Mask(drafts[:n+1]); !ok {
			return n
		}
	}
	return len(drafts)
}

// Mask implements backend.MaskSource for the step's batch, by asking the sequence's Guide.
func (step *Step) Mask(seq int, drafts []int32) (sample.Mask, bool) {
	ref := step.seqs[seq]
	if !ref.valid() {
		// The sequence has left its slot, so nobody wants the token. But leaveState has counted on the row.
		return nil, len(drafts) == 0
	}
	mask, ok := ref.seq.Guide.Mask(drafts)
	if !ok && len(drafts) == 0 {
		ref.seq.maskLate = true
	}
	return mask, ok
}
