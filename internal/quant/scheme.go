// Package quant describes quantized weights. A Scheme says how a matrix is stored, and a Config says which Format
// each module of a checkpoint has.
//
// A quantized matrix is a grid of blocks, and each block has one scale. The value of a weight is
//
//	(code - zero point) * scale * global scale
//
// Only NVFP4 has the global scale. Weights stay quantized in memory, and Scheme.Dot defines their matmul bit for bit.
//
// Checkpoints pack the same codes in many ways. Package packing reads each of them as the layout SeparateScales,
// without changing a code or a scale, so back ends know only schemes. DraftInt4 is the drafter's lossy copy.
package quant

import "lathe/internal/arith"

// Block is the shape of the part of a matrix that shares one scale. Blocks at the matrix's edges may be partial.
type Block struct{ Outputs, Inputs int }

// Layout says how a matrix's codes and scales are arranged in memory.
type Layout uint8

// The layouts.
const (
	// SeparateScales has the codes in row-major order, as Element.Load reads them, and each row starts a byte. The
	// scales and any zero points are tensors of their own. See Grid.
	SeparateScales Layout = iota
	// Int4Rows has each output's codes and scales together, as an Int4Row.
	Int4Rows
)

// GlobalScale says how a tensor's second scale is applied. A weight may be assembled from several tensors, so it has
// one such scale, in F32, for each output.
type GlobalScale uint8

// The uses of a global scale. ModelOpt stores a factor, and compressed-tensors a divisor.
const (
	NoGlobalScale GlobalScale = iota
	GlobalFactor
	GlobalDivisor
)

// Scheme describes how a matrix is quantized. The zero Scheme means that it is not. Schemes can be compared with ==.
type Scheme struct {
	Element Element
	// ZeroPoint is subtracted from every code. With BlockZeroPoints it is zero, and each block has its own instead.
	ZeroPoint       uint8
	BlockZeroPoints bool
	Block           Block
	ScaleType       arith.DType
	Global          GlobalScale
	Layout          Layout
	// Int8Inputs says that a matmul first quantizes its activations with QuantizeInt8. That loses precision, so only a
	// drafter's scheme may set it.
	Int8Inputs bool
}

// BlockFP8 returns the scheme of E4M3 codes with an F32 scale for each block. A scale for each row or for the whole
// tensor is a block of one output and all the inputs.
func BlockFP8(block Block) Scheme {
	return Scheme{Element: E4M3, Block: block, ScaleType: arith.F32}
}

// NVFP4 returns the scheme of E2M1 codes with an E4M3 scale for every 16 inputs, and a global scale.
func NVFP4(global GlobalScale) Scheme {
	return Scheme{Element: E2M1, Block: Block{Outputs: 1, Inputs: 16}, ScaleType: arith.FP8, Global: global}
}

// MXFP4 is the scheme of E2M1 codes with a power of two for every 32 inputs.
var MXFP4 = Scheme{Element: E2M1, Block: Block{Outputs: 1, Inputs: 32}, ScaleType: arith.E8M0}

// Integers returns the scheme of UInt4 or UInt8 codes with a scale for each group of inputs. Without zero points, the
// middle code stands for zero.
func Integers(e Element, group int, scaleType arith.DType, zeroPoints bool) Scheme {
	s := Scheme{Element: e, BlockZeroPoints: zeroPoints, Block: Block{Outputs: 1, Inputs: group}, ScaleType: scaleType}
	if !zeroPoints {
		s.ZeroPoint = 1 << (e.Bits() - 1)
	}
	return s
}

// ScalesWeights reports whether a matmul multiplies each code by its block's scale, rather than each block's sum. It
// does where that product is exact in BF16, because the output is then one chain, however small the blocks are.
func (s Scheme) ScalesWeights() bool { return s.Element == E2M1 }

// Quantized reports whether s is not the zero Scheme.
func (s Scheme) Quantized() bool { return s.Element != 0 }

// RowBytes returns the stored size of one output's weights. It includes the scales only if the layout keeps them in
// the row.
func (s Scheme) RowBytes(inputs int) int {
	if s.Layout == Int4Rows {
		return Int4RowBytes(inputs)
	}
	return ceilDiv(inputs*s.Element.Bits(), 8)
}

// Code returns the code of one input in a stored row, minus Scheme.ZeroPoint.
func (s Scheme) Code(row []byte, input int) float32 {
	if s.Layout == Int4Rows {
		return float32(Int4Row(row).Code(input)) - float32(s.ZeroPoint)
	}
	return s.Element.Load(row, input) - float32(s.ZeroPoint)
}

// AppendRowScales appends the scales that a stored row holds. The layout must be Int4Rows.
func (s Scheme) AppendRowScales(scales []float32, row []byte, inputs int) []float32 {
	stored := Int4Row(row).Scales(inputs)
	for block := range ceilDiv(inputs, s.Block.Inputs) {
		scales = append(scales, s.ScaleType.Load(stored, block))
	}
	return scales
}

