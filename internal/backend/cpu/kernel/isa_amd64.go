//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

// The kernels also use F16C, which every processor with both of these has.
var hasAVX2 = cpu.X86.HasAVX2 && cpu.X86.HasFMA

var hasAVX512 = hasAVX2 && cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL

func supported() []ISA {
	switch {
	case hasAVX512:
		return []ISA{AVX512, AVX2}
	case hasAVX2:
		return []ISA{AVX2}
	}
	return nil
}

var tiles = [...]*tileTable{AVX2: &tilesAVX2, AVX512: &tilesAVX512}

var q4Kernels = [...][]q4Kernel{
	AVX2:   {{4, q4x4AVX2}, {1, q4x1AVX2}},
	AVX512: {{8, q4x8AVX512}, {4, q4x4AVX2}, {1, q4x1AVX2}},
}

// addExps is not a table, since a call through one would make lanes escape.
func (isa ISA) addExps(dst, x []float32, shift, scale float32, lanes *[Width]float32) {
	if isa == AVX512 {
		addExpsAVX512(dst, x, shift, scale, lanes)
	} else {
		addExpsAVX2(dst, x, shift, scale, lanes)
	}
}
