package graph

import "slices"

// MaxDrafts is the most drafts that one sequence can have in one step, from the host and the device together.
const MaxDrafts = 31

// MaxDrafters is the most drafters that a program can have. Each step uses one of them.
const MaxDrafters = 2

// DrafterKind says how a drafter works. A program has at most one drafter of each kind, except MTP heads.
type DrafterKind uint8

const (
	// SelfDrafter is a copy of the target model, which shares the target model's KV cache.
	SelfDrafter DrafterKind = iota
	// MTPHead drafts from the target model's hidden state for a row, and the token after that row. An EAGLE-3
	// drafter is of this kind too.
	MTPHead
	// DraftModel is a smaller model with the same vocabulary.
	DraftModel
	// BlockDrafter makes all of a sequence's drafts in one pass, as DFlash and DSpark do. Its KV cache is computed from
	// the target model's hidden states.
	BlockDrafter
)

// A Drafter proposes draft tokens on the device, so that one pass of the target model can verify several tokens. Its
// operations use the program's values, weights and states. Nothing that it computes can change a result.
type Drafter struct {
	Kind DrafterKind
	// Ops make one draft, and end in a DraftSample. They run before the target model, once for each draft in turn.
	// A block drafter's run once, and end in a BlockSample.
	Ops []Op
	// Extend fills the drafter's own KV cache after the target model's pass, from the same rows. It runs in every step,
	// whichever drafter that step uses. An MTP head's also makes the first draft of the next step. A self-drafter has
	// none.
	Extend []Op
	// Block is set only for a BlockDrafter.
	Block DraftBlock
	// ReusesSelection is set by ReuseFirstSelection.
	ReusesSelection bool
}

// FindDrafter returns the index of the first drafter of a kind, or -1 if there is none.
func FindDrafter(drafters []*Drafter, kind DrafterKind) int {
	return slices.IndexFunc(drafters, func(d *Drafter) bool { return d.Kind == kind })
}

// HasDrafter reports whether the program has a drafter of a kind.
func (p *Program) HasDrafter(kind DrafterKind) bool { return FindDrafter(p.Drafters, kind) >= 0 }

// SavedHiddenWidth returns the width of the hidden state that a slot keeps for whichever MTP head was last seeded.
func SavedHiddenWidth(drafters []*Drafter) (width int) {
	for _, d := range drafters {
		for _, op := range d.Ops {
			if load, ok := op.(*LoadDraftHidden); ok {
				width = max(width, load.First+load.Out.Width)
			}
		}
	}
	return width
}

func (p *Program) addDrafter(d *Drafter) {
	if len(p.Drafters) == MaxDrafters || d.Kind != MTPHead && p.HasDrafter(d.Kind) {
		panic("graph: the program has no room for this drafter")
	}
	d.trimLMHeads()
	p.Drafters = append(p.Drafters, d)
}

// Lead returns how many positions a row's input token is ahead of the row. It is 1 for an MTP head, which pairs each
// hidden state with the following token, and otherwise 0.
func (d *Drafter) Lead() int {
	if d.Kind == MTPHead {
		return 1
	}
	return 0
}

// Rows returns the rows that a sequence has in pass n of Ops. offset is the first row's distance from the sequence's
// latest token. The last row drafts the token at distance offset+rows+Lead, unless a host draft is already there.
// For a block drafter, see Outputs and SpareRows.
func (d *Drafter) Rows(seq *Seq, n int) (offset, rows int) {
	if seq.DeviceDrafts == 0 {
		return 0, 0
	}
	if d.Kind == MTPHead {
		// Each row needs the hidden state of the row before, so even the host drafts take one pass each. The previous
		// step has made the first draft.
		if n < seq.SpecRows()-1 {
			return n, 1
		}
		return 0, 0
	}
	switch {
	case d.Kind == BlockDrafter && n == 0:
		return 0, min(d.Block.Rows, 1+seq.SpecRows()+seq.Lookahead)
	case d.Kind == BlockDrafter, n >= seq.DeviceDrafts:
		return 0, 0
	case n == 0:
		return 0, 1 + len(seq.HostDrafts) // the latest token and all the host drafts at once
	}
	return len(seq.HostDrafts) + n, 1
}

// RecordSelfDrafter gives the program a copy of the target model as a drafter.
func (p *Program) RecordSelfDrafter() {
	c := copier{Program: p, values: map[*Value]*Value{}, ops: map[Op]Op{}}
	last := len(p.Ops) - 1
	body := p.Ops[:last]
	logits := p.Ops[last].(*Sample).Logits
	ops := p.recordApart(func() {
		for _, op := range body {
			c.copy(op)
		}
	})
	p.addDrafter(&Drafter{Kind: SelfDrafter, Ops: append(ops, &DraftSample{Logits: c.value(logits)})})
}

