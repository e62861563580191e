package cuda

import (
	"encoding/binary"
	"fmt"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// This file lays out the weights of the grouped GEMM, which weight_formats.cuh reads.
//
// A quantized weight has one buffer, so that the driver rounds up only one size. The rows of codes come first. Then
// each block of outputs has a row of scales and any zero points, both padded to whole words. Any global scales are
// last.

// A weightFormat is all that a kernel's code depends on, of the way in which a weight is stored.
type weightFormat struct {
	weights string // the kernels' name for the type
	bits    int
	scale   arith.DType
	// scaleBlock counts the inputs that share a scale, or is kernel.WholeRow. It is zero if there are no scales, and
	// for the FP32 kernel, which takes any block.
	scaleBlock int
	zeroPoint  int // or kernel.PerBlock
	global     quant.GlobalScale
	// chained says that each block of inputs has a chain of its own. repacked says that repack reorders the codes.
	chained, repacked, draft bool
}

var codeCTypes = map[quant.Element]string{quant.E4M3: cType(arith.FP8), quant.UInt4: "int4_code",
	quant.UInt8: "int8_code", quant.E2M1: "f4_e2m1"}

// formatOf returns a weight's format for the kernels whose inputs have a type.
func formatOf(w *graph.Weight, operands arith.DType) weightFormat {
	s := w.Scheme
	switch {
	case s == quant.DraftInt4:
		return weightFormat{weights: "draft_int4", bits: 4, scale: arith.BF16, scaleBlock: quant.Int4Group, draft: true}
	case !s.Quantized():
		return weightFormat{weights: cType(w.DType), bits: 8 * w.DType.Size(), scale: arith.F32, global: s.Global}
	}
	f := weightFormat{weights: codeCTypes[s.Element], bits: s.Element.Bits(), scale: s.ScaleType,
		zeroPoint: int(s.ZeroPoint), global: s.Global, repacked: s.Element != quant.E4M3}
	if s.BlockZeroPoints {
		f.zeroPoint = kernel.PerBlock
	}
	// The fast kernels read FP8's scales as FP32. That costs little, unless the blocks are small.
	if s.Element == quant.E4M3 && s.Block.Outputs*s.Block.Inputs >= 64 {
		f.scale = arith.F32
	}
	if operands != arith.F32 {
		f.scaleBlock = scaleBlock(w)
		f.chained = f.scaleBlock > 0 && !s.ScalesWeights()
	}
	return f
}

// scaleBlock returns the inputs that share a scale on the tensor cores, or kernel.WholeRow. It is zero if the weight
// has no separate scales, or if those kernels cannot apply them. A block such as 96 or 256 is cut into smaller ones
// that repeat its scale.
func scaleBlock(w *graph.Weight) int {
	const longest = 128
	s := w.Scheme
	_, _, inputs := w.Matrices()
	block := s.SliceInputs(0, longest).Block.Inputs
	switch {
	case w.Scales == nil:
		return 0
	case s.ScalesWeights():
		if s.ScaleType == arith.FP8 && block == 16 || s.ScaleType == arith.E8M0 && block >= 16 {
			return block
		}
		return 0
	case block == s.Block.Inputs && block >= 16:
		return block
	case inputs <= min(s.Block.Inputs, longest):
		return longest
	case inputs <= s.Block.Inputs:
		return kernel.WholeRow
	case block >= 16:
		return block
	}
	return 0
}

func (f weightFormat) macros() string {
	return fmt.Sprintf("WEIGHT=%s SCALE=%s SCALE_BLOCK=%d ZERO_POINT=%d GLOBAL_SCALE=%d",
		f.weights, cType(f.scale), f.scaleBlock, f.zeroPoint, f.global)
}

// plain16 reports whether the weights are 16-bit numbers with no scale of any kind.
func (f weightFormat) plain16() bool { return f.bits == 16 && f.global == quant.NoGlobalScale }

// blockFP8 reports whether the weights are FP8, with only an FP32 scale for each chain.
func (f weightFormat) blockFP8() bool {
	return f.chained && !f.repacked && f.scale == arith.F32 && f.global == quant.NoGlobalScale
}

// sliceScaleBytes returns the shared memory for one weight row's scales and zero points, in a slice of some inputs.
func (f weightFormat) sliceScaleBytes(inputs int) int {
	if f.scaleBlock <= 0 {
		return 4
	}
	return f.scaleRowBytes(ceilDiv(inputs, f.scaleBlock))
}

func (f weightFormat) scaleRowBytes(blocks int) int {
	if f.zeroPoint == kernel.PerBlock {
		return wholeWords(blocks*f.scale.Size()) + wholeWords(blocks)
	}
	return wholeWords(blocks * f.scale.Size())
}

func wholeWords(bytes int) int { return ceilDiv(bytes, 4) * 4 }

// placedExperts says where a weight of the grouped GEMM is.
type placedExperts struct {
	// A quantized weight's views count bytes. grid is the arrangement of its scales on the device.
	weights, scales view
	grid            quant.Grid
	tensorMap       *buffer // nil until a launch needs it
}

// experts plans the memory of a weight of the grouped GEMM.
func (m *memory) experts(w *graph.Weight, f weightFormat) (at placedExperts) {
	if w.Scales == nil {
		at.weights = m.matrix(w)
		at.scales.buffer = m.vector(w.GlobalScales)
		return at
	}
	matrices, outputs, inputs := w.Matrices()
	scheme := w.Scheme
	if f.scaleBlock > 0 {
		scheme.Block.Inputs = f.scaleBlock
	}
	at.grid = scheme.Grid(outputs, inputs)

	b := &buffer{}
	m.weights = append(m.weights, b)
	place := func(p placement, rows, rowBytes int) view {
		p.to.buffer = b
		p.to.offset = b.size
		b.size += rows * rowBytes
		m.placements = append(m.placements, p)
		return p.to
	}
	codes := view{width: w.RowBytes(), stride: scheme.RowBytes(strideOf(inputs)), format: w.DType}
	b.padded = codes.stride > codes.width
	at.weights = place(placement{Weight: w, to: codes, repacked: f.repacked}, rowsOf(w), codes.rowBytes())

	table := &scaleTable{weightFormat: f, grid: at.grid}
	numbers := f.scaleRowBytes(at.grid.Columns) / f.scale.Size()
	scales := view{width: numbers, stride: numbers, format: f.scale}
	at.scales = place(placement{Weight: w, to: scales, table: table}, matrices*at.grid.Rows, scales.rowBytes())
	if w.GlobalScales != nil {
		place(placement{Weight: w.GlobalScales, to: view{format: arith.F32}}, 1, w.GlobalScales.Bytes())
	}
	return at
}

// A scaleTable describes the rows of a weight's scales and zero points on the device.
type scaleTable struct {
	weightFormat
	grid quant.Grid
}

// read fills dst with some rows of the table.
func (t *scaleTable) read(w *graph.Weight, dst []byte, first, rows int) error {
	clear(dst)
	if err := t.readPart(w, w.Scales, t.scale, dst, first, rows); err != nil || w.ZeroPoints == nil {
		return err
	}
	return t.readPart(w, w.ZeroPoints, arith.U8, dst[wholeWords(t.grid.Columns*t.scale.Size()):], first, rows)
}

// readPart copies the scales or the zero points to the starts of the rows of dst, as numbers of a type.
func (t *scaleTable) readPart(w, part *graph.Weight, as arith.DType, dst []byte, first, rows int) error {
	own := w.ScaleGrid()
	size := part.DType.Size()
	stored := make([]byte, rows*own.Columns*size)
	if err := part.Read(stored, first*own.Columns*size); err != nil {
		return err
	}
	pitch := t.scaleRowBytes(t.grid.Columns)
	for row := range rows {
		from := stored[row*own.Columns*size:][:own.Columns*size]
		to := dst[row*pitch:]
		if as == part.DType && own.Columns == t.grid.Columns {
			copy(to, from)
			continue
		}
		for column := range t.grid.Columns {
			i := column * t.grid.Block.Inputs / own.Block.Inputs
			if as == part.DType {
				copy(to[column*size:], from[i*size:][:size])
			} else {
				as.Store(to, column, part.DType.Load(from, i))
			}
		}
	}
	return nil
}

// repack reorders the codes within every 16 bytes, so that each thread of an mma finds its own in one word. See
// REPACKED in weight_formats.cuh.
func repack(codes []byte, bits int) {
	for ; len(codes) > 0; codes = codes[16:] {
		chunk := [16]byte(codes)
		for q := range 4 {
			var word uint32
			if bits == 8 {
				word = wordOf(chunk[2*q], chunk[8+2*q], chunk[2*q+1], chunk[9+2*q])
			} else {
				// Each byte is a pair. The two swaps move the low nibbles to the low half, and keep their order.
				word = wordOf(chunk[q], chunk[4+q], chunk[8+q], chunk[12+q])
				word = swapBits(swapBits(word, 0x00f000f0, 4), 0x0000ff00, 8)
			}
			binary.LittleEndian.PutUint32(codes[4*q:], word)
		}
	}
}

func wordOf(a, b, c, d byte) uint32 { return uint32(a) | uint32(b)<<8 | uint32(c)<<16 | uint32(d)<<24 }

// swapBits exchanges the bits under a mask with those some places above them.
func swapBits(word, mask uint32, places int) uint32 {
	differing := (word ^ word>>places) & mask
	return word ^ differing ^ differing<<places
}
