// Package kernel holds the CPU's inner loops: generated assembly, and for each kernel a plain Go
// twin with the same bits.
//
// Every matrix product runs on panels. A panel is 16 outputs, stored as one row of 16 numbers for
// each input, and each output is one chain of fused multiply-adds over the inputs in order. Vectors
// run across outputs, so tile shape, thread count and register width cannot change a result.
//
// Each architecture provides supported, tiles, q4Kernels, addExps and the kernels whose names end in SIMD.
package kernel

//go:generate go run -C _gen . -out ../kernels_amd64.s -stubs ../kernels_amd64.go -pkg kernel -tiles ../tiles_amd64.go -neon ../kernels_arm64

// ISA is an instruction set. Its methods are the kernels.
type ISA uint8

// The instruction sets.
const (
	Plain ISA = iota
	AVX2
	// AVX512 has its own tiles, exponentials and widest Q4 product, and AVX2's other kernels.
	AVX512
	NEON
)

func (isa ISA) String() string {
	return [...]string{"plain Go", "AVX2+FMA", "AVX2+AVX-512", "NEON"}[isa]
}

// Available lists the instruction sets that this processor runs, fastest first.
func Available() []ISA { return append(supported(), Plain) }
