package kvcache

import (
	"slices"
	"testing"

	"lathe/internal/graph"
)

// A windowWorld is a cache of a model whose layers all have a window, and which has host memory to spare.
type windowWorld struct {
	*Cache
	// valued counts the calls of Config.Worth, which are a measure of the work of choosing pages.
	valued int
}

// fullWindowCache returns a cache in which every page is idle. Lower page numbers were used earlier.
func fullWindowCache(pages int) *windowWorld {
	w := &windowWorld{}
	w.Cache = New(Config{
		Pages: pages, PrefixCaching: true, Tiers: NewTiers(pages, nil),
		Groups: graph.CacheGroups{Window: pageTokens, WindowTables: 1, WindowOnly: true},
		Worth: func(use Use, _ int) float64 {
			w.valued++
			return use.At
		},
	})
	var chain Chain
	w.ExtendChain(&chain, "", make([]int32, pages*pageTokens))
	for n := range pages {
		var lease Lease
		w.Grow(&lease, pageTokens)
		w.StoreWindowPages(&lease, &chain, []int{n})
		w.Release(&lease, Use{Class: n % Classes, At: float64(n)})
	}
	return w
}

// step takes some pages for good, and saves ahead for the next step.
func (w *windowWorld) step(taken, needed, copyBudget int) *graph.Batch {
	batch := &graph.Batch{}
	w.config.Tiers.Begin(batch, copyBudget)
	w.Grow(&Lease{}, taken*pageTokens)
	w.SaveAhead(needed)
	w.config.Tiers.End(batch)
	return batch
}

func TestTheOldestWindowPagesAreSavedAheadWithinTheCopyBudget(t *testing.T) {
	w := fullWindowCache(160)
	for _, want := range [][]int32{{0, 1, 2, 3, 4, 5, 6}, {7, 8, 9}, nil} { // ten pages are a sixteenth of the cache
		var saved []int32
		for _, c := range w.step(0, 100, 7).Saves {
			saved = append(saved, c.From)
		}
		if !slices.Equal(saved, want) {
			t.Errorf("pages %v were saved, want %v", saved, want)
		}
	}
}

func TestSavingWindowPagesAheadCostsOnlyThePagesThatWereTaken(t *testing.T) {
	const pages, needed, taken = 4000, 200, 20
	w := fullWindowCache(pages)
	w.step(0, needed, pages)
	for range pages / taken { // until no page is idle
		w.valued = 0
		if batch := w.step(taken, needed, pages); len(batch.Evictions) > 0 || w.valued > taken*Classes {
			t.Fatalf("a step waited for %d copies, and valued %d pages", len(batch.Evictions), w.valued)
		}
	}
}
