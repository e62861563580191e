package graph

import (
	"math"

	"lathe/internal/arith"
)

// Embed looks up each row's token in Table, [vocab, width], unless the row carries its own embedding. Such an embedding
// may have further columns, for AddImageFeatures.
type Embed struct {
	Table *Weight
	// First is the first token of this rank's part of Table. Tokens outside that part get zeros. A row's own embedding
	// goes only to the rank whose First is zero, so that the all-reduce counts it once.
	First int
	// ZeroFirstToken gives zeros to the first row of a sequence.
	ZeroFirstToken bool
	// TokensOnly ignores the rows' own embeddings.
	TokensOnly bool
	Out        *Value
}

// Embed records an Embed.
func (p *Program) Embed(table *Weight, zeroFirstToken bool) *Value {
	return p.record(&Embed{Table: table, ZeroFirstToken: zeroFirstToken, Out: p.value(table.Shape[1], false)}, true)
}

// EmbedTokens records an Embed that has TokensOnly set.
func (p *Program) EmbedTokens(table *Weight) *Value {
	return p.record(&Embed{Table: table, TokensOnly: true, Out: p.value(table.Shape[1], false)}, true)
}

// Operands implements Op.
func (op *Embed) Operands() ([]*Value, *Value) { return nil, op.Out }

// Traits implements Op.
func (op *Embed) Traits() Traits { return Traits{Rowwise: true} }

// PlanShards implements ShardPlanOp.
func (op *Embed) PlanShards(plan ShardPlan) {
	requireWhole(plan, op)
	if vocabParallel(plan, op.Table) {
		plan.MarkPartial(op.Out)
	}
}

// Shard implements ShardOp.
func (op *Embed) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	if vocabParallel(rank, op.Table) {
		local.First = rank.SliceStart(op.Table.Shape[0])
		local.Table = rank.Slice(op.Table, OutputAxis, rank.Ranks())
	}
	return rank.Record(local)
}

// AddImageFeatures adds a range of the columns of a row's own embedding, starting at First, as DeepStack does. A row
// without an embedding is unchanged. Under tensor parallelism it runs on every rank, after the all-reduce of In.
type AddImageFeatures struct {
	In    *Value
	First int
	Out   *Value
}

// AddImageFeatures records an AddImageFeatures.
func (p *Program) AddImageFeatures(x *Value, first int) *Value {
	return p.record(&AddImageFeatures{In: x, First: first, Out: p.like(x)}, !x.OutputRowsOnly)
}

// Operands implements Op.
func (op *AddImageFeatures) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *AddImageFeatures) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *AddImageFeatures) RowFunc(env RowEnv) func(r int) {
	return func(r int) {
		out, in := env.Row(op.Out, r), env.Row(op.In, r)
		if embedding := env.Embedding(r); embedding != nil {
			env.Add(out, in, embedding[op.First:][:len(out)])
		} else {
			copy(out, in)
		}
	}
}

// PositionLookup gives each row the entry of Table, [index][column], for the row's index in its sequence.
type PositionLookup struct {
	Table *Weight
	Out   *Value
}

// PositionLookup records a PositionLookup whose entries have the given width.
func (p *Program) PositionLookup(table *Weight, width int) *Value {
	return p.record(&PositionLookup{Table: table, Out: p.value(width, false)}, table.Len()%width == 0)
}

// Operands implements Op.
func (op *PositionLookup) Operands() ([]*Value, *Value) { return nil, op.Out }

// Traits implements Op.
func (op *PositionLookup) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *PositionLookup) RowFunc(env RowEnv) func(r int) {
	table := env.Vector(op.Table)
	return func(r int) { copy(env.Row(op.Out, r), table[env.Index(r)*op.Out.Width:]) }
}

// NGram is a hashed n-gram embedding. Each of its heads hashes the row's last n tokens to a row of Table, and Out
// concatenates those rows.
//
// Every n from two to the length of Multipliers has the same number of heads. Head h hashes into the Sizes[h] rows that
// start at Offsets[h]. Tokens before the start of the sequence, or before an earlier End token, count as End. An FP8
// Table has a single scale.
type NGram struct {
	Table *Weight
	// First is the first row of this rank's part of Table. Rows outside that part read as zeros.
	First                       int
	Multipliers, Sizes, Offsets *Integers
	End                         int32
	Out                         *Value
}

// NGram records an NGram, and sets its Out.
func (p *Program) NGram(op NGram) *Value {
	heads := len(op.Sizes.Values)
	op.Out = p.value(heads*op.Table.Shape[1], false)
	return p.record(&op, heads%(len(op.Multipliers.Values)-1) == 0 && len(op.Offsets.Values) == heads)
}

// Operands implements Op.
func (op *NGram) Operands() ([]*Value, *Value) { return nil, op.Out }

// Traits implements Op.
func (op *NGram) Traits() Traits { return Traits{Rowwise: true} }

// PlanShards implements ShardPlanOp.
func (op *NGram) PlanShards(plan ShardPlan) {
	requireWhole(plan, op)
	plan.MarkPartial(op.Out)
}

// Shard implements ShardOp.
func (op *NGram) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	local.First = rank.SliceStart(op.Table.Shape[0])
	local.Table = rank.Slice(op.Table, OutputAxis, rank.Ranks())
	return rank.Record(local)
}

// Entry returns the row of Table that a head reads, or -1 if this rank does not hold that row. token(back) must return
// the token that is back places before the current one, or a negative number before the start of the sequence.
func (op *NGram) Entry(head int, token func(back int) int32) int {
	multipliers := op.Multipliers.Values
	headsPerLength := len(op.Sizes.Values) / (len(multipliers) - 1)
	var hash int64
	ended := false
	for back := range 2 + head/headsPerLength {
		id := op.End
		if !ended && token(back) >= 0 {
			id = token(back)
		}
		hash ^= int64(id) * multipliers[back]
		ended = back > 0 && id == op.End
	}
	size := op.Sizes.Values[head]
	row := int((hash%size+size)%size+op.Offsets.Values[head]) - op.First
	if row < 0 || row >= op.Table.Shape[0] {
		return -1
	}
	return row
}

// NGramGate measures how well an n-gram embedding agrees with each residual stream. Out has one column for each group
// of columns of A and B: the sigmoid of the signed square root of the two groups' scaled dot product.
type NGramGate struct{ A, B, Out *Value }

// NGramGate records an NGramGate.
func (p *Program) NGramGate(a, b *Value, groupSize int) *Value {
	op := &NGramGate{A: a, B: b, Out: p.value(a.Width/groupSize, a.OutputRowsOnly)}
	return p.record(op, sameShape(a, b) && a.Width%groupSize == 0)
}

// Operands implements Op.
func (op *NGramGate) Operands() ([]*Value, *Value) { return present(op.A, op.B), op.Out }

// Traits implements Op.
func (op *NGramGate) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *NGramGate) RowFunc(env RowEnv) func(r int) {
	groupSize := op.A.Width / op.Out.Width
	return func(r int) {
		a, b := env.Row(op.A, r), env.Row(op.B, r)
		out := env.Row(op.Out, r)
		for i := range out {
			var lanes arith.Lanes
			lanes.AddProducts(a[i*groupSize:][:groupSize], b[i*groupSize:])
			x := lanes.Sum() / float32(math.Sqrt(float64(groupSize)))
			if x != 0 {
				x = float32(math.Copysign(math.Sqrt(float64(max(x, -x, 1e-6))), float64(x)))
			}
			out[i] = arith.Sigmoid(x, 1, 1)
		}
	}
}