// RowScales are all that turns one output's codes into weights.
type RowScales struct {
	// Blocks has each block's scale. ZeroPoints is nil unless the scheme has BlockZeroPoints.
	Blocks, ZeroPoints []float32
	Global             float32
}

func (r RowScales) zeroPoint(block int) float32 {
	if r.ZeroPoints == nil {
		return 0
	}
	return r.ZeroPoints[block]
}

func (s Scheme) applyGlobal(v float32, scales RowScales) float32 {
	switch s.Global {
	case GlobalFactor:
		return v * scales.Global
	case GlobalDivisor:
		return v / scales.Global
	}
	return v
}

// Dequantize sets dst to the weights of a stored row, rounded to float32.
func (s Scheme) Dequantize(dst []float32, row []byte, scales RowScales) {
	for i := range dst {
		dst[i] = s.Code(row, i)
	}
	s.ApplyScales(dst, scales)
}

// ApplyScales dequantizes a row of values from Code, in place.
func (s Scheme) ApplyScales(codes []float32, scales RowScales) {
	for n, scale := range scales.Blocks {
		block := codes[n*s.Block.Inputs : min((n+1)*s.Block.Inputs, len(codes))]
		zeroPoint := scales.zeroPoint(n)
		for i := range block {
			block[i] = s.applyGlobal((block[i]-zeroPoint)*scale, scales)
		}
	}
}

// Dot defines one output of a matmul with quantized weights. codes is a row of values from Code. dot and fma are the
// arithmetic for the precision of x.
//
// Each block of inputs is summed on its own, and the sums are scaled and added in order, unless the scheme
// ScalesWeights. A global scale is applied last.
func (s Scheme) Dot(x, codes []float32, scales RowScales, dot func(x, w []float32) float32,
	fma func(a, b, c float32) float32) (total float32) {
	weights := make([]float32, len(x))
	if s.ScalesWeights() {
		for i := range weights {
			weights[i] = codes[i] * scales.Blocks[i/s.Block.Inputs]
		}
		return s.applyGlobal(dot(x, weights), scales)
	}
	unit := elements[s.Element].unit
	for n, scale := range scales.Blocks {
		first := n * s.Block.Inputs
		end := min(first+s.Block.Inputs, len(x))
		for i := first; i < end; i++ {
			weights[i] = (codes[i] - scales.zeroPoint(n)) / unit
		}
		if s.Int8Inputs {
			sum, inputScale := dotInt8(x[first:end], weights[first:end])
			total = fma(sum, scale*inputScale, total)
		} else {
			total = fma(dot(x[first:end], weights[first:end]), scale*unit, total)
		}
	}
	return s.applyGlobal(total, scales)
}

// SplitsBetweenBlocks reports whether a matrix can be split every n inputs without dividing a block.
func (s Scheme) SplitsBetweenBlocks(n int) bool { return !s.Quantized() || n%s.Block.Inputs == 0 }

// SliceOutputs returns the scheme of a tensor-parallel shard that has n outputs, starting at first. If the shard's
// edges would divide a block, the shard gets smaller blocks that repeat the same scale, so no weight changes.
func (s Scheme) SliceOutputs(first, n int) Scheme {
	s.Block.Outputs = fitBlock(s.Block.Outputs, first, n)
	return s
}

// SliceInputs is SliceOutputs for a shard of the inputs.
func (s Scheme) SliceInputs(first, n int) Scheme {
	s.Block.Inputs = fitBlock(s.Block.Inputs, first, n)
	return s
}

// fitBlock returns the largest divisor of a block's size that also divides both edges of a shard.
func fitBlock(size, first, n int) int { return gcd(size, gcd(first, n)) }

// Grid locates the scales of one or more matrices of the same shape. The scales are ordered by matrix, then by block of
// outputs, then by block of inputs.
type Grid struct {
	Block Block
	// Rows and Columns count one matrix's blocks along its outputs and along its inputs.
	Rows, Columns int
}

// Grid returns the grid of scales for matrices of the given shape.
func (s Scheme) Grid(outputs, inputs int) Grid {
	return Grid{Block: s.Block, Rows: ceilDiv(outputs, s.Block.Outputs), Columns: ceilDiv(inputs, s.Block.Inputs)}
}

// Index returns the position of the scale of one weight.
func (g Grid) Index(matrix, output, input int) int {
	return (matrix*g.Rows+output/g.Block.Outputs)*g.Columns + input/g.Block.Inputs
}

// Row returns the scales of one output's blocks.
func (g Grid) Row(scales []float32, matrix, output int) []float32 {
	return scales[g.Index(matrix, output, 0):][:g.Columns]
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
