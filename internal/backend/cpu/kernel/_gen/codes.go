package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// A decoder emits the code that walks through quantized panels and converts their weights. Package kernel's codes.go
// describes the layout. codes_kernels.go builds the kernels from a decoder.
type decoder struct {
	isa
	element quant.Element
	w       []reg.Register // each panel's next byte
	ahead   reg.Register
	// header holds what each panel's current block starts with: [panel][part] zero points or scales. For FP4 with
	// VDPBF16PS, it is the two operands that fp4Pairs needs.
	header [][]reg.VecVirtual
	// lookup is a table of the codes' values, if the conversion uses one. lookupRest continues a large table.
	lookup, lookupRest reg.VecVirtual
	// The masks are in registers, because Go aligns a constant to only 32 bytes, so loading it may take two loads.
	magnitudeMask, signMask reg.VecVirtual
	scaleFactor, scaleBias  Mem
}

// VPTERNLOG's codes, for the operands a, b and c in Intel's order.
const (
	orMasked = 0xf8 // a | b&c
	selectBy = 0xe4 // a where c is set, and b elsewhere
)

// topExponent is the biased exponent of the largest FP4 scale. See maxFP4Scale in package kernel.
const topExponent = 127 + 125

func formatField(field string) Mem { return memory(Param("format").Field(field)) }

// perWord returns the number of inputs in a row of codes.
func perWord(e quant.Element) int { return 32 / e.Bits() }

// halvedFP4 returns half the value of a panel's FP4 code, whose sign is its lowest bit.
func halvedFP4(code int) float32 { return quant.E2M1.Load([]byte{byte(code>>1 | code&1<<3)}, 0) / 2 }

// tableOf returns a vector in memory whose element i is value(i).
func tableOf[T uint16 | uint32](name string, value func(i int) T) Mem {
	var bytes []byte
	for i := 0; len(bytes) < 64; i++ {
		bytes = append(bytes, littleEndian(value(i))...)
	}
	return table(name, bytes...)
}

// fp4Products returns half of a table of BF16 numbers. Entry 8*f + m is the FP4 magnitude m times the scale that has
// the three fraction bits f and topExponent. Those bits are subtracted from the entry, because fp4Pairs adds them
// back together with the scale's exponent.
func fp4Products(half int) Mem {
	return tableOf(fmt.Sprint("fp4Products", half), func(i int) uint16 {
		fraction := uint16(4*half + i/8)
		product := 2 * halvedFP4(i%8<<1) * (1 + float32(fraction)/8)
		if product == 0 {
			return 0
		}
		return arith.RoundBF16(product) + (topExponent-127)<<7 - fraction<<4
	})
}

func (s isa) splatRegister(r reg.GPVirtual) reg.VecVirtual {
	v := s.register()
	VMOVD(r.As32(), v.AsX())
	VPBROADCASTD(v.AsX(), v)
	return v
}

// spill keeps a vector that is seldom used on the stack.
func spill(v reg.VecVirtual) Mem {
	at := AllocLocal(int(v.Size()))
	VMOVUPS(v, at)
	return at
}

// newDecoder loads the arguments and constants of a kernel that reads the given number of panels at once.
func newDecoder(s isa, element quant.Element, panels int) *decoder {
	d := &decoder{isa: s, element: element, ahead: Load(Param("ahead"), GP64())}
	d.w = []reg.Register{Load(Param("w"), GP64())}
	for p := 1; p < panels; p++ {
		d.w = append(d.w, Load(Param("panelStride"), GP64()))
		ADDQ(d.w[p-1], d.w[p])
	}
	d.header = make([][]reg.VecVirtual, panels)
	switch {
	case element == quant.E2M1:
		d.loadFP4Constants()
	case element == quant.UInt4 && s.dot:
		// The index is a code minus its zero point, as a signed number of five bits.
		d.lookup = s.load(tableOf("int4Values", func(i int) uint16 { return arith.RoundBF16(float32(i ^ 16 - 16)) }))
		d.magnitudeMask = s.load(splatBits(0x000f000f))
	}
	return d
}

