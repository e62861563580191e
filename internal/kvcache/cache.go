// Package kvcache manages the paged KV cache and its prefix cache. It hands out page numbers (a page is vLLM's block)
// and remembers which tokens each page's KV belongs to, so that a prefix is computed only once. It never sees the
// contents of a page.
//
// The prefix cache is a radix tree with a node for each page (radix.go). A sequence finds its longest cached prefix
// with Match, takes those pages into a Lease with Acquire, adds pages with Grow, and offers the pages that it has
// computed for reuse with Publish (prefix_cache.go). Released pages stay in the tree until they are evicted (evict.go),
// and are then offloaded to host memory and to disk (tiers.go).
//
// These invariants always hold:
//   - A page is free, held by at least one lease, or idle. An idle page is cached, but no lease holds it.
//   - The tokens of a page in the tree never change. To continue a page that matches only in part, a lease gets a copy.
//   - A lease that holds a page in the tree also holds the page's ancestors. So every page below an idle page is idle,
//     and evicting only leaves can still free every idle page.
//
// Recurrent state can be saved at a token, but cannot be truncated. Its snapshots are kept in the same tree
// (snapshot.go). The pages of sliding-window layers are cached beside the tree (window.go).
package kvcache

import (
	"slices"

	"lathe/internal/graph"
)

const pageTokens = graph.PageTokens

// Config describes a KV cache.
type Config struct {
	Pages int
	// PrefixCaching keeps computed pages in the radix tree.
	PrefixCaching bool
	// WholePages matches prefixes to the page, not to the token.
	WholePages bool
	// StatePages is how many pages hold a sequence's recurrent state. If there are any, WholePages is implied.
	StatePages int
	// Groups describes any sliding windows. They imply WholePages too, and cannot be combined with StatePages.
	Groups graph.CacheGroups
	// Worth values an idle context of some length. The context that is worth least loses its last page first. If Worth
	// is nil, eviction is LRU.
	Worth func(use Use, tokens int) float64
	// Tiers, if set, receives the full pages that are evicted.
	Tiers *Tiers
	// Watcher, if set, is told which pages are in the tree.
	Watcher Watcher
}

// A Watcher is told of the full pages that enter and leave the prefix cache. Pages that have a salt, or that contain or
// follow an image, are left out. Its methods must not block.
type Watcher interface {
	// Stored gets a nil parent for the first page of a context. It must not keep parent or tokens.
	Stored(key Key, parent *Key, tokens []int32)
	Removed(key Key)
}

// Cache is a pool of pages with a prefix cache over them. It is not safe for concurrent use.
type Cache struct {
	config Config
	nodes  []node           // by page
	keys   []Key            // by page; nil unless there are tiers, snapshots, windows or a watcher
	free   []int32          // a stack, so that memory which has already been touched is used first
	roots  map[string]*node // by salt
	leaves [Classes]leafHeap
	images images
	filler []int32 // the tokens under which every snapshot's pages are stored
	// windowPages has the cached pages of the window tables. Their parent is windowRoot, which lists no children.
	windowPages map[Key]*node
	windowRoot  *node
	// held counts the pages that any lease holds. used leaves out the pages that only pins hold.
	held, used int

	// victim is the next page of the context that is being evicted, and victimPages counts the pages that this context
	// has lost since it was chosen.
	victim      *node
	victimPages int
	candidates  []*node // scratch

	// unflushed lists the pages that have entered the tree but have not been offered to the disk. flushedTips lists the
	// last pages of the contexts that have been offered since the disk's LRU order was last updated.
	unflushed, flushedTips []*node
}

// Lease is the page table of one sequence, and keeps its pages from eviction. A pin is a lease that no sequence reads
// or writes.
type Lease struct {
	Pages []int32
	// Synced is how many of Pages, from the first, the device's copy of the page table has. The lease's owner raises
	// it, and the cache lowers it when it replaces a page.
	Synced int

	salt      string
	published int // how many of Pages, from the first, are in the prefix cache
	pin       bool
}

