package sched

import (
	"cmp"
	"math"
	"slices"

	"lathe/internal/kvcache"
)

// Plan fills in the next step, and reports whether the step has any work. Decodes get their rows first, so that replies
// keep streaming. Drafts come next, and prefill chunks get as much of the rest as the step latency goal allows.
func (s *Scheduler) Plan(step *Step, now float64) bool {
	if s.awaitsResults() {
		return false
	}
	s.now = now
	s.steps++
	s.diskDeadline = math.Inf(1)
	s.reset(step)
	if s.tiers != nil {
		s.tiers.Begin(&step.Batch, s.copyBudget())
	}
	s.updateEstimates()
	s.expirePins()

	s.admitUrgent()
	s.planDecodes(step)
	s.admit()
	s.draft(step)
	s.planPrefills(step)
	s.planOffloading()

	if step.empty() {
		return false
	}
	s.stepsInFlight++
	s.guidedInFlight = step.guided && !step.defersMasks
	return true
}

// awaitsResults reports whether the next step depends on tokens that a step in flight has yet to sample. Masks that
// cannot be deferred do, and so do drafts that the host makes.
func (s *Scheduler) awaitsResults() bool {
	chooser := s.config.Chooser
	wantsHostDrafts := chooser != nil && chooser.WaitsForTokens() || s.steps < s.forcedUntil
	return s.guidedInFlight || s.stepsInFlight > 0 && wantsHostDrafts
}

// planDecodes gives a row to each sequence that is decoding, and lists the sequences that need prefill.
func (s *Scheduler) planDecodes(step *Step) {
	s.prefills = s.prefills[:0]
	s.replies.longest = 0
	// Preemption shortens s.running from the end, but never removes a sequence before the current one.
	for i := 0; i < len(s.running); i++ { //nolint:intrange // the length changes
		q := s.running[i]
		s.replies.longest = max(s.replies.longest, q.replyLen())
		if q.prefilling() {
			s.prefills = append(s.prefills, q)
		} else if q.decoding() && step.hasRoom() && step.canDecode(q) {
			s.decode(step, q)
		}
	}
}

// decode plans the row of a sequence's latest token. If no page can be had for it, sequences are preempted.
func (s *Scheduler) decode(step *Step, q *Seq) {
	for q.planned >= s.capacity(q) && !s.grow(q, q.planned+1) {
		// Committing a step in flight may free pages: those of a snapshot once it is saved, or those behind a window.
		if s.snapshotsInFlight > 0 || s.borrowingInFlight > 0 || s.borrows(q, q.planned+1) {
			return
		}
		if s.preempt() == q {
			return
		}
	}
	defers := step.defers(q)
	if len(q.snapshotPoints) > 0 {
		s.saveState(step, q)
	}
	q.lastStep = s.steps
	step.decodeUnits += s.units(q.planned, 1)
	seq := step.add(q, 1, 1)
	if !defers {
		step.setMasks(q, seq)
	}
}

// One prefill is guaranteed 1/guaranteedDivisor of each step, so that short prompts cannot starve a long one.
const guaranteedDivisor = 4

// planPrefills divides the rest of the step among the prefills. Those with the fewest tokens left go first.
func (s *Scheduler) planPrefills(step *Step) {
	s.prefills = slices.DeleteFunc(s.prefills, (*Seq).blocked)
	if len(s.prefills) == 0 {
		return
	}
	guaranteed := s.guaranteedPrefill()
	if s.uses(ShortFirst) {
		slices.SortStableFunc(s.prefills, func(a, b *Seq) int {
			return cmp.Or(cmp.Compare(a.order.priority, b.order.priority), cmp.Compare(a.uncomputed(), b.uncomputed()))
		})
	}

	budget := min(s.prefillBudget(step), math.MaxFloat32) // finite, so that a share of it can be subtracted
	reservedUnits := budget / guaranteedDivisor
	reservedRows := (step.rowsLeft + guaranteedDivisor - 1) / guaranteedDivisor
	for _, q := range s.prefills {
		if q == guaranteed {
			reservedUnits, reservedRows = 0, 0
		}
		units := budget - reservedUnits - step.prefillUnits
		hasBudget := units >= 1 || q == guaranteed
		reservedOutputs := min(reservedRows, 1)
		// An earlier prefill in this loop may have preempted q.
		if q.admitted && hasBudget && step.outputsLeft > reservedOutputs {
			s.prefill(step, q, step.rowsLeft-reservedRows, units)
		}
	}
}

