package main

import (
	"fmt"

	"lathe/internal/arith"
)

// neonTile has the shapes of AVX2's: twice the registers, each half as wide.
type neonTile struct {
	*arm
	format arith.Format
	scaled bool

	x, w              []gpr // each row's next input, and each panel's current row
	ahead, drift      gpr
	dstRow, dstColumn gpr
	sums              [][]quad // [row][panel]
	weights           quad
	inputs            [2]vec
}

func (f *armFile) tile(shape *tile) {
	f.function(shape.symbol(), tileSignature, func(a *arm) {
		t := neonTile{arm: a, format: shape.format, scaled: shape.scaled}
		t.begin(shape.rows, shape.panels)
		t.emit()
	})
}

func (t *neonTile) begin(rows, panels int) {
	t.ahead, t.drift, t.dstRow, t.dstColumn = t.argument("ahead"), t.argument("drift"), t.gpr(), t.gpr()
	t.x = []gpr{t.argument("x")}
	for r := 1; r < rows; r++ {
		t.x = append(t.x, t.gpr())
		t.line("ADD %v, %v, %v", t.peek("xStride"), t.x[r-1], t.x[r])
	}
	t.sums = make([][]quad, rows)
	for range panels {
		t.w = append(t.w, t.gpr())
		for r := range t.sums {
			t.sums[r] = append(t.sums[r], t.clear(t.quad()))
		}
	}
	t.weights, t.inputs = t.quad(), [2]vec{t.vec(), t.vec()}
}

func (t *neonTile) emit() {
	pages, left, count := t.argument("pages"), t.argument("inputs"), t.gpr()
	save := func(_ int, sums quad, at gpr) { t.storeQuad(sums, at, 0) }
	if t.scaled {
		t.eachSum(save)
	} else {
		t.label("page")
	}
	t.line("MOVW.P 4(%v), %v", pages, t.w[0])
	t.line("MUL %v, %v", t.peek("pageStride"), t.w[0])
	t.line("ADD %v, %v", t.peek("w"), t.w[0])
	for p := 1; p < len(t.w); p++ {
		t.line("ADD %v, %v, %v", t.peek(fmt.Sprint("panel", p)), t.w[0], t.w[p])
	}
	if t.scaled {
		t.label("page")
	}
	t.line("CMP %v, %v", t.fetch(t.param("perPage"), count), left)
	t.line("CSEL LT, %v, %v, %[2]v", left, count)
	t.line("SUB %v, %v", count, left)

	t.loop("many", count, unroll)
	t.loop("one", count, 1)
	if t.scaled {
		t.addScaled()
	}
	t.line("CBNZ %v, page", left)
	if !t.scaled {
		t.eachSum(save)
	}
}

// loop consumes inputs n at a time, while count has that many.
func (t *neonTile) loop(label string, count gpr, n int) {
	rowBytes := 16 * t.format.Size()
	t.line("CMP $%d, %v", n, count)
	t.line("BLT %s_done", label)
	t.label(label)
	for _, w := range t.w {
		t.prefetch(w, t.ahead, n*rowBytes)
	}
	for i := range n {
		for p, w := range t.w {
			t.widen(w, i*rowBytes)
			t.multiply(i, p)
		}
	}
	for _, x := range t.x {
		t.advance(x, 4*n)
	}
	for _, w := range t.w {
		t.advance(w, n*rowBytes)
	}
	if n == unroll {
		t.line("ADD %v, %v", t.drift, t.ahead)
	}
	t.line("SUB $%d, %v", n, count)
	t.line("CMP $%d, %v", n, count)
	t.line("BGE %s", label)
	t.label(label + "_done")
}

// multiply adds the products of input i with a panel's weights. Two registers serve the inputs, so
// more rows are loaded again for each panel.
func (t *neonTile) multiply(i, panel int) {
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

// widen loads a panel's row, with its outputs in order.
func (t *neonTile) widen(base gpr, offset int) {
	w := t.weights
	switch t.format {
	case arith.BF16:
		t.loadPair(w[2], w[3], base, offset)
		for i, pairs := range w[2:] {
			t.do(shift("VSHL", "S4", 16), w[i], pairs)
			t.do(and, pairs, pairs, t.splatBits(0xffff0000))
		}
	case arith.F16:
		t.loadPair(w[1], w[3], base, offset)
		t.widenF16(w)
	case arith.FP8:
		t.do(shift("VSHL", "H8", 8), w[1], t.load(w[3], base, offset))
		t.do(halve16, w[1], w[1])
		t.do(halve16, w[3], w[3])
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

// widenFP8 is widenF16 for numbers that await f16Mask. Where no scale will supply arith.FP8Unit, whole does.
func (a *arm) widenFP8(q quad, whole bool) {
	a.do(and, q[1], q[1], a.splatBits(f16Mask))
	a.do(and, q[3], q[3], a.splatBits(f16Mask))
	a.widenF16(q)
	for i := 0; whole && i < len(q); i++ {
		a.do(fmul, q[i], q[i], a.splat(arith.FP8Unit))
	}
}

// addScaled ends a block of FP8: its sums go into dst, and start again.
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

// eachSum visits the sums, each with its place in dst.
func (t *neonTile) eachSum(visit func(panel int, sums quad, at gpr)) {
	t.fetch(t.param("dst"), t.dstRow)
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
