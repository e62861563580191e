package graph

import "lathe/internal/arith"

// Concat concatenates A and B head by head: each of the Heads gets its columns of A and then its columns of B.
type Concat struct {
	A, B  *Value
	Heads int
	Out   *Value
}

// Concat records a Concat.
func (p *Program) Concat(a, b *Value, heads int) *Value {
	op := &Concat{A: a, B: b, Heads: heads, Out: p.value(a.Width+b.Width, a.OutputRowsOnly)}
	return p.record(op, a.Width%heads == 0 && b.Width%heads == 0)
}

// Operands implements Op.
func (op *Concat) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Traits implements Op.
func (op *Concat) Traits() Traits { return Traits{Rowwise: true} }

// PlanShards relies on every split falling between heads.
func (op *Concat) PlanShards(plan ShardPlan) { splitLike(plan, op.Out, op.A, op.B) }

// Shard implements ShardOp.
func (op *Concat) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	parts, _ := rank.Parts(op.Out)
	local.Heads /= parts
	local.Out.Width = local.A.Width + local.B.Width // a rank's selection of tokens may have a width of its own
	return rank.Record(local)
}

// RowFunc implements RowOp.
func (op *Concat) RowFunc(env RowEnv) func(r int) {
	aDim := op.A.Width / op.Heads
	bDim := op.B.Width / op.Heads
	return func(r int) {
		a, b := env.Row(op.A, r), env.Row(op.B, r)
		out := env.Row(op.Out, r)
		for h := range op.Heads {
			head := out[h*(aDim+bDim):][:aDim+bDim]
			copy(head[:aDim], a[h*aDim:])
			copy(head[aDim:], b[h*bDim:])
		}
	}
}

// WeightedSum combines groups of GroupSize columns, such as the outputs of a row's experts or the streams of a
// hyper-connection. Group i of Out is group i of Addend, or zero if Addend is nil, plus the sum over j of weight [i][j]
// times group j of In.
//
// The weights are the row of Weights from column FirstWeight on. If Weights is nil, they all equal Factor. A group
// whose weight is zero is not read.
type WeightedSum struct {
	In, Weights, Addend    *Value
	GroupSize, FirstWeight int
	Factor                 float32
	Out                    *Value
}

// WeightedSum records a WeightedSum whose output has the given number of groups, and sets its Out.
func (p *Program) WeightedSum(groups int, op WeightedSum) *Value {
	op.Out = p.value(groups*op.GroupSize, op.In.OutputRowsOnly)
	weightsFit := op.Weights == nil || op.FirstWeight+groups*op.In.Width/op.GroupSize <= op.Weights.Width
	addendFits := op.Addend == nil || sameShape(op.Addend, op.Out)
	return p.record(&op, op.In.Width%op.GroupSize == 0 && weightsFit && addendFits)
}

// Operands implements Op.
func (op *WeightedSum) Operands() ([]*Value, *Value) {
	return present(op.In, op.Weights, op.Addend), op.Out
}

// Traits implements Op.
func (op *WeightedSum) Traits() Traits {
	traits := Traits{Rowwise: true}
	if op.Out.Width <= op.In.Width { // otherwise a later all-reduce would send more
		traits.LinearIn = present(op.In, op.Addend)
	}
	return traits
}

// HyperConnSinkhorn turns logits into the weights of a hyper-connection among n residual Streams. In has three parts.
// Each is first multiplied by its entry of Scale, and Base is added.
//
// Out has n weights for reading the streams, n for writing them, and the transpose of an n by n matrix that mixes
// them. Rounds iterations of the Sinkhorn algorithm make that matrix doubly stochastic.
type HyperConnSinkhorn struct {
	In              *Value
	Scale, Base     *Weight
	Streams, Rounds int
	Eps             float32
	Out             *Value
}

// HyperConnSinkhorn records a HyperConnSinkhorn, and sets its Out.
func (p *Program) HyperConnSinkhorn(op HyperConnSinkhorn) *Value {
	op.Out = p.like(op.In)
	return p.record(&op, op.In.Width == (2+op.Streams)*op.Streams)
}

// Operands implements Op.
func (op *HyperConnSinkhorn) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *HyperConnSinkhorn) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *HyperConnSinkhorn) RowFunc(env RowEnv) func(r int) {
	scale := env.Vector(op.Scale)
	base := env.Vector(op.Base)
	return func(r int) { op.computeRow(env.Row(op.Out, r), env.Row(op.In, r), scale, base) }
}

func (op *HyperConnSinkhorn) computeRow(out, in, scale, base []float32) {
	n := op.Streams
	logit := func(part, i int) float32 { return arith.FMA(in[part*n+i], scale[part], base[part*n+i]) }
	matrix := out[2*n:]
	// normalize divides each line of the matrix by its sum. The strides say whether the lines are rows or columns.
	normalize := func(lineStride, elementStride int, eps float32) {
		for line := range n {
			var sum float32
			for i := range n {
				sum += matrix[line*lineStride+i*elementStride]
			}
			for i := range n {
				matrix[line*lineStride+i*elementStride] /= sum + eps
			}
		}
	}
	for i := range n {
		out[i] = arith.Sigmoid(logit(0, i), 1, 1) + op.Eps
		out[n+i] = arith.Sigmoid(logit(1, i), 1, 2)
		maxLogit := arith.NegInf
		for j := range n {
			if logit(2, i*n+j) > maxLogit {
				maxLogit = logit(2, i*n+j)
			}
		}
		for j := range n {
			matrix[j*n+i] = arith.Exp(logit(2, i*n+j) - maxLogit)
		}
	}
	normalize(1, n, 0)
	for i := range matrix {
		matrix[i] += op.Eps
	}
	for round := range op.Rounds {
		if round > 0 {
			normalize(1, n, op.Eps)
		}
		normalize(n, 1, op.Eps)
	}
}
