package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"lathe/internal/arith"
)

// With AVX-512 a panel's row, and the 16 lanes of a sum, are one register. Only the kernels that gain
// by it have this form. Every instruction here has an EVEX encoding, since avo may choose any of the 32 registers.

// isa is what a kernel is emitted for.
type isa struct {
	name string
	// parts is how many registers hold 16 numbers.
	parts    int
	register func() reg.VecVirtual
}

var avx2, avx512 = isa{"AVX2", 2, YMM}, isa{"AVX512", 1, ZMM}

func (s isa) wide() bool { return s.parts == 1 }

func (s isa) load(m Mem) reg.VecVirtual {
	v := s.register()
	VMOVUPS(m, v)
	return v
}

// shapes lists the rows and panels of each tile.
func (s isa) shapes() (all [][2]int) {
	for rows := 1; rows <= 12; rows++ {
		for _, panels := range []int{1, 2, 4} {
			if rows*panels <= 6 || s.wide() && rows*panels <= 24 {
				all = append(all, [2]int{rows, panels})
			}
		}
	}
	return all
}

// beginWide loads what widenWide needs.
func (t *tile) beginWide() {
	const none = 0x80
	var order []byte
	switch t.format {
	case arith.BF16: // the low half of each word for eight outputs, and then the high
		for j := range byte(16) {
			order = append(order, none, none, j%4*4+j/8*2, j%4*4+j/8*2+1)
		}
	case arith.FP8: // each byte to the top of 16 bits
		for j := range byte(16) {
			order = append(order, none, j%8*2+j/8)
		}
		t.mask = t.load(splatBits(f16Mask))
	default:
		return
	}
	t.order = t.load(table(fmt.Sprint("order", t.format), order...))
}

func (t *tile) widenWide(row Mem) reg.VecVirtual {
	v := ZMM()
	switch t.format {
	case arith.BF16:
		VBROADCASTI64X4(row, v)
		VPSHUFB(t.order, v, v)
	case arith.F16:
		VCVTPH2PS(row, v)
	case arith.FP8:
		VBROADCASTI32X4(row, v.AsY())
		VPSHUFB(t.order.AsY(), v.AsY(), v.AsY())
		VPSRAW(Imm(1), v.AsY(), v.AsY())
		VPANDD(t.mask.AsY(), v.AsY(), v.AsY())
		VCVTPH2PS(v.AsY(), v)
	case arith.F32:
		VMOVUPS(row, v)
	}
	return v
}
