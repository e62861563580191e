package cpu

import (
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

var (
	// stripBytes is the size of the weights that a task keeps in its core's cache while rows pass by.
	stripBytes = 128 << 10
	// blockRows is the most rows in a task, which bounds how long one thread waits for another.
	blockRows = 22 * kernel.TileRows
)

// A linearStage multiplies one input by several matrices. A task is one strip by one block of rows.
type linearStage struct {
	e      *executor
	in     *graph.Value
	strips []strip
	blocks int
}

// A strip is a few consecutive panels of a matrix.
type strip struct {
	weights kernel.Panels
	bias    []float32
	out     kernel.Rows // from the strip's first column
}

func (e *executor) newLinear(ops []graph.Op) *linearStage {
	s := &linearStage{e: e}
	for _, op := range ops {
		op := op.(*graph.Linear)
		s.in = op.In
		matrix, bias := e.matrices[op.Matrix], e.vectors[op.Bias]
		step := 4 * max(1, stripBytes/(4*matrix.PanelBytes())) // one row takes four panels at once
		for from := 0; from < matrix.Len(); from += step {
			to := min(from+step, matrix.Len())
			s.strips = append(s.strips, strip{
				weights: matrix.Slice(from, to),
				bias:    bias[min(from*kernel.Width, len(bias)):min(to*kernel.Width, len(bias))],
				out:     e.values[op.Out.ID].Right(from * kernel.Width),
			})
		}
	}
	return s
}

func (s *linearStage) prepare() int {
	s.blocks = ceilDiv(s.e.rows(s.in), blockRows)
	return s.blocks * len(s.strips)
}

func (s *linearStage) run(_ *worker, task int) {
	strip, block, rows := &s.strips[task%len(s.strips)], task/len(s.strips), s.e.rows(s.in)
	from, to := block*rows/s.blocks, (block+1)*rows/s.blocks
	s.e.isa.Linear(strip.out.Slice(from, to), s.e.values[s.in.ID].Slice(from, to), strip.weights)
	if len(strip.bias) > 0 {
		for r := from; r < to; r++ {
			out := strip.out.Row(r, len(strip.bias))
			s.e.isa.Add(out, out, strip.bias)
		}
	}
}
