package cudatest_test

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/testenv"
)

// ptxHeaders are the headers whose wrappers of PTX deep_gemm_shims.cuh replaces.
var ptxHeaders = []string{
	"cute/arch/cluster_sm90.hpp", "cute/arch/copy_sm90_desc.hpp", "cute/arch/copy_sm90_tma.hpp",
	"cute/arch/copy_sm100_tma.hpp", "cute/arch/mma_sm90_gmma.hpp", "cute/arch/mma_sm90_gmma_ext.hpp",
	"cutlass/arch/barrier.h", "cutlass/arch/reg_reconfig.h",
	"deep_gemm/comm/barrier.cuh", "deep_gemm/ptx/ld_st.cuh", "deep_gemm/ptx/utils.cuh", "deep_gemm/ptx/wgmma.cuh",
}

func compileDeepGEMM(t *testing.T) []byte {
	headers := filepath.Join(testenv.Root(), ".tools", "deep_gemm")
	_, err := os.Stat(headers)
	testenv.Need(t, "DeepGEMM's headers, which scripts/test fetches with pip", err)
	emptied := t.TempDir()
	for _, name := range ptxHeaders {
		path := filepath.Join(emptied, name)
		must(0, os.MkdirAll(filepath.Dir(path), 0o700))
		must(0, os.WriteFile(path, nil, 0o600))
	}
	t.Setenv(kernel.SourceVariable, filepath.Join("testdata", "deep_gemm"))
	builder := must(kernel.NewBuilder(must(driver.OpenCompiler(13000)), 90))
	builder.CacheDir = "" // its key would not cover the outside headers
	builder.Flags = append([]string{"-I" + emptied, "-I" + headers}, cudatest.Includes(t)...)
	return must(builder.Build(kernel.Spec{Name: "deep_gemm_bf16"}))
}

// These are deep_gemm_bf16.cu's ways to misread a descriptor.
const (
	offsetsSwapped = iota + 1
	leadingOffsetHalved
	swizzleCodesReversed
	transpositionIgnored
)

type deepGEMMRun struct {
	mnMajor    bool // B is [k, n], and not [n, k]
	narrow     bool // tiles have 96 columns, so B and D have the 64-byte swizzle
	misreading int
	unswizzled string // the matrix whose tensor map wrongly has no swizzle
}

// isRight multiplies matrices that are ragged in every dimension. Each block takes several tiles, and goes round its
// ring of stages more than once.
func (r deepGEMMRun) isRight(t *testing.T, emulator string, cubin []byte) bool {
	const m, n, k = 200, 232, 280
	a, b := randomMatrix(m, k), randomMatrix(k, n)
	tileColumns, boxColumns, swizzle := 128, 64, uintptr(swizzle128)
	if r.narrow {
		tileColumns, boxColumns, swizzle = 96, 32, swizzle64
	}
	s := openStream(t)
	d := s.Pin(2 * m * n)
	encode := func(name string, arguments mapArguments) driver.TensorMap {
		if name == r.unswizzled {
			arguments.swizzle = noSwizzle
		}
		encoded, status := arguments.encode(emulator)
		if status != 0 {
			t.Fatalf("the map of %s gives status %d", name, status)
		}
		return encoded
	}
	mapOfB, mnMajor := bf16Map(b.transposed().upload(s), n, k, tileColumns, 64, swizzle128), 0
	if r.mnMajor {
		mapOfB, mnMajor = bf16Map(b.upload(s), k, n, 64, boxColumns, swizzle), 1
	}
	maps := upload(s, encode("A", bf16Map(a.upload(s), m, k, 128, 64, swizzle128)), encode("B", mapOfB),
		encode("D", bf16Map(d.Address(), m, n, 128, boxColumns, swizzle)))
	s.Launch(s.Load(cubin, "deep_gemm_bf16"), driver.Grid{2, 1}, false, maps, m, n, k, mnMajor, tileColumns,
		r.misreading)
	if err := s.Finish(); err != nil {
		t.Log(err)
		return false
	}
	var got []float32
	for _, bits := range driver.View[uint16](d) {
		got = append(got, math.Float32frombits(uint32(bits)<<16))
	}
	return a.times(b).rounded().equals(got)
}

// Our kernels and the emulator could share a misreading of Hopper's instructions. DeepGEMM's kernel works on real
// cards, so it must give the right result here too, and pass every check.
func TestTheEmulatorRunsDeepGEMM(t *testing.T) {
	emulator := cudatest.Emulate(t)
	cubin := compileDeepGEMM(t)
	for name, run := range map[string]deepGEMMRun{
		"K-major":                       {},
		"MN-major":                      {mnMajor: true},
		"MN-major with 64-byte swizzle": {mnMajor: true, narrow: true},
	} {
		t.Run(name, func(t *testing.T) {
			if !run.isRight(t, emulator, cubin) {
				t.Error("the kernel failed, or its result is wrong")
			}
		})
	}
	for name, run := range map[string]deepGEMMRun{
		"offsets swapped":        {misreading: offsetsSwapped},
		"leading offset halved":  {mnMajor: true, misreading: leadingOffsetHalved},
		"swizzle codes reversed": {misreading: swizzleCodesReversed},
		"transposition ignored":  {mnMajor: true, misreading: transpositionIgnored},
		"A not swizzled":         {unswizzled: "A"},
		"B not swizzled":         {mnMajor: true, unswizzled: "B"},
		// The kernel swizzles D itself. That tests the pattern, on which TMA and wgmma would
		// agree even if it were wrong.
		"D not swizzled": {unswizzled: "D"},
	} {
		t.Run(name, func(t *testing.T) {
			if run.isRight(t, emulator, cubin) {
				t.Error("this mistake would pass")
			}
		})
	}
}
