package graph

import "slices"

// Op is one operation. The reference back end defines its arithmetic, to the bit.
//
// An operation may also implement RowOp, which gives the back ends on the host its arithmetic, and ShardPlanOp and
// ShardOp, which say how tensor parallelism splits it.
type Op interface {
	// Operands returns the values that the operation reads, without optional ones that are absent, and the value
	// that it writes, or nil.
	Operands() (in []*Value, out *Value)
	// Traits describes the operation to code that does not know its type.
	Traits() Traits
}

// Traits are the facts that fusion, sharding, speculation and the cost model need about an operation.
type Traits struct {
	// Rowwise says that one thread can compute a row without waiting for other threads, so back ends may fuse the
	// operation with its row-wise neighbours.
	Rowwise bool
	// Lookback is an input of which a row-wise operation also reads earlier rows, or nil. See NeedsBarrier.
	Lookback *Value
	// Elementwise says that each column of the output depends only on the same column of the inputs. If tensor
	// parallelism splits the output, it splits the inputs in the same way.
	Elementwise bool
	// LinearIn lists inputs in which the operation is jointly linear. If all of them are partial sums, one
	// all-reduce of the output replaces theirs.
	LinearIn []*Value
	// Collective says that the operation sends its only input to other ranks.
	Collective bool
	// State is the state that the operation writes, or nil.
	State *State
	// LogWidth is how many numbers a speculative row logs instead of advancing a PerSequence State. The logs of the
	// accepted rows are replayed into the state when the step ends.
	LogWidth int
	// Work is the operation's cost. Row-wise operations count as free.
	Work Work
}

// A RowOp is a row-wise operation that carries its own arithmetic. The reference back end runs that arithmetic with
// plain loops and the CPU back end with SIMD kernels, so neither needs any code for the operation.
type RowOp interface {
	Op
	// RowFunc returns the function that computes row r of the output. That function must not allocate, and several
	// threads may call it at once for different rows.
	RowFunc(env RowEnv) func(r int)
}

// RowEnv is what a back end on the host provides to a RowOp.
type RowEnv interface {
	// Row returns row r of a value in the current step.
	Row(v *Value, r int) []float32
	// Vector returns a one-dimensional weight in FP32. It returns nil for a nil weight.
	Vector(w *Weight) []float32
	// Index returns the index of row r in its sequence.
	Index(r int) int
	// RowsBefore returns how many rows the sequence of row r has before that row, in this pass.
	RowsBefore(r int) int
	// Images returns the images in the sequence of row r.
	Images(r int) ImageSpans
	// Embedding returns the entry of Seq.Embeddings for row r, or nil.
	Embedding(r int) []float32
	// Experts returns the entry of SeqResult.Experts for row r of the target pass.
	Experts(r int) []uint16
	VectorMath
}

// VectorMath has the kernels from which a RowOp is built. Each works on as many elements as its first argument has,
// and gives the same bits in every back end. The result may overwrite an input.
type VectorMath interface {
	// Add sets dst to a + b.
	Add(dst, a, b []float32)
	// Multiply sets dst to a * b.
	Multiply(dst, a, b []float32)
	// Scale sets dst to x * factor.
	Scale(dst, x []float32, factor float32)
	// Blend sets x to arith.Blend(x, a, y, b), which is x*a + y*b.
	Blend(x []float32, a float32, y []float32, b float32)
	// Sigmoid sets dst to outScale * sigmoid(x * inScale).
	Sigmoid(dst, x []float32, inScale, outScale float32)
}

// Rows returns a value that has the rows on which an operation works: its output, or else its first input.
func Rows(op Op) *Value {
	in, out := op.Operands()
	if out == nil {
		return in[0]
	}
	return out
}

// NeedsBarrier reports whether a row-wise operation reads earlier rows of a value that one of the preceding
// operations writes. It cannot be fused with them, since another thread may still be computing such a row.
func NeedsBarrier(op Op, preceding []Op) bool {
	lookback := op.Traits().Lookback
	return lookback != nil && slices.ContainsFunc(preceding, func(other Op) bool {
		_, out := other.Operands()
		return out == lookback
	})
}

// present returns the values that are not nil.
func present(values ...*Value) []*Value {
	return slices.DeleteFunc(values, func(v *Value) bool { return v == nil })
}
