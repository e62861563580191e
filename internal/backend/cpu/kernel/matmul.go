package kernel

const (
	// prefetchBytes is the prefetch distance of a tile that streams weights, which is divided among its panels. With
	// half this distance, FP8 takes 9% longer. With no prefetching, four rows of BF16 take 15% longer.
	prefetchBytes = 4096
	// cachedBytes is the amount of data that can be read repeatedly from the core's private cache.
	cachedBytes = 128 << 10
)

// Linear is the matmul dst = x × wᵀ. It writes whole panels, so dst's rows must be padded to a multiple of Width.
//
// Coded panels need LinearQuantized.
func (isa ISA) Linear(dst Rows, x Inputs, w Panels) {
	t := newTileRow(dst, x, w)
	if x.N <= isa.TileRows() {
		isa.stream(&t, dst, w)
	} else {
		isa.reuse(&t, dst, x, w)
	}
}

func newTileRow(dst Rows, x Inputs, w Panels) tileRow {
	return tileRow{dst: dst, x: x, dtype: w.DType, scaled: w.scaled(), pages: consecutive[:1], perPage: w.block(),
		inputs: w.Inputs}
}

// streamAhead returns the prefetch distance of a tile that streams weights.
func (isa ISA) streamAhead() int {
	if isa.hasAVX512() {
		return 2 * prefetchBytes // on Zen 5, this makes one row 3% faster and four rows 7% faster
	}
	return prefetchBytes
}

// stream is the matmul for rows that fit in one tile, where memory bandwidth is the limit. A tile takes panels that lie
// far apart, and the next tile takes the successor of each. The memory then sees a few long sequential streams. That
// reads 26.3 GB/s on two Zen 3 cores, against 24.1 GB/s for tiles of neighbouring panels.
func (isa ISA) stream(t *tileRow, dst Rows, w Panels) {
	size := w.PanelBytes()
	for first, total := 0, w.Len(); first < total; {
		streams := isa.panelsPerTile(t.x.N, total-first)
		panelsPerStream := (total - first) / streams
		t.panels = consecutive[:streams]
		t.panelStride = panelsPerStream * size
		t.dstPanelStride = panelsPerStream * Width
		t.ahead = isa.streamAhead() / streams
		for p := first; p < first+panelsPerStream; p++ {
			t.w = w.Data[p*size:]
			t.dst.Data = dst.Data[p*Width:]
			isa.run(t)
		}
		first += panelsPerStream * streams
	}
}

// reuse is the matmul for more rows than fit in one tile. It keeps a group of panels in the cache while it multiplies
// every tile of rows by them. Each tile prefetches its share of the next group, so the tiles never wait for memory.
func (isa ISA) reuse(t *tileRow, dst Rows, x Inputs, w Panels) {
	size := w.PanelBytes()
	total := w.Len()
	tiles := (x.N + isa.TileRows() - 1) / isa.TileRows()
	group := isa.groupPanels(x, w)
	// A tile prefetches only 1/tiles as fast as it reads, so its prefetch distance shrinks as it goes.
	driftBytes := weightBytes(w.DType, driftInputs)
	t.panelStride = size
	t.dstPanelStride = Width
	t.drift = (driftBytes+tiles-1)/tiles - driftBytes
	for first := 0; first < total; first += group {
		t.w = w.Data[first*size:]
		t.panels = consecutive[:min(group, total-first)]
		isa.runRows(t, dst.FromColumn(first*Width), x, group*size, size/tiles)
	}
}

// groupPanels returns the number of panels that stay in the cache while every tile of rows is multiplied by them.
func (isa ISA) groupPanels(x Inputs, w Panels) int {
	tileWidth := isa.panelsPerTile(min(x.N, isa.TileRows()), tilePanels)
	if x.N*w.Inputs*isa.inputBytes(x) <= cachedBytes {
		return tileWidth
	}
	// The inputs do not fit in the private cache, so multiply each tile of rows by more panels while it is loaded.
	return tileWidth * min(max(1, cachedBytes/w.PanelBytes()/tileWidth), len(consecutive)/tileWidth)
}

// runRows multiplies every tile of rows by t's panels. The prefetch distance is ahead for the first tile, and grows by
// aheadStep from each tile to the next.
func (isa ISA) runRows(t *tileRow, dst Rows, x Inputs, ahead, aheadStep int) {
	for r := 0; r < x.N; r += t.x.N {
		// Set the fields one by one. Copying a struct here would stall until the last tile's stores had reached the
		// cache, which took 4% of prefill.
		t.x.Data = x.Data[r*x.Stride:]
		t.x.N = isa.NextTile(x.N - r)
		t.dst.Data = dst.Data[r*dst.Stride:]
		t.ahead = ahead
		isa.run(t)
		ahead += aheadStep
	}
}

// Scores sets dst to the attention scores of one tile of queries against the keys of whole pages.
func (isa ISA) Scores(dst Rows, queries Inputs, keys Paged) {
	isa.run(&tileRow{dst: dst, dstPanelStride: Width, x: queries, dtype: keys.DType, w: keys.Data,
		panels: keys.Pages, panelStride: keys.PageStride, pages: consecutive[:1], perPage: keys.Dim, inputs: keys.Dim,
		ahead: keys.Ahead})
}

// WeightedValues sets dst to the sum of the first tokens' values, weighted by each row of one tile of probabilities. It
// writes whole panels.
func (isa ISA) WeightedValues(dst Rows, probabilities Inputs, values Paged, tokens int) {
	t := tileRow{dst: dst, dstPanelStride: Width, x: probabilities, dtype: values.DType,
		panelStride: weightBytes(values.DType, Width),
		pages:       values.Pages[:Pad(tokens)/Width], pageStride: values.PageStride, perPage: Width, inputs: tokens,
		ahead: values.Ahead}
	for first, total := 0, Pad(values.Dim)/Width; first < total; first += len(consecutive) {
		t.w = values.Data[first*t.panelStride:]
		t.dst.Data = dst.Data[first*Width:]
		t.panels = consecutive[:min(len(consecutive), total-first)]
		isa.run(&t)
	}
}
