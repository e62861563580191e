package graph

import (
	"fmt"
	"slices"
)

// Rowwise reports whether an operation needs no other thread's work on the step, unless it reads a
// window of a value that is still being written. Every operation is listed, since neither answer is safe to assume.
func Rowwise(op Op) bool {
	switch op.(type) {
	case *Linear, *Grouped, *Delta, *Index, *Attention, *Sample, *Guess, *Sum, *Exchange:
		return false
	case *Embed, *NGram, *Norm, *Add, *SwiGLU, *Gate, *Mix, *Join, *Rotary, *Route, *Balance, *Agree, *Conv, *Pool, *Remember, *Decay,
		*Select, *Recall, *Pick, *Merge, *Feed, *Keep, *Take, *Emit, *Deposit, *GELU, *Place:
		return true
	default:
		panic(fmt.Sprintf("graph: Rowwise does not list %T", op))
	}
}

// Rows returns a value that has the rows on which an operation works.
func Rows(op Op) *Value {
	in, out := op.Operands()
	if out == nil {
		return in[0]
	}
	return out
}

// Awaits reports whether a rowwise operation reads other rows of what any of the earlier ones write.
func Awaits(op Op, earlier []Op) bool {
	switch op.(type) {
	case *Conv, *Pool:
		in, _ := op.Operands()
		return slices.ContainsFunc(earlier, func(other Op) bool { _, out := other.Operands(); return out == in[0] })
	default:
		return false
	}
}

func present(values ...*Value) []*Value {
	return slices.DeleteFunc(values, func(v *Value) bool { return v == nil })
}

func (op *Route) out() *Value {
	if op == nil {
		return nil
	}
	return op.Out
}

func (op *Index) out() *Value {
	if op == nil {
		return nil
	}
	return op.Out
}

// Operands implements Op.
func (op *Embed) Operands() ([]*Value, *Value) { return nil, op.Out }

// Operands implements Op.
func (op *NGram) Operands() ([]*Value, *Value) { return nil, op.Out }

// Operands implements Op.
func (op *Norm) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Linear) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Grouped) Operands() ([]*Value, *Value) { return present(op.In, op.Choice.out()), op.Out }

// Operands implements Op.
func (op *Add) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Operands implements Op.
func (op *SwiGLU) Operands() ([]*Value, *Value) { return present(op.Gate, op.Up), op.Out }

// Operands implements Op.
func (op *Gate) Operands() ([]*Value, *Value) { return present(op.In, op.By), op.Out }

// Operands implements Op.
func (op *Mix) Operands() ([]*Value, *Value) {
	return present(op.In, op.Weights, op.Onto), op.Out
}

// Operands implements Op.
func (op *Join) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Operands implements Op.
func (op *Rotary) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Route) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Balance) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Agree) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Operands implements Op.
func (op *Conv) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Pool) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Remember) Operands() ([]*Value, *Value) { return present(op.In), nil }

// Operands implements Op.
func (op *Decay) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Delta) Operands() ([]*Value, *Value) {
	return present(op.Q, op.K, op.V, op.Decay, op.Beta), op.Out
}

// Operands implements Op.
func (op *Index) Operands() ([]*Value, *Value) { return present(op.Q, op.K, op.Weights), op.Out }

// Operands implements Op.
func (op *Attention) Operands() ([]*Value, *Value) {
	if op.Whole {
		return present(op.Q), op.Out
	}
	return present(op.Q, op.K, op.V, op.List()), op.Out
}

// Operands implements Op.
func (op *Select) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Sample) Operands() ([]*Value, *Value) { return present(op.Logits), nil }

// Operands implements Op.
func (op *Recall) Operands() ([]*Value, *Value) { return nil, op.Out }

// Operands implements Op.
func (op *Guess) Operands() ([]*Value, *Value) { return present(op.Logits, op.Hidden), nil }

// Operands implements Op.
func (op *Sum) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Exchange) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Pick) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Merge) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Feed) Operands() ([]*Value, *Value) { return nil, op.Out }

// Operands implements Op.
func (op *Keep) Operands() ([]*Value, *Value) { return present(op.In), nil }

// Operands implements Op.
func (op *Take) Operands() ([]*Value, *Value) { return nil, op.Out }

// Operands implements Op.
func (op *Emit) Operands() ([]*Value, *Value) { return present(op.In), nil }

// Operands implements Op.
func (op *Deposit) Operands() ([]*Value, *Value) { return present(op.K, op.V), nil }

// Operands implements Op.
func (op *GELU) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Operands implements Op.
func (op *Place) Operands() ([]*Value, *Value) { return present(op.In), op.Out }
