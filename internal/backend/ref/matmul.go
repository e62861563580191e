package ref

import (
	"lathe/internal/arith"
	"lathe/internal/graph"
)

// A matmul is the arithmetic of multiplying activations by weights, or by the KV cache.
type matmul struct {
	round func(float32) float32
	dot   func(x, w []float32) float32
	fma   func(a, b, c float32) float32
}

// matmulBy returns the arithmetic for a KV cache of the given type.
func (e *executor) matmulBy(f arith.DType) matmul { return newMatmul(e.limits.RoundsInputs(f)) }

func newMatmul(roundsInputs bool) matmul {
	if roundsInputs {
		return matmul{arith.NearestBF16, arith.DotBF16, arith.FlushedFMA}
	}
	return matmul{func(v float32) float32 { return v }, arith.Dot, arith.FMA}
}

// inputs returns a copy of x, rounded as the matmul rounds its activations.
func (m matmul) inputs(x []float32) []float32 {
	rounded := make([]float32, len(x))
	for i, v := range x {
		rounded[i] = m.round(v)
	}
	return rounded
}

// multiply multiplies x by one group of a weight. A plain matrix has only group 0.
func (e *executor) multiply(x []float32, w *graph.Weight, group int) []float32 {
	_, outputs, inputs := w.Matrices()
	out := make([]float32, outputs)
	m := newMatmul(e.limits.RoundsInputsOf(w))
	x = m.inputs(x)
	for o := range out {
		weights := e.weights[w][(group*outputs+o)*inputs:]
		if w.Scheme.Quantized() {
			out[o] = w.Scheme.Dot(x, weights, e.scales[w][group*outputs+o], m.dot, m.fma)
		} else {
			out[o] = m.dot(x, weights)
		}
	}
	return out
}

func (e *executor) groupedLinear(op *graph.GroupedLinear, r int) (out []float32) {
	for assignment := range op.Assignments() {
		group := assignment
		if op.Router != nil {
			group = int(e.in(op.Router.Out, r)[op.Router.TopK+assignment])
		}
		if group < 0 {
			out = append(out, make([]float32, op.Matrix.Shape[1])...)
			continue
		}
		x := e.in(op.In, r)[assignment*op.InputStride():][:op.Matrix.Shape[2]]
		products := e.multiply(x, op.Matrix, group)
		if op.Bias != nil {
			products = zip(products, e.weights[op.Bias][group*len(products):], add)
		}
		out = append(out, products...)
	}
	return out
}
