package graph

import (
	"slices"

	"lathe/internal/arith"
)

// GeGLU is GELU(Gate) * Up, with the tanh approximation of GELU.
type GeGLU struct{ Gate, Up, Out *Value }

// GeGLU records a GeGLU.
func (p *Program) GeGLU(gate, up *Value) *Value {
	return p.record(&GeGLU{Gate: gate, Up: up, Out: p.like(gate)}, sameShape(gate, up))
}

// Operands implements Op.
func (op *GeGLU) Operands() ([]*Value, *Value) { return present(op.Gate, op.Up), op.Out }

// Traits implements Op.
func (op *GeGLU) Traits() Traits { return elementwise }

// RowFunc implements RowOp. It gives the bits of arith.TanhGELU(gate) * up.
func (op *GeGLU) RowFunc(env RowEnv) func(r int) {
	return func(r int) {
		gate, out := env.Row(op.Gate, r), env.Row(op.Out, r)
		env.Multiply(out, gate, gate)
		env.Multiply(out, out, gate)
		env.Blend(out, arith.GELUCube, gate, 1)
		env.Sigmoid(out, out, arith.GELUScale, 1)
		env.Multiply(out, out, gate)
		env.Multiply(out, out, env.Row(op.Up, r))
	}
}

// SoftCap is Cap * tanh(In / Cap), which keeps logits within ±Cap. It is computed as 2*Cap * sigmoid(2*In / Cap) - Cap,
// so its absolute error is a few roundings of Cap.
type SoftCap struct {
	In  *Value
	Cap float32
	Out *Value
}

// SoftCap records a SoftCap. If the limit is zero, it records nothing and returns x.
func (p *Program) SoftCap(x *Value, limit float32) *Value {
	if limit == 0 {
		return x
	}
	return p.record(&SoftCap{In: x, Cap: limit, Out: p.like(x)}, true)
}

// Operands implements Op.
func (op *SoftCap) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *SoftCap) Traits() Traits { return elementwise }

// RowFunc implements RowOp. A row of logits is far larger than the L1 cache, so it takes a chunk at a time.
func (op *SoftCap) RowFunc(env RowEnv) func(r int) {
	const chunk = 1024
	offsets := slices.Repeat([]float32{-op.Cap}, chunk)
	return func(r int) {
		in, out := env.Row(op.In, r), env.Row(op.Out, r)
		for at := 0; at < len(out); at += chunk {
			part := out[at:min(at+chunk, len(out))]
			env.Sigmoid(part, in[at:], 2/op.Cap, 2*op.Cap)
			env.Add(part, part, offsets)
		}
	}
}

// LearnedScale multiplies In by Factor, a weight that has one number.
type LearnedScale struct {
	In     *Value
	Factor *Weight
	Out    *Value
}

// LearnedScale records a LearnedScale.
func (p *Program) LearnedScale(x *Value, factor *Weight) *Value {
	return p.record(&LearnedScale{In: x, Factor: factor, Out: p.like(x)}, factor.Len() == 1)
}

// Operands implements Op.
func (op *LearnedScale) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *LearnedScale) Traits() Traits { return elementwise }

// RowFunc implements RowOp.
func (op *LearnedScale) RowFunc(env RowEnv) func(r int) {
	factor := env.Vector(op.Factor)
	return func(r int) { env.Scale(env.Row(op.Out, r), env.Row(op.In, r), factor[0]) }
}
