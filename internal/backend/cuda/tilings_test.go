package cuda

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
)

var rtxPro6000 = &driver.Device{Capability: 120, SMs: 188, SharedBytes: 99 << 10}

// prefillTiling returns the tiling for weights of the given bits.
func prefillTiling(bits int) groupedGEMMKernel {
	return groupedGEMMKernels[slices.IndexFunc(groupedGEMMKernels, func(k groupedGEMMKernel) bool {
		tiling, ok := k.(groupedGEMMTiling)
		return ok && tiling.prefill == weightFormat{bits: bits}.registerUse()
	})]
}

// The FP8 experts get more tiles than one band has, and some tiles are less than half full. No tile size divides the
// outputs, and the inputs end within a slice and within an FP8 chain.
func TestThePrefillTilingsGiveTheBaselinesBits(t *testing.T) {
	const rows, experts, topK, hidden, width = 270, 3, 2, 272, 144
	for _, bits := range []int{8, 16} {
		t.Run(fmt.Sprint(bits, "-bit"), func(t *testing.T) {
			cudatest.Emulate(t)
			t.Setenv("EMULATOR_CAPABILITY", "120")
			var results []*graph.Value
			program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
				moe := nn.MoE{Experts: experts, TopK: topK, Width: width, Shared: 16, RoutedScale: 1}
				results = append(results, moe.Forward(s, input(hidden)))
			})
			for _, op := range program.Ops {
				if op, ok := op.(*graph.GroupedLinear); ok && bits == 8 {
					op.Matrix.RandomizeQuantized(quant.BlockFP8(quant.Block{Outputs: 128, Inputs: 128}))
				}
			}
			tiling := prefillTiling(bits)
			onlyBaselines(t)
			want := withoutLibrary(t, program, rows, results).step(t, rows-3)
			setList(t, &groupedGEMMKernels, tiling)
			m := withoutLibrary(t, program, rows, results)
			for _, c := range m.moe.choices {
				if c.at(rows) != tiling {
					t.Fatalf("the %v is served by %v", c.shape, c.at(rows))
				}
			}
			if !reflect.DeepEqual(m.step(t, rows-3), want) {
				t.Error("the results differ")
			}
		})
	}
}

func TestATwoStageMatmulGivesTheBaselinesBits(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_CAPABILITY", "120")
	twoStages := matmulTiling{256, 128, 4, 2, 64, 2}
	g := openGPU(t)
	must(t, g.verifyMatmul(matmulShape{maxRows: 133, outputs: 278, inputs: 1277}, arith.BF16, true,
		[]matmulKernel{twoStages}))
	m := &matmul{matmulShape: matmulShape{inputs: 1280, operands: arith.BF16, result: arith.BF16, gated: true}}
	if _, ran := g.functions[twoStages.kernel(m)]; !ran {
		t.Error("the tiling was not offered")
	}
}

// cheapest returns the candidate on offer that loads the least for each multiply-add.
func cheapest[S tunable[C], C interface {
	comparable
	candidate[S]
}](c *choice[S, C], rows int) C {
	offered := c.offered(rtxPro6000, c.layers[0], rows)
	best := offered[0]
	for _, k := range offered {
		if k.cost() < best.cost() {
			best = k
		}
	}
	return best
}

// The card has only mma.sync and 99 KiB for a block, and its prefill is bound by the L2 cache unless tiles are large.
func TestAnRTXPRO6000IsOfferedLargeTilesForPrefill(t *testing.T) {
	const rows = 4096
	for name, want := range map[string]string{"qwen3.6-35b-a3b": "256×128 tiles", "glm-5.3": "256×64 tiles"} {
		p, err := newPlan(rtxPro6000, released(t, name),
			backend.Limits{Rows: rows, Outputs: 8, SpecRows: 8, Slots: 1, Pages: 999}, Options{})
		must(t, err)
		if p.plain {
			t.Errorf("%s does not run on the tensor cores alone", name)
		}
		for shape, c := range p.matmuls.choices {
			if shape.chains() > 1 {
				continue // it has too few outputs for such a tile
			}
			if got := cheapest(c, rows).String(); got != "256×128 tiles" || c.library == nil {
				t.Errorf("%s: the %v has %s at best", name, shape, got)
			}
		}
		experts := 0
		for shape, c := range p.moe.choices {
			if !shape.routed || shape.draft || shape.maxRows < rows {
				continue
			}
			experts++
			k := cheapest(c, rows)
			if spec := k.kernel(c.layers[0]); k.String() != want || macro(spec, "STAGES") < 3 {
				t.Errorf("%s: the %v has %v at best, with %s", name, shape, k, spec.Macros)
			}
		}
		if experts < 2 {
			t.Errorf("%s has %d launches of experts", name, experts)
		}
	}
}

// A kernel that does not wait for its inputs fails only if it overlaps the kernel before it. So the planted mistake
// shows that programmatic dependent launch is in use.
func TestAnRTXPRO6000UsesTheLibraryAndOverlapsKernels(t *testing.T) {
	count := cudatest.Counter(t)
	t.Setenv("EMULATOR_CAPABILITY", "120")
	onlyBaselines(t)
	ReplaceInKernel(t, "matmul.cu", "  await_inputs();\n", "")
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		nn.Linear(s, input(64), 16, graph.Replicated, false)
	})
	m := compileGEMMs(t, openGPU(t), program, 64, nil)
	if calls(count, "library matmuls", func() { m.step(t, 64) }) != 1 {
		t.Error("cuBLASLt was not used")
	}
	if err := m.run(8); err == nil || !strings.Contains(err.Error(), "before await_inputs in matmul") {
		t.Errorf("got error %v", err)
	}
}

// A tile of 64 queries with heads of 256 would need 105 KiB.
func TestAnRTXPRO6000AttendsWithTheTallestTileThatFits(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_CAPABILITY", "120")
	layer := layerCase{record: attentionLayerOf(graph.AttentionSpec{Heads: 3, KVHeads: 1, HeadDim: 256}),
		histories: []int{272}, rows: []int{23}}
	setList(t, &attentionKernels)
	want, _ := layer.run(t)
	attentionKernels = []attentionKernel{wideAttention(48)}
	if got, _ := layer.run(t); !slices.Equal(got, want) {
		t.Error("tiles of 48 queries give other bits")
	}
	p, err := newPlan(rtxPro6000, released(t, "qwen3.8-27b"),
		backend.Limits{Rows: 4096, Outputs: 8, SpecRows: 8, Slots: 1, Pages: 999}, Options{})
	must(t, err)
	if k := cheapest(p.attention.groups[0].choices[prefillTiles], 4096); k != wideAttention(48) {
		t.Errorf("the tallest tiles on offer are %v", k)
	}
}
