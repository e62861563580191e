package cudatest_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

const wrongResult = "a wrong result"

type plantedBug struct{ name, report string }

// plantedBugs are the values of two_products.cu's last argument, and patterns for what the emulator must then report.
var plantedBugs = []plantedBug{
	{"NONE", ""},
	{"NONE_BUT_COPIES_AWAITED", ""},

	{"EARLY_RELEASE", "race with a read by wgmma"},
	{"NO_WAIT_FOR_EMPTY", "race with a write by cp.async"},
	{"NO_WAIT_FOR_FULL", "race with a write by cp.async"},
	{"WRONG_FULL_PARITY", "race with a write by cp.async"},
	{"WRONG_EMPTY_PARITY", "deadlock: thread 0,.* phase 0 .* lacks 8 of its 8 arrivals"},
	{"COPIES_NOT_TIED", "race with a write by cp.async"},
	{"STORE_WITHOUT_BARRIER", "race with a read by wgmma"},
	{"TOO_MANY_BYTES", "deadlock: .* lacks 0 of its 1 arrivals and 16 bytes"},
	{"TOO_FEW_BYTES", "deadlock: .* 16 bytes more than it expects"},
	{"ONE_BOX_OF_BYTES", "race with a write by TMA"},
	{"TOO_MANY_WRITERS", "deadlock: .* lacks 1 of its 129 arrivals"},
	{"TOO_FEW_WRITERS", "more arrivals than|race with"},
	{"TOO_FEW_READERS", "deadlock: thread 0,.* phase 2 .* lacks 4 of its 4 arrivals"},
	{"EXTRA_ARRIVAL", "more arrivals than"},
	{"BYSTANDER", "may complete another phase before warp"},
	{"NO_INIT", "mbarrier that is not initialized"},
	{"INIT_WITHOUT_BARRIER", "race with mbarrier_init"},
	{"INIT_WITHOUT_FENCE", "no proxy fence between mbarrier_init and TMA"},
	{"NO_PROXY_FENCE", "no proxy fence after a write by cp.async"},

	{"NO_TENSOR_MAP_FENCE", "without acquire_tensor_map"},
	{"MISALIGNED_MAP", "not aligned to 64 bytes"},
	{"NOT_A_MAP", "that cuTensorMapEncodeTiled did not make"},
	{"MAP_OF_TOO_MANY_ROWS", "out of the bounds of global memory"},
	{"MISALIGNED_BOX", "misaligned access"},
	{"MISALIGNED_COLUMN", "does not start at a multiple of 16 bytes"},
	{"UNAWAITED_LOAD", "exit with a TMA load in flight"},

	{"NO_WGMMA_FENCE", "no wgmma_fence before a wgmma"},
	{"A_WRITTEN_AFTER_FENCE", "no wgmma_fence between a write to a register and"},
	{"A_WRITTEN_EARLY", "write to the A registers of a wgmma in flight"},
	{"ACCUMULATORS_READ_EARLY", "access to the accumulators of a wgmma in flight"},
	{"ACCUMULATORS_WRITTEN_EARLY", "access to the accumulators of a wgmma in flight"},
	{"NO_COMMIT", "access to the accumulators of a wgmma in flight"},
	{"MIXED_SHAPES", "different shapes share accumulators"},
	{"UNAWAITED_WGMMA", "exit with a wgmma in flight"},
	{"WARPS_DISAGREE", "the warps of a warpgroup issue different instructions"},
	{"LANES_DISAGREE", "the lanes of a warp give wgmma different operands"},
	{"FENCE_OF_ONE_WARP", "only some warps of a warpgroup"},
	{"WRONG_LEADING_OFFSET", wrongResult},
	{"WRONG_STRIDE_OFFSET", wrongResult},
	{"WRONG_SWIZZLE_MODE", wrongResult},
	{"RESERVED_BIT", "reserved bits"},
	{"OPERAND_OUT_OF_BOUNDS", "out of the bounds of shared memory"},

	{"TOO_MANY_REGISTERS", "deadlock: .* registers in setmaxnreg_inc"},
	{"ODD_REGISTERS", "multiple of 8"},
	{"REGISTERS_OF_ONE_WARP", "the warps of a warpgroup issue different instructions"},
}

