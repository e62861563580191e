package sample

import "lathe/internal/arith"

// noise is the Gumbel noise of one position of one reply, as a function of the token.
type noise uint64

// A token whose score is this far below the best can never win: noise lies between -3.7 and 36.8.
const hopeless = -41

func newNoise(seed uint64, choice uint32, position int) noise {
	return noise(noise(noise(seed).bits(uint64(choice))).bits(uint64(position)))
}

// bits returns output number i of the SplitMix64 generator that n seeds.
func (n noise) bits(i uint64) uint64 {
	x := uint64(n) + (i+1)*0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// gumbel turns uniform bits into standard Gumbel noise.
func gumbel(uniform uint64) float32 {
	u := float64(uniform>>11|1) * 0x1p-53
	return float32(-arith.Log(-arith.Log(u)))
}

// All but one draw in 256 are below rareBits, and give noise below commonNoise.
const (
	rareBits    = 0xff << 56
	commonNoise = 5.55
)