// New returns a KV cache whose pages are all free.
func New(config Config) *Cache {
	pages := config.Pages
	c := &Cache{config: config, nodes: make([]node, pages), free: make([]int32, pages), roots: map[string]*node{}}
	if config.StatePages > 0 {
		c.config.WholePages = true
		c.filler = slices.Repeat([]int32{fillerToken}, (config.StatePages+1)*pageTokens)
	}
	if config.Groups.Window > 0 {
		if config.StatePages > 0 {
			panic("kvcache: sliding windows cannot be combined with recurrent state")
		}
		c.config.WholePages = true
		c.windowPages = make(map[Key]*node, pages)
		c.windowRoot = &node{page: -1, heapIndex: -1}
		for class := range c.leaves {
			c.leaves[class] = make(leafHeap, 0, pages) // every idle window page is a leaf, and decoding makes more
		}
	}
	if config.Tiers != nil || config.StatePages > 0 || config.Groups.Window > 0 || config.Watcher != nil {
		c.keys = make([]Key, pages)
	}
	for i := range c.nodes {
		c.nodes[i] = node{page: int32(i), heapIndex: -1}
		c.nodes[i].children = c.nodes[i].onlyChild[:0]
		c.free[i] = int32(pages - 1 - i)
	}
	return c
}

// Size returns the number of pages.
func (c *Cache) Size() int { return len(c.nodes) }

// Available returns the number of pages that a lease could still get, which are the free and the idle ones.
func (c *Cache) Available() int { return c.Size() - c.held }

// Used returns the number of pages that are held by leases other than pins.
func (c *Cache) Used() int { return c.used }

// Pinned returns the number of pages that only pins hold.
func (c *Cache) Pinned() int { return c.held - c.used }

// Filled returns the number of pages that are held or cached.
func (c *Cache) Filled() int { return c.Size() - len(c.free) }

// PagesFor returns how many pages it takes to hold some tokens.
func PagesFor(tokens int) int { return (tokens + pageTokens - 1) / pageTokens }

// Grow extends a lease to hold some number of tokens, and evicts idle pages if it must. If too few pages are available,
// it does nothing and returns false.
func (c *Cache) Grow(l *Lease, tokens int) bool {
	if PagesFor(tokens)-len(l.Pages) > c.Available() {
		return false
	}
	for len(l.Pages) < PagesFor(tokens) {
		l.Pages = append(l.Pages, c.allocate())
	}
	return true
}

// allocate returns a page that is held once, by a lease that is not a pin. Some page must be available.
func (c *Cache) allocate() int32 {
	if len(c.free) == 0 {
		c.evictOne()
	}
	page := c.free[len(c.free)-1]
	c.free = c.free[:len(c.free)-1]
	c.hold(&c.nodes[page], false)
	return page
}

// Release empties a pin, or a lease that has published nothing. Pages in the tree stay there until they are evicted,
// and use decides how soon that is.
func (c *Cache) Release(l *Lease, use Use) {
	if c.config.Worth == nil {
		use.Class = 0
	}
	for _, page := range slices.Backward(l.Pages) {
		c.nodes[page].use = use
		c.drop(&c.nodes[page], l.pin)
	}
	*l = Lease{Pages: l.Pages[:0]}
}

// ExclusivePages returns how many of a lease's pages, from the last, no other lease holds.
func (c *Cache) ExclusivePages(l *Lease) (n int) {
	for _, page := range slices.Backward(l.Pages) {
		if c.nodes[page].holders != 1 {
			break
		}
		n++
	}
	return n
}

// hold adds a reference to a page.
func (c *Cache) hold(n *node, pin bool) {
	if !pin {
		if n.users == 0 {
			c.used++
		}
		n.users++
	}
	if n.holders == 0 {
		c.held++
		c.unlistLeaf(n)
	}
	n.holders++
}

// drop removes a reference to a page. After the last one, the page is idle if it is in the tree, and free otherwise.
func (c *Cache) drop(n *node, pin bool) {
	if !pin {
		n.users--
		if n.users == 0 {
			c.used--
		}
	}
	n.holders--
	if n.holders > 0 {
		return
	}
	c.held--
	if n.cached() {
		c.listIfLeaf(n)
	} else {
		c.free = append(c.free, n.page)
	}
}
