package cuda

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// A kvCache is the one buffer that holds every page, of KV cache and of recurrent state alike.
//
// Its layout is [plane][page], so that one layer's reads stay within a few of the GPU's virtual memory pages. A
// plane is as large as the largest layer's share of a page, and smaller layers share planes. In a page of recurrent
// state, the planes hold cells instead. Each page table lays its own layers over the planes.
type kvCache struct {
	*buffer
	planes, planeBytes int
	// views has each layer's cache. A view has a row for each page, but its width counts the numbers of one entry.
	views map[*graph.State]view
	// tableOf is the page table of each layer, by the ID of its state.
	tableOf []int

	cells graph.Cells
	// states lists, for each slot, the statePages pages that hold its recurrent state.
	states     *buffer
	statePages int
}

func (c *kvCache) pageBytes() int { return c.planes * c.planeBytes }

func newKVCache(m *memory, program *graph.Program, limits backend.Limits) kvCache {
	c := kvCache{buffer: &buffer{}, views: map[*graph.State]view{}, cells: program.Cells()}
	widths := map[*graph.State]int{}
	for _, op := range program.AllOps() {
		switch op := op.(type) {
		case *graph.Attention:
			widths[op.Cache] = op.Cache.Heads * shapeOf(op).tokenColumns()
		case *graph.SparseIndexer:
			widths[op.Cache] = op.Cache.Width
		}
	}
	bytesInPage := func(s *graph.State) int {
		entries := graph.PageTokens / s.TokensPerEntry / s.Shards
		return ceilDiv(entries*widths[s]*limits.Cache.Size(), 128) * 128
	}
	total := 0
	for s := range widths {
		c.planeBytes = max(c.planeBytes, bytesInPage(s))
		total += bytesInPage(s)
	}
	if cell := ceilDiv(c.cells.Bytes(), 128) * 128; c.planeBytes < cell {
		c.planeBytes = max(cell, total) // several planes of a cell's size would each be left partly empty
	}

	groups, tableOf := program.CacheGroups()
	c.tableOf = tableOf
	if groups.Window > 0 {
		c.planeBytes = unpaddedPlane(c.planeBytes, program, bytesInPage)
	}
	c.planes = 1
	usedByTable := make([][]int, 1+groups.WindowTables) // bytes of each plane
	for _, s := range program.States {
		if s.Kind != graph.PerToken {
			continue
		}
		used := usedByTable[tableOf[s.ID]]
		plane := slices.IndexFunc(used, func(n int) bool { return n+bytesInPage(s) <= c.planeBytes })
		if plane < 0 {
			plane = len(used)
			used = append(used, 0)
		}
		c.views[s] = view{buffer: c.buffer, offset: plane*limits.Pages*c.planeBytes + used[plane],
			width: widths[s], stride: c.planeBytes / limits.Cache.Size(), format: limits.Cache}
		used[plane] += bytesInPage(s)
		usedByTable[tableOf[s.ID]] = used
		c.planes = max(c.planes, len(used))
	}
	c.size = limits.Pages * c.pageBytes()
	c.statePages = c.cells.Pages(c.planes * (c.planeBytes / c.cells.Bytes()))
	c.states = reserve[int32](m, max(1, limits.Slots*c.statePages))
	return c
}

// unpaddedPlane returns planeBytes if the layers of the fullest page table fill planes of that size. Otherwise it
// returns the size of that table's page, which is then one plane. Five full layers of half a windowed layer's size,
// as in Gemma 4, would leave a sixth of every page empty.
func unpaddedPlane(planeBytes int, program *graph.Program, bytesInPage func(*graph.State) int) int {
	groups, tableOf := program.CacheGroups()
	pageBytes := make([]int, 1+groups.WindowTables)
	for _, s := range program.States {
		if s.Kind == graph.PerToken {
			pageBytes[tableOf[s.ID]] += bytesInPage(s)
		}
	}
	if fullest := slices.Max(pageBytes); fullest > planeBytes && fullest%planeBytes != 0 {
		return fullest
	}
	return planeBytes
}

func (c *kvCache) table() kernel.Cells {
	perPlane := int32(c.planeBytes / c.cells.Bytes())
	return kernel.Cells{Pool: pointer[float32](c.buffer), Pages: pointer[int32](c.states),
		SlotPages: int32(c.statePages), PoolPages: int32(c.size / c.pageBytes()),
		PlaneFloats: int32(c.planeBytes / 4), Floats: int32(c.cells.Floats), PerPlane: perPlane,
		PerPage: perPlane * int32(c.planes)}
}
