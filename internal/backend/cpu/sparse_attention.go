package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
)

// This file computes sparse attention and MLA. Their caches, and an indexer's, are token-major: each entry is
// contiguous, so that scattered tokens can be read on their own. The roles in the matmul are swapped to match: a row's
// queries form the panels, and the cached keys are the input rows.

// tokenMajor reports whether an attention layer's KV cache is token-major.
func tokenMajor(op *graph.Attention) bool { return op.Sparse || op.Latent }

// entry returns one head of entry n: the key, followed by the value if the cache has values.
func (e *executor) entry(s *graph.State, row *host.Row, n, head int) []byte {
	size := s.Width * e.limits.Cache.Size()
	page, offset := s.Locate(n)
	return e.page(row.Pages[page])[e.stateAt[s.ID]+(offset*s.Heads+head)*size:][:size]
}

// entryWrite returns the function that rounds a row's entry into its page. v may be nil.
func (e *executor) entryWrite(s *graph.State, k, v *graph.Value) func(r int) {
	dim := k.Width / s.Heads
	return func(r int) {
		row := &e.slots.Rows[r]
		n := row.Index / s.TokensPerEntry
		if (row.Index+1)%s.TokensPerEntry != 0 || !s.Holds(n) {
			return
		}
		for h := range s.Heads {
			entry := e.entry(s, row, n, h)
			for d, x := range e.row(k, r)[h*dim:][:dim] {
				e.limits.Cache.Store(entry, d, x)
				if v != nil {
					e.limits.Cache.Store(entry, dim+d, e.row(v, r)[h*dim+d])
				}
			}
		}
	}
}

// scoredKeys is how many keys are gathered at once.
const scoredKeys = 4 * kernel.MaxTileRows

// A scorer computes the dot products of some queries with the keys of arbitrary cache entries.
type scorer struct {
	queries kernel.Panels
	keys    kernel.Inputs
	scores  kernel.Rows // [key][query]
}

func scorerFloats(queries, dim int) int {
	return kernel.Pad(queries)*stride(dim) + scoredKeys*(stride(dim)+stride(queries))
}

// newScorer packs queries into panels. Each row of queries holds perRow heads of width dim.
func (e *executor) newScorer(scratch *scratchArena, queries kernel.Rows, perRow, dim int) scorer {
	n := queries.N * perRow
	panels := kernel.Panels{DType: arith.F32, Inputs: dim}
	if e.limits.RoundsInputs(e.limits.Cache) {
		panels.DType = arith.BF16
	}
	size := panels.PanelBytes()
	panels.Data = kernel.Bytes(scratch.rows(kernel.Pad(n), dim).Data)[:ceilDiv(n, kernel.Width)*size]
	clear(panels.Data[len(panels.Data)-size:])
	for q := range n {
		query := queries.FromColumn(q%perRow*dim).Row(q/perRow, dim)
		// A panel has the same layout as a page of keys.
		e.isa.StoreKey(panels.Data[q/kernel.Width*size:], panels.DType, q%kernel.Width, query)
	}
	return scorer{panels, e.inputs(scratch, scoredKeys, dim, e.limits.Cache), scratch.rows(scoredKeys, n)}
}

// score fills s.scores for n entries, where n is at most scoredKeys.
func (e *executor) score(s *scorer, n int, entry func(i int) []byte) {
	for i := range n {
		e.isa.LoadInputs(s.keys, i, entry(i), e.limits.Cache, s.queries.Inputs)
	}
	e.isa.Linear(s.scores, s.keys.Slice(0, n), s.queries)
}

// A tokenMajorStage has a task for each row, KV head and part of that head's queries. The queries are divided only as
// far as it takes to give every thread a task.
type tokenMajorStage struct {
	e       *executor
	op      *graph.Attention
	queries int // in each part
	parts   int
}

// gatheredColumns is how many columns of a span's values are gathered at once.
const gatheredColumns = 8 * kernel.Width

