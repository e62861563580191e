package graph

import (
	"math"

	"lathe/internal/arith"
)

// AttentionSpec says what one attention layer computes. The layers of a program may have different specs. A spec is
// comparable, so a back end can share kernels and buffers among layers whose specs are equal.
type AttentionSpec struct {
	// Heads is the number of query heads, and is a multiple of KVHeads. Consecutive query heads share a KV head (GQA).
	Heads, KVHeads int
	// HeadDim is the width of a query or key head, and ValueDim that of a value head. They are equal unless the layer
	// is Latent.
	HeadDim, ValueDim int
	// Scale multiplies the scores before the softmax.
	Scale float32
	// Window, if not zero, is a sliding window: a row attends only to the last Window tokens, itself included. A layer
	// with a window cannot be NonCausal, Latent or Sparse.
	Window int
	// HasSinks gives each query head an attention sink: a learned score that takes a share of the softmax, and has no
	// value. Such a layer cannot be NonCausal, Latent or Sparse either.
	HasSinks bool
	// NonCausal makes every row attend to every token of its image. Only a tower has such layers. An earlier WriteKV
	// has filled the cache, so the layer reads neither K nor V.
	NonCausal bool
	// Bidirectional makes every row attend as the last row of its sequence in the pass does, with that row's window.
	// Only a block drafter has such layers.
	Bidirectional bool
	// Latent marks MLA. The cache has one key head and no values: a token's value is the first ValueDim columns of
	// its key.
	Latent bool
	// Sparse makes each row attend only to the tokens that an indexer selects.
	Sparse bool
	// ContextParallel says that this rank holds only some tokens of the cache, so that each head of the output is
	// Unmerged. Sharding sets it, and only on Latent layers.
	ContextParallel bool
}

// GroupSize returns the number of query heads that share a KV head.
func (s AttentionSpec) GroupSize() int { return s.Heads / s.KVHeads }

// FirstKey returns the index of the first token that the row at an index attends to.
func (s AttentionSpec) FirstKey(index int) int {
	if s.Window == 0 {
		return 0
	}
	return max(0, index+1-s.Window)
}

// OutDim returns the width of one head of the output.
func (s AttentionSpec) OutDim() int {
	if s.ContextParallel {
		return s.ValueDim + Unmerged
	}
	return s.ValueDim
}

// Attention is paged attention. It rounds K and V into Cache, and then attends over the cache.
//
// A row's context is cut into spans of SpanTokens tokens. Each span has its own softmax, and the spans are merged in
// order. A span can therefore be computed by any thread, and prefill and decode give the same bits. In a Sparse layer
// the context is the list of selected tokens, and the spans cut that list. Under context parallelism, they cut the
// list of the tokens that the rank holds. A sliding window does not move the spans: it masks the start of a row's first
// span, and the spans before that are skipped. A sink belongs to no span. It joins the softmax's sum once, after the
// last merge.
type Attention struct {
	AttentionSpec
	// A Latent layer has no V.
	Q, K, V *Value
	// Sinks has each head's sink, if the layer HasSinks. Scale does not apply to a sink.
	Sinks *Weight
	// Only a Sparse layer has Indexer and Tokens. Tokens lists each row's context. It is the indexer's output or, in a
	// ContextParallel layer, that of a GlobalTopK.
	Indexer *SparseIndexer
	Tokens  *Value
	// ReusesTokens says that Tokens has the list of an earlier row instead. See ReuseFirstSelection.
	ReusesTokens bool `fingerprint:"-"`
	Cache        *State
	Out          *Value
}

// SpanTokens is the length of an attention span. Changing it changes the bits.
const SpanTokens = 16 * PageTokens

// Attention records a causal attention layer and declares its KV cache. v must be nil if the spec is Latent, and
// indexer must be nil unless it is Sparse.
func (p *Program) Attention(spec AttentionSpec, q, k, v *Value, indexer *SparseIndexer) *Value {
	return p.AttentionWithSinks(spec, q, k, v, indexer, nil)
}

