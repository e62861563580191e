package cpu

import (
	"fmt"
	"slices"
	"unsafe"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Footprint returns the bytes that Compile reserves. The KV cache becomes resident only as it is used or prefaulted.
func Footprint(p *graph.Program, limits backend.Limits, threads int) backend.Footprint {
	_, floats := planActivations(p, limits)
	_, logged := p.Logged()
	anchors := anchorFloats(p)
	page := planPage(p, limits)
	sortKeys := 0
	for _, op := range p.AllOps() {
		if op, ok := op.(*graph.SparseIndexer); ok {
			sortKeys = max(sortKeys, sortKeyCount(op, limits))
		}
	}
	floats += roundedFloats(p, limits) + anchors + savedHiddenFloats(p, limits) + partialFloats(p, limits)
	floats += postedFloats(p, limits) + limits.SpecRows*logged
	return backend.Footprint{Weights: packedBytes(p),
		Working: 4*floats + threads*(p.Vocab()*sample.BytesPerToken+4*sortKeys),
		Page:    page.pageBytes, StatePages: page.StatePages()}
}

// reserve maps zeroed memory, which stays mapped until Close. The memory is outside Go's heap. Inside it, the garbage
// collector would count the memory as live data, and let an equal amount of garbage pile up.
func (e *executor) reserve(size int) ([]byte, error) {
	memory, err := mapMemory(size)
	if err != nil {
		return nil, fmt.Errorf("reserving %d bytes of memory: %w", size, err)
	}
	e.mappings = append(e.mappings, memory)
	return memory, nil
}

func asFloats(b []byte) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}

// stride returns the row stride of activations, in floats. It adds a cache line, which keeps the rows of a tile from
// competing for one cache set when the width is a power of two.
func stride(width int) int { return kernel.Pad(width) + kernel.Width }

// valueFloats returns the size of a value's buffer.
func valueFloats(v *graph.Value, limits backend.Limits) int {
	if v.OutputRowsOnly {
		return limits.Outputs * stride(v.Width)
	}
	return limits.Rows * stride(v.Width)
}

// planActivations gives each value an offset in the activation memory, in floats. A buffer can be reused only from the
// stage after its last reader, because the threads within a stage may be at different operations.
func planActivations(p *graph.Program, limits backend.Limits) (offsets []int, total int) {
	var stages [][]graph.Op
	for _, ops := range p.Segments() {
		stages = append(stages, split(ops)...)
	}
	lastUse := make([]int, len(p.Values))
	for i, ops := range stages {
		for _, op := range ops {
			in, out := op.Operands()
			for _, v := range append(in, out) {
				if v != nil {
					lastUse[v.ID] = i
				}
			}
		}
	}

	type buffer struct{ offset, size, busyUntil int }
	var buffers []buffer
	offsets = make([]int, len(p.Values))
	for i, ops := range stages {
		for _, op := range ops {
			_, out := op.Operands()
			if out == nil {
				continue
			}
			size := valueFloats(out, limits)
			at := slices.IndexFunc(buffers, func(b buffer) bool { return b.size == size && b.busyUntil < i })
			if at < 0 {
				at = len(buffers)
				buffers = append(buffers, buffer{offset: total, size: size})
				total += size
			}
			offsets[out.ID] = buffers[at].offset
			buffers[at].busyUntil = lastUse[out.ID]
		}
	}
	return offsets, total
}

// A pageLayout gives each PerToken state an offset within a page of the KV cache. One page holds all the layers of
// its page table, so that the memory in use is proportional to the pages in use, and a page can be copied in one piece.
type pageLayout struct {
	pageBytes int
	stateAt   []int // by state
	tableOf   []int // likewise
	groups    graph.CacheGroups
	cells     graph.Cells
}

func planPage(p *graph.Program, limits backend.Limits) pageLayout {
	l := pageLayout{stateAt: make([]int, len(p.States)), cells: p.Cells()}
	l.groups, l.tableOf = p.CacheGroups()
	used := make([]int, 1+l.groups.WindowTables) // the bytes in a page of each table
	head := 0
	placed := make([]bool, len(p.States)) // a tower's layers share one KV cache
	place := func(s *graph.State, bytes int) {
		if !placed[s.ID] {
			placed[s.ID] = true
			l.stateAt[s.ID] = used[l.tableOf[s.ID]]
			used[l.tableOf[s.ID]] += (bytes + 63) &^ 63
		}
	}
	for _, op := range p.StateOps() {
		switch op := op.(type) {
		case *graph.SparseIndexer:
			place(op.Cache, op.Cache.PerPage()*limits.Cache.Size())
		case *graph.WriteKV:
			place(op.Cache, op.Cache.Heads*headBytes(op.Cache.Width/2, limits.Cache))
		case *graph.Attention:
			if tokenMajor(op) {
				place(op.Cache, op.Cache.PerPage()*limits.Cache.Size())
				continue
			}
			head = headBytes(op.HeadDim, limits.Cache)
			place(op.Cache, op.Cache.Heads*head)
		}
	}
	l.pageBytes = slices.Max(used)
	// Attention reads the same head from many pages. If a page's size is an odd multiple of a head's, those reads
	// spread over all of the processor's cache sets.
	if head > 0 && l.pageBytes%(2*head) == 0 {
		l.pageBytes += head
	}
	l.pageBytes = max(l.pageBytes, l.cells.Bytes())
	return l
}

func (l *pageLayout) StatePages() int { return l.cells.Pages(l.pageBytes / l.cells.Bytes()) }

// cell returns one cell of a head of a sequence's recurrent state. column must be the first column of a cell.
func (e *executor) cell(s *graph.State, row *host.Row, head, column int) []float32 {
	n := e.cells.Of(s, head, column)
	cellsPerPage := e.pageBytes / e.cells.Bytes()
	return asFloats(e.page(row.State[n/cellsPerPage]))[n%cellsPerPage*e.cells.Floats:][:min(e.cells.Floats,
		s.Width-column)]
}
