package cpu

import (
	"math"
	"slices"
	"sort"

	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// This file computes dense GQA attention.
//
// Within a page, a KV head stores its keys as one panel whose outputs are the tokens, and then its values as panels
// whose inputs are the tokens. The matmul kernels can then read both directly. This requires that a page has as many
// tokens as a panel has outputs.
var _ [0]struct{} = [graph.PageTokens - kernel.Width]struct{}{}

// blockQueries is about how many queries attend to a span while that span is in the core's cache.
const blockQueries = 8 * kernel.MaxTileRows

// headBytes returns the size of one KV head's keys and values in a page.
func headBytes(dim int, f arith.DType) int {
	return kernel.KeyBytes(f, dim) + kernel.ValueBytes(f, dim)
}

// cacheWrite returns the function that rounds one row's keys and values into its page.
func (e *executor) cacheWrite(cache *graph.State, keys, values *graph.Value) func(r int) {
	format := e.limits.Cache
	dim := keys.Width / cache.Heads
	// A token behind a sliding window is masked by a weight of zero, which would not hide a NaN among its values. So
	// that NaN is moved to the key, where it reaches exactly the rows that see the token.
	nanKey := slices.Repeat([]float32{float32(math.NaN())}, dim)
	zeroValue := make([]float32, dim)
	return func(r int) {
		row := &e.slots.Rows[r]
		state := e.page(e.pageTable(cache, r)[row.Index/graph.PageTokens])[e.stateAt[cache.ID]:]
		k := e.row(keys, r)
		v := e.row(values, r)
		token := row.Index % graph.PageTokens
		for h := range cache.Heads {
			head := state[h*headBytes(dim, format):]
			key, value := k[h*dim:][:dim], v[h*dim:][:dim]
			if cache.Window > 0 && !staysFinite(value, format) {
				key, value = nanKey, zeroValue
			}
			e.isa.StoreKey(head, format, token, key)
			e.isa.StoreValue(head[kernel.KeyBytes(format, dim):], format, token, value)
		}
	}
}

// pageTable returns the page table in which row r finds a layer's KV cache.
func (e *executor) pageTable(cache *graph.State, r int) []int32 {
	return e.slots.PageTable(&e.slots.Rows[r], e.tableOf[cache.ID])
}

// staysFinite reports whether every element is finite once it is rounded to a format.
func staysFinite(x []float32, format arith.DType) bool {
	const fitsEveryFormat = 256
	for _, v := range x {
		if v*v < fitsEveryFormat*fitsEveryFormat {
			continue
		}
		var rounded [4]byte
		format.Store(rounded[:], 0, v)
		if !finite([]float32{format.Load(rounded[:], 0)}) {
			return false
		}
	}
	return true
}

// An attentionStage has a task for each pair of a block and a KV head. If the spanStage before it has computed a
// block's spans, the task only merges them.
type attentionStage struct {
	e         *executor
	op        *graph.Attention
	sinks     []float32
	blockRows int
	blocks    []block
}

// A block is some consecutive rows of one sequence.
type block struct {
	first, rows int
	// firstSpan is the first span that the block attends to. It is set only with partials.
	firstSpan int
	// partials receives the results of the block's spans if a spanStage computes them, and is nil otherwise.
	partials []float32
}

// cutRuns cuts each sequence's rows into blocks of at most the given size, and appends those blocks.
func (e *executor) cutRuns(blocks []block, rows int) []block {
	for _, run := range e.slots.Runs {
		for r := 0; r < run.Rows; r += rows {
			blocks = append(blocks, block{first: run.First + r, rows: min(rows, run.Rows-r)})
		}
	}
	return blocks
}

func (e *executor) newAttention(op *graph.Attention) *attentionStage {
	s := &attentionStage{e: e, op: op, sinks: e.vectors[op.Sinks], blockRows: max(1, blockQueries/op.GroupSize())}
	s.blocks = make([]block, 0, e.limits.Rows/s.blockRows+e.limits.Slots)
	queries := s.blockRows * op.GroupSize()
	dim := stride(op.HeadDim)
	e.needScratch((2*queries+kernel.MaxTileRows)*dim+kernel.MaxTileRows*stride(graph.SpanTokens), queries)
	return s
}

func (s *attentionStage) prepare() int { return len(s.blocks) * s.op.Cache.Heads }

func (s *attentionStage) hasOwners() bool { return s.e.ownsRows(len(s.e.slots.Rows)) }

func (s *attentionStage) firstTask(thread int) int { return s.firstBlock(thread) * s.op.Cache.Heads }

// firstBlock returns the first block whose middle row belongs to the given thread or a later one.
func (s *attentionStage) firstBlock(thread int) int {
	firstRow := thread * len(s.e.slots.Rows) / len(s.e.pool.workers)
	return sort.Search(len(s.blocks), func(i int) bool { return s.blocks[i].first+s.blocks[i].rows/2 >= firstRow })
}

// locate returns a task's block and KV head. Consecutive tasks take one head through all the blocks of one thread. The
// last blocks of a prefill chunk have the longest context, so they start first.
func (s *attentionStage) locate(task int) (block, int) {
	first, end := 0, len(s.blocks)
	if s.hasOwners() {
		owner := sort.Search(len(s.e.pool.workers), func(thread int) bool { return s.firstTask(thread+1) > task })
		first = s.firstBlock(owner)
		end = s.firstBlock(owner + 1)
	}
	own := task - first*s.op.Cache.Heads
	return s.blocks[end-1-own%(end-first)], own / (end - first)
}

// attend is the work of one block on one KV head. Its queries are ordered by row, and then by query head within the GQA
// group.
type attend struct {
	*attentionStage
	block
	head, dim, group int
	// The first row sees the tokens up to index. Each later row sees rise more: one if attention is causal, else zero.
	index, rise int
	// window is the sliding window, or zero if no row of the block has a token behind it.
	window       int
	queries      kernel.Inputs
	keys, values kernel.Paged
	spanStart    int
	// These hold the results of one tile of queries over one span: the softmax weights, the weighted sums of the
	// values, and each query's softmax maximum and sum.
	weights kernel.Inputs
	sums    kernel.Rows
	parts   [kernel.MaxTileRows]arith.Softmax
}

func (s *attentionStage) attend(scratch *scratchArena, b block, head int) attend {
	e := s.e
	op := s.op
	dim := s.op.HeadDim
	a := attend{attentionStage: s, block: b, head: head, dim: dim, group: op.GroupSize(),
		index:   e.slots.Rows[b.first].ContextLen(op) - 1,
		queries: e.inputs(scratch, s.blockRows*op.GroupSize(), dim, e.limits.Cache),
		weights: e.inputs(scratch, kernel.MaxTileRows, graph.SpanTokens, e.limits.Cache),
		sums:    scratch.rows(kernel.MaxTileRows, dim)}
	if !op.NonCausal && !op.Bidirectional {
		a.rise = 1
	}
	if op.FirstKey(a.index+(b.rows-1)*a.rise) > 0 {
		a.window = op.Window
	}
	a.keys = kernel.Paged{DType: e.limits.Cache, PageStride: e.pageBytes, Dim: dim,
		Data: e.cache[e.stateAt[op.Cache.ID]+head*headBytes(dim, e.limits.Cache):]}
	a.values = a.keys
	// A head's values follow its keys and are needed next, so the kernel prefetches them.
	a.keys.Ahead = kernel.KeyBytes(e.limits.Cache, dim)
	a.values.Data = a.keys.Data[a.keys.Ahead:]
	a.queries.N = 0
	a.add(b)
	return a
}

// add appends a block's queries. A second block may join only for spans that both blocks see in full and in the same
// pages.
func (a *attend) add(b block) {
	for q := range b.rows * a.group {
		a.e.isa.SetInputs(a.queries, a.queries.N, a.headOf(a.op.Q, b, q))
		a.queries.N++
	}
}

// headOf returns the columns of v that belong to query q of a block.
func (a *attend) headOf(v *graph.Value, b block, q int) []float32 {
	return a.e.row(v, b.first+q/a.group)[(a.head*a.group+q%a.group)*a.dim:][:a.dim]
}

func (s *attentionStage) run(w *worker, task int) {
	scratch := scratchArena(w.scratch)
	b, head := s.locate(task)
	a := s.attend(&scratch, b, head)
	n := a.queries.N
	out := scratch.rows(n, a.dim)
	totals := w.totals[:n]
	for q := range n {
		clear(out.Row(q, a.dim))
		totals[q] = arith.Softmax{Max: arith.NegInf}
	}
	merge := func(first int, sums kernel.Rows) {
		s.e.isa.Merge(out.Slice(first, n), sums, a.dim, s.op.Scale, totals[first:], a.parts[:])
	}
	a.spanStart = s.op.FirstKey(a.index) / graph.SpanTokens * graph.SpanTokens
	for ; a.visible(n-1) > 0; a.spanStart += graph.SpanTokens {
		if a.partials == nil {
			a.span(merge)
			continue
		}
		for q, end := a.firstSeeing(), a.endSeeing(); q < end; q += kernel.MaxTileRows {
			sums := a.partialRows(a.block).Slice(q, min(q+kernel.MaxTileRows, end))
			for r := range sums.N {
				partial := sums.Row(r, a.dim+2)
				a.parts[r] = arith.Softmax{Max: partial[a.dim], Sum: partial[a.dim+1]}
			}
			merge(q, sums)
		}
	}
	for q := range n {
		total := s.op.AddSink(totals[q], s.sinks, head*a.group+q%a.group)
		s.e.isa.Scale(a.headOf(s.op.Out, a.block, q), out.Row(q, a.dim), 1/total.Sum)
	}
}

// visible returns how many tokens of the current span are not later than query q.
func (a *attend) visible(q int) int {
	return min(a.index+q/a.group*a.rise+1-a.spanStart, graph.SpanTokens)
}

// behindWindow returns how many tokens of the current span are too early for query q to see.
func (a *attend) behindWindow(q int) int {
	if a.window == 0 {
		return 0
	}
	return max(0, a.index+q/a.group*a.rise+1-a.window-a.spanStart)
}

// endSeeing returns the query after the last that sees any token of the current span.
func (a *attend) endSeeing() int {
	if a.window == 0 || a.rise == 0 {
		return a.queries.N
	}
	return min(a.queries.N, (a.spanStart+graph.SpanTokens-1+a.window-a.index)*a.group)
}

// firstSeeing returns the first query that sees any token of the current span.
func (a *attend) firstSeeing() int { return max(0, a.spanStart-a.index) * a.group }

// span computes the current span, tile by tile. It calls result with each tile's first query and weighted sums, while
// a.parts holds that tile's softmax maximums and sums.
func (a *attend) span(result func(first int, sums kernel.Rows)) {
	end := a.endSeeing()
	for q, tile := a.firstSeeing(), 0; q < end; q += tile {
		tile = a.e.isa.NextTile(end - q)
		a.tile(q, tile)
		result(q, a.sums.Slice(0, tile))
	}
}

// tile computes n queries, starting at first, over the current span. A token that only later queries see gets a weight
// of zero from the earlier ones, which leaves their sums exactly as they would be without that token. So does a token
// that is behind the window of the later queries.
func (a *attend) tile(first, n int) {
	isa := a.e.isa
	// Pages behind the window of every query may have been freed. Skipping whole pages moves no token to another lane
	// of the softmax's sum.
	skipped := a.behindWindow(first) / graph.PageTokens * graph.PageTokens
	visible := func(r int) int { return a.visible(first+r) - skipped }
	tokens := visible(n - 1)
	pages := a.e.pageTable(a.op.Cache, a.first)[(a.spanStart+skipped)/graph.PageTokens:]
	padded := kernel.Pad(tokens)
	a.keys.Pages = pages[:padded/graph.PageTokens]
	a.values.Pages = pages
	isa.Scores(a.weights.Rows, a.queries.Slice(first, first+n), a.keys)

	for r := 0; r < n && visible(r) < padded; r++ {
		weights := a.weights.Row(r, padded)
		for t := visible(r); t < padded; t++ {
			weights[t] = arith.NegInf
		}
	}
	for r := 0; r < n && a.window > 0; r++ {
		weights := a.weights.Row(r, padded)
		for t := range a.behindWindow(first+r) - skipped {
			weights[t] = arith.NegInf
		}
	}
	isa.Softmax(a.weights.Slice(0, n), padded, a.op.Scale, a.parts[:])
	isa.WeightedValues(a.sums, a.weights.Slice(0, n), a.values, tokens)
	if visible(0) < tokens && !finite(a.sums.Row(0, a.dim)) {
		// Zero times a later token's infinity or NaN is NaN, which must not reach an earlier row. So each query is
		// computed again with only the tokens that it sees.
		for r := range n {
			isa.WeightedValues(a.sums.Slice(r, r+1), a.weights.Slice(r, r+1), a.values, visible(r))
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
