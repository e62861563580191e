// Package arith defines the arithmetic that every back end must reproduce bit for bit: the dtypes, fused multiply-add,
// exp, log, the activation functions and the order of summation.
//
// Go may fuse x*y+z on some processors and not on others. So wherever bits matter, a product that
// feeds a sum is either passed to FMA or rounded by an explicit conversion, which forbids fusing.
package arith

import "math"

// FMA returns a*b+c, rounded once.
func FMA(a, b, c float32) float32 {
	// a*b is exact in float64. Rounding the float64 sum again, to float32, goes wrong only if the first rounding landed
	// midway between two float32s. In that case the sum's low 28 bits are zero.
	sum := float64(a)*float64(b) + float64(c)
	if math.Float64bits(sum)<<36 != 0 {
		return float32(sum)
	}
	return roundOnce(float64(a)*float64(b), float64(c))
}

// roundOnce returns x+y rounded once to float32, given that their float64 sum ends in zero bits. It moves the float64
// sum one step towards the exact sum, so that a tie caused by the first rounding breaks in the right direction.
func roundOnce(x, y float64) float32 {
	sum := x + y
	part := sum - x
	switch lost := (x - (sum - part)) + (y - part); {
	case lost > 0:
		sum = math.Nextafter(sum, math.Inf(1))
	case lost < 0:
		sum = math.Nextafter(sum, math.Inf(-1))
	}
	return float32(sum)
}

// The constants of Exp, which the kernel generator shares.
const (
	ExpMin     = -87     // smaller arguments give zero, where the result would be subnormal
	ExpMax     = 88      // larger arguments are clamped to it
	ExpRounder = 3 << 22 // adding this rounds a float32 to an integer, which ends up in the low bits
	Ln2High    = 0x1.62e4p-1
	Ln2Low     = math.Ln2 - Ln2High
)

// ExpSeries is the Taylor series of exp, highest power first.
var ExpSeries = [...]float32{1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1}

// Exp returns e**x to within one unit in the last place, for x from ExpMin to ExpMax.
func Exp(x float32) float32 {
	switch {
	case x < ExpMin:
		return 0
	case x == 0:
		return 1
	case x > ExpMax:
		x = ExpMax
	}
	rounded := FMA(x, math.Log2E, ExpRounder)
	n := rounded - ExpRounder
	r := FMA(n, -Ln2Low, FMA(n, -Ln2High, x))
	p := ExpSeries[0]
	for _, c := range ExpSeries[1:] {
		p = FMA(p, r, c)
	}
	return float32(p * math.Float32frombits((math.Float32bits(rounded)+127)<<23))
}

// Log returns the natural logarithm of a positive x, with a relative error below 1e-10. It works
// in float64 because sampling noise needs the logarithm of numbers very close to one.
func Log(x float64) float64 { return logBy(logSeries[len(logSeries)-6:], x) }

// logSeries is the Taylor series of 2 atanh(s)/s in powers of s*s, highest power first.
var logSeries = [...]float64{2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2}

func logBy(series []float64, x float64) float64 {
	m, e := math.Frexp(x)
	if m < math.Sqrt2/2 {
		m, e = m+m, e-1
	}
	s := (m - 1) / (m + 1) // log m = 2 atanh s
	return math.FMA(float64(e), math.Ln2, polynomial(series, s*s)*s)
}

// SwiGLU returns SiLU(gate) * up.
func SwiGLU(gate, up float32) float32 {
	return float32(gate / (1 + Exp(-gate)) * up)
}

// SwiGLUWithAlpha returns gpt-oss's variant of SwiGLU.
func SwiGLUWithAlpha(gate, up, alpha float32) float32 {
	return float32(Sigmoid(gate, alpha, 1) * gate * (up + 1))
}

// Sigmoid returns outScale * sigmoid(x * inScale).
func Sigmoid(x, inScale, outScale float32) float32 {
	return outScale / (1 + Exp(-float32(x*inScale)))
}

// Softplus returns log(1 + e**x).
func Softplus(x float32) float32 {
	if !(x <= 20) {
		return x
	}
	return float32(Log(1 + float64(Exp(x))))
}

// ReLU returns x if x is above zero, and otherwise zero. It compiles to code without branches, which could be
// mispredicted.
func ReLU(x float32) float32 {
	bits := math.Float32bits(x)
	if bits > 0xff<<23 {
		bits = 0
	}
	return math.Float32frombits(bits)
}

// DescendingKey returns a sort key that orders larger numbers first. Both zeros have the same key, and NaN has the key
// of -Inf.
func DescendingKey(x float32) uint32 {
	if !(x > NegInf) {
		x = NegInf
	}
	bits := math.Float32bits(x + 0)
	return bits ^ uint32(int32(^bits)>>31)>>1
}

// FromDescendingKey is the inverse of DescendingKey.
func FromDescendingKey(key uint32) float32 {
	return math.Float32frombits(key ^ uint32(int32(^key)>>31)>>1)
}

// InverseRMS returns RMSNorm's factor for n numbers with the given sum of squares.
func InverseRMS(squares float32, n int, eps float32) float32 {
	return 1 / float32(math.Sqrt(float64(squares/float32(n)+eps)))
}

// Rotate applies RoPE to the pair (x, y).
func Rotate(x, y, cos, sin float32) (float32, float32) {
	return FMA(x, cos, -(y * sin)), FMA(y, cos, x*sin)
}

// Blend returns x*a + y*b.
func Blend(x, a, y, b float32) float32 {
	return FMA(y, b, x*a)
}

// SplitMix returns output number i of the SplitMix64 generator with the given seed.
func SplitMix(seed, i uint64) uint64 {
	x := seed + (i+1)*0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
