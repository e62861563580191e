//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

// The kernels also use F16C, which every processor with both of these has.
var hasAVX2 = cpu.X86.HasAVX2 && cpu.X86.HasFMA

var hasAVX512 = hasAVX2 && cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL

// VBMI turns FP8 into BF16 by table.
var hasAVX512BF16 = hasAVX512 && cpu.X86.HasAVX512BF16 && cpu.X86.HasAVX512VBMI

func supported() []ISA {
	switch {
	case hasAVX512BF16:
		return []ISA{AVX512BF16, AVX512, AVX2}
	case hasAVX512:
		return []ISA{AVX512, AVX2}
	case hasAVX2:
		return []ISA{AVX2}
	}
	return nil
}

var tiles = [...]*tileTable{AVX2: &tilesAVX2, AVX512: &tilesAVX512, AVX512BF16: &tilesAVX512BF16}

var q4KernelsAVX512 = []q4Kernel{{8, q4x8AVX512}, {4, q4x4AVX2}, {1, q4x1AVX2}}

var q4Kernels = [...][]q4Kernel{AVX2: q4KernelsAVX512[1:], AVX512: q4KernelsAVX512, AVX512BF16: q4KernelsAVX512}
