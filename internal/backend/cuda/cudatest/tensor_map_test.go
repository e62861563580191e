package cudatest_test

import (
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
)

// These are the values of cuda.h.
const (
	invalidValue, notSupported = 1, 801
	typeBF16                   = 9
)

const (
	noSwizzle = iota
	_
	swizzle64
	swizzle128
)

// mapArguments are those of cuTensorMapEncodeTiled, for more kinds of map than the driver package makes.
type mapArguments struct {
	data           driver.Address
	dataType, rank uintptr
	sizes          [2]uint64
	pitch          uint64
	box, steps     [2]uint32
	swizzle        uintptr
	misalignment   uintptr // of the map itself
}

func bf16Map(data driver.Address, rows, columns, boxRows, boxColumns int, swizzle uintptr) mapArguments {
	return mapArguments{data: data, dataType: typeBF16, rank: 2, sizes: [2]uint64{uint64(columns), uint64(rows)},
		pitch: uint64(2 * columns), box: [2]uint32{uint32(boxColumns), uint32(boxRows)}, steps: [2]uint32{1, 1},
		swizzle: swizzle}
}

func (a mapArguments) encode(emulator string) (encoded driver.TensorMap, status int) {
	library := must(purego.Dlopen(filepath.Join(emulator, cudatest.Libraries[0]), purego.RTLD_NOW|purego.RTLD_LOCAL))
	room := new([2]driver.TensorMap)
	at := (*driver.TensorMap)(unsafe.Add(unsafe.Pointer(room), -uintptr(unsafe.Pointer(room))%64+a.misalignment))
	result, _, _ := purego.SyscallN(must(purego.Dlsym(library, "cuTensorMapEncodeTiled")), uintptr(unsafe.Pointer(at)),
		a.dataType, a.rank, uintptr(a.data), uintptr(unsafe.Pointer(&a.sizes)), uintptr(unsafe.Pointer(&a.pitch)),
		uintptr(unsafe.Pointer(&a.box)), uintptr(unsafe.Pointer(&a.steps)), 0, a.swizzle, 0, 0)
	return *at, int(int32(result))
}

func TestTheEmulatorRefusesTheTensorMapsThatTheDriverDoes(t *testing.T) {
	emulator := cudatest.Emulate(t)
	valid := bf16Map(4096, 100, 128, 64, 64, swizzle128)
	if _, status := valid.encode(emulator); status != 0 {
		t.Fatalf("a valid map gives status %d", status)
	}
	for name, spoil := range map[string]func(*mapArguments){
		"a misaligned map":             func(a *mapArguments) { a.misalignment = 32 },
		"misaligned data":              func(a *mapArguments) { a.data += 8 },
		"an unknown type":              func(a *mapArguments) { a.dataType = 99 },
		"no dimensions":                func(a *mapArguments) { a.rank = 0 },
		"no rows":                      func(a *mapArguments) { a.sizes[1] = 0 },
		"too many rows":                func(a *mapArguments) { a.sizes[1] = 1<<32 + 1 },
		"a misaligned pitch":           func(a *mapArguments) { a.pitch += 8 },
		"a pitch shorter than a row":   func(a *mapArguments) { a.pitch -= 16 },
		"too long a pitch":             func(a *mapArguments) { a.pitch = 1 << 40 },
		"an empty box":                 func(a *mapArguments) { a.box[1] = 0 },
		"too tall a box":               func(a *mapArguments) { a.box[1] = 257 },
		"a box of a part of a chunk":   func(a *mapArguments) { a.box[0] = 60 },
		"a box wider than the swizzle": func(a *mapArguments) { a.swizzle = swizzle64 },
		"a step of zero":               func(a *mapArguments) { a.steps[1] = 0 },
	} {
		spoiled := valid
		spoil(&spoiled)
		if _, status := spoiled.encode(emulator); status != invalidValue {
			t.Errorf("%s gives status %d", name, status)
		}
	}
	t.Setenv("EMULATOR_CAPABILITY", "89")
	if _, status := valid.encode(emulator); status != notSupported {
		t.Errorf("a card before Hopper gives status %d", status)
	}
}
