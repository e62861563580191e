package cuda

import (
	"slices"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// This file offers dense matmuls to cuBLASLt.

// minLibraryRows is the smallest bucket offered to cuBLASLt. Smaller ones are bound by reading the weights.
const minLibraryRows = 48

// libraryAlgorithms is how many algorithms the heuristic is asked for. Its first is not always the fastest, and some
// may sum in another order even without split-K.
const libraryAlgorithms = 8

// A libraryAlgorithm is one cuBLASLt algorithm, as a candidate for layers of the type S. It serves the one shape and
// bucket for which it was found.
type libraryAlgorithm[S any] struct{ *driver.Algorithm }

func (libraryAlgorithm[S]) String() string                       { return "cuBLASLt" }
func (libraryAlgorithm[S]) supports(*driver.Device, S, int) bool { return true }
func (libraryAlgorithm[S]) cost() float64                        { return 0 }

// kernel is never compiled. It only identifies the algorithm.
func (l libraryAlgorithm[S]) kernel(S) kernel.Spec {
	return kernel.Spec{Name: l.String(), Macros: l.ID()}
}

// libraryMatmul queues a matmul of cuBLASLt's, which none of our kernels may overlap.
func (q *queue) libraryMatmul(a *driver.Algorithm, args driver.MatmulArgs) {
	q.Matmul(a, args)
	q.chained = false
}

// runnable leaves out the algorithms that the library refuses to run. Running them also loads their kernels, which must
// not happen during a graph capture.
func (q *queue) runnable(algorithms []*driver.Algorithm, args driver.MatmulArgs) []*driver.Algorithm {
	return slices.DeleteFunc(algorithms, func(a *driver.Algorithm) bool { return q.TryMatmul(a, args) != nil })
}

type libraryMatmul struct{ libraryAlgorithm[*matmul] }

func (l libraryMatmul) launch(q *queue, _ kernel.Spec, m *matmul, rows int) {
	q.libraryMatmul(l.Algorithm, m.libraryArgs())
	if m.gated {
		m.swiGLU.issue(q, rows)
	}
}

// libraryMatmuls returns cuBLASLt's algorithms without split-K. They are compared without the SwiGLU, because the FP32
// sums show differences that its rounding would mostly hide.
func libraryMatmuls(t *tuner, m *matmul, rows int) (probe *matmul, found []matmulKernel) {
	blas := t.owner.gpu.BLAS
	if blas == nil || rows < minLibraryRows || m.chains() > 1 {
		return m, nil
	}
	shape := m.productShape(rows, m.raw)
	shape.Bias = m.bias.address()
	for _, a := range t.scratch.runnable(blas.Algorithms(t.owner.Stream, shape, libraryAlgorithms), m.libraryArgs()) {
		found = append(found, libraryMatmul{libraryAlgorithm[*matmul]{a}})
	}
	return m.ungated(), found
}

// unrestrictedAlgorithms returns the algorithms of an engine that does not care for exact bits. They may use split-K,
// and they add no bias. They last as long as q.
func (m *matmul) unrestrictedAlgorithms(q *queue, rows int, out view) []*driver.Algorithm {
	if q.gpu.BLAS == nil {
		return nil
	}
	shape := m.productShape(rows, out)
	shape.SplitK = true
	return q.runnable(q.gpu.BLAS.Algorithms(q.Stream, shape, libraryAlgorithms), m.productArgs(out))
}

// productShape describes the matmul without its bias and SwiGLU. The inputs include the rows' padding, which is zeros.
func (m *matmul) productShape(rows int, out view) driver.MatmulShape {
	return driver.MatmulShape{Rows: rows, Outputs: m.outputs, Inputs: m.weights.stride, WeightStride: m.weights.stride,
		XStride: m.x.stride, OutStride: out.stride, Operands: m.operands, Out: out.format}
}

func (m *matmul) productArgs(out view) driver.MatmulArgs {
	return driver.MatmulArgs{Out: out.address(), X: m.x.address(), Weights: m.weights.address()}
}

// libraryArgs has the library add the FP32 bias to the FP32 sum, as matmul.cu does.
func (m *matmul) libraryArgs() driver.MatmulArgs {
	args := m.productArgs(m.raw)
	args.Bias = m.bias.address()
	return args
}
