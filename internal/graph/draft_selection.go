package graph

import "slices"

// ReuseFirstSelection changes the MTP head that was recorded last, whose one attention layer must be sparse. Only the
// first draft of a step then runs the indexer. Every later draft attends to exactly the tokens that the first one
// selected, and so to no draft, itself included.
//
// The slot keeps the list of those tokens after the columns of the hidden state, where later drafts leave it alone.
//
// The head stays as it is if an earlier head's hidden state is wider, and so covers that list. A withheld row seeds no
// head, so the next step could take the numbers of that hidden state for tokens.
func (p *Program) ReuseFirstSelection() {
	d := p.Drafters[len(p.Drafters)-1]
	last := len(d.Extend) - 1
	seed := d.Extend[last].(*DraftSample)
	hiddenWidth := seed.Hidden.Width
	if SavedHiddenWidth(p.Drafters) > hiddenWidth {
		return
	}
	d.ReusesSelection = true
	indexer := attentionIn(d.Extend).Indexer
	d.Extend = slices.Insert(d.Extend, last, p.recordApart(func() {
		gather := &GatherOutputRows{In: indexer.Out, Indexer: indexer, Out: p.value(indexer.Out.Width, true)}
		seed.Hidden = p.Concat(seed.Hidden, p.record(gather, true), 1)
	})...)

	// The extra column is for the length with which a GlobalTopK ends its list.
	load := &LoadDraftHidden{First: hiddenWidth, Out: p.value(indexer.Out.Width+1, false)}
	attention := attentionIn(d.Ops)
	attention.Indexer = indexer
	attention.Tokens = load.Out
	attention.ReusesTokens = true
	d.Ops = withoutUnread(slices.Insert(d.Ops, 1, Op(load)))
}

// Lag returns, for the row at an offset in a draft pass, how many positions before it lies the row whose selection of
// tokens it attends to.
func (d *Drafter) Lag(offset int) int {
	if !d.ReusesSelection {
		return 0
	}
	return offset + 1 // the first draft came from the last row that the previous step kept
}

func attentionIn(ops []Op) *Attention {
	for _, op := range ops {
		if attention, ok := op.(*Attention); ok {
			return attention
		}
	}
	panic("graph: the drafter has no attention")
}

// withoutUnread returns the operations of a draft pass on which its last operation depends. Whatever state the others
// would write, the drafter's Extend writes again.
func withoutUnread(ops []Op) (kept []Op) {
	read := map[*Value]bool{}
	for i, op := range slices.Backward(ops) {
		in, out := op.Operands()
		if i < len(ops)-1 && !read[out] {
			continue
		}
		for _, v := range in {
			read[v] = true
		}
		kept = append(kept, op)
	}
	slices.Reverse(kept)
	return kept
}
