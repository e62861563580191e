package backend

import (
	"lathe/internal/arith"
	"lathe/internal/graph"
)

// KeyGather decides which sequences of a step have their keys gathered, under decode context parallelism.
//
// A row's queries usually go to every rank, and every rank returns an unmerged result in FP32. If the ranks instead
// all-gather a sequence's keys, each of its rows goes to only one rank, which returns a finished result. That sends
// fewer bytes if the sequence has many rows for the length of its context. The CUDA back end and the simulator both
// follow this rule. All counts of bytes are what one rank sends in the target pass.
type KeyGather struct {
	// Ranks share the cache of each of Layers attention layers. Both are zero if no sparse layer's cache is
	// sharded by token: the keys of dense layers are never gathered.
	Ranks, Layers int
	// rowSaving is how many fewer bytes a row takes once its keys are gathered.
	rowSaving int
	keyDim    int
}

const (
	// maxGatheredBytes bounds one layer's gathered keys. It holds 466,000 of GLM-5.3's in BF16.
	maxGatheredBytes = 512 << 20
	// minLayerSaving is what a step must save in each layer, since a step that gathers keys runs without a CUDA graph.
	// NVLink takes an estimated 0.25 ms for these bytes.
	minLayerSaving = 64 << 20
)

// NewKeyGather takes the target pass of one rank's program.
func NewKeyGather(ops []graph.Op) (k KeyGather) {
	const bf16, fp32 = 2, 4 // bytes
	for _, op := range ops {
		switch op := op.(type) {
		case *graph.GlobalTopK:
			shards := op.Indexer.Cache.Shards
			candidates := (shards - 1) * fp32 * op.In.Width / shards
			k.rowSaving += candidates - candidates/op.Cache.Shards
		case *graph.Attention:
			if !op.ContextParallel || !op.Sparse {
				continue
			}
			k.Ranks = op.Cache.Shards
			k.Layers++
			k.keyDim = max(k.keyDim, op.HeadDim)
			otherHeads := op.Heads - op.Heads/k.Ranks
			usual := otherHeads * (bf16*op.HeadDim + fp32*op.OutDim())
			gathered := otherHeads * bf16 * (op.HeadDim + op.ValueDim) / k.Ranks
			k.rowSaving += usual - gathered
		}
	}
	return k
}

// A KeyGatherStep is the sequences chosen so far for one step.
type KeyGatherStep struct {
	KeyGather
	cache       arith.DType
	rows, pages int
}

// Step starts the choice for a step, given the dtype of the KV cache. It needs a sharded cache.
func (k KeyGather) Step(cache arith.DType) KeyGatherStep {
	return KeyGatherStep{KeyGather: k, cache: cache}
}

// pageBytes returns the size of one layer's page on all ranks together.
func (s *KeyGatherStep) pageBytes() int { return graph.PageTokens * s.keyDim * s.cache.Size() }

// pageCost returns the bytes that it takes to gather a page.
func (s *KeyGatherStep) pageCost() int { return s.Layers * (s.Ranks - 1) * s.pageBytes() / s.Ranks }

// Offer chooses a sequence if that saves bytes and its keys fit. context includes the rows.
func (s *KeyGatherStep) Offer(rows, context int) (chosen bool) {
	pages := (context + graph.PageTokens - 1) / graph.PageTokens
	if rows*s.rowSaving <= pages*s.pageCost() || (s.pages+pages)*s.pageBytes() > maxGatheredBytes {
		return false
	}
	s.rows += rows
	s.pages += pages
	return true
}

// Saving returns the bytes that the chosen sequences save. If it is zero, the step gathers no keys at all.
func (s *KeyGatherStep) Saving() int {
	saving := s.rows*s.rowSaving - s.pages*s.pageCost()
	if saving < s.Layers*minLayerSaving || s.cache == arith.F32 {
		return 0
	}
	return saving
}

// MaxPages bounds the pages that a step of some rows gathers.
func (k KeyGather) MaxPages(cache arith.DType, rows int) int {
	s := k.Step(cache)
	return min(maxGatheredBytes/s.pageBytes(), rows*k.rowSaving/s.pageCost())
}
