package kernel

import "lathe/internal/arith"

// Width is the number of outputs in a panel.
const Width = 16

// Pad rounds n up to whole panels.
func Pad(n int) int { return (n + Width - 1) / Width * Width }

// Lane returns where in a panel's row output j is stored. BF16 keeps outputs j and j+8 in one
// 32-bit word, so that a shift widens the first eight and a mask the rest. FP8 pairs them likewise.
func Lane(f arith.Format, j int) int {
	if f == arith.BF16 || f == arith.FP8 {
		return j%8*2 + j/8
	}
	return j
}

// Panels is a matrix as consecutive panels. Outputs past the last real one are zero.
type Panels struct {
	Data   []byte
	Format arith.Format
	Inputs int
	// Block is how many FP8 inputs share a scale. Each block's rows are followed by one row of F32 scales.
	Block int
}

const scaleBytes = 4 * Width

// PanelBytes returns the size of one panel.
func (p Panels) PanelBytes() int {
	switch p.Format {
	case arith.FP8:
		return p.Inputs*Width + (p.Inputs+p.Block-1)/p.Block*scaleBytes
	case arith.Q4:
		return q4Groups(p.Inputs) * q4GroupBytes
	}
	return p.Inputs * Width * p.Format.Size()
}

// Len returns the number of panels.
func (p Panels) Len() int { return len(p.Data) / p.PanelBytes() }

// Slice returns panels [from, to).
func (p Panels) Slice(from, to int) Panels {
	p.Data = p.Data[from*p.PanelBytes() : to*p.PanelBytes()]
	return p
}

// Output widens the weights of one output, as an embedding lookup needs.
func (p Panels) Output(dst []float32, output int) {
	panel, lane := p.Data[output/Width*p.PanelBytes():], Lane(p.Format, output%Width)
	for i := range dst[:p.Inputs] {
		dst[i] = p.Format.Load(panel, i*Width+lane)
	}
}
