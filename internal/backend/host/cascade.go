package host

import "lathe/internal/graph"

// In a cascade, a draft model speculates for the self-drafter, as the self-drafter does for the target model. The draft
// model makes a few guesses, and one pass of the self-drafter checks them all. The drafts are those that the
// self-drafter would have made alone, from fewer of its passes. When another check would no longer pay, the last
// guesses become drafts unchecked.

// minGuessChance is how likely the self-drafter must be to keep another guess, for the guess to be worth making. It is
// about the time of a guess and its row, as a share of the self-drafter's pass.
const minGuessChance = 0.3

// uncheckedGuessCost is about the time of a guess, as a share of the mean time of a cascade's draft.
const uncheckedGuessCost = 0.2

// A cascade is what the Slots know of the draft model.
type cascade struct {
	draftModel int // its index among the drafters, or -1
	// checking says that the current pass is the self-drafter's check of guesses.
	checking bool
	// keptByMargin is how often the self-drafter has kept a guess, by the graph.MarginBucket of the guess's margin.
	// kept is the same for all guesses.
	keptByMargin [graph.MarginBuckets]float32
	kept         float32
}

// cascadeStep is one sequence's part in a cascade.
type cascadeStep struct {
	// guesses counts the unchecked tokens after the drafts, and guessChance is the chance that all will be kept.
	guesses      int
	guessChance  float32
	doneGuessing bool
	// These count the sequence's rows of this step that each of the two drafters has computed with the right tokens.
	draftModelRows, selfDrafterRows int
	// checks has the self-drafter's own token for each position among the drafts.
	checks [graph.MaxDrafts]graph.DraftToken
}

func newCascade(drafters []*graph.Drafter) cascade {
	c := cascade{draftModel: graph.FindDrafter(drafters, graph.DraftModel), kept: 0.7}
	for bucket := range c.keptByMargin {
		c.keptByMargin[bucket] = min(0.3+0.08*float32(bucket), 0.98)
	}
	return c
}

// learn adds one guess to the moving averages.
func (c *cascade) learn(margin float32, wasKept bool) {
	const memory = 128
	var outcome float32
	if wasKept {
		outcome = 1
	}
	rate := &c.keptByMargin[graph.MarginBucket(margin)]
	*rate += (outcome - *rate) / memory
	c.kept += (outcome - c.kept) / memory
}

// draftInCascade makes the drafts of a step whose drafter is the self-drafter.
func (s *Slots) draftInCascade(c Computer) {
	for s.anotherPassPays() {
		s.guess(c, s.worthChecking)
		s.check(c)
	}
	if s.job.Budget != nil {
		s.guess(c, s.worthVerifying)
		s.keepGuesses()
	}
}

// worthChecking reports whether a sequence should make another guess for the self-drafter to check.
func (s *Slots) worthChecking(q *seqStep) bool {
	hasRoom := q.drafted+q.guesses+1 < q.DeviceDrafts // the check adds a draft of its own
	return hasRoom && (q.guesses == 0 || q.guessChance*s.cascade.kept >= minGuessChance)
}

// worthVerifying reports whether a sequence should make another guess that goes straight to the target model.
func (s *Slots) worthVerifying(q *seqStep) bool {
	drafts := q.drafted + q.guesses
	if drafts == q.DeviceDrafts {
		return false
	}
	budget := s.job.Budget
	acceptChance := q.acceptChance * q.guessChance * s.cascade.kept
	return acceptChance > budget.RowCost[drafts]+uncheckedGuessCost*budget.PassCost
}

// keepGuesses makes drafts of the unchecked guesses. They report no margin, because the DraftBudget's acceptance rates
// are for the self-drafter's margins.
func (s *Slots) keepGuesses() {
	for i := range s.seqs {
		q := &s.seqs[i]
		for range q.guesses {
			q.result.DeviceDrafts[q.drafted] = graph.DraftToken{Token: q.Tokens[q.length+q.drafts()]}
			q.drafted++
		}
	}
}

// guess runs the draft model for as long as another guess is worthwhile for some sequence.
func (s *Slots) guess(c Computer, worthwhile func(*seqStep) bool) {
	for i := range s.seqs {
		q := &s.seqs[i]
		q.guesses = 0
		q.guessChance = 1
		q.doneGuessing = q.doneDrafting
	}
	for s.layOutGuesses(worthwhile) {
		s.compute(c, graph.DraftPass(s.cascade.draftModel))
		for _, run := range s.Runs {
			q := &s.seqs[s.Rows[run.First].seq]
			position := q.drafts() + q.guesses
			q.draftModelRows = position + 1
			if !s.findMask(q, position) {
				q.doneGuessing = true
				continue
			}
			q.guesses++
			q.guessChance *= s.cascade.keptByMargin[graph.MarginBucket(q.margins[position])]
		}
	}
}

func (s *Slots) layOutGuesses(worthwhile func(*seqStep) bool) (hasRows bool) {
	s.clearPass()
	for i := range s.seqs {
		q := &s.seqs[i]
		if q.doneGuessing || !worthwhile(q) {
			continue
		}
		rows := q.drafts() + q.guesses + 1 - q.draftModelRows
		s.addRun(q, runShape{offset: q.draftModelRows, rows: rows, outputs: 1})
	}
	return len(s.Runs) > 0
}

// check runs the self-drafter over the guesses, and keeps its tokens up to the first that differs from its guess.
func (s *Slots) check(c Computer) {
	s.clearPass()
	for i := range s.seqs {
		if q := &s.seqs[i]; !q.doneDrafting {
			rows := q.drafts() + q.guesses + 1 - q.selfDrafterRows
			s.addRun(q, runShape{offset: q.selfDrafterRows, rows: rows, outputs: q.guesses + 1})
		}
	}
	s.cascade.checking = true
	s.compute(c, graph.DraftPass(s.job.Batch.Drafter))
	s.cascade.checking = false
	for _, run := range s.Runs {
		q := &s.seqs[s.Rows[run.First].seq]
		s.keepChecks(q)
		q.selfDrafterRows = q.drafts()
		q.draftModelRows = min(q.draftModelRows, q.drafts())
	}
}

func (s *Slots) keepChecks(q *seqStep) {
	for n := 0; n <= q.guesses; n++ {
		position := q.drafts()
		check := q.checks[position]
		token := &q.Tokens[q.length+position]
		wasGuessed := n < q.guesses && *token == check.Token
		if n < q.guesses {
			s.cascade.learn(q.margins[position], wasGuessed)
		}
		*token = check.Token
		q.margins[position] = check.Margin
		s.keepDraft(q)
		if !wasGuessed || q.doneDrafting || s.job.Budget != nil && q.nextDraftGain(s.job.Budget) <= 0 {
			return
		}
	}
}
