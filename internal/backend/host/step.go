package host

import (
	"slices"

	"lathe/internal/graph"
	"lathe/internal/sample"
)

// A Computer is a back end's arithmetic.
type Computer interface {
	// Compute runs a pass's operations on Slots.Rows.
	Compute(graph.Pass)
	// Replay advances each PerSequence state by the speculative rows that were accepted, from their logged inputs.
	Replay()
}

// A seqStep is one sequence's part in the current step.
type seqStep struct {
	*graph.Seq
	*slot
	// HostDrafts hides the batch's, of which the MaskSource may allow only the first few.
	HostDrafts []int32
	index      int // in Slots.seqs
	inBatch    int // the index in the batch
	result     *graph.SeqResult
	// masks is the sequence's Masks, or a copy with room for the masks that the MaskSource gives.
	masks []sample.Mask
	// firstLog is the index in the logs of the sequence's first row, or -1 if its rows are not speculative.
	firstLog int

	drafted      int // device drafts so far
	doneDrafting bool
	// acceptChance is the DraftBudget's estimate of the chance that all the device drafts so far will be accepted.
	acceptChance float32
	// accepted counts the accepted results. It is zero until the target pass has run.
	accepted int
	// firstBlockOutput is the sequence's first output row in a block drafter's pass.
	firstBlockOutput int
	cascadeStep
}

// drafts returns how many drafts the sequence has so far.
func (q *seqStep) drafts() int { return len(q.HostDrafts) + q.drafted }

func (s *Slots) compute(c Computer, pass graph.Pass) {
	s.pass = pass
	c.Compute(pass)
}

// Step computes a job's sequences, and overwrites result with what they produce. The caller has already done the
// batch's page copies.
func (s *Slots) Step(job Job, result *graph.BatchResult, c Computer) {
	specRows := s.begin(job, result)
	if len(s.seqs) == 0 {
		return
	}
	if len(s.drafters) > 0 {
		s.draft(c)
	}

	s.clearPass()
	for i := range s.seqs {
		q := &s.seqs[i]
		drafts := q.drafts()
		s.addRun(q, runShape{rows: q.Rows + drafts, outputs: q.Outputs + drafts})
	}
	s.compute(c, graph.TargetPass)
	for i := range s.seqs {
		s.Runs[i].Accepted = s.seqs[i].accept()
	}

	for i, d := range s.drafters {
		if d.Extend != nil {
			s.extend(c, i)
		}
	}
	if specRows > 0 {
		c.Replay()
	}
	for i := range s.seqs {
		s.seqs[i].Computed += s.Runs[i].Accepted
	}
}

// begin updates the slots from a job's batch, and returns how many speculative rows the batch may have.
func (s *Slots) begin(job Job, result *graph.BatchResult) (specRows int) {
	b := job.Batch
	result.Reset(b)
	s.job = job
	s.pass = graph.TargetPass
	s.result = result
	s.SkipVocab = b.SkipVocab
	s.seqs = s.seqs[:0]
	clear(s.masks)
	s.masks = s.masks[:0]

	for i := range b.Seqs {
		seq := &b.Seqs[i]
		slot := &s.slots[seq.Slot]
		slot.update(seq)
		result.SizeTop(i, slot.Alternatives())
		result.SizeExperts(i, (seq.Rows+seq.SpecRows())*s.expertsPerRow)
		q := seqStep{
			Seq:          seq,
			slot:         slot,
			HostDrafts:   seq.HostDrafts,
			index:        len(s.seqs),
			inBatch:      i,
			result:       &result.Seqs[i],
			masks:        seq.Masks,
			firstLog:     -1,
			doneDrafting: seq.DeviceDrafts == 0 || seq.Guided && job.Masks == nil,
			acceptChance: 1,
		}
		if seq.Guided && !q.doneDrafting || seq.DefersMasks() {
			q.masks = s.copyMasks(seq)
		}
		if seq.DefersMasks() && !s.findDeferredMasks(&q) {
			*q.result = graph.SeqResult{}
			continue
		}
		if seq.Speculative(len(slot.State) > 0) {
			q.firstLog = specRows
			specRows += 1 + seq.SpecRows()
		}
		s.seqs = append(s.seqs, q)
	}
	return specRows
}

// copyMasks returns a copy of a guided sequence's masks, with room for those of all its output rows.
func (s *Slots) copyMasks(seq *graph.Seq) []sample.Mask {
	from := len(s.masks)
	s.masks = slices.Grow(s.masks, seq.OutputRows())[:from+seq.OutputRows()]
	copy(s.masks[from:], seq.Masks)
	return s.masks[from:]
}

// findDeferredMasks gets the masks of a sequence's latest token and of its host drafts, and drops the drafts that the
// MaskSource refuses. It reports false if the sequence's row is withheld.
func (s *Slots) findDeferredMasks(q *seqStep) bool {
	for n := range 1 + len(q.HostDrafts) {
		mask, allowed := s.job.Masks.Mask(q.inBatch, q.HostDrafts[:n])
		if !allowed {
			q.HostDrafts = q.HostDrafts[:max(0, n-1)]
			q.doneDrafting = true
			return n > 0
		}
		q.masks[n] = mask
	}
	return true
}

// Sample computes the graph.Sample operation for output row o. A row after a draft assumes that the draft is accepted,
// so the rows are independent, and may be sampled concurrently.
func (s *Slots) Sample(o int, sampler *sample.Sampler, logits []float32) {
	row := &s.Rows[s.Outputs[o]]
	q := &s.seqs[row.seq]
	output := row.Before - (q.Rows - q.Outputs) // among the sequence's own output rows
	next := row.Index + 1
	result := &q.result.Accepted[output]
	result.Scored = sample.Scored{Token: q.Tokens[next]}
	var given []int32
	if next >= q.length {
		context := sample.Context{Tokens: q.Tokens[:next], Prompt: q.Prompt}
		if len(q.masks) > 0 {
			context.Mask = q.masks[output]
		}
		result.Token = sampler.Choose(logits, &q.Sampling, context)
		if result.Token == sample.None {
			return
		}
		if q.Logprobs && q.LogprobsMode&sample.Processed != 0 {
			logits = sampler.Process(logits, &q.Sampling, context)
		}
		given = q.LogprobTokens
	}
	if q.Logprobs {
		result.Logprob = sampler.Score(logits, q.LogprobsMode, result.Token, given, result.Top)
	}
}

// accept is the draft acceptance on the CPU, in place of vLLM's rejection sampler. It appends the sampled tokens to the
// slot, up to the first token that differs from its draft or is a stop token. It cuts the sequence's results there, and
// returns how many of the sequence's rows are kept.
func (q *seqStep) accept() (rows int) {
	rows = q.Rows - q.Outputs
	stopTokens := q.Sampling.StopTokens
	for q.accepted < q.Outputs+q.drafts() {
		sampled := q.result.Accepted[q.accepted].Token
		q.accepted++
		rows++
		next := q.Computed + rows
		if next < q.length {
			continue // the row only scored a token that the slot already had
		}
		draft := q.Tokens[next]
		// If sampling failed, a step that was planned ahead still needs a valid token to compute.
		q.Tokens[next] = max(sampled, 0)
		q.length = next + 1
		if sampled != draft || slices.Contains(stopTokens, draft) || slices.Contains(stopTokens, q.Tokens[next-1]) {
			break
		}
	}
	q.result.Accepted = q.result.Accepted[:q.accepted]
	q.result.DeviceDrafts = q.result.DeviceDrafts[:q.drafted]
	return rows
}
