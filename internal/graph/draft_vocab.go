package graph

import (
	"slices"

	"lathe/internal/arith"
)

// ExpandVocab turns the logits of a drafter's reduced vocabulary into logits of the target model's. The sampler's
// noise, penalties and masks go by the target model's token ids, so a draft must be sampled from the latter.
type ExpandVocab struct {
	In *Value
	// Columns has each token's column of In. It is negative for a token that the drafter lacks, whose logit is minus
	// infinity.
	Columns []int32
	Out     *Value
}

// ExpandVocab records an ExpandVocab.
func (p *Program) ExpandVocab(logits *Value, columns []int32) *Value {
	op := &ExpandVocab{In: logits, Columns: columns, Out: p.value(len(columns), logits.OutputRowsOnly)}
	return p.record(op, int(slices.Max(columns)) < logits.Width)
}

// Operands implements Op.
func (op *ExpandVocab) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *ExpandVocab) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *ExpandVocab) RowFunc(env RowEnv) func(r int) {
	return func(r int) {
		out, in := env.Row(op.Out, r), env.Row(op.In, r)
		for token, column := range op.Columns {
			if column < 0 {
				out[token] = arith.NegInf
			} else {
				out[token] = in[column]
			}
		}
	}
}

// HasReducedVocab reports whether the drafter's LM head scores only some of the tokens. Such a head saves no time
// through a batch's SkipVocab.
func (d *Drafter) HasReducedVocab() bool {
	return slices.ContainsFunc(d.Ops, func(op Op) bool {
		_, expands := op.(*ExpandVocab)
		return expands
	})
}
