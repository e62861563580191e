package kernel

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"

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

func (s fp4Scale) encode(scale float32) byte {
	return byte((int(math.Float32bits(scale)>>16) - s.bias<<7) >> s.shift)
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

const (
	// maxFP4Scale is the largest power of two whose products with all FP4 codes are finite.
	maxFP4Scale = 0x1p125
	// maxInt4ZeroPoint is one more than the largest code, because GPTQ stores each zero point minus one.
	maxInt4ZeroPoint = 16
)

// packCoded is Pack for coded panels.
func (p Panels) packCoded(src []byte, scales func(output int) quant.RowScales) error {
	s := p.Scheme
	l := layoutOf(s)
	fp4 := fp4ScaleOf(s.ScaleType)
	rowBytes := s.RowBytes(p.Inputs)
	size := p.PanelBytes()
	for output := range p.Len() * Width {
		row := src[output*rowBytes:][:rowBytes]
		rowScales := scales(output)
		dst := p.Data[output/Width*size:][:size]
		j := output % Width
		for n, first := 0, 0; first < p.Inputs; n, first = n+1, first+s.Block.Inputs {
			end := min(first+s.Block.Inputs, p.Inputs)
			scale := rowScales.Blocks[n]
			switch {
			case s.Element == quant.E2M1 && scale > maxFP4Scale:
				return fmt.Errorf("the scale %g is too large for FP4 weights to be finite", scale)
			case s.Element == quant.E2M1:
				dst[j] = fp4.encode(max(scale, -scale))
			case s.Element == quant.UInt4 && s.BlockZeroPoints && rowScales.ZeroPoints[n] > maxInt4ZeroPoint:
				return fmt.Errorf("the zero point %g is out of range for INT4 weights", rowScales.ZeroPoints[n])
			case s.BlockZeroPoints:
				dst[j] = byte(rowScales.ZeroPoints[n])
			}
			at := l.header
			for i := first; i < end; i += l.perWord {
				word := l.word(row, i, min(l.perWord, end-i))
				if s.Element == quant.E2M1 {
					word = fp4Word(word, scale)
				}
				binary.LittleEndian.PutUint32(dst[at+4*j:], word)
				at += codeRowBytes
			}
			if l.trailer > 0 {
				storeScale(dst[at:], s.ScaleType, j, scale)
			}
			dst = dst[at+l.trailer:]
		}
		if s.Global != quant.NoGlobalScale {
			arith.F32.Store(dst, j, rowScales.Global)
		}
	}
	return nil
}

// word returns n codes of a row-major row, starting at input first, as a word of a panel.
func (l codeLayout) word(row []byte, first, n int) (word uint32) {
	if n < l.perWord || first*l.bits%8 != 0 {
		for i := range n {
			bit := (first + i) * l.bits
			word |= uint32(row[bit/8]) >> (bit % 8) & (1<<l.bits - 1) << l.shift(i)
		}
		return word
	}
	word = binary.LittleEndian.Uint32(row[first*l.bits/8:])
	if l.bits == 4 {
		word = word&0xf00ff00f | word&0x0f000f00>>4 | word&0x00f000f0<<4
	}
	return word&0xff0000ff | bits.ReverseBytes32(word)&0x00ffff00
}

// fp4Word moves the sign of each code to its lowest bit. It also applies a scale that is negative or zero to the codes,
// because an fp4Scale cannot be either.
func fp4Word(word uint32, scale float32) uint32 {
	const signs = 0x11111111
	word = word<<1&^signs | word>>3&signs
	if scale == 0 {
		word &= signs
	}
	return word ^ math.Float32bits(scale)>>31*signs
}

// storeScale stores a scale in the dtype from which it was loaded, so nothing is rounded.
func storeScale(dst []byte, f arith.DType, i int, scale float32) {
	if f != arith.F16 {
		f.Store(dst, i, scale)
		return
	}
	rebiased := math.Float32bits(scale * 0x1p-112)
	binary.LittleEndian.PutUint16(dst[2*i:], uint16(rebiased>>16&0x8000|rebiased>>13&0x7fff))
}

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