func (e *executor) newTokenMajorAttention(op *graph.Attention) *tokenMajorStage {
	n := op.GroupSize()
	perQuery := stride(graph.SpanTokens) + stride(gatheredColumns) + stride(2)
	e.needScratch(scorerFloats(n, op.HeadDim)+n*perQuery+graph.SpanTokens*stride(gatheredColumns), n)
	return &tokenMajorStage{e: e, op: op}
}

func (s *tokenMajorStage) prepare() int {
	heads := len(s.e.slots.Rows) * s.op.Cache.Heads
	s.queries = kernel.Pad(ceilDiv(s.op.GroupSize(), ceilDiv(len(s.e.pool.workers), heads)))
	s.parts = ceilDiv(s.op.GroupSize(), s.queries)
	return heads * s.parts
}

func (s *tokenMajorStage) run(w *worker, task int) {
	e := s.e
	op := s.op
	dim := s.op.HeadDim
	valueDim := s.op.ValueDim
	r := task / s.parts / op.Cache.Heads
	head := task / s.parts % op.Cache.Heads
	part := task % s.parts
	first := head*op.GroupSize() + part*s.queries
	n := min(s.queries, op.GroupSize()-part*s.queries)
	row := &e.slots.Rows[r]
	scratch := scratchArena(w.scratch)
	scorer := e.newScorer(&scratch, e.values[op.Q.ID].Slice(r, r+1).FromColumn(first*dim), n, dim)
	weights := e.inputs(&scratch, n, graph.SpanTokens, e.limits.Cache)
	sums := scratch.rows(n, gatheredColumns)
	blends := scratch.rows(n, 2)
	firstValue := 0 // a latent entry is its own value
	if !op.Latent {
		firstValue = dim
	}
	out := kernel.Rows{Data: e.row(op.Out, r)[first*op.OutDim():][:n*op.OutDim()], Stride: op.OutDim()}
	clear(out.Data)
	for q := range n {
		w.totals[q] = arith.Softmax{Max: arith.NegInf}
	}

	contextLen := op.Cache.HeldEntries(row.ContextLen(op), op.Cache.ShardIndex)
	var selected []float32
	if op.Sparse {
		selected = op.SelectedTokens(e.row(op.Tokens, r), row.Index-row.Lag)
		contextLen = len(selected)
	}
	for spanStart := 0; spanStart < contextLen; spanStart += graph.SpanTokens {
		var entries [graph.SpanTokens][]byte
		span := entries[:min(graph.SpanTokens, contextLen-spanStart)]
		for t := range span {
			token := op.Cache.HeldEntry(spanStart + t)
			if op.Sparse {
				token = int(selected[spanStart+t])
			}
			span[t] = e.entry(op.Cache, row, token, head)
		}
		for from := 0; from < len(span); from += scoredKeys {
			keys := min(scoredKeys, len(span)-from)
			e.score(&scorer, keys, func(i int) []byte { return entries[from+i] })
			for q := range n {
				to := weights.Row(q, len(span))[from:][:keys]
				for i := range to {
					to[i] = scorer.scores.Data[i*scorer.scores.Stride+q]
				}
			}
		}
		for q := range n {
			var softmax [1]arith.Softmax
			e.isa.Softmax(weights.Slice(q, q+1), len(span), op.Scale, softmax[:])
			blend := blends.Row(q, 2)
			blend[0], blend[1] = w.totals[q].Merge(softmax[0], op.Scale)
		}
		for from := 0; from < valueDim; from += gatheredColumns {
			columns := min(gatheredColumns, valueDim-from)
			e.isa.Linear(sums, weights,
				e.isa.Gather(scratch, e.limits.Cache, span, firstValue+from, columns))
			for q := range n {
				e.isa.Blend(out.Row(q, valueDim)[from:][:columns], blends.Row(q, 2)[0], sums.Row(q, columns),
					blends.Row(q, 2)[1])
			}
		}
	}
	for q := range n {
		op.Finish(out.Row(q, out.Stride), w.totals[q])
	}
}