// guaranteedPrefill returns the prefill that is guaranteed a share of the step. That is the earliest arrival of the
// best priority, unless some prefill was admitted more than maxWaitSeconds ago.
func (s *Scheduler) guaranteedPrefill() *Seq {
	oldest := slices.MinFunc(s.prefills, func(a, b *Seq) int { return cmp.Compare(a.admittedAt, b.admittedAt) })
	if s.now-oldest.admittedAt > maxWaitSeconds {
		return oldest
	}
	return slices.MinFunc(s.prefills, func(a, b *Seq) int {
		return cmp.Or(cmp.Compare(a.order.priority, b.order.priority), cmp.Compare(a.order.serial, b.order.serial))
	})
}

// prefill plans a chunk of a sequence's known tokens, within maxRows, maxUnits and the pages that can be had.
func (s *Scheduler) prefill(step *Step, q *Seq, maxRows int, maxUnits float64) {
	if maxRows <= 0 || !q.maskReady() {
		return
	}
	if !q.opened && !s.openSeq(step, q) {
		return
	}
	s.saveState(step, q)

	rows := s.chunkRows(step, q, maxRows, maxUnits)
	if s.windowed() {
		rows = min(rows, s.borrowingLimit(q)-q.planned)
	}
	for !s.grow(q, q.planned+rows) {
		fitting := s.reachable(q) - q.planned
		if s.borrows(q, q.planned+fitting+1) || !s.preemptFor(q) {
			rows = fitting
		}
	}
	if rows <= 0 {
		return
	}
	if s.borrows(q, q.planned+rows) && !step.borrows {
		step.borrows = true
		s.borrowingInFlight++
	}
	q.lastStep = s.steps
	step.prefillUnits += s.units(q.planned, rows)
	embeddings := q.takeEmbeddings(rows)
	outputs := max(0, rows-q.rowsBeforeOutput())
	seq := step.add(q, rows, outputs)
	seq.Embeddings = embeddings
	step.setMasks(q, seq)
}

// chunkRows returns the length of a sequence's next prefill chunk, if there are enough pages. A chunk ends early at a
// snapshot point, and at an image that has not been encoded.
func (s *Scheduler) chunkRows(step *Step, q *Seq, maxRows int, maxUnits float64) int {
	rows := maxRows
	if len(q.snapshotPoints) > 0 {
		rows = min(rows, q.snapshotPoints[0].tokens-q.planned)
	}
	affordable := max(1, int(min(maxUnits/s.units(q.planned, 1), float64(rows))))
	rows = min(rows, affordable, q.known()-q.planned, q.rowsBeforeOutput()+step.outputsLeft)
	return q.encodedRows(rows)
}

// rowsBeforeOutput returns how many rows are still to be planned before the first whose result is needed.
func (q *Seq) rowsBeforeOutput() int { return max(0, q.reported-1-q.planned) }

// planOffloading starts to copy to the host the pages that the next step may evict. An idle server writes its new pages
// to the disk instead.
func (s *Scheduler) planOffloading() {
	if len(s.running)+s.waiting.Len() == 0 {
		s.cache.Flush()
		return
	}
	// The next step may need pages for a full chunk, for each decode, and for a recurrent state with its snapshot.
	blocks := kvcache.PagesFor(s.config.Limits.Rows) + len(s.running)
	s.cache.SaveAhead(blocks*s.config.Groups.BlockPages() + 2*s.config.StatePages)
}
