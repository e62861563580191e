// Package cudatest gives tests NVIDIA's headers and compiler, and an emulated GPU.
package cudatest

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/gofrs/flock"
	"golang.org/x/sync/errgroup"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/testenv"
)

//go:embed emulator
var source embed.FS

// Libraries are the names of the libraries that the emulator replaces.
var Libraries = []string{"libcuda.so.1", "libnvrtc.so.13", "libnccl.so.2", "libcublasLt.so.13"}

// Toolkit returns the folder in which scripts/test installs NVRTC and the headers.
func Toolkit(t testing.TB) string {
	t.Helper()
	dir := cmp.Or(os.Getenv("LATHE_TEST_CUDA"), filepath.Join(testenv.Root(), ".tools", "cuda"))
	_, err := os.Stat(filepath.Join(dir, "lib", "libnvrtc.so.13"))
	testenv.Need(t, "the CUDA packages that scripts/test installs with micromamba", err)
	return dir
}

// Includes returns the compiler flags that find NVIDIA's headers, and CuTe's.
func Includes(t testing.TB) []string {
	t.Helper()
	cuda := filepath.Join(Toolkit(t), "targets", "x86_64-linux", "include")
	return []string{"-I" + cuda, "-I" + filepath.Join(cuda, "cccl"), "-I" + filepath.Join(Toolkit(t), "include")}
}

// Compiler returns the real NVRTC.
func Compiler(t testing.TB) *driver.Compiler {
	t.Helper()
	t.Setenv(driver.LibrariesVariable, filepath.Join(Toolkit(t), "lib"))
	compiler, err := driver.OpenCompiler(13000)
	if err != nil {
		t.Fatal(err)
	}
	return compiler
}

// CXX runs g++ with NVIDIA's headers.
func CXX(t testing.TB, args ...string) error {
	t.Helper()
	_, err := exec.LookPath("g++")
	testenv.Need(t, "g++", err)
	return cxx(append(Includes(t), args...))
}

func cxx(args []string) error {
	if out, err := exec.Command("g++", append([]string{"-std=c++17"}, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("g++: %w\n%s", err, out)
	}
	return nil
}

// Emulate makes the emulator the GPU of this test and of the programs that it starts. It returns the emulator's folder.
// That folder and the kernels cached in it are reused until the emulator's source changes.
func Emulate(t testing.TB) string {
	t.Helper()
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		testenv.Need(t, "Linux on x86-64", errors.ErrUnsupported)
	}
	if err := CXX(t, "--version"); err != nil {
		t.Fatal(err)
	}
	files, _ := fs.Sub(source, "emulator")
	names, _ := fs.Glob(files, "*")
	hash := sha256.New()
	for _, name := range names {
		text, _ := fs.ReadFile(files, name)
		hash.Write(text)
	}
	dir := filepath.Join(testenv.Root(), ".tools", "emulator", fmt.Sprintf("%.8x", hash.Sum(nil)))
	if err := build(dir, files, Includes(t)); err != nil {
		t.Fatal(err)
	}
	t.Setenv(driver.LibrariesVariable, dir)
	t.Setenv(kernel.CacheVariable, dir)
	return dir
}

// EmulateQuickly is Emulate for tests of many steps. Checking the accesses to memory is half of the emulator's work, so
// it checks only one CUDA graph in six, at random, unless the tests are long.
func EmulateQuickly(t testing.TB) {
	t.Helper()
	Emulate(t)
	if !testenv.Long() {
		t.Setenv("EMULATOR_CHECK_ONE_IN", "6")
	}
}

// build compiles the emulator, unless another test has done so. The last symbolic link marks the folder as complete.
func build(dir string, files fs.FS, includes []string) error {
	lock := flock.New(dir + ".lock")
	if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o777), lock.Lock()); err != nil {
		return err
	}
	defer lock.Close()
	if _, err := os.Stat(filepath.Join(dir, Libraries[len(Libraries)-1])); err == nil {
		return nil
	}
	if err := errors.Join(os.RemoveAll(dir), os.CopyFS(dir, files)); err != nil {
		return err
	}
	units, _ := filepath.Glob(filepath.Join(dir, "*.cc"))
	link := []string{"-shared", "-o", filepath.Join(dir, "emulator.so")}
	var group errgroup.Group
	for _, unit := range units {
		link = append(link, unit+".o")
		group.Go(func() error {
			return cxx(append([]string{optimization(unit), "-march=native", "-mprefer-vector-width=512",
				"-fopenmp-simd", "-fno-trapping-math", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing",
				"-Wall", "-Wextra", "-Wframe-larger-than=8192", "-Werror", "-c", unit, "-o", unit + ".o"},
				includes...))
		})
	}
	err := group.Wait()
	if err == nil {
		err = cxx(link)
	}
	for _, name := range Libraries {
		if err == nil {
			err = os.Symlink("emulator.so", filepath.Join(dir, name))
		}
	}
	return err
}

// optimization saves the time to optimize the units in which no test spends its time.
func optimization(unit string) string {
	if name := filepath.Base(unit); name == "compiler.cc" || name == "driver.cc" {
		return "-O0"
	}
	return "-O3"
}

// Counter returns a function that reads the emulator's counters for this process. They are "compilations", "modules",
// "allocations", "graphs", "replays", "launches" (outside CUDA graphs), "library matmuls", "arrivals" (of blocks at
// is_last_block), and the "device bytes" and "pinned bytes" in use. NCCL's are "collectives", "aborts", "NCCL misuses"
// and "communicators with graph mixing". "untouched pages" are those that cuMemHostRegister had to fault in, and
// "oversized carveouts" are requests for more of an SM's shared memory than the kernel's blocks can use.
func Counter(t testing.TB) (count func(what string) int32) {
	t.Helper()
	handle, err := purego.Dlopen(filepath.Join(Emulate(t), Libraries[0]), purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		t.Fatal(err)
	}
	purego.RegisterLibFunc(&count, handle, "emulator_count")
	return count
}

// Traffic returns a function that gives the bytes that kernels have so far read from and written to a range of global
// memory. The emulator counts by pages of 4 KiB, and every allocation starts a page.
func Traffic(t testing.TB) func(at driver.Address, size int) (read, written int) {
	t.Helper()
	handle, err := purego.Dlopen(filepath.Join(Emulate(t), Libraries[0]), purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		t.Fatal(err)
	}
	var traffic func(at driver.Address, size int, written bool) int
	purego.RegisterLibFunc(&traffic, handle, "emulator_traffic")
	return func(at driver.Address, size int) (int, int) { return traffic(at, size, false), traffic(at, size, true) }
}
