package graph

import (
	"math"
	"math/bits"

	"lathe/internal/arith"
)

// TopKRouter is the router of an MoE layer. It selects the TopK experts with the largest In + Bias, and the lower
// expert number wins a tie. Out has the selected experts' weights, best first, followed by their numbers.
//
// An expert's weight is its column of In or, with Softmax, its share of the softmax of In. With Normalize, the
// selected weights are then divided by their sum. Last, they are multiplied by Scale, and then by their
// entries of ExpertScales if that is set.
type TopKRouter struct {
	In   *Value
	Bias *Weight
	// RowBias, if set, replaces Bias with a bias for each row.
	RowBias *Value
	TopK    int
	// Groups limits the selection to the best groups of experts, unless it is zero.
	Groups ExpertGroups
	// Under expert parallelism a rank holds LocalExperts experts, starting at FirstExpert. Out numbers those from zero,
	// and gives any other expert the number -1 and a weight of zero. If LocalExperts is zero, the rank holds them all.
	FirstExpert, LocalExperts int
	Softmax, Normalize        bool
	Scale                     float32
	ExpertScales              *Weight
	// If ReportLayers is not zero, the router writes its experts to entry Layer of a token's routed experts, which have
	// that many layers. Those are the model's own numbers, on every rank. See Routing.
	Layer, ReportLayers int
	Out                 *Value
}

// TopKRouter records a TopKRouter, and sets its Out.
func (p *Program) TopKRouter(op TopKRouter) *TopKRouter {
	op.Out = p.value(2*op.TopK, op.In.OutputRowsOnly)
	p.record(&op, op.TopK <= op.In.Width && op.Groups.fit(op.In.Width, op.TopK))
	return &op
}

// Operands implements Op.
func (op *TopKRouter) Operands() ([]*Value, *Value) { return present(op.In, op.RowBias), op.Out }

// Traits implements Op.
func (op *TopKRouter) Traits() Traits {
	return Traits{Rowwise: true, Work: Work{ExpertShare: float64(op.TopK) / float64(op.In.Width)}}
}

// RowFunc implements RowOp.
func (op *TopKRouter) RowFunc(env RowEnv) func(r int) {
	bias := env.Vector(op.Bias)
	expertScales := env.Vector(op.ExpertScales)
	return func(r int) {
		scores := env.Row(op.In, r)
		out := env.Row(op.Out, r)
		weights, experts := out[:op.TopK], out[op.TopK:]
		rowBias := bias
		if op.RowBias != nil {
			rowBias = env.Row(op.RowBias, r)
		}
		selectExperts(weights, experts, scores, rowBias, op.Groups)
		op.finishWeights(weights, scores)
		if op.ReportLayers > 0 {
			reported := env.Experts(r)[op.Layer*op.TopK:]
			for i, expert := range experts {
				reported[i] = uint16(expert)
			}
		}
		for i := range experts {
			if expertScales != nil {
				weights[i] *= expertScales[int(experts[i])]
			}
			experts[i] -= float32(op.FirstExpert)
			if op.LocalExperts > 0 && (experts[i] < 0 || experts[i] >= float32(op.LocalExperts)) {
				weights[i] = 0
				experts[i] = -1
			}
		}
	}
}

// selectExperts fills experts with the numbers of the best experts, and weights with their scores without the bias.
func selectExperts(weights, experts, scores, bias []float32, groups ExpertGroups) {
	open, groupSize := groups.best(scores, bias)
	var minKey uint64
	for i := range weights {
		best := uint64(math.MaxUint64)
		for left := open; left != 0; left &= left - 1 {
			first := bits.TrailingZeros32(left) * groupSize
			for expert := first; expert < first+groupSize; expert++ {
				if key := sortKey(biasedScore(scores, bias, expert), expert); key >= minKey {
					best = min(best, key)
				}
			}
		}
		weights[i] = scores[uint32(best)]
		experts[i] = float32(uint32(best))
		minKey = best + 1
	}
}

// sortKey puts a score above the number of its expert or group. Keys are unique, and smaller keys are better.
func sortKey(score float32, number int) uint64 {
	return uint64(arith.DescendingKey(score))<<32 | uint64(number)
}

// biasedScore returns the score by which an expert is selected. bias may be nil.
func biasedScore(scores, bias []float32, expert int) float32 {
	if bias == nil {
		return scores[expert]
	}
	return scores[expert] + bias[expert]
}

