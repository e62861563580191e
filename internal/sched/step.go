package sched

import (
	"slices"

	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Step is a batch and who is in it. Its memory is reused from one Plan to the next.
type Step struct {
	Batch graph.Batch
	// Started lists the sequences that this step admits for the first time.
	Started []*Seq
	// Progress lists, after Commit, the sequences that have new results.
	Progress []Progress

	members       []member // parallel to Batch.Seqs
	rows, outputs int      // still available
	pages         []int32  // backs each Seq.Pages
	masks         []sample.Mask
}

type member struct {
	seq  *Seq
	stay int
}

// Progress is what one sequence gained in a step.
type Progress struct {
	Seq     *Seq
	Results []graph.Result
}

// NewStep returns a step with room for a full batch.
func (s *Scheduler) NewStep() *Step {
	limits := s.config.Limits
	return &Step{
		Batch:    graph.Batch{Seqs: make([]graph.Seq, 0, limits.Slots), Results: make([]graph.Result, 0, limits.Outputs)},
		Progress: make([]Progress, 0, limits.Slots),
		members:  make([]member, 0, limits.Slots),
		pages:    make([]int32, 0, 2*limits.Slots),
		masks:    make([]sample.Mask, 0, limits.Outputs),
	}
}

// promptRowsPerStream bounds how much prompts slow a crowd of streams, and streams the prompts.
const promptRowsPerStream = 4

// Plan fills in the next step, and reports whether it has any work. Streams that are decoding come
// first, so that they keep flowing; prompts get the rows that are left, in order of arrival.
func (s *Scheduler) Plan(step *Step) bool {
	step.Batch.Copies, step.Batch.Seqs = step.Batch.Copies[:0], step.Batch.Seqs[:0]
	step.Started, step.members, step.pages, step.masks = step.Started[:0], step.members[:0], step.pages[:0], step.masks[:0]
	step.rows, step.outputs = s.config.Limits.Rows, s.config.Limits.Outputs

	// Preemption shortens s.running from the end, never past the sequence in hand.
	for i := 0; i < len(s.running) && step.hasRoom(); i++ {
		if q := s.running[i]; q.decoding() {
			s.decode(step, q)
		}
	}
	if streams := len(step.members); streams > 0 && s.config.BusyRows > 0 {
		step.rows = min(step.rows, max(s.config.BusyRows, promptRowsPerStream*streams))
	}
	for _, q := range s.running {
		if step.hasRoom() && q.planned < q.known() {
			step.prefill(q)
		}
	}
	for step.hasRoom() {
		q := s.admit(step)
		if q == nil {
			break
		}
		step.prefill(q)
	}
	step.Batch.Results = step.Batch.Results[:s.config.Limits.Outputs-step.outputs]
	return len(step.members) > 0
}

func (step *Step) hasRoom() bool { return step.rows > 0 && step.outputs > 0 }

// decode plans a sequence's latest token, which a step in flight may have yet to sample.
func (s *Scheduler) decode(step *Step, q *Seq) {
	for !s.cache.Grow(&q.lease, q.planned+1) {
		if s.preempt() == q {
			return
		}
	}
	var drafts []int32
	if room := min(step.rows-1, step.outputs-1, q.limit()-q.planned-2); s.config.Draft != nil && room > 0 {
		drafts = s.config.Draft(q.Tokens, q.planned+1-len(q.Tokens), room)
		if !s.cache.Grow(&q.lease, q.planned+1+len(drafts)) {
			drafts = nil // a guess is not worth a preemption
		}
	}
	step.add(q, graph.Seq{Rows: 1, Outputs: 1, Drafts: drafts})
}

// prefill plans as many of a sequence's known tokens as fit.
func (step *Step) prefill(q *Seq) {
	silent := max(0, q.reported-1-q.planned) // rows before the first whose result is wanted
	rows := min(q.known()-q.planned, step.rows, silent+step.outputs)
	step.add(q, graph.Seq{Rows: rows, Outputs: max(0, rows-silent)})
}

func (step *Step) add(q *Seq, seq graph.Seq) {
	seq.Slot, seq.Open, q.open = q.slot, q.open, nil
	from := len(step.pages)
	step.pages = append(step.pages, q.lease.Pages[q.lease.Synced:]...)
	seq.PagesFrom, seq.Pages, q.lease.Synced = q.lease.Synced, step.pages[from:], len(q.lease.Pages)
	if q.Mask != nil {
		from := len(step.masks)
		for range seq.OutputRows() {
			step.masks = append(step.masks, q.Mask)
		}
		seq.Masks = step.masks[from:]
	}

	q.planned += seq.Rows + len(seq.Drafts)
	step.rows -= seq.Rows + len(seq.Drafts)
	step.outputs -= seq.OutputRows()
	step.Batch.Seqs, step.members = append(step.Batch.Seqs, seq), append(step.members, member{q, q.stay})
}

// Commit takes in the results of the oldest step in flight.
func (s *Scheduler) Commit(step *Step) {
	step.Progress = step.Progress[:0]
	results := step.Batch.Results
	for i, m := range step.members {
		q, seq := m.seq, &step.Batch.Seqs[i]
		own := results[:seq.Yield]
		results = results[seq.OutputRows():]
		if m.stay != q.stay {
			continue
		}
		q.planned -= seq.OutputRows() - seq.Yield
		q.computed += seq.Rows - seq.Outputs
		if len(own) > 0 {
			step.Progress = append(step.Progress, Progress{q, own[:q.accept(own)]})
		}
		if q.End != Unfinished {
			s.vacate(q)
		} else {
			s.cache.Publish(&q.lease, q.Tokens[:q.computed])
		}
	}
}

// accept takes results up to the one that ends the sequence, and returns how many it took.
func (q *Seq) accept(results []graph.Result) (n int) {
	for ; n < len(results) && q.End == Unfinished; n++ {
		token := results[n].Token
		if token == sample.None {
			q.End = Failed
			break
		}
		q.computed++
		q.reported++
		if q.reported > len(q.Tokens) {
			q.Tokens = append(q.Tokens, token)
		}
		if q.reported > q.Prompt && slices.Contains(q.Sampling.Ends, token) {
			q.End = Stopped
		} else if q.reported == q.limit() {
			q.End = Full
		}
	}
	return n
}
