package graph

// Linear multiplies In by Matrix, [outputs, inputs], and then adds Bias if there is one.
//
// In is first rounded to BF16 where backend.Limits.RoundsInputsOf says so. If Matrix is quantized, quant.Scheme.Dot
// defines the sum.
type Linear struct {
	In           *Value
	Matrix, Bias *Weight
	// Trimmed marks a drafter's LM head. The outputs in the batch's SkipVocab are left undefined.
	Trimmed bool
	Out     *Value
}

// Linear records a Linear. bias may be nil.
func (p *Program) Linear(x *Value, matrix, bias *Weight) *Value {
	op := &Linear{In: x, Matrix: matrix, Bias: bias, Out: p.value(matrix.Shape[0], x.OutputRowsOnly)}
	return p.record(op, matrix.Shape[1] == x.Width && (bias == nil || bias.Len() == op.Out.Width))
}

// Operands implements Op.
func (op *Linear) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *Linear) Traits() Traits { return Traits{Work: matmulWork(op.Out, op.Matrix)} }

// matmulWork returns the cost of a matmul that uses all of its matrix for every row.
func matmulWork(out *Value, matrix *Weight) Work {
	_, _, inputs := matrix.Matrices()
	flops := 2 * out.Width * inputs
	if out.OutputRowsOnly {
		return Work{OutputFlops: flops, OutputWeights: matrix.TotalBytes()}
	}
	return Work{RowFlops: flops, RowWeights: matrix.TotalBytes()}
}

// PlanShards splits the input of a row-parallel matmul. Every other split follows from those.
func (op *Linear) PlanShards(plan ShardPlan) {
	if op.Matrix.Shard == RowParallel {
		plan.RequireDivisible(op.In.Width, plan.Ranks(), "inputs of "+op.Matrix.Name)
		plan.Split(plan.Ranks(), op.In)
		plan.MarkPartial(op.Out)
	}
}

// Shard implements ShardOp.
func (op *Linear) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	if op.Matrix.Shard == RowParallel {
		local.Matrix = rank.Slice(op.Matrix, InputAxis, rank.Ranks())
		if rank.Index() > 0 {
			local.Bias = nil // the all-reduce must add the bias only once
		}
		return rank.Record(local)
	}

	// A column-parallel matmul whose output must be whole is an LM head. Each rank computes some of the logits.
	parts, split := rank.Parts(op.Out)
	gather := !split && vocabParallel(rank, op.Matrix)
	if gather {
		parts = rank.Ranks()
		local.Trimmed = false
		local.Out.Width /= parts
	}
	local.Matrix = rank.Slice(op.Matrix, OutputAxis, parts)
	local.Bias = rank.Slice(op.Bias, OutputAxis, parts)
	if gather {
		return allGather(rank, rank.Record(local), parts)
	}
	return rank.Record(local)
}
