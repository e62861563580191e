package kvcache

import (
	"container/heap"
	"math"
)

// Classes is the number of classes of Use.
const Classes = 5

// Use says when a context was last used, and what class of context it is. Within a class, eviction is LRU. Between
// classes, Config.Worth decides.
type Use struct {
	Class int
	At    float64
}

// A leafHeap holds the idle pages of one class that have no children, oldest first. So it has one entry for each idle
// context, however long the context is. It also has every idle window page.
type leafHeap []*node

func (h leafHeap) Len() int { return len(h) }

func (h leafHeap) Less(i, j int) bool {
	a, b := h[i], h[j]
	return a.use.At < b.use.At || a.use.At == b.use.At && a.tieBreak > b.tieBreak
}

func (h leafHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = int32(i), int32(j)
}

func (h *leafHeap) Push(x any) {
	n := x.(*node)
	n.heapIndex = int32(len(*h))
	*h = append(*h, n)
}

func (h *leafHeap) Pop() any {
	last := len(*h) - 1
	n := (*h)[last]
	n.heapIndex = -1
	*h = (*h)[:last]
	return n
}

func (n *node) isIdleLeaf() bool { return n.holders == 0 && len(n.children) == 0 }

func (c *Cache) listIfLeaf(n *node) {
	if n.isIdleLeaf() {
		heap.Push(&c.leaves[n.use.Class], n)
	}
}

func (c *Cache) unlistLeaf(n *node) {
	if n.heapIndex >= 0 {
		heap.Remove(&c.leaves[n.use.Class], int(n.heapIndex))
	}
}

func (c *Cache) worth(n *node) float64 {
	if c.config.Worth == nil {
		return n.use.At
	}
	return c.config.Worth(n.use, n.end())
}

// chooseVictim compares the oldest leaves of all classes, and returns the one that is worth least.
func (c *Cache) chooseVictim() (victim *node) {
	minWorth := math.Inf(1)
	for _, class := range c.leaves {
		if len(class) == 0 {
			continue
		}
		if worth := c.worth(class[0]); worth < minWorth || victim == nil {
			victim, minWorth = class[0], worth
		}
	}
	return victim
}

// A context that is chosen for eviction loses up to this many pages before the classes are compared again.
const pagesPerVictim = 16

// evictOne frees one idle page.
func (c *Cache) evictOne() {
	c.victimPages++
	stillOldest := c.victim != nil && c.victim.heapIndex == 0
	if !stillOldest || c.victimPages >= pagesPerVictim {
		c.victim = c.chooseVictim()
		c.victimPages = 0
	}
	n := c.victim
	c.victim = nil
	if n.parent.use == n.use {
		c.victim = n.parent
	}
	c.evict(n)
}

// evict frees an idle leaf, and offloads it if it is full.
func (c *Cache) evict(n *node) {
	if c.config.Tiers != nil && n.full() {
		c.config.Tiers.offload(c.keys[n.page], n.page, true)
	}
	if n.announced {
		c.config.Watcher.Removed(c.keys[n.page])
		n.announced = false
	}
	parent := n.parent
	if parent == c.windowRoot {
		c.evictWindowPage(n)
		return
	}
	c.detach(n)
	c.free = append(c.free, n.page)

	if !parent.isRoot() && parent.isIdleLeaf() && parent.use == n.use {
		// In this usual case the parent takes the page's place in the heap, which needs no reordering.
		c.leaves[n.use.Class][n.heapIndex] = parent
		parent.heapIndex = n.heapIndex
		n.heapIndex = -1
		return
	}
	c.unlistLeaf(n)
	if !parent.isRoot() {
		c.listIfLeaf(parent)
	} else if len(parent.children) == 0 {
		delete(c.roots, *parent.salt)
	}
}
