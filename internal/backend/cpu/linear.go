package cpu

import (
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// blockRows is the max number of rows in a task. Values from 66 to 258 measure the same speed.
const blockRows = 11 * kernel.MaxTileRows

// A linearStage multiplies one input by several matrices. A task multiplies one block of rows by one strip.
//
// With many rows, each thread owns some rows and multiplies them by all the strips. With few rows, each thread owns
// some strips.
type linearStage struct {
	e           *executor
	in          *graph.Value
	rounded     kernel.Inputs // unset if no matrix takes BF16 inputs
	strips      []strip
	firstStrips []int // by thread
	anchors     []*anchor
	next        *linearStage // the next linear stage of the pass, or nil

	// prepare sets these for each step.
	blocks   int
	runs     int // counts the calls of prepare
	ownsRows bool
}

func (e *executor) newLinear(ops []graph.Op) *linearStage {
	s := &linearStage{e: e}
	var matrices []strip
	for _, op := range ops {
		op := op.(*graph.Linear)
		s.in = op.In
		if e.limits.RoundsInputsOf(op.Matrix) && !s.rounded.BF16 {
			s.rounded = e.addRounding(op.In)
		}
		e.needInt8(op.Matrix)
		anchor := e.anchors.of[op]
		if anchor != nil {
			s.anchors = append(s.anchors, anchor)
			e.needScratch(op.In.Width, 0)
		}
		matrix := strip{weights: e.matrices[op.Matrix], bias: e.vectors[op.Bias], out: e.values[op.Out.ID],
			anchor: anchor, rounds: e.limits.RoundsInputsOf(op.Matrix)}
		if op.Trimmed {
			matrices = append(matrices, matrix.cutBands(graph.BandTokens(op.Out.Width)/kernel.Width)...)
		} else {
			matrices = append(matrices, matrix)
		}
	}
	s.strips, s.firstStrips = e.cutStrips(matrices)
	if e.lastLinear != nil {
		e.lastLinear.next = s
	}
	e.lastLinear = s
	return s
}

func (s *linearStage) prepare() int {
	for _, a := range s.anchors {
		a.resetIfNotFinite()
	}
	rows := s.e.rows(s.in)
	threads := len(s.e.pool.workers)
	s.runs++
	s.blocks = ceilDiv(rows, blockRows)
	s.ownsRows = s.e.ownsRows(rows)
	if s.ownsRows {
		s.blocks = ceilDiv(s.blocks, threads) * threads
	}
	return s.blocks * len(s.strips)
}

func (s *linearStage) hasOwners() bool { return true }

func (s *linearStage) firstTask(thread int) int {
	if s.ownsRows {
		return thread * s.blocks / len(s.e.pool.workers) * len(s.strips)
	}
	return s.firstStrips[thread] * s.blocks
}

// locate returns a task's strip and block. Consecutive tasks multiply all of one owner's blocks by the same strip, so
// that the strip's weights are read from memory once.
func (s *linearStage) locate(task int) (*strip, int) {
	ownBlocks := s.blocks
	if s.ownsRows {
		ownBlocks /= len(s.e.pool.workers)
	}
	ownTasks := ownBlocks * len(s.strips)
	owner, own := task/ownTasks, task%ownTasks
	return &s.strips[own/ownBlocks], owner*ownBlocks + own%ownBlocks
}

// upcoming returns the weights that a thread will read first in the next linear stage, or nil if there are none to
// prefetch.
func (s *linearStage) upcoming(thread int) []byte {
	if s.ownsRows || s.next == nil || s.next.firstStrips[thread] == len(s.next.strips) {
		return nil
	}
	weights := s.next.strips[s.next.firstStrips[thread]].weights.Data
	return weights[:min(len(weights), upcomingBytes)]
}

func (s *linearStage) run(w *worker, task int) {
	strip, block := s.locate(task)
	w.upcoming = s.upcoming(w.thread)
	if strip.band&s.e.slots.SkipVocab != 0 {
		return
	}
	isa := s.e.isa
	rows := s.e.rows(s.in)
	from := block * rows / s.blocks
	to := (block + 1) * rows / s.blocks
	x := s.e.values[s.in.ID].Slice(from, to)
	out := strip.out.Slice(from, to)
	outputs := strip.weights.Len() * kernel.Width
	var active *anchor
	if s.e.anchors.active {
		active = strip.anchor
	}
	if strip.weights.Scheme.Int8Inputs {
		// A thread's next strip usually belongs to the same matrix, and so reuses the quantized inputs.
		if key := (int8Key{s, active, s.runs, block}); w.int8.key != key {
			w.quantizeInputs(isa, x, s.in.Width, key)
		}
		isa.LinearW4A8(out, w.int8.data, strip.weights)
		for r := 0; active != nil && r < out.N; r++ {
			isa.Blend(out.Row(r, outputs), 1, active.out[strip.first:], w.int8.anchorFactors[r])
		}
	} else {
		inputs := kernel.Inputs{Rows: x}
		if strip.rounds {
			inputs = s.rounded.Slice(from, to)
		}
		w.linear(isa, out, inputs, strip.weights)
		if active != nil && to == rows {
			active.update(isa, x, out, strip.first, outputs)
		}
	}
	for r := 0; len(strip.bias) > 0 && r < out.N; r++ {
		biased := out.Row(r, len(strip.bias))
		isa.Add(biased, biased, strip.bias)
	}
}

// needWidened gives each worker the scratch that a matmul with the given panels needs.
func (e *executor) needWidened(weights kernel.Panels) {
	if !weights.Scheme.Quantized() || weights.Scheme.Int8Inputs {
		return
	}
	for _, w := range e.pool.workers {
		if size := weights.WidenedBytes(); len(w.widened) < size {
			w.widened = make([]byte, size)
		}
	}
}

// linear multiplies by a checkpoint's weights, whether or not they are quantized.
func (w *worker) linear(isa kernel.ISA, dst kernel.Rows, x kernel.Inputs, weights kernel.Panels) {
	if weights.Scheme.Quantized() {
		isa.LinearQuantized(dst, x, weights, w.widened)
	} else {
		isa.Linear(dst, x, weights)
	}
}
