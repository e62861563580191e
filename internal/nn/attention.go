package nn

import (
	"cmp"
	"math"

	"lathe/internal/graph"
)

// Attention is self-attention with grouped queries (GQA).
type Attention struct {
	Heads, KVHeads, HeadDim int
	// OutWidth is the width of the output. Zero means that of the input.
	OutWidth int
	// Rope is nil in a layer without RoPE.
	Rope *graph.Rope
	// Scale multiplies the scores. Zero means 1/√HeadDim.
	Scale            float32
	QKVBias, OutBias bool
	// Window is the length of the sliding window, or zero for full attention.
	Window int
	// Sinks gives each head a learned attention sink.
	Sinks bool
	// QKNorm, if set, normalises each query and key head before RoPE.
	QKNorm *Norm
	// NormAcrossHeads makes QKNorm normalise all query heads as one vector, and likewise all key heads.
	NormAcrossHeads bool
	// ValueNorm normalises each value head too, with QKNorm's epsilon and no weight.
	ValueNorm bool
	// KeysAsValues leaves out v_proj. The values are then the keys before their norm and RoPE.
	KeysAsValues bool
	// Gated makes q_proj also compute a sigmoid gate for each head's output.
	Gated bool
	// Indexer, if set, makes the attention sparse.
	Indexer *BlockIndexer
}

// Forward implements Block.
func (a Attention) Forward(s Scope, x *graph.Value) *graph.Value {
	var indexer *graph.SparseIndexer
	if a.Indexer != nil {
		indexer = a.Indexer.record(s.In("indexer"), x)
	}
	dim := a.HeadDim
	var q, gate *graph.Value // [tokens, heads, dim]
	if a.Gated {
		parts := splitLinear(s.In("q_proj"), x, graph.ColumnParallel, a.Heads, dim, dim)
		q, gate = parts[0], parts[1]
	} else {
		q = Linear(s.In("q_proj"), x, a.Heads*dim, graph.ColumnParallel, a.QKVBias)
	}
	k := Linear(s.In("k_proj"), x, a.KVHeads*dim, graph.ColumnParallel, a.QKVBias) // [tokens, kv heads, dim]
	v := k
	if !a.KeysAsValues {
		v = Linear(s.In("v_proj"), x, a.KVHeads*dim, graph.ColumnParallel, a.QKVBias)
	}
	if a.NormAcrossHeads {
		squares := s.MeanSquares(q, k)
		q = a.QKNorm.given(s.In("q_norm"), q, squares, 0)
		k = a.QKNorm.given(s.In("k_norm"), k, squares, 1)
	} else if a.QKNorm != nil {
		q = a.QKNorm.Heads(s.In("q_norm"), q, dim)
		k = a.QKNorm.Heads(s.In("k_norm"), k, dim)
	}
	if a.Rope != nil {
		q = s.Rotary(q, a.Rope)
		k = s.Rotary(k, a.Rope)
	}
	if a.ValueNorm {
		v = s.Norm(graph.Norm{In: v, GroupSize: dim, Scale: 1, Eps: a.QKNorm.Eps})
	}
	out := s.attention(a.spec(), q, k, v, indexer)
	if a.Gated {
		out = s.SigmoidGate(gate, 1, 1, out)
	}
	return Linear(s.In("o_proj"), out, cmp.Or(a.OutWidth, x.Width), graph.RowParallel, a.OutBias)
}

func (a Attention) spec() graph.AttentionSpec {
	return graph.AttentionSpec{
		Heads:    a.Heads,
		KVHeads:  a.KVHeads,
		HeadDim:  a.HeadDim,
		ValueDim: a.HeadDim,
		Scale:    cmp.Or(a.Scale, inverseSqrt(a.HeadDim)),
		Window:   a.Window,
		HasSinks: a.Sinks,
		Sparse:   a.Indexer != nil,
	}
}

func inverseSqrt(n int) float32 { return float32(1 / math.Sqrt(float64(n))) }

// BlockIndexer selects the tokens for sparse attention in blocks, and scores each block by its mean key. It leaves out
// constant factors of the scores, since they cannot change the selection.
type BlockIndexer struct {
	heads, tokens, blockSize int
	norm                     Norm
	queryRope, keyRope       *graph.Rope
}

// NewBlockIndexer returns an indexer that selects the given number of tokens. Its heads have the width dim, and use the
// attention layer's RoPE. A block's key takes the position of the block's first token.
func NewBlockIndexer(heads, dim, tokens, blockSize int, norm Norm, rope graph.Rope) *BlockIndexer {
	rope.HeadDim = dim
	keyRope := rope
	keyRope.Lag = int32(blockSize - 1)
	return &BlockIndexer{heads: heads, tokens: tokens, blockSize: blockSize, norm: norm, queryRope: &rope,
		keyRope: &keyRope}
}

func (b *BlockIndexer) record(s Scope, x *graph.Value) *graph.SparseIndexer {
	dim := b.keyRope.HeadDim
	parts := splitLinear(s.In("index_qk_proj"), x, graph.Replicated, 1, b.heads*dim, dim)
	q := s.Rotary(b.norm.Heads(s.In("q_layernorm"), parts[0], dim), b.queryRope)
	k := s.Rotary(b.norm.Of(s.In("k_layernorm"), s.KeyPool(parts[1], b.blockSize, nil)), b.keyRope)
	return s.SparseIndexer(q, k, nil, b.tokens, b.blockSize)
}
