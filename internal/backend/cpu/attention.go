package cpu

import (
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// Within a page a head has its keys as one panel, [dim][token], then its values as panels of
// [token][16 dims]. This relies on a page having as many tokens as a panel has outputs.
var _ [0]struct{} = [graph.PageTokens - kernel.Width]struct{}{}

// blockQueries is about how many queries pass over a span while it is in the core's cache.
const blockQueries = 8 * kernel.TileRows

func keyBytes(dim int, f arith.Format) int { return dim * graph.PageTokens * f.Size() }

func headBytes(dim int, f arith.Format) int { return keyBytes(dim, f) + keyBytes(kernel.Pad(dim), f) }

// cacheWrite returns the function that rounds one row's keys and values into its page.
func (e *executor) cacheWrite(cache *graph.State, keys, values *graph.Value) func(r int) {
	format, dim := e.limits.Cache, keys.Width/cache.Heads
	return func(r int) {
		row := &e.slots.Rows[r]
		state := e.page(row.Pages[row.Index/graph.PageTokens])[e.stateAt[cache.ID]:]
		k, v, token := e.row(keys, r), e.row(values, r), row.Index%graph.PageTokens
		for h := range cache.Heads {
			head := state[h*headBytes(dim, format):]
			kernel.StoreKey(head, format, token, k[h*dim:][:dim])
			kernel.StoreValue(head[keyBytes(dim, format):], format, token, v[h*dim:][:dim])
		}
	}
}

// An attentionStage has a task for each block of a sequence's rows and each key head. It only merges the spans
// of those blocks that a spanStage has taken.
type attentionStage struct {
	e         *executor
	op        *graph.Attention
	blockRows int
	blocks    []block
}

type block struct {
	first, rows int
	// partials is nil unless its spans are computed apart.
	partials []float32
}

// cutRuns appends each sequence's rows, so many to a block.
func (e *executor) cutRuns(blocks []block, rows int) []block {
	for _, run := range e.slots.Runs {
		for r := 0; r < run.Rows; r += rows {
			blocks = append(blocks, block{first: run.First + r, rows: min(rows, run.Rows-r)})
		}
	}
	return blocks
}

func (e *executor) newAttention(op *graph.Attention) *attentionStage {
	s := &attentionStage{e: e, op: op, blockRows: max(1, blockQueries/op.Group())}
	s.blocks = make([]block, 0, e.limits.Rows/s.blockRows+e.limits.Slots)
	queries, dim := s.blockRows*op.Group(), stride(op.Dim())
	e.needScratch((2*queries+kernel.TileRows)*dim+kernel.TileRows*stride(graph.SpanTokens), queries)
	return s
}

func (s *attentionStage) prepare() int { return len(s.blocks) * s.op.Cache.Heads }

// attend is a block's work on one key head. Its queries are ordered by row, then by head within the group.
type attend struct {
	*attentionStage
	block
	head, dim, group int
	index, rise      int // the first row sees the tokens up to index, and each later one so many more
	queries          kernel.Rows
	keys, values     kernel.Paged
	spanStart        int
	// These are one tile's, over one span.
	weights, mixed kernel.Rows
	parts          [kernel.TileRows]arith.Softmax
}

func (s *attentionStage) attend(scratch *carver, b block, head int) attend {
	e, op, dim := s.e, s.op, s.op.Dim()
	a := attend{attentionStage: s, block: b, head: head, dim: dim, group: op.Group(), index: e.slots.Rows[b.first].Seen(op) - 1,
		queries: scratch.rows(s.blockRows*op.Group(), dim), weights: scratch.rows(kernel.TileRows, graph.SpanTokens), mixed: scratch.rows(kernel.TileRows, dim)}
	if !op.Whole {
		a.rise = 1
	}
	a.keys = kernel.Paged{Format: e.limits.Cache, PageStride: e.pageBytes, Dim: dim,
		Data: e.cache[e.stateAt[op.Cache.ID]+head*headBytes(dim, e.limits.Cache):]}
	a.values = a.keys
	// A head's values follow its keys, and are needed next.
	a.values.Data, a.keys.Ahead = a.keys.Data[keyBytes(dim, e.limits.Cache):], keyBytes(dim, e.limits.Cache)
	a.queries.N = 0
	a.add(b)
	return a
}

// add appends a block's queries. Another block than a's own may join only for spans that both see whole, in the same pages.
func (a *attend) add(b block) {
	for q := range b.rows * a.group {
		copy(a.queries.Row(a.queries.N, a.dim), a.headOf(a.op.Q, b, q))
		a.queries.N++
	}
}

func (a *attend) headOf(v *graph.Value, b block, q int) []float32 {
	return a.e.row(v, b.first+q/a.group)[(a.head*a.group+q%a.group)*a.dim:][:a.dim]
}

func (s *attentionStage) run(w *worker, task int) {
	// A chunk's last blocks see the longest context, so they start first.
	scratch := carver(w.scratch)
	a := s.attend(&scratch, s.blocks[len(s.blocks)-1-task%len(s.blocks)], task/len(s.blocks))
	n := a.queries.N
	out, totals := scratch.rows(n, a.dim), w.totals[:n]
	for q := range n {
		clear(out.Row(q, a.dim))
		totals[q] = arith.Softmax{Max: arith.NegInf}
	}
	merge := func(first int, mixed kernel.Rows) {
		var factors [kernel.Width]float32
		s.e.isa.Merge(&factors, totals[first:], a.parts[:mixed.N], s.op.Scale)
		for r := range mixed.N {
			s.e.isa.Blend(out.Row(first+r, a.dim), factors[2*r], mixed.Row(r, a.dim), factors[2*r+1])
		}
	}
	for ; a.visible(n-1) > 0; a.spanStart += graph.SpanTokens {
		if a.partials == nil {
			a.span(merge)
			continue
		}
		for q := a.firstSeeing(); q < n; q += kernel.TileRows {
			mixed := a.partialRows(a.block).Slice(q, min(q+kernel.TileRows, n))
			for r := range mixed.N {
				partial := mixed.Row(r, a.dim+2)
				a.parts[r] = arith.Softmax{Max: partial[a.dim], Sum: partial[a.dim+1]}
			}
			merge(q, mixed)
		}
	}
	for q := range n {
		dst, factor := a.headOf(s.op.Out, a.block, q), 1/totals[q].Sum
		for d, v := range out.Row(q, a.dim) {
			dst[d] = v * factor
		}
	}
}

// visible returns how many of the span's tokens query q sees.
func (a *attend) visible(q int) int {
	return min(a.index+q/a.group*a.rise+1-a.spanStart, graph.SpanTokens)
}

// firstSeeing skips the queries of rows that stand before the span.
func (a *attend) firstSeeing() int { return max(0, a.spanStart-a.index) * a.group }

// span gives each tile's results over the current one. Their normalisers are in parts.
func (a *attend) span(result func(first int, mixed kernel.Rows)) {
	for q, tile := a.firstSeeing(), 0; q < a.queries.N; q += tile {
		tile = kernel.NextTile(a.queries.N - q)
		a.tile(q, tile)
		result(q, a.mixed.Slice(0, tile))
	}
}

// tile takes n queries from the given one. A token that only the later of them see gets weight zero from the
// others, which leaves their sums as they would be without it.
func (a *attend) tile(first, n int) {
	isa, tokens, pages := a.e.isa, a.visible(first+n-1), a.e.slots.Rows[a.first].Pages[a.spanStart/graph.PageTokens:]
	padded := kernel.Pad(tokens)
	a.keys.Pages, a.values.Pages = pages[:padded/graph.PageTokens], pages
	isa.Scores(a.weights, a.queries.Slice(first, first+n), a.keys)

	for r := range n {
		weights := a.weights.Row(r, padded)
		for t := a.visible(first + r); t < padded; t++ {
			weights[t] = arith.NegInf
		}
		a.parts[r].Max = isa.Max(weights)
		a.parts[r].Sum = isa.ExpSum(weights, weights, a.parts[r].Max, a.op.Scale)
	}
	isa.Mix(a.mixed, a.weights.Slice(0, n), a.values, tokens)
	if a.visible(first) < tokens && !finite(a.mixed.Row(0, a.dim)) {
		// Zero times a later token's infinity or NaN is NaN, which must not reach back.
		for r := range n {
			isa.Mix(a.mixed.Slice(r, r+1), a.weights.Slice(r, r+1), a.values, a.visible(first+r))
		}
	}
}

func finite(x []float32) bool {
	for _, v := range x {
		if math.Float32bits(v)<<1 >= 0xff<<24 {
			return false
		}
	}
	return true
}
