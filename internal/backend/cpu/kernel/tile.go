package kernel

import (
	"slices"

	"lathe/internal/arith"
)

// TileRows is the most rows that a tile of any instruction set can multiply: twelve accumulators of AVX2's
// 16 registers, or 24 of the 32 that AVX-512 and NEON have.
const TileRows = 6

// tallRows is the most for AVX-512. Twelve rows by two panels widen half as many weights as six by four: on Zen 5,
// steps of 7 to 12 rows are 7 to 14% faster for it, and larger ones 3 to 5%.
const tallRows = 2 * TileRows

// tilePanels is the most panels that one tile multiplies.
const tilePanels = 4

// tileUnroll is how many inputs one turn of a tile's loop takes. It affects only prefetching.
const tileUnroll = 4

// A tile multiplies a few rows by a few panels. The inputs come perPage at a time: panel p's rows
// for page i start at w[pages[i]*pageStride + panelAt[p]], and panelAt[0] is zero. Scaled FP8 has only one page, in which
// perPage is the Panels' Block.
type tile struct {
	dst, x                      Rows
	format                      arith.Format
	scaled                      bool
	w                           []byte
	panels                      int
	panelAt                     [tilePanels]int
	pages                       []int32
	pageStride, perPage, inputs int
	dstPanelStride              int
	// The prefetch distance starts at ahead bytes, and changes by drift every tileUnroll inputs.
	ahead, drift int
}

// tileFunc is a tile in assembly, for one format and shape. Strides are in bytes.
type tileFunc func(dst *float32, dstStride, dstPanelStride int, x *float32, xStride int, w *byte, panel1, panel2, panel3 int,
	pages *int32, pageStride, perPage, inputs, ahead, drift int)

// A tileTable is indexed by format, rows and panels. The last format is FP8 without scales.
type tileTable [len(arith.Formats) + 1][tallRows + 1][tilePanels + 1]tileFunc

// space puts the panels a stride apart.
func (t *tile) space(stride int) { t.panelAt = [tilePanels]int{0, stride, 2 * stride, 3 * stride} }

func (isa ISA) run(t *tile) {
	switch {
	case isa == Plain && t.scaled:
		t.plainFP8()
		return
	case isa == Plain:
		t.plain()
		return
	}
	// Assembly checks no bounds.
	_ = t.dst.Data[(t.x.N-1)*t.dst.Stride+(t.panels-1)*t.dstPanelStride+Width-1]
	_ = t.x.Data[(t.x.N-1)*t.x.Stride+t.inputs-1]
	first, last, size := slices.Min(t.panelAt[:t.panels]), slices.Max(t.panelAt[:t.panels]), t.perPage*Width*t.format.Size()
	kind := int(t.format)
	if t.scaled {
		size = Panels{Format: t.format, Inputs: t.inputs, Block: t.perPage}.PanelBytes()
	} else if t.format == arith.FP8 {
		kind = len(arith.Formats)
	}
	for _, page := range t.pages {
		at := int(page) * t.pageStride
		_, _ = t.w[at+first], t.w[at+last+size-1]
	}
	tiles[isa][kind][t.x.N][t.panels](&t.dst.Data[0], 4*t.dst.Stride, 4*t.dstPanelStride, &t.x.Data[0], 4*t.x.Stride,
		&t.w[0], t.panelAt[1], t.panelAt[2], t.panelAt[3], &t.pages[0], t.pageStride, t.perPage, t.inputs, t.ahead, t.drift)
}

func (t *tile) plain() {
	for p := range t.panels {
		var sums [tallRows][Width]float32
		for i := range t.inputs {
			panel := t.w[int(t.pages[i/t.perPage])*t.pageStride+t.panelAt[p]:]
			for j := range Width {
				w := t.format.Load(panel, i%t.perPage*Width+Lane(t.format, j))
				for r := range t.x.N {
					sums[r][j] = arith.FMA(t.x.Data[r*t.x.Stride+i], w, sums[r][j])
				}
			}
		}
		for r := range t.x.N {
			copy(t.dst.Right(p*t.dstPanelStride).Row(r, Width), sums[r][:])
		}
	}
}

func (t *tile) plainFP8() {
	for p := range t.panels {
		for r := range t.x.N {
			x, out, panel := t.x.Row(r, t.inputs), t.dst.Right(p*t.dstPanelStride).Row(r, Width), t.w[t.panelAt[p]:]
			clear(out)
			for block := range slices.Chunk(x, t.perPage) {
				scales := panel[len(block)*Width:]
				for j := range out {
					var sum float32
					for i, v := range block {
						sum = arith.FMA(v, arith.FP8.Load(panel, i*Width+Lane(arith.FP8, j))/arith.FP8Unit, sum)
					}
					out[j] = arith.FMA(sum, arith.F32.Load(scales, j), out[j])
				}
				panel = scales[scaleBytes:]
			}
		}
	}
}
