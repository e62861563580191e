package cpu

import (
	"cmp"

	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

const (
	// leastStripBytes is the size of the last strips, which bounds how long one thread waits for another.
	leastStripBytes = 128 << 10
	// blockRows is the most rows in a task. From 66 to 258 measure alike.
	blockRows = 11 * kernel.MostTileRows
)

// A linearStage multiplies one input by several matrices. A task is one strip by one block of rows.
type linearStage struct {
	e            *executor
	in           *graph.Value
	rounded      kernel.Inputs // unset if no matrix takes BF16 inputs
	strips       []strip
	anchors      []*anchor
	blocks, runs int
}

// A strip is a few consecutive panels of a matrix.
type strip struct {
	weights kernel.Panels
	bias    []float32
	first   int         // column
	out     kernel.Rows // from that column
	band    graph.Bands // that it lies in, if it is trimmed
	anchor  *anchor     // may be nil
}

// newLinear cuts long strips first, since those stream best, and ever shorter ones after them, so
// that the threads finish together.
func (e *executor) newLinear(ops []graph.Op) *linearStage {
	s, left := &linearStage{e: e}, 0
	for _, op := range ops {
		left += len(e.matrices[op.(*graph.Linear).Matrix].Data)
	}
	for _, op := range ops {
		op := op.(*graph.Linear)
		s.in = op.In
		if e.limits.RoundsInputs(op.Matrix.Format) && !s.rounded.BF16 {
			s.rounded = e.addRounding(op.In)
		}
		matrix, bias, anchor := e.matrices[op.Matrix], e.vectors[op.Bias], e.anchors.of[cmp.Or(op.Exact, op)]
		band := graph.BandTokens(op.Out.Width) / kernel.Width
		if e.needInt8(op.Matrix); anchor != nil {
			s.anchors = append(s.anchors, anchor)
			e.needScratch(op.In.Width, 0)
		}
		for from, to := 0, 0; from < matrix.Len(); from = to {
			bytes := left / (2 * len(e.pool.workers))
			panels, streams := max(1, max(leastStripBytes, bytes)/matrix.PanelBytes()), 4
			if matrix.Format == arith.Q4 {
				streams = e.isa.Q4Streams()
				panels = max(streams, max(leastStripBytes/4, bytes)/matrix.PanelBytes())
			}
			if panels > streams {
				panels -= panels % streams // one row takes so many at once
			}
			var in graph.Bands
			if to = min(from+panels, matrix.Len()); op.Trimmed {
				to, in = min(to, (from/band+1)*band), 1<<(from/band)
			}
			left -= (to - from) * matrix.PanelBytes()
			s.strips = append(s.strips, strip{
				weights: matrix.Slice(from, to),
				bias:    bias[min(from*kernel.Width, len(bias)):min(to*kernel.Width, len(bias))],
				first:   from * kernel.Width,
				out:     e.values[op.Out.ID].Right(from * kernel.Width),
				band:    in,
				anchor:  anchor,
			})
		}
	}
	return s
}

func (s *linearStage) prepare() int {
	for _, a := range s.anchors {
		a.mend()
	}
	s.blocks, s.runs = ceilDiv(s.e.rows(s.in), blockRows), s.runs+1
	return s.blocks * len(s.strips)
}

func (s *linearStage) run(w *worker, task int) {
	strip, block, rows := &s.strips[task/s.blocks], task%s.blocks, s.e.rows(s.in)
	if strip.band&s.e.slots.Skip != 0 {
		return
	}
	from, to := block*rows/s.blocks, (block+1)*rows/s.blocks
	isa, out, x, outputs := s.e.isa, strip.out.Slice(from, to), s.e.values[s.in.ID].Slice(from, to), strip.weights.Len()*kernel.Width
	var anchor *anchor
	if s.e.anchors.active {
		anchor = strip.anchor
	}
	if strip.weights.Format == arith.Q4 {
		// A thread's next strip is usually of the same matrix, and needs the same inputs.
		if key := (int8Key{s, anchor, s.runs, block}); w.int8.key != key {
			w.roundInt8(isa, x, s.in.Width, key)
		}
		isa.LinearQ4(out, w.int8.data, strip.weights)
		for r := 0; anchor != nil && r < out.N; r++ {
			isa.Blend(out.Row(r, outputs), 1, anchor.out[strip.first:], w.int8.shares[r])
		}
	} else {
		inputs := kernel.Inputs{Rows: x}
		if s.e.limits.RoundsInputs(strip.weights.Format) {
			inputs = s.rounded.Slice(from, to)
		}
		isa.Linear(out, inputs, strip.weights)
		if anchor != nil && to == rows {
			anchor.take(isa, x, out, strip.first, outputs)
		}
	}
	for r := 0; len(strip.bias) > 0 && r < out.N; r++ {
		biased := out.Row(r, len(strip.bias))
		isa.Add(biased, biased, strip.bias)
	}
}
