package sample

import "lathe/internal/arith"

// noise is the Gumbel noise of one position of one reply, as a function of the token.
type noise uint64

// A token whose score is this far below the best can never win: noise lies between leastNoise and 36.8.
const hopeless, leastNoise = -41, -3.7

func newNoise(seed uint64, choice uint32, position int) noise {
	return noise(noise(noise(seed).bits(uint64(choice))).bits(uint64(position)))
}

func (n noise) bits(i uint64) uint64 { return arith.SplitMix(uint64(n), i) }

// gumbel turns uniform bits into standard Gumbel noise.
func gumbel(uniform uint64) float32 {
	u := float64(uniform>>11|1) * 0x1p-53
	return float32(-arith.Log(-arith.Log(u)))
}

// All but one draw in 256 are below RareBits, and give noise below CommonNoise.
const (
	RareBits    = 0xff << 56
	CommonNoise = 5.55
)
