package host

import (
	"time"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// draft runs the batch's drafter, until every sequence has its drafts or another pass would not pay.
func (s *Slots) draft(c Computer) {
	began := time.Now()
	switch kind := s.drafters[s.job.Batch.Drafter].Kind; {
	case kind == graph.BlockDrafter:
		s.draftBlock(c)
	case kind == graph.SelfDrafter && s.cascade.draftModel >= 0:
		s.draftInCascade(c)
	default:
		s.draftInTurn(c)
	}
	if ranAPass := s.pass != graph.TargetPass; ranAPass {
		s.result.DraftSeconds = time.Since(began).Seconds()
	}
}

// draftInTurn runs one pass for each draft.
func (s *Slots) draftInTurn(c Computer) {
	drafter := s.drafters[s.job.Batch.Drafter]
	for i := range s.seqs {
		// An MTP head made its first draft in the previous step. A host draft takes that one's place.
		if q := &s.seqs[i]; drafter.Kind == graph.MTPHead && !q.doneDrafting && len(q.HostDrafts) == 0 {
			s.keepDraft(q)
		}
	}
	for n := 0; s.anotherPassPays(); n++ {
		s.clearPass()
		for i := range s.seqs {
			if q := &s.seqs[i]; !q.doneDrafting {
				offset, rows := drafter.Rows(q.Seq, n)
				s.addRun(q, runShape{offset: offset, rows: rows, outputs: 1,
					lead: drafter.Lead(), lag: drafter.Lag(offset)})
			}
		}
		s.compute(c, graph.DraftPass(s.job.Batch.Drafter))
		for _, run := range s.Runs {
			last := &s.Rows[run.First+run.Rows-1]
			q := &s.seqs[last.seq]
			// An MTP head first walks through the host drafts, and those passes yield no draft.
			if position := last.Index - q.Computed + drafter.Lead(); position >= len(q.HostDrafts) {
				s.keepDraft(q)
			}
		}
	}
}

// keepDraft adds the drafter's latest token to the drafts that the target pass will verify. If the MaskSource refuses
// the token, the sequence stops drafting instead.
func (s *Slots) keepDraft(q *seqStep) {
	position := q.drafts()
	if !s.findMask(q, position) {
		q.doneDrafting = true
		return
	}
	draft := graph.DraftToken{Token: q.Tokens[q.length+position], Margin: q.margins[position]}
	q.result.DeviceDrafts[q.drafted] = draft
	q.drafted++
	q.doneDrafting = q.drafted == q.DeviceDrafts
	if budget := s.job.Budget; budget != nil {
		q.acceptChance *= budget.AcceptRate[graph.MarginBucket(draft.Margin)]
	}
}

// findMask gets a guided sequence's mask for the token after the draft at a position. It reports false if the
// MaskSource refuses that draft.
func (s *Slots) findMask(q *seqStep, position int) (allowed bool) {
	if !q.Guided {
		return true
	}
	q.masks[position+1], allowed = s.job.Masks.Mask(q.inBatch, q.Tokens[q.length:][:position+1])
	return allowed
}

// anotherPassPays ends the drafting of the sequences that have enough drafts, and reports whether a pass for the
// others is worth running.
//
// Without a budget, every draft that the batch allows is made. With a budget, only a sequence's first draft is certain.
// A sequence goes on while the chance that its next draft is accepted exceeds the cost of verifying that draft, and the
// pass runs if these gains add up to more than its own cost.
func (s *Slots) anotherPassPays() bool {
	budget := s.job.Budget
	required := false
	var totalGain float32
	for i := range s.seqs {
		q := &s.seqs[i]
		switch {
		case q.doneDrafting:
		case budget == nil || q.drafted == 0:
			required = true
		case q.nextDraftGain(budget) > 0:
			totalGain += q.nextDraftGain(budget)
		default:
			q.doneDrafting = true
		}
	}
	return required || budget != nil && totalGain > budget.PassCost
}

// nextDraftGain returns the tokens that one more draft is expected to yield, less the cost of verifying it.
func (q *seqStep) nextDraftGain(budget *graph.DraftBudget) float32 {
	return q.acceptChance*budget.MeanAcceptRate - budget.RowCost[q.drafted]
}

// extend fills a drafter's KV cache from the rows of the target pass. An MTP head pairs each row with the token that
// follows it. If the batch seeds the head, each sequence's last accepted row also makes its first draft of the next
// step.
func (s *Slots) extend(c Computer, index int) {
	began := time.Now()
	drafter := s.drafters[index]
	for r := range s.Rows {
		row := &s.Rows[r]
		q := &s.seqs[row.seq]
		row.Token = q.Tokens[row.Index+drafter.Lead()]
		row.Embedding = nil
		if at := row.Before + drafter.Lead(); at < len(q.Embeddings) {
			row.Embedding = q.Embeddings[at]
		}
	}
	s.Outputs = s.Outputs[:0]
	for i, run := range s.Runs {
		if drafter.Kind == graph.MTPHead && s.job.Batch.Seeds(index) && s.seqs[i].Outputs > 0 {
			s.Outputs = append(s.Outputs, run.First+run.Accepted-1)
		}
	}
	s.compute(c, graph.ExtendPass(index))
	if len(s.Outputs) > 0 {
		s.result.DraftSeconds += time.Since(began).Seconds()
	}
}

// Hidden returns what the slot of row r keeps for graph.LoadDraftHidden.
func (s *Slots) Hidden(r int) []float32 { return s.seqs[s.Rows[r].seq].hidden }

// DraftSample computes the graph.DraftSample operation for output row o. It overwrites the logits.
func (s *Slots) DraftSample(o int, sampler *sample.Sampler, logits, hidden []float32) {
	row := &s.Rows[s.Outputs[o]]
	q := &s.seqs[row.seq]
	copy(q.hidden, hidden)

	next := row.Index + 1 + s.drafters[s.pass.Drafter()].Lead()
	position := next - q.length // among the drafts
	// After the target pass, the draft is for the next step, where this step's host drafts and masks do not apply.
	forThisStep := q.accepted == 0
	if position < 0 || forThisStep && position < len(q.HostDrafts) {
		return // the token is already known
	}
	context := sample.Context{Tokens: q.Tokens[:next], Prompt: q.Prompt}
	if q.Guided && forThisStep {
		context.Mask = q.masks[position]
	}
	excludeBands(logits, s.SkipVocab)
	token, margin := sampler.Draft(logits, &q.Sampling, context)
	if s.cascade.checking { // the sequence's other output rows are reading the guesses
		q.checks[position] = graph.DraftToken{Token: token, Margin: margin}
		return
	}
	q.Tokens[next] = token
	q.margins[position] = margin
}

// excludeBands sets the logits of some bands to minus infinity. A trimmed LM head has left them undefined.
func excludeBands(logits []float32, bands graph.VocabMask) {
	size := graph.BandTokens(len(logits))
	for first := 0; first < len(logits); first += size {
		if !bands.Has(first / size) {
			continue
		}
		for token := first; token < min(first+size, len(logits)); token++ {
			logits[token] = arith.NegInf
		}
	}
}