// AttentionWithSinks is Attention for a spec that may have sinks. sinks must be nil if it has none.
func (p *Program) AttentionWithSinks(spec AttentionSpec, q, k, v *Value, indexer *SparseIndexer, sinks *Weight) *Value {
	valid := spec.fits(q, k, v) && !spec.NonCausal && !spec.ContextParallel && spec.Sparse == (indexer != nil)
	op := &Attention{AttentionSpec: spec, Q: q, K: k, V: v, Cache: p.state(PerToken, spec.KVHeads, spec.cacheWidth())}
	op.Cache.Window = spec.Window
	op.Sinks = sinks
	valid = valid && spec.HasSinks == (sinks != nil) && (sinks == nil || sinks.Len() == spec.Heads)
	if indexer != nil {
		op.Indexer = indexer
		op.Tokens = indexer.Out
	}
	op.Out = p.value(spec.Heads*spec.ValueDim, false)
	p.record(op, valid)
	p.updateConvStates()
	return op.Out
}

// cacheWidth returns how many numbers a KV head keeps for one token.
func (s AttentionSpec) cacheWidth() int {
	if s.Latent {
		return s.HeadDim
	}
	return s.HeadDim + s.ValueDim
}

// fits reports whether the spec is consistent and the operands have its shapes.
func (s AttentionSpec) fits(q, k, v *Value) bool {
	switch {
	case q.OutputRowsOnly || k.OutputRowsOnly:
		return false
	case q.Width != s.Heads*s.HeadDim || k.Width != s.KVHeads*s.HeadDim || s.Heads%s.KVHeads != 0:
		return false
	case s.Window < 0 || (s.Window > 0 || s.HasSinks) && (s.Latent || s.Sparse):
		return false
	case s.Latent:
		return v == nil && s.KVHeads == 1 && s.ValueDim <= s.HeadDim
	}
	return v != nil && sameShape(k, v) && s.ValueDim == s.HeadDim
}

// Operands implements Op.
func (op *Attention) Operands() ([]*Value, *Value) {
	if op.NonCausal {
		return present(op.Q), op.Out
	}
	return present(op.Q, op.K, op.V, op.Tokens), op.Out
}

// Traits implements Op.
func (op *Attention) Traits() Traits {
	traits := Traits{Work: Work{
		PairFlops:  2 * (op.Q.Width + op.Out.Width) / op.Cache.Shards,
		TokenState: op.Cache.PerPage() / PageTokens,
		Layers:     1,
	}}
	if op.Window > 0 {
		traits.Work.Window = op.Window
		traits.Work.WindowState = traits.Work.TokenState
	}
	if op.ReusesTokens {
		traits.Work.MaxSparseKeys = op.Indexer.Traits().Work.MaxSparseKeys
	}
	if !op.NonCausal {
		traits.State = op.Cache
	}
	return traits
}

// PlanShards splits the layer by head. A latent cache has only one head, so it is split by token among the
// ContextRanks, or replicated if there is only one.
func (op *Attention) PlanShards(plan ShardPlan) {
	parts, _ := plan.Parts(op.Out)
	plan.RequireDivisible(op.Heads, parts, "attention heads")
	plan.Split(parts, op.Q)
	switch {
	case !op.Latent:
		splitSharedHeads(plan, op.KVHeads, "KV heads", op.K, op.V)
	case op.Sparse && plan.ContextRanks() > 1:
		plan.SplitContext(op.Indexer)
	}
}

// Shard implements ShardOp.
func (op *Attention) Shard(rank Rank) *Value {
	local := cloneFor(rank, op)
	local.Heads = local.Q.Width / op.HeadDim
	local.KVHeads = local.K.Width / op.HeadDim
	local.Cache.Heads = local.KVHeads
	local.Sinks = rank.Slice(op.Sinks, OutputAxis, op.Heads/local.Heads)
	if op.Latent && rank.ContextRanks() > 1 {
		return local.recordContextParallel(rank)
	}
	return rank.Record(local)
}

