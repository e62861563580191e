package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"lathe/internal/arith"
)

// A tile emits the skeleton of a matmul kernel for x86-64: its loops, its pointers and its accumulators. tile_fma.go
// and tile_dot.go emit the multiplications.
type tile struct {
	tileShape

	x                     [4]reg.Register // points to every third row
	xStride, ahead, drift reg.Register
	w                     []reg.Register       // each panel's current row
	sums                  [][][]reg.VecVirtual // [row][panel][part]
	highHalves            reg.VecVirtual       // a mask for BF16 weights
	staging               reg.Register         // a buffer for FP8 weights in a wider dtype
	fp8                   *fp8Lookup           // set if all its constants fit in registers
}

// flushModes are MXCSR's bits DAZ and FTZ, which make FMA treat subnormal numbers as VDPBF16PS does.
const flushModes = 0x8040

func emitTile(shape tileShape) {
	t := &tile{tileShape: shape}
	attributes := NOSPLIT
	if t.staged() {
		attributes = 0 // the staging buffer makes the frame too large for NOSPLIT
	}
	TEXT(t.symbol(), attributes, tileSignature)
	Pragma("noescape")

	// VDPBF16PS flushes subnormal numbers in any mode, but FMA needs flushModes. The kernel restores MXCSR, because Go
	// code must not run with those modes.
	var savedModes Mem
	t.ifFlushing("set", func() { savedModes = setFlushModes() })
	t.begin()
	Label("tile")
	t.multiply()
	t.nextTile()
	t.ifFlushing("restored", func() { VLDMXCSR(savedModes) })
	MOVB(U8(1), result("exact"))
	end()
}

// ifFlushing emits code that runs only if the tile uses FMA on BF16 inputs or on their sums.
func (t *tile) ifFlushing(label string, body func()) {
	switch {
	case !t.bf16:
	case !t.dot || t.scaled:
		body()
	case t.mayScale():
		CMPB(argument("scaled"), Imm(0))
		JEQ(LabelRef(label))
		body()
		Label(label)
	}
}

// setFlushModes sets flushModes, and returns the address at which it saved MXCSR.
func setFlushModes() Mem {
	saved := AllocLocal(8)
	modes := GP32()
	VSTMXCSR(saved)
	MOVL(saved, modes)
	ORL(U32(flushModes), modes)
	MOVL(modes, saved.Offset(4))
	VLDMXCSR(saved.Offset(4))
	return saved
}

// staged reports whether FP8 weights pass through a buffer on the stack.
func (t *tile) staged() bool { return t.dtype == arith.FP8 && (t.dot || t.scaled && !t.wide()) }

// unroll returns the number of inputs in one iteration of the main loop.
func (t *tile) unroll() int {
	if t.dot || t.staged() {
		return 2 * driftInputs
	}
	return driftInputs
}

// inputBytes returns the size of one input.
func (t *tile) inputBytes() int {
	if t.dot {
		return 2
	}
	return 4
}

// begin loads what every tile of the call shares.
func (t *tile) begin() {
	t.drift = Load(Param("drift"), GP64())
	if t.rows > 1 {
		t.xStride = Load(Param("xStride"), GP64())
	}
	if t.dtype == arith.BF16 && !t.dot {
		t.highHalves = t.load(splatBits(0xffff0000))
	}
	if t.dot && t.scaled && t.rows*t.panels <= 20 {
		t.fp8 = newFP8Lookup(true).inRegisters()
	}
	if t.staged() {
		t.staging = GP64()
		LEAQ(AllocLocal(32*t.unroll()*t.panels+64).Offset(63), t.staging)
		ANDQ(I8(-64), t.staging)
	}
}

// startRows points at the first input of each row, and clears the accumulators.
func (t *tile) startRows() {
	t.x[0] = Load(Param("x"), GP64())
	for i := 1; 3*i < t.rows; i++ {
		t.x[i] = GP64()
		LEAQ(Mem{Base: t.xStride, Index: t.xStride, Scale: 2}, t.x[i])
		ADDQ(t.x[i-1], t.x[i])
	}
	t.sums = make([][][]reg.VecVirtual, t.rows)
	for r := range t.sums {
		t.sums[r] = make([][]reg.VecVirtual, t.panels)
		for i := range t.panels * t.parts {
			t.sums[r][i/t.parts] = append(t.sums[r][i/t.parts], t.zero())
		}
	}
}

// multiply computes one tile.
func (t *tile) multiply() {
	t.startRows()
	t.ahead = Load(Param("ahead"), GP64())
	starts := t.findPanels()
	pages := Load(Param("pages"), GP64())
	left := Load(Param("inputs"), GP64())
	count := GP64()

	// A scaled panel has only one page. Its blocks' scaled sums accumulate in dst, which the caller has cleared.
	Label("page")
	t.openPage(pages, starts)
	Label("block")
	Load(Param("perPage"), count)
	CMPQ(left, count)
	CMOVQLT(left, count)
	SUBQ(count, left)
	for _, n := range t.unrolls(t.unroll()) {
		t.loop(count, n)
	}
	if t.mayScale() {
		CMPB(argument("scaled"), Imm(0))
		JEQ(LabelRef("unscaled"))
	}
	if t.scaled || t.mayScale() {
		t.addScaled()
		TESTQ(left, left)
		JNZ(LabelRef("block"))
	}
	if t.mayScale() {
		JMP(LabelRef("stored"))
		Label("unscaled")
	}
	if !t.scaled {
		TESTQ(left, left)
		JNZ(LabelRef("page"))
		t.storeSums()
		Label("stored")
	}
}

