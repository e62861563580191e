package quant

import (
	"encoding/binary"
	"math"

	"lathe/internal/arith"
)

// roundRow takes weights that are padded with zeros to whole groups.
func roundRow(dst arith.Q4Row, row []float32, inputs int) {
	scales := dst.Scales(inputs)
	for g := range len(row) / arith.Q4Group {
		arith.BF16.Store(scales, g, roundGroup((*[16]byte)(dst[16*g:]), (*[arith.Q4Group]float32)(row[g*arith.Q4Group:])))
	}
}

// roundGroup gives the largest weight the code -8, which has no positive twin. It returns the scale that
// fits the codes best.
func roundGroup(dst *[16]byte, x *[arith.Q4Group]float32) float32 {
	var largest uint32 // its size, and then its sign
	for _, v := range x {
		bits := math.Float32bits(v)
		largest = max(largest, bits<<1|bits>>31)
	}
	factor := -8 / math.Float32frombits(largest>>1|largest<<31)
	if !(math.Abs(float64(factor)) < 1e30) {
		factor = 0
	}
	var products, squares float32
	for w := range 4 {
		var word uint32
		for i, v := range (*[8]float32)(x[8*w:]) {
			code := min(uint32(int32(float32(v*factor)+8.5)), 15)
			level := float32(int32(code) - 8)
			word, products, squares = word|code<<arith.Q4Shift(i), products+float32(level*v), squares+float32(level*level)
		}
		binary.LittleEndian.PutUint32(dst[4*w:], word)
	}
	return products / max(squares, 1)
}
