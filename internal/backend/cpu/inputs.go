package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// A linear layer's input is rounded to BF16 once for all threads, by the row stage that computed it, while each row is
// still in the nearest cache. Only the next stage reads the rounded copy, so one buffer serves every layer.

// roundedFloats returns the size of that buffer.
func roundedFloats(p *graph.Program, limits backend.Limits) (floats int) {
	for _, op := range p.AllOps() {
		if op, ok := op.(*graph.Linear); ok && limits.RoundsInputs(op.Matrix.Format) {
			floats = max(floats, valueFloats(op.In, limits))
		}
	}
	return floats
}

// addRounding adds the step that rounds a value, and returns where the next stage finds it.
func (e *executor) addRounding(v *graph.Value) kernel.Inputs {
	rounded := kernel.Inputs{Rows: kernel.Rows{Data: e.rounded, Stride: stride(v.Width)}, BF16: true}
	e.addRowStep(v, func(r int) { e.isa.SetInputs(rounded, r, e.row(v, r)) })
	return rounded
}

// inputs carves rows that are to be multiplied by weights, or a KV cache, in the given format.
func (e *executor) inputs(scratch *carver, n, width int, by arith.Format) kernel.Inputs {
	return kernel.Inputs{Rows: scratch.rows(n, width), BF16: e.limits.RoundsInputs(by)}
}