// findPanels returns a local array of the addresses that this tile's panels have in page zero.
func (t *tile) findPanels() Mem {
	starts := AllocLocal(8 * t.panels)
	list := Load(Param("panels"), GP64())
	for p := range t.panels {
		start := GP64()
		MOVLQSX(Mem{Base: list, Disp: 4 * p}, start)
		IMULQ(argument("panelStride"), start)
		ADDQ(argument("w"), start)
		MOVQ(start, starts.Offset(8*p))
		t.w = append(t.w, GP64())
	}
	return starts
}

// openPage points at the panels' rows in the next page of the list.
func (t *tile) openPage(pages reg.Register, starts Mem) {
	MOVLQSX(Mem{Base: pages}, t.w[0])
	ADDQ(Imm(4), pages)
	IMULQ(argument("pageStride"), t.w[0])
	for p := t.panels - 1; p > 0; p-- {
		MOVQ(t.w[0], t.w[p])
		ADDQ(starts.Offset(8*p), t.w[p])
	}
	ADDQ(starts, t.w[0])
}

// nextTile advances the arguments to the next panels, and loops while any tiles are left.
func (t *tile) nextTile() {
	step := Load(Param("dstPanelStride"), GP64())
	IMUL3Q(Imm(uint64(t.panels)), step, step)
	ADDQ(step, argument("dst"))
	ADDQ(Imm(uint64(4*t.panels)), argument("panels"))
	DECQ(argument("tiles"))
	JNZ(LabelRef("tile"))
}

// loop emits a loop that consumes n inputs at a time, while count is at least n.
func (t *tile) loop(count reg.Register, n int) {
	label := fmt.Sprint("take", n)
	CMPQ(count, Imm(uint64(n)))
	JLT(LabelRef(label + "_done"))
	Label(label)
	if t.dot {
		t.dotProducts(n)
	} else {
		t.multiplyAdds(n)
	}
	t.advanceInputs(n)
	for _, w := range t.w {
		ADDQ(U32(t.bytesOf(n)), w)
	}
	if n >= driftInputs {
		LEAQ(Mem{Base: t.ahead, Index: t.drift, Scale: uint8(n / driftInputs)}, t.ahead)
	}
	SUBQ(Imm(uint64(n)), count)
	CMPQ(count, Imm(uint64(n)))
	JGE(LabelRef(label))
	Label(label + "_done")
}

func (t *tile) advanceInputs(n int) {
	for _, x := range t.x[:(t.rows+2)/3] {
		ADDQ(Imm(uint64(n*t.inputBytes())), x)
	}
}

// input returns the address of a row's input i, counting from the current pointers.
func (t *tile) input(row, i int) Mem {
	at := Mem{Base: t.x[row/3], Disp: i * t.inputBytes()}
	if row%3 > 0 {
		at = at.Idx(t.xStride, uint8(row%3))
	}
	return at
}

// weights returns the address of the panel's row that holds input i.
func (t *tile) weights(panel, i int) Mem { return Mem{Base: t.w[panel], Disp: t.rowOf(i)} }

func (t *tile) prefetch(row Mem) {
	if row.Disp%64 == 0 {
		PREFETCHT0(row.Idx(t.ahead, 1))
	}
}

// eachProduct visits every pair of a row and a panel. The inner loop runs over whichever are fewer, so that only those
// need to stay in registers.
func (t *tile) eachProduct(visit func(row, panel int)) {
	for n := range t.rows * t.panels {
		if t.panels < t.rows && !t.crowded() {
			visit(n/t.panels, n%t.panels)
		} else {
			visit(n%t.rows, n/t.rows)
		}
	}
}

// crowded reports whether there are too few registers to keep either the rows or the panels. That is so for AVX2 with
// three rows by two panels.
func (t *tile) crowded() bool { return !t.wide() && t.rows == 3 }

// addScaled ends a block of weights that is followed by its scales.
func (t *tile) addScaled() {
	t.addScaledBy(func(panel, half int) Op { return Mem{Base: t.w[panel], Disp: 32 * half} })
	for _, w := range t.w {
		t.prefetch(Mem{Base: w}) // the loop prefetches only one line for each line of weights
		ADDQ(Imm(64), w)
	}
}

// addScaledBy scales the sums, adds them to dst, and resets them.
func (t *tile) addScaledBy(scale func(panel, half int) Op) {
	t.eachSum(func(panel, half int, sum reg.VecVirtual, at Mem) {
		total := t.load(at)
		VFMADD231PS(scale(panel, half), sum, total)
		VMOVUPS(total, at)
		VXORPS(sum, sum, sum)
	})
}

func (t *tile) storeSums() {
	t.eachSum(func(_, _ int, sum reg.VecVirtual, at Mem) { VMOVUPS(sum, at) })
}

// eachSum visits each accumulator, with its address in dst.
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
