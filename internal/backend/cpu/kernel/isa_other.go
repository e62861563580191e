//go:build !(amd64 || arm64) || purego

package kernel

func supported() []ISA { return nil }

// The rest lets the dispatching code compile. Available never offers the set that would reach it.

const noAssembly = "kernel: this build has no assembly"

var (
	tiles     []*tileTable
	q4Kernels [][]q4Kernel
)

func (ISA) addExps(_, _ []float32, _, _ float32, _ *[16]float32) { panic(noAssembly) }

func addSIMD(_, _, _ []float32)                { panic(noAssembly) }
func swigluSIMD(_, _, _ []float32)             { panic(noAssembly) }
func scaleSIMD(_, _, _ []float32, _ float32)   { panic(noAssembly) }
func blendSIMD(_, _ []float32, _, _ float32)   { panic(noAssembly) }
func rotateSIMD(_, _, _, _ []float32)          { panic(noAssembly) }
func maxSIMD([]float32) float32                { panic(noAssembly) }
func dotSIMD(_, _ []float32, _ *[16]float32)   { panic(noAssembly) }
func multiplySIMD(_, _, _ []float32)           { panic(noAssembly) }
func addProductSIMD(_, _, _ []float32)         { panic(noAssembly) }
func sigmoidSIMD(_, _ []float32, _, _ float32) { panic(noAssembly) }
func widenBF16SIMD(*float32, int, *byte, int)  { panic(noAssembly) }
func widenF32SIMD(*float32, int, *byte, int)   { panic(noAssembly) }
func widenFP8SIMD(*float32, int, *byte, int)   { panic(noAssembly) }

func packSIMD(_, _ *byte, _, _, _ int)          { panic(noAssembly) }
func quantizeSIMD(*byte, *int32, *float32, int) { panic(noAssembly) }
func roundSIMD(*byte, *float32, int)            { panic(noAssembly) }

func deltaSIMD(_ *float32, _ *[16]float32, _, _, _ *float32, _, _ int, _ float32) { panic(noAssembly) }
