package kernel

import (
	"cmp"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// Width is the number of outputs in a panel.
const Width = 16

// Pad rounds n up to whole panels.
func Pad(n int) int { return (n + Width - 1) / Width * Width }

// paired reports whether a panel stores each output's weights two inputs at a time, as [inputs/2][16 outputs][2], which
// is the form that VDPBF16PS takes. Panels of other dtypes are [inputs][16 outputs].
func paired(f arith.DType) bool { return f == arith.BF16 || f == arith.FP8 }

// panelIndex returns the index, within a panel, of the weight for one input and one output.
func panelIndex(f arith.DType, input, output int) int {
	if paired(f) {
		return input&^1*Width + 2*output + input&1
	}
	return input*Width + output
}

// weightBytes returns the size of a panel's weights for the given number of inputs. A paired dtype rounds that number
// up to an even one.
func weightBytes(f arith.DType, inputs int) int {
	if paired(f) {
		inputs += inputs & 1
	}
	return inputs * Width * f.Size()
}

// Panels is a matrix packed as consecutive panels. The last panel is padded with zero weights.
//
// The scheme selects the panels' layout and their kernels:
//   - Unquantized weights are laid out as panelIndex says.
//   - Block FP8 has the same layout, and each block of inputs is followed by an F32 scale for each of the 16 outputs.
//   - FP4, INT4 and INT8 are in coded panels. See codes.go.
//   - quant.DraftInt4 has its own layout and kernels. See w4a8.go.
type Panels struct {
	Data   []byte
	DType  arith.DType
	Scheme quant.Scheme
	Inputs int
	// widenedBlock is the number of inputs in a block, for BF16 panels that have scales as FP8 panels do.
	widenedBlock int
}

// scaleBytes is the size of the scales that follow a block of a panel.
const scaleBytes = 4 * Width

// scaled reports whether each block of the panels is followed by F32 scales.
func (p Panels) scaled() bool { return p.Scheme.Element == quant.E4M3 || p.widenedBlock > 0 }

// block returns the number of inputs from one row of F32 scales to the next, or all inputs if there are no such rows.
func (p Panels) block() int {
	if p.Scheme.Element == quant.E4M3 {
		return p.Scheme.Block.Inputs
	}
	return cmp.Or(p.widenedBlock, p.Inputs)
}

// scaleUnit returns the factor that the F32 scales of panels of a dtype include. See arith.FP8Unit.
func scaleUnit(f arith.DType) float32 {
	if f == arith.FP8 {
		return arith.FP8Unit
	}
	return 1
}

// PanelBytes returns the size of one panel.
func (p Panels) PanelBytes() int {
	switch {
	case p.scaled():
		return scaledPanelBytes(p.DType, p.Inputs, p.block())
	case !p.Scheme.Quantized():
		return weightBytes(p.DType, p.Inputs)
	case p.coded():
		return p.codedPanelBytes()
	case p.Scheme == quant.DraftInt4:
		return int4Groups(p.Inputs) * int4GroupBytes
	}
	panic("kernel: no panel layout for this quantization scheme")
}

// scaledPanelBytes returns the size of a panel that has scales after every block inputs.
func scaledPanelBytes(f arith.DType, inputs, block int) int {
	size := inputs / block * (weightBytes(f, block) + scaleBytes)
	if rest := inputs % block; rest > 0 {
		size += weightBytes(f, rest) + scaleBytes
	}
	return size
}

// Len returns the number of panels.
func (p Panels) Len() int { return len(p.Data) / p.PanelBytes() }

// Slice returns panels [from, to).
func (p Panels) Slice(from, to int) Panels {
	size := p.PanelBytes()
	p.Data = p.Data[from*size : to*size]
	return p
}

// Output converts one output's weights to float32, for an embedding lookup. The panels must not be quantized.
func (p Panels) Output(dst []float32, output int) {
	panel := p.Data[output/Width*p.PanelBytes():]
	for i := range dst[:p.Inputs] {
		dst[i] = p.DType.Load(panel, panelIndex(p.DType, i, output%Width))
	}
}
