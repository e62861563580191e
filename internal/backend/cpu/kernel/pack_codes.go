package kernel

import (
	"encoding/binary"
	"fmt"
	"math"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

const (
	// maxFP4Scale is the largest power of two whose products with all FP4 codes are finite.
	maxFP4Scale = 0x1p125
	// maxInt4ZeroPoint is one more than the largest code, because GPTQ stores each zero point minus one.
	maxInt4ZeroPoint = 16
	// fp4Signs has the sign bits of a word of a panel's FP4 codes.
	fp4Signs = 0x11111111
)

// packCoded is Pack for coded panels.
func (isa ISA) packCoded(p Panels, src []byte, scales func(output int) quant.RowScales) error {
	s := p.Scheme
	l := layoutOf(s)
	size := p.PanelBytes()
	transposed := make([]byte, size)
	var rows [Width]quant.RowScales
	for n := range p.Len() {
		for j := range rows {
			rows[j] = scales(n*Width + j)
		}
		isa.transposeCodes(transposed, &p, src[n*Width*s.RowBytes(p.Inputs):])
		codes := transposed
		dst := p.Data[n*size:]
		for block, first := 0, 0; first < p.Inputs; block, first = block+1, first+s.Block.Inputs {
			end := l.blockBytes(min(s.Block.Inputs, p.Inputs-first))
			packed := dst[l.header : end-l.trailer]
			reorderCodes(packed, codes, s.Element)
			var err error
			if s.Element == quant.E2M1 {
				err = packFP4Scales(dst[:end], fp4ScaleOf(s.ScaleType), &rows, block)
			} else {
				err = packIntegerScales(dst[:l.header], dst[end-l.trailer:], &s, &rows, block)
			}
			if err != nil {
				return err
			}
			codes = codes[len(packed):]
			dst = dst[end:]
		}
		for j := 0; s.Global != quant.NoGlobalScale && j < Width; j++ {
			arith.F32.Store(dst, j, rows[j].Global)
		}
	}
	return nil
}

// transposeCodes turns 16 rows of a row-major matrix into rows of codes, but keeps the order within each word.
func (isa ISA) transposeCodes(dst []byte, p *Panels, src []byte) {
	l := layoutOf(p.Scheme)
	rowBytes := p.Scheme.RowBytes(p.Inputs)
	if p.wholeWords() {
		isa.packPanel(dst, arith.F32, src, rowBytes, p.Inputs/l.perWord)
		return
	}
	clear(dst)
	block := p.Scheme.Block.Inputs
	wordsPerBlock := (block + l.perWord - 1) / l.perWord
	for i := range p.Inputs {
		row := dst[(i/block*wordsPerBlock+i%block/l.perWord)*codeRowBytes:]
		from := i * l.bits
		to := i % block % l.perWord * l.bits
		for j := range Width {
			code := src[j*rowBytes+from/8] >> (from % 8) & (1<<l.bits - 1)
			row[4*j+to/8] |= code << (to % 8)
		}
	}
}

// reorderCodes fills dst from src, two words at a time. It moves the codes of the even inputs to the low half of each
// word, and the sign of an FP4 code to its lowest bit.
func reorderCodes(dst, src []byte, e quant.Element) {
	const both = 1<<32 + 1 // repeats a mask for the second word
	src = src[:len(dst)]
	for ; len(dst) >= 8 && len(src) >= 8; dst, src = dst[8:], src[8:] {
		words := binary.LittleEndian.Uint64(src)
		if e != quant.UInt8 {
			differing := (words ^ words>>4) & (0x00f000f0 * both)
			words ^= differing | differing<<4
		}
		differing := (words ^ words>>8) & (0x0000ff00 * both)
		words ^= differing | differing<<8
		if e == quant.E2M1 {
			words = words<<1&^(fp4Signs*both) | words>>3&(fp4Signs*both)
		}
		binary.LittleEndian.PutUint64(dst, words)
	}
}

// packFP4Scales stores the scales of a block whose codes are in place. An fp4Scale cannot be negative or zero, so it
// applies such a scale to the codes.
func packFP4Scales(dst []byte, format fp4Scale, rows *[Width]quant.RowScales, block int) error {
	for j := range rows {
		scale := rows[j].Blocks[block]
		if scale > maxFP4Scale {
			return fmt.Errorf("the scale %g is too large for FP4 weights to be finite", scale)
		}
		dst[j] = format.encode(scale)
		for at := Width + 4*j; scale <= 0 && at < len(dst); at += codeRowBytes {
			word := binary.LittleEndian.Uint32(dst[at:])
			if scale == 0 {
				word &= fp4Signs
			}
			binary.LittleEndian.PutUint32(dst[at:], word^math.Float32bits(scale)>>31*fp4Signs)
		}
	}
	return nil
}

// packIntegerScales stores a block's scales, and its zero points if the scheme has them.
func packIntegerScales(zeroPoints, scales []byte, s *quant.Scheme, rows *[Width]quant.RowScales, block int) error {
	for j := range zeroPoints {
		zeroPoint := rows[j].ZeroPoints[block]
		if s.Element == quant.UInt4 && zeroPoint > maxInt4ZeroPoint {
			return fmt.Errorf("the zero point %g is out of range for INT4 weights", zeroPoint)
		}
		zeroPoints[j] = byte(zeroPoint)
	}
	for j := range rows {
		storeScale(scales, s.ScaleType, j, rows[j].Blocks[block])
	}
	return nil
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