func (d *decoder) loadFP4Constants() {
	factor, shift, bias := GP64(), GP64(), GP64()
	MOVQ(formatField("scaleShift"), shift)
	XORL(factor.As32(), factor.As32())
	BTSQ(shift, factor)
	MOVQ(formatField("scaleBias"), bias)
	if d.dot {
		d.lookup = d.load(fp4Products(0))
		d.lookupRest = d.load(fp4Products(1))
		d.magnitudeMask = d.load(splatBits(0x00070007))
		d.signMask = d.load(splatBits(0x80008000))
		IMUL3Q(U32(0x10001), factor, factor)
		SUBQ(U32(topExponent), bias)
		IMUL3Q(I32(-0x10001<<7), bias, bias)
	} else {
		// AVX2 can look up only the eight magnitudes.
		d.lookup = d.load(tableOf("fp4Values"+d.name, func(i int) uint32 {
			return math.Float32bits(halvedFP4(i * d.parts % 16))
		}))
		SHLQ(Imm(16), factor)
		INCQ(bias)
		SHLQ(Imm(23), bias)
	}
	d.scaleFactor = spill(d.splatRegister(factor))
	d.scaleBias = spill(d.splatRegister(bias))
}

func (d *decoder) advance(bytes int) {
	for _, w := range d.w {
		ADDQ(U32(bytes), w)
	}
}

func (d *decoder) prefetch() {
	for _, w := range d.w {
		PREFETCHT0(Mem{Base: w}.Idx(d.ahead, 1))
	}
}

// walk emits the loops over a panel. It calls row for each row of codes, and endBlock with each block's F32 scales,
// which are indexed by panel and part. FP4 has no scales at the end of a block.
func (d *decoder) walk(row func(), endBlock func(scales [][]reg.VecVirtual)) {
	left, count := GP64(), GP64()
	MOVQ(formatField("inputs"), left)
	Label("block")
	MOVQ(formatField("block"), count)
	CMPQ(left, count)
	CMOVQLT(left, count)
	SUBQ(count, left)
	switch d.element {
	case quant.E2M1:
		d.readFP4Scales()
	case quant.UInt4, quant.UInt8:
		d.readZeroPoints()
	}
	Label("row")
	d.prefetch()
	row()
	d.advance(64)
	SUBQ(Imm(uint64(perWord(d.element))), count)
	JGT(LabelRef("row"))
	if d.element != quant.E2M1 {
		d.prefetch()
		endBlock(d.readScales())
	}
	TESTQ(left, left)
	JNZ(LabelRef("block"))
}

// registers returns new registers for 16 numbers of each panel.
func (d *decoder) registers() [][]reg.VecVirtual {
	all := make([][]reg.VecVirtual, len(d.w))
	for n := range len(d.w) * d.parts {
		all[n/d.parts] = append(all[n/d.parts], d.register())
	}
	return all
}

// each visits registers, with the address in their panel of their share of the next 16 elements of the given size.
func (d *decoder) each(all [][]reg.VecVirtual, size int, visit func(from Mem, v reg.VecVirtual)) {
	for p, parts := range all {
		for part, v := range parts {
			visit(Mem{Base: d.w[p], Disp: 8 * size * part}, v)
		}
	}
}

func (d *decoder) readFP4Scales() {
	d.prefetch()
	d.header = d.registers()
	d.each(d.header, 1, func(from Mem, v reg.VecVirtual) {
		VPMOVZXBD(from, v)
		VPMULLD(d.scaleFactor, v, v)
		if !d.dot {
			VPADDD(d.scaleBias, v, v)
		}
	})
	d.advance(16)
	for p := 0; d.dot && p < len(d.w); p++ {
		scale := d.header[p][0]
		deficit := d.load(d.scaleBias)
		VPSUBW(scale, deficit, deficit)
		VPSRLW(Imm(1), scale, scale)
		d.header[p] = append(d.header[p], deficit)
	}
}

func (d *decoder) readZeroPoints() {
	d.header = d.registers()
	d.each(d.header, 1, func(_ Mem, v reg.VecVirtual) { VPBROADCASTD(formatField("zeroPoint"), v) })
	CMPQ(formatField("zeroPoint"), Imm(0))
	JGE(LabelRef("have_zero_points"))
	d.each(d.header, 1, func(from Mem, v reg.VecVirtual) { VPMOVZXBD(from, v) })
	d.advance(16)
	Label("have_zero_points")
	if d.dot && d.element == quant.UInt4 {
		d.each(d.header, 1, func(_ Mem, v reg.VecVirtual) { VPMULLD(splatBits(0x10001), v, v) })
	}
}

