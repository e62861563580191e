// Package cache hands out page numbers and remembers which tokens each page's state belongs to, so
// that a prefix is computed once. It never sees what the pages hold.
//
// These always hold:
//   - A page is free, held by at least one lease, or idle: unheld but still in the prefix tree.
//   - A page in the tree never changes in the tokens it lists. To continue a page that matches only
//     in part, a lease gets a copy.
//   - A lease that holds a page in the tree also holds its ancestors, and pages go idle deepest
//     first. So the page that has been idle longest is a leaf, and can be evicted.
package cache

import (
	"slices"

	"lathe/internal/graph"
)

const pageTokens = graph.PageTokens

// Cache is a pool of pages. One goroutine uses it.
type Cache struct {
	nodes []node
	free  []int32 // a stack, so that memory already touched is used first
	idle  node    // head of a ring, oldest first
	held  int
	roots map[string]*node // by salt
	reuse bool
}

// Lease is one sequence's pages.
type Lease struct {
	Pages []int32
	// Synced is how many of Pages the device has been told. The holder raises it, and the cache
	// lowers it when it swaps a page.
	Synced int

	salt   string
	shared int // leading pages that are in the tree
}

// New returns a pool. Without reuse, a released page is simply free.
func New(pages int, reuse bool) *Cache {
	c := &Cache{nodes: make([]node, pages), free: make([]int32, pages), roots: map[string]*node{}, reuse: reuse}
	c.idle.prev, c.idle.next = &c.idle, &c.idle
	for i := range c.nodes {
		c.nodes[i].page, c.nodes[i].children = int32(i), c.nodes[i].onlyChild[:0]
		c.free[i] = int32(pages - 1 - i)
	}
	return c
}

// Size returns the number of pages.
func (c *Cache) Size() int { return len(c.nodes) }

// Held returns the number of pages that leases hold.
func (c *Cache) Held() int { return c.held }

// PagesFor returns how many pages hold n tokens.
func PagesFor(tokens int) int { return (tokens + pageTokens - 1) / pageTokens }

// Match is the longest cached prefix of some tokens. It is valid until the cache next changes.
type Match struct {
	// Tokens is the prefix's length.
	Tokens int

	salt    string
	last    *node // the last page matched whole
	partial *node // the page after it, if it matches in part
	held    int   // whole pages that some lease already holds
}

// Match looks up tokens among the sequences that had the same salt.
func (c *Cache) Match(salt string, tokens []int32) Match {
	m := Match{salt: salt}
	for at := c.roots[salt]; at != nil; at = m.last {
		child, n := at.closest(tokens[m.Tokens:min(m.Tokens+pageTokens, len(tokens))])
		m.Tokens += n
		if n < pageTokens {
			m.partial = child
			break
		}
		m.last = child
		if child.holders > 0 {
			m.held++
		}
	}
	return m
}

// Cost returns how many more pages would be held by a lease on n tokens that starts with the match.
func (m Match) Cost(n int) int { return PagesFor(n) - m.held }

// Acquire fills an empty lease with pages for n tokens, more than the match has. That many must be
// unheld. If the match ends inside a page, it appends the copy that must precede the lease's use.
func (c *Cache) Acquire(l *Lease, m Match, n int, copies []graph.Copy) []graph.Copy {
	l.salt, l.shared, l.Synced = m.salt, m.Tokens/pageTokens, 0
	l.Pages = slices.Grow(l.Pages, PagesFor(n))[:l.shared]
	for i, at := l.shared-1, m.last; i >= 0; i, at = i-1, at.parent {
		c.hold(at)
		l.Pages[i] = at.page
	}
	// Growing may evict the partly matched page. Its contents last until rows are computed, and
	// copies come before those.
	if !c.Grow(l, n) {
		panic("cache: acquired more pages than are unheld")
	}
	if m.partial != nil {
		copies = append(copies, graph.Copy{From: m.partial.page, To: l.Pages[l.shared]})
	}
	return copies
}

// Grow extends a lease to n tokens. It does nothing and returns false if too few pages are unheld.
func (c *Cache) Grow(l *Lease, n int) bool {
	if PagesFor(n)-len(l.Pages) > c.Size()-c.held {
		return false
	}
	for len(l.Pages) < PagesFor(n) {
		if len(c.free) == 0 {
			c.evict(c.idle.next)
		}
		page := c.free[len(c.free)-1]
		c.free = c.free[:len(c.free)-1]
		c.hold(&c.nodes[page])
		l.Pages = append(l.Pages, page)
	}
	return true
}

// Publish offers for reuse the whole pages among the lease's computed tokens.
func (c *Cache) Publish(l *Lease, computed []int32) {
	for c.reuse && (l.shared+1)*pageTokens <= len(computed) {
		c.publish(l, computed[l.shared*pageTokens:][:pageTokens])
	}
}

// publish puts the lease's next page in the tree. If another lease computed the same tokens first,
// the bits are the same, so the lease takes that page and frees its own.
func (c *Cache) publish(l *Lease, tokens []int32) {
	parent, own := c.parent(l), &c.nodes[l.Pages[l.shared]]
	twin, n := parent.closest(tokens)
	if n == len(tokens) {
		c.hold(twin)
		c.drop(own)
		l.Pages[l.shared], l.Synced = twin.page, min(l.Synced, l.shared)
	} else if shorter := parent.adopt(own, tokens); shorter != nil {
		c.evict(shorter)
	}
	l.shared++
}

// Release empties a lease, and keeps for reuse the state of its computed tokens.
func (c *Cache) Release(l *Lease, computed []int32) {
	c.Publish(l, computed)
	if rest := computed[l.shared*pageTokens:]; c.reuse && len(rest) > 0 {
		c.publish(l, rest)
	}
	for _, page := range slices.Backward(l.Pages) {
		c.drop(&c.nodes[page])
	}
	*l = Lease{Pages: l.Pages[:0]}
}

func (c *Cache) parent(l *Lease) *node {
	if l.shared > 0 {
		return &c.nodes[l.Pages[l.shared-1]]
	}
	if c.roots[l.salt] == nil {
		c.roots[l.salt] = &node{salt: l.salt}
	}
	return c.roots[l.salt]
}

func (c *Cache) hold(n *node) {
	if n.holders++; n.holders == 1 {
		c.held++
		n.unlink()
	}
}

func (c *Cache) drop(n *node) {
	if n.holders--; n.holders > 0 {
		return
	}
	c.held--
	if n.parent == nil {
		c.free = append(c.free, n.page)
	} else {
		n.linkBefore(&c.idle)
	}
}

func (c *Cache) evict(n *node) {
	parent := n.parent
	n.unlink()
	n.detach()
	c.free = append(c.free, n.page)
	if parent.parent == nil && len(parent.children) == 0 {
		delete(c.roots, parent.salt)
	}
}
