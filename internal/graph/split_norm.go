package graph

import "lathe/internal/arith"

// This file has RMSNorm in two halves, for queries and keys that are normalised across all their heads. Under tensor
// parallelism, a rank holds only some of the heads. One all-reduce between the halves then serves both norms.

// MeanSquares has two columns: the mean of the squares of a row of A, and that of B.
type MeanSquares struct {
	A, B *Value
	// Factor multiplies both means.
	Factor float32
	Out    *Value
}

// MeanSquares records a MeanSquares.
func (p *Program) MeanSquares(a, b *Value) *Value {
	op := &MeanSquares{A: a, B: b, Factor: 1, Out: p.value(2, a.OutputRowsOnly)}
	return p.record(op, a.OutputRowsOnly == b.OutputRowsOnly)
}

// Operands implements Op.
func (op *MeanSquares) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Traits implements Op.
func (op *MeanSquares) Traits() Traits { return Traits{Rowwise: true} }

// PlanShards leaves the inputs as their other readers split them.
func (op *MeanSquares) PlanShards(plan ShardPlan) { plan.MarkPartial(op.Out) }

// Shard makes the all-reduce average the ranks' means. That gives the whole row's mean even if KV heads are replicated,
// since every head is on the same number of ranks.
func (op *MeanSquares) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	local.Factor /= float32(rank.Ranks())
	return rank.Record(local)
}

// RowFunc implements RowOp.
func (op *MeanSquares) RowFunc(env RowEnv) func(r int) {
	mean := func(x []float32) float32 {
		var squares arith.Lanes
		squares.AddSquares(x)
		return squares.Sum() / float32(len(x)) * op.Factor
	}
	return func(r int) {
		out := env.Row(op.Out, r)
		out[0], out[1] = mean(env.Row(op.A, r)), mean(env.Row(op.B, r))
	}
}

// DivideByRMS is RMSNorm of a whole row, whose mean square is given in one Column of Squares.
type DivideByRMS struct {
	In, Squares *Value
	Column      int
	Weight      *Weight
	Eps         float32
	Out         *Value
}

// DivideByRMS records a DivideByRMS, and sets its Out.
func (p *Program) DivideByRMS(op DivideByRMS) *Value {
	op.Out = p.like(op.In)
	return p.record(&op, op.Weight.Len() == op.In.Width && op.Column < op.Squares.Width)
}

// Operands implements Op.
func (op *DivideByRMS) Operands() ([]*Value, *Value) { return present(op.In, op.Squares), op.Out }

// Traits implements Op.
func (op *DivideByRMS) Traits() Traits { return Traits{Rowwise: true} }

// PlanShards implements ShardPlanOp.
func (op *DivideByRMS) PlanShards(plan ShardPlan) { splitLike(plan, op.Out, op.In) }

// Shard implements ShardOp.
func (op *DivideByRMS) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	parts, _ := rank.Parts(op.Out)
	local.Weight = rank.Slice(op.Weight, OutputAxis, parts)
	return rank.Record(local)
}

// RowFunc implements RowOp.
func (op *DivideByRMS) RowFunc(env RowEnv) func(r int) {
	weight := env.Vector(op.Weight)
	return func(r int) {
		out := env.Row(op.Out, r)
		factor := arith.InverseRMS(env.Row(op.Squares, r)[op.Column], 1, op.Eps)
		env.Scale(out, env.Row(op.In, r), factor)
		env.Multiply(out, out, weight)
	}
}
