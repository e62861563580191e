package graph

import (
	"encoding/binary"
	"math/rand/v2"

	"lathe/internal/arith"
)

// Randomize binds every weight to fixed random numbers of the given format. Matrices get either
// sign and magnitudes from 1/128 to 1/32; vectors, from 1/2 to 1.
func (p *Program) Randomize(format arith.Format) {
	for i, w := range p.Weights {
		// Each mask covers 64 bits' worth of numbers.
		masks := [...]randomBits{
			arith.BF16: {keep: 0x80ff_80ff_80ff_80ff, set: 0x3c00_3c00_3c00_3c00},
			arith.F16:  {keep: 0x87ff_87ff_87ff_87ff, set: 0x2000_2000_2000_2000},
			arith.F32:  {keep: 0x80ffffff_80ffffff, set: 0x3c000000_3c000000},
		}
		if len(w.Shape) == 1 {
			masks = [...]randomBits{
				arith.BF16: {keep: 0x007f_007f_007f_007f, set: 0x3f00_3f00_3f00_3f00},
				arith.F16:  {keep: 0x03ff_03ff_03ff_03ff, set: 0x3800_3800_3800_3800},
				arith.F32:  {keep: 0x007fffff_007fffff, set: 0x3f000000_3f000000},
			}
		}
		masks[format].seed = uint64(i)
		w.Format, w.Data = format, masks[format]
	}
}

// randomBits is an endless file. Each block has its own generator, so any part can be read alone.
type randomBits struct{ seed, keep, set uint64 }

func (r randomBits) ReadAt(dst []byte, offset int64) (int, error) {
	var block [4096]byte
	for n := 0; n < len(dst); {
		at := int(offset) + n
		source := rand.NewPCG(r.seed, uint64(at/len(block)))
		for i := 0; i < len(block); i += 8 {
			binary.LittleEndian.PutUint64(block[i:], source.Uint64()&r.keep|r.set)
		}
		n += copy(dst[n:], block[at%len(block):])
	}
	return len(dst), nil
}
