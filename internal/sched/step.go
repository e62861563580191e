package sched

import (
	"lathe/internal/graph"
	"lathe/internal/sample"
	"lathe/internal/spec"
)

// Step is a batch, and the scheduler's record of which sequences are in it. Its memory is reused from one Plan to the
// next.
type Step struct {
	Batch graph.Batch
	// DraftBudget is nil, or the budget to submit the batch with. It is set only for a backend.DraftBudgeter.
	DraftBudget *graph.DraftBudget
	// Result is for the back end to fill in before Commit.
	Result graph.BatchResult
	// Started lists the sequences that open for the first time in this step.
	Started []*Seq
	// Progress lists, after Commit, the sequences that have new results.
	Progress []Progress

	seqs      []seqRef // parallel to Batch.Seqs
	restoring []seqRef // the sequences whose pages the batch restores
	snapshots []pendingSnapshot
	// guided says that the step samples a token on which a structured-output mask will depend.
	guided bool
	// defersMasks says that the step's decodes may defer their masks.
	defersMasks bool
	// borrows says that a prefill chunk has more than a window of pages until the step is committed.
	borrows bool

	windowTables              int
	rowsLeft, outputsLeft     int
	plannedAt                 float64
	decodeUnits, prefillUnits float64 // the work planned so far: see Scheduler.units

	// The slices in Batch.Seqs point into these buffers.
	pages      []int32
	masks      []sample.Mask
	hostDrafts []int32
}

// Progress is what one sequence gained in a step.
type Progress struct {
	Seq     *Seq
	Results []graph.Result
	// Slot is the slot in which the step ran the sequence. Computed is how many of its tokens have been computed.
	Slot, Computed int
}

// NewStep returns a step with room for a full batch.
func (s *Scheduler) NewStep() *Step {
	limits := s.config.Limits
	step := &Step{
		Batch:      graph.Batch{Seqs: make([]graph.Seq, 0, limits.Slots)},
		Progress:   make([]Progress, 0, limits.Slots),
		seqs:       make([]seqRef, 0, limits.Slots),
		pages:      make([]int32, 0, 2*limits.Slots*s.config.Groups.BlockPages()),
		masks:      make([]sample.Mask, 0, limits.Outputs),
		hostDrafts: make([]int32, 0, limits.SpecRows),
	}
	step.Result.Reserve(limits.Slots, limits.Outputs, limits.SpecRows)
	return step
}

// reset empties a step, and keeps its buffers.
func (s *Scheduler) reset(step *Step) {
	b := &step.Batch
	*step = Step{
		Batch: graph.Batch{
			Evictions: b.Evictions[:0],
			Copies:    b.Copies[:0],
			Saves:     b.Saves[:0],
			Loads:     b.Loads[:0],
			Seqs:      b.Seqs[:0],
		},
		Result:       step.Result,
		Started:      step.Started[:0],
		Progress:     step.Progress,
		seqs:         step.seqs[:0],
		restoring:    step.restoring[:0],
		snapshots:    step.snapshots[:0],
		defersMasks:  s.canDeferMasks(),
		windowTables: s.config.Groups.WindowTables,
		rowsLeft:     s.config.Limits.Rows,
		outputsLeft:  s.config.Limits.Outputs,
		plannedAt:    s.now,
		pages:        step.pages[:0],
		masks:        step.masks[:0],
		hostDrafts:   step.hostDrafts[:0],
	}
	if s.config.Chooser != nil {
		s.config.Chooser.SetSeed(b)
	}
}

// HasPrefill reports whether the step computes part of a prompt.
func (step *Step) HasPrefill() bool { return step.prefillUnits > 0 }

func (step *Step) hasRoom() bool { return step.rowsLeft > 0 && step.outputsLeft > 0 }

func (step *Step) empty() bool {
	b := &step.Batch
	copies := len(b.Evictions) + len(b.Copies) + len(b.Saves) + len(b.Loads)
	return copies == 0 && len(b.Seqs) == 0 && len(step.Started) == 0
}

// add puts a sequence's next rows in the batch, and returns its entry there. outputs is how many of the rows, counting
// from the last, give results. The entry has no masks yet.
func (step *Step) add(q *Seq, rows, outputs int) *graph.Seq {
	step.seqs = append(step.seqs, q.ref())
	step.Batch.Seqs = append(step.Batch.Seqs, graph.Seq{})
	seq := &step.Batch.Seqs[len(step.seqs)-1]
	seq.Slot = q.slot
	if q.open != nil {
		seq.Open = *q.open
		q.seed = spec.Seed{} // any earlier seed stayed in the sequence's former slot
	}
	seq.Rows = rows
	seq.Outputs = outputs
	seq.Guided = q.Guide != nil
	step.setPages(q, seq)

	q.open = nil
	q.planned += rows
	q.stepsInFlight++
	q.seedBefore = q.seed
	q.seed = spec.Seed{Made: step.Batch.SeedMTP && outputs > 0, Drafter: step.Batch.SeedDrafter}

	step.rowsLeft -= rows
	step.outputsLeft -= outputs
	if q.Guide != nil && outputs > 0 {
		step.guided = true
	}
	return seq
}

// setPages gives a sequence's entry in the batch the changes to its page tables.
func (step *Step) setPages(q *Seq, seq *graph.Seq) {
	from := len(step.pages)
	step.pages = append(step.pages, q.lease.Pages[q.lease.Synced:]...)
	seq.PagesFrom = q.lease.Synced
	seq.Pages = step.pages[from:]
	q.lease.Synced = len(q.lease.Pages)

	if step.windowTables > 0 {
		w := &q.window
		syncedBlocks := w.Synced / step.windowTables
		from := len(step.pages)
		step.pages = append(step.pages, w.Pages[syncedBlocks*step.windowTables:]...)
		seq.WindowFrom = w.First + syncedBlocks
		seq.WindowPages = step.pages[from:]
		w.Synced = len(w.Pages)
	}
}
