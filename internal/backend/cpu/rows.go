package cpu

import (
	"cmp"
	"fmt"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// A rowStage runs fused row-wise operations. It takes each row through all of its steps while that row is in the L1
// cache.
type rowStage struct {
	e           *executor
	like        *graph.Value // any value that has the rows of this stage
	steps       []func(r int)
	rowsPerTask int
}

// addRowStep appends a step to the last stage if that is a rowStage on the same rows as v. Otherwise it starts a new
// stage.
func (e *executor) addRowStep(v *graph.Value, step func(r int)) {
	if last, ok := e.stages[len(e.stages)-1].(*rowStage); ok && last.like.OutputRowsOnly == v.OutputRowsOnly {
		last.steps = append(last.steps, step)
	} else {
		e.stages = append(e.stages, &rowStage{e: e, like: v, steps: []func(int){step}})
	}
}

func (s *rowStage) prepare() int {
	// Neighbouring tokens write to the same cache lines of a KV cache page, so one task takes them together.
	rows := s.e.rows(s.like)
	s.rowsPerTask = min(max(1, rows/len(s.e.pool.workers)), graph.PageTokens)
	return ceilDiv(rows, s.rowsPerTask)
}

func (s *rowStage) hasOwners() bool { return s.e.ownsRows(s.e.rows(s.like)) }

func (s *rowStage) firstTask(thread int) int {
	firstRow := thread * s.e.rows(s.like) / len(s.e.pool.workers)
	return (firstRow + s.rowsPerTask/2) / s.rowsPerTask
}

func (s *rowStage) run(_ *worker, task int) {
	for r := task * s.rowsPerTask; r < min((task+1)*s.rowsPerTask, s.e.rows(s.like)); r++ {
		for _, step := range s.steps {
			step(r)
		}
	}
}

// rowEnv implements graph.RowEnv with the SIMD kernels.
type rowEnv struct {
	kernel.ISA
	e *executor
}

func (env *rowEnv) Row(v *graph.Value, r int) []float32 { return env.e.row(v, r) }

func (env *rowEnv) Vector(w *graph.Weight) []float32 { return env.e.vectors[w] }

func (env *rowEnv) Index(r int) int { return env.e.slots.Rows[r].Index }

func (env *rowEnv) RowsBefore(r int) int { return env.e.slots.Rows[r].Before }

func (env *rowEnv) Entry(dst []float32, table *graph.Weight, token int32) {
	env.e.matrices[table].Output(dst, int(token))
}

func (env *rowEnv) Images(r int) graph.ImageSpans { return env.e.slots.Rows[r].Images }

func (env *rowEnv) Embedding(r int) []float32 { return env.e.slots.Rows[r].Embedding }

func (env *rowEnv) Experts(r int) []uint16 { return env.e.slots.Experts(r) }

// rowStep returns the function that computes one row of op.
func (e *executor) rowStep(op graph.Op) func(r int) {
	switch op := op.(type) {
	case graph.RowOp:
		return op.RowFunc(&rowEnv{ISA: e.isa, e: e})
	case *graph.Embed:
		table := e.matrices[op.Table]
		return func(r int) {
			row := &e.slots.Rows[r]
			out := e.row(op.Out, r)
			given := row.Embedding != nil && !op.TokensOnly
			switch at := int(row.Token) - op.First; {
			case op.ZeroFirstToken && row.Index == 0:
				clear(out)
			case given && op.First == 0:
				copy(out, row.Embedding)
			case !given && at >= 0 && at < op.Table.Shape[0]:
				table.Output(out, at)
			default:
				clear(out)
			}
		}
	case *graph.LoadDraftHidden:
		return func(r int) { copy(e.row(op.Out, r), e.slots.Hidden(r)[op.First:]) }
	case *graph.NGram:
		return e.ngram(op)
	case *graph.Norm:
		return e.norm(op)
	case *graph.SwiGLU:
		if op.Alpha != 0 {
			return func(r int) { e.swiGLUWithAlpha(op, e.row(op.Out, r), e.row(op.Gate, r), e.row(op.Up, r)) }
		}
		return func(r int) { e.swiGLU(e.row(op.Out, r), e.row(op.Gate, r), e.row(op.Up, r), op.Limit) }
	case *graph.WeightedSum:
		return func(r int) { e.weightedSum(op, r) }
	case *graph.Conv:
		return e.conv(op)
	case *graph.KeyPool:
		return e.keyPool(op)
	case *graph.UpdateConvState:
		return e.updateConvState(op)
	case *graph.DeltaGate:
		return e.deltaGate(op)
	case *graph.WriteKV:
		return e.cacheWrite(op.Cache, op.K, op.V)
	case *graph.Rotary:
		return e.rotary(op)
	case *graph.GatherOutputRows:
		return func(r int) { copy(e.row(op.Out, r), e.row(op.In, e.slots.Outputs[r])) }
	}
	if step := e.towerStep(op); step != nil {
		return step
	}
	panic(fmt.Sprintf("cpu: unknown operation %T", op))
}

func (e *executor) ngram(op *graph.NGram) func(r int) {
	readRow := e.tableReader(op.Table)
	dim := op.Table.Shape[1]
	return func(r int) {
		out := e.row(op.Out, r)
		for head := range len(out) / dim {
			entry := op.Entry(head, func(back int) int32 { return e.slots.Token(r, back) })
			clear(out[head*dim:][:dim])
			if entry >= 0 {
				readRow(out[head*dim:][:dim], entry)
			}
		}
	}
}

func (e *executor) norm(op *graph.Norm) func(r int) {
	weight := e.vectors[op.Weight]
	bias := e.vectors[op.Bias]
	if weight == nil {
		weight = slices.Repeat([]float32{op.Scale}, op.GroupSize)
	}
	return func(r int) {
		in, out := e.row(op.In, r), e.row(op.Out, r)
		for at := 0; at < len(in); at += op.GroupSize {
			if bias != nil {
				op.LayerNorm(out[at:], in[at:at+op.GroupSize], weight, bias)
			} else {
				e.isa.Norm(out[at:], in[at:at+op.GroupSize], weight[at%len(weight):], op.Eps)
			}
		}
	}
}

func (e *executor) swiGLU(out, gate, up []float32, limit float32) {
	if limit == 0 {
		e.isa.SwiGLU(out, gate, up)
		return
	}
	var clampedUp [256]float32
	for at := 0; at < len(out); at += len(clampedUp) {
		part := out[at:min(at+len(clampedUp), len(out))]
		for i := range part {
			part[i] = gate[at+i]
			clampedUp[i] = up[at+i]
			if part[i] > limit {
				part[i] = limit
			}
			if clampedUp[i] > limit || clampedUp[i] < -limit {
				clampedUp[i] = max(min(clampedUp[i], limit), -limit)
			}
		}
		e.isa.SwiGLU(part, part, clampedUp[:])
	}
}

func (e *executor) swiGLUWithAlpha(op *graph.SwiGLU, out, gate, up []float32) {
	limit := cmp.Or(op.Limit, -arith.NegInf)
	var clampedGate, shiftedUp [256]float32
	for at := 0; at < len(out); at += len(clampedGate) {
		part := out[at:min(at+len(clampedGate), len(out))]
		for i := range part {
			// These branches are seldom taken, and are faster than min and max, which must handle NaN.
			g, u := gate[at+i], up[at+i]
			if g > limit {
				g = limit
			}
			if u > limit || u < -limit {
				u = max(min(u, limit), -limit)
			}
			clampedGate[i] = g
			shiftedUp[i] = u + 1
		}
		e.isa.Sigmoid(part, clampedGate[:], op.Alpha, 1)
		e.isa.Multiply(part, part, clampedGate[:])
		e.isa.Multiply(part, part, shiftedUp[:])
	}
}

func (e *executor) weightedSum(op *graph.WeightedSum, r int) {
	in := e.row(op.In, r)
	out := e.row(op.Out, r)
	groups := op.In.Width / op.GroupSize
	if op.Addend != nil {
		copy(out, e.row(op.Addend, r))
	} else {
		clear(out)
	}
	for n := range len(out) / op.GroupSize * groups {
		weight := op.Factor
		if op.Weights != nil {
			weight = e.row(op.Weights, r)[op.FirstWeight+n]
		}
		if weight != 0 {
			e.isa.Blend(out[n/groups*op.GroupSize:][:op.GroupSize], 1, in[n%groups*op.GroupSize:], weight)
		}
	}
}

// rotary returns the step for a Rotary. The first step that uses a Rope computes each row's angles, and later layers
// reuse them.
func (e *executor) rotary(op *graph.Rotary) func(r int) {
	n := len(op.Rope.Freqs)
	angles, ready := e.angles[op.Rope]
	if !ready {
		angles = kernel.Rows{Data: make([]float32, e.limits.Rows*2*n), Stride: 2 * n}
		e.angles[op.Rope] = angles
	}
	return func(r int) {
		cos := angles.Row(r, n)
		sin := angles.FromColumn(n).Row(r, n)
		if !ready {
			op.Rope.Angles(cos, sin, e.slots.Rows[r].Images, e.slots.Rows[r].Index)
		}
		out := e.row(op.Out, r)
		copy(out, e.row(op.In, r))
		for at := 0; at < len(out); at += op.Rope.HeadDim {
			if !op.Rope.Interleaved {
				e.isa.Rotate(out[at:][:n], out[at+n:][:n], cos, sin)
				continue
			}
			for j := range n {
				out[at+2*j], out[at+2*j+1] = arith.Rotate(out[at+2*j], out[at+2*j+1], cos[j], sin[j])
			}
		}
	}
}
