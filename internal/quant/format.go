package quant

import (
	"cmp"
	"fmt"

	"lathe/internal/arith"
)

// Packing says how a checkpoint names and arranges the tensors of a quantized matrix with N outputs and K inputs.
type Packing uint8

// The packings. Package packing reads them.
const (
	// RowMajor has the codes in `weight`. They are FP8, signed INT8, or pairs of FP4.
	RowMajor Packing = iota
	// PackedRows is compressed-tensors' `weight_packed`. It has pairs of FP4, or unsigned integers in 32-bit words.
	PackedRows
	// ExpertBlocks is gpt-oss's `_blocks`, [experts, N, K/32, 16]. The rows of gate and up alternate.
	ExpertBlocks
	// AWQ has `qweight` as [K, N/8]. A word has eight outputs, in a shuffled order.
	AWQ
	// GPTQ has `qweight` as [K*bits/32, N]. It stores each zero point minus one.
	GPTQ
	// GPTQv2 is GPTQ with the zero points stored as they are.
	GPTQv2
)

// Format is the way in which a checkpoint stores a quantized matrix. The zero Format means that it is not quantized.
//
// A size of zero in Block stands for the whole dimension. For integer codes, ScaleType is only a prediction.
type Format struct {
	Scheme
	Packing Packing
}

// maxBlockSize is far above any real block's size, and keeps sums of sizes from overflowing.
const maxBlockSize = 1 << 24

// PerTensor reports whether one scale serves a whole matrix.
func (f Format) PerTensor() bool { return f.Block == Block{} }

// SchemeFor returns the scheme of a matrix in this format that has the given number of inputs.
func (f Format) SchemeFor(inputs int) Scheme {
	s := f.Scheme
	s.Block = Block{Outputs: cmp.Or(s.Block.Outputs, 1), Inputs: cmp.Or(s.Block.Inputs, inputs)}
	return s
}

// String names the format for a user.
func (f Format) String() string {
	switch {
	case !f.Quantized():
		return "unquantized"
	case f.Element == E2M1 && f.ScaleType == arith.E8M0:
		return "MXFP4"
	case f.Element == E2M1:
		return "NVFP4"
	}
	name := map[Packing]string{AWQ: "AWQ ", GPTQ: "GPTQ ", GPTQv2: "GPTQ "}[f.Packing] + f.Element.String()
	switch {
	case f.PerTensor():
		name += " per tensor"
	case f.Block.Inputs == 0:
		name += " per row"
	case f.Block.Outputs == 1:
		name += fmt.Sprintf(" in groups of %d", f.Block.Inputs)
	default:
		name += fmt.Sprintf(" in blocks of %dx%d", f.Block.Outputs, f.Block.Inputs)
	}
	if f.BlockZeroPoints {
		name += " with zero points"
	}
	return name
}

// integerFormat checks the settings of integer codes. A group size of -1 stands for all the inputs.
func integerFormat(p Packing, bits, group int, scaleType arith.DType, zeroPoints bool) (Format, error) {
	element, known := map[int]Element{4: UInt4, 8: UInt8}[bits]
	switch {
	case !known || p == AWQ && bits != 4:
		return Format{}, unsupportedf("weights of %d bits", bits)
	case group != -1 && (group < 1 || group > maxBlockSize):
		return Format{}, unsupportedf("the group_size %d", group)
	}
	return Format{Scheme: Integers(element, max(group, 0), scaleType, zeroPoints), Packing: p}, nil
}
