package kernel

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lathe/internal/testenv"
)

// floatInstructions are all that a Triton kernel may do to floating-point numbers. The driver's assembler may fuse a
// multiplication and an addition unless they name their rounding, so those without .rn are missing here.
var floatInstructions = []string{
	"add.rn.f32", "sub.rn.f32", "mul.rn.f32", "fma.rn.f32", "div.rn.f32", "rcp.rn.f32", "neg.f32", "max.f32",
	"add.rn.f32x2", "sub.rn.f32x2", "mul.rn.f32x2", "fma.rn.f32x2", "mul.rn.bf16x2",
	"cvt.rn.bf16x2.f32", "cvt.rn.f16x2.f32", "selp.f32", "setp.gt.f32", "setp.lt.f32", "setp.eq.f32",
	"ex2.approx.ftz.f32", "tcgen05.mma.cta_group::1.kind::f16",
}

var (
	instruction = regexp.MustCompile(`(?m)^(?:\{ ?)?(?:@!?%?\w+ )?([a-z][\w.:]*)`)
	isFloat     = regexp.MustCompile(`mma|\.(b?f16|t?f32|f64|e4m3)`)
	// An MMA ends with its descriptor, and with whether it adds to the sums that are there.
	mmaDescriptor = regexp.MustCompile(`tcgen05\.mma.*, (%r\d+), %p\d+;`)
)

// faultsOf lists the ways in which PTX could give other bits than its twin, or run too early.
func faultsOf(k TritonKernel, ptx string) (faults []string) {
	var all []string
	for _, match := range instruction.FindAllStringSubmatch(ptx, -1) {
		all = append(all, match[1])
	}
	waited := false
	for _, name := range all {
		waited = waited || name == "griddepcontrol.wait"
		switch {
		case isFloat.MatchString(name) && !slices.Contains(floatInstructions, name),
			strings.HasPrefix(name, "ex2") && k.Name != "triton_paged_attention",
			strings.Contains(name, ".nc"), name == "griddepcontrol.launch_dependents":
			faults = append(faults, name)
		case strings.Contains(name, ".global") && !waited:
			faults = append(faults, name+" before the wait for the previous kernel")
		}
	}
	// A sum that was split among several chains would need additions. The twins have none but for bias and exp.
	if k.Name == "triton_paged_attention" && strings.Contains(ptx, "add.rn.f32") {
		faults = append(faults, "an addition outside the tensor cores")
	}
	if !strings.Contains(ptx, "cp.async.cg.shared.global") {
		faults = append(faults, "no asynchronous copies")
	}
	mmas := mmaDescriptor.FindAllStringSubmatch(ptx, -1)
	if len(mmas) == 0 || len(mmas) != strings.Count(ptx, "tcgen05.mma") {
		faults = append(faults, "no tcgen05.mma, or one of an unknown form")
	}
	for _, mma := range mmas {
		var descriptor uint32
		_, value, _ := strings.Cut(ptx, "mov.b32 "+mma[1]+", ")
		_, _ = fmt.Sscanf(value, "%d", &descriptor) // zero is a fault
		// As in CuTe's InstrDescriptor: dense, not saturated, FP32 sums, and BF16 operands that are not negated.
		if descriptor&0x7ffc != 1<<4|1<<7|1<<10 {
			faults = append(faults, fmt.Sprintf("the instruction descriptor %#x", descriptor))
		}
	}
	return slices.Compact(faults)
}

func TestTritonKernelsUseOnlyTheirTwinsArithmetic(t *testing.T) {
	for _, k := range TritonKernels() {
		text, err := k.PTX()
		if err != nil {
			t.Fatal(err)
		}
		ptx := string(text)
		if faults := faultsOf(k, ptx); faults != nil {
			t.Errorf("%s has %q", k.File, faults)
		}
		for _, line := range []string{".version 8.7", ".target sm_100a", fmt.Sprint(".reqntid ", k.Threads)} {
			if !strings.Contains(ptx, line+"\n") {
				t.Errorf("%s lacks %s", k.File, line)
			}
		}
		if strings.Contains(ptx, "/") {
			t.Errorf("%s has a path or a comment", k.File)
		}
		for right, wrong := range map[string]string{"div.rn.f32": "div.full.f32", "mul.rn.f32": "mul.f32",
			"fma.rn.f32": "fma.rn.ftz.f32", "kind::f16": "kind::tf32", "griddepcontrol.wait;": ""} {
			if strings.Contains(ptx, right) && faultsOf(k, strings.Replace(ptx, right, wrong, 1)) == nil {
				t.Errorf("in %s, %q in place of %q goes unnoticed", k.File, wrong, right)
			}
		}
	}
}

// assemble returns a variant's machine code. It fails if registers spill, or if the driver would find no launch_shape.
func assemble(t *testing.T, ptxas string, k TritonKernel, flags ...string) []byte {
	image, err := k.Image()
	if err != nil {
		t.Fatal(err)
	}
	source, cubin := filepath.Join(t.TempDir(), "kernel.ptx"), filepath.Join(t.TempDir(), "kernel.cubin")
	if err := os.WriteFile(source, bytes.TrimSuffix(image, []byte{0}), 0o600); err != nil {
		t.Fatal(err)
	}
	flags = append(flags, "-arch=sm_100a", "-warn-spills", "-Werror", source, "-o", cubin)
	if out, err := exec.CommandContext(t.Context(), ptxas, flags...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", filepath.Base(ptxas), err, out)
	}
	file, err := elf.Open(cubin)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	section := func(name string) []byte {
		if s := file.Section(name); s != nil {
			data, _ := s.Data()
			return data
		}
		t.Fatalf("the cubin has no %s", name)
		return nil
	}
	shape, _ := binary.Append(nil, binary.LittleEndian, []int32{int32(k.Threads), int32(k.Shared)})
	symbols, _ := file.Symbols()
	i := slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == "launch_shape" })
	if i < 0 || !bytes.HasPrefix(section(".nv.global.init")[symbols[i].Value:], shape) {
		t.Error("the cubin does not have its launch_shape")
	}
	return section(".text." + k.Name)
}

// The generator refuses spills in every variant, with the newer of Triton's two assemblers. Drivers differ, so this
// also tries the older one.
func TestTritonKernelsAssembleWithoutSpills(t *testing.T) {
	assemblers, _ := filepath.Glob(filepath.Join(testenv.Root(), ".tools", "triton", "lib", "python*", "site-packages",
		"triton", "backends", "nvidia", "bin", "ptxas*"))
	if len(assemblers) == 0 {
		testenv.Need(t, "the Triton that scripts/test installs", os.ErrNotExist)
	}
	if !testenv.Long() {
		assemblers = assemblers[:1]
	}
	fullest := []string{"SCALE_BLOCK=128 GATED=1 HEIGHT=128", "DIM=256 HEIGHT=128"}
	for _, k := range TritonKernels() {
		if !testenv.Long() && !slices.Contains(fullest, k.Macros) {
			continue
		}
		t.Run(k.File, func(t *testing.T) {
			for _, ptxas := range assemblers {
				code := assemble(t, ptxas, k)
				// A driver cannot be told not to fuse, so allowing it must make no difference.
				if testenv.Long() && !bytes.Equal(code, assemble(t, ptxas, k, "--fmad=false")) {
					t.Errorf("%s gives other code if it may fuse", filepath.Base(ptxas))
				}
			}
		})
	}
}
