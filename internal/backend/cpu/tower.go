package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
)

// CompileTower loads a tower's weights and returns an encoder for it.
func CompileTower(p *graph.Program, limits backend.Limits, o Options) (backend.Encoder, error) {
	e, err := newExecutor(p, limits, o)
	if err != nil {
		return nil, err
	}
	e.slotFloats = limits.Context * p.Tower.SavedWidth
	for _, ops := range p.Segments() {
		e.segments = append(e.segments, e.bindAll(ops))
	}
	return e, nil
}

// savedHiddenFloats returns the size of the hidden states that patches keep between a tower's segments.
func savedHiddenFloats(p *graph.Program, limits backend.Limits) int {
	if p.Tower == nil {
		return 0
	}
	return p.Tower.SavedSlots * limits.Context * p.Tower.SavedWidth
}

// saved returns the hidden states in a slot, from the first patch of row r on. width is that of a row.
func (e *executor) saved(slot, r, width int) []float32 {
	return e.savedHidden[slot*e.slotFloats+e.slots.Rows[r].Index*width:]
}

// Encode implements backend.Encoder.
func (e *executor) Encode(s *graph.Slice) error {
	e.slots.LayOutSlice(s)
	e.run(e.segments[s.Segment])
	return nil
}

// towerStep is rowStep for the operations that only towers have.
func (e *executor) towerStep(op graph.Op) func(r int) {
	switch op := op.(type) {
	case *graph.PatchInput:
		return func(r int) { copy(e.row(op.Out, r), e.slots.Rows[r].Embedding) }
	case *graph.SaveHidden:
		return func(r int) { copy(e.saved(op.Slot, r, op.In.Width), e.row(op.In, r)) }
	case *graph.LoadHidden:
		return func(r int) { copy(e.row(op.Out, r), e.saved(op.Slot, r, op.Out.Width)) }
	case *graph.EmbeddingOutput:
		return func(r int) { copy(e.slots.Rows[r].Embedding, e.row(op.In, r)) }
	case *graph.GELU:
		return func(r int) { e.gelu(e.row(op.Out, r), e.row(op.In, r), op.Tanh) }
	}
	return nil
}

func (e *executor) gelu(out, in []float32, tanh bool) {
	if !tanh { // only the patch merger uses the exact form, so it needs no SIMD kernel
		for i, x := range in {
			out[i] = arith.GELU(x)
		}
		return
	}
	e.isa.Multiply(out, in, in)
	e.isa.Multiply(out, out, in)
	e.isa.Blend(out, arith.GELUCube, in, 1)
	e.isa.Sigmoid(out, out, arith.GELUScale, 1)
	e.isa.Multiply(out, out, in)
}
