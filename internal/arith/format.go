package arith

import (
	"encoding/binary"
	"math"
)

// Format is a way to store a number, little-endian. Each widens to float32 without rounding.
type Format uint8

// The formats of weights. The attention cache is BF16 or F32.
const (
	BF16 Format = iota
	F16
	F32
)

// Formats lists every format.
var Formats = [...]Format{BF16, F16, F32}

// String returns the name that safetensors uses.
func (f Format) String() string { return [...]string{"BF16", "F16", "F32"}[f] }

// Size returns the bytes that one number takes.
func (f Format) Size() int {
	if f == F32 {
		return 4
	}
	return 2
}

// Load returns number i of b.
func (f Format) Load(b []byte, i int) float32 {
	switch f {
	case BF16:
		return math.Float32frombits(uint32(binary.LittleEndian.Uint16(b[2*i:])) << 16)
	case F16:
		return widenF16(binary.LittleEndian.Uint16(b[2*i:]))
	default:
		return math.Float32frombits(binary.LittleEndian.Uint32(b[4*i:]))
	}
}

// Store sets number i of b, rounding to nearest even. Nothing is ever rounded to F16.
func (f Format) Store(b []byte, i int, v float32) {
	switch f {
	case BF16:
		binary.LittleEndian.PutUint16(b[2*i:], RoundBF16(v))
	case F32:
		binary.LittleEndian.PutUint32(b[4*i:], math.Float32bits(v))
	default:
		panic("arith: cannot store " + f.String())
	}
}

// RoundBF16 returns the bits of the nearest BF16, ties to even.
func RoundBF16(v float32) uint16 {
	bits := math.Float32bits(v)
	if bits<<1 > 0xff<<24 {
		return 0x7fc0 // the carry below could turn a NaN into a number
	}
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

func widenF16(h uint16) float32 {
	bits := uint32(h&0x8000)<<16 | uint32(h&0x7fff)<<13
	if h&0x7c00 == 0x7c00 {
		return math.Float32frombits(bits | 0x7f800000)
	}
	return math.Float32frombits(bits) * 0x1p112 // the difference of the exponent biases
}
