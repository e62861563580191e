package ref

import (
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
)

// CompileTower reads a tower's weights and returns an encoder for it.
func CompileTower(p *graph.Program, limits backend.Limits) (backend.Encoder, error) {
	compiled, err := Compile(p, limits)
	if err != nil {
		return nil, err
	}
	e := compiled.(*executor)
	for range p.Tower.SavedSlots {
		e.savedHidden = append(e.savedHidden, make([]float32, limits.Context*p.Tower.SavedWidth))
	}
	return e, nil
}

// Encode implements backend.Encoder.
func (e *executor) Encode(s *graph.Slice) error {
	e.slots.LayOutSlice(s)
	for _, op := range e.program.Segment(s.Segment) {
		if _, out := op.Operands(); out != nil {
			e.run(op)
			continue
		}
		for r, row := range e.slots.Rows {
			switch op := op.(type) {
			case *graph.SaveHidden:
				copy(e.savedHidden[op.Slot][row.Index*op.In.Width:], e.in(op.In, r))
			case *graph.WriteKV:
				e.store(op.Cache, row, slices.Concat(e.in(op.K, r), e.in(op.V, r)))
			case *graph.EmbeddingOutput:
				copy(row.Embedding, e.in(op.In, r))
			}
		}
	}
	return nil
}

func gelu(op *graph.GELU, out, in []float32) {
	for i, x := range in {
		if op.Tanh {
			out[i] = arith.TanhGELU(x)
		} else {
			out[i] = arith.GELU(x)
		}
	}
}
