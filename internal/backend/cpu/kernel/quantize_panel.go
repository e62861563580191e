package kernel

import (
	"lathe/internal/arith"
	"lathe/internal/quant"
)

// QuantizeFloats returns the size of the scratch that QuantizePanel needs.
func QuantizeFloats(src Panels) int {
	return 3*Width*unpackedStride(src.Inputs) + src.widened().PanelBytes()/4
}

// unpackedStride leaves room for whole groups, and keeps a panel's rows in different cache sets.
func unpackedStride(inputs int) int { return int4Groups(inputs)*quant.Int4Group + Width }

// QuantizePanel quantizes the single panel src to the single panel dst, whose scheme is quant.DraftInt4.
func (isa ISA) QuantizePanel(dst, src Panels, scratch []float32) {
	stride := unpackedStride(src.Inputs)
	rows := Rows{Data: scratch[:Width*stride], Stride: stride, N: Width}
	rest := scratch[Width*stride:]
	if src.coded() {
		src = isa.widen(Bytes(scratch[3*Width*stride:]), src, false)
	}
	isa.unpack(rows, src, rest)

	size := quant.Int4RowBytes(src.Inputs)
	quantized := Bytes(rest)[:Width*size]
	for output := range Width {
		row := rows.Row(output, stride)
		clear(row[src.Inputs:])
		isa.QuantizeInt4(quantized[output*size:], row, src.Inputs)
	}
	dst.packInt4(quantized)
}

// unpack dequantizes one panel into a row of float32 for each output. It may write one element past the end of a row.
func (isa ISA) unpack(dst Rows, src Panels, scratch []float32) {
	block := src.block()
	data := src.Data
	for first := 0; first < src.Inputs; first += block {
		inputs := min(block, src.Inputs-first)
		size := weightBytes(src.DType, inputs)
		widened := scratch[:size/src.DType.Size()]
		isa.Widen(widened, Width, data, src.DType, len(widened))
		transposePanel(dst.FromColumn(first), widened, src.DType)
		if !src.scaled() {
			return
		}
		for output := range Width {
			weights := dst.FromColumn(first).Row(output, inputs)
			isa.Scale(weights, weights, arith.F32.Load(data[size:], output)/scaleUnit(src.DType))
		}
		data = data[size+scaleBytes:]
	}
}

// transposePanel copies floats that are in the panel order of a dtype into a row for each output.
func transposePanel(dst Rows, panel []float32, f arith.DType) {
	for output := range Width {
		row := dst.Row(output, len(panel)/Width)
		if !paired(f) {
			for i := range row {
				row[i] = panel[i*Width+output]
			}
			continue
		}
		for i := 0; i < len(row); i += 2 {
			*(*[2]float32)(row[i:]) = [2]float32(panel[i*Width+2*output:])
		}
	}
}
