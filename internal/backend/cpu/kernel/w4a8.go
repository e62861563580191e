package kernel

import (
	"encoding/binary"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// This file is the W4A8 matmul of quant.DraftInt4. For each group of inputs, a panel has four rows that each hold one
// 32-bit word of codes for every output, and then a row of BF16 scales.
const (
	int4CodeBytes  = Width * quant.Int4Group / 2
	int4GroupBytes = int4CodeBytes + 2*Width
	// A group of INT8 inputs holds its 32 numbers in the order of int8At, then their F32 scale, and then their sum
	// times eight, as an int32. Subtracting that sum applies the weights' zero point.
	int8GroupBytes = quant.Int4Group + 8
)

func int4Groups(inputs int) int { return (inputs + quant.Int4Group - 1) / quant.Int4Group }

// Int8Bytes returns the size of a row that QuantizeInt8 writes.
func Int8Bytes(inputs int) int { return int4Groups(inputs) * int8GroupBytes }

// int8At returns the position of input i in its group. Of every eight inputs, the first four positions match the low
// nibbles of a word of codes, and the last four match the high nibbles.
func int8At(i int) int {
	nibble := quant.Int4Shift(i) / 4
	return i&^7 + nibble%2*4 + nibble/2
}

// packInt4 fills the panels from consecutive quant.Int4Row rows.
func (p Panels) packInt4(src []byte) {
	size := quant.Int4RowBytes(p.Inputs)
	le := binary.LittleEndian
	for output := range p.Len() * Width {
		row := quant.Int4Row(src[output*size:])
		panel := p.Data[output/Width*p.PanelBytes():]
		j := output % Width
		scales := row.Scales(p.Inputs)
		for g := range int4Groups(p.Inputs) {
			group := (*[int4GroupBytes]byte)(panel[g*int4GroupBytes:])
			codes := (*[16]byte)(row[16*g:])
			words := (*[196]byte)(group[4*j:])
			le.PutUint32(words[0:], le.Uint32(codes[0:]))
			le.PutUint32(words[64:], le.Uint32(codes[4:]))
			le.PutUint32(words[128:], le.Uint32(codes[8:]))
			le.PutUint32(words[192:], le.Uint32(codes[12:]))
			le.PutUint16(group[int4CodeBytes+2*j:], le.Uint16(scales[2*g:]))
		}
	}
}

// A w4a8Kernel multiplies one row by several streams of panels at once. The streams are consecutive in memory.
type w4a8Kernel struct {
	streams int
	run     func(dst *float32, x, w *byte, groups, panels, streamBytes, ahead int)
}

// W4A8Streams returns the number of panels that LinearW4A8 prefers to read at once. Four streams read 15% faster than
// one on Zen 3, and eight read 5% faster than four on Ice Lake.
func (isa ISA) W4A8Streams() int {
	if isa == Plain {
		return 1
	}
	return w4a8Kernels[isa][0].streams
}

// LinearW4A8 is Linear for quant.DraftInt4. x holds consecutive rows from QuantizeInt8.
func (isa ISA) LinearW4A8(dst Rows, x []byte, w Panels) {
	// For one row, the VNNI kernel's two streams read 20% faster than eight on Zen 5. Ice Lake prefers more streams.
	usesVNNI := hasVNNI && (isa == AVX512BF16 || isa == AVX512 && dst.N > 1)
	if !usesVNNI {
		isa.w4a8RowByRow(dst, x, w)
		return
	}
	panels := w.Len()
	inPairs := panels / 2 * 2
	if inPairs > 0 {
		w4a8AllRows(dst, x, w.Slice(0, inPairs))
	}
	if inPairs < panels {
		isa.w4a8RowByRow(dst.FromColumn(inPairs*Width), x, w.Slice(inPairs, panels))
	}
}

// w4a8TileRows is the most rows whose sums stay in the L1 cache while w4a8RowsVNNI adds to them.
const w4a8TileRows = 24

// w4a8AllRows multiplies the rows together, so that their arithmetic overlaps the reading of the weights. The number of
// panels must be even.
func w4a8AllRows(dst Rows, x []byte, w Panels) {
	size := Int8Bytes(w.Inputs)
	for r := range dst.N {
		clear(dst.Row(r, w.Len()*Width))
	}
	for first := 0; first < dst.N; first += w4a8TileRows {
		rows := min(w4a8TileRows, dst.N-first)
		w4a8RowsVNNI(&dst.Row(first, Width)[0], 4*dst.Stride, &x[first*size], size, rows,
			&w.Data[0], int4Groups(w.Inputs), w.Len()/2, prefetchBytes)
	}
}

func (isa ISA) w4a8RowByRow(dst Rows, x []byte, w Panels) {
	size := Int8Bytes(w.Inputs)
	panelBytes := w.PanelBytes()
	groups := int4Groups(w.Inputs)
	// With several rows, take as many panels as stay in the core's private cache, and multiply every row by them.
	panelsAtOnce := w.Len()
	if dst.N > 1 {
		panelsAtOnce = isa.W4A8Streams() * max(1, cachedBytes/isa.W4A8Streams()/panelBytes)
	}
	for first := 0; first < w.Len(); first += panelsAtOnce {
		panels := min(panelsAtOnce, w.Len()-first)
		for r := range dst.N {
			out := dst.FromColumn(first*Width).Row(r, panels*Width)
			int8s := x[r*size:][:size]
			weights := w.Data[first*panelBytes:][:panels*panelBytes]
			if isa == Plain {
				plainW4A8(out, int8s, weights)
				continue
			}
			for _, k := range w4a8Kernels[isa] {
				if n := len(out) / Width / k.streams; n > 0 {
					k.run(&out[0], &int8s[0], &weights[0], groups, n, n*panelBytes, prefetchBytes/4)
					out = out[n*k.streams*Width:]
					weights = weights[n*k.streams*panelBytes:]
				}
			}
		}
	}
}

// QuantizeInt8 quantizes a row of activations for LinearW4A8.
func (isa ISA) QuantizeInt8(dst []byte, x []float32) {
	dst = dst[:Int8Bytes(len(x))]
	done := isa.simdLen(len(x)) / quant.Int4Group
	if done > 0 {
		quantizeInt8SIMD(&dst[0], &x[0], done)
	}
	for g := done; g*quant.Int4Group < len(x); g++ {
		var numbers [quant.Int4Group]int8
		var sum int32
		group := dst[g*int8GroupBytes:]
		scale := quant.QuantizeInt8(&numbers, x[g*quant.Int4Group:min((g+1)*quant.Int4Group, len(x))])
		for i, v := range numbers {
			group[int8At(i)] = byte(v)
			sum += int32(v)
		}
		arith.F32.Store(group[quant.Int4Group:], 0, scale)
		binary.LittleEndian.PutUint32(group[quant.Int4Group+4:], uint32(8*sum))
	}
}

// plainW4A8 is the twin of every w4a8Kernel.
func plainW4A8(dst []float32, int8s, panels []byte) {
	groups := len(int8s) / int8GroupBytes
	for output := range dst {
		dst[output] = 0
		for g := range groups {
			x := int8s[g*int8GroupBytes:]
			w := panels[(output/Width*groups+g)*int4GroupBytes:]
			j := output % Width
			sum := -int32(binary.LittleEndian.Uint32(x[quant.Int4Group+4:]))
			for i := range quant.Int4Group {
				code := binary.LittleEndian.Uint32(w[4*(i/8*Width+j):]) >> quant.Int4Shift(i) & 15
				sum += int32(int8(x[int8At(i)])) * int32(code)
			}
			scale := arith.BF16.Load(w[int4CodeBytes:], j) * arith.F32.Load(x[quant.Int4Group:], 0)
			dst[output] = arith.FMA(float32(sum), scale, dst[output])
		}
	}
}
