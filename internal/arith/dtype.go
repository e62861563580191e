package arith

import (
	"encoding/binary"
	"math"
)

// DType is the element type of a tensor or of the KV cache. Elements are little-endian, and convert to float32 exactly.
// Package quant says how a quantized weight's elements and scales combine.
type DType uint8

// The dtypes. The KV cache is BF16, F32 or FP8.
const (
	BF16 DType = iota
	F16
	F32
	// FP8 is E4M3.
	FP8
	// U8 holds packed codes, which only their quantization scheme can decode.
	U8
	// E8M0 is the scale of MXFP4: the byte s means 2^(s-127).
	E8M0
)

// FP8Unit is the ratio of an FP8 number to the F16 number that has the same sign, exponent and fraction bits.
// Processors convert F16 to float32 at full speed, even subnormal numbers. So a matmul multiplies by the F16 number,
// and multiplies the weight's scale by FP8Unit to make up for it.
const FP8Unit = 256

// FloatDTypes lists the dtypes in which a checkpoint may hold numbers rather than packed codes or exponents.
var FloatDTypes = [...]DType{BF16, F16, F32, FP8}

// String returns the name that safetensors uses.
func (f DType) String() string {
	return [...]string{"BF16", "F16", "F32", "F8_E4M3", "U8", "F8_E8M0"}[f]
}

// Size returns the size of one element in bytes.
func (f DType) Size() int { return [...]int{BF16: 2, F16: 2, F32: 4, FP8: 1, U8: 1, E8M0: 1}[f] }

// Load returns element i of b. FP8's two NaN codes load as finite numbers, so weights that hold them are rejected when
// they are read.
func (f DType) Load(b []byte, i int) float32 {
	switch f {
	case BF16:
		return math.Float32frombits(uint32(binary.LittleEndian.Uint16(b[2*i:])) << 16)
	case F16:
		return widenF16(binary.LittleEndian.Uint16(b[2*i:]))
	case FP8:
		return widenF16(uint16(int8(b[i]))<<7&0xbf80) * FP8Unit
	case U8:
		return float32(b[i])
	case E8M0:
		return math.Float32frombits(max(uint32(b[i])<<23, 1<<22))
	default:
		return math.Float32frombits(binary.LittleEndian.Uint32(b[4*i:]))
	}
}

// Store sets element i of b, rounding to nearest even. It supports only the dtypes that Lathe rounds to.
func (f DType) Store(b []byte, i int, v float32) {
	switch f {
	case BF16:
		binary.LittleEndian.PutUint16(b[2*i:], RoundBF16(v))
	case F32:
		binary.LittleEndian.PutUint32(b[4*i:], math.Float32bits(v))
	case FP8:
		b[i] = RoundFP8(v)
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

// RoundFP8 returns the bits of the nearest E4M3 number, ties to even. A number out of range saturates. NaN becomes the
// largest number, because Load would not return a NaN code as NaN.
func RoundFP8(v float32) uint8 {
	bits := math.Float32bits(v) &^ (1 << 31)
	sign := uint8(math.Float32bits(v)>>24) & 0x80
	switch magnitude := math.Float32frombits(bits); {
	case bits > 0xff<<23:
		return 0x7e
	case magnitude >= 448:
		return sign | 0x7e
	case magnitude < 0x1p-6:
		// This addition rounds to the spacing of E4M3's subnormal numbers.
		return sign | uint8(math.Float32bits(magnitude+0x1p14))
	}
	return sign | uint8((bits+0x7ffff+bits>>20&1)>>20-(127-7)<<3)
}

func widenF16(h uint16) float32 {
	bits := uint32(h&0x8000)<<16 | uint32(h&0x7fff)<<13
	if h&0x7c00 == 0x7c00 {
		return math.Float32frombits(bits | 0x7f800000)
	}
	return math.Float32frombits(bits) * 0x1p112 // the difference of the exponent biases
}
