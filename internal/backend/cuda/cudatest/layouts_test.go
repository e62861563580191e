package cudatest_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
)

// A kernel and an emulator that shared a misreading of the layouts would agree with each other.
func TestFragmentsMatchCuTe(t *testing.T) {
	program := filepath.Join(t.TempDir(), "layouts")
	if err := cudatest.CXX(t, "-Iemulator", "testdata/layouts.cc", "-o", program); err != nil {
		t.Fatal(err)
	}
	const want = "0 of 1536 differ, and 224 with a planted mistake"
	if got, err := exec.Command(program).CombinedOutput(); err != nil || string(got) != want {
		t.Errorf("got %q and error %v, want %q", got, err, want)
	}
}

func TestHoppersLayoutsMatchCuTe(t *testing.T) {
	// The copy of swizzle.cuh gets only the types from ptx.cuh, whose instructions g++ cannot compile.
	dir, source := t.TempDir(), filepath.Join("..", "kernel", "src")
	for name, original := range map[string]string{"swizzle.cuh": "swizzle.cuh", "ptx.cuh": "types.cuh"} {
		must(0, os.WriteFile(filepath.Join(dir, name), must(os.ReadFile(filepath.Join(source, original))), 0o600))
	}
	program := filepath.Join(dir, "layouts")
	if err := cudatest.CXX(t, "-I"+dir, "-Iemulator", "testdata/hopper_layouts.cc", "-o", program); err != nil {
		t.Fatal(err)
	}
	const want = `accumulators: 0 of 16384 differ, and some with a planted mistake
A in registers: 0 of 1024 differ, and some with a planted mistake
swizzles: 0 of 16384 differ, and some with a planted mistake
K-major decoding: 0 of 131072 differ, and some with a planted mistake
MN-major decoding: 0 of 131072 differ, and some with a planted mistake
SwizzledTile::offset: 0 of 6144 differ, and some with a planted mistake
SwizzledTile::k_major: 0 of 64 differ, and some with a planted mistake
SwizzledTile::mn_major: 0 of 12 differ, and some with a planted mistake
`
	if got, err := exec.Command(program).CombinedOutput(); err != nil || string(got) != want {
		t.Errorf("got error %v and\n%swant\n%s", err, got, want)
	}
}
