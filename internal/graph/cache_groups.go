package graph

// CacheGroups describes the page tables of a program's sequences.
//
// Layers form cache groups by what they retain. Layers with full attention retain every token, and share a sequence's
// main page table. Layers with a sliding window retain only the last tokens, and have window tables of their own, whose
// pages are freed as the window passes them. Recurrent layers retain one state: see Cells.
//
// All pages have one size and come from one pool. A page holds 16 tokens of all the layers with full attention, so the
// windowed layers are divided among as many window tables as it takes to fit pages of that size. A block is the pages
// that the tables have for the same 16 tokens.
//
// The zero value describes a program without windows.
type CacheGroups struct {
	// Window is the longest sliding window of any layer.
	Window int
	// WindowTables is the number of window tables.
	WindowTables int
	// WindowOnly says that every layer has a window. The main table is then empty, and there is one window table.
	WindowOnly bool
}

// MainTable is the number of the main page table. The window tables are numbered from 1.
const MainTable = 0

// CacheGroups returns the program's cache groups, and the number of the page table of each PerToken state, by its ID.
// They are the same on every tensor-parallel rank.
func (p *Program) CacheGroups() (groups CacheGroups, tableOf []int) {
	var fullSize, windowedSize int
	for _, s := range p.States {
		if s.Window > 0 {
			groups.Window = max(groups.Window, s.Window)
			windowedSize += s.unshardedSize
		} else if s.Kind == PerToken {
			fullSize += s.unshardedSize
		}
	}
	pageSize := fullSize
	if groups.Window > 0 && fullSize == 0 {
		groups.WindowOnly = true
		pageSize = windowedSize
	}

	tableOf = make([]int, len(p.States))
	room := 0 // in the last window table
	for _, s := range p.States {
		if s.Window == 0 {
			continue
		}
		if s.unshardedSize > room {
			groups.WindowTables++
			room = pageSize
		}
		tableOf[s.ID] = groups.WindowTables
		room -= s.unshardedSize
	}
	return groups, tableOf
}

// MainPages returns how many pages the main table has for some blocks.
func (g CacheGroups) MainPages(blocks int) int {
	if g.WindowOnly {
		return 0
	}
	return blocks
}

// BlockPages returns the number of pages in a block that is within the window.
func (g CacheGroups) BlockPages() int { return g.MainPages(1) + g.WindowTables }

// WindowBlocks returns how many blocks of the window tables a sequence needs at once, to compute one row at a time.
func (g CacheGroups) WindowBlocks() int { return ceilDiv(g.Window-1, PageTokens) + 1 }

// FirstBlock returns the first block of the window tables that the rows of a block attend to.
func (g CacheGroups) FirstBlock(block int) int { return max(0, block+1-g.WindowBlocks()) }

// Pages returns how many pages a sequence needs to reach some length, without its recurrent state.
func (g CacheGroups) Pages(tokens int) int { return g.PagesAfter(0, tokens) }

// PagesAfter is Pages for a sequence that shares its first blocks with another, and leaves out the shared pages.
func (g CacheGroups) PagesAfter(sharedBlocks, tokens int) int {
	blocks := ceilDiv(tokens, PageTokens) - sharedBlocks
	return g.MainPages(blocks) + g.WindowTables*min(blocks, g.WindowBlocks())
}

// Tokens returns how many tokens some pages hold, for all layers.
func (g CacheGroups) Tokens(pages int) int { return pages / g.BlockPages() * PageTokens }

// Capacity returns how many tokens some pages hold in sequences of a given length. That is more than Tokens if only
// some layers have a window, because those layers keep only the end of each sequence.
func (g CacheGroups) Capacity(pages, length int) int {
	if g.Window == 0 || g.WindowOnly {
		return g.Tokens(pages)
	}
	return pages * ceilDiv(length, PageTokens) / g.Pages(length) * PageTokens
}

// MaxTokens returns the greatest length, up to a limit, that a sequence can reach in some number of pages.
func (g CacheGroups) MaxTokens(pages, limit int) int {
	if g.Pages(limit) <= pages {
		return limit
	}
	windowPages := g.WindowTables * g.WindowBlocks()
	return max(g.Tokens(pages), (pages-windowPages)*PageTokens)
}
