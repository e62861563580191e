//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

// The kernels also use F16C, which every processor with AVX2 and FMA has.
var hasAVX2 = cpu.X86.HasAVX2 && cpu.X86.HasFMA

var hasAVX512 = hasAVX2 && cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL

// The AVX512BF16 kernels also use VBMI and VBMI2, to convert FP8 and FP4 to BF16.
var hasAVX512BF16 = hasAVX512 && cpu.X86.HasAVX512BF16 && cpu.X86.HasAVX512VBMI && cpu.X86.HasAVX512VBMI2

// hasVNNI says that the AVX-512 instruction sets may use INT8 dot products. Skylake lacks them.
var hasVNNI = cpu.X86.HasAVX512VNNI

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

var codeTables = [...]*codeTable{AVX2: &codesAVX2, AVX512: &codesAVX512, AVX512BF16: &codesAVX512BF16}

var w4a8KernelsAVX512 = []w4a8Kernel{{8, w4a8x8AVX512}, {4, w4a8x4AVX2}, {1, w4a8x1AVX2}}

var w4a8Kernels = [...][]w4a8Kernel{AVX2: w4a8KernelsAVX512[1:], AVX512: w4a8KernelsAVX512,
	AVX512BF16: w4a8KernelsAVX512}
