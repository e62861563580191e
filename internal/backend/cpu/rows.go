package cpu

import (
	"fmt"

	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// A rowStage takes each row through several operations while that row is in the nearest cache.
type rowStage struct {
	e           *executor
	like        *graph.Value // has this stage's rows
	steps       []func(r int)
	rowsPerTask int
}

// rowStage returns the last stage if it works on the same rows as v, and otherwise starts one.
func (e *executor) rowStage(v *graph.Value) *rowStage {
	if n := len(e.stages); n > 0 {
		if last, ok := e.stages[n-1].(*rowStage); ok && last.like.Selected == v.Selected {
			return last
		}
	}
	s := &rowStage{e: e, like: v}
	e.stages = append(e.stages, s)
	return s
}

func (s *rowStage) prepare() int {
	// Neighbouring tokens share the cache lines of a page, so they had better share a thread.
	rows := s.e.rows(s.like)
	s.rowsPerTask = min(max(1, rows/len(s.e.pool.workers)), graph.PageTokens)
	return ceilDiv(rows, s.rowsPerTask)
}

func (s *rowStage) run(_ *worker, task int) {
	for r := task * s.rowsPerTask; r < min((task+1)*s.rowsPerTask, s.e.rows(s.like)); r++ {
		for _, step := range s.steps {
			step(r)
		}
	}
}

// rowStep returns the function that computes one row of op.
func (e *executor) rowStep(op graph.Op) func(r int) {
	switch op := op.(type) {
	case *graph.Embed:
		table := e.matrices[op.Table]
		return func(r int) {
			if row := &e.slots.Rows[r]; row.Embedding != nil {
				copy(e.row(op.Out, r), row.Embedding)
			} else {
				table.Output(e.row(op.Out, r), int(row.Token))
			}
		}
	case *graph.Norm:
		scale := e.vectors[op.Scale]
		return func(r int) {
			in, out := e.row(op.In, r), e.row(op.Out, r)
			for at := 0; at < len(in); at += len(scale) {
				e.isa.Norm(out[at:], in[at:at+len(scale)], scale, op.Eps)
			}
		}
	case *graph.Add:
		return func(r int) { e.isa.Add(e.row(op.Out, r), e.row(op.A, r), e.row(op.B, r)) }
	case *graph.SwiGLU:
		return func(r int) { e.isa.SwiGLU(e.row(op.Out, r), e.row(op.Gate, r), e.row(op.Up, r)) }
	case *graph.Rotary:
		return e.rotary(op)
	case *graph.Select:
		return func(r int) { copy(e.row(op.Out, r), e.row(op.In, e.slots.Outputs[r])) }
	default:
		panic(fmt.Sprintf("cpu: unknown operation %T", op))
	}
}

// rotary computes a row's angles at the first use of a Rope. Later layers find them ready.
func (e *executor) rotary(op *graph.Rotary) func(r int) {
	n := len(op.Rope.Freqs)
	angles, ready := e.angles[op.Rope]
	if !ready {
		angles = kernel.Rows{Data: make([]float32, e.limits.Rows*2*n), Stride: 2 * n}
		e.angles[op.Rope] = angles
	}
	return func(r int) {
		cos, sin := angles.Row(r, n), angles.Right(n).Row(r, n)
		if !ready {
			op.Rope.Angles(cos, sin, e.slots.Rows[r].Position)
		}
		out := e.row(op.Out, r)
		copy(out, e.row(op.In, r))
		for at := 0; at < len(out); at += op.Rope.HeadDim {
			e.isa.Rotate(out[at:][:n], out[at+n:][:n], cos, sin)
		}
	}
}
