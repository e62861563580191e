package main

import (
	"fmt"

	"lathe/internal/arith"
)

// A neonTile emits a matmul kernel for NEON. Its tiles have the same shapes as AVX2's, because NEON has twice as many
// registers, each half as wide.
type neonTile struct {
	*arm
	tileKind

	x                 []gpr // each row's next input
	w                 []gpr // each panel's current row
	starts            []gpr // each panel's address in page zero
	ahead, drift      gpr
	dst               gpr
	dstRow, dstColumn gpr
	sums              [][]quad // [row][panel]
	weights           quad
	inputs            [2]vec
}

const (
	flushToZero  = 1 << 24 // in FPCR
	underflowBit = 3       // in FPSR, set by any result that is flushed
)

func (f *armFile) tile(shape tileShape) {
	f.function(shape.symbol(), tileSignature, func(a *arm) {
		t := neonTile{arm: a, tileKind: shape.tileKind}
		savedModes := a.gpr()
		if t.bf16 {
			a.line("MRS FPCR, %v", savedModes)
			a.line("ORR $%#x, %v, %v", flushToZero, savedModes, scratch)
			a.line("MSR %v, FPCR", scratch)
			a.line("MSR ZR, FPSR")
		}
		t.dst, t.drift = a.argument("dst"), a.argument("drift")
		panels, tiles := a.argument("panels"), a.argument("tiles")
		a.label("tile")
		t.begin(shape.rows, shape.panels, panels)
		t.multiply()
		for range shape.panels {
			a.line("ADD %v, %v", a.peek("dstPanelStride"), t.dst)
		}
		a.countDown(tiles, 1, "tile")

		if t.bf16 {
			a.line("MSR %v, FPCR", savedModes)
			a.line("MRS FPSR, %v", scratch)
			a.line("UBFX $%d, %v, $1, %[2]v", underflowBit, scratch)
			a.line("EOR $1, %v", scratch)
		} else {
			a.line("MOVD $1, %v", scratch)
		}
		a.line("MOVB %v, %s", scratch, address(a.signature.Results().At(0)))
	})
}

// begin takes the next panels from the list.
func (t *neonTile) begin(rows, panels int, list gpr) {
	t.ahead = t.argument("ahead")
	t.dstRow = t.gpr()
	t.dstColumn = t.gpr()
	t.x = []gpr{t.argument("x")}
	for r := 1; r < rows; r++ {
		t.x = append(t.x, t.gpr())
		t.line("ADD %v, %v, %v", t.peek("xStride"), t.x[r-1], t.x[r])
	}
	t.sums = make([][]quad, rows)
	for range panels {
		start := t.gpr()
		t.line("MOVW.P 4(%v), %v", list, start)
		t.line("MUL %v, %v", t.peek("panelStride"), start)
		t.line("ADD %v, %v", t.peek("w"), start)
		t.starts = append(t.starts, start)
		t.w = append(t.w, t.gpr())
		for r := range t.sums {
			t.sums[r] = append(t.sums[r], t.clear(t.quad()))
		}
	}
	t.weights = t.quad()
	t.inputs = [2]vec{t.vec(), t.vec()}
}

// multiply computes one tile.
func (t *neonTile) multiply() {
	pages := t.argument("pages")
	left := t.argument("inputs")
	count := t.gpr()
	t.label("page")
	t.line("MOVW.P 4(%v), %v", pages, count)
	t.line("MUL %v, %v", t.peek("pageStride"), count)
	for p, w := range t.w {
		t.line("ADD %v, %v, %v", count, t.starts[p], w)
	}
	t.label("block")
	t.line("CMP %v, %v", t.fetch(t.param("perPage"), count), left)
	t.line("CSEL LT, %v, %v, %[2]v", left, count)
	t.line("SUB %v, %v", count, left)

	for _, n := range t.unrolls(driftInputs) {
		t.loop(count, n)
	}
	if t.mayScale() {
		t.line("MOVBU %s, %v", address(t.param("scaled")), scratch)
		t.line("CBZ %v, unscaled", scratch)
	}
	if t.scaled || t.mayScale() {
		t.addScaled()
		t.line("CBNZ %v, block", left)
	}
	if t.mayScale() {
		t.line("B stored")
		t.label("unscaled")
	}
	if !t.scaled {
		t.line("CBNZ %v, page", left)
		t.eachSum(func(_ int, sums quad, at gpr) { t.storeQuad(sums, at, 0) })
		t.label("stored")
	}
}

