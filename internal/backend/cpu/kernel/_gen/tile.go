package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"lathe/internal/arith"
)

// A turn of the loop takes unroll inputs, or stagedInputs of FP8.
const unroll, stagedInputs = 4, 8

const tileSignature = "func(dst *float32, dstStride, dstPanelStride int, x *float32, xStride int, w *byte, panel1, panel2, panel3 int, " +
	"pages *int32, pageStride, perPage, inputs, ahead, drift int)"

// tiles emits every tile, and returns the Go source of a table of them.
func tiles(s isa) []byte { return tileTable(s, (*tile).emit) }

func tileTable(s isa, emit func(*tile)) []byte {
	src := fmt.Appendf(nil, "\nvar tiles%s = tileTable{\n", s.name)
	for n, format := range append(arith.Formats[:], arith.FP8) {
		src = append(src, "\t{"...)
		for i, shape := range s.shapes() {
			t := tile{isa: s, format: format, scaled: format == arith.FP8 && n < len(arith.Formats), rows: shape[0], panels: shape[1]}
			switch {
			case i == 0:
				src = fmt.Appendf(src, "\n\t\t%d: {", t.rows)
			case t.panels == 1:
				src = fmt.Appendf(src, "},\n\t\t%d: {", t.rows)
			default:
				src = append(src, ", "...)
			}
			emit(&t)
			src = fmt.Appendf(src, "%d: %s", t.panels, t.symbol())
		}
		src = append(src, "},\n\t},\n"...)
	}
	return append(src, "}\n"...)
}

type tile struct {
	isa
	format       arith.Format
	scaled       bool // FP8 weights are, and a cache is not
	rows, panels int

	x                     [4]reg.Register // every third row
	xStride, ahead, drift reg.Register
	w                     []reg.Register       // each panel's current row
	sums                  [][][]reg.VecVirtual // [row][panel][part]
	mask, order           reg.VecVirtual
	staging               reg.Register
}

func (t *tile) rowBytes() int { return 16 * t.format.Size() }

func (t *tile) symbol() string {
	kind := "tile"
	if t.scaled {
		kind = "scaled"
	}
	return fmt.Sprintf("%s%s_%dx%d%s", kind, t.format, t.rows, t.panels, t.name)
}

func (t *tile) emit() {
	attributes := NOSPLIT
	if t.scaled {
		attributes = 0 // its frame is too large
	}
	TEXT(t.symbol(), attributes, tileSignature)
	Pragma("noescape")
	t.begin()
	pages, left, count := Load(Param("pages"), GP64()), Load(Param("inputs"), GP64()), GP64()

	scaled := t.scaled
	if scaled {
		t.eachSum(func(_, _ int, sum reg.VecVirtual, at Mem) { VMOVUPS(sum, at) })
	} else {
		Label("page")
	}
	MOVLQSX(Mem{Base: pages}, t.w[0])
	ADDQ(Imm(4), pages)
	IMULQ(argument("pageStride"), t.w[0])
	ADDQ(argument("w"), t.w[0])
	for p := 1; p < t.panels; p++ {
		MOVQ(t.w[0], t.w[p])
		ADDQ(argument(fmt.Sprint("panel", p)), t.w[p])
	}
	if scaled {
		Label("page")
	}
	Load(Param("perPage"), count)
	CMPQ(left, count)
	CMOVQLT(left, count)
	SUBQ(count, left)

	if scaled && !t.wide() {
		t.loop("most", count, stagedInputs)
	} else {
		t.loop("many", count, unroll)
	}
	t.loop("one", count, 1)
	if scaled {
		t.addScaled()
	}
	TESTQ(left, left)
	JNZ(LabelRef("page"))

	if !scaled {
		t.eachSum(func(_, _ int, sum reg.VecVirtual, at Mem) { VMOVUPS(sum, at) })
	}
	VZEROUPPER()
	RET()
}

func argument(name string) Mem {
	basic, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr
}

func (t *tile) begin() {
	t.x[0], t.ahead = Load(Param("x"), GP64()), Load(Param("ahead"), GP64())
	t.drift = Load(Param("drift"), GP64())
	if t.rows > 1 {
		t.xStride = Load(Param("xStride"), GP64())
	}
	for i := 1; 3*i < t.rows; i++ {
		t.x[i] = GP64()
		LEAQ(Mem{Base: t.xStride, Index: t.xStride, Scale: 2}, t.x[i])
		ADDQ(t.x[i-1], t.x[i])
	}
	if t.beginWidening(); t.scaled && !t.wide() {
		t.staging = GP64()
		LEAQ(AllocLocal(32*stagedInputs*t.panels+64).Offset(63), t.staging)
		ANDQ(I8(-64), t.staging)
	}
	for range t.panels {
		t.w = append(t.w, GP64())
	}
	t.sums = make([][][]reg.VecVirtual, t.rows)
	for r := range t.sums {
		t.sums[r] = make([][]reg.VecVirtual, t.panels)
		for i := range t.panels * t.parts {
			t.sums[r][i/t.parts] = append(t.sums[r][i/t.parts], t.zero())
		}
	}
}

// loop consumes inputs n at a time, while count has that many.
func (t *tile) loop(label string, count reg.Register, n int) {
	CMPQ(count, Imm(uint64(n)))
	JLT(LabelRef(label + "_done"))
	Label(label)
	staged := t.scaled && n > 1 && !t.wide()
	if staged {
		t.stage(n)
	}
	for i := range n {
		t.input(i, staged)
	}
	for _, x := range t.x[:(t.rows+2)/3] {
		ADDQ(Imm(uint64(4*n)), x)
	}
	for _, w := range t.w {
		ADDQ(U32(n*t.rowBytes()), w)
	}
	for range n / unroll {
		ADDQ(t.drift, t.ahead)
	}
	SUBQ(Imm(uint64(n)), count)
	CMPQ(count, Imm(uint64(n)))
	JGE(LabelRef(label))
	Label(label + "_done")
}

