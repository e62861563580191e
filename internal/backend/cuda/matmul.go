package cuda

import (
	"fmt"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

// A matmul multiplies one input by the matrices of one or more Linears, concatenated along their outputs.
type matmul struct {
	matmulShape
	live            func() driver.Address // returns the address of the step's row count
	x, weights, out view
	bias            *buffer
	// A kernel that cannot fuse the SwiGLU writes its sums to raw, and the swiGLU task then computes out.
	// Without a SwiGLU, raw is out.
	raw    view
	swiGLU *task
	choice *matmulChoice
}

// A matmulShape is everything that the choice of a kernel depends on.
type matmulShape struct {
	outputs, inputs, maxRows int // outputs counts both gate and up
	operands, result         arith.DType
	gated, biased            bool
}

func (s matmulShape) String() string {
	if s.gated {
		return fmt.Sprintf("gated matmul %d×%d", s.outputs, s.inputs)
	}
	return fmt.Sprintf("matmul %d×%d", s.outputs, s.inputs)
}

// chains returns the number of interleaved chains that make up each output. A chain advances by 16 inputs in about 20
// ns, whatever the GPU's load. That is too slow only for a matrix with few outputs and many inputs, such as a router.
func (s matmulShape) chains() int {
	if s.outputs <= 512 && s.inputs >= 2048 {
		return 4
	}
	return 1
}

type matmulChoice = choice[*matmul, matmulKernel]

// A matmulPlanner plans the dense matmuls whose weights are not quantized.
type matmulPlanner struct{ choices map[matmulShape]*matmulChoice }

func newMatmulPlanner() matmulPlanner { return matmulPlanner{map[matmulShape]*matmulChoice{}} }

func (mp *matmulPlanner) addStage(p *plan, s matmulStage) {
	m := newMatmul(p, s)
	t := &task{name: m.String(), kind: backend.MatmulKernel, cost: m.cost}
	p.add(s[0].In, t)
	if m.operands == arith.F32 {
		p.plain = true
		t.issue = m.plain(p)
		return
	}

	m.choice = mp.choices[m.matmulShape]
	if m.choice == nil {
		m.choice = &matmulChoice{baseline: matmulBaseline, candidates: matmulKernels, library: libraryMatmuls,
			buckets: buckets(m.maxRows), shape: m.matmulShape}
		mp.choices[m.matmulShape] = m.choice
	}
	m.choice.add(p, m)
	if m.maxRows >= minLibraryRows {
		p.need(matmulBaseline.kernel(m.ungated()))
	}
	t.matmul = m
	t.servedBy = func(rows int) string { return m.choice.at(rows).String() }
	t.issue = func(q *queue, rows int) { m.run(q, m.choice.at(rows), rows) }
}

// newMatmul plans a stage's weights and activations.
func newMatmul(p *plan, s matmulStage) *matmul {
	first := s[0]
	var matrices, biases []*graph.Weight
	outputs := 0
	lastUse := p.stage
	for _, op := range s {
		matrices = append(matrices, op.matrices()...)
		biases = append(biases, op.biases[:len(op.matrices())]...)
		outputs += op.weightRows()
		lastUse = max(lastUse, p.stages.lastUse[op.Out])
	}
	m := &matmul{x: p.as(first.In, p.operandType(first.Matrix)), weights: p.matrix(matrices...),
		bias: p.vector(biases...), live: func() driver.Address { return p.live(first.In) }}
	m.matmulShape = matmulShape{outputs: outputs, inputs: first.In.Width, maxRows: p.maxRows(first.In),
		operands: m.x.format, gated: first.swiGLU != nil, biased: m.bias != nil}

	if !m.gated || m.operands == arith.F32 || m.maxRows >= minLibraryRows {
		m.raw = p.activation(m.maxRows, outputs, arith.F32, p.stage, lastUse)
	}
	if m.gated {
		half := outputs / 2
		m.out = p.value(first.swiGLU.Out)
		m.swiGLU = swiGLUTask(p, first.In, m.raw.columns(0, half), m.raw.columns(half, half), m.out)
	} else {
		m.out = m.raw
		column := 0
		for _, op := range s {
			p.views[op.Out] = m.raw.columns(column, op.Out.Width)
			column += op.Out.Width
		}
	}
	m.result = m.out.format
	return m
}

func (m *matmul) run(q *queue, k matmulKernel, rows int) { k.launch(q, k.kernel(m), m, rows) }

func (m *matmul) prepareProbe(t *tuner, _ matmulKernel, rows int) []region {
	t.setRows(rows)
	t.fill(m.x, m.maxRows)
	return []region{{m.out, rows}}
}

// plain returns the launch of the FP32 kernel, which gives the CPU's bits and has no rivals.
func (m *matmul) plain(p *plan) func(*queue, int) {
	const outs, height = 64, 8
	spec := p.kernel("matmul_plain", "OUTS=%d ROWS=%d WEIGHT=%s", outs, height, m.weights.cType())
	return func(q *queue, rows int) {
		rowBlocks := ceilDiv(rows, height)
		q.launch(spec, driver.Grid{rowBlocks * ceilDiv(m.outputs, outs), 1},
			m.live(), rowBlocks, m.x, m.weights, m.bias, m.outputs, m.raw)
		if m.gated {
			m.swiGLU.issue(q, rows)
		}
	}
}

func (m *matmul) cost(size stepSize) (bytes, flops int) {
	bytes = m.outputs*m.weights.rowBytes() + size.rows*(m.x.rowBytes()+m.out.rowBytes())
	return bytes, 2 * size.rows * m.outputs * m.inputs
}

// ungated returns the matmul without its SwiGLU, as cuBLASLt computes it.
func (m *matmul) ungated() *matmul {
	bare := *m
	bare.gated = false
	bare.result = arith.F32
	bare.out = m.raw
	return &bare
}

func swiGLUTask(p *plan, like *graph.Value, gate, up, out view) *task {
	const columns = 1024
	spec := p.kernel("swiglu", "COLUMNS=%d OUT=%s", columns, out.cType())
	return &task{name: "swiglu", issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, ceilDiv(out.width, columns)}, p.live(like), gate, up, out.width, out)
	}}
}
