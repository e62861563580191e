package cpu

import (
	"cmp"
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
)

// The caches of an Index and of the attention behind it keep each entry in one piece, so that scattered
// ones can be read alone. Here it is a row's queries that form the panels, and entries pass by as rows.

// entry returns a head of entry number n: its key, and then any value.
func (e *executor) entry(s *graph.State, row *host.Row, n, head int) []byte {
	size := s.Width * e.limits.Cache.Size()
	page, slot := s.Place(n)
	return e.page(row.Pages[page])[e.stateAt[s.ID]+(slot*s.Heads+head)*size:][:size]
}

// entryWrite returns the function that rounds a row's entry into its page. v may be nil.
func (e *executor) entryWrite(s *graph.State, k, v *graph.Value) func(r int) {
	dim := k.Width / s.Heads
	return func(r int) {
		row := &e.slots.Rows[r]
		for h := 0; h < s.Heads && (row.Index+1)%s.Every == 0 && s.Keeps(row.Index/s.Every); h++ {
			entry := e.entry(s, row, row.Index/s.Every, h)
			for d, x := range e.row(k, r)[h*dim:][:dim] {
				if e.limits.Cache.Store(entry, d, x); v != nil {
					e.limits.Cache.Store(entry, dim+d, e.row(v, r)[h*dim+d])
				}
			}
		}
	}
}

// scoredKeys is how many keys are widened at once.
const scoredKeys = 8 * kernel.TileRows

// A scorer multiplies some queries with the keys of any entries.
type scorer struct {
	queries      kernel.Panels
	keys, scores kernel.Rows // scores is [key][query]
}

func scorerFloats(queries, dim int) int {
	return kernel.Pad(queries)*stride(dim) + scoredKeys*(stride(dim)+stride(queries))
}

func newScorer(scratch *carver, queries []float32, dim int) scorer {
	n := len(queries) / dim
	panels := scratch.rows(kernel.Pad(n), dim).Data[:kernel.Pad(n)*dim]
	clear(panels[(kernel.Pad(n)-kernel.Width)*dim:])
	for q := range n {
		column := panels[q/kernel.Width*kernel.Width*dim+q%kernel.Width:]
		for d, x := range queries[q*dim:][:dim] {
			column[d*kernel.Width] = x
		}
	}
	return scorer{kernel.Panels{Data: asBytes(panels), Format: arith.F32, Inputs: dim}, scratch.rows(scoredKeys, dim), scratch.rows(scoredKeys, n)}
}

// score takes up to scoredKeys entries.
func (e *executor) score(s *scorer, n int, entry func(i int) []byte) {
	for i := range n {
		e.isa.Widen(s.keys.Row(i, s.queries.Inputs), kernel.Width, entry(i), e.limits.Cache, s.queries.Inputs)
	}
	e.isa.Linear(s.scores, s.keys.Slice(0, n), s.queries)
}

// An indexStage has a task for each row.
type indexStage struct {
	e  *executor
	op *graph.Index
}

func (e *executor) newIndex(op *graph.Index) *indexStage {
	e.needScratch(scorerFloats(op.Q.Width/op.K.Width, op.K.Width), 0)
	for _, w := range e.pool.workers {
		if pools := cmp.Or(e.limits.Context, e.limits.Pages*graph.PageTokens) / op.Cache.Every; len(w.ranks) < pools {
			w.ranks = make([]uint32, pools)
		}
	}
	return &indexStage{e, op}
}

func (s *indexStage) prepare() int { return len(s.e.slots.Rows) }

func (s *indexStage) run(w *worker, r int) {
	if s.op.Nominates {
		s.nominate(w, r)
		return
	}
	row, pool, out := &s.e.slots.Rows[r], s.op.Cache.Every, s.e.row(s.op.Out, r)[:0]
	ranks, next := w.ranks[:(row.Index+1)/pool], 0
	if len(ranks) > s.op.Top {
		s.rank(w, r, ranks)
		limit, ties := smallest(ranks, s.op.Top)
		for p, rank := range ranks {
			if rank == limit {
				ties--
			}
			for i := 0; i < pool && (rank < limit || rank == limit && ties >= 0); i++ {
				out = append(out, float32(p*pool+i))
			}
		}
		next = len(ranks) * pool
	}
	for ; next <= row.Index; next++ {
		out = append(out, float32(next))
	}
}

func (s *indexStage) nominate(w *worker, r int) {
	cache, top, out := s.op.Cache, s.op.Top, s.e.row(s.op.Out, r)
	pools := (s.e.slots.Rows[r].Index + 1) / cache.Every
	ranks, limit, ties := w.ranks[:cache.Kept(pools, cache.Part)], uint32(math.MaxUint32), top
	for i := range ranks {
		ranks[i] = arith.Descending(0)
	}
	if pools > top {
		s.rank(w, r, ranks)
	}
	if len(ranks) > top {
		limit, ties = smallest(ranks, top)
	}
	for i, rank := range ranks {
		if rank == limit {
			ties--
		}
		if rank < limit || rank == limit && ties >= 0 {
			out[0], out[top], out = float32(i*cache.Ways+cache.Part), arith.FromDescending(rank), out[1:]
		}
	}
}

