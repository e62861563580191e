package kvcache

import (
	"cmp"
	"slices"
)

// Evicting a page that the host lacks delays the step, because the copy must end before the page is written again.
// This file offloads pages earlier than that, while a step computes or while the server is idle.

// A candidate is a leaf with its sort keys. With a sliding window, a search sorts thousands of them, and computing
// their worth in each comparison would take most of the scheduler's time.
type candidate struct {
	leaf          *node
	worth, usedAt float64
}

// A savedReserve is what remains of SaveAhead's last search, in a model with sliding windows. It covers some more
// evictions. It also expires after some steps, because the order of eviction changes.
type savedReserve struct{ pages, steps int }

const reserveSteps = 32

// SaveAhead offloads, while the step computes, about the pages that would be evicted if some more pages were needed. It
// must be the last change to the cache in a step.
func (c *Cache) SaveAhead(needed int) {
	left := needed - len(c.free)
	if c.config.Tiers == nil || left <= 0 {
		return
	}
	oldestLeaves := 7 // the first three levels of a heap
	if c.config.Groups.Window > 0 {
		// A window page has no parent to follow it, so there may be thousands of candidates. That is too many to sort
		// in every step, so each search goes further than this step needs, and lasts for several.
		if c.reserve.steps > 0 && c.reserve.pages >= left {
			c.reserve.steps--
			return
		}
		left += needed / 8
		c.reserve = savedReserve{pages: left, steps: reserveSteps}
		oldestLeaves += 2 * left
	}
	c.candidates = c.candidates[:0]
	for _, class := range c.leaves {
		for _, leaf := range class[:min(len(class), oldestLeaves)] {
			c.candidates = append(c.candidates, candidate{leaf, c.worth(leaf), leaf.use.At})
		}
	}
	slices.SortFunc(c.candidates, func(a, b candidate) int {
		if a.worth != b.worth {
			return cmp.Compare(a.worth, b.worth)
		}
		return cmp.Compare(a.usedAt, b.usedAt)
	})
	for _, next := range c.candidates {
		// Eviction would go up from the leaf as far as a page that is held, or that another context shares.
		for n := next.leaf; left > 0 && n.isPage() && n.holders == 0 && len(n.children) <= 1; n = n.parent {
			if n.full() && !c.config.Tiers.offload(c.keys[n.page], n.page, false) {
				c.reserve = savedReserve{}
				return
			}
			left--
		}
	}
}

func (c *Cache) markUnflushed(n *node) {
	if c.config.Tiers.hasDisk() && !n.unflushed {
		n.unflushed = true
		c.unflushed = append(c.unflushed, n)
	}
}

// Flush offers each new page to the disk once, the latest first, as far as the step's copy budget allows. It must be
// the last change to the cache in a step.
func (c *Cache) Flush() {
	var previous *node
	for i, n := range slices.Backward(c.unflushed) {
		if n.cached() && n.full() {
			if !c.config.Tiers.flush(c.keys[n.page], n.page) {
				return
			}
			if previous == nil || previous.parent != n {
				c.flushedTips = append(c.flushedTips, n)
			}
			previous = n
		}
		n.unflushed = false
		c.unflushed = c.unflushed[:i]
	}
	// The disk's LRU order is corrected once the writes have ended, or sooner if the list of tips grows too long.
	if len(c.flushedTips) > 0 && (!c.config.Tiers.Busy() || len(c.flushedTips) > c.Size()) {
		for _, tip := range slices.Backward(c.flushedTips) {
			c.TouchOnDisk(Match{last: tip})
		}
		c.flushedTips = c.flushedTips[:0]
	}
}

// TouchOnDisk makes a match's pages the disk's most recently used. Its first page becomes the most recent of all,
// because a page is useless without the pages before it.
func (c *Cache) TouchOnDisk(m Match) {
	if !c.config.Tiers.hasDisk() {
		return
	}
	for n := m.last; n.isPage(); n = n.parent {
		c.config.Tiers.disk.Touch(c.keys[n.page])
	}
}
