package graph

import "fmt"

// This file is the contract between operations and package parallel, which shards a program in two passes. The first
// goes backward and decides which values are split by columns. The second goes forward and records each rank's program.
//
// An operation needs neither method below if it is Elementwise and has no weights, or if it only ever runs whole on
// every rank.

// A ShardPlanOp says how its inputs must be split.
type ShardPlanOp interface {
	Op
	// PlanShards is called after that of every operation that reads the output.
	PlanShards(plan ShardPlan)
}

// A ShardOp needs more than narrower values to run on one rank: it slices weights or state, or adds collectives.
type ShardOp interface {
	Op
	// Shard records the rank's part of the operation. It returns the rank's value for the output, or nil if there is
	// no output.
	Shard(rank Rank) *Value
}

// ShardLayout is what both passes can ask. Its arguments belong to the whole program.
type ShardLayout interface {
	// Ranks returns the tensor-parallel size.
	Ranks() int
	// ContextRanks returns how many ranks divide the tokens of a latent cache among them.
	ContextRanks() int
	// Parts returns the number of equal parts into which a value's columns are split. With fewer parts than ranks,
	// neighbouring ranks hold the same part. If nothing has split the value, Parts returns 1 and false.
	Parts(v *Value) (parts int, split bool)
}

// ShardPlan collects the decisions of the first pass. They are the same for every rank.
type ShardPlan interface {
	ShardLayout
	// Split divides the columns of each value into equal parts. It skips nil values.
	Split(parts int, values ...*Value)
	// MarkPartial says that each rank computes a partial sum of the value, which then needs an all-reduce.
	MarkPartial(v *Value)
	// PlanExperts takes the down projection of an MoE layer, and chooses between splitting every expert and placing
	// whole experts on ranks.
	PlanExperts(down *GroupedLinear)
	// SplitContext divides an indexer's cache by token among the ContextRanks.
	SplitContext(indexer *SparseIndexer)
	// RequireDivisible refuses the layout unless count is a multiple of parts. what names the things counted.
	RequireDivisible(count, parts int, what string)
	// Refuse rejects the layout because of the thing that what names, unless there is already another reason.
	Refuse(what string)
}

// Axis names a dimension of a weight. A vector has only OutputAxis, unless it has Groups.
type Axis int

// The axes, from the outermost.
const (
	GroupAxis Axis = iota
	OutputAxis
	InputAxis
)

// Rank records the program of one tensor-parallel rank.
type Rank interface {
	ShardLayout
	// Index returns the rank's number.
	Index() int
	// ExpertParallel reports whether each rank holds whole experts of a router.
	ExpertParallel(router *TopKRouter) bool
	// ContextParallel reports whether the plan has split an indexer's context.
	ContextParallel(indexer *SparseIndexer) bool
	// Clone copies an operation onto the rank's values and states. The copy still has the whole weights.
	Clone(op Op) Op
	// Slice returns the rank's part of a weight that is split along an axis. It returns nil for a nil weight.
	Slice(w *Weight, axis Axis, parts int) *Weight
	// SliceStart returns where the rank's part starts if n items are divided among all ranks.
	SliceStart(n int) int
	// NewValue declares a value with the rows of another.
	NewValue(width int, rowsOf *Value) *Value
	// Record appends an operation and returns its output. The rank gets a whole copy of each weight not yet sliced.
	Record(op Op) *Value
	// Once calls record the first time that it sees an operation as the key, and returns that result every time.
	Once(key Op, record func() *Value) *Value
}

// PlanShards runs the first pass on one operation.
func PlanShards(op Op, plan ShardPlan) {
	if planner, ok := op.(ShardPlanOp); ok {
		planner.PlanShards(plan)
	} else if op.Traits().Elementwise {
		in, out := op.Operands()
		splitLike(plan, out, in...)
	} else {
		requireWhole(plan, op)
	}
}

// requireWhole panics if a later operation has split an output that cannot be split. That is a bug in the model.
func requireWhole(plan ShardPlan, op Op) {
	_, out := op.Operands()
	if _, split := plan.Parts(out); split {
		panic(fmt.Sprintf("graph: the output of %T cannot be split among ranks", op))
	}
}

// cloneFor is Rank.Clone with the operation's own type.
func cloneFor[T Op](rank Rank, op T) T { return rank.Clone(op).(T) }

// splitLike splits the inputs as the output is split, if it is.
func splitLike(plan ShardPlan, out *Value, in ...*Value) {
	if parts, split := plan.Parts(out); split {
		plan.Split(parts, in...)
	}
}

// splitSharedHeads splits values whose heads each serve several query heads, as KV heads do in GQA. If ranks
// outnumber the heads, each head is replicated.
func splitSharedHeads(plan ShardPlan, heads int, what string, values ...*Value) {
	parts := heads
	if plan.Ranks()%heads != 0 {
		parts = plan.Ranks()
		plan.RequireDivisible(heads, parts, what)
	}
	plan.Split(parts, values...)
}

// vocabParallel reports whether an embedding table or LM head is split by token. It is replicated if the ranks do not
// divide the vocabulary.
func vocabParallel(layout ShardLayout, w *Weight) bool {
	return w.Shard == ColumnParallel && w.Shape[0]%layout.Ranks() == 0
}
