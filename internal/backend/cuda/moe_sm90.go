package cuda

import (
	"fmt"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/quant"
)

// hopper is the only compute capability that has wgmma.
const hopper = 90

// wgmmaBoxRows is the number of weight rows that one TMA instruction loads. Every tiling uses the same tensor maps.
const wgmmaBoxRows = 64

// A wgmmaGroupedGEMM is a tiling of moe_grouped_gemm_sm90.cu.
type wgmmaGroupedGEMM struct {
	// A job multiplies twice `half` weight rows by `rows` assignments.
	half, rows int
	// chained says that the registers also have room for a chain, as weightFormat.chained needs.
	chained bool
	// The loads are as in groupedGEMMTiling.
	minLoad, maxLoad int
}

func (wgmmaGroupedGEMM) family() string    { return "wgmma grouped GEMM" }
func (t wgmmaGroupedGEMM) String() string  { return fmt.Sprintf("wgmma %d×%d tiles", 2*t.half, t.rows) }
func (t wgmmaGroupedGEMM) tileHeight() int { return t.rows }
func (t wgmmaGroupedGEMM) cost() float64   { return tileCost(2*t.half, t.rows) }

// suitsWGMMA reports whether a card could run a launch with moe_grouped_gemm_sm90.cu.
func (g *groupedGEMM) suitsWGMMA(card *driver.Device) bool {
	for _, op := range g.gemms {
		_, _, inputs := op.Matrix.Matrices()
		// Only MXFP4 may end in the middle of a segment, as gpt-oss's experts do when two ranks split them.
		wholeBlocks := op.Matrix.Scheme == quant.MXFP4 && inputs%quant.MXFP4.Block.Inputs == 0
		if op.out.format == arith.F16 || inputs%strideUnit != 0 && !wholeBlocks {
			return false
		}
	}
	// A shorter chain would leave the tensor cores idle for most of the time.
	const minChain = 32
	if g.draft || g.chained && (g.scaleBlock < minChain || !g.repacked && !g.blockFP8()) {
		return false
	}
	return card.Capability == hopper && g.operands == arith.BF16
}

func (t wgmmaGroupedGEMM) supports(card *driver.Device, g *groupedGEMM, rows int) bool {
	load := g.load(rows)
	return g.suitsWGMMA(card) && t.chained == g.chained && t.minLoad < load && load <= t.maxLoad
}

func (t wgmmaGroupedGEMM) kernel(g *groupedGEMM) kernel.Spec {
	const otherBytes = 3 << 10
	depth := 128
	if g.bits == 16 {
		depth = 64
	}
	rowBytes := depth * g.bits / 8
	if g.repacked {
		rowBytes += 16 + g.sliceScaleBytes(depth)
	}
	stageBytes := ceilDiv(2*t.half*rowBytes+2*t.rows*depth, 1024) * 1024
	if g.repacked {
		stageBytes += 1024 // a stage is aligned to this, and may have a word for unused zero points
	}
	stages := min((g.sharedBytes-otherBytes)/stageBytes, 6)
	return kernel.Spec{Name: "moe_grouped_gemm_sm90", Macros: fmt.Sprintf(
		"%s GATED=%t RAGGED=%t HALF=%d HEIGHT=%d STAGES=%d BOX_ROWS=%d",
		g.macros(), g.gated, g.ragged, t.half, t.rows, stages, wgmmaBoxRows)}
}

// launch never adds up the experts, since every tiling's minLoad implies a bucket above maxExpertSumRows.
func (wgmmaGroupedGEMM) launch(q *queue, spec kernel.Spec, g *groupedGEMM, _ int) {
	q.launch(spec, driver.Grid{q.gpu.SMs, 1}, g.live(), g.args, len(g.gemms))
}

// planTensorMap plans the description of a weight's rows that TMA needs.
func planTensorMap(m *memory, weights view, rows int) *buffer {
	b := reserve[driver.TensorMap](m, 1)
	m.fastConstant(wgmmaGroupedGEMM{}.family(), func(q *queue) {
		write(q, b.at, q.EncodeTensorMap(driver.TiledMatrix{Data: weights.address(), Rows: rows,
			RowBytes: weights.width * weights.format.Size(), Pitch: weights.rowBytes(), BoxRows: wgmmaBoxRows}))
	})
	return b
}
