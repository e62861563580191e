package kernel

import "lathe/internal/arith"

const (
	// prefetchBytes is how far ahead of its loads a tile that streams weights asks for them, shared
	// among its panels. With half as much FP8 takes 9% longer, and with none four rows of BF16 15%.
	prefetchBytes = 4096
	// cachedBytes is how much may be read again and again from the core's own cache.
	cachedBytes = 128 << 10
)

// Rows is a row-major matrix of activations.
type Rows struct {
	Data      []float32
	Stride, N int
}

// Row returns the first width numbers of row r.
func (m Rows) Row(r, width int) []float32 { return m.Data[r*m.Stride:][:width] }

// Slice returns rows [from, to).
func (m Rows) Slice(from, to int) Rows { return Rows{m.Data[from*m.Stride:], m.Stride, to - from} }

// Right returns the columns from the given one on.
func (m Rows) Right(column int) Rows { return Rows{m.Data[column:], m.Stride, m.N} }

// NextTile returns how many of n remaining rows to take, so that all tiles are about equal: fewer
// than four rows leave the multipliers waiting on their own results.
func NextTile(n int) int { return nextTile(n, TileRows) }

func nextTile(n, most int) int {
	tiles := (n + most - 1) / most
	return (n + tiles - 1) / tiles
}

// Linear sets dst to x times w, writing whole panels.
func (isa ISA) Linear(dst, x Rows, w Panels) {
	t := tile{dst: dst, x: x, format: w.Format, pages: firstPage, perPage: w.Inputs, inputs: w.Inputs}
	if w.Format == arith.FP8 {
		t.perPage, t.scaled = w.Block, true
	}
	if x.N <= isa.tallest() {
		isa.stream(&t, dst, x, w)
	} else {
		isa.reuse(&t, dst, x, w)
	}
}

// stream is for rows that fit one tile, where memory is the limit. A tile's panels lie far apart, so
// that each goes on into its successor and memory sees a few long streams: 26.3 GB/s on two Zen 3
// cores, against 24.1 with neighbouring panels.
func (isa ISA) stream(t *tile, dst, x Rows, w Panels) {
	size, ahead := w.PanelBytes(), prefetchBytes
	if isa == AVX512 {
		ahead *= 2 // on Zen 5, one row is then 3% faster and four 7%
	}
	for first, total := 0, w.Len(); first < total; {
		t.panels = isa.widest(x.N, total-first)
		apart := (total - first) / t.panels
		t.space(apart * size)
		t.dstPanelStride, t.ahead = apart*Width, ahead/t.panels
		for p := first; p < first+apart; p++ {
			t.w, t.dst.Data = w.Data[p*size:], dst.Data[p*Width:]
			isa.run(t)
		}
		first += apart * t.panels
	}
}

// reuse is for more rows. It keeps a group of panels in the cache while all tiles of rows pass by,
// and each of those tiles prefetches its share of the next group, so memory never holds them up.
func (isa ISA) reuse(t *tile, dst, x Rows, w Panels) {
	rows := isa.tallest()
	size, total, tiles := w.PanelBytes(), w.Len(), (x.N+rows-1)/rows
	each := isa.widest(rows, tilePanels)
	group := each
	if 4*x.N*w.Inputs > cachedBytes {
		group *= max(1, cachedBytes/size/each) // the rows come from further away, so make more of each visit
	}
	turn := tileUnroll * Width * w.Format.Size()
	t.space(size)
	t.dstPanelStride, t.drift = Width, (turn+tiles-1)/tiles-turn
	for first := 0; first < total; first += group {
		for r, i := 0, 0; r < x.N; r, i = r+t.x.N, i+1 {
			t.x.Data, t.x.N, t.ahead = x.Data[r*x.Stride:], nextTile(x.N-r, rows), group*size+i*(size/tiles)
			for p, end := first, min(first+group, total); p < end; p += t.panels {
				t.panels, t.w, t.dst.Data = isa.widest(rows, end-p), w.Data[p*size:], dst.Data[r*dst.Stride+p*Width:]
				isa.run(t)
			}
		}
	}
}

var firstPage = []int32{0}

// Scores sets dst to the products of up to TileRows queries with the keys of whole pages.
func (isa ISA) Scores(dst, queries Rows, keys Paged) {
	t := tile{dst: dst, format: keys.Format, x: queries, w: keys.Data, dstPanelStride: Width, pageStride: keys.PageStride,
		perPage: keys.Dim, inputs: keys.Dim, ahead: keys.Ahead}
	for p := 0; p < len(keys.Pages); p += t.panels {
		t.panels, t.pages = isa.widest(queries.N, len(keys.Pages)-p), keys.Pages[p:p+1]
		for i, page := range keys.Pages[p:][:t.panels] {
			t.panelAt[i] = int(page-keys.Pages[p]) * keys.PageStride
		}
		t.dst.Data = dst.Data[p*Width:]
		isa.run(&t)
	}
}

// Mix sets dst to up to TileRows weighted sums of the first tokens values, writing whole panels.
func (isa ISA) Mix(dst, weights Rows, values Paged, tokens int) {
	size, panels := Width*Width*values.Format.Size(), Pad(values.Dim)/Width
	t := tile{dst: dst, format: values.Format, x: weights, dstPanelStride: Width, pages: values.Pages[:Pad(tokens)/Width],
		pageStride: values.PageStride, perPage: Width, inputs: tokens, ahead: values.Ahead}
	t.space(size)
	for p := 0; p < panels; p += t.panels {
		t.panels, t.w = isa.widest(weights.N, panels-p), values.Data[p*size:]
		t.dst.Data = dst.Data[p*Width:]
		isa.run(&t)
	}
}

// tallest returns the most rows in a tile of weights.
func (isa ISA) tallest() int {
	if isa == AVX512 {
		return tallRows
	}
	return TileRows
}

// widest returns how many of the remaining panels a tile takes: enough for at least eight accumulators with
// AVX2, and sixteen with NEON.
func (isa ISA) widest(rows, remaining int) int {
	switch {
	case (rows == 1 || isa == AVX512 && rows <= TileRows) && remaining >= 4:
		return 4
	case (rows <= 3 || isa == AVX512) && remaining >= 2:
		return 2
	default:
		return 1
	}
}
