package kernel

import (
	"slices"

	"lathe/internal/arith"
)

// shortRows is the max number of rows in a tile for AVX2 or NEON. Their accumulators take 12 of AVX2's 16 registers, or
// 24 of NEON's 32.
const shortRows = 6

// tallRows is the max number of rows in a tile for AVX-512. Twelve rows by two panels load half as many weights as six
// rows by four panels.
const tallRows = 2 * shortRows

// MaxTileRows is the max number of rows in a tile for any instruction set.
const MaxTileRows = tallRows

// tilePanels is the max number of panels in a tile.
const tilePanels = 4

// driftInputs is the number of inputs between changes of the prefetch distance.
const driftInputs = 4

// TileRows returns the max number of rows in a tile. A tile is the block of results that a matmul keeps in registers.
func (isa ISA) TileRows() int {
	if isa.hasAVX512() {
		return tallRows
	}
	return shortRows
}

// NextTile returns how many of n remaining rows the next tile takes. It keeps the tiles about equal, because with fewer
// than four rows the multipliers wait for their own results.
func (isa ISA) NextTile(n int) int {
	tiles := (n + isa.TileRows() - 1) / isa.TileRows()
	return (n + tiles - 1) / tiles
}

// panelsPerTile returns how many of the remaining panels a tile takes: enough for at least eight accumulators with
// AVX2, and sixteen with NEON.
func (isa ISA) panelsPerTile(rows, remaining int) int {
	switch {
	case (rows == 1 || isa.hasAVX512() && rows <= shortRows) && remaining >= 4:
		return 4
	case (rows <= 3 || isa.hasAVX512()) && remaining >= 2:
		return 2
	default:
		return 1
	}
}

// A tileRow multiplies one tile's rows by a list of panels, as many panels at a time as the registers hold.
//
// A panel's inputs are stored in pages of perPage inputs. Page i of panel p starts at w[panels[p]*panelStride +
// pages[i]*pageStride]. Scaled weights have only one page, and perPage is then the number of inputs in a block.
type tileRow struct {
	dst                     Rows
	dstPanelStride          int
	x                       Inputs
	dtype                   arith.DType
	scaled                  bool
	w                       []byte
	panels, pages           []int32
	panelStride, pageStride int
	perPage, inputs         int
	// The prefetch distance starts each tile at ahead bytes, and changes by drift every driftInputs inputs.
	ahead, drift int
}

// A tileFunc is the assembly for one kind and shape of tile. It computes the given number of tiles, each on the next
// panels of the list. Strides are in bytes. With scaled weights, it adds to dst. It returns false if its results may
// differ from the twin's.
//
// That happens only on Arm, which flushes a sum to zero if the sum is subnormal before rounding, whereas x86 tests the
// sum after rounding. So a NEON tile returns false whenever it has flushed a sum, and the twin recomputes the results.
// Real models hardly ever cause this.
type tileFunc func(dst *float32, dstStride, dstPanelStride int, x *float32, xStride int,
	w *byte, panels *int32, panelStride, tiles int,
	pages *int32, pageStride, perPage, inputs, ahead, drift int, scaled bool) (exact bool)

// A tileKind is the dtype of a tile's inputs together with the dtype of its weights.
type tileKind uint8

const (
	fp32ByBF16 tileKind = iota
	fp32ByF16
	fp32ByF32
	fp32ByScaledFP8
	bf16ByBF16
	bf16ByScaledFP8
	bf16ByFP8
	tileKinds
)

// A tileTable is indexed by kind, rows and panels.
type tileTable [tileKinds][tallRows + 1][tilePanels + 1]tileFunc

func (t *tileRow) kind() tileKind {
	switch {
	case t.scaled && t.dtype == arith.FP8 && t.x.BF16:
		return bf16ByScaledFP8
	case t.scaled && t.dtype == arith.FP8:
		return fp32ByScaledFP8
	case t.x.BF16 && t.dtype == arith.BF16:
		return bf16ByBF16
	case t.x.BF16 && t.dtype == arith.FP8:
		return bf16ByFP8
	case t.x.BF16 || t.dtype == arith.FP8:
		panic("kernel: no tile multiplies these inputs by " + t.dtype.String())
	}
	return [...]tileKind{arith.BF16: fp32ByBF16, arith.F16: fp32ByF16, arith.F32: fp32ByF32}[t.dtype]
}

