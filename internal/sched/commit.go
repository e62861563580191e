package sched

import (
	"slices"

	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Commit takes in the results of the oldest step in flight, and lists them in its Progress.
func (s *Scheduler) Commit(step *Step, now float64) {
	s.now = now
	s.stepsInFlight--
	if step.guided && !step.defersMasks {
		s.guidedInFlight = false
	}
	if step.borrows {
		s.borrowingInFlight--
		s.unfit = nil
	}
	timed := s.pace.untimed == 0
	took := s.pace.elapsed(step, now)
	s.pace.observe(step, took)
	s.rotation.busySeconds += took
	s.commitCopies(step)

	step.Progress = step.Progress[:0]
	contextTokens := 0
	for i, ref := range step.seqs {
		contextTokens += len(ref.seq.Tokens)
		if ref.valid() {
			s.commitSeq(step, ref.seq, &step.Batch.Seqs[i], &step.Result.Seqs[i])
		}
	}

	onlyDecodes := len(step.seqs) > 0 && !step.HasPrefill()
	if s.config.Chooser != nil && onlyDecodes && timed {
		s.config.Chooser.Observe(&step.Batch, &step.Result, contextTokens, took)
	}
}

// commitCopies records the pages that a step has offloaded or restored, and the snapshots that it has saved.
func (s *Scheduler) commitCopies(step *Step) {
	if s.tiers != nil {
		s.tiers.End(&step.Batch)
	}
	for _, ref := range step.restoring {
		if ref.valid() {
			s.finishRestore(ref.seq)
		}
	}
	for i := range step.snapshots {
		s.storeState(&step.snapshots[i])
	}
}

// commitSeq advances a sequence by its rows in a step.
func (s *Scheduler) commitSeq(step *Step, q *Seq, seq *graph.Seq, result *graph.SeqResult) {
	accepted := result.Accepted
	fullPages := q.computed / graph.PageTokens
	inPrompt := q.computed < q.PromptLen
	rejected := seq.OutputRows() - len(accepted)
	q.planned -= rejected
	q.stepsInFlight--
	q.computed += seq.Rows - seq.Outputs
	if len(accepted) > 0 {
		q.maskLate = false
		n := q.accept(accepted)
		step.Progress = append(step.Progress, Progress{q, accepted[:n], seq.Slot, q.computed})
		s.learnDrafts(q, step.Batch.Drafter, seq, result)
	}
	if q.End != Unfinished {
		s.vacate(q)
		return
	}
	if q.computed/graph.PageTokens > fullPages {
		s.publish(q)
	}
	if inPrompt && s.windowed() {
		s.pinPromptWindows(q)
	}
}

// publish puts the full pages that a sequence has computed in the prefix cache.
func (s *Scheduler) publish(q *Seq) {
	s.cache.Publish(&q.lease, s.mainTokens(q.tokensForCache()[:q.computed]))
	if s.windowed() {
		s.slideWindow(q)
	}
}

// accept takes results until one of them ends the sequence, and returns how many it took.
func (q *Seq) accept(results []graph.Result) (n int) {
	for ; n < len(results) && q.End == Unfinished; n++ {
		token := results[n].Token
		if token == sample.None {
			q.End = Failed
			break
		}
		q.computed++
		q.reported++
		if sampled := q.reported > len(q.Tokens); sampled {
			q.Tokens = append(q.Tokens, token)
			if q.Guide != nil {
				q.Guide.Accept(token)
			}
		}
		if q.reported > q.PromptLen && slices.Contains(q.Sampling.StopTokens, token) {
			q.End = Stopped
		} else if q.reported == q.limit() {
			q.End = ReachedLimit
		}
	}
	return n
}