// loop emits a loop that consumes n inputs at a time, while count is at least n.
func (t *neonTile) loop(count gpr, n int) {
	label := fmt.Sprint("take", n)
	t.line("CMP $%d, %v", n, count)
	t.line("BLT %s_done", label)
	t.label(label)
	for _, w := range t.w {
		t.prefetch(w, t.ahead, t.bytesOf(n))
	}
	for _, i := range t.order(n) {
		for p, w := range t.w {
			t.widen(w, i)
			t.multiplyAdd(i, p)
		}
	}
	for _, x := range t.x {
		t.advance(x, 4*n)
	}
	for _, w := range t.w {
		t.advance(w, t.bytesOf(n))
	}
	if n == driftInputs {
		t.line("ADD %v, %v", t.drift, t.ahead)
	}
	t.line("SUB $%d, %v", n, count)
	t.line("CMP $%d, %v", n, count)
	t.line("BGE %s", label)
	t.label(label + "_done")
}

// multiplyAdd multiplies input i of each row by a panel's weights. Only two registers hold inputs, so a tile with more
// rows reloads them for each panel.
func (t *neonTile) multiplyAdd(i, panel int) {
	for r, row := range t.x {
		x := t.inputs[r%2]
		if panel == 0 || len(t.x) > len(t.inputs) {
			t.loadOne(x, row, 4*i)
		}
		for part, w := range t.weights {
			t.do(fmlaLane, t.sums[r][panel][part], w, x)
		}
	}
}

// widen loads a panel's weights for input i.
func (t *neonTile) widen(base gpr, i int) {
	w := t.weights
	offset := t.rowOf(i)
	odd := i%2 == 1
	switch t.dtype {
	case arith.BF16:
		for _, pairs := range t.loadQuad(w, base, offset) {
			if odd {
				t.apply(and, pairs, t.splatBits(0xffff0000))
			} else {
				t.do(shift("VSHL", "S4", 16), pairs, pairs)
			}
		}
	case arith.F16:
		t.loadPair(w[1], w[3], base, offset)
		t.widenF16(w)
	case arith.FP8:
		t.loadPair(w[1], w[3], base, offset)
		for _, pairs := range []vec{w[1], w[3]} {
			if !odd {
				t.do(shift("VSHL", "H8", 8), pairs, pairs)
			}
			t.do(halve16, pairs, pairs)
		}
		t.widenFP8(w, !t.scaled)
	case arith.F32:
		t.loadQuad(w, base, offset)
	}
}

// widenF16 fills q from the 16 numbers in q[1] and q[3].
func (a *arm) widenF16(q quad) {
	for i, v := range q {
		a.do(fcvtl[i%2], v, q[i|1])
	}
}

// widenFP8 is widenF16 for FP8 numbers that still need f16Mask. If unscaled is set, it also multiplies by
// arith.FP8Unit, because no scale will.
func (a *arm) widenFP8(q quad, unscaled bool) {
	a.do(and, q[1], q[1], a.splatBits(f16Mask))
	a.do(and, q[3], q[3], a.splatBits(f16Mask))
	a.widenF16(q)
	for i := 0; unscaled && i < len(q); i++ {
		a.do(fmul, q[i], q[i], a.splat(arith.FP8Unit))
	}
}

// addScaled ends a block of scaled weights. It scales the sums, adds them to dst, and resets them.
func (t *neonTile) addScaled() {
	t.eachSum(func(panel int, sums quad, at gpr) {
		for part, total := range t.loadQuad(t.weights, at, 0) {
			t.do(fmla, total, sums[part], t.load(t.inputs[0], t.w[panel], 16*part))
		}
		t.storeQuad(t.weights, at, 0)
		t.clear(sums)
	})
	for _, w := range t.w {
		t.advance(w, 64)
	}
}

// eachSum visits each accumulator, with its address in dst.
func (t *neonTile) eachSum(visit func(panel int, sums quad, at gpr)) {
	t.line("MOVD %v, %v", t.dst, t.dstRow)
	for r, row := range t.sums {
		if r > 0 {
			t.line("ADD %v, %v", t.peek("dstStride"), t.dstRow)
		}
		at := t.dstRow
		for p, sums := range row {
			if p > 0 {
				t.line("ADD %v, %v, %v", t.peek("dstPanelStride"), at, t.dstColumn)
				at = t.dstColumn
			}
			visit(p, sums, at)
		}
	}
}
