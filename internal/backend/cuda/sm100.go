package cuda

import (
	"fmt"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// This file has the candidates that Triton generates from tools/triton_kernels. They use the B200's tcgen05
// instructions, and give the bits of the mma.sync kernels.
//
// Each of them waits for the previous kernel before it does anything else, so its launch may overlap that kernel. None
// releases the next kernel early. That kernel therefore starts once every block has ended and freed its tensor memory.

// A tritonLaunch is the grid and the arguments of a Triton kernel.
type tritonLaunch struct {
	blocks int
	args   []any
}

// newTritonLaunch appends the two pointers that Triton adds to every kernel. They are for scratch memory, and the
// generator refuses a kernel that needs any.
func newTritonLaunch(blocks int, args ...any) tritonLaunch {
	return tritonLaunch{blocks, append(args, driver.Address(0), driver.Address(0))}
}

func (l tritonLaunch) issue(q *queue, spec kernel.Spec) {
	q.launch(spec, driver.Grid{l.blocks, 1}, l.args...)
}

// runsTriton reports whether a variant was generated, and runs on the card.
func runsTriton(card *driver.Device, spec kernel.Spec) bool {
	if card.Capability != kernel.TritonCapability {
		return false
	}
	generated, exists := kernel.FindTriton(spec)
	return exists && generated.Shared <= card.SharedBytes
}

// tritonGroupedGEMM is grouped_gemm.py, with tiles of the given number of assignments.
type tritonGroupedGEMM int

// tritonWeightRows is WEIGHT_ROWS in grouped_gemm.py.
const tritonWeightRows = 128

func (k tritonGroupedGEMM) family() string { return "tcgen05 grouped GEMM" }
func (k tritonGroupedGEMM) String() string {
	return fmt.Sprintf("tcgen05 %d×%d tiles", tritonWeightRows, int(k))
}
func (k tritonGroupedGEMM) tileHeight() int { return int(k) }
func (k tritonGroupedGEMM) cost() float64   { return tileCost(tritonWeightRows, int(k)) }

// supports wants tiles that are on average more than a quarter full. It leaves to the twin the buckets in which a GEMM
// adds up its own experts, and the outputs that cannot be stored four at a time.
func (k tritonGroupedGEMM) supports(card *driver.Device, g *groupedGEMM, rows int) bool {
	if !g.plain16() && !g.blockFP8() || !g.usualEpilogue() {
		return false
	}
	if g.operands != arith.BF16 || rows <= maxExpertSumRows || !runsTriton(card, k.kernel(g)) {
		return false
	}
	for _, op := range g.gemms {
		if _, outputs, _ := op.Matrix.Matrices(); outputs%4 != 0 {
			return false
		}
	}
	return 4*rows*g.assignments > int(k)*g.experts
}

func (k tritonGroupedGEMM) kernel(g *groupedGEMM) kernel.Spec {
	return kernel.Spec{Name: "triton_grouped_gemm",
		Macros: fmt.Sprintf("SCALE_BLOCK=%d GATED=%d HEIGHT=%d", g.scaleBlock, flag(g.gated), int(k))}
}

func (k tritonGroupedGEMM) arguments(g *groupedGEMM, rows int) tritonLaunch {
	blocks := 0
	for _, op := range g.gemms {
		blocks += ceilDiv(op.weightRows(), tritonWeightRows) * op.maxTiles(rows, int(k))
	}
	return newTritonLaunch(blocks, g.live(), g.args.address(), len(g.gemms))
}

func (k tritonGroupedGEMM) launch(q *queue, spec kernel.Spec, g *groupedGEMM, rows int) {
	k.arguments(g, rows).issue(q, spec)
}

// tritonAttention is attention.py.
type tritonAttention struct{}

func (k tritonAttention) family() string { return "tcgen05 attention" }
func (k tritonAttention) String() string {
	return fmt.Sprintf("tcgen05 %d-query tiles", k.tileHeight())
}
func (k tritonAttention) tileHeight() int { return 128 }
func (k tritonAttention) cost() float64   { return 1 / float64(k.tileHeight()) }

// residentBlocks is one for each SM, because a block has all its registers.
func (k tritonAttention) residentBlocks(card *driver.Device, _ attentionShape) int { return card.SMs }

func (k tritonAttention) supports(card *driver.Device, a *attentionLaunch, _ int) bool {
	dense := !a.Sparse && !a.Latent && !a.NonCausal && a.shards == 1 && a.ValueDim == a.HeadDim
	if !dense || a.HasSinks || a.Bidirectional {
		return false
	}
	return a.list == prefillTiles && a.cache.format == arith.BF16 && runsTriton(card, k.kernel(a))
}

func (k tritonAttention) kernel(a *attentionLaunch) kernel.Spec {
	return kernel.Spec{Name: "triton_paged_attention",
		Macros: fmt.Sprintf("DIM=%d HEIGHT=%d", a.HeadDim, k.tileHeight())}
}

func (k tritonAttention) arguments(a *attentionLaunch, _ int) tritonLaunch {
	return newTritonLaunch(k.residentBlocks(a.card, a.attentionShape), a.step.address(), a.group.work.address(), a.list,
		a.queries.address(), a.queries.stride, a.cache.address(), a.cache.stride, a.tableAt,
		a.KVHeads, a.GroupSize(), a.Window, a.log2Scale(),
		a.group.partials.address(), a.out.address(), a.out.stride, int(a.out.format))
}

func (k tritonAttention) launch(q *queue, spec kernel.Spec, a *attentionLaunch, rows int) {
	k.arguments(a, rows).issue(q, spec)
}
