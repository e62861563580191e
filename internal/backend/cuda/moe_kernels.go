package cuda

import (
	"fmt"
	"math"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

type groupedGEMMKernel interface {
	candidate[*groupedGEMM]
	// tileHeight is the most assignments that the kernel takes in one kernel.ExpertTile. It is at least
	// minExpertTile.
	tileHeight() int
}

const minExpertTile = 8

// groupedGEMMKernels are the candidates for MoE experts, per-head matrices and quantized Linears. The first two keep
// the most weights in flight, which suits decoding. The last ones load the least for each multiply-add.
var groupedGEMMKernels = []groupedGEMMKernel{
	groupedGEMMTiling{outWarps: 4, depthWarps: 1, outTiles: 1, rowTiles: 1, stages: 4, maxLoad: 16},
	groupedGEMMTiling{outWarps: 1, depthWarps: 4, outTiles: 1, rowTiles: 1, stages: 5, maxLoad: 32},
	groupedGEMMTiling{outWarps: 4, depthWarps: 1, outTiles: 1, rowTiles: 4, stages: 4, minLoad: 8, maxLoad: 256},
	groupedGEMMTiling{outWarps: 4, depthWarps: 1, outTiles: 1, rowTiles: 1, stages: 4, loadWarps: 4, maxLoad: 16},
	groupedGEMMTiling{outWarps: 4, depthWarps: 1, outTiles: 1, rowTiles: 2, stages: 4, loadWarps: 4, minLoad: 8,
		maxLoad: 64},
	groupedGEMMTiling{outWarps: 4, depthWarps: 1, outTiles: 1, rowTiles: 8, stages: 4, loadWarps: 4, minLoad: 32,
		maxLoad: 256},
	groupedGEMMBaseline,
	groupedGEMMTiling{outWarps: 8, depthWarps: 1, outTiles: 2, rowTiles: 8, stages: 5, minLoad: 32,
		maxLoad: math.MaxInt, prefill: quantizedWeights},
	groupedGEMMTiling{outWarps: 8, depthWarps: 1, outTiles: 1, rowTiles: 8, stages: 5, minLoad: 32,
		maxLoad: math.MaxInt, prefill: shortChains},
	groupedGEMMTiling{outWarps: 8, depthWarps: 1, outTiles: 2, rowTiles: 16, stages: 5, minLoad: 32,
		maxLoad: math.MaxInt, prefill: unquantizedWeights},
	wgmmaGroupedGEMM{half: 128, rows: 64, chained: true, minLoad: maxExpertSumRows, maxLoad: 192},
	wgmmaGroupedGEMM{half: 64, rows: 160, chained: true, minLoad: 64, maxLoad: math.MaxInt},
	wgmmaGroupedGEMM{half: 128, rows: 112, chained: true, minLoad: 64, maxLoad: math.MaxInt},
	wgmmaGroupedGEMM{half: 128, rows: 64, minLoad: maxExpertSumRows, maxLoad: 192},
	wgmmaGroupedGEMM{half: 128, rows: 160, minLoad: 64, maxLoad: math.MaxInt},
	tritonGroupedGEMM(64), tritonGroupedGEMM(128),
}

var groupedGEMMBaseline groupedGEMMKernel = groupedGEMMTiling{outWarps: 4, depthWarps: 1, outTiles: 2, rowTiles: 4,
	stages: 3, minLoad: 8, maxLoad: math.MaxInt}

// A groupedGEMMTiling divides a grouped GEMM among blocks and warps. moe_grouped_gemm.cu explains the first six
// numbers.
type groupedGEMMTiling struct {
	outWarps, depthWarps, outTiles, rowTiles, stages, loadWarps int
	// The tiling is tried where an expert has on average more than minLoad assignments, and at most maxLoad.
	minLoad, maxLoad int
	// prefill, if it is set, makes this a prefill tiling, which has all the sums that fit beside such weights.
	prefill registerUse
}

// A registerUse is a class of weights that leave the same number of registers for sums.
type registerUse int

const (
	unquantizedWeights registerUse = iota + 1
	// quantizedWeights are widened in registers, and need twice the sums if their chains are scaled.
	quantizedWeights
	// shortChains have several scales and zero points in a slice of 64 inputs.
	shortChains
)

func (f weightFormat) registerUse() registerUse {
	switch {
	case f.bits == 16:
		return unquantizedWeights
	case f.chained && f.scaleBlock < 64:
		return shortChains
	}
	return quantizedWeights
}

func (t groupedGEMMTiling) String() string {
	name := fmt.Sprintf("%d×%d tiles", t.tileWidth(), t.tileHeight())
	if t.loadWarps > 0 {
		name += " with loading warps"
	}
	return name
}

func (t groupedGEMMTiling) tileWidth() int  { return 16 * t.outWarps * t.outTiles }
func (t groupedGEMMTiling) tileHeight() int { return 8 * t.rowTiles }
func (t groupedGEMMTiling) cost() float64   { return tileCost(t.tileWidth(), t.tileHeight()) }

// supports lets warps divide a slice only if scales make it independent chains, and there are enough of those. Each
// must also be long enough to pay for the barrier.
func (t groupedGEMMTiling) supports(_ *driver.Device, g *groupedGEMM, rows int) bool {
	const minChainBytes = 64
	if t.depthWarps > 1 && (!g.chained || g.scaleBlock*g.bits < 8*minChainBytes || g.maxInputs <= t.depth(g)) {
		return false
	}
	if t.prefill > 0 && (g.draft || t.prefill != g.registerUse() || g.gemms[0].weightRows() < t.tileWidth()) {
		return false
	}
	return t.minLoad < g.load(rows) && g.load(rows) <= t.maxLoad
}

// load returns the average assignments to one matrix of the first GEMM.
func (g *groupedGEMM) load(rows int) int { return ceilDiv(rows*g.assignments, g.experts) }

// depth returns the inputs in a slice. A warp's share of a weight row is normally one cache line of 128 bytes. A
// prefill tiling takes at most half a line, so that three stages fit in 99 KiB and its addresses in the registers.
func (t groupedGEMMTiling) depth(g *groupedGEMM) int {
	line := 128 * 8 / g.bits
	switch {
	case t.depthWarps > 1:
		return t.depthWarps * g.scaleBlock
	case t.prefill > 0:
		return min(line/2, 64)
	case g.bits == 4 && t.rowTiles > 1:
		return 128 // a deeper slice would be mostly x
	}
	return line
}

// ring returns the stages that fit the card. A short GEMM gets no more than it can fill, so that more blocks share an
// SM.
func (t groupedGEMMTiling) ring(g *groupedGEMM) int {
	otherBytes := 2 << 10
	if t.depthWarps > 1 {
		otherBytes = 8 << 10
	}
	depth := t.depth(g)
	stageBytes := t.tileWidth()*(depth*g.bits/8+16+g.sliceScaleBytes(depth)) + t.tileHeight()*2*(depth+8)
	stages := t.stages
	if t.depthWarps > 1 && g.bits == 4 { // its slices have half the bytes
		stages += 2
	}
	return max(2, min(stages, 1+ceilDiv(g.maxInputs, depth), (g.sharedBytes-otherBytes)/stageBytes))
}

func (t groupedGEMMTiling) kernel(g *groupedGEMM) kernel.Spec {
	const macros = "%s OPERAND=%s GATED=%t RAGGED=%t " +
		"OUT_WARPS=%d DEPTH_WARPS=%d OUT_TILES=%d ROW_TILES=%d DEPTH=%d STAGES=%d " +
		"LOAD_WARPS=%d SWIZZLED=%t WHOLE_SLICES=%t"
	wholeSlices := g.inputUnit%max(t.depth(g), g.scaleBlock) == 0
	if g.registerUse() == shortChains && t.outTiles*t.rowTiles >= 8 {
		wholeSlices = false // the compiler would overlap so many chains that Blackwell spills registers
	}
	return kernel.Spec{Name: "moe_grouped_gemm", Macros: fmt.Sprintf(macros,
		g.macros(), cType(g.operands), g.gated, g.ragged,
		t.outWarps, t.depthWarps, t.outTiles, t.rowTiles, t.depth(g), t.ring(g),
		t.loadWarps, t.prefill == 0, wholeSlices)}
}

func (t groupedGEMMTiling) launch(q *queue, spec kernel.Spec, g *groupedGEMM, rows int) {
	blocks := 0
	for _, op := range g.gemms {
		blocks += ceilDiv(op.weightRows(), t.tileWidth()) * op.maxTiles(rows, t.tileHeight())
	}
	expertSum := g.expertSum
	if rows > maxExpertSumRows {
		expertSum = nil
	}
	q.launch(spec, driver.Grid{blocks, 1}, g.live(), g.args, len(g.gemms), expertSum)
}
