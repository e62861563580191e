package cuda

import (
	"fmt"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

type matmulKernel interface{ candidate[*matmul] }

// matmulKernels are the candidates for a dense 16-bit matmul. The first tilings spread the weights over every SM,
// which suits a few rows. The last ones load the least for each multiply-add.
var matmulKernels = []matmulKernel{
	matmulTiling{16, 8, 1, 1, 256, 4},
	matmulTiling{16, 8, 1, 1, 512, 6},
	matmulTiling{16, 16, 1, 2, 512, 5},
	matmulTiling{16, 16, 1, 2, 128, 6},
	matmulTiling{32, 16, 2, 2, 128, 4},
	matmulTiling{64, 16, 4, 1, 64, 5},
	matmulTiling{32, 32, 2, 2, 128, 4},
	matmulTiling{64, 32, 2, 2, 64, 5},
	matmulTiling{32, 64, 2, 2, 128, 4},
	matmulBaseline,
	matmulTiling{128, 64, 2, 2, 64, 4},
	matmulTiling{128, 128, 2, 2, 64, 3},
	matmulTiling{256, 128, 4, 2, 64, 3},
	matmulTiling{256, 128, 4, 2, 64, 2},
}

var matmulBaseline matmulKernel = matmulTiling{64, 64, 2, 2, 64, 4}

// A matmulTiling divides a matmul among blocks and warps. matmul.cu explains the numbers.
type matmulTiling struct{ outs, rows, outWarps, rowWarps, depth, stages int }

func (t matmulTiling) String() string { return fmt.Sprintf("%d×%d tiles", t.outs, t.rows) }

// supports allows a pipeline of two stages only on a card that has no room for three, such as the RTX PRO 6000.
func (t matmulTiling) supports(card *driver.Device, m *matmul, rows int) bool {
	room := card.SharedBytes / (2 * (t.outs + t.rows) * t.depth) // in stages
	if t.stages == 2 && room > 2 {
		return false
	}
	// The deepest pipelines are for a matrix that keeps only a few SMs busy. Large tiles have no registers for chains.
	if m.chains() == 1 && t.depth > 256 || m.chains() > 1 && t.outs*t.rows > 64*64 {
		return false
	}
	fits := m.weights.stride%t.depth == 0 && t.stages <= room
	return fits && 4*t.rows >= min(rows, 256) && t.rows < max(2*rows, 17)
}

func (t matmulTiling) kernel(m *matmul) kernel.Spec {
	const macros = "OUTS=%d ROWS=%d OUT_WARPS=%d ROW_WARPS=%d DEPTH=%d STAGES=%d " +
		"STRIDE=%d WEIGHT=%s OUT=%s GATED=%t CHAINS=%d"
	return kernel.Spec{Name: "matmul", Macros: fmt.Sprintf(macros, t.outs, t.rows, t.outWarps, t.rowWarps, t.depth,
		t.stages, strideOf(m.inputs), cType(m.operands), cType(m.result), m.gated, m.chains())}
}

func (t matmulTiling) launch(q *queue, spec kernel.Spec, m *matmul, rows int) {
	rowBlocks := ceilDiv(rows, t.rows)
	q.launch(spec, driver.Grid{rowBlocks * ceilDiv(m.outputs, t.outs), 1},
		m.live(), rowBlocks, m.x.address(), m.weights.address(), m.bias, m.out.width, m.out)
}

func (t matmulTiling) cost() float64 { return tileCost(t.outs, t.rows) }

// tileCost returns the operands loaded for each multiply-add in a GEMM tile.
func tileCost(outs, rows int) float64 { return float64(outs+rows) / float64(outs*rows) }
