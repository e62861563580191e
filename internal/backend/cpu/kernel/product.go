package kernel

import "lathe/internal/arith"

// TileRows is the most rows that one tile multiplies: twelve accumulators of AVX2's 16 registers.
const TileRows = 6

// tilePanels is the most panels that one tile multiplies.
const tilePanels = 4

// prefetchBytes is how far ahead of its loads Linear asks for weights.
var prefetchBytes = 1024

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
func NextTile(n int) int {
	tiles := (n + TileRows - 1) / TileRows
	return (n + tiles - 1) / tiles
}

// Linear sets dst to x times w, writing whole panels.
func (isa ISA) Linear(dst, x Rows, w Panels) {
	size, panels := w.PanelBytes(), w.Len()
	t := tile{format: w.Format, w: w.Data, panelStride: size, pages: firstPage, perPage: w.Inputs, inputs: w.Inputs, ahead: prefetchBytes}
	for r := 0; r < x.N; r += t.x.N {
		t.x = x.Slice(r, r+NextTile(x.N-r))
		for p := 0; p < panels; p += t.panels {
			t.panels, t.w = widest(t.x.N, panels-p), w.Data[p*size:]
			t.dst = dst.Slice(r, x.N).Right(p * Width)
			isa.run(&t)
		}
	}
}

var firstPage = []int32{0}

// Scores sets dst to the products of up to TileRows queries with the keys of whole pages.
func (isa ISA) Scores(dst, queries Rows, keys Paged) {
	// A head's values follow its keys, and are needed next.
	t := tile{format: keys.Format, x: queries, w: keys.Data, pageStride: keys.PageStride,
		perPage: keys.Dim, inputs: keys.Dim, ahead: keys.Dim * Width * keys.Format.Size()}
	for p := 0; p < len(keys.Pages); p += t.panels {
		// Panels must be evenly spaced, which only two pages are sure to be.
		t.panels, t.pages = widest(queries.N, min(2, len(keys.Pages)-p)), keys.Pages[p:p+1]
		t.panelStride = int(keys.Pages[p+t.panels-1]-keys.Pages[p]) * keys.PageStride
		t.dst = dst.Right(p * Width)
		isa.run(&t)
	}
}

// Mix sets dst to up to TileRows weighted sums of the first tokens values, writing whole panels.
func (isa ISA) Mix(dst, weights Rows, values Paged, tokens int) {
	size, panels := Width*Width*values.Format.Size(), Pad(values.Dim)/Width
	t := tile{format: values.Format, x: weights, panelStride: size, pages: values.Pages[:Pad(tokens)/Width],
		pageStride: values.PageStride, perPage: Width, inputs: tokens}
	for p := 0; p < panels; p += t.panels {
		t.panels, t.w = widest(weights.N, panels-p), values.Data[p*size:]
		t.dst = dst.Right(p * Width)
		isa.run(&t)
	}
}

// widest returns how many of the remaining panels a tile takes: enough for eight accumulators.
func widest(rows, remaining int) int {
	switch {
	case rows == 1 && remaining >= 4:
		return 4
	case rows <= 2 && remaining >= 2:
		return 2
	default:
		return 1
	}
}

// A tile multiplies a few rows by a few panels. The inputs come perPage at a time: panel p's rows
// for page i start at w[pages[i]*pageStride + p*panelStride].
type tile struct {
	dst, x                      Rows
	format                      arith.Format
	w                           []byte
	panels, panelStride         int
	pages                       []int32
	pageStride, perPage, inputs int
	ahead                       int // prefetch distance in bytes
}

// tileFunc is a tile in assembly, for one format and shape. Strides are in bytes.
type tileFunc func(dst *float32, dstStride int, x *float32, xStride int, w *byte, panelStride int,
	pages *int32, pageStride, perPage, inputs, ahead int)

func (isa ISA) run(t *tile) {
	if isa == Plain {
		t.plain()
		return
	}
	// Assembly checks no bounds.
	_ = t.dst.Data[(t.x.N-1)*t.dst.Stride+t.panels*Width-1]
	_ = t.x.Data[(t.x.N-1)*t.x.Stride+t.inputs-1]
	last := (t.panels - 1) * t.panelStride
	for _, page := range t.pages {
		at := int(page) * t.pageStride
		_, _ = t.w[at+min(last, 0)], t.w[at+max(last, 0)+t.perPage*Width*t.format.Size()-1]
	}
	tilesAVX2[t.format][t.x.N][t.panels](&t.dst.Data[0], 4*t.dst.Stride, &t.x.Data[0], 4*t.x.Stride,
		&t.w[0], t.panelStride, &t.pages[0], t.pageStride, t.perPage, t.inputs, t.ahead)
}

func (t *tile) plain() {
	for p := range t.panels {
		var sums [TileRows][Width]float32
		for i := range t.inputs {
			panel := t.w[int(t.pages[i/t.perPage])*t.pageStride+p*t.panelStride:]
			for j := range Width {
				w := t.format.Load(panel, i%t.perPage*Width+Lane(t.format, j))
				for r := range t.x.N {
					sums[r][j] = arith.FMA(t.x.Data[r*t.x.Stride+i], w, sums[r][j])
				}
			}
		}
		for r := range t.x.N {
			copy(t.dst.Right(p*Width).Row(r, Width), sums[r][:])
		}
	}
}
