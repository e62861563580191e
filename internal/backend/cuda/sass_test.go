package cuda

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/parallel"
	"lathe/internal/quant"
	"lathe/internal/testenv"
)

// These tests read the machine code for an H200, because the compiler may move a load to where it hides no latency.

// minBytesInFlight is what each SM must have requested at all times to read 3.8 TB/s, by Little's law. It assumes that
// a read takes 0.8 µs under load.
const minBytesInFlight = 3.8e12 * 0.8e-6 / 132

var decodeLimits = backend.Limits{Rows: 8, Outputs: 8, SpecRows: 8, Slots: 2, Pages: 10000, Context: 100000}

// bytesInFlight returns what a block has requested while it multiplies one stage of its ring. The main loop must refill
// the ring before it multiplies, and must wait for no other load of weights or keys.
func bytesInFlight(t *testing.T, spec kernel.Spec, threads int) int {
	t.Helper()
	loops := cudatest.Disassemble(t, h200.Capability, spec).Loops("LDGSTS")
	loops = slices.DeleteFunc(loops, func(loop cudatest.SASS) bool { return loop.Count("BAR") == 0 })
	if len(loops) != 1 {
		t.Fatalf("%s has %d loops that fill a ring", spec.Macros, len(loops))
	}
	loop := loops[0]
	pending := loop.PendingCopyGroups()
	if len(pending) != 1 || loop.Count("HMMA") == 0 || loop.Count("LDG.E.64", "LDG.E.128") > 0 {
		t.Fatalf("the main loop of %s is not pipelined:\n%v", spec.Macros, loop)
	}
	copies := 0
	for _, instruction := range loop.Before("HMMA").Only("LDGSTS") {
		if wideCopy.MatchString(instruction.Opcode) {
			copies++
		}
	}
	t.Logf("%s: %d instructions in the main loop, of which %d are mma and %d copy 16 bytes; %d stages are in flight",
		spec.Macros, len(loop), loop.Count("HMMA"), copies, pending[0]+1)
	return (pending[0] + 1) * copies * 16 * threads
}

var wideCopy = regexp.MustCompile(`\.128\b`)

func macro(spec kernel.Spec, name string) int {
	n, _ := strconv.Atoi(regexp.MustCompile(`\b` + name + `=(\d+)`).FindStringSubmatch(spec.Macros)[1])
	return n
}

func TestGroupedGEMMsKeepEnoughBytesInFlight(t *testing.T) {
	var specs []kernel.Spec
	for name, ranks := range map[string]int{"glm-5.3": 8, "qwen3.6-35b-a3b": 1} {
		p := planOnH200(t, name, `"num_hidden_layers": 4`, parallel.Layout{Ranks: ranks}, decodeLimits, Options{})
		for _, c := range p.moe.choices {
			layer := c.layers[0]
			if layer.maxInputs < 2048 {
				continue // a block requests most of its short rows before it enters the loop
			}
			for _, k := range c.offered(h200, layer, decodeLimits.Rows)[1:] { // the baseline is for prefill
				if spec := k.kernel(layer); !slices.Contains(specs, spec) {
					specs = append(specs, spec)
				}
			}
		}
	}
	if len(specs) < 4 {
		t.Fatalf("the models have only the kernels %v", specs)
	}
	for _, spec := range specs {
		threads := 32 * macro(spec, "OUT_WARPS") * macro(spec, "DEPTH_WARPS")
		// The inputs come from the L2 cache, so they do not count.
		inputs := (macro(spec, "STAGES") - 1) * 8 * macro(spec, "ROW_TILES") * 2 * macro(spec, "DEPTH")
		if weights := bytesInFlight(t, spec, threads) - inputs; float64(weights) < minBytesInFlight {
			t.Errorf("%s has %d bytes of weights in flight", spec.Macros, weights)
		}
	}
}

// formatSpecs returns the kernels that a card is offered for experts and their shared expert in a scheme.
func formatSpecs(t *testing.T, card *driver.Device, scheme quant.Scheme, rows int) (specs []kernel.Spec) {
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		nn.MoE{Experts: 16, TopK: 2, Width: 2048, Shared: 2048, RoutedScale: 1}.Forward(s, input(4096))
	})
	quantizeGEMMs(program, scheme)
	p, err := newPlan(card, program, backend.Limits{Rows: rows, Outputs: 1, Slots: 1, Pages: 999}, Options{})
	must(t, err)
	return slices.DeleteFunc(p.specs, func(s kernel.Spec) bool { return !strings.Contains(s.Name, "grouped_gemm") })
}

// At its full bandwidth, an H100's SM receives 14.5 bytes in a cycle. It can issue four instructions in a cycle, of
// which two may go to the integer ALU.
func TestDecodingEachFormatLeavesIssueSlotsToSpare(t *testing.T) {
	const bytesPerCycle = 3.35e12 / 132 / 1.755e9
	names := []string{"NVFP4", "INT4 128 zero"}
	if testenv.Long() {
		names = append(names, "MXFP4", "INT8 128", "INT4 32", "INT4 32 zero", "INT8 row", "FP8 row")
	}
	for _, name := range names {
		specs := formatSpecs(t, h200, releasedSchemes[name], decodeLimits.Rows)
		spec := specs[slices.IndexFunc(specs, func(s kernel.Spec) bool {
			return strings.Contains(s.Macros, "OUT_WARPS=4 DEPTH_WARPS=1 OUT_TILES=1 ROW_TILES=1")
		})]
		inputs := (macro(spec, "STAGES") - 1) * 8 * 2 * macro(spec, "DEPTH")
		if weights := bytesInFlight(t, spec, 128) - inputs; float64(weights) < minBytesInFlight {
			t.Errorf("%s has %d bytes of weights in flight", name, weights)
		}

		loop := cudatest.Disassemble(t, h200.Capability, spec).Loops("HMMA")[0]
		cycles := 16 * 128 / bytesPerCycle // a warp reads 128 bytes of each of its rows, not counting their scales
		issue := float64(len(loop)) / (4 * cycles)
		integers := loop.Count("LOP3", "SHF", "PRMT", "IADD3", "ISETP", "SEL", "LEA", "VIMNMX", "MOV")
		alu := float64(integers) / (2 * cycles)
		t.Logf("%s: %.3f instructions for a byte; the full bandwidth takes %.0f%% of the issue slots and %.0f%% of the ALU",
			name, float64(len(loop))/(16*128), 100*issue, 100*alu)
		if max(issue, alu) > 1 { // three quarters of the bandwidth then leave a quarter of the slots free
			t.Errorf("%s has too many instructions:\n%v", name, loop)
		}
	}
}

func TestAttentionWithHeadsOf256KeepsEnoughBytesInFlight(t *testing.T) {
	p := planOnH200(t, "qwen3.8-27b", `"num_hidden_layers": 4`, parallel.Layout{Ranks: 1}, decodeLimits, Options{})
	c := p.attention.groups[0].choices[decodeTiles]
	if got := bytesInFlight(t, c.baseline.kernel(c.layers[0]), 256); float64(got) < minBytesInFlight {
		t.Errorf("%d bytes are in flight", got)
	}
}
