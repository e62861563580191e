// Package kernel holds the CPU's inner loops: generated assembly, and for each kernel a plain Go
// twin with the same bits.
//
// Every matmul runs on panels. A panel holds the weights of 16 outputs, and each output is one chain of fused
// multiply-adds over the inputs: arith.Dot for FP32 inputs, and arith.DotBF16 for BF16 inputs. Vectors
// run across outputs, so tile shape, thread count and register width cannot change a result.
//
// Each architecture provides supported, tiles, q4Kernels and the kernels whose names end in SIMD.
package kernel

import (
	"slices"
	"sync"
)

//go:generate go run -C _gen . -out ../kernels_amd64.s -stubs ../kernels_amd64.go -pkg kernel -tiles ../tiles_amd64.go -neon ../kernels_arm64

// ISA is an instruction set. Its methods are the kernels.
type ISA uint8

// The instruction sets.
const (
	Plain ISA = iota
	AVX2
	// AVX512 has its own matmuls and exponentials, and AVX2's other kernels.
	AVX512
	// AVX512BF16 is AVX512, except that it multiplies BF16 inputs with the dot product instruction VDPBF16PS.
	AVX512BF16
	NEON
)

func (isa ISA) String() string {
	return [...]string{"plain Go", "AVX2+FMA", "AVX2+AVX-512", "AVX-512 BF16", "NEON"}[isa]
}

// hasAVX512 reports whether the set has the 32 registers of 16 floats.
func (isa ISA) hasAVX512() bool { return isa == AVX512 || isa == AVX512BF16 }

// Available lists the instruction sets that this processor runs with the right bits, fastest first.
func Available() []ISA { return slices.Clone(available()) }

var available = sync.OnceValue(func() []ISA {
	sets := append(supported(), Plain)
	if sets[0] != AVX512BF16 {
		return sets
	}
	return rankDotProducts(sets, matchesTwin, timeMatmul)
})
