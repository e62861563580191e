package cpu

import (
	"math"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
)

// An indexerStage computes a SparseIndexer. It has a task for each block of rows, which reads the cached keys once for
// the whole block. If there are fewer blocks than threads, a scanStage has already scored the keys, and the task only
// selects.
type indexerStage struct {
	e       *executor
	op      *graph.SparseIndexer
	blocks  []block
	scanned bool
}

// A scanStage divides the scoring of each block among all threads. The sort keys of block n go to worker n's buffer.
type scanStage struct{ *indexerStage }

// indexQueries is about how many queries a block has. It is four panels.
const indexQueries = 64

// indexRows returns the number of rows in a block.
func indexRows(op *graph.SparseIndexer) int {
	return min(max(1, indexQueries*op.K.Width/op.Q.Width), graph.PageTokens)
}

// sortKeyCount returns how many sort keys a worker needs room for.
func sortKeyCount(op *graph.SparseIndexer, limits backend.Limits) int {
	return indexRows(op) * (limits.Longest() / op.Cache.TokensPerEntry)
}

func (e *executor) newIndexer(op *graph.SparseIndexer) *indexerStage {
	e.needScratch(scorerFloats(indexRows(op)*op.Q.Width/op.K.Width, op.K.Width), 0)
	for _, w := range e.pool.workers {
		if n := sortKeyCount(op, e.limits); len(w.sortKeys) < n {
			w.sortKeys = make([]uint32, n)
		}
	}
	return &indexerStage{e: e, op: op, blocks: make([]block, 0, e.limits.Rows/indexRows(op)+e.limits.Slots)}
}

func (s scanStage) prepare() int {
	s.blocks = s.e.cutRuns(s.blocks[:0], indexRows(s.op))
	s.scanned = len(s.blocks) < len(s.e.pool.workers)
	if !s.scanned {
		return 0
	}
	return len(s.blocks) * len(s.e.pool.workers)
}

func (s scanStage) run(w *worker, task int) {
	workers := s.e.pool.workers
	s.score(w, workers[task/len(workers)], s.blocks[task/len(workers)], task%len(workers), len(workers))
}

func (s *indexerStage) prepare() int { return len(s.blocks) }

func (s *indexerStage) run(w *worker, task int) {
	b := s.blocks[task]
	holder := w
	if s.scanned {
		holder = s.e.pool.workers[task]
	} else {
		s.score(w, w, b, 0, 1)
	}
	for i := range b.rows {
		keys := s.sortKeys(holder, b, i)
		if s.op.LocalTopK {
			s.listCandidates(b.first+i, keys)
		} else {
			s.listTokens(b.first+i, keys)
		}
	}
}

// pools returns how many pools are complete at row r.
func (s *indexerStage) pools(r int) int {
	return (s.e.slots.Rows[r].Index + 1) / s.op.Cache.TokensPerEntry
}

// sortKeys returns the buffer for row i of a block. It has the arith.DescendingKey of the score of each complete pool
// that this rank holds. The rows are as far apart as the block's last row is long.
func (s *indexerStage) sortKeys(holder *worker, b block, i int) []uint32 {
	held := func(r int) int { return s.op.Cache.HeldEntries(s.pools(r), s.op.Cache.ShardIndex) }
	return holder.sortKeys[i*held(b.first+b.rows-1):][:held(b.first+i)]
}

// listTokens writes row r of the output: the tokens of the selected pools, and then those of the incomplete pool.
func (s *indexerStage) listTokens(r int, keys []uint32) {
	pool := s.op.Cache.TokensPerEntry
	out := s.e.row(s.op.Out, r)[:0]
	next := 0
	if len(keys) > s.op.TopK {
		limit, ties := smallest(keys, s.op.TopK)
		for p, key := range keys {
			if key == limit {
				ties--
			}
			for i := 0; i < pool && (key < limit || key == limit && ties >= 0); i++ {
				out = append(out, float32(p*pool+i))
			}
		}
		next = len(keys) * pool
	}
	for ; next <= s.e.slots.Rows[r].Index; next++ {
		out = append(out, float32(next))
	}
}

// listCandidates writes row r of the output of an indexer that has LocalTopK.
func (s *indexerStage) listCandidates(r int, keys []uint32) {
	cache := s.op.Cache
	topK := s.op.TopK
	out := s.e.row(s.op.Out, r)
	limit, ties := uint32(math.MaxUint32), topK
	for i := 0; s.pools(r) <= topK && i < len(keys); i++ {
		keys[i] = arith.DescendingKey(0)
	}
	if len(keys) > topK {
		limit, ties = smallest(keys, topK)
	}
	for i, key := range keys {
		if key == limit {
			ties--
		}
		if key < limit || key == limit && ties >= 0 {
			out[0] = float32(cache.HeldEntry(i))
			out[topK] = arith.FromDescendingKey(key)
			out = out[1:]
		}
	}
}

// score computes the sort keys for one part of a block's pools, into holder's buffer. It does nothing if the context is
// so short that every pool is selected.
func (s *indexerStage) score(w, holder *worker, b block, part, parts int) {
	e := s.e
	op := s.op
	scratch := scratchArena(w.scratch)
	last := b.first + b.rows - 1
	if s.pools(last) <= op.TopK {
		return
	}
	heads := op.Q.Width / op.K.Width
	row := &e.slots.Rows[last]
	held := len(s.sortKeys(holder, b, b.rows-1))
	scorer := e.newScorer(&scratch, e.values[op.Q.ID].Slice(b.first, last+1), heads, op.K.Width)
	for first, end := held*part/parts, held*(part+1)/parts; first < end; first += scoredKeys {
		n := min(scoredKeys, end-first)
		e.score(&scorer, n, func(i int) []byte {
			return e.entry(op.Cache, row, op.Cache.HeldEntry(first+i), 0)
		})
		for r := range b.rows {
			var weights []float32
			if op.Weights != nil {
				weights = e.row(op.Weights, b.first+r)
			}
			keys := holder.sortKeys[r*held+first:][:n]
			scores := scorer.scores.FromColumn(r * heads)
			for i := range keys {
				keys[i] = arith.DescendingKey(poolScore(scores.Row(i, heads), weights))
			}
		}
	}
}

func poolScore(scores, weights []float32) (sum float32) {
	if weights == nil {
		for _, score := range scores {
			sum += arith.ReLU(score)
		}
		return sum
	}
	for h, weight := range weights[:len(scores)] {
		sum += float32(arith.ReLU(scores[h]) * weight)
	}
	return sum
}

// smallest is a radix select. It returns the largest of the k smallest keys, and how many of those k keys equal it.
func smallest(keys []uint32, k int) (limit uint32, ties int) {
	for shift := 24; shift >= 0; shift -= 8 {
		var counts [256]int
		for _, key := range keys {
			if (key^limit)>>8>>shift == 0 {
				counts[uint8(key>>shift)]++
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
