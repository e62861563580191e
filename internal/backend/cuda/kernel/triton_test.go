package kernel

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/testenv"
)

var update = flag.Bool("update", false, "generate the Triton kernels again")

const updateCommand = "go test ./internal/backend/cuda/kernel -run TritonKernelsAreCurrent -update"

var tritonFolder = filepath.Join(testenv.Root(), "tools", "triton_kernels")

func read(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// tritonSources joins the files that decide the generator's output, as source_hash in generate.py does.
func tritonSources(t *testing.T) string {
	files, err := os.ReadDir(tritonFolder)
	if err != nil {
		t.Fatal(err)
	}
	var all strings.Builder
	for _, file := range files {
		if name := file.Name(); filepath.Ext(name) == ".py" && name != "interpret.py" || name == "requirements.txt" {
			all.WriteString(read(t, tritonFolder, name))
		}
	}
	return all.String()
}

func generate(t *testing.T, folder string) {
	if out, err := testenv.Triton(t, "-m", "tools.triton_kernels.generate", folder).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

// Generating takes about 20 CPU seconds, so only long tests do it. Otherwise hashes tie the PTX to its source.
func TestTheTritonKernelsAreCurrent(t *testing.T) {
	host := tritonHost(tritonSources(t))
	if *update {
		if err := os.WriteFile(filepath.Join(tritonFolder, "host.py"), []byte(host), 0o644); err != nil {
			t.Fatal(err)
		}
		generate(t, filepath.Join(testenv.Root(), "internal", "backend", "cuda", "kernel", "triton"))
		return
	}
	if read(t, tritonFolder, "host.py") != host {
		t.Errorf("the Triton kernels have other constants or types than Go has; run %s", updateCommand)
	}
	if fmt.Sprintf("%x", sha256.Sum256([]byte(tritonSources(t)))) != embeddedManifest().Source {
		t.Errorf("the embedded PTX was generated from other source; run %s", updateCommand)
	}
	for _, k := range TritonKernels() {
		if text, err := k.PTX(); err != nil || fmt.Sprintf("%x", sha256.Sum256(text)) != k.SHA256 {
			t.Errorf("%s is not the file that the manifest lists (%v); run %s", k.File, err, updateCommand)
		}
	}
	if testenv.Long() {
		fresh := t.TempDir()
		generate(t, fresh)
		if read(t, fresh, "manifest.json") != read(t, "triton", "manifest.json") {
			t.Errorf("the generator now gives other PTX; run %s", updateCommand)
		}
	}
}

// tritonHost returns host.py, which is to the Triton kernels what host.cuh is to the others. Triton has no structs, so
// a type becomes its size and the offsets of its fields. Only what the sources use is included, so that few changes to
// the types call for new PTX.
func tritonHost(sources string) string {
	var b strings.Builder
	b.WriteString(`# Code generated from the Go types by the tests of package kernel. DO NOT EDIT.
"""The constants that the kernels share with Go, and the sizes and offsets of its types in bytes."""

from triton.language import constexpr

`)
	define := func(name string, value any) {
		if f, ok := value.(float32); ok {
			value = pythonFloat(f)
		}
		name = strings.ToUpper(wordEdge.ReplaceAllString(name, "${1}_$2"))
		if regexp.MustCompile(`\bhost\.` + name + `\b`).MatchString(sources) {
			fmt.Fprintf(&b, "%s = constexpr(%v)\n", name, value)
		}
	}
	define("PageTokens", graph.PageTokens)
	define("SpanTokens", graph.SpanTokens)
	define("LongSpansFrom", LongSpansFrom)
	define("LongSpanTokens", LongSpanTokens)
	define("FORMAT_F32", int(arith.F32))
	define("FORMAT_BF16", int(arith.BF16))
	define("ExpMin", float32(arith.ExpMin))
	define("ExpMax", float32(arith.ExpMax))
	define("ExpRounder", float32(arith.ExpRounder))
	define("LOG2_E", float32(math.Log2E))
	define("LN2_HIGH", float32(arith.Ln2High))
	define("LN2_LOW", float32(arith.Ln2Low))
	b.WriteString("EXP_SERIES = constexpr(\n    (\n")
	for _, c := range arith.ExpSeries {
		fmt.Fprintf(&b, "        %s,\n", pythonFloat(c))
	}
	b.WriteString("    )\n)\n")
	for _, value := range []any{GroupedGEMM{}, Operand{}, Sorted{}, ExpertTile{}, Step{}, Slot{}, Row{},
		AttentionWork{}, Tile{}, QueryRow{}} {
		t := reflect.TypeOf(value)
		b.WriteString("\n")
		define("sizeof_"+t.Name(), t.Size())
		for field := range t.Fields() {
			define(t.Name()+"_"+field.Name, field.Offset)
		}
	}
	return b.String()
}

// pythonFloat returns an exact literal, in a form that Python's formatter leaves alone.
func pythonFloat(f float32) string {
	text := strconv.FormatFloat(float64(f), 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}
