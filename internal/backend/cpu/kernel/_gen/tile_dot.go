package main

import (
	"encoding/binary"
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"lathe/internal/arith"
)

// dotProducts adds the products of n BF16 inputs with VDPBF16PS, a pair at a time.
func (t *tile) dotProducts(n int) {
	if t.fp8 != nil && n >= 4 {
		t.dotFP8(n)
		return
	}
	if t.staged() {
		t.stageBF16(n)
	}
	for i := 0; i < n; i += 2 {
		x := make([]reg.VecVirtual, t.rows)
		weights := make([]reg.VecVirtual, t.panels)
		t.eachProduct(func(r, p int) {
			if r == 0 {
				weights[p] = t.loadPairs(p, i, n == 1)
			}
			if p == 0 {
				x[r] = ZMM()
				VPBROADCASTD(t.input(r, i), x[r])
				if n == 1 {
					VPANDD(splatBits(0x0000ffff), x[r], x[r])
				}
			}
			vdpbf16ps(weights[p], x[r], t.sums[r][p][0])
		})
	}
}

// dotFP8 is dotProducts for a tile that has enough registers to convert FP8 weights without the staging buffer.
func (t *tile) dotFP8(n int) {
	const keptRows = 3 // with more rows, there are no registers to keep their inputs from one panel to the next
	for i := 0; i < n; i += 4 {
		x := make([]reg.VecVirtual, 2*t.rows)
		for p := range t.panels {
			t.prefetch(t.weights(p, i))
			first, second := t.fp8.pairs(t.weights(p, i))
			for k := range x {
				pair, r := k/t.rows, k%t.rows
				if p == 0 || t.rows > keptRows {
					x[k] = ZMM()
					VPBROADCASTD(t.input(r, i+2*pair), x[k])
				}
				vdpbf16ps([]reg.VecVirtual{first, second}[pair], x[k], t.sums[r][p][0])
			}
		}
	}
}

// loadPairs loads a panel's weights for inputs i and i+1. If input i is the last, the other half of the pair is
// undefined, and may be NaN. That half's weight is then replaced by -0 and its input by 0, which changes no sum.
func (t *tile) loadPairs(panel, i int, last bool) reg.VecVirtual {
	from := t.weights(panel, i)
	if t.staged() {
		from = t.stagedBF16(panel, i)
	} else {
		t.prefetch(from)
	}
	v := t.load(from)
	if last {
		VPANDD(splatBits(0x0000ffff), v, v)
		VPORD(splatBits(0x80000000), v, v)
	}
	return v
}

// stageBF16 converts the FP8 weights of n inputs to BF16 in the staging buffer, four inputs at a time.
func (t *tile) stageBF16(n int) {
	fp8 := t.fp8
	if fp8 == nil {
		fp8 = newFP8Lookup(t.scaled)
	}
	for i := 0; i < n; i += 4 {
		for p := range t.panels {
			t.prefetch(t.weights(p, i))
			var codes Op = t.weights(p, i)
			if n < 4 {
				codes = ZMM()
				VBROADCASTI64X4(t.weights(p, i), codes)
			}
			first, second := fp8.pairs(codes)
			VMOVDQA64(first, t.stagedBF16(p, i))
			VMOVDQA64(second, t.stagedBF16(p, i+2))
		}
	}
}

// An fp8Lookup converts FP8 to BF16. Two tables give the low and the high byte for each of the 128 magnitudes.
type fp8Lookup struct {
	firstLow, firstHigh, order   reg.VecVirtual
	secondLow, secondHigh, signs Op
}

// newFP8Lookup loads the three constants that must be in registers.
func newFP8Lookup(scaled bool) *fp8Lookup {
	low, high := fp8Tables(scaled)
	return &fp8Lookup{firstLow: avx512.load(low[0]), firstHigh: avx512.load(high[0]),
		order:     avx512.load(table("unpackOrder", littleEndian[uint64](0, 4, 1, 5, 2, 6, 3, 7)...)),
		secondLow: low[1], secondHigh: high[1], signs: splatBits(0x80808080)}
}

// inRegisters loads the other three constants too, and returns l.
func (l *fp8Lookup) inRegisters() *fp8Lookup {
	l.secondLow = avx512.load(l.secondLow)
	l.secondHigh = avx512.load(l.secondHigh)
	l.signs = avx512.load(l.signs)
	return l
}

// pairs converts a panel's weights for two pairs of inputs.
func (l *fp8Lookup) pairs(from Op) (first, second reg.VecVirtual) {
	codes, low, high := ZMM(), ZMM(), ZMM()
	// The unpack instructions work within each 16 bytes. So first give each 16 bytes eight codes of the first pair of
	// inputs, and eight of the second pair.
	VPERMQ(from, l.order, codes)
	VMOVDQA64(codes, low)
	VMOVDQA64(codes, high)
	VPERMI2B(l.secondLow, l.firstLow, low)
	VPERMI2B(l.secondHigh, l.firstHigh, high)
	VPTERNLOGD(Imm(orMasked), l.signs, codes, high)
	VPUNPCKLBW(high, low, codes)
	VPUNPCKHBW(high, low, high)
	return codes, high
}

func (t *tile) stagedBF16(panel, i int) Mem {
	return Mem{Base: t.staging, Disp: (i/2*t.panels + panel) * 64}
}

// fp8Tables returns the tables of low and high bytes, each in two halves. For scaled weights, the entries are divided
// by arith.FP8Unit, which the scales make up for.
func fp8Tables(scaled bool) (low, high [2]Mem) {
	for half := range 2 {
		var lows, highs []byte
		for code := range 64 {
			v := arith.FP8.Load([]byte{byte(64*half + code)}, 0)
			if scaled {
				v /= arith.FP8Unit
			}
			bits := arith.RoundBF16(v) // which is exact
			lows = append(lows, byte(bits))
			highs = append(highs, byte(bits>>8))
		}
		name := fmt.Sprintf("fp8Scaled%tHalf%d", scaled, half)
		low[half] = table(name+"Low", lows...)
		high[half] = table(name+"High", highs...)
	}
	return low, high
}

func littleEndian[T uint16 | uint32 | uint64](values ...T) []byte {
	bytes, err := binary.Append(nil, binary.LittleEndian, values)
	if err != nil {
		panic(err)
	}
	return bytes
}