// finishWeights applies Softmax, Normalize and Scale to the selected scores.
func (op *TopKRouter) finishWeights(weights, scores []float32) {
	maxScore := weights[0]
	if op.Softmax {
		for i := range weights {
			weights[i] = arith.Exp(weights[i] - maxScore)
		}
	}
	total := float32(1)
	if op.Normalize {
		total = 1e-20
		for _, weight := range weights {
			total += weight
		}
	} else if op.Softmax {
		var lanes arith.Lanes
		for i, score := range scores {
			lanes[i%len(lanes)] += arith.Exp(score - maxScore)
		}
		total = lanes.Sum()
	}
	for i := range weights {
		weights[i] = weights[i] / total * op.Scale
	}
}

// GroupedLinear is a grouped GEMM. Matrix is [groups, outputs, inputs], and each row is multiplied by several of its
// groups: the experts that Router assigns to the row or, without a router, all groups, such as MLA's matrix for each
// head.
//
// In has either one input for all assignments, or one for each. Out has their outputs side by side. The output is
// undefined for an expert that this rank does not hold.
type GroupedLinear struct {
	In     *Value
	Matrix *Weight
	// Bias, if set, is added to the products. It is a vector with a part for each group.
	Bias   *Weight
	Router *TopKRouter
	Out    *Value
}

// GroupedLinear records a GroupedLinear. router may be nil.
func (p *Program) GroupedLinear(x *Value, matrix *Weight, router *TopKRouter) *Value {
	return p.GroupedLinearWithBias(x, matrix, nil, router)
}

// GroupedLinearWithBias records a GroupedLinear. bias and router may be nil.
func (p *Program) GroupedLinearWithBias(x *Value, matrix, bias *Weight, router *TopKRouter) *Value {
	groups, outputs, inputs := matrix.Matrices()
	assignments := groups
	if router != nil {
		assignments = router.TopK
	}
	op := &GroupedLinear{In: x, Matrix: matrix, Bias: bias, Router: router}
	op.Out = p.value(assignments*outputs, x.OutputRowsOnly)
	inputFits := x.Width == inputs || x.Width == assignments*inputs
	biasFits := bias == nil || bias.Groups == groups && bias.Len() == groups*outputs
	return p.record(op, inputFits && biasFits && (router == nil || router.In.Width == groups))
}

// Operands implements Op.
func (op *GroupedLinear) Operands() ([]*Value, *Value) {
	if op.Router == nil {
		return present(op.In), op.Out
	}
	return present(op.In, op.Router.Out), op.Out
}

// Traits implements Op.
func (op *GroupedLinear) Traits() Traits {
	if op.Router == nil {
		return Traits{Work: matmulWork(op.Out, op.Matrix)}
	}
	localExperts, _, inputs := op.Matrix.Matrices()
	flops := 2 * op.Out.Width * inputs * localExperts / op.Router.In.Width
	return Traits{Work: Work{RowFlops: flops, ExpertWeights: op.Matrix.TotalBytes()}}
}

// PlanShards implements ShardPlanOp.
func (op *GroupedLinear) PlanShards(plan ShardPlan) {
	if op.Matrix.Shard == RowParallel {
		plan.MarkPartial(op.Out)
	}
	if op.Router == nil {
		splitLike(plan, op.Out, op.In)
	} else if op.Matrix.Shard == RowParallel {
		plan.PlanExperts(op)
	}
}

// Shard implements ShardOp.
func (op *GroupedLinear) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	parts, _ := rank.Parts(op.Out)
	switch {
	case op.Router == nil:
		local.Matrix = rank.Slice(op.Matrix, GroupAxis, parts)
		local.Bias = rank.Slice(op.Bias, GroupAxis, parts)
	case rank.ExpertParallel(op.Router):
		local.Matrix = rank.Slice(op.Matrix, GroupAxis, rank.Ranks())
		local.Bias = rank.Slice(op.Bias, GroupAxis, rank.Ranks())
		local.Router.FirstExpert = rank.SliceStart(op.Router.In.Width)
		local.Router.LocalExperts = local.Matrix.Shape[0]
	case op.Matrix.Shard == RowParallel:
		local.Matrix = rank.Slice(op.Matrix, InputAxis, rank.Ranks())
		if rank.Index() > 0 {
			local.Bias = nil // the all-reduce must add the bias only once
		}
	default:
		local.Matrix = rank.Slice(op.Matrix, OutputAxis, parts)
		local.Bias = rank.Slice(op.Bias, OutputAxis, parts)
	}
	return rank.Record(local)
}

// Assignments returns the number of groups by which each row is multiplied.
func (op *GroupedLinear) Assignments() int {
	return op.Out.Width / op.Matrix.Shape[len(op.Matrix.Shape)-2]
}

// InputStride returns the distance in In from one assignment's input to the next one's. It is zero if they share one.
func (op *GroupedLinear) InputStride() int {
	if _, _, inputs := op.Matrix.Matrices(); inputs < op.In.Width {
		return inputs
	}
	return 0
}
