package graph

import "math"

// Op is one operation. Its arithmetic, to the bit, is that of the reference back end.
type Op interface {
	// Operands returns the values it reads, and the one it writes or nil.
	Operands() (in []*Value, out *Value)
}

// Embed looks up each row's token in Table, [vocab, width], unless the row carries an embedding.
type Embed struct {
	Table *Weight
	Out   *Value
}

// Norm is RMSNorm, applied to each run of as many columns as Scale has.
type Norm struct {
	In    *Value
	Scale *Weight
	Eps   float32
	Out   *Value
}

// Linear multiplies by Matrix, [outputs, inputs], then adds Bias if there is one.
type Linear struct {
	In           *Value
	Matrix, Bias *Weight
	Out          *Value
}

// Add is the elementwise sum.
type Add struct{ A, B, Out *Value }

// SwiGLU is SiLU(Gate) * Up.
type SwiGLU struct{ Gate, Up, Out *Value }

// Rotary turns each head of In by the row's position.
type Rotary struct {
	In   *Value
	Rope *Rope
	Out  *Value
}

// Rope describes a rotary embedding. With n frequencies, it pairs column j of a head with column
// j+n and leaves columns from 2n on alone.
type Rope struct {
	HeadDim int
	Freqs   []float64 // radians per position
	Axes    []uint8   // the position axis that each frequency follows; nil means the first
}

// Angles sets the cosine and sine for each frequency. The angle is formed in float64, since
// float32 would be off by several degrees at a million tokens.
func (r *Rope) Angles(cos, sin []float32, at Position) {
	for j, freq := range r.Freqs {
		position := at[0]
		if r.Axes != nil {
			position = at[r.Axes[j]]
		}
		s, c := math.Sincos(float64(float64(position) * freq))
		cos[j], sin[j] = float32(c), float32(s)
	}
}

// Attention rounds K and V into Cache, then attends causally over the cache, with grouped queries.
// The context is cut at multiples of SpanTokens; each span has its own softmax, and spans merge in
// order. So spans may be computed anywhere, and prefill and decode agree.
type Attention struct {
	Q, K, V *Value
	Cache   *State
	Scale   float32
	Out     *Value
}

// SpanTokens is the length of an attention span. Changing it changes the bits.
const SpanTokens = 16 * PageTokens

// Dim returns the width of a head. The cache holds a key and a value of that width.
func (op *Attention) Dim() int { return op.Cache.Width / 2 }

// Group returns the number of query heads that share a key head.
func (op *Attention) Group() int { return op.Q.Width / op.K.Width }

// Select keeps the rows whose logits the batch needs.
type Select struct{ In, Out *Value }

// Sample turns each selected row's logits into a Result, and verifies drafts.
type Sample struct{ Logits *Value }

// Operands implements Op.
func (op *Embed) Operands() ([]*Value, *Value) { return nil, op.Out }

// Operands implements Op.
func (op *Norm) Operands() ([]*Value, *Value) { return []*Value{op.In}, op.Out }

// Operands implements Op.
func (op *Linear) Operands() ([]*Value, *Value) { return []*Value{op.In}, op.Out }

// Operands implements Op.
func (op *Add) Operands() ([]*Value, *Value) { return []*Value{op.A, op.B}, op.Out }

// Operands implements Op.
func (op *SwiGLU) Operands() ([]*Value, *Value) { return []*Value{op.Gate, op.Up}, op.Out }

// Operands implements Op.
func (op *Rotary) Operands() ([]*Value, *Value) { return []*Value{op.In}, op.Out }

// Operands implements Op.
func (op *Attention) Operands() ([]*Value, *Value) { return []*Value{op.Q, op.K, op.V}, op.Out }

// Operands implements Op.
func (op *Select) Operands() ([]*Value, *Value) { return []*Value{op.In}, op.Out }

// Operands implements Op.
func (op *Sample) Operands() ([]*Value, *Value) { return []*Value{op.Logits}, nil }
