package cudatest_test

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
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

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// matrix holds small integers, so that every sum is exact and a result must equal float64's.
type matrix struct {
	rows, columns int
	values        []float64
}

func randomMatrix(rows, columns int) matrix {
	random := rand.New(rand.NewPCG(uint64(rows), uint64(columns)))
	m := matrix{rows, columns, make([]float64, rows*columns)}
	for i := range m.values {
		m.values[i] = float64(random.IntN(9) - 4)
	}
	return m
}

func (m matrix) transposed() matrix {
	t := matrix{m.columns, m.rows, make([]float64, len(m.values))}
	for i, v := range m.values {
		t.values[i%m.columns*m.rows+i/m.columns] = v
	}
	return t
}

func (m matrix) times(other matrix) matrix {
	product := matrix{m.rows, other.columns, make([]float64, m.rows*other.columns)}
	for i := range product.values {
		for k := range m.columns {
			product.values[i] += m.values[i/other.columns*m.columns+k] * other.values[k*other.columns+i%other.columns]
		}
	}
	return product
}

func toBF16(v float64) uint16 {
	bits := math.Float32bits(float32(v))
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

func (m matrix) rounded() matrix {
	r := matrix{m.rows, m.columns, nil}
	for _, v := range m.values {
		r.values = append(r.values, float64(math.Float32frombits(uint32(toBF16(v))<<16)))
	}
	return r
}

func (m matrix) equals(values []float32) bool {
	return slices.EqualFunc(m.values, values, func(want float64, got float32) bool { return want == float64(got) })
}

func (m matrix) upload(s *driver.Stream) driver.Address {
	var numbers []uint16
	for _, v := range m.values {
		numbers = append(numbers, toBF16(v))
	}
	return upload(s, numbers...)
}

func (m matrix) tensorMap(s *driver.Stream, boxRows int) driver.TensorMap {
	return s.EncodeTensorMap(driver.TiledMatrix{Data: m.upload(s), Rows: m.rows, RowBytes: 2 * m.columns,
		Pitch: 2 * m.columns, BoxRows: boxRows})
}

// openStream returns a stream on a new context, since a kernel's error spoils its context.
func openStream(t *testing.T) *driver.Stream {
	device := must(driver.Open(0))
	s := device.NewStream()
	t.Cleanup(func() {
		s.Close()
		device.Close()
	})
	return s
}

const wrongResult = "a wrong result"

// plantedBugs are the values of two_products.cu's last argument, and patterns for what the emulator must then report.
var plantedBugs = []struct{ name, report string }{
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
	{"MISALIGNED_BOX", "misaligned access"},
	{"MISALIGNED_COLUMN", "does not start at a multiple of 16 bytes"},
	{"UNAWAITED_LOAD", "exit with a TMA load in flight"},

	{"NO_WGMMA_FENCE", "no wgmma_fence before a wgmma"},
	{"A_WRITTEN_AFTER_FENCE", "no wgmma_fence between a write to a register and"},
	{"A_WRITTEN_EARLY", "write to the A registers of a wgmma in flight"},
	{"ACCUMULATORS_READ_EARLY", "access to the accumulators of a wgmma in flight"},
	{"ACCUMULATORS_WRITTEN_EARLY", "access to the accumulators of a wgmma in flight"},
	{"NO_COMMIT", "access to the accumulators of a wgmma in flight"},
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
	maps := upload(s, x.tensorMap(s, 128), v.tensorMap(s, 64))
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

func upload[T any](s *driver.Stream, values ...T) driver.Address {
	size := binary.Size(values)
	staged, address := s.Pin(size), s.Alloc(size)
	copy(driver.View[T](staged), values)
	s.Upload(address, staged)
	return address
}