// twoProductsBuilder makes the emulator the GPU, and returns a builder that has two_products.cu and its list of bugs.
func twoProductsBuilder(t *testing.T, capability int) *kernel.Builder {
	cudatest.Emulate(t)
	var names []string
	for _, bug := range plantedBugs {
		names = append(names, bug.name)
	}
	source := t.TempDir()
	must(0, os.CopyFS(source, os.DirFS(filepath.Join("testdata", "hopper"))))
	must(0, os.WriteFile(filepath.Join(source, "bugs.cuh"), []byte("enum {"+strings.Join(names, ", ")+"};\n"), 0o600))
	t.Setenv(kernel.SourceVariable, source)
	return must(kernel.NewBuilder(must(driver.OpenCompiler(13000)), capability))
}

// twoProducts runs the kernel on three tiles, of which the last is ragged. It returns what went wrong, if anything did.
func twoProducts(t *testing.T, cubin []byte, bug int) string {
	x, w, v := randomMatrix(300, 192), randomMatrix(64, 192), randomMatrix(64, 128)
	s := openStream(t)
	tiledX := x.uploadTiled(s, 128)
	if plantedBugs[bug].name == "MAP_OF_TOO_MANY_ROWS" {
		tiledX.Rows++
	}
	maps := upload(s, s.EncodeTensorMap(tiledX), s.EncodeTensorMap(v.uploadTiled(s, 64)))
	out := s.Pin(4 * x.rows * v.columns)
	s.Launch(s.Load(cubin, "two_products"), driver.Grid{2, 1}, false, maps, w.upload(s), out.Address(), x.rows,
		x.columns, bug)
	if err := s.Finish(); err != nil {
		return err.Error()
	}
	if !x.times(w.transposed()).rounded().times(v).equals(driver.View[float32](out)) {
		return wrongResult
	}
	return ""
}

func TestTheEmulatorFindsBugsInAHopperKernel(t *testing.T) {
	cubin := must(twoProductsBuilder(t, 90).Build(kernel.Spec{Name: "two_products"}))
	for number, bug := range plantedBugs {
		t.Run(bug.name, func(t *testing.T) {
			got := twoProducts(t, cubin, number)
			if (got == "") != (bug.report == "") || !regexp.MustCompile(bug.report).MatchString(got) {
				t.Errorf("got %q, want %q", got, bug.report)
			}
		})
	}
}

func TestAnUncheckedLaunchStillCompletesItsWorkLate(t *testing.T) {
	cubin := must(twoProductsBuilder(t, 90).Build(kernel.Spec{Name: "two_products"}))
	t.Setenv("EMULATOR_CHECK_ONE_IN", "2000000000")
	for name, want := range map[string]string{"NONE": "", "NO_PROXY_FENCE": "", "COPIES_NOT_TIED": wrongResult,
		"ONE_BOX_OF_BYTES": "exit with a TMA load in flight", "NO_COMMIT": "exit with a wgmma in flight"} {
		t.Run(name, func(t *testing.T) {
			number := slices.IndexFunc(plantedBugs, func(b plantedBug) bool { return b.name == name })
			got := twoProducts(t, cubin, number)
			if (got == "") != (want == "") || !strings.Contains(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestOnlyHopperCompilesItsInstructions(t *testing.T) {
	for _, capability := range []int{89, 100} {
		_, err := twoProductsBuilder(t, capability).Build(kernel.Spec{Name: "two_products"})
		if err == nil || !strings.Contains(err.Error(), "need the target sm_90a") {
			t.Errorf("sm_%d: got %v", capability, err)
		}
	}
}

func TestTMAsReadsCountAsTraffic(t *testing.T) {
	traffic := cudatest.Traffic(t)
	cubin := must(twoProductsBuilder(t, 90).Build(kernel.Spec{Name: "two_products"}))
	const rows, depth = 100, 64 // the box's other 28 rows are not read
	s := openStream(t)
	x, v := randomMatrix(rows, depth).uploadTiled(s, 128), randomMatrix(64, 128).uploadTiled(s, 64)
	s.Launch(s.Load(cubin, "two_products"), driver.Grid{1, 1}, false, upload(s, s.EncodeTensorMap(x),
		s.EncodeTensorMap(v)), randomMatrix(64, depth).upload(s), s.Alloc(4*rows*128), rows, depth, 0)
	must(0, s.Finish())
	if read, written := traffic(x.Data, 2*rows*depth); read != 2*rows*depth || written != 0 {
		t.Errorf("%d bytes were read and %d written", read, written)
	}
}
