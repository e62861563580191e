// Package graph is the contract between models and back ends. A model runs once, at load, and records a Program: a
// flat list of coarse operations on symbolic values. A back end compiles the program once and replays it for every
// Batch. Whatever varies between steps is data in the batch.
//
// A row is one token of a batch. Every operation computes a row from that row and the earlier tokens of the same
// sequence alone, in an order that the rest of the batch cannot influence. The exception is a vision Tower, where a
// row is a patch and sees its whole image. The rows of a BlockDrafter's block also see each other.
//
// Each operation keeps its type, its recorder (a method of Program) and its Traits together, in the file of its
// subject. A recorder panics if shapes disagree: the model has checked its configuration by then, so that is a bug.
package graph

import "fmt"

// PageTokens is the number of tokens in one page of the KV cache.
const PageTokens = 16

// Program is a recorded forward pass. Its last operation is Sample, unless it is a tower.
type Program struct {
	Ops     []Op
	Values  []*Value
	Weights []*Weight
	States  []*State
	// Drafters is empty if the program makes no drafts on the device.
	Drafters []*Drafter
	// Tower is nil unless the program is a vision tower.
	Tower *Tower

	pending []ConvState // states whose UpdateConvState is still to be recorded
}

// Value is a matrix of activations, [rows, Width], written by exactly one operation.
type Value struct {
	ID    int `fingerprint:"-"` // index in Program.Values
	Width int
	// OutputRowsOnly marks a value that has only the batch's output rows, instead of a row for every token.
	OutputRowsOnly bool
}

// Vocab returns the number of logits in a row.
func (p *Program) Vocab() int {
	if p.Tower != nil {
		return 0
	}
	return p.Ops[len(p.Ops)-1].(*Sample).Logits.Width
}

// Weight declares a tensor.
func (p *Program) Weight(name string, shard Shard, shape ...int) *Weight {
	w := &Weight{Name: name, Shape: shape, Shard: shard}
	p.Weights = append(p.Weights, w)
	return w
}

// record appends an operation and returns its output. shapesAgree is the result of the recorder's checks.
func (p *Program) record(op Op, shapesAgree bool) *Value {
	if !shapesAgree {
		panic(fmt.Sprintf("graph: the operands of operation %d, %T, have the wrong shapes", len(p.Ops), op))
	}
	p.Ops = append(p.Ops, op)
	_, out := op.Operands()
	return out
}

func (p *Program) value(width int, outputRowsOnly bool) *Value {
	v := &Value{ID: len(p.Values), Width: width, OutputRowsOnly: outputRowsOnly}
	p.Values = append(p.Values, v)
	return v
}

// like declares a value with the shape of x.
func (p *Program) like(x *Value) *Value { return p.value(x.Width, x.OutputRowsOnly) }

func sameShape(a, b *Value) bool { return a.Width == b.Width && a.OutputRowsOnly == b.OutputRowsOnly }
