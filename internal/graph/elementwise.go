package graph

// elementwise is the Traits of every operation in this file.
var elementwise = Traits{Rowwise: true, Elementwise: true}

// Add is A + B.
type Add struct{ A, B, Out *Value }

// Add records an Add.
func (p *Program) Add(a, b *Value) *Value {
	return p.record(&Add{A: a, B: b, Out: p.like(a)}, sameShape(a, b))
}

// Operands implements Op.
func (op *Add) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Traits implements Op.
func (op *Add) Traits() Traits { return elementwise }

// RowFunc implements RowOp.
func (op *Add) RowFunc(env RowEnv) func(r int) {
	return func(r int) { env.Add(env.Row(op.Out, r), env.Row(op.A, r), env.Row(op.B, r)) }
}

// Scale multiplies In by a constant.
type Scale struct {
	In     *Value
	Factor float32
	Out    *Value
}

// Scale records a Scale. If the factor is one, it records nothing and returns x.
func (p *Program) Scale(x *Value, factor float32) *Value {
	if factor == 1 {
		return x
	}
	return p.record(&Scale{In: x, Factor: factor, Out: p.like(x)}, true)
}

// Operands implements Op.
func (op *Scale) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *Scale) Traits() Traits { return elementwise }

// RowFunc implements RowOp.
func (op *Scale) RowFunc(env RowEnv) func(r int) {
	return func(r int) { env.Scale(env.Row(op.Out, r), env.Row(op.In, r), op.Factor) }
}

// SwiGLU is SiLU(Gate) * Up. If Limit is not zero, Gate is first clamped to at most Limit, and Up to ±Limit.
//
// If Alpha is not zero, it is gpt-oss's variant instead: sigmoid(Gate * Alpha) * Gate * (Up + 1), after the same clamp.
type SwiGLU struct {
	Gate, Up     *Value
	Limit, Alpha float32
	Out          *Value
}

// SwiGLU records a SwiGLU.
func (p *Program) SwiGLU(gate, up *Value, limit float32) *Value {
	return p.SwiGLUWithAlpha(gate, up, limit, 0)
}

// SwiGLUWithAlpha records a SwiGLU that may be gpt-oss's variant.
func (p *Program) SwiGLUWithAlpha(gate, up *Value, limit, alpha float32) *Value {
	op := &SwiGLU{Gate: gate, Up: up, Limit: limit, Alpha: alpha, Out: p.like(gate)}
	return p.record(op, sameShape(gate, up))
}

// Operands implements Op.
func (op *SwiGLU) Operands() ([]*Value, *Value) { return present(op.Gate, op.Up), op.Out }

// Traits implements Op.
func (op *SwiGLU) Traits() Traits { return elementwise }

// SigmoidGate is OutScale * sigmoid(In * InScale), multiplied by By unless By is nil.
type SigmoidGate struct {
	In, By            *Value
	InScale, OutScale float32
	Out               *Value
}

// SigmoidGate records a SigmoidGate. by may be nil.
func (p *Program) SigmoidGate(x *Value, inScale, outScale float32, by *Value) *Value {
	op := &SigmoidGate{In: x, By: by, InScale: inScale, OutScale: outScale, Out: p.like(x)}
	return p.record(op, by == nil || sameShape(x, by))
}

// Operands implements Op.
func (op *SigmoidGate) Operands() ([]*Value, *Value) { return present(op.In, op.By), op.Out }

// Traits implements Op.
func (op *SigmoidGate) Traits() Traits { return elementwise }

// RowFunc implements RowOp.
func (op *SigmoidGate) RowFunc(env RowEnv) func(r int) {
	return func(r int) {
		out := env.Row(op.Out, r)
		env.Sigmoid(out, env.Row(op.In, r), op.InScale, op.OutScale)
		if op.By != nil {
			env.Multiply(out, out, env.Row(op.By, r))
		}
	}
}

// GELU is the exact GELU or, with Tanh, its tanh approximation.
type GELU struct {
	In   *Value
	Tanh bool
	Out  *Value
}

// GELU records a GELU.
func (p *Program) GELU(x *Value, tanh bool) *Value {
	return p.record(&GELU{In: x, Tanh: tanh, Out: p.like(x)}, true)
}

// Operands implements Op.
func (op *GELU) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *GELU) Traits() Traits { return elementwise }
