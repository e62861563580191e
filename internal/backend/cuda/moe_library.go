package cuda

import (
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// This file offers grouped GEMMs with 16-bit weights to cuBLASLt. Quantized weights stay with our kernels, because
// the library applies block scales only when the activations are quantized too.

// minLibraryLoad is the fewest assignments for each matrix, on average, at which cuBLASLt is tried. With fewer, a
// launch is bound by reading the weights.
const minLibraryLoad = 32

// minLibraryOutputs is the fewest outputs at which cuBLASLt is tried. The tuner may see them only as BF16, where a sum
// that is off by one unit of FP32 changes one output in 65,536. This many outputs show some 30 such changes.
var minLibraryOutputs = 1 << 21

// suitsLibrary reports whether a bucket is worth offering to cuBLASLt.
func (g *groupedGEMM) suitsLibrary(rows int) bool {
	if !g.plain16() || !g.usualEpilogue() || rows < minLibraryRows || g.load(rows) < minLibraryLoad {
		return false
	}
	for _, op := range g.gemms {
		if _, outputs, _ := op.Matrix.Matrices(); outputs%8 != 0 { // the library needs rows aligned to 16 bytes
			return false
		}
	}
	matrices, outputs, _ := g.gemms[0].Matrix.Matrices()
	return g.load(rows)*matrices*outputs >= minLibraryOutputs
}

func libraryGroupedGEMMs(t *tuner, g *groupedGEMM, rows int) (probe *groupedGEMM, found []groupedGEMMKernel) {
	switch {
	case t.owner.gpu.BLAS == nil || !g.suitsLibrary(rows):
		return g, nil
	case g.permute != nil:
		return g, libraryExpertKernels(t, g, rows)
	case g.isBatch():
		return g, libraryBatchKernels(t, g, rows)
	}
	return g, nil
}

// A libraryBatch is cuBLASLt's strided batched GEMM, for MLA's per-head matrices. It reads and writes the activations
// where they are.
type libraryBatch struct{ libraryAlgorithm[*groupedGEMM] }

// tileHeight is never used, since a batch has no router.
func (libraryBatch) tileHeight() int { return minExpertTile }

func (l libraryBatch) launch(q *queue, _ kernel.Spec, g *groupedGEMM, _ int) {
	q.libraryMatmul(l.Algorithm, g.batchArgs())
}

// isBatch reports whether the launch only multiplies each head of a row by that head's matrix.
func (g *groupedGEMM) isBatch() bool {
	op := g.gemms[0]
	return len(g.gemms) == 1 && !g.routed && !g.gated && op.InputStride() > 0
}

func (g *groupedGEMM) batchArgs() driver.MatmulArgs {
	op := g.gemms[0]
	return driver.MatmulArgs{Out: op.out.address(), X: op.x.address(), Weights: op.weights.address()}
}

func libraryBatchKernels(t *tuner, g *groupedGEMM, rows int) (found []groupedGEMMKernel) {
	op := g.gemms[0]
	matrices, outputs, inputs := op.Matrix.Matrices()
	shape := driver.MatmulShape{Batch: matrices, Rows: rows, Outputs: outputs, Inputs: inputs, Operands: g.operands,
		WeightStride: op.weights.stride, XStride: op.x.stride, OutStride: op.out.stride, Out: op.out.format}
	algorithms := t.owner.gpu.BLAS.Algorithms(t.owner.Stream, shape, libraryAlgorithms)
	t.willOverwrite([]region{{op.out, rows}})
	for _, a := range t.scratch.runnable(algorithms, g.batchArgs()) {
		found = append(found, libraryBatch{libraryAlgorithm[*groupedGEMM]{a}})
	}
	return found
}

// A libraryExperts is cuBLASLt's grouped GEMM, for MoE experts. It runs between the two kernels of a moePermute.
type libraryExperts struct{ libraryAlgorithm[*groupedGEMM] }

func (libraryExperts) String() string   { return "cuBLASLt grouped GEMM" }
func (l libraryExperts) family() string { return l.String() }

// tileHeight is more than any step's assignments, so that each expert has at most one tile.
func (libraryExperts) tileHeight() int { return 1 << 30 }

func (l libraryExperts) launch(q *queue, _ kernel.Spec, g *groupedGEMM, rows int) {
	for _, c := range g.permute.chunks(rows) {
		g.permute.gather(q, g, c)
		q.libraryMatmul(l.Algorithm, g.permute.args())
		g.permute.scatter(q, g, c)
	}
}

func libraryExpertKernels(t *tuner, g *groupedGEMM, rows int) (found []groupedGEMMKernel) {
	shape := g.permute.shape()
	shape.Operands = g.operands
	shape.AverageRows = g.load(rows)
	_, shape.AverageOutputs, shape.AverageInputs = g.gemms[0].Matrix.Matrices()
	algorithms := t.owner.gpu.BLAS.GroupedAlgorithms(t.owner.Stream, shape, libraryAlgorithms)

	// The library follows the groups' pointers, so they must be valid before its first run.
	g.prepareProbe(t, libraryExperts{}, rows)
	g.permute.gather(t.scratch, g, g.permute.chunks(rows)[0])
	for _, a := range t.scratch.runnable(algorithms, g.permute.args()) {
		found = append(found, libraryExperts{libraryAlgorithm[*groupedGEMM]{a}})
	}
	return found
}
