package packing

import (
	"fmt"
	"strings"

	"lathe/internal/quant"
)

// This file opens the packings that have a row for each output.

const notSymmetric = "holds zero points, although config.json says that the weights are symmetric; " + MismatchRemedy

func (o *opener) openRows() error {
	for _, step := range []func() error{o.openRowCodes, o.openScales, o.openGlobalScales, o.openRowZeroPoints} {
		if err := step(); err != nil {
			return err
		}
	}
	// The config has given the shape already, and the other tensors agree with it.
	if t, ok := o.Weights.Tensor(o.weight + "_shape"); ok {
		o.Tensors = append(o.Tensors, t.Name)
	}
	if o.Format.Packing == quant.ExpertBlocks && strings.HasSuffix(o.weight, "gate_up_proj") {
		o.Codes = o.gateThenUp(o.Codes)
		o.Scales.Rows = o.gateThenUp(o.Scales.Rows)
	}
	return o.checkGroupIndex(o.weight + "_g_idx")
}

func (o *opener) openRowCodes() error {
	rowBytes := o.Format.RowBytes(o.inputs)
	o.Codes = storedRows(o.Format.Element.RejectNaN(o.codes), rowBytes)
	switch {
	case o.Format.Packing == quant.ExpertBlocks:
		return o.takeExpertBlocks(rowBytes)
	case o.codes.DType == "I8":
		o.Codes = o.Codes.then(toUnsigned)
	case o.codes.DType == "I32":
		words := o.words(o.inputs)
		if 4*words != rowBytes { // the last word has padding
			o.Codes = storedRows(o.codes, 4*words).gather(rowBytes, sameRow, copyRow)
		}
		return o.take(o.codes, o.outputs, words)
	}
	return o.take(o.codes, o.outputs, rowBytes)
}

func (o *opener) takeExpertBlocks(rowBytes int) error {
	blockBytes := o.Format.RowBytes(o.Format.Block.Inputs)
	o.Codes = storedRows(o.codes, o.gridColumns()*blockBytes)
	if o.Codes.RowBytes != rowBytes { // the last block has padding
		o.Codes = o.Codes.gather(rowBytes, sameRow, copyRow)
	}
	return o.take(o.codes, o.outputs, o.gridColumns(), blockBytes)
}

// toUnsigned adds 128 to signed bytes. Both the codes and the zero points get it, so their differences stay the same.
func toUnsigned(codes []byte) error {
	for i := range codes {
		codes[i] ^= 0x80
	}
	return nil
}

// gateThenUp reorders the alternating rows of gate and up, so that each expert has all its gate rows first.
func (o *opener) gateThenUp(r Rows) Rows {
	width := o.outputs / 2
	return r.gather(r.RowBytes, func(i int) int {
		output := i % o.outputs
		return i - output + output%width*2 + output/width
	}, copyRow)
}

func (o *opener) openRowZeroPoints() error {
	name := o.weight + "_zero_point"
	if !o.Format.BlockZeroPoints {
		// Early releases of compressed-tensors saved zeros for symmetric weights.
		if t, ok := o.Weights.Tensor(name); ok {
			o.Tensors = append(o.Tensors, name)
			o.checks = append(o.checks, checkAll(t, notSymmetric, allZero))
		}
		return nil
	}
	t, err := o.need("zero points", name)
	if err != nil {
		return err
	}
	bits := o.Format.Element.Bits()
	switch {
	case t.DType == "I8":
		o.ZeroPoints, err = o.grid(t, 1, o.Format.Block)
		o.ZeroPoints.Rows = o.ZeroPoints.then(func(zeroPoints []byte) error {
			for i := range zeroPoints {
				zeroPoints[i] += 1 << (bits - 1)
				if int(zeroPoints[i]) >= 1<<bits {
					return fmt.Errorf("tensor %s in %s holds a zero point of more than %d bits; %s",
						t.Name, t.File, bits, MismatchRemedy)
				}
			}
			return nil
		})
		return err
	case t.DType != "I32" || o.Format.Block.Outputs != 1:
		return WrongType(t)
	}

	// A word has one block's zero points for several consecutive outputs.
	columns := o.gridColumns()
	perWord := 32 / bits
	wordRows := o.words(o.outputs)
	wordRow := func(i int) int { return i/o.outputs*wordRows + i%o.outputs/perWord }
	unpacked := storedRows(t, 4*columns).gather(columns, wordRow, func(dst, src []byte, i int) {
		shift := i % o.outputs % perWord * bits
		for column := range dst {
			dst[column] = byte(word(src, 4*column) >> shift & (1<<bits - 1))
		}
	})
	o.ZeroPoints = Grid{unpacked, 1, o.outputs}
	return o.take(t, wordRows, columns)
}
