package kernel

import (
	"encoding/binary"
	"math"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// This file has the panels of a checkpoint's FP4, INT4 and INT8 weights, which are called coded panels.
//
// A row of codes has one 32-bit word for each of the 16 outputs. A word holds eight 4-bit codes or four 8-bit codes:
// those of the even inputs in its low half, and those of the odd inputs in its high half. So one shift brings a pair of
// inputs into the form that VDPBF16PS takes. Each block of inputs starts a new row, and is stored as
//
//	FP4:       16 scales of one byte, rows of codes
//	integers:  16 zero points if the scheme has them, rows of codes, 16 scales in the checkpoint's dtype
//
// A panel ends with 16 global scales, if the scheme has them.

// codeRowBytes is the size of a row of codes.
const codeRowBytes = 4 * Width

// coded reports whether the panels are coded panels.
func (p Panels) coded() bool {
	return p.Scheme.Quantized() && p.Scheme.Element != quant.E4M3 && p.Scheme.Layout == quant.SeparateScales
}

// wholeWords reports whether the codes of every block fill whole words, as the assembly needs.
func (p Panels) wholeWords() bool {
	perWord := 32 / p.Scheme.Element.Bits()
	return p.Inputs%perWord == 0 && min(p.Scheme.Block.Inputs, p.Inputs)%perWord == 0
}

// A codeLayout locates the parts of a coded panel's blocks.
type codeLayout struct {
	// bits is the size of a code, and perWord is the number of codes in a word.
	bits, perWord int
	// header and trailer are the numbers of bytes before and after a block's codes.
	header, trailer int
}

func layoutOf(s quant.Scheme) codeLayout {
	l := codeLayout{bits: s.Element.Bits(), perWord: 32 / s.Element.Bits()}
	if s.ScalesWeights() || s.BlockZeroPoints {
		l.header = Width
	}
	if !s.ScalesWeights() {
		l.trailer = Width * s.ScaleType.Size()
	}
	return l
}

// blockBytes returns the size of a block of the given number of inputs.
func (l codeLayout) blockBytes(inputs int) int {
	return l.header + (inputs+l.perWord-1)/l.perWord*codeRowBytes + l.trailer
}

// shift returns the position in its word of the code of a block's input i.
func (l codeLayout) shift(i int) int { return i%l.perWord/2*l.bits + i%2*16 }

func (p Panels) codedPanelBytes() int {
	l := layoutOf(p.Scheme)
	block := p.Scheme.Block.Inputs
	size := p.Inputs / block * l.blockBytes(block)
	if rest := p.Inputs % block; rest > 0 {
		size += l.blockBytes(rest)
	}
	if p.Scheme.Global != quant.NoGlobalScale {
		size += scaleBytes
	}
	return size
}

// An fp4Scale says how a panel's byte b stands for an FP4 block's scale, which is always positive. The scale's bits in
// BF16 are b<<shift + bias<<7. For E4M3 scales, that leaves no subnormal numbers for the kernels to deal with.
type fp4Scale struct{ shift, bias int }

func fp4ScaleOf(f arith.DType) fp4Scale {
	if f == arith.E8M0 {
		return fp4Scale{shift: 7}
	}
	return fp4Scale{shift: 4, bias: 127 - 9} // the smallest E4M3 number is 2^-9
}

// encode ignores the scale's sign.
func (s fp4Scale) encode(scale float32) byte {
	return byte((int(math.Float32bits(scale)>>16&0x7fff) - s.bias<<7) >> (s.shift & 7))
}

// doubled returns twice the scale, which is a normal number even for E8M0's smallest scale.
func (s fp4Scale) doubled(b byte) float32 {
	return math.Float32frombits(uint32(int(b)<<s.shift+(s.bias+1)<<7) << 16)
}

// halvedFP4 has half the value of each FP4 code of a panel. A panel keeps a code's sign in the lowest bit, so that one
// rotation moves the sign to the top of a BF16 number, and the magnitude to the bottom.
var halvedFP4 = func() (values [16]float32) {
	for code := range byte(16) {
		values[code&7<<1|code>>3] = quant.E2M1.Load([]byte{code}, 0) / 2
	}
	return values
}()

// plainWiden is the twin of every widenFunc for coded panels. It converts one panel, and also takes any shape of block.
func (p Panels) plainWiden(dst, panel []byte) {
	s := p.Scheme
	l := layoutOf(s)
	fp4 := fp4ScaleOf(s.ScaleType)
	for first := 0; first < p.Inputs; first += s.Block.Inputs {
		inputs := min(s.Block.Inputs, p.Inputs-first)
		for i := range inputs {
			codes := panel[l.header+i/l.perWord*codeRowBytes:]
			shift := l.shift(i)
			for j := range Width {
				code := binary.LittleEndian.Uint32(codes[4*j:]) >> shift & (1<<l.bits - 1)
				switch {
				case s.Element == quant.E2M1:
					arith.BF16.Store(dst, panelIndex(arith.BF16, first+i, j), halvedFP4[code]*fp4.doubled(panel[j]))
				case s.BlockZeroPoints:
					arith.BF16.Store(dst, panelIndex(arith.BF16, i, j), float32(code)-float32(panel[j]))
				default:
					arith.BF16.Store(dst, panelIndex(arith.BF16, i, j), float32(code)-float32(s.ZeroPoint))
				}
			}
		}
		panel = panel[l.blockBytes(inputs)-l.trailer:]
		if l.trailer == 0 {
			continue
		}
		dst = dst[weightBytes(arith.BF16, inputs):]
		for j := range Width {
			arith.F32.Store(dst, j, s.ScaleType.Load(panel, j))
		}
		dst = dst[scaleBytes:]
		panel = panel[l.trailer:]
	}
}
