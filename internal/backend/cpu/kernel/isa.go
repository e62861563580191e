// Package kernel holds the CPU's inner loops. Each kernel is generated assembly, and has a twin in plain Go that gives
// the same bits.
//
// Every matmul (GEMM) runs on panels. A panel holds the weights of 16 outputs. Each output is one chain of fused
// multiply-adds over the inputs: arith.Dot for FP32 inputs, and arith.DotBF16 for BF16 inputs. A vector register's
// lanes hold different outputs, so the tile shape, the thread count and the register width cannot change a result.
//
// Each architecture defines supported, tiles, codeTables, w4a8Kernels and the kernels whose names end in SIMD.
package kernel

import (
	"slices"
	"sync"
)

//go:generate -command gen go run -C _gen . -pkg kernel
//go:generate gen -out ../kernels_amd64.s -stubs ../kernels_amd64.go -tiles ../tiles_amd64.go -neon ../kernels_arm64

// ISA is an instruction set. Its methods are the kernels.
type ISA uint8

// The instruction sets.
const (
	Plain ISA = iota
	AVX2
	// AVX512 has its own matmuls and exponentials, and uses AVX2's kernels for the rest.
	AVX512
	// AVX512BF16 is AVX512, except that it multiplies BF16 inputs with the dot product instruction VDPBF16PS.
	AVX512BF16
	NEON
)

func (isa ISA) String() string {
	return [...]string{"plain Go", "AVX2+FMA", "AVX2+AVX-512", "AVX-512 BF16", "NEON"}[isa]
}

// hasAVX512 reports whether the instruction set has AVX-512's 32 registers of 16 floats.
func (isa ISA) hasAVX512() bool { return isa == AVX512 || isa == AVX512BF16 }

// Available lists the instruction sets that this processor supports and runs with the right bits, fastest first.
func Available() []ISA { return slices.Clone(available()) }

var available = sync.OnceValue(func() []ISA {
	sets := append(supported(), Plain)
	if sets[0] != AVX512BF16 {
		return sets
	}
	return orderByProbes(sets, matchesTwin, timeMatmul)
})
