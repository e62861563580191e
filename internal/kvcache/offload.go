package kvcache

import (
	"cmp"
	"slices"
)

// Evicting a page that the host lacks delays the step, because the copy must end before the page is written again.
// This file offloads pages earlier than that, while a step computes or while the server is idle.

// SaveAhead offloads, while the step computes, about the pages that would be evicted if some more pages were needed. It
// must be the last change to the cache in a step.
func (c *Cache) SaveAhead(needed int) {
	left := needed - len(c.free)
	if c.config.Tiers == nil || left <= 0 {
		return
	}
	if c.config.Groups.Window > 0 {
		c.evictAhead(min(needed, c.Size()/evictAheadDivisor))
		return
	}
	const oldestLeaves = 7 // the first three levels of a heap
	c.candidates = c.candidates[:0]
	for _, class := range c.leaves {
		c.candidates = append(c.candidates, class[:min(len(class), oldestLeaves)]...)
	}
	slices.SortFunc(c.candidates, func(a, b *node) int {
		return cmp.Or(cmp.Compare(c.worth(a), c.worth(b)), cmp.Compare(a.use.At, b.use.At))
	})
	for _, leaf := range c.candidates {
		// Eviction would go up from the leaf as far as a page that is held, or that another context shares.
		for n := leaf; left > 0 && n.isPage() && n.holders == 0 && len(n.children) <= 1; n = n.parent {
			if n.full() && !c.config.Tiers.offload(c.keys[n.page], n.page, false) {
				return
			}
			left--
		}
	}
}

// At most a sixteenth of the KV cache is freed early. That covers a full step of Gemma-4-26B on an H100.
const evictAheadDivisor = 16

// evictAhead offloads and frees idle pages until some number are free, as far as the step's copy budget allows.
//
// With sliding windows, a step may need thousands of pages, and each idle window page is a leaf of its own. If saved
// pages stayed cached, every step would search past thousands of them to find the few that are not saved yet.
func (c *Cache) evictAhead(free int) {
	for len(c.free) < free && len(c.free) < c.Available() {
		n := c.chooseVictim()
		if n.full() && !c.config.Tiers.offload(c.keys[n.page], n.page, false) {
			return
		}
		c.evict(n)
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
