//go:build !(amd64 || arm64) || purego

package kernel

func supported() []ISA { return nil }

// The stubs below let the dispatching code compile. Available never returns an instruction set that would call them.

const noAssembly = "kernel: this build has no assembly"

var (
	tiles       []*tileTable
	codeTables  []*codeTable
	w4a8Kernels [][]w4a8Kernel
)

func addExpsSIMD(_, _ []float32, _, _ float32, _ *[16]float32) { panic(noAssembly) }

func addSIMD(_, _, _ []float32)                { panic(noAssembly) }
func swigluSIMD(_, _, _ []float32)             { panic(noAssembly) }
func normSIMD(_, _, _ []float32, _ float32)    { panic(noAssembly) }
func scaleSIMD(_, _ []float32, _ float32)      { panic(noAssembly) }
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

func roundBF16SIMD(_, _ []float32)                       { panic(noAssembly) }
func narrowSIMD(*byte, []float32)                        { panic(noAssembly) }
func interleave8SIMD(_ *byte, _ int, _, _ *byte, _ int)  { panic(noAssembly) }
func interleave16SIMD(_ *byte, _ int, _, _ *byte, _ int) { panic(noAssembly) }

func transpose16SIMD(_, _ *byte, _, _ int)          { panic(noAssembly) }
func transpose32SIMD(_, _ *byte, _, _ int)          { panic(noAssembly) }
func quantizeInt4SIMD(*byte, *int32, *float32, int) { panic(noAssembly) }
func quantizeInt8SIMD(*byte, *float32, int)         { panic(noAssembly) }

func multiplyColumnsSIMD(*float32, int, int, *byte) { panic(noAssembly) }
func divideColumnsSIMD(*float32, int, int, *byte)   { panic(noAssembly) }

func deltaSIMD(_ *float32, _ *[16]float32, _, _, _ *float32, _, _ int, _ float32) { panic(noAssembly) }
