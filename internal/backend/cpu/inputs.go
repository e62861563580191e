package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// A linear layer's input is rounded to BF16 once, for all threads. The row stage that computes the input also rounds
// it, while each row is still in the L1 cache. Only the next stage reads the rounded copy, so one buffer,
// executor.rounded, serves every layer.

// roundedStride returns the row stride of executor.rounded. The stride is the same for every layer, so that a row's
// cache lines stay with the thread that owns the row.
func roundedStride(p *graph.Program, limits backend.Limits) (floats int) {
	for _, op := range p.AllOps() {
		if op, ok := op.(*graph.Linear); ok && limits.RoundsInputsOf(op.Matrix) {
			floats = max(floats, stride(op.In.Width))
		}
	}
	return floats
}

// roundedFloats returns the size of executor.rounded.
func roundedFloats(p *graph.Program, limits backend.Limits) int {
	return max(limits.Rows, limits.Outputs) * roundedStride(p, limits)
}

// addRounding adds a row step that rounds v to BF16, and returns the buffer that the next stage reads.
func (e *executor) addRounding(v *graph.Value) kernel.Inputs {
	e.addRowStep(v, func(r int) { e.isa.RoundInputs(e.rounded.Row(r, v.Width), e.row(v, r)) })
	return kernel.Inputs{Rows: e.rounded, BF16: true}
}

// inputs takes n rows from the scratch, as the inputs of a matmul with a KV cache of the given dtype.
func (e *executor) inputs(scratch *scratchArena, n, width int, dtype arith.DType) kernel.Inputs {
	return kernel.Inputs{Rows: scratch.rows(n, width), BF16: e.limits.RoundsInputs(dtype)}
}

// inputsOf is inputs for a matmul with a weight.
func (e *executor) inputsOf(scratch *scratchArena, n int, matrix *graph.Weight) kernel.Inputs {
	_, _, width := matrix.Matrices()
	return kernel.Inputs{Rows: scratch.rows(n, width), BF16: e.limits.RoundsInputsOf(matrix)}
}