func (d *decoder) readScales() [][]reg.VecVirtual {
	scales := d.registers()
	read := func(dtype arith.DType, load func(from Mem, v reg.VecVirtual)) {
		d.each(scales, dtype.Size(), load)
		d.advance(16 * dtype.Size())
	}
	readIf := func(dtype arith.DType, load func(from Mem, v reg.VecVirtual)) {
		CMPQ(formatField("scaleType"), Imm(uint64(dtype)))
		JNE(LabelRef("not_" + dtype.String()))
		read(dtype, load)
		JMP(LabelRef("have_scales"))
		Label("not_" + dtype.String())
	}
	if d.element != quant.E4M3 { // FP8 panels always have F32 scales
		readIf(arith.BF16, func(from Mem, v reg.VecVirtual) {
			VPMOVZXWD(from, v)
			VPSLLD(Imm(16), v, v)
		})
		readIf(arith.F16, func(from Mem, v reg.VecVirtual) { VCVTPH2PS(from, v) })
	}
	read(arith.F32, func(from Mem, v reg.VecVirtual) { VMOVUPS(from, v) })
	Label("have_scales")
	return scales
}

// loadCodes loads the current row of codes of each panel.
func (d *decoder) loadCodes() [][]reg.VecVirtual {
	codes := d.registers()
	d.each(codes, 4, func(from Mem, v reg.VecVirtual) { VMOVUPS(from, v) })
	return codes
}

// floats returns the FP32 weights of input i of a row of codes. header is the matching part of the block's header.
func (d *decoder) floats(codes, header reg.VecVirtual, i int) reg.VecVirtual {
	bits := d.element.Bits()
	at := uint64(i/2*bits + i%2*16)
	v := d.register()
	switch {
	case d.element != quant.E2M1:
		VPSRLD(Imm(at), codes, v)
		VANDPS(splatBits(1<<bits-1), v, v)
		VPSUBD(header, v, v)
		VCVTDQ2PS(v, v)
	case d.wide():
		VPSRLD(Imm(at), codes, v)
		VPERMPS(d.lookup, v, v)
		VMULPS(header, v, v)
	default:
		sign := d.register()
		VPSRLD(Imm(at+1), codes, v)
		VPERMPS(d.lookup, v, v)
		VMULPS(header, v, v)
		VPSLLD(Imm(31-at), codes, sign)
		VANDPS(splatBits(1<<31), sign, sign)
		VORPS(sign, v, v)
	}
	return v
}

// pairs returns the BF16 weights of inputs i and i+1, for one part of a panel's row of codes.
func (d *decoder) pairs(codes reg.VecVirtual, panel, part, i int) reg.VecVirtual {
	header := d.header[panel][part]
	switch {
	case d.dot && d.element == quant.E2M1:
		return d.fp4Pairs(codes, header, d.header[panel][1], i)
	case d.dot && d.element == quant.UInt4:
		v := ZMM()
		if i > 0 {
			VPSRLW(Imm(uint64(2*i)), codes, v)
			codes = v
		}
		VPANDD(d.magnitudeMask, codes, v)
		VPSUBW(header, v, v)
		VPERMW(d.lookup, v, v)
		return v
	}
	// Each weight is exact in BF16, so the low half of its FP32 form is zero.
	even := d.floats(codes, header, i)
	VPSRLD(Imm(16), even, even)
	VORPS(d.floats(codes, header, i+1), even, even)
	return even
}

// fp4Pairs multiplies FP4 codes by their scales with integer instructions. A code's magnitude and its scale's fraction
// select an entry of fp4Products, and subtracting deficit then gives the product the right exponent. The subtraction
// saturates, so zero stays zero. A product that should be subnormal becomes some subnormal number or zero, and
// VDPBF16PS treats all of those alike.
func (d *decoder) fp4Pairs(codes, fraction, deficit reg.VecVirtual, i int) reg.VecVirtual {
	rotated, v := ZMM(), ZMM()
	VPSHRDW(Imm(uint64(2*i+1)), codes, codes, rotated)
	VMOVDQA64(rotated, v)
	VPTERNLOGD(Imm(selectBy), d.magnitudeMask, fraction, v)
	VPERMI2W(d.lookupRest, d.lookup, v)
	VPSUBUSW(deficit, v, v)
	VPTERNLOGD(Imm(orMasked), d.signMask, rotated, v)
	return v
}
