package kernel

import (
	"fmt"
	"strings"
)

// wgmmaWidths are the values of N for which wgmma.cuh has the instruction.
var wgmmaWidths = []int{8, 64, 96, 112, 128, 160, 192, 256}

// wgmmaHeader returns wgmma.cuh. It is generated because inline PTX must name each of up to 128 accumulators.
//
// The header defines wgmma<TRANSPOSE_B>(d, a, b, accumulate), which starts d[64×N] = a[64×16] * b[N×16]ᵀ on BF16
// operands, and adds the old d if accumulate is true. Warp w of the warpgroup has rows 16w to 16w+15 of d, as N/8
// fragments of mma's c. b is a matrix descriptor. a is a descriptor too, or the warp's rows as a fragment of mma's a.
func wgmmaHeader() string {
	var h strings.Builder
	h.WriteString("#pragma once\n#include \"ptx.cuh\"\n")
	for _, n := range wgmmaWidths {
		var places, accumulators []string
		for i := range n / 2 {
			places = append(places, fmt.Sprintf("%%%d", i))
			accumulators = append(accumulators, fmt.Sprintf(`"+f"(d[%d])`, i))
		}
		// The operands that follow the accumulators are b, accumulate, TRANSPOSE_B and then a.
		next := n / 2
		declare := func(parameter, operands, place, transposeA string) {
			fmt.Fprintf(&h, "template <bool TRANSPOSE_B = false>\n"+
				"DEVICE void wgmma(float (&d)[%d], %s, u64 b, bool accumulate) {\n", n/2, parameter)
			fmt.Fprintf(&h, `  asm volatile("{.reg .pred p; setp.ne.b32 p, %%%d, 0; `+
				`wgmma.mma_async.sync.aligned.m64n%dk16.f32.bf16.bf16 {%s}, %s, %%%d, p, 1, 1, %s%%%d;}"`+"\n",
				next+1, n, strings.Join(places, ", "), place, next, transposeA, next+2)
			fmt.Fprintf(&h, `    : %s : "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSE_B)), %s);`+"\n}\n",
				strings.Join(accumulators, ", "), operands)
		}
		declare("u64 a", `"l"(a)`, fmt.Sprintf("%%%d", next+3), "0, ")
		declare("const u32 (&a)[4]", `"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])`,
			fmt.Sprintf("{%%%d, %%%d, %%%d, %%%d}", next+3, next+4, next+5, next+6), "")
	}
	return h.String()
}
