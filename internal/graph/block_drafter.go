package graph

import "lathe/internal/arith"

// DraftBlock describes the pass of a BlockDrafter. Its first row, the anchor, is the sequence's latest token. Every
// other row has MaskToken, even where a host draft is known, because the drafter was trained on nothing else.
type DraftBlock struct {
	// Rows is the size of a whole block. It is at most MaxDrafts.
	Rows      int
	MaskToken int32
	// FromAnchor says that each row predicts the next token, as in a language model. Otherwise each mask predicts the
	// token in its own place, and the anchor predicts nothing.
	FromAnchor bool
}

// Drafts returns how many positions a block predicts. Host drafts take the first of them.
func (b DraftBlock) Drafts() int { return b.Rows - b.FirstOutput() }

// FirstOutput returns the row that predicts the first position.
func (b DraftBlock) FirstOutput() int {
	if b.FromAnchor {
		return 0
	}
	return 1
}

// SpareRows returns how many of a sequence's rows in a pass of Ops come after its last output row.
func (d *Drafter) SpareRows(seq *Seq) int {
	if d.Kind != BlockDrafter {
		return 0
	}
	_, rows := d.Rows(seq, 0)
	return rows - d.Block.FirstOutput() - seq.SpecRows()
}

// Outputs returns how many output rows a sequence has in a pass of Ops, if it has any rows there.
func (d *Drafter) Outputs(seq *Seq) int {
	if d.Kind == BlockDrafter {
		return seq.DeviceDrafts
	}
	return 1
}

// RecordBlockDrafter gives the program a BlockDrafter. draft records the pass over a block, which ends in a
// BlockSample. extend then records the writing of the context's keys and values into the caches that draft has
// declared.
func (p *Program) RecordBlockDrafter(block DraftBlock, draft, extend func()) {
	targetWeights := len(p.Weights)
	d := &Drafter{Kind: BlockDrafter, Block: block}
	d.Ops = p.recordApart(draft)
	d.Extend = p.recordApart(extend)
	for _, w := range p.Weights[targetWeights:] {
		w.Draft = true
	}
	p.addDrafter(d)
}

// BlockAttention records an attention layer of a BlockDrafter, and returns its KV cache too. That cache is in the main
// page table even if the layer has a window, because the prefix cache cannot combine window tables with a target
// model's recurrent state.
func (p *Program) BlockAttention(spec AttentionSpec, q, k, v *Value) (out *Value, cache *State) {
	out = p.Attention(spec, q, k, v, nil)
	cache = p.States[len(p.States)-1]
	cache.Window = 0
	return out, cache
}

// WriteContextKV records a WriteKV into the cache of a BlockAttention. It replaces the block's own keys and values.
func (p *Program) WriteContextKV(k, v *Value, cache *State) {
	fits := sameShape(k, v) && !k.OutputRowsOnly && 2*k.Width == cache.Heads*cache.Width
	p.record(&WriteKV{K: k, V: v, Cache: cache}, fits)
}

// BlockConv is DFlash2's dynamic convolution. It is causal, and sees no row before the block.
//
// Tap t multiplies the row that is t places back. For each column, its weight is the sum of two parts. One is in Base,
// [tap][column]. The other is in the row of Deltas, [tap][group] from column FirstDelta on, and GroupSize neighbouring
// columns share it.
type BlockConv struct {
	In, Deltas            *Value
	Base                  *Weight
	GroupSize, FirstDelta int
	Out                   *Value
}

// BlockConv records a BlockConv, and sets its Out.
func (p *Program) BlockConv(op BlockConv) *Value {
	op.Out = p.like(op.In)
	whole := op.In.Width%op.GroupSize == 0 && op.Base.Len()%op.In.Width == 0
	deltasFit := op.FirstDelta+op.Base.Len()/op.GroupSize <= op.Deltas.Width
	return p.record(&op, whole && deltasFit && !op.In.OutputRowsOnly)
}

// Operands implements Op.
func (op *BlockConv) Operands() ([]*Value, *Value) { return present(op.In, op.Deltas), op.Out }

// Traits implements Op.
func (op *BlockConv) Traits() Traits { return Traits{Rowwise: true, Lookback: op.In} }

// RowFunc implements RowOp.
func (op *BlockConv) RowFunc(env RowEnv) func(r int) {
	base := env.Vector(op.Base)
	width := op.In.Width
	taps := len(base) / width
	return func(r int) {
		out := env.Row(op.Out, r)
		clear(out)
		for tap := range min(taps, env.RowsBefore(r)+1) {
			in := env.Row(op.In, r-tap)
			deltas := env.Row(op.Deltas, r)[op.FirstDelta+tap*width/op.GroupSize:]
			for c := range out {
				out[c] = arith.FMA(base[tap*width+c]+deltas[c/op.GroupSize], in[c], out[c])
			}
		}
	}
}

// BlockSample turns a sequence's output rows into its device drafts, one after another, each as DraftSample would.
type BlockSample struct {
	Logits *Value
	Transition
	Confidence
}

// A Transition makes a draft depend on the token before it. It is DFlash2's candidate selector and DSpark's Markov
// head. Only a row's Candidates likeliest tokens may be drafted. Each one's logit grows by the dot product of two
// entries: its own in Successors, and the previous token's in Predecessors. If there is a Gate, its row multiplies the
// latter first.
//
// The zero value is no transition.
type Transition struct {
	Candidates int
	// Both tables are [vocab, rank].
	Predecessors, Successors *Weight
	Gate                     *Value
}

// Rank returns the width of the tables.
func (t *Transition) Rank() int {
	if t.Candidates == 0 {
		return 0
	}
	return t.Predecessors.Shape[1]
}

// Confidence is DSpark's confidence head, which gives the logit of the chance that a draft is accepted. That logit is
// Bias plus the dot product of Weights with the row of Hidden and then, if Weights is longer, with the previous token's
// entry in Predecessors. Its softplus replaces the draft's margin, which has about the same range.
//
// The zero value is no head.
type Confidence struct {
	Hidden        *Value
	Weights, Bias *Weight
}

// BlockSample records the BlockSample that ends a BlockDrafter's pass.
func (p *Program) BlockSample(op BlockSample) {
	valid := op.Logits.OutputRowsOnly && (op.Gate == nil || op.Gate.Width == op.Rank())
	if op.Hidden != nil {
		extra := op.Weights.Len() - op.Hidden.Width
		valid = valid && (extra == 0 || extra == op.Rank())
	}
	p.record(&op, valid)
}

// Operands implements Op.
func (op *BlockSample) Operands() ([]*Value, *Value) {
	return present(op.Logits, op.Gate, op.Hidden), nil
}

// Traits counts sampling as free, since it costs little beside the LM head.
func (op *BlockSample) Traits() Traits { return Traits{} }
