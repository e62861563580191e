package main

import (
	"encoding/binary"
	"fmt"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// codeTable is the NEON version of the function in codes_kernels.go. NEON has no fused tiles.
func (f *armFile) codeTable() []byte {
	src := []byte("\nvar codesNEON = codeTable{\n")
	for _, e := range codedElements {
		f.function(widenSymbol(neon, e), widenSignature, func(a *arm) { newNEONDecoder(a, e).widenPanel() })
		src = fmt.Appendf(src, "%d: {widen: %s},\n", e, widenSymbol(neon, e))
	}
	return append(src, "}\n"...)
}

// A neonDecoder emits a widenFunc.
type neonDecoder struct {
	*arm
	element quant.Element
	dst, w  gpr
	header  quad // the block's zero points, or its doubled FP4 scales
	// These are for FP4. lookup has the low bytes of the halved codes in BF16, and the next register their high bytes.
	lookup, scaleShift, scaleBias vec
}

func newNEONDecoder(a *arm, e quant.Element) *neonDecoder {
	d := &neonDecoder{arm: a, element: e, dst: a.argument("dst"), w: a.argument("w"), header: a.quad()}
	if e != quant.E2M1 {
		return d
	}
	var bytes [32]byte
	for code := range 16 {
		bits := arith.RoundBF16(halvedFP4(code))
		bytes[code] = byte(bits)
		bytes[16+code] = byte(bits >> 8)
	}
	d.lookup = a.vec()
	a.vec()
	for i := range 4 {
		a.line("MOVD $%#x, %v", binary.LittleEndian.Uint64(bytes[8*i:]), scratch)
		a.line("VMOV %v, V%d.D[%d]", scratch, d.lookup+vec(i/2), i%2)
	}
	d.scaleShift, d.scaleBias = a.vec(), a.vec()
	a.advance(d.field("scaleShift", scratch), 16)
	a.line("VDUP %v, V%d.S4", scratch, d.scaleShift)
	a.advance(d.field("scaleBias", scratch), 1)
	a.line("LSL $23, %v", scratch)
	a.line("VDUP %v, V%d.S4", scratch, d.scaleBias)
	return d
}

func (d *neonDecoder) field(name string, into gpr) gpr {
	return d.fetch(d.param("format").Field(name), into)
}

func (d *neonDecoder) widenPanel() {
	ahead := d.argument("ahead")
	left := d.field("inputs", d.gpr())
	count := d.gpr()
	d.label("block")
	d.line("CMP %v, %v", d.field("block", count), left)
	d.line("CSEL LT, %v, %v, %[2]v", left, count)
	d.line("SUB %v, %v", count, left)
	d.readHeader()
	d.label("row")
	d.prefetch(d.w, ahead, 128)
	d.scope(d.widenRow)
	d.countDown(count, perWord(d.element), "row")
	if d.element != quant.E2M1 {
		d.copyScales()
	}
	d.line("CBNZ %v, block", left)
}

func (d *neonDecoder) readHeader() {
	q := d.header
	if d.element != quant.E2M1 {
		d.field("zeroPoint", scratch)
		for _, v := range q {
			d.line("VDUP %v, V%d.S4", scratch, v)
		}
		d.line("TBZ $63, %v, row", scratch)
	}
	d.load(q[3], d.w, 0)
	d.advance(d.w, 16)
	d.do(zips(8)[0], q[1], q[3], d.splatBits(0))
	d.do(zips(8)[1], q[3], q[3], d.splatBits(0))
	for i, v := range q {
		d.do(zips(16)[i%2], v, q[i|1], d.splatBits(0))
	}
	for i := 0; d.element == quant.E2M1 && i < len(q); i++ {
		d.apply(add32, d.apply(ushl32, q[i], d.scaleShift), d.scaleBias)
	}
}

func (d *neonDecoder) widenRow() {
	bits := d.element.Bits()
	codes := d.loadQuad(d.quad(), d.w, 0)
	pairs := d.quad()
	odd := d.vec()
	extract := func(dst, codes vec, at int, mask uint32) vec {
		if at > 0 {
			codes = d.do(shift("VUSHR", "S4", at), dst, codes)
		}
		return d.do(and, dst, codes, d.splatBits(mask))
	}
	for i := 0; i < perWord(d.element); i += 2 {
		for part, even := range pairs {
			header := d.header[part]
			if d.element == quant.E2M1 {
				// Each code c becomes the two indexes c and 16+c.
				d.do(move, odd, d.splatBits(0x10001000))
				d.do(mla32, odd, extract(even, codes[part], 2*i, 0x000f000f), d.splatBits(0x0101))
				d.line("VTBL V%d.B16, [V%d.B16, V%d.B16], V%[1]d.B16", odd, d.lookup, d.lookup+1)
				d.apply(fmul, d.do(shift("VSHL", "S4", 16), even, odd), header)
				d.apply(fmul, d.apply(and, odd, d.splatBits(0xffff0000)), header)
			} else {
				for half, v := range []vec{even, odd} {
					extract(v, codes[part], i/2*bits+16*half, 1<<bits-1)
					d.do(scvtf, v, d.apply(sub32, v, header))
				}
			}
			d.do(shift("VSRI", "S4", 16), odd, even)
			d.do(move, even, odd)
		}
		d.storeQuad(pairs, d.dst, 32*i)
	}
	d.advance(d.w, 64)
	d.advance(d.dst, 32*perWord(d.element))
}

// copyScales converts the scales that end a block to F32.
func (d *neonDecoder) copyScales() {
	q := d.header
	d.line("CMP $%d, %v", arith.F32, d.field("scaleType", scratch))
	d.line("BNE narrow_scales")
	d.loadQuad(q, d.w, 0)
	d.advance(d.w, 64)
	d.line("B have_scales")
	d.label("narrow_scales")
	d.loadPair(q[1], q[3], d.w, 0)
	d.advance(d.w, 32)
	d.line("CMP $%d, %v", arith.F16, scratch)
	d.line("BNE bf16_scales")
	d.widenF16(q)
	d.line("B have_scales")
	d.label("bf16_scales")
	for i, v := range q {
		d.do(zips(16)[i%2], v, d.splatBits(0), q[i|1])
	}
	d.label("have_scales")
	d.storeQuad(q, d.dst, 0)
	d.advance(d.dst, 64)
}

// scaleColumns is the NEON version of the function in codes_kernels.go.
func (f *armFile) scaleColumns(name string, in instruction) {
	f.function(name, columnsSignature, func(a *arm) {
		dst := a.argument("dst")
		stride := a.argument("stride")
		rows := a.argument("rows")
		scales := a.loadQuad(a.quad(), a.argument("scales"), 0)
		a.label("row")
		results := a.loadQuad(a.quad(), dst, 0)
		for part, v := range results {
			a.apply(in, v, scales[part])
		}
		a.storeQuad(results, dst, 0)
		a.line("ADD %v, %v", stride, dst)
		a.countDown(rows, 1, "row")
	})
}
