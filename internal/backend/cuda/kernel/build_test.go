package kernel_test

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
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

// The emulator never runs these wrappers, so they are held to NVIDIA's own by their machine code.
func TestInstructionsMatchCuTe(t *testing.T) {
	t.Setenv(kernel.SourceVariable, "testdata")
	builder := must(kernel.NewBuilder(cudatest.Compiler(t), 90))
	builder.CacheDir, builder.Flags = "", append(cudatest.Includes(t), "--device-as-default-execution-space")
	builder.Strict = true // the waits of serialized wgmmas would all look alike
	products := " ALL_PRODUCTS="
	for _, n := range kernel.WGMMAWidths {
		products += fmt.Sprintf("PRODUCTS(%d)", n)
	}
	for _, name := range []string{"wrappers", "wrappers_sm90"} {
		code := func(macros string) []byte {
			cubin := must(builder.Build(kernel.Spec{Name: name, Macros: macros + products}))
			return must(must(elf.NewFile(bytes.NewReader(cubin))).Section(".text." + name).Data())
		}
		theirs := code("THEIRS=1")
		if !bytes.Equal(code("THEIRS=0 MISTAKE=0"), theirs) {
			t.Errorf("%s: the machine code differs", name)
		}
		if bytes.Equal(code("THEIRS=0 MISTAKE=1"), theirs) {
			t.Errorf("%s: a wrong operand would pass", name)
		}
	}
}

func TestTheCacheIsUsedOnlyWhenItIsWholeAndCurrent(t *testing.T) {
	count, source := cudatest.Counter(t), t.TempDir()
	compiler := must(driver.OpenCompiler(13000))
	t.Setenv(kernel.CacheVariable, t.TempDir())
	t.Setenv(kernel.SourceVariable, source)
	write := func(path, text string) { must(0, os.WriteFile(path, []byte(text), 0o600)) }
	const text = "#include \"ptx.cuh\"\nKERNEL(idle, 32, Nothing)() {}\n"
	write(filepath.Join(source, "idle.cu"), text)

	var builder *kernel.Builder
	expect := func(why string, capability int, macros string, compilations int32) {
		t.Helper()
		before := count("compilations")
		builder = must(kernel.NewBuilder(compiler, capability))
		if cubin := must(builder.Build(kernel.Spec{Name: "idle", Macros: macros})); !bytes.HasPrefix(cubin,
			[]byte(elf.ELFMAG)) {
			t.Errorf("%s: no cubin", why)
		}
		if got := count("compilations") - before; got != compilations {
			t.Errorf("%s: %d compilations", why, got)
		}
	}
	expect("at first", 90, "", 1)
	expect("again", 90, "", 0)
	cached := must(filepath.Glob(filepath.Join(builder.CacheDir, "*")))[0]
	write(cached, string(must(os.ReadFile(cached))[1:]))
	expect("after damage", 90, "", 1)
	write(filepath.Join(source, "idle.cu"), "\ufeff"+text)
	expect("with a byte-order mark", 90, "", 0)
	expect("for another card", 80, "", 1)
	expect("with a macro", 90, "A=1", 1)
	write(filepath.Join(source, "reduce.cuh"), "")
	expect("after a change to a header that it does not include", 90, "", 0)
	write(filepath.Join(source, "types.cuh"), string(must(os.ReadFile("src/types.cuh")))+"\n")
	expect("after a change to a header that its header includes", 90, "", 1)
	t.Setenv(kernel.CacheVariable, cached)
	expect("with nowhere to write", 90, "", 1)
}

func TestACompilerErrorNamesItsLineAndTheRemedy(t *testing.T) {
	source := t.TempDir()
	must(0, os.WriteFile(filepath.Join(source, "upload.cu"), []byte("\r\nnonsense;\r\n"), 0o600))
	t.Setenv(kernel.SourceVariable, source)
	_, err := must(kernel.NewBuilder(cudatest.Compiler(t), 90)).Build(kernel.Spec{Name: "upload"})
	if err == nil || !strings.Contains(err.Error(), "upload.cu(2)") ||
		!strings.Contains(err.Error(), "unset "+kernel.SourceVariable) {
		t.Errorf("got %v", err)
	}
}
