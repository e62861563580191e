package graph

// StateKind says how a layer's memory of a sequence grows.
type StateKind uint8

const (
	// PerToken state is a KV cache. It lives in the pages of one of the sequence's page tables, and any prefix of it
	// is the state of that prefix of the sequence.
	PerToken StateKind = iota
	// PerSequence state is recurrent. It is FP32, and lives in a fixed number of further pages from the same pool. A
	// copy of those pages is a snapshot at the current token, but the state can never be truncated to an earlier one.
	PerSequence
)

// State is what one layer keeps between steps. An entry is Heads by Width numbers. PerSequence state has one entry for
// each sequence, and PerToken state has one for every TokensPerEntry tokens, which must divide PageTokens.
type State struct {
	ID                           int `fingerprint:"-"` // index in Program.States
	Kind                         StateKind
	Heads, Width, TokensPerEntry int
	// Under context parallelism, Shards ranks divide the entries of a PerToken state. This rank holds entry n if
	// n % Shards is ShardIndex. Shards must divide the number of entries in a page.
	Shards, ShardIndex int
	// ContiguousHeads says that each head of a PerSequence state must lie within one cell.
	ContiguousHeads bool
	// Window, if not zero, says that only the last Window tokens of a PerToken state are retained. See CacheGroups.
	Window int
	// Module starts the names of an attention layer's tensors in a checkpoint. It is empty for other states.
	Module string `fingerprint:"-"`

	unshardedSize int // the numbers in an entry, over all ranks
}

func (p *Program) state(kind StateKind, heads, width int) *State {
	s := &State{ID: len(p.States), Kind: kind, Heads: heads, Width: width, TokensPerEntry: 1, Shards: 1}
	s.unshardedSize = heads * width
	p.States = append(p.States, s)
	return s
}

// Holds reports whether this rank holds entry n.
func (s *State) Holds(n int) bool { return n%s.Shards == s.ShardIndex }

// HeldEntries returns how many of a sequence's first n entries a shard holds.
func (s *State) HeldEntries(n, shard int) int { return (n + s.Shards - 1 - shard) / s.Shards }

// HeldEntry returns the i-th of the entries that this rank holds.
func (s *State) HeldEntry(i int) int { return i*s.Shards + s.ShardIndex }

// Locate returns where this rank holds entry n: an index in the page table, and an index among that page's entries.
func (s *State) Locate(n int) (page, offset int) {
	perPage := PageTokens / s.TokensPerEntry
	return n / perPage, n % perPage / s.Shards
}

// PerPage returns how many numbers of a PerToken state this rank holds in one page.
func (s *State) PerPage() int { return PageTokens / s.TokensPerEntry / s.Shards * s.Heads * s.Width }

// Cells lays out a program's PerSequence state. Each head of each state is cut into cells of Floats numbers. The Count
// cells of all states are numbered consecutively, and a back end packs whole cells into pages.
type Cells struct {
	Floats, Count int
	first         []int // the first cell of each state
}

// Cells returns the layout of the program's PerSequence state.
func (p *Program) Cells() Cells {
	c := Cells{Floats: DeltaColumns, first: make([]int, len(p.States))}
	for _, s := range p.States {
		if s.ContiguousHeads {
			c.Floats = max(c.Floats, s.Width)
		}
	}
	for _, s := range p.States {
		c.first[s.ID] = c.Count
		if s.Kind == PerSequence {
			c.Count += s.Heads * ceilDiv(s.Width, c.Floats)
		}
	}
	return c
}

// Of returns the cell that holds a column of one head of a state.
func (c *Cells) Of(s *State, head, column int) int {
	return c.first[s.ID] + head*ceilDiv(s.Width, c.Floats) + column/c.Floats
}

// Bytes returns the size of one cell.
func (c *Cells) Bytes() int { return 4 * c.Floats }

// Pages returns how many pages hold all the cells.
func (c *Cells) Pages(cellsPerPage int) int { return ceilDiv(c.Count, max(cellsPerPage, 1)) }
