package kernel

import (
	"lathe/internal/arith"
	"lathe/internal/quant"
)

// Pack fills the panels from a row-major matrix that has the same shape, dtype and scheme. If the scheme keeps its
// scales in a separate tensor, scales returns one output's scales. Otherwise scales is not called.
//
// It fails only on scales and zero points that no quantizer writes.
func (isa ISA) Pack(p Panels, src []byte, scales func(output int) quant.RowScales) error {
	switch {
	case p.coded():
		return isa.packCoded(p, src, scales)
	case p.scaled():
		isa.packScaled(p, src, scales)
	case p.Scheme == quant.DraftInt4:
		p.packInt4(src)
	default:
		rowBytes := p.Inputs * p.DType.Size()
		size := p.PanelBytes()
		for n := range p.Len() {
			isa.packPanel(p.Data[n*size:][:size], p.DType, src[n*Width*rowBytes:], rowBytes, p.Inputs)
		}
	}
	return nil
}

func (isa ISA) packScaled(p Panels, src []byte, scales func(output int) quant.RowScales) {
	block := p.Scheme.Block.Inputs
	dst := p.Data
	for output := 0; len(dst) > 0; output += Width {
		var panelScales [Width][]float32
		for j := range panelScales {
			panelScales[j] = scales(output + j).Blocks
		}
		for first := 0; first < p.Inputs; first += block {
			inputs := min(block, p.Inputs-first)
			size := weightBytes(p.DType, inputs)
			isa.packPanel(dst[:size], p.DType, src[output*p.Inputs+first:], p.Inputs, inputs)
			for j := range panelScales {
				arith.F32.Store(dst[size:], j, panelScales[j][first/block]*arith.FP8Unit)
			}
			dst = dst[size+scaleBytes:]
		}
	}
}

// transposedBytes is how much of each row the assembly transposes in one iteration.
const transposedBytes = 16

// packPanel transposes the first inputs of 16 rows, which lie stride bytes apart. For a paired dtype, two inputs move
// as one unit.
func (isa ISA) packPanel(dst []byte, f arith.DType, src []byte, stride, inputs int) {
	size := f.Size()
	iterations := 0
	if isa != Plain {
		iterations = inputs * size / transposedBytes
	}
	if iterations > 0 {
		_, _ = dst[iterations*transposedBytes*Width-1], src[(Width-1)*stride+iterations*transposedBytes-1]
		if f == arith.BF16 || f == arith.F32 {
			transpose32SIMD(&dst[0], &src[0], stride, iterations)
		} else {
			transpose16SIMD(&dst[0], &src[0], stride, iterations)
		}
	}
	for i := iterations * transposedBytes / size; i < inputs; i++ {
		for output := range Width {
			copy(dst[panelIndex(f, i, output)*size:][:size], src[output*stride+i*size:])
		}
	}
}
