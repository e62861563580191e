package cuda

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/parallel"
)

// These tests read the machine code of the wgmma kernels, because the assembler decides what overlaps.

// prefillSpec returns the first wgmma kernel with some macros that a rank of a released model may use on an H200.
func prefillSpec(t *testing.T, model string, ranks int, macros ...string) kernel.Spec {
	t.Helper()
	limits := backend.Limits{Rows: 4096, Outputs: 8, SpecRows: 8, Slots: 2, Pages: 10000, Context: 100000}
	p := planOnH200(t, model, `"num_hidden_layers": 4`, parallel.Layout{Ranks: ranks}, limits, Options{})
	i := slices.IndexFunc(p.specs, func(s kernel.Spec) bool {
		lacks := func(macro string) bool { return !slices.Contains(strings.Fields(s.Macros), macro) }
		return strings.HasSuffix(s.Name, "_sm90") && !slices.ContainsFunc(macros, lacks)
	})
	if i < 0 {
		t.Fatalf("%s has no wgmma kernel with %q", model, macros)
	}
	return p.specs[i]
}

// tensorCycles returns how long an SM's tensor cores take for a warpgroup's wgmma instructions. m64nNk16 takes N/2
// cycles.
func tensorCycles(code cudatest.SASS) (cycles int) {
	for _, instruction := range code.Only("HGMMA") {
		var n int
		_, _ = fmt.Sscanf(instruction.Opcode, "HGMMA.64x%dx16", &n) // any other form adds nothing
		cycles += n / 2
	}
	return cycles
}

// A warp scheduler issues one instruction in a cycle. If widening and scaling took as many instructions as the tensor
// cores take cycles, they would set the pace.
func TestWideningFP8LeavesTimeForTheTensorCores(t *testing.T) {
	for _, height := range []string{"HEIGHT=112", "HEIGHT=160"} {
		spec := prefillSpec(t, "glm-5.3", 8, "WEIGHT=f8_e4m3", "SCALE_BLOCK=128", "GATED=false", height)
		loop := cudatest.Disassemble(t, hopper, spec).Loops("HGMMA")[0]
		cycles := tensorCycles(loop)
		t.Logf("%s: %d instructions for %d cycles of the tensor cores", height, len(loop), cycles)
		if len(loop) > cycles*4/5 {
			t.Errorf("%s has too many instructions:\n%v", height, loop)
		}
	}
}

func TestTheSoftmaxRunsWhileTheTensorCoresMultiplyValues(t *testing.T) {
	loop := cudatest.Disassemble(t, hopper, prefillSpec(t, "qwen3.8-27b", 1, "DIM=256")).Loops("HGMMA")[0]
	waitsFor := func(pending string) int {
		return slices.IndexFunc(loop, func(i cudatest.Instruction) bool {
			return i.Is("WARPGROUP.DEPBAR") && i.Operands[1] == pending
		})
	}
	scoresDone, valuesDone := waitsFor("0x1"), waitsFor("0x0")
	if scoresDone < 0 || valuesDone < scoresDone {
		t.Fatalf("the loop does not wait for the scores and then for the values:\n%v", loop)
	}
	if overlapped := loop[scoresDone:valuesDone].Count("MUFU.EX2"); overlapped < 24 {
		t.Errorf("only %d of a step's 32 exponentials come between the two waits", overlapped)
	}
}

func TestASpillOrASerializedWGMMAFailsAStrictBuild(t *testing.T) {
	spec := prefillSpec(t, "qwen3.6-35b-a3b", 1, "WEIGHT=bf16", "GATED=false", "HEIGHT=160")
	for _, c := range []struct{ want, file, right, wrong string }{
		{"spilled", spec.Name + ".cu", "specialize_warps<56>", "specialize_warps<24>"},
		{"wait is injected", spec.Name + ".cu", "wgmma_wait<1>();", "sums[0][0] *= 2;"},
		{"serialized", "pipeline.cuh", "store_to_null();", "trap();"},
	} {
		t.Run(c.want, func(t *testing.T) {
			ReplaceInKernel(t, c.file, c.right, c.wrong)
			builder, err := kernel.NewBuilder(cudatest.Compiler(t), hopper)
			must(t, err)
			builder.CacheDir = ""
			builder.Strict = true
			if _, err := builder.Build(spec); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got error %v", err)
			}
		})
	}
}

// With few inputs, as in a rank's share of an expert's down projection, storing takes as long as multiplying.
func TestTheGroupedGEMMsStoresDoNotEachWaitForALoad(t *testing.T) {
	spec := prefillSpec(t, "glm-5.3", 8, "WEIGHT=f8_e4m3", "SCALE_BLOCK=128", "GATED=false", "HEIGHT=112")
	stores, waits, loaded := 0, 0, false
	for _, instruction := range cudatest.Disassemble(t, hopper, spec) {
		switch {
		case instruction.Is("LDS"), instruction.Is("LD"):
			loaded = true
		case instruction.Is("ST"):
			stores++
			waits += int(flag(loaded))
			loaded = false
		}
	}
	if stores < 112 || waits > stores/4 {
		t.Errorf("%d of %d stores follow a load", waits, stores)
	}
}
