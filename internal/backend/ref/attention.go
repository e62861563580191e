package ref

import (
	"cmp"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
)

// entry returns the bytes of entry n of a PerToken state, in the row's sequence.
func (e *executor) entry(s *graph.State, row host.Row, n int) []byte {
	size := 4 * s.Heads * s.Width
	page, offset := s.Locate(n)
	table := e.slots.PageTable(&row, e.tableOf[s.ID])
	return e.pages[table[page]][e.stateAt[s.ID]+offset*size:][:size]
}

// store rounds a row's entry to the KV cache's type and writes it, if this rank holds that entry.
func (e *executor) store(s *graph.State, row host.Row, values []float32) {
	if !s.Holds(row.Index / s.TokensPerEntry) {
		return
	}
	entry := e.entry(s, row, row.Index/s.TokensPerEntry)
	var rounded [4]byte
	for i, v := range values {
		e.limits.Cache.Store(rounded[:], 0, v)
		arith.F32.Store(entry, i, e.limits.Cache.Load(rounded[:], 0))
	}
}

// storeAll stores the keys and values of every row.
func (e *executor) storeAll(s *graph.State, keys, values *graph.Value) {
	for r, row := range e.slots.Rows {
		e.store(s, row, slices.Concat(e.in(keys, r), e.in(values, r)))
	}
}

func floats(b []byte) []float32 {
	out := make([]float32, len(b)/4)
	for i := range out {
		out[i] = arith.F32.Load(b, i)
	}
	return out
}

// selectTokens computes row r of a SparseIndexer.
func (e *executor) selectTokens(op *graph.SparseIndexer, r int) (tokens []float32) {
	row := e.slots.Rows[r]
	poolSize := op.Cache.TokensPerEntry
	dim := op.K.Width
	if (row.Index+1)%poolSize == 0 {
		e.store(op.Cache, row, e.in(op.K, r))
	}
	complete := (row.Index + 1) / poolSize
	m := e.matmulBy(e.limits.Cache)
	queries := m.inputs(e.in(op.Q, r))
	var pools []int
	scores := make([]float32, complete)
	for p := op.Cache.ShardIndex; p < complete; p += op.Cache.Shards {
		key := floats(e.entry(op.Cache, row, p))
		for h := 0; h < op.Q.Width/dim && complete > op.TopK; h++ {
			score := arith.ReLU(m.dot(queries[h*dim:][:dim], key))
			if op.Weights != nil {
				score *= e.in(op.Weights, r)[h]
			}
			scores[p] += float32(score)
		}
		pools = append(pools, p)
	}
	slices.SortStableFunc(pools, func(a, b int) int {
		return cmp.Compare(arith.DescendingKey(scores[a]), arith.DescendingKey(scores[b]))
	})
	pools = pools[:min(len(pools), op.TopK)]
	slices.Sort(pools)
	if op.LocalTopK {
		candidates := make([]float32, 2*op.TopK)
		for i, p := range pools {
			candidates[i] = float32(p)
			candidates[op.TopK+i] = scores[p]
		}
		return candidates
	}
	for _, p := range append(pools, complete) {
		for token := p * poolSize; token < min((p+1)*poolSize, row.Index+1); token++ {
			tokens = append(tokens, float32(token))
		}
	}
	return tokens
}

func (e *executor) attention(op *graph.Attention, r int) []float32 {
	row := e.slots.Rows[r]
	if !op.NonCausal {
		e.store(op.Cache, row, slices.Concat(e.in(op.K, r), e.in(op.V, r)))
	}
	var context [][]float32
	if !op.Sparse {
		first := op.FirstKey(row.ContextLen(op) - 1)
		context = make([][]float32, first%graph.SpanTokens)
		for token := first; token < row.ContextLen(op); token++ {
			if op.Cache.Holds(token) {
				context = append(context, floats(e.entry(op.Cache, row, token)))
			}
		}
	} else {
		for _, token := range op.SelectedTokens(e.in(op.Tokens, r), row.Index-row.Lag) {
			context = append(context, floats(e.entry(op.Cache, row, int(token))))
		}
	}
	return attend(op, e.matmulBy(e.limits.Cache), e.in(op.Q, r), e.weights[op.Sinks], context)
}

// attend computes one row of the output from the row's queries. context has the cache entry of each token that the row
// attends to. Before those, it has nil for each token of the first span that is behind the sliding window.
func attend(op *graph.Attention, m matmul, queries, sinks []float32, context [][]float32) []float32 {
	dim, valueDim := op.HeadDim, op.ValueDim
	result := make([]float32, op.Out.Width)
	for h := range len(queries) / dim {
		query := m.inputs(queries[h*dim:][:dim])
		out := result[h*op.OutDim():][:valueDim]
		keyAt := h / op.GroupSize() * dim
		valueAt := keyAt
		if !op.Latent {
			valueAt += op.K.Width
		}

		total := arith.Softmax{Max: arith.NegInf}
		for span := range slices.Chunk(context, graph.SpanTokens) {
			weights := make([]float32, len(span))
			for t, entry := range span {
				weights[t] = arith.NegInf
				if entry != nil {
					weights[t] = m.dot(query, entry[keyAt:])
				}
			}
			part := arith.Softmax{Max: arith.Vector{}.Max(weights)}
			part.Sum = arith.Vector{}.ExpSum(weights, weights, part.Max, op.Scale)
			a, b := total.Merge(part, op.Scale)
			probabilities := m.inputs(weights)
			values := make([]float32, len(span))
			for d := range out {
				for t, entry := range span {
					if entry != nil {
						values[t] = entry[valueAt+d]
					}
				}
				out[d] = arith.Blend(out[d], a, m.dot(probabilities, values), b)
			}
		}
		op.Finish(result[h*op.OutDim():], op.AddSink(total, sinks, h))
	}
	return result
}
