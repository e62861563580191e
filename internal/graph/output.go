package graph

// GatherOutputRows keeps only the rows whose logits the batch needs.
type GatherOutputRows struct {
	In, Out *Value
	// Indexer is set if In is its selection of tokens. Only drafters gather those.
	Indexer *SparseIndexer `fingerprint:"-"`
}

// GatherOutputRows records a GatherOutputRows.
func (p *Program) GatherOutputRows(x *Value) *Value {
	return p.record(&GatherOutputRows{In: x, Out: p.value(x.Width, true)}, !x.OutputRowsOnly)
}

// Operands implements Op.
func (op *GatherOutputRows) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *GatherOutputRows) Traits() Traits { return Traits{Rowwise: true, Elementwise: true} }

// Shard takes a selection of tokens in the form in which the rank's attention, which must come earlier, reads it.
func (op *GatherOutputRows) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	if op.Indexer != nil && rank.ContextParallel(op.Indexer) {
		local.In = rank.Once(local.Indexer, nil)
		local.Out.Width = local.In.Width
	}
	return rank.Record(local)
}

// Sample turns each output row's logits into a Result, and verifies drafts.
type Sample struct{ Logits *Value }

// Sample records the Sample that ends the program.
func (p *Program) Sample(logits *Value) {
	p.record(&Sample{Logits: logits}, logits.OutputRowsOnly && p.pending == nil)
}

// Operands implements Op.
func (op *Sample) Operands() ([]*Value, *Value) { return present(op.Logits), nil }

// Traits counts sampling as free, since it costs little beside the LM head.
func (op *Sample) Traits() Traits { return Traits{} }

// DraftSample chooses a draft token as Sample would, with the same noise, and appends it to the slot's tokens. It may
// ignore masks. If Hidden is not nil, the slot keeps that hidden state for the next LoadDraftHidden.
type DraftSample struct{ Logits, Hidden *Value }

// Operands implements Op.
func (op *DraftSample) Operands() ([]*Value, *Value) { return present(op.Logits, op.Hidden), nil }

// Traits counts sampling as free, since it costs little beside the LM head.
func (op *DraftSample) Traits() Traits { return Traits{} }

// LoadDraftHidden gives each row the hidden state that its sequence's last DraftSample kept.
type LoadDraftHidden struct {
	// First is zero, unless the operation loads the selection of tokens that follows the hidden state's First columns.
	First int
	Out   *Value
}

// Operands implements Op.
func (op *LoadDraftHidden) Operands() ([]*Value, *Value) { return nil, op.Out }

// Traits implements Op.
func (op *LoadDraftHidden) Traits() Traits { return Traits{Rowwise: true} }

// LMHeadInput returns the hidden state from which the target model's operations compute their logits.
func LMHeadInput(targetOps []Op) *Value { return lmHead(targetOps).In }

// lmHead returns the Linear whose outputs become the logits of a pass, directly or through elementwise operations such
// as a scale. It returns nil if the logits are computed in some other way.
func lmHead(pass []Op) *Linear {
	in, _ := pass[len(pass)-1].Operands()
	logits := in[0]
	for i := len(pass) - 2; i >= 0; i-- {
		in, out := pass[i].Operands()
		if out != logits {
			continue
		}
		if !pass[i].Traits().Elementwise || len(in) != 1 {
			linear, _ := pass[i].(*Linear)
			return linear
		}
		logits = in[0]
	}
	return nil
}
