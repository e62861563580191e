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
	var products [2]float32
	var squares int32
	for w := range 4 {
		var word uint32
		for pair := 3; pair >= 0; pair-- { // which leaves each where arith.Q4Shift has it
			even, odd := x[8*w+2*pair], x[8*w+2*pair+1]
			low, high := min(int32(float32(even*factor)+8.5), 15), min(int32(float32(odd*factor)+8.5), 15)
			word, squares = word<<4|uint32(low)&15|uint32(high)&15<<16, squares+(low-8)*(low-8)+(high-8)*(high-8)
			products[0], products[1] = products[0]+float32(float32(low-8)*even), products[1]+float32(float32(high-8)*odd)
		}
		binary.LittleEndian.PutUint32(dst[4*w:], word)
	}
	return (products[0] + products[1]) / float32(max(squares, 1))
}
