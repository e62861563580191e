package conformance

import (
	"math"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// WindowCases returns small cases with sliding windows. The windows are within a page, a whole number of pages, just
// over that, and longer than a span. The last case has heads that are too wide for a GPU's usual kernel.
func WindowCases() []Case {
	shape := func(dim, window int, windowOnly bool) Shape {
		return Shape{Vocab: 33, Hidden: 20, MLP: 9, Heads: 3, KVHeads: 1, Dim: dim, Rotary: 4, DType: arith.BF16,
			Window: window, WindowOnly: windowOnly}
	}
	return []Case{
		{Shape: shape(22, 5, true), Cache: arith.BF16, Seed: 1, MTP: true},
		{Shape: shape(16, 2*graph.PageTokens+1, true), Cache: arith.F32, Seed: 2},
		{Shape: shape(16, 6*graph.PageTokens, false), Cache: arith.FP8, Seed: 3},
		{Shape: shape(10, graph.SpanTokens+5, false), Cache: arith.BF16, Seed: 4, MTP: true},
		{Shape: shape(144, 41, true), Cache: arith.BF16, Seed: 5},
	}
}

// windowed records the layers of a Dense shape that has a sliding window. Unless the shape is WindowOnly, there is a
// layer with full attention too, and the two windows differ and need a page table each.
func (s Shape) windowed(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	mlp := nn.MLP{Width: s.MLP}
	first := s.attention(rope)
	first.Window = s.Window
	if s.WindowOnly {
		return residual(root, x, first, mlp, first), first
	}
	shorter := first
	shorter.Window = s.Window/2 + 1
	return residual(root, x, first, s.attention(rope), mlp, shorter), first
}

// windowPages returns a cursor's pages in the window tables, from the first block that a row attends to up to the end
// of some block.
func (c *cursor) windowPages(row, endBlock int) (firstBlock int, pages []int32) {
	firstBlock = max(0, row+1-c.groups.Window) / graph.PageTokens
	if c.groups.Window == 0 {
		return 0, nil
	}
	return firstBlock, c.window[firstBlock*c.groups.WindowTables : endBlock*c.groups.WindowTables]
}

// spoilPassedPages has a batch fill with NaN the pages that a cursor's window has passed, as if another sequence had
// been given them. It does that at the earliest moment, while the batch computes.
func (d *device) spoilPassedPages(b *graph.Batch, c *cursor) {
	firstBlock, _ := c.windowPages(c.computed, len(c.pages))
	for ; c.spoiled < firstBlock*c.groups.WindowTables; c.spoiled++ {
		b.Loads = append(b.Loads, graph.Copy{From: d.nanPage, To: c.window[c.spoiled]})
	}
}

// fillNaNPage sets aside a host page in which every number is NaN, whatever the KV cache's type.
func (d *device) fillNaNPage(hostPage int32) {
	d.nanPage = hostPage
	for _, piece := range d.HostPage(hostPage) {
		for i := range piece {
			piece[i] = 0xff
		}
	}
}

// windowEdge checks that a NaN reaches exactly the rows whose windows lead back to it, through both layers.
func (s *suite) windowEdge() {
	if !s.Shape.WindowOnly {
		return
	}
	const spoiled = 20
	firstClean := spoiled + 2*s.Shape.Window - 1
	k := newTask(s.rng, s.Shape, firstClean+20, 1)
	k.embeddings = make([][]float32, k.open.Prompt)
	d := s.device(s.Compile)
	want := d.finish(d.start(k), maxChunk)

	k.embeddings[spoiled] = make([]float32, s.Shape.embeddingWidth())
	k.embeddings[spoiled][0] = float32(math.NaN())
	for _, rows := range []int{1, maxChunk} {
		got := d.finish(d.start(k), rows)
		same(got[:spoiled], want[:spoiled])
		same(got[firstClean:], want[firstClean:])
		if last := got[firstClean-1]; !math.IsNaN(float64(last.Logprob)) {
			fail("a NaN at the edge of the window gave %v", last)
		}
	}
}
