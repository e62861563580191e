package cuda

import (
	"math"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

const (
	// maxSortKeyBytes bounds the scores that wait for the top-k. A step with more rows takes them in several waves.
	maxSortKeyBytes = 256 << 20
	maxWaveRows     = 256
	// maxSlices bounds the blocks that select from one row. Together, a wave's rows have at most maxWaveRows.
	maxSlices = 16
)

// An indexerPlanner plans the sparse indexers, which choose the tokens that sparse attention sees.
type indexerPlanner struct {
	// The layers share this scratch. A wave has a sort key for each row and pool, the pools that each slice of a row
	// proposes, and a counter for each row.
	sortKeys, proposals, arrivals *buffer
}

// indexerUsesTensorCores requires that a warp's registers hold the queries of a row.
func (p *plan) indexerUsesTensorCores(op *graph.SparseIndexer) bool {
	dim := op.K.Width
	return p.rounds() && op.Q.Width/dim <= 32 && dim <= 128 && dim%16 == 0
}

func (ip *indexerPlanner) addStage(p *plan, op *indexerOp) {
	dim := op.K.Width
	poolTokens := op.Cache.TokensPerEntry
	pools := p.limits.Context/poolTokens/op.Cache.Shards + 1
	waveRows := min(p.limits.Rows, maxWaveRows, max(8, maxSortKeyBytes/(4*pools)))
	// With this many slices, the last block has about as many proposals to select from as a slice has pools.
	slices := max(1, min(int(math.Sqrt(float64(pools/op.TopK))), maxSlices))
	sortKeys := view{buffer: p.grow(&ip.sortKeys, 4*waveRows*pools), stride: pools}
	proposals := p.grow(&ip.proposals, 2*4*min(maxWaveRows, waveRows*slices)*op.TopK)
	if ip.arrivals == nil {
		ip.arrivals = p.counters(maxWaveRows)
	}
	cache, queries, weights := p.cache.views[op.Cache], p.views[op.q], p.views[op.Weights]
	rope, angles := p.fusedRope(op.qRope)
	out := p.indices(op.Out)

	const shared = "TOP_K=%d POOL=%d SHARDS=%d "
	score := p.kernel("sparse_indexer", shared+"HEADS=%d DIM=%d CACHED=%s TENSOR_CORES=%t %s",
		op.TopK, poolTokens, op.Cache.Shards, op.Q.Width/dim, dim, cache.cached(),
		p.indexerUsesTensorCores(op.SparseIndexer), rope.macros())
	selectTopK := p.kernel("sparse_top_k", shared+"THREADS=%d LOCAL_TOP_K=%t",
		op.TopK, poolTokens, op.Cache.Shards, min(blockSize(pools, 64), 512), op.LocalTopK)
	p.add(op.Out, &task{name: "sparse indexer", kind: backend.IndexerKernel, issue: func(q *queue, rows int) {
		for first := 0; first < rows; first += waveRows {
			wave := min(waveRows, rows-first)
			q.launch(score, driver.Grid{max(p.card.SMs, 2*wave), 1},
				p.step, first, wave, queries, angles, weights, cache, op.Cache.ShardIndex, sortKeys)
			q.launch(selectTopK, driver.Grid{wave, min(slices, maxWaveRows/wave)},
				p.step, first, op.Cache.ShardIndex, sortKeys, proposals, ip.arrivals, out)
		}
	}, cost: func(size stepSize) (bytes, flops int) {
		return size.keys / poolTokens * dim * cache.format.Size(), 2 * size.pairs / poolTokens * op.Q.Width
	}})
}

func addGlobalTopK(p *plan, op *graph.GlobalTopK) {
	topK := op.Indexer.TopK
	keys := op.Indexer.Cache
	localBest := p.views[op.In]
	out := p.indices(op.Out)
	spec := p.kernel("global_top_k", "THREADS=%d TOP_K=%d POOL=%d SHARDS=%d CACHE_SHARDS=%d",
		min(blockSize(topK*keys.Shards, 16), 512), topK, keys.TokensPerEntry, keys.Shards, op.Cache.Shards)
	t := &task{name: "global top-k", kind: backend.IndexerKernel, issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, 1}, p.step, localBest, op.Cache.ShardIndex, 1, out)
	}}
	if k := &p.gather; p.gathersKeys() {
		t.gathering = func(q *queue) {
			common, share := k.counts()
			if common > 0 {
				q.launch(spec, driver.Grid{common, 1}, k.common.step, localBest, op.Cache.ShardIndex, 1, out)
			}
			q.launch(spec, driver.Grid{share, 1},
				k.share.step, localBest.from(common), 0, op.Cache.Shards, out.from(common))
		}
	}
	p.add(op.Out, t)
}
