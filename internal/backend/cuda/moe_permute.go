package cuda

import (
	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// maxPermutedBytes bounds the scratch memory of cuBLASLt's grouped GEMM, which all layers share. A step of 8,192 rows
// would otherwise need up to 1 GiB. Chunks of this size still give each SM several tiles.
var maxPermutedBytes = 128 << 20

// A moePermute gathers a launch's inputs into expert order for cuBLASLt, and scatters the results back. It serves all
// the layers of one shape. moe_permute.cuh describes the order.
type moePermute struct {
	permute, unpermute kernel.Spec
	// x and sums lie in the scratch memory, and have room for capacity assignments.
	x, sums  view
	capacity int
	// rowAssignments counts a row's assignments in all the launch's GEMMs.
	rowAssignments int
	// There is a group for each matrix of weights. table is a kernel.GEMMGroups, whose arrays lie in arrays.
	groups        int
	table, arrays *buffer
}

// A chunk is the assignments that one call of the library multiplies.
type chunk struct{ first, count int }

// planPermute returns nil, and plans no memory, unless the library can run the launch's largest bucket.
func (mp *moePlanner) planPermute(p *plan, g *groupedGEMM) *moePermute {
	if !p.card.GroupedBLAS || !g.routed || !g.suitsLibrary(g.maxRows) {
		return nil
	}
	const macros = "WARPS=%d GATED=%t"
	m := &moePermute{permute: p.kernel("moe_permute", macros, permuteWarps, g.gated),
		unpermute: p.kernel("moe_unpermute", macros, permuteWarps, g.gated),
		x:         view{stride: strideOf(g.maxInputs), format: g.operands}, sums: view{format: arith.F32}}
	for _, op := range g.gemms {
		matrices, _, _ := op.Matrix.Matrices()
		m.groups += matrices * len(op.matrices())
		m.rowAssignments += op.Assignments()
		m.sums.stride = max(m.sums.stride, strideOf(op.weightRows()))
	}
	assignmentBytes := m.x.rowBytes() + m.sums.rowBytes()
	m.capacity = min(g.maxRows*m.rowAssignments, maxPermutedBytes/assignmentBytes)
	m.x.buffer = p.grow(&mp.permuted, m.capacity*assignmentBytes)
	m.sums.buffer = m.x.buffer
	m.sums.offset = m.capacity * m.x.rowBytes()
	m.arrays = reserve[byte](&p.memory, groupArrays*m.arrayBytes())
	m.table = constant(&p.memory, 1, func() []kernel.GEMMGroups { return []kernel.GEMMGroups{m.groupTable()} })
	return m
}

// groupArrays counts the fields of a kernel.GEMMGroups.
const groupArrays = 9

// arrayBytes has room for an address for each group, and keeps every array aligned as an allocation is.
func (m *moePermute) arrayBytes() int { return ceilDiv(8*m.groups, 256) * 256 }

func (m *moePermute) groupTable() kernel.GEMMGroups {
	array := func(i int) driver.Address { return m.arrays.address() + driver.Address(i*m.arrayBytes()) }
	sizes := func(i int) kernel.Pointer[int32] { return kernel.Pointer[int32](array(i)) }
	addresses := func(i int) kernel.Pointer[uint64] { return kernel.Pointer[uint64](array(i)) }
	return kernel.GEMMGroups{Rows: sizes(0), Outputs: sizes(1), Inputs: sizes(2),
		WeightStride: sizes(3), XStride: sizes(4), SumStride: sizes(5),
		Weights: addresses(6), X: addresses(7), Sums: addresses(8)}
}

func (m *moePermute) shape() driver.GroupedShape {
	t := m.groupTable()
	return driver.GroupedShape{Groups: m.groups, Rows: driver.Address(t.Rows), Outputs: driver.Address(t.Outputs),
		Inputs: driver.Address(t.Inputs), WeightStride: driver.Address(t.WeightStride),
		XStride: driver.Address(t.XStride), OutStride: driver.Address(t.SumStride)}
}

func (m *moePermute) args() driver.MatmulArgs {
	t := m.groupTable()
	return driver.MatmulArgs{Out: driver.Address(t.Sums), X: driver.Address(t.X), Weights: driver.Address(t.Weights)}
}

// chunks cuts all the assignments that a bucket can have into equal parts. The last chunks are empty in a step with
// fewer rows, or if other ranks hold some of the experts.
func (m *moePermute) chunks(rows int) (all []chunk) {
	total := rows * m.rowAssignments
	size := ceilDiv(total, ceilDiv(total, m.capacity))
	for first := 0; first < total; first += size {
		all = append(all, chunk{first, min(size, total-first)})
	}
	return all
}

// libraryGraphBytes returns what the CUDA graphs take in addition, if the library serves every bucket that suits it.
// Each chunk is then a gather, a matmul and a scatter.
func (mp *moePlanner) libraryGraphBytes(card *driver.Device) int {
	nodes := 0
	for _, c := range mp.choices {
		g := c.layers[0]
		for _, rows := range c.buckets {
			if g.permute != nil && g.suitsLibrary(rows) {
				nodes += 3 * len(g.permute.chunks(rows)) * len(c.layers)
			}
		}
	}
	return nodes * max(card.GraphNodeBytes, estimatedNodeBytes)
}

// permuteWarps is the warps in a block of either kernel. Each warp moves one assignment.
const permuteWarps = 8

func (m *moePermute) gather(q *queue, g *groupedGEMM, c chunk) {
	q.launch(m.permute, driver.Grid{ceilDiv(c.count, permuteWarps), 1},
		g.live(), g.args, len(g.gemms), c.first, c.count, m.x, m.sums, m.table)
}

func (m *moePermute) scatter(q *queue, g *groupedGEMM, c chunk) {
	q.launch(m.unpermute, driver.Grid{ceilDiv(c.count, permuteWarps), 1},
		g.live(), g.args, len(g.gemms), c.first, c.count, m.sums)
}
