package sample

import "lathe/internal/arith"

// noise is the source of Gumbel noise for one position of one reply. It is a counter-based generator, and the counter
// is the token id.
type noise uint64

const (
	// minNoise is a lower bound on the noise. The upper bound is 36.8.
	minNoise = -3.7
	// MinWinningScore follows from those bounds. The likeliest token scores zero, so a token with a lower score than
	// this can never beat it.
	MinWinningScore = -41
)

// Uniform bits below RareBits, which is 255 draws in 256, give noise below CommonNoise. Samplers use this bound to rule
// out most tokens without computing a logarithm.
const (
	RareBits    = 0xff << 56
	CommonNoise = 5.55
)

func newNoise(seed uint64, choice uint32, position int) noise {
	ofReply := noise(noise(seed).bits(uint64(choice)))
	return noise(ofReply.bits(uint64(position)))
}

// bits returns 64 uniform bits for a counter.
func (n noise) bits(counter uint64) uint64 { return arith.SplitMix(uint64(n), counter) }

// gumbel turns uniform bits into standard Gumbel noise.
func gumbel(uniform uint64) float32 {
	u := float64(uniform>>11|1) * 0x1p-53 // strictly between 0 and 1
	return float32(-arith.Log(-arith.Log(u)))
}
