package cache

import "slices"

// A node is a page, or the root of one salt's prefix tree.
type node struct {
	page    int32
	holders int32

	// A page is in the tree if it has a parent. Only a full page has children.
	parent    *node
	tokens    [pageTokens]int32
	filled    int
	children  []*node  // sorted by tokens; none is a prefix of another
	onlyChild [1]*node // backs children, so that extending a chain allocates nothing
	salt      string   // of a root

	prev, next *node // in the ring of idle pages
}

func (n *node) key() []int32 { return n.tokens[:n.filled] }

func (n *node) search(tokens []int32) int {
	i, _ := slices.BinarySearchFunc(n.children, tokens, func(c *node, t []int32) int { return slices.Compare(c.key(), t) })
	return i
}

// closest returns the child with the longest common prefix, which in sorted order is a neighbour.
func (n *node) closest(tokens []int32) (best *node, length int) {
	i := n.search(tokens)
	for _, child := range n.children[max(i-1, 0):min(i+1, len(n.children))] {
		if common := commonPrefix(child.key(), tokens); common > length {
			best, length = child, common
		}
	}
	return best, length
}

func commonPrefix(a, b []int32) (n int) {
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

// adopt adds a child. It returns the sibling that is a prefix of it, if any, for the caller to evict.
func (n *node) adopt(child *node, tokens []int32) (shorter *node) {
	child.parent, child.filled = n, copy(child.tokens[:], tokens)
	i := n.search(tokens)
	n.children = slices.Insert(n.children, i, child)
	if i > 0 && commonPrefix(n.children[i-1].key(), tokens) == n.children[i-1].filled {
		return n.children[i-1]
	}
	return nil
}

func (n *node) detach() {
	i := n.parent.search(n.key())
	n.parent.children = slices.Delete(n.parent.children, i, i+1)
	n.parent = nil
}

func (n *node) linkBefore(other *node) {
	n.prev, n.next = other.prev, other
	n.prev.next, other.prev = n, n
}

func (n *node) unlink() {
	if n.next != nil {
		n.prev.next, n.next.prev = n.next, n.prev
		n.prev, n.next = nil, nil
	}
}
