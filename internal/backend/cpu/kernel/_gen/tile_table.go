package main

import (
	"fmt"
	"strings"

	"lathe/internal/arith"
)

// These constants must match package kernel's tile.go.
const (
	tileSignature = "func(dst *float32, dstStride, dstPanelStride int, x *float32, xStride int, " +
		"w *byte, panels *int32, panelStride, tiles int, " +
		"pages *int32, pageStride, perPage, inputs, ahead, drift int, scaled bool) (exact bool)"
	driftInputs = 4
)

// A tileKind is the dtype of a tile's weights, and whether its inputs are BF16.
type tileKind struct {
	constant string // the name of the kind's constant in package kernel
	dtype    arith.DType
	scaled   bool // true for FP8 weights, and false for an FP8 KV cache
	bf16     bool
}

var tileKinds = []tileKind{
	{constant: "fp32ByBF16", dtype: arith.BF16},
	{constant: "fp32ByF16", dtype: arith.F16},
	{constant: "fp32ByF32", dtype: arith.F32},
	{constant: "fp32ByScaledFP8", dtype: arith.FP8, scaled: true},
	{constant: "bf16ByBF16", dtype: arith.BF16, bf16: true},
	{constant: "bf16ByScaledFP8", dtype: arith.FP8, scaled: true, bf16: true},
	{constant: "bf16ByFP8", dtype: arith.FP8, bf16: true},
}

// mayScale reports whether the tile's argument "scaled" says if each block of weights is followed by scales. That is so
// for BF16, to which quantized weights are widened. Separate kinds for them would add a quarter to the assembly.
func (k tileKind) mayScale() bool { return k.dtype == arith.BF16 }

// paired reports whether a panel's row holds two inputs.
func (k tileKind) paired() bool { return k.dtype == arith.BF16 || k.dtype == arith.FP8 }

// rowOf returns the offset in a panel of the row that holds input i.
func (k tileKind) rowOf(i int) int {
	if k.paired() {
		i &^= 1
	}
	return i * 16 * k.dtype.Size()
}

// bytesOf returns the size of n inputs' weights in a panel.
func (k tileKind) bytesOf(n int) int {
	if k.paired() {
		n += n & 1
	}
	return k.rowOf(n)
}

// order returns the order in which n inputs are added. With BF16 inputs, the second of each pair goes first.
func (k tileKind) order(n int) (inputs []int) {
	for i := range n {
		if k.bf16 && n > 1 {
			i ^= 1
		}
		inputs = append(inputs, i)
	}
	return inputs
}

// unrolls returns how many inputs each of a tile's loops takes in one iteration: first the main loop, and then the
// loops for the remainder.
func (k tileKind) unrolls(main int) []int {
	if k.paired() {
		return []int{main, 2, 1}
	}
	return []int{main, 1}
}

// A tileShape identifies one assembly function.
type tileShape struct {
	isa
	tileKind
	rows, panels int
}

func (t tileShape) symbol() string {
	return fmt.Sprintf("%s_%dx%d%s", t.constant, t.rows, t.panels, t.name)
}

// panelCounts lists the numbers of panels that a tile with the given number of rows may have.
func (s isa) panelCounts(rows int) (counts []int) {
	for _, panels := range []int{1, 2, 4} {
		if rows*panels <= 6 || s.wide() && rows*panels <= 24 {
			counts = append(counts, panels)
		}
	}
	return counts
}

// tileTable emits every tile of an instruction set, and returns the Go source of a table of them.
func tileTable(s isa, emit func(tileShape)) []byte {
	const maxRows = 12
	src := fmt.Appendf(nil, "\nvar tiles%s = tileTable{\n", s.name)
	for _, kind := range tileKinds {
		if s.dot && !kind.bf16 {
			src = fmt.Appendf(src, "\t%s: tiles%s[%[1]s],\n", kind.constant, avx512.name)
			continue
		}
		src = fmt.Appendf(src, "\t%s: {\n", kind.constant)
		for rows := 1; rows <= maxRows && s.panelCounts(rows) != nil; rows++ {
			var entries []string
			for _, panels := range s.panelCounts(rows) {
				shape := tileShape{s, kind, rows, panels}
				emit(shape)
				entries = append(entries, fmt.Sprintf("%d: %s", panels, shape.symbol()))
			}
			src = fmt.Appendf(src, "\t\t%d: {%s},\n", rows, strings.Join(entries, ", "))
		}
		src = append(src, "\t},\n"...)
	}
	return append(src, "}\n"...)
}
