package nn

import "lathe/internal/graph"

// MLA is multi-head latent attention. The KV cache holds one compressed latent vector for each token. The projection
// that would expand it into keys and values, kv_b_proj, is absorbed: its key half is applied to the queries, and its
// value half to the attention output.
type MLA struct {
	Heads, QLoRARank, KVLoRARank int
	// A query head has NopeDim columns without RoPE, followed by the columns of Rope. Rope is nil if there are none.
	NopeDim, ValueDim int
	Rope              *graph.Rope
	// The scores are multiplied by 1 + MScale.
	MScale float64
	Norm   Norm
	// Indexer is nil if the layer attends to every token.
	Indexer *TokenIndexer
	// SharesIndexer makes the next layer that is recorded reuse the tokens that the previous indexer selected.
	SharesIndexer bool

	indexer *graph.SparseIndexer // the last one recorded
}

// Forward implements Block.
func (a *MLA) Forward(s Scope, x *graph.Value) *graph.Value {
	qLatent := Linear(s.In("q_a_proj"), x, a.QLoRARank, graph.Replicated, false)
	kv := splitLinear(s.In("kv_a_proj_with_mqa"), x, graph.Replicated, 1, a.KVLoRARank, a.ropeDim())
	kvLatent, kRope := kv[0], kv[1]
	qLatent = a.Norm.Of(s.In("q_a_layernorm"), qLatent)
	k := a.Norm.Of(s.In("kv_a_layernorm"), kvLatent)
	if a.Indexer != nil && !a.SharesIndexer {
		a.indexer = a.Indexer.record(s.In("indexer"), x, qLatent)
	}

	keyProj, valueProj := a.absorbedProjections(s)
	heads := splitLinear(s.In("q_b_proj"), qLatent, graph.ColumnParallel, a.Heads, a.NopeDim, a.ropeDim())
	qNope, qRope := heads[0], heads[1]
	q := s.GroupedLinear(qNope, keyProj, nil) // [tokens, heads, kv_lora_rank]
	if a.Rope != nil {
		q = s.Concat(q, s.Rotary(qRope, a.Rope), a.Heads)
		k = s.Concat(k, s.Rotary(kRope, a.Rope), 1)
	}
	out := s.attention(a.spec(), q, k, nil, a.indexer) // [tokens, heads, kv_lora_rank]
	out = s.GroupedLinear(out, valueProj, nil)         // [tokens, heads, value dim]
	return Linear(s.In("o_proj"), out, x.Width, graph.RowParallel, false)
}

func (a *MLA) ropeDim() int {
	if a.Rope == nil {
		return 0
	}
	return a.Rope.HeadDim
}

func (a *MLA) spec() graph.AttentionSpec {
	return graph.AttentionSpec{
		Heads:    a.Heads,
		KVHeads:  1,
		HeadDim:  a.KVLoRARank + a.ropeDim(),
		ValueDim: a.KVLoRARank,
		Scale:    inverseSqrt(a.NopeDim+a.ropeDim()) * float32(1+a.MScale),
		Latent:   true,
		Sparse:   a.Indexer != nil,
	}
}

// absorbedProjections declares the two halves of kv_b_proj, each with one matrix for each head.
func (a *MLA) absorbedProjections(s Scope) (keys, values *graph.Weight) {
	tensor := s.tensor("kv_b_proj.weight", a.Heads*(a.NopeDim+a.ValueDim), a.KVLoRARank)
	keyRows := perHead(tensor, a.Heads, 0, a.NopeDim)
	keys = s.assemble(keyRows, graph.GroupParallel, a.Heads, a.KVLoRARank, a.NopeDim)
	keys.Transposed = true
	valueRows := perHead(tensor, a.Heads, a.NopeDim, a.ValueDim)
	values = s.assemble(valueRows, graph.GroupParallel, a.Heads, a.ValueDim, a.KVLoRARank)
	return keys, values
}

// TokenIndexer is the indexer of DeepSeek Sparse Attention. It selects the given number of Tokens, with a learned
// weight for each of its heads. It leaves out constant factors of the scores, since they cannot change the selection.
type TokenIndexer struct {
	Heads, Dim, Tokens int
	Rope               *graph.Rope // may be nil
	// Pool, unless it is zero, is how many tokens are scored together, by a learned average of their keys.
	Pool int
}

func (t TokenIndexer) record(s Scope, x, qLatent *graph.Value) *graph.SparseIndexer {
	q := Linear(s.In("wq_b"), qLatent, t.Heads*t.Dim, graph.Replicated, false)
	k := Linear(s.In("wk"), x, t.Dim, graph.Replicated, false)
	headWeights := Linear(s.In("weights_proj"), x, t.Heads, graph.Replicated, false)
	var poolLogits *graph.Value
	if t.Pool > 0 {
		poolLogits = s.Linear(x, s.Param("index_kpool_compress_gate", graph.Replicated, t.Dim, x.Width), nil)
	}
	k = LayerNorm(s.In("k_norm"), k, t.Dim, 1e-6)
	if t.Rope != nil {
		q = s.Rotary(q, t.Rope)
		k = s.Rotary(k, t.Rope)
	}
	if t.Pool > 0 {
		bias := s.vector(s.tensor("index_kpool_compress_ape", t.Pool, t.Dim))
		k = s.KeyPool(s.Concat(k, poolLogits, 1), t.Pool, bias)
	}
	return s.SparseIndexer(q, k, headWeights, t.Tokens, max(t.Pool, 1))
}
