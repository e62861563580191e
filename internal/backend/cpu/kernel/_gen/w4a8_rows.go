package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// An unpackedGroup is one group of a panel in registers: a byte for each code, and the scales as FP32.
type unpackedGroup struct {
	codes  [8]reg.VecVirtual
	scales reg.VecVirtual
}

// w4a8Rows emits the matmul of several rows of INT8 inputs with two streams of panels, for AVX-512 VNNI. It adds
// to dst. The weights are unpacked once for all the rows, so the sums are kept in memory, and any number of rows fits.
func w4a8Rows() {
	function("w4a8RowsVNNI",
		"func(dst *float32, dstStride int, x *byte, xStride, rows int, w *byte, groups, panels, ahead int)")
	dst := Load(Param("dst"), GP64())
	w := Load(Param("w"), GP64())
	panels := Load(Param("panels"), GP64())
	secondStream := Load(Param("groups"), GP64())
	IMULQ(panels, secondStream)
	IMUL3Q(U32(int4GroupBytes), secondStream, secondStream)
	ADDQ(w, secondStream)
	streamOutputBytes := Load(Param("panels"), GP64())
	SHLQ(Imm(6), streamOutputBytes)
	nibbles := avx512.load(splatBits(0x0f0f0f0f))

	Label("panel")
	x := Load(Param("x"), GP64())
	groups := Load(Param("groups"), GP64())

	Label("group")
	pair := [2]unpackedGroup{unpackGroup(Mem{Base: w}, nibbles), unpackGroup(Mem{Base: secondStream}, nibbles)}
	rows := Load(Param("rows"), GP64())
	rowInputs := copyOf(x)
	rowDst := copyOf(dst)

	Label("row")
	sums := Mem{Base: rowDst}
	addRowProducts([2]Mem{sums, sums.Idx(streamOutputBytes, 1)}, Mem{Base: rowInputs}, pair)
	ADDQ(argument("xStride"), rowInputs)
	ADDQ(argument("dstStride"), rowDst)
	DECQ(rows)
	JNZ(LabelRef("row"))

	ADDQ(U32(int4GroupBytes), w)
	ADDQ(U32(int4GroupBytes), secondStream)
	ADDQ(Imm(int8GroupBytes), x)
	DECQ(groups)
	JNZ(LabelRef("group"))

	ADDQ(Imm(64), dst)
	DECQ(panels)
	JNZ(LabelRef("panel"))
	end()
}

func copyOf(r reg.Register) reg.Register {
	c := GP64()
	MOVQ(r, c)
	return c
}

func unpackGroup(w Mem, nibbles reg.VecVirtual) (g unpackedGroup) {
	ahead := Load(Param("ahead"), GP64())
	for word := range 4 {
		PREFETCHT0(w.Offset(64*word).Idx(ahead, 1))
		low := ZMM()
		high := avx512.load(w.Offset(64 * word))
		VPANDD(nibbles, high, low)
		VPSRLW(Imm(4), high, high)
		VPANDD(nibbles, high, high)
		g.codes[2*word] = low
		g.codes[2*word+1] = high
	}
	PREFETCHT0(w.Offset(int4CodeBytes).Idx(ahead, 1))
	g.scales = ZMM()
	VPMOVZXWD(w.Offset(int4CodeBytes), g.scales)
	VPSLLD(Imm(16), g.scales, g.scales)
	return g
}

// addRowProducts multiplies one row's group of inputs by a pair of groups of weights, and adds the results to dst.
func addRowProducts(dst [2]Mem, x Mem, pair [2]unpackedGroup) {
	word := func(i int) reg.VecVirtual {
		v := ZMM()
		VPBROADCASTD(x.Offset(4*i), v)
		return v
	}
	// Low and high nibbles have separate sums, so that fewer dot products wait for one another.
	sums := [2]reg.VecVirtual{avx512.zero(), avx512.zero()}
	highSums := [2]reg.VecVirtual{avx512.zero(), avx512.zero()}
	for i := 0; i < len(pair[0].codes); i += 2 {
		lows, highs := word(i), word(i+1)
		for p, g := range pair {
			VPDPBUSD(lows, g.codes[i], sums[p])
			VPDPBUSD(highs, g.codes[i+1], highSums[p])
		}
	}
	inputScale, offset := word(8), word(9)
	for p, sum := range sums {
		scales := ZMM()
		VPSUBD(offset, sum, sum)
		VPADDD(highSums[p], sum, sum)
		VCVTDQ2PS(sum, sum)
		VMULPS(inputScale, pair[p].scales, scales)
		VFMADD213PS(dst[p], scales, sum)
		VMOVUPS(sum, dst[p])
	}
}
