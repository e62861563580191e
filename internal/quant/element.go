package quant

import "lathe/internal/arith"

// Element is the type of a quantized weight's code.
type Element uint8

// The element types. The zero Element means that a weight is not quantized.
const (
	E4M3 Element = iota + 1
	UInt4
	UInt8
	// E2M1 is the 4-bit float of NVFP4 and MXFP4.
	E2M1
)

var elements = [...]struct {
	name    string
	bits    int
	storage arith.DType
	// A matmul divides each code by unit and multiplies the scale by it. See arith.FP8Unit.
	unit float32
	// randomMask keeps the bits of a random byte that give small, finite codes.
	randomMask byte
}{
	E4M3:  {name: "FP8", bits: 8, storage: arith.FP8, unit: arith.FP8Unit, randomMask: 0x9f},
	UInt4: {name: "INT4", bits: 4, storage: arith.U8, unit: 1, randomMask: 0xff},
	UInt8: {name: "INT8", bits: 8, storage: arith.U8, unit: 1, randomMask: 0xff},
	E2M1:  {name: "FP4", bits: 4, storage: arith.U8, unit: 1, randomMask: 0xff},
}

func (e Element) String() string { return elements[e].name }

// Bits returns the size of one code.
func (e Element) Bits() int { return elements[e].bits }

// DType returns the dtype of a tensor of codes. Codes other than FP8's are held in arith.U8.
func (e Element) DType() arith.DType { return elements[e].storage }

// RandomMask returns the bits to keep of a random byte, so that it holds small, finite codes.
func (e Element) RandomMask() byte { return elements[e].randomMask }

// e2m1Magnitudes is indexed by a code's low three bits. The fourth bit is the sign.
var e2m1Magnitudes = [8]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6}

// Load returns the value of code i. A byte's low four bits come before its high four.
func (e Element) Load(codes []byte, i int) float32 {
	switch e {
	case E4M3:
		return arith.FP8.Load(codes, i)
	case UInt8:
		return float32(codes[i])
	}
	code := codes[i/2] >> (i % 2 * 4) & 15
	switch {
	case e == UInt4:
		return float32(code)
	case code >= 8:
		return -e2m1Magnitudes[code-8]
	}
	return e2m1Magnitudes[code]
}