// RecordMTP gives the program an MTP head as a drafter. intake returns the target model's hidden state for every row.
// layer takes such a hidden state, and returns the output rows' logits and the hidden state for the next draft.
func (p *Program) RecordMTP(intake func() *Value, layer func(hidden *Value) (logits, next *Value)) {
	targetWeights := len(p.Weights)
	var hidden *Value
	intakeOps := p.recordApart(func() { hidden = intake() })

	load := &LoadDraftHidden{Out: p.like(hidden)}
	draftOps := p.recordApart(func() {
		logits, next := layer(p.record(load, true))
		shapesAgree := logits.OutputRowsOnly && next.OutputRowsOnly && next.Width == hidden.Width
		p.record(&DraftSample{Logits: logits, Hidden: next}, shapesAgree && p.pending == nil)
	})

	// Extend runs the same layer on the target model's hidden states. Every row must reach the last operation that has
	// state. From there on, only the rows that make a draft matter.
	layerOps := draftOps[1:]
	lastOnAllRows := lastStateful(layerOps)
	c := copier{Program: p, values: map[*Value]*Value{load.Out: hidden}, ops: map[Op]Op{}}
	extendOps := p.recordApart(func() {
		for i, op := range layerOps {
			c.selects = i > lastOnAllRows
			c.copy(op)
		}
	})

	for _, w := range p.Weights[targetWeights:] {
		w.Draft = true
	}
	p.addDrafter(&Drafter{Kind: MTPHead, Ops: draftOps, Extend: append(intakeOps, extendOps...)})
}

// recordApart returns the operations that a function records, and leaves the target model's operations as they were.
func (p *Program) recordApart(record func()) []Op {
	targetOps := p.Ops
	defer func() { p.Ops = targetOps }()
	p.Ops = nil
	record()
	return p.Ops
}

// trimLMHeads lets the drafter's LM heads skip the bands in a batch's SkipVocab. A pass whose logits do not come
// column by column from a Linear computes them all.
func (d *Drafter) trimLMHeads() {
	for _, pass := range [][]Op{d.Ops, d.Extend} {
		if len(pass) == 0 {
			continue
		}
		switch pass[len(pass)-1].(type) {
		case *DraftSample, *BlockSample:
			if op := lmHead(pass); op != nil {
				op.Trimmed = true
			}
		}
	}
}

// Logged returns the operations that log the inputs of speculative rows, and how many floats one row logs in all of
// them. Each PerSequence state has one such operation.
func (p *Program) Logged() (ops []Op, floats int) {
	for _, op := range p.StateOps() {
		if width := op.Traits().LogWidth; width > 0 {
			ops = append(ops, op)
			floats += width
		}
	}
	return ops, floats
}

// VocabMask is a set of bands. A vocabulary is cut into at most 64 bands of consecutive tokens.
type VocabMask uint64

// BandTokens returns the number of tokens in a band, which is a multiple of 128. The last band may have fewer.
func BandTokens(vocab int) int { return ceilDiv(vocab, 64*128) * 128 }

// Has reports whether a band is in the set.
func (m VocabMask) Has(band int) bool { return m>>band&1 != 0 }

// DraftBudget tells a backend.DraftBudgeter when more drafts no longer pay. Its costs are times, expressed as the
// number of tokens that the engine would otherwise generate in that time.
type DraftBudget struct {
	// AcceptRate[b] is the chance that a draft is accepted, given that the earlier ones were. b is the MarginBucket of
	// the draft's margin. MeanAcceptRate is the same chance for a draft that has not been made yet.
	AcceptRate     [MarginBuckets]float32
	MeanAcceptRate float32
	// PassCost is the cost of one pass of the drafter.
	PassCost float32
	// RowCost[n] is the cost of verifying one more draft for a sequence that already has n device drafts.
	RowCost [MaxDrafts]float32
}

// MarginBuckets is the number of buckets into which MarginBucket sorts margins.
const MarginBuckets = 16

// MarginBucket returns the bucket of a DraftToken's margin. Bucket b starts at a margin of (b/6)², so the buckets are
// narrowest for close calls.
func MarginBucket(margin float32) (bucket int) {
	for bucket < MarginBuckets-1 && 36*margin >= float32((bucket+1)*(bucket+1)) {
		bucket++
	}
	return bucket
}
