package graph

import (
	"encoding/binary"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// These masks turn 64 random bits into numbers of each dtype. A matrix gets either sign and magnitudes from 1/128 to
// 1/32. A vector gets values from 1/2 to 1.
var (
	matrixMasks = [...]Random{
		arith.BF16: {Keep: 0x80ff_80ff_80ff_80ff, Set: 0x3c00_3c00_3c00_3c00},
		arith.F16:  {Keep: 0x87ff_87ff_87ff_87ff, Set: 0x2000_2000_2000_2000},
		arith.F32:  {Keep: 0x80ffffff_80ffffff, Set: 0x3c000000_3c000000},
	}
	vectorMasks = [...]Random{
		arith.BF16: {Keep: 0x007f_007f_007f_007f, Set: 0x3f00_3f00_3f00_3f00},
		arith.F16:  {Keep: 0x03ff_03ff_03ff_03ff, Set: 0x3800_3800_3800_3800},
		arith.F32:  {Keep: 0x007fffff_007fffff, Set: 0x3f000000_3f000000},
	}
)

// Randomize binds every weight to unquantized random numbers of the given dtype. They are the same in every run.
func (p *Program) Randomize(dtype arith.DType) {
	for i, w := range p.Weights {
		r := matrixMasks[dtype]
		if len(w.Shape) == 1 {
			r = vectorMasks[dtype]
		}
		r.Seed = uint64(i)
		w.SetDType(dtype)
		w.bindRandom(r)
	}
}

// scaleExponents gives random weights of each element type about the magnitudes of matrixMasks.
var scaleExponents = [...]int{quant.E4M3: -3, quant.UInt4: -9, quant.UInt8: -13, quant.E2M1: -9}

// RandomizeQuantized replaces a matrix that Randomize has bound by random codes, scales and zero points. The scheme
// must have the layout SeparateScales.
func (w *Weight) RandomizeQuantized(s quant.Scheme) {
	const everyByte = 0x01010101_01010101
	seed := w.Random.Seed
	w.SetScheme(s)
	w.bindRandom(Random{Seed: seed, Keep: everyByte * uint64(s.Element.RandomMask())})
	exponent := scaleExponents[s.Element]
	if w.GlobalScales != nil {
		if s.Global == quant.GlobalDivisor {
			exponent = -exponent - 2
		}
		w.GlobalScales.bindRandom(randomScales(arith.F32, exponent, seed+1<<32))
		exponent = -2
	}
	w.Scales.bindRandom(randomScales(s.ScaleType, exponent, ^seed))
	if w.ZeroPoints != nil { // they are a little above the middle code
		middle := uint64(1) << (s.Element.Bits() - 1)
		w.ZeroPoints.bindRandom(Random{Seed: seed + 2<<32, Keep: everyByte * (middle/4 - 1), Set: everyByte * middle})
	}
}

// randomScales returns positive numbers from about 2^exponent to four times that.
func randomScales(dtype arith.DType, exponent int, seed uint64) Random {
	format := map[arith.DType]struct{ bias, fractionBits int }{arith.BF16: {127, 7}, arith.F16: {15, 10},
		arith.F32: {127, 23}, arith.FP8: {7, 3}, arith.E8M0: {127, 0}}[dtype]
	r := Random{Seed: seed}
	for shift := 0; shift < 64; shift += 8 * dtype.Size() {
		r.Keep |= (2<<format.fractionBits - 1) << shift
		r.Set |= uint64((exponent+format.bias)&^1) << format.fractionBits << shift
	}
	return r
}

func (w *Weight) bindRandom(r Random) {
	w.Data = r
	w.Random = &r
}

// Random is an endless file of random numbers. Its 64-bit word number i is SplitMix(Seed, i)&Keep | Set.
type Random struct{ Seed, Keep, Set uint64 }

// ReadAt implements io.ReaderAt.
func (r Random) ReadAt(dst []byte, offset int64) (int, error) {
	var block [512]byte
	for n := 0; n < len(dst); {
		at := int(offset) + n
		for i := 0; i < len(block); i += 8 {
			binary.LittleEndian.PutUint64(block[i:], arith.SplitMix(r.Seed, uint64((at+i)/8))&r.Keep|r.Set)
		}
		n += copy(dst[n:], block[at%8:])
	}
	return len(dst), nil
}
