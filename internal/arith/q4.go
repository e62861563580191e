package arith

import (
	"encoding/binary"
	"math"
)

// Q4Group is how many neighbouring weights of a row share a scale.
const Q4Group = 32

// Q4Row is one output's weights in Q4. Each is a code from -8 to 7, times its group's scale. The row holds
// an even number of groups: all their codes, stored plus eight, and then their scales in BF16.
type Q4Row []byte

func q4Groups(inputs int) int { return (inputs + 2*Q4Group - 1) / (2 * Q4Group) * 2 }

// Q4RowBytes returns the size of a row, which is padded to 16 bytes.
func Q4RowBytes(inputs int) int { return (q4Groups(inputs)*(Q4Group/2+2) + 15) &^ 15 }

// Q4Shift returns where code i lies in its 32-bit word. Neighbours are 16 bits apart, so that one mask
// yields a pair as tensor cores take it.
func Q4Shift(i int) int { return 4 * (i%8/2 + i%2*4) }

// Code returns that of an input.
func (r Q4Row) Code(i int) int32 {
	return int32(binary.LittleEndian.Uint32(r[i/8*4:])>>Q4Shift(i)&15) - 8
}

// Scales returns the part of the row that holds them.
func (r Q4Row) Scales(inputs int) []byte { return r[q4Groups(inputs)*Q4Group/2:] }

// Int8Floor stands in for the largest of a group of activations that are all zero.
const Int8Floor = 0x1p-100

// RoundInt8 turns up to a group of activations into whole multiples of the unit that it returns.
func RoundInt8(dst *[Q4Group]int8, x []float32) (unit float32) {
	top := float32(Int8Floor)
	for _, v := range x {
		top = max(top, v, -v)
	}
	*dst = [Q4Group]int8{}
	for i, v := range x {
		dst[i] = int8(math.RoundToEven(float64(v * (127 / top))))
	}
	return top / 127
}
