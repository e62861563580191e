package kernel

import (
	"unsafe"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// This file is the matmul of a checkpoint's quantized weights. With few rows, a fused tile converts each weight in
// registers, just before multiplying by it. With more rows, a group of panels is widened once to BF16, in a scratch
// that stays in the core's private cache, and the BF16 tiles multiply every row by that. Both ways give the bits of
// quant.Scheme.Dot.

// A codeFormat tells the assembly how to read a panel. It is an alias, so that the generated stubs can spell it out.
type codeFormat = struct {
	inputs, block int
	// scaleType and zeroPoint are for integer codes. zeroPoint is negative if each block has its own.
	scaleType, zeroPoint int
	// scaleShift and scaleBias are the fields of an fp4Scale.
	scaleShift, scaleBias int
}

// A widenFunc converts one panel to the layout that Panels.widened describes. ahead is its prefetch distance.
type widenFunc func(dst, w *byte, ahead int, format codeFormat)

// A fusedFunc multiplies a fixed number of BF16 rows by a fixed number of coded panels. Strides are in bytes.
type fusedFunc func(dst *float32, dstStride, dstPanelStride int, x *float32, xStride int,
	w *byte, panelStride, ahead int, format codeFormat)

// maxFusedRows is the max number of rows in a fused tile.
const maxFusedRows = 8

// codeKernels holds an instruction set's kernels for one type of code. Any of them may be nil.
type codeKernels struct {
	widen widenFunc
	fused fusedTable
}

// A fusedTable is indexed by rows and panels.
type fusedTable [maxFusedRows + 1][tilePanels + 1]fusedFunc

// A codeTable is indexed by quant.Element.
type codeTable [quant.E2M1 + 1]codeKernels

var noCodeKernels codeKernels

// kernelsFor returns the assembly for some panels, given whether their inputs are BF16.
func (isa ISA) kernelsFor(w *Panels, bf16 bool) *codeKernels {
	if isa == Plain || !w.wholeWords() {
		return &noCodeKernels
	}
	if isa == AVX512BF16 && !bf16 {
		isa = AVX512 // AVX512BF16 gets subnormal FP4 weights wrong, which only VDPBF16PS treats as zero
	}
	return &codeTables[isa][w.Scheme.Element]
}

func (p Panels) format() codeFormat {
	s := p.Scheme
	fp4 := fp4ScaleOf(s.ScaleType)
	format := codeFormat{inputs: p.Inputs, block: s.Block.Inputs, scaleType: int(s.ScaleType),
		zeroPoint: int(s.ZeroPoint), scaleShift: fp4.shift, scaleBias: fp4.bias}
	if s.BlockZeroPoints {
		format.zeroPoint = -1
	}
	return format
}

// widened returns empty BF16 panels that can hold the quantized panels p. FP4 weights are multiplied by their scales.
// Other weights are not, and each block is followed by its scales, as in FP8 panels.
func (p Panels) widened() Panels {
	wide := Panels{DType: arith.BF16, Inputs: p.Inputs}
	if !p.Scheme.ScalesWeights() {
		wide.widenedBlock = p.Scheme.Block.Inputs
	}
	return wide
}

// WidenedBytes returns the size of the scratch that LinearQuantized needs.
func (p Panels) WidenedBytes() int { return max(cachedBytes, tilePanels*p.widened().PanelBytes()) }

// widen converts all the panels of w, and returns the result, which is in the scratch.
func (isa ISA) widen(scratch []byte, w Panels, bf16 bool) Panels {
	wide := w.widened()
	size := w.PanelBytes()
	wideSize := wide.PanelBytes()
	panels := w.Len()
	wide.Data = scratch[:panels*wideSize]
	kernel := isa.kernelsFor(&w, bf16).widen
	for p := range panels {
		if kernel != nil {
			kernel(&wide.Data[p*wideSize], &w.Data[p*size], prefetchBytes, w.format())
		} else {
			w.plainWiden(wide.Data[p*wideSize:], w.Data[p*size:])
		}
	}
	return wide
}

// widenedFP8Rows is the number of rows from which it is faster to widen FP8 weights once than in every tile.
const widenedFP8Rows = 2*tallRows + 1

// LinearQuantized is Linear for any of a checkpoint's quantization schemes. It overwrites the scratch.
func (isa ISA) LinearQuantized(dst Rows, x Inputs, w Panels, scratch []byte) {
	kernels := isa.kernelsFor(&w, x.BF16)
	if !w.coded() && (kernels.widen == nil || x.N < widenedFP8Rows) {
		isa.Linear(dst, x, w)
		return
	}
	done := 0
	if x.BF16 && x.N <= maxFusedRows {
		done = isa.streamFused(dst, x, w, &kernels.fused[x.N])
	}
	if total := w.Len(); done < total {
		isa.widenAndMultiply(dst.FromColumn(done*Width), x, w.Slice(done, total), scratch)
	}
}

// streamFused is stream for fused tiles. It returns the number of panels that the given tiles could take.
func (isa ISA) streamFused(dst Rows, x Inputs, w Panels, tiles *[tilePanels + 1]fusedFunc) (done int) {
	size := w.PanelBytes()
	total := w.Len()
	format := w.format()
	_ = dst.Data[(x.N-1)*dst.Stride+total*Width-1] // the assembly checks no bounds
	_ = x.Data[(x.N-1)*x.Stride+w.Inputs-1]
	for streams := tilePanels; streams > 0; streams-- {
		if tiles[streams] == nil {
			continue
		}
		perStream := (total - done) / streams
		for p := done; p < done+perStream; p++ {
			tiles[streams](&dst.Data[p*Width], 4*dst.Stride, 4*perStream*Width, &x.Data[0], 4*x.Stride,
				&w.Data[p*size], perStream*size, isa.streamAhead()/streams, format)
			for s := range streams {
				panel := p + s*perStream
				isa.applyGlobal(dst.Data[panel*Width:], dst.Stride, x.N, w.Data[:(panel+1)*size], w.Scheme.Global)
			}
		}
		done += perStream * streams
	}
	return done
}

// widenAndMultiply widens one group of panels at a time, and multiplies every tile of rows by it.
func (isa ISA) widenAndMultiply(dst Rows, x Inputs, w Panels, scratch []byte) {
	size := w.PanelBytes()
	total := w.Len()
	wide := w.widened()
	wideSize := wide.PanelBytes()
	tiles := (x.N + isa.TileRows() - 1) / isa.TileRows()
	group := isa.groupPanels(x, wide)
	t := newTileRow(dst, x, wide)
	t.w = scratch
	t.panelStride = wideSize
	t.dstPanelStride = Width
	// The tiles read the scratch, but prefetch the next group of quantized panels, each tile its own share.
	share := group * size / tiles
	driftBytes := weightBytes(arith.BF16, driftInputs)
	t.drift = min(share*driftInputs/w.Inputs+1-driftBytes, 0)
	distance := int(uintptr(unsafe.Pointer(&w.Data[0])) - uintptr(unsafe.Pointer(&scratch[0])))
	for first := 0; first < total; first += group {
		end := min(first+group, total)
		isa.widen(scratch, w.Slice(first, end), x.BF16)
		t.panels = consecutive[:end-first]
		isa.runRows(&t, dst.FromColumn(first*Width), x, distance+end*size, share)
		for p := first; p < end; p++ {
			isa.applyGlobal(dst.Data[p*Width:], dst.Stride, x.N, w.Data[:(p+1)*size], w.Scheme.Global)
		}
	}
}

// applyGlobal applies the global scales that end the last of some panels to that panel's results.
func (isa ISA) applyGlobal(dst []float32, stride, rows int, panels []byte, global quant.GlobalScale) {
	if global == quant.NoGlobalScale {
		return
	}
	scales := panels[len(panels)-scaleBytes:]
	dst = dst[:(rows-1)*stride+Width]
	switch {
	case isa == Plain:
		for n := range rows * Width {
			result := &dst[n/Width*stride+n%Width]
			if scale := arith.F32.Load(scales, n%Width); global == quant.GlobalFactor {
				*result *= scale
			} else {
				*result /= scale
			}
		}
	case global == quant.GlobalFactor:
		multiplyColumnsSIMD(&dst[0], 4*stride, rows, &scales[0])
	default:
		divideColumnsSIMD(&dst[0], 4*stride, rows, &scales[0])
	}
}
