package kernel

import (
	"encoding/binary"

	"lathe/internal/arith"
)

// packedInputs is how many inputs of a panel packSIMD takes at a time.
const packedInputs = 8

// Pack fills the panels from a row-major matrix of the same size and format, which is not FP8.
func (isa ISA) Pack(p Panels, src []byte) {
	if p.Format == arith.Q4 {
		p.packQ4(src)
		return
	}
	row := p.Inputs * p.Format.Size()
	for at := 0; at < len(p.Data); at += Width * row {
		dst, src := p.Data[at:][:Width*row], src[at:][:Width*row]
		switch p.Format {
		case arith.BF16:
			isa.packHalves(dst, src, Width/2*row, row)
		case arith.F16:
			isa.packHalves(dst, src, row, 2*row)
		default:
			for j := range Width {
				packWords(dst[4*j:], src[j*row:][:row])
			}
		}
	}
}

// packHalves packs a panel of 16-bit numbers. Lane 2j has the row that starts at j*pair, and the next lane the
// row that starts odd bytes later.
func (isa ISA) packHalves(dst, src []byte, odd, pair int) {
	inputs := len(dst) / (2 * Width)
	done := isa.head(inputs)
	if done > 0 {
		packSIMD(&dst[0], &src[0], odd, pair, done/packedInputs)
	}
	for lane := range Width {
		row := src[lane/2*pair+lane%2*odd:]
		for i := done; i < inputs; i++ {
			binary.LittleEndian.PutUint16(dst[2*(i*Width+lane):], binary.LittleEndian.Uint16(row[2*i:]))
		}
	}
}

// PackFP8 is Pack for FP8. scales returns those of an output's blocks.
func (p Panels) PackFP8(src []byte, scales func(output int) []float32) {
	for word := range p.Len() * Width / 4 {
		dst, lane := p.Data[word/4*p.PanelBytes():], word%4*4
		low := word/4*Width + lane/2
		outputs := [4]int{low, low + 8, low + 1, low + 9} // of the word's four lanes
		for first := 0; first < p.Inputs; first += p.Block {
			n := min(p.Block, p.Inputs-first)
			row := func(i int) []byte { return src[outputs[i]*p.Inputs+first:][:n] }
			a, b, c, d := row(0), row(1), row(2), row(3)
			for i := range a {
				binary.LittleEndian.PutUint32(dst[i*Width+lane:], uint32(a[i])|uint32(b[i])<<8|uint32(c[i])<<16|uint32(d[i])<<24)
			}
			for _, output := range outputs {
				arith.F32.Store(dst[n*Width:], output%Width, scales(output)[first/p.Block]*arith.FP8Unit)
			}
			dst = dst[n*Width+scaleBytes:]
		}
	}
}

func packWords(dst, src []byte) {
	for i := 0; i < len(src); i += 4 {
		binary.LittleEndian.PutUint32(dst[i*Width:], binary.LittleEndian.Uint32(src[i:]))
	}
}
