//go:build !amd64 || purego

package kernel

// These stubs let the dispatching code compile. Available never returns an instruction set that would call them.

const noAVX512 = "kernel: this build has no AVX-512"

const hasVNNI = false

func w4a8RowsVNNI(_ *float32, _ int, _ *byte, _, _ int, _ *byte, _, _, _ int) { panic(noAVX512) }

func addExpsAVX512(_, _ []float32, _, _ float32, _ *[16]float32) { panic(noAVX512) }
func swigluAVX512(_, _, _ []float32)                             { panic(noAVX512) }
func narrowAVX512(*byte, []float32)                              { panic(noAVX512) }

func softmaxAVX512(_ *float32, _, _, _ int, _ float32, _ *[2]float32)     { panic(noAVX512) }
func softmaxAVX512BF16(_ *float32, _, _, _ int, _ float32, _ *[2]float32) { panic(noAVX512) }

func mergeAVX512(_ *float32, _ int, _ *float32, _, _, _ int, _ float32, _, _ *[2]float32) {
	panic(noAVX512)
}