// consecutive is the list 0, 1, 2 and so on, for panels or pages that lie one stride apart.
var consecutive = func() (list [64]int32) {
	for i := range list {
		list[i] = int32(i)
	}
	return list
}()

func (isa ISA) run(t *tileRow) {
	if isa == Plain {
		t.plain()
		return
	}
	t.checkBounds()
	if t.scaled {
		t.clearResults()
	}
	shapes := &tiles[isa][t.kind()][t.x.N]
	for done := 0; done < len(t.panels); {
		panels := isa.panelsPerTile(t.x.N, len(t.panels)-done)
		count := (len(t.panels) - done) / panels
		exact := shapes[panels](&t.dst.Data[done*t.dstPanelStride], 4*t.dst.Stride, 4*t.dstPanelStride,
			&t.x.Data[0], 4*t.x.Stride,
			&t.w[0], &t.panels[done], t.panelStride, count,
			&t.pages[0], t.pageStride, t.perPage, t.inputs, t.ahead, t.drift, t.scaled)
		if !exact {
			t.plain()
			return
		}
		done += count * panels
	}
}

// clearResults clears dst, in which the sums of scaled blocks accumulate.
func (t *tileRow) clearResults() {
	for r := range t.x.N {
		for p := range t.panels {
			*(*[Width]float32)(t.dst.Data[r*t.dst.Stride+p*t.dstPanelStride:]) = [Width]float32{}
		}
	}
}

// checkBounds panics if the assembly, which checks nothing, would access memory outside its slices.
func (t *tileRow) checkBounds() {
	_ = t.dst.Data[(t.x.N-1)*t.dst.Stride+(len(t.panels)-1)*t.dstPanelStride+Width-1]
	_ = t.x.Data[(t.x.N-1)*t.x.Stride+t.inputs-1]
	size := weightBytes(t.dtype, t.perPage)
	if t.scaled {
		size = scaledPanelBytes(t.dtype, t.inputs, t.perPage)
	} else if len(t.pages)*t.perPage < t.inputs {
		panic("kernel: too few pages")
	}
	_ = t.w[int(slices.Min(t.panels))*t.panelStride+int(slices.Min(t.pages))*t.pageStride]
	_ = t.w[int(slices.Max(t.panels))*t.panelStride+int(slices.Max(t.pages))*t.pageStride+size-1]
}

// plain is the twin of every tile.
func (t *tileRow) plain() {
	for p, number := range t.panels {
		panel := t.w[int(number)*t.panelStride:]
		dst := t.dst.FromColumn(p * t.dstPanelStride)
		if t.scaled {
			t.plainScaled(dst, panel)
			continue
		}
		var sums tileSums
		for first := 0; first < t.inputs; first += t.perPage {
			t.addProducts(&sums, panel[int(t.pages[first/t.perPage])*t.pageStride:], first, 1)
		}
		for r := range t.x.N {
			copy(dst.Row(r, Width), sums[r][:])
		}
	}
}

type tileSums [tallRows][Width]float32

func (t *tileRow) plainScaled(dst Rows, panel []byte) {
	for r := range t.x.N {
		clear(dst.Row(r, Width))
	}
	factor := 1 / scaleUnit(t.dtype)
	for first := 0; first < t.inputs; first += t.perPage {
		var sums tileSums
		t.addProducts(&sums, panel, first, factor)
		scales := panel[weightBytes(t.dtype, min(t.perPage, t.inputs-first)):]
		for r := range t.x.N {
			out := dst.Row(r, Width)
			for j := range out {
				out[j] = t.fma(sums[r][j], arith.F32.Load(scales, j), out[j])
			}
		}
		panel = scales[scaleBytes:]
	}
}

// addProducts accumulates the page or block that starts at input first. It multiplies each weight by factor.
func (t *tileRow) addProducts(sums *tileSums, weights []byte, first int, factor float32) {
	inputs := min(t.perPage, t.inputs-first)
	for n := range inputs {
		i := n
		if t.x.BF16 && n^1 < inputs {
			i = n ^ 1 // the second of each pair goes first
		}
		for j := range Width {
			w := t.dtype.Load(weights, panelIndex(t.dtype, i, j)) * factor
			for r := range t.x.N {
				sums[r][j] = t.fma(t.x.Data[r*t.x.Stride+first+i], w, sums[r][j])
			}
		}
	}
}

func (t *tileRow) fma(a, b, c float32) float32 {
	if t.x.BF16 {
		return arith.FlushedFMA(a, b, c)
	}
	return arith.FMA(a, b, c)
}
