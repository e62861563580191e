package cpu

import (
	"slices"

	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// This file is the CPU's MoE kernel: a grouped GEMM over the experts that a step's rows chose.

// A grouping sorts a step's MoE assignments by expert, so that each expert's matrix is read once. It also serves a
// GroupedLinear that has no router, such as MLA's matrices for each head.
type grouping struct {
	assignments []assignment
	ends        []int // by matrix: the end of its range in assignments
	batches     []expertBatch
}

// An assignment sends a row to one expert. choice is the expert's position among those that the row chose.
type assignment struct{ row, choice int }

// An expertBatch is at most blockRows assignments to one matrix.
type expertBatch struct {
	matrix      int
	assignments []assignment
}

// sort fills batches by a counting sort. matrixOf returns a negative number for an expert that is on another rank.
func (g *grouping) sort(rows, choices int, matrixOf func(assignment) int) {
	clear(g.ends)
	for n := range rows * choices {
		if matrix := matrixOf(assignment{n / choices, n % choices}); matrix >= 0 {
			g.ends[matrix]++
		}
	}
	g.batches = g.batches[:0]
	start := 0
	for matrix, count := range g.ends {
		parts := ceilDiv(count, blockRows)
		for i := range parts {
			part := g.assignments[start+i*count/parts : start+(i+1)*count/parts]
			g.batches = append(g.batches, expertBatch{matrix, part})
		}
		g.ends[matrix] = start
		start += count
	}
	for n := range rows * choices {
		a := assignment{n / choices, n % choices}
		if matrix := matrixOf(a); matrix >= 0 {
			g.assignments[g.ends[matrix]] = a
			g.ends[matrix]++
		}
	}
	// The largest batches go first, so that the threads finish together.
	slices.SortFunc(g.batches, func(a, b expertBatch) int { return len(b.assignments) - len(a.assignments) })
}

// A groupedStage computes GroupedLinear operations that have the same input, shape and dtype, such as the experts' gate
// and up projections. A task multiplies one expertBatch by one strip of its expert's matrix, for each operation.
type groupedStage struct {
	e       *executor
	ops     []*graph.GroupedLinear
	experts []kernel.Panels
	biases  [][]float32 // nil for an operation that has none
	*grouping
	sorts  bool // this is the first stage to use the grouping, so it must sort
	strips int  // for each batch, in this step
}

// groupedPanels is the max number of panels that are multiplied at once. It bounds the size of the scratch.
const groupedPanels = 64

func (e *executor) newGrouped(ops []graph.Op) *groupedStage {
	s := &groupedStage{e: e}
	for _, op := range ops {
		op := op.(*graph.GroupedLinear)
		s.ops = append(s.ops, op)
		s.experts = append(s.experts, e.matrices[op.Matrix])
		s.biases = append(s.biases, e.vectors[op.Bias])
		e.needInt8(op.Matrix)
	}
	op := s.ops[0]
	matrices, _, inputs := op.Matrix.Matrices()
	s.grouping = e.groupings[op.Router]
	if op.Router == nil || s.grouping == nil {
		maxAssignments := max(e.limits.Rows, e.limits.Outputs) * op.Assignments()
		s.grouping = &grouping{
			assignments: make([]assignment, maxAssignments),
			ends:        make([]int, matrices),
			batches:     make([]expertBatch, 0, matrices+maxAssignments/blockRows),
		}
		s.sorts = true
		e.groupings[op.Router] = s.grouping
	}
	e.needScratch(blockRows*(stride(inputs)+stride(groupedPanels*kernel.Width)), 0)
	return s
}

func (s *groupedStage) prepare() int {
	op := s.ops[0]
	if s.sorts {
		s.sort(s.e.rows(op.In), op.Assignments(), func(a assignment) int {
			if op.Router == nil {
				return a.choice
			}
			return int(s.e.row(op.Router.Out, a.row)[op.Router.TopK+a.choice])
		})
	}
	// A strip has at least four panels, because a single row needs four at once to use the memory's bandwidth.
	s.strips = min(ceilDiv(8*len(s.e.pool.workers), max(len(s.batches), 1)),
		ceilDiv(op.Matrix.Shape[1], 4*kernel.Width))
	return s.strips * len(s.batches)
}

func (s *groupedStage) run(w *worker, task int) {
	b := s.batches[task/s.strips]
	strip := task % s.strips
	first := s.ops[0]
	_, outputs, inputs := first.Matrix.Matrices()
	scratch := scratchArena(w.scratch)
	x := s.e.inputsOf(&scratch, len(b.assignments), first.Matrix)
	out := scratch.rows(len(b.assignments), groupedPanels*kernel.Width)
	for i, a := range b.assignments {
		s.e.isa.SetInputs(x, i, s.e.row(first.In, a.row)[a.choice*first.InputStride():][:inputs])
	}
	int8Inputs := s.experts[0].Scheme.Int8Inputs
	if int8Inputs {
		w.quantizeInputs(s.e.isa, x.Rows, inputs, int8Key{})
	}

	panels := ceilDiv(outputs, kernel.Width)
	quads := ceilDiv(panels, 4)
	end := min((strip+1)*quads/s.strips*4, panels)
	for n, op := range s.ops {
		for from := strip * quads / s.strips * 4; from < end; from += groupedPanels {
			to := min(from+groupedPanels, end)
			weights := s.experts[n].Slice(b.matrix*panels+from, b.matrix*panels+to)
			if int8Inputs {
				s.e.isa.LinearW4A8(out, w.int8.data, weights)
			} else {
				w.linear(s.e.isa, out, x, weights)
			}
			for i, a := range b.assignments {
				dst := s.e.row(op.Out, a.row)[a.choice*outputs:][from*kernel.Width : min(to*kernel.Width, outputs)]
				if s.biases[n] == nil {
					copy(dst, out.Data[i*out.Stride:])
				} else {
					s.e.isa.Add(dst, out.Data[i*out.Stride:], s.biases[n][b.matrix*outputs+from*kernel.Width:])
				}
			}
		}
	}
}