// rank scores the pools that this rank keeps.
func (s *indexStage) rank(w *worker, r int, ranks []uint32) {
	e, op, scratch := s.e, s.op, carver(w.scratch)
	scorer, row := newScorer(&scratch, e.row(op.Q, r), op.K.Width), &e.slots.Rows[r]
	var weights []float32
	if op.Weights != nil {
		weights = e.row(op.Weights, r)
	}
	for first := 0; first < len(ranks); first += scoredKeys {
		n := min(scoredKeys, len(ranks)-first)
		e.score(&scorer, n, func(i int) []byte { return e.entry(op.Cache, row, (first+i)*op.Cache.Ways+op.Cache.Part, 0) })
		for i := range n {
			var sum float32
			for h, score := range scorer.scores.Row(i, op.Q.Width/op.K.Width) {
				if score = arith.Positive(score); weights != nil {
					score *= weights[h]
				}
				sum += float32(score)
			}
			ranks[first+i] = arith.Descending(sum)
		}
	}
}

// smallest returns the largest of the k smallest ranks, and how many of those k equal it.
func smallest(ranks []uint32, k int) (limit uint32, ties int) {
	for shift := 24; shift >= 0; shift -= 8 {
		var counts [256]int
		for _, rank := range ranks {
			if (rank^limit)>>8>>shift == 0 {
				counts[uint8(rank>>shift)]++
			}
		}
		digit := 0
		for ; k > counts[digit]; digit++ {
			k -= counts[digit]
		}
		limit |= uint32(digit) << shift
	}
	return limit, k
}

// A sparseStage has a task for each row, key head and share of that head's queries.
type sparseStage struct {
	e       *executor
	op      *graph.Attention
	queries int // in a share
	shares  int
}

// mixedColumns is how many columns of a span's values are widened at once.
const mixedColumns = 8 * kernel.Width

func (e *executor) newSparse(op *graph.Attention) *sparseStage {
	n := op.Group()
	e.needScratch(scorerFloats(n, op.Dim())+n*(stride(graph.SpanTokens)+stride(mixedColumns)+stride(2))+graph.SpanTokens*stride(mixedColumns), n)
	return &sparseStage{e: e, op: op}
}

func (s *sparseStage) prepare() int {
	heads := len(s.e.slots.Rows) * s.op.Cache.Heads
	s.queries = kernel.Pad(ceilDiv(s.op.Group(), ceilDiv(len(s.e.pool.workers), heads)))
	s.shares = ceilDiv(s.op.Group(), s.queries)
	return heads * s.shares
}

func (s *sparseStage) run(w *worker, task int) {
	e, op, dim, valueDim := s.e, s.op, s.op.Dim(), s.op.ValueDim()
	r, head, share := task/s.shares/op.Cache.Heads, task/s.shares%op.Cache.Heads, task%s.shares
	first, n, row := head*op.Group()+share*s.queries, min(s.queries, op.Group()-share*s.queries), &e.slots.Rows[r]
	scratch := carver(w.scratch)
	scorer := newScorer(&scratch, e.row(op.Q, r)[first*dim:][:n*dim], dim)
	weights, mixed, blends := scratch.rows(n, graph.SpanTokens), scratch.rows(n, mixedColumns), scratch.rows(n, 2)
	out := kernel.Rows{Data: e.row(op.Out, r)[first*op.OutDim():][:n*op.OutDim()], Stride: op.OutDim()}
	clear(out.Data)
	for q := range n {
		w.totals[q] = arith.Softmax{Max: arith.NegInf}
	}

	for chosen := op.Listed(e.row(op.List(), r), row.Index); len(chosen) > 0; {
		span := chosen[:min(len(chosen), graph.SpanTokens)]
		chosen = chosen[len(span):]
		var entries [graph.SpanTokens][]byte
		for t, token := range span {
			entries[t] = e.entry(op.Cache, row, int(token), head)
		}
		for from := 0; from < len(span); from += scoredKeys {
			keys := min(scoredKeys, len(span)-from)
			e.score(&scorer, keys, func(i int) []byte { return entries[from+i] })
			for q := range n {
				for i, to := 0, weights.Row(q, len(span))[from:][:keys]; i < len(to); i++ {
					to[i] = scorer.scores.Data[i*scorer.scores.Stride+q]
				}
			}
		}
		for q := range n {
			own, blend := weights.Row(q, len(span)), blends.Row(q, 2)
			part := arith.Softmax{Max: e.isa.Max(own)}
			part.Sum = e.isa.ExpSum(own, own, part.Max, op.Scale)
			blend[0], blend[1] = w.totals[q].Merge(part, op.Scale)
		}
		for from := 0; from < valueDim; from += mixedColumns {
			columns := min(mixedColumns, valueDim-from)
			e.isa.Linear(mixed, weights, s.values(scratch, entries[:len(span)], from, columns))
			for q := range n {
				e.isa.Blend(out.Row(q, valueDim)[from:][:columns], blends.Row(q, 2)[0], mixed.Row(q, columns), blends.Row(q, 2)[1])
			}
		}
	}
	for q := range n {
		op.Finish(out.Row(q, out.Stride), w.totals[q])
	}
}

// values widens some columns of the entries' values into panels.
func (s *sparseStage) values(room []float32, entries [][]byte, from, columns int) kernel.Panels {
	if s.op.V != nil {
		from += s.op.Dim()
	}
	format := s.e.limits.Cache
	for t, entry := range entries {
		s.e.isa.Widen(room[t*kernel.Width:], len(entries)*kernel.Width, entry[from*format.Size():], format, columns)
	}
	return kernel.Panels{Data: asBytes(room[:len(entries)*kernel.Pad(columns)]), Format: arith.F32, Inputs: len(entries)}
}
