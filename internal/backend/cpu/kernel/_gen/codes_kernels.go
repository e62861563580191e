package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"lathe/internal/quant"
)

// These signatures must match package kernel's quantized.go.
const (
	formatType     = "struct{inputs, block, scaleType, zeroPoint, scaleShift, scaleBias int}"
	widenSignature = "func(dst, w *byte, ahead int, format " + formatType + ")"
	fusedSignature = "func(dst *float32, dstStride, dstPanelStride int, x *float32, xStride int, " +
		"w *byte, panelStride, ahead int, format " + formatType + ")"
	columnsSignature = "func(dst *float32, stride, rows int, scales *byte)"
)

var codedElements = []quant.Element{quant.UInt4, quant.UInt8, quant.E2M1}

func widenSymbol(s isa, e quant.Element) string { return fmt.Sprintf("widen%vPanel%s", e, s.name) }

// fusedPanels lists the numbers of panels that a fused tile with the given number of rows may have.
func (s isa) fusedPanels(e quant.Element, rows int) []int {
	switch {
	case s.wide() && rows <= 2, s.dot && e == quant.UInt4 && rows <= 4:
		return []int{2, 4}
	case s.dot && rows <= 8, s.wide() && rows <= 4, rows == 1:
		return []int{2}
	case !s.wide() && rows <= 4:
		return []int{1}
	}
	return nil
}

// codeTable emits an instruction set's kernels for quantized panels, and returns the Go source of a table of them.
func codeTable(s isa) []byte {
	src := fmt.Appendf(nil, "\nvar codes%s = codeTable{\n", s.name)
	if s.dot {
		widenPanel(s, quant.E4M3)
		src = fmt.Appendf(src, "%d: {widen: %s},\n", quant.E4M3, widenSymbol(s, quant.E4M3))
	}
	for _, e := range codedElements {
		widenPanel(s, e)
		src = fmt.Appendf(src, "%d: {widen: %s, fused: fusedTable{\n", e, widenSymbol(s, e))
		for rows := 1; s.fusedPanels(e, rows) != nil; rows++ {
			src = fmt.Appendf(src, "%d: {", rows)
			for _, panels := range s.fusedPanels(e, rows) {
				symbol := fmt.Sprintf("bf16By%v_%dx%d%s", e, rows, panels, s.name)
				fusedTile(symbol, s, e, rows, panels)
				src = fmt.Appendf(src, "%d: %s, ", panels, symbol)
			}
			src = append(src, "},\n"...)
		}
		src = append(src, "}},\n"...)
	}
	return append(src, "}\n"...)
}

// widenPanel emits a widenFunc.
func widenPanel(s isa, e quant.Element) {
	function(widenSymbol(s, e), widenSignature)
	dst := Mem{Base: Load(Param("dst"), GP64())}
	d := newDecoder(s, e, 1)
	store := func(parts ...reg.VecVirtual) {
		for part, v := range parts {
			VMOVUPS(v, dst.Offset(part*64/s.parts))
		}
		ADDQ(U32(len(parts)*64/s.parts), dst.Base)
	}
	row := func() {
		codes := d.loadCodes()[0]
		var widened []reg.VecVirtual
		for i := 0; i < perWord(e); i += 2 {
			for part := range codes {
				widened = append(widened, d.pairs(codes[part], 0, part, i))
			}
		}
		store(widened...)
	}
	if e == quant.E4M3 {
		fp8 := newFP8Lookup(true).inRegisters()
		row = func() { store(fp8.pairs(Mem{Base: d.w[0]})) }
	}
	d.walk(row, func(scales [][]reg.VecVirtual) { store(scales[0]...) })
	end()
}

// fusedTile emits a fusedFunc. It borrows a tile's accumulators and pointers to the inputs.
func fusedTile(symbol string, s isa, e quant.Element, rows, panels int) {
	function(symbol, fusedSignature)
	t := &tile{tileShape: tileShape{isa: s, tileKind: tileKind{bf16: true}, rows: rows, panels: panels}}
	savedModes := setFlushModes()
	d := newDecoder(s, e, panels)
	if rows > 1 {
		t.xStride = Load(Param("xStride"), GP64())
	}
	t.startRows()
	if e != quant.E2M1 {
		t.storeSums()
	}
	row := func() {
		codes := d.loadCodes()
		for _, i := range t.order(perWord(e)) {
			if !s.dot || i%2 == 0 {
				t.addDecoded(d, codes, i)
			}
		}
		t.advanceInputs(perWord(e))
	}
	d.walk(row, func(scales [][]reg.VecVirtual) {
		t.addScaledBy(func(panel, part int) Op { return scales[panel][part] })
	})
	if e == quant.E2M1 {
		t.storeSums()
	}
	VLDMXCSR(savedModes)
	end()
}

// addDecoded adds the products of input i of a row of codes. With VDPBF16PS, it also adds those of input i+1.
func (t *tile) addDecoded(d *decoder, codes [][]reg.VecVirtual, i int) {
	x := make([]reg.VecVirtual, t.rows)
	weights := make([]reg.VecVirtual, t.panels*t.parts)
	add := func(r, n int) {
		p, part := n/t.parts, n%t.parts
		if n == 0 {
			x[r] = t.register()
			VBROADCASTSS(t.input(r, i), x[r])
		}
		if t.dot {
			if r == 0 {
				weights[n] = d.pairs(codes[p][part], p, part, i)
			}
			vdpbf16ps(weights[n], x[r], t.sums[r][p][part])
			return
		}
		if r == 0 {
			weights[n] = d.floats(codes[p][part], d.header[p][part], i)
		}
		VFMADD231PS(weights[n], x[r], t.sums[r][p][part])
	}
	// As in eachProduct, the inner loop runs over whichever are fewer.
	for k := range t.rows * len(weights) {
		if len(weights) < t.rows {
			add(k/len(weights), k%len(weights))
		} else {
			add(k%t.rows, k/t.rows)
		}
	}
}

// scaleColumns emits a kernel that applies an instruction to 16 columns and their 16 scales.
func scaleColumns(name string, instruction func(...Op)) {
	function(name, columnsSignature)
	dst := Mem{Base: Load(Param("dst"), GP64())}
	scales := Mem{Base: Load(Param("scales"), GP64())}
	rows := Load(Param("rows"), GP64())
	Label("row")
	for at := 0; at < 64; at += 32 {
		v := load(dst.Offset(at))
		instruction(scales.Offset(at), v, v)
		VMOVUPS(v, dst.Offset(at))
	}
	ADDQ(argument("stride"), dst.Base)
	DECQ(rows)
	JNZ(LabelRef("row"))
	end()
}