// stage turns n inputs of FP8 into F16, in memory. Done on the way to each product, the long chain of small
// steps fills the processor's queues, and one row takes 3.7 cycles an input on Zen 3, against 2.4.
func (t *tile) stage(n int) {
	mask, factors := load(splatBits(f16Mask)), load(splatBits(0x00800080))
	for i := 0; i < n; i += 2 {
		for p, w := range t.w {
			row := Mem{Base: w, Disp: i * t.rowBytes()}
			t.prefetch(row)
			bytes, even := load(row), YMM()
			VPMADDUBSW(bytes, factors, even) // the even bytes, signed, times 128
			VPSRAW(Imm(1), bytes, bytes)
			for half, pair := range []reg.VecVirtual{even, bytes} {
				VPAND(mask, pair, pair)
				VMOVDQA(pair, t.staged(p, i, half))
			}
		}
	}
}

// An FP8 number, sign-extended and shifted left by seven, is an F16 under this mask.
const f16Mask = 0xbf80bf80

// staged returns where half of a panel's row lies. Two inputs share 32 bytes.
func (t *tile) staged(panel, i, half int) Mem {
	return Mem{Base: t.staging, Disp: ((i/2*t.panels+panel)*2+half)*32 + i%2*16}
}

func (t *tile) prefetch(row Mem) {
	if row.Disp%64 == 0 {
		PREFETCHT0(row.Idx(t.ahead, 1))
	}
}

// input adds the products of one input, i places past the pointers.
func (t *tile) input(i int, staged bool) {
	x, weights := make([]reg.VecVirtual, t.rows), make([][]reg.VecVirtual, t.panels)
	for n := range t.rows * t.panels {
		// Whichever are fewer, rows or panels, stay in registers. Three rows by two panels leave AVX2 no room for either.
		r, p, crowded := n%t.rows, n/t.rows, !t.wide() && t.rows == 3
		if t.panels < t.rows && !crowded {
			r, p = n/t.panels, n%t.panels
		}
		switch row := (Mem{Base: t.w[p], Disp: i * t.rowBytes()}); {
		case r > 0:
		case staged:
			weights[p] = []reg.VecVirtual{YMM(), YMM()}
			VCVTPH2PS(t.staged(p, i, 0), weights[p][0])
			VCVTPH2PS(t.staged(p, i, 1), weights[p][1])
		default:
			t.prefetch(row)
			weights[p] = t.widen(row)
			for i := 0; t.format == arith.FP8 && !t.scaled && i < t.parts; i++ {
				VMULPS(splat(arith.FP8Unit), weights[p][i], weights[p][i])
			}
		}
		if p == 0 || crowded {
			at := Mem{Base: t.x[r/3], Disp: 4 * i}
			if r%3 > 0 {
				at = at.Idx(t.xStride, uint8(r%3))
			}
			x[r] = t.register()
			VBROADCASTSS(at, x[r])
		}
		for part, w := range weights[p] {
			VFMADD231PS(w, x[r], t.sums[r][p][part])
		}
	}
}

// beginWidening loads what widen needs.
func (t *tile) beginWidening() {
	if t.wide() {
		t.beginWide()
	} else if t.format == arith.BF16 {
		t.mask = load(splatBits(0xffff0000))
	}
}

// widen loads a panel's row, with its outputs in order.
func (t *tile) widen(row Mem) []reg.VecVirtual {
	if t.wide() {
		return []reg.VecVirtual{t.widenWide(row)}
	}
	low, high := YMM(), YMM()
	switch t.format {
	case arith.BF16:
		VMOVDQU(row, high)
		VPSLLD(Imm(16), high, low)
		VPAND(t.mask, high, high)
	case arith.F16:
		VCVTPH2PS(row, low)
		VCVTPH2PS(row.Offset(16), high)
	case arith.FP8:
		VMOVDQU(row, high.AsX())
		VPSLLW(Imm(8), high.AsX(), low.AsX())
		for _, half := range []reg.VecVirtual{low, high} {
			VPSRAW(Imm(1), half.AsX(), half.AsX())
			VPAND(splatBits(f16Mask), half.AsX(), half.AsX())
			VCVTPH2PS(half.AsX(), half)
		}
	case arith.F32:
		VMOVUPS(row, low)
		VMOVUPS(row.Offset(32), high)
	}
	return []reg.VecVirtual{low, high}
}

// addScaled ends a block of FP8: its sums go into dst, and start again.
func (t *tile) addScaled() {
	t.eachSum(func(panel, half int, sum reg.VecVirtual, at Mem) {
		total := t.load(at)
		VFMADD231PS(Mem{Base: t.w[panel], Disp: 32 * half}, sum, total)
		VMOVUPS(total, at)
		VXORPS(sum, sum, sum)
	})
	for _, w := range t.w {
		ADDQ(Imm(64), w)
	}
}

// eachSum visits the sums, each with its place in dst.
func (t *tile) eachSum(visit func(panel, half int, sum reg.VecVirtual, at Mem)) {
	dst := Load(Param("dst"), GP64())
	for r, row := range t.sums {
		if r > 0 {
			ADDQ(argument("dstStride"), dst)
		}
		at := GP64()
		MOVQ(dst, at)
		for p, halves := range row {
			if p > 0 {
				ADDQ(argument("dstPanelStride"), at)
			}
			for half, sum := range halves {
				visit(p, half, sum, Mem{Base: at, Disp: 32 * half})
			}
		}
	}
}

func (s isa) zero() reg.VecVirtual {
	v := s.register()
	VXORPS(v, v, v)
	return v
}
