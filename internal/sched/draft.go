package sched

import (
	"lathe/internal/graph"
	"lathe/internal/spec"
)

// draft adds speculative decoding to a step. So far the step holds only decodes, and the chooser decides how many
// draft tokens each of them will verify.
func (s *Scheduler) draft(step *Step) {
	chooser := s.config.Chooser
	if chooser == nil {
		return
	}
	// Drafts must not delay a prompt's first token, so each prefill is left a page of rows and an output.
	prefills := s.prefillsReady()
	spareRows := min(step.rowsLeft-prefills*graph.PageTokens, step.outputsLeft-prefills)
	if !chooser.BeginStep(len(step.seqs), spareRows, prefills > 0) {
		return
	}
	s.asks = s.asks[:0]
	specRows := s.config.Limits.SpecRows
	for i, ref := range step.seqs {
		ask := ref.seq.askForDrafts()
		if step.Batch.Seqs[i].Speculative(s.recurrent()) {
			ask.HasSpecRow = true
			specRows--
		}
		s.asks = append(s.asks, ask)
	}
	step.DraftBudget = chooser.Choose(&step.Batch, s.asks, spareRows, specRows)
	for i := range s.asks {
		s.addDrafts(step, i, &s.asks[i])
		if len(s.asks[i].Forced) > 0 && chooser.WaitsForTokens() {
			s.forcedUntil = s.steps + forcedSteps
		}
	}
	s.addLookahead(step, chooser.BlockRows(step.Batch.Drafter))
}

// addLookahead gives the sequences that have a block drafter's drafts the pages for the rest of their blocks, as far
// as pages are available and the blocks fit one pass.
func (s *Scheduler) addLookahead(step *Step, blockRows int) {
	rowsLeft := step.rowsLeft
	for i := 0; blockRows > 0 && i < len(step.seqs); i++ {
		q := step.seqs[i].seq
		seq := &step.Batch.Seqs[i]
		lookahead := min(blockRows-1-seq.SpecRows(), q.limit()-q.planned, rowsLeft)
		if seq.DeviceDrafts > 0 && lookahead > 0 && s.growLeases(q, q.planned+lookahead) {
			seq.Lookahead = lookahead
			rowsLeft -= lookahead
			step.relistPages(q, seq)
		}
	}
}

// Forced text comes in runs, such as the keys of one JSON object. A step that is planned ahead sees a run too late to
// draft its start, which loses far more time than planning ahead saves. So once forced text has been worth drafting,
// the next forcedSteps steps are not planned ahead.
const forcedSteps = 16

func (s *Scheduler) prefillsReady() (n int) {
	for _, q := range s.prefills {
		if q.admitted && !q.blocked() {
			n++
		}
	}
	return n
}

// askForDrafts describes a decoding sequence to the chooser.
func (q *Seq) askForDrafts() spec.Ask {
	q.Speculation.Tokens = q.Tokens
	ask := spec.Ask{
		Sequence:  q.Speculation,
		MaxDrafts: q.limit() - q.planned - 1,
		InFlight:  q.planned > len(q.Tokens),
		Seed:      q.seedBefore,
	}
	if len(q.snapshotPoints) > 0 {
		ask.MaxDrafts = 0 // accepted drafts could take the recurrent state past the next snapshot point
	}
	if q.Guide != nil && ask.MaxDrafts > 0 {
		ask.Forced = q.Guide.Forced()
	}
	return ask
}

// addDrafts adds the drafts that the chooser wants to sequence i of the step.
func (s *Scheduler) addDrafts(step *Step, i int, ask *spec.Ask) {
	q := step.seqs[i].seq
	seq := &step.Batch.Seqs[i]
	onHost, onDevice := ask.HostDrafts, ask.DeviceDrafts
	if allowed := q.allowedDrafts(seq, onHost); allowed < len(onHost) {
		onHost, onDevice = onHost[:allowed], 0
	}
	rows := len(onHost) + onDevice
	// Drafts use only pages that are available. They are not worth a broken pin or a preemption.
	if rows == 0 || !s.growLeases(q, q.planned+rows) {
		return
	}

	from := len(step.hostDrafts)
	step.hostDrafts = append(step.hostDrafts, onHost...)
	seq.HostDrafts = step.hostDrafts[from:]
	seq.DeviceDrafts = onDevice

	step.decodeUnits += s.units(q.planned, rows)
	step.rowsLeft -= rows
	step.outputsLeft -= rows
	q.planned += rows
	step.relistPages(q, seq)
	if !seq.DefersMasks() {
		step.setMasks(q, seq)
	}
}

// relistPages is setPages for an entry that already lists some pages, which it must then list again.
func (step *Step) relistPages(q *Seq, seq *graph.Seq) {
	q.lease.Synced -= len(seq.Pages)
	q.window.Synced -= len(seq.WindowPages)
	step.setPages(q, seq)
}

// learnDrafts tells the chooser which tokens a sequence has generated, and so which drafts were accepted.
func (s *Scheduler) learnDrafts(q *Seq, drafter int, seq *graph.Seq, result *graph.SeqResult) {
	if s.config.Chooser != nil && q.End != Failed && q.replyLen() >= len(result.Accepted) {
		q.Speculation.Tokens = q.Tokens
		s.config.Chooser.Learn(q.Speculation, drafter, seq, result)
	}
}