// recordContextParallel records decode context parallelism. The ranks of a group all-gather their queries, and each
// computes every head of the group over its own tokens. An all-to-all then returns to each rank the partial results
// for its own heads, which it merges.
func (op *Attention) recordContextParallel(rank Rank) *Value {
	ranks := rank.ContextRanks()
	merged := op.Out
	op.Cache.Shards = ranks
	op.Cache.ShardIndex = rank.Index() % ranks
	if op.Sparse && !op.ReusesTokens {
		op.Tokens = rank.Once(op.Indexer, func() *Value { return op.Indexer.recordGlobalTopK(rank, op.Cache) })
	}
	op.Q = rank.Record(&AllGather{In: op.Q, Ranks: ranks, Queries: true, Out: rank.NewValue(ranks*op.Q.Width, op.Q)})
	op.Heads *= ranks
	op.ContextParallel = true
	op.Out = rank.NewValue(op.Heads*op.OutDim(), merged)
	rank.Record(op)
	partials := rank.Record(&AllToAll{In: op.Out, Ranks: ranks, Out: rank.NewValue(op.Out.Width, merged)})
	return rank.Record(&MergeAttnStates{In: partials, Dim: op.ValueDim, Out: merged})
}

// SelectedTokens returns the defined part of a row of Tokens. index is that of the row that selected them.
func (op *Attention) SelectedTokens(row []float32, index int) []float32 {
	if op.ContextParallel {
		return row[:int(row[len(row)-1])]
	}
	return row[:op.Indexer.Count(index)]
}

// AddSink returns a head's merged softmax with the weight of its sink added to the sum. sinks is nil in a layer that
// has none.
func (op *Attention) AddSink(total arith.Softmax, sinks []float32, head int) arith.Softmax {
	if op.HasSinks {
		total.Sum += arith.Exp(sinks[head] - float32(total.Max*op.Scale))
	}
	return total
}

// Finish completes one head of Out, which so far holds the weighted sum of the values.
func (op *Attention) Finish(head []float32, total arith.Softmax) {
	if op.ContextParallel {
		head[op.ValueDim] = max(total.Max*op.Scale, NoScore)
		head[op.ValueDim+1] = total.Sum
		return
	}
	factor := 1 / total.Sum
	for d := range op.ValueDim {
		head[d] *= factor
	}
}

const (
	// Unmerged is the number of extra columns after each head that a ContextParallel layer writes. They hold the
	// largest scaled score, and the sum of the softmax weights relative to that score. The head is not yet divided by
	// that sum.
	Unmerged = 2
	// NoScore is the largest score of a head that attended to no token. The head's other columns are zero.
	NoScore = -math.MaxFloat32
)

// MergeAttnStates merges the Unmerged results that several ranks computed over their parts of a cache. In has those
// results side by side, and they are merged in that order. Dim is the width of a head of Out.
type MergeAttnStates struct {
	In  *Value
	Dim int
	Out *Value
}

// Operands implements Op.
func (op *MergeAttnStates) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *MergeAttnStates) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *MergeAttnStates) RowFunc(env RowEnv) func(r int) {
	heads := op.Out.Width / op.Dim
	headStride := op.Dim + Unmerged
	return func(r int) {
		in := env.Row(op.In, r)
		for h := range heads {
			head := env.Row(op.Out, r)[h*op.Dim:][:op.Dim]
			total := arith.Softmax{Max: NoScore}
			clear(head)
			for at := h * headStride; at < len(in); at += heads * headStride {
				oldWeight, newWeight := total.Merge(arith.Softmax{Max: in[at+op.Dim], Sum: in[at+op.Dim+1]}, 1)
				env.Blend(head, oldWeight, in[at:], newWeight)
			}
			env.Scale(head, head, 1/total.Sum)
		}
	}
}
