package cuda

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
	"lathe/internal/parallel"
	"lathe/internal/spec/selfdraft"
	"lathe/internal/testenv"
)

// Spilled registers cost more than any tuning gains, so here they are errors.
func TestEveryKernelCompilesForEveryCardWithoutSpills(t *testing.T) {
	compiler := cudatest.Compiler(t)
	large := conformance.Shape{Vocab: 151936, Hidden: 4096, MLP: 4096, Heads: 32, KVHeads: 8, Dim: 128, Rotary: 64}
	grouped := large
	half := large
	odd := conformance.Shape{Vocab: 77, Hidden: 37, MLP: 50, Heads: 2, KVHeads: 1, Dim: 22, Rotary: 9}
	grouped.KVHeads, grouped.Heads = 4, 28
	half.DType = arith.F16
	half.Dim = 64
	half.Rotary = 32
	capabilities := []int{80, 90, 120} // the others lie between these
	if testenv.Long() {
		capabilities = everyCapability
	}
	forCards(t, capabilities, func(t *testing.T, card *driver.Device) {
		var specs []kernel.Spec
		addProgram := func(program *graph.Program, cache arith.DType, rows int) {
			p, err := newPlan(card, program,
				backend.Limits{Rows: rows, Outputs: rows, SpecRows: rows, Slots: 1, Pages: 10000, Cache: cache},
				Options{CustomAllReduce: true})
			must(t, err)
			for _, spec := range p.specs {
				if !slices.Contains(specs, spec) {
					specs = append(specs, spec)
				}
			}
		}
		add := func(shape conformance.Shape, cache arith.DType, rows int) {
			addProgram(shape.WithDrafter(false), cache, rows)
		}
		add(large, arith.BF16, 4096)
		add(large, arith.F32, 8)
		add(grouped, arith.BF16, 8)
		// addSome keeps only the kernels that are special to an FP8 KV cache or to a tower.
		addSome := func(program *graph.Program, cache arith.DType) {
			isTower := program.Tower != nil
			before := len(specs)
			addProgram(program, cache, 4096)
			specs = append(specs[:before], slices.DeleteFunc(specs[before:], func(s kernel.Spec) bool {
				if isTower {
					return s.Name == "matmul"
				}
				return !strings.Contains(s.Macros+s.Generated, "cached8")
			})...)
		}
		// Of a model with sliding windows, only the attention kernels are special.
		for _, dim := range []int{128, 256} {
			windowed := large
			windowed.Dim = dim
			windowed.Window = 4096
			windowed.WindowOnly = true
			before := len(specs)
			addProgram(windowed.Program(), arith.BF16, 4096)
			specs = append(specs[:before], slices.DeleteFunc(specs[before:], func(s kernel.Spec) bool {
				return !strings.Contains(s.Macros, "WINDOW=4096")
			})...)
		}
		if card.Capability == 90 || testenv.Long() {
			addSome(large.Program(), arith.FP8)
			addSome(conformance.TowerCase{Heads: 16, Dim: 72, MLP: 4304}.Program(), arith.BF16)
			for _, name := range []string{"qwen3.8-27b", "qwen3.8-flash-next", "glm-5.3"} {
				addSome(released(t, name), arith.FP8)
			}
		}
		if card.Capability == 90 || testenv.Long() {
			// Their dense matmuls differ from large's only in a constant.
			for _, name := range shapes.Names() {
				before := len(specs)
				addProgram(released(t, name), arith.BF16, 4096)
				specs = append(specs[:before],
					slices.DeleteFunc(specs[before:], func(s kernel.Spec) bool { return s.Name == "matmul" })...)
			}
		}
		if card.Capability == 90 {
			for _, name := range []string{"glm-5.3", "glm-5.3-flash"} {
				before := len(specs)
				rank, err := parallel.Rank(released(t, name), parallel.Layout{Ranks: 8}, 1)
				must(t, err)
				addProgram(rank, arith.BF16, 4096)
				specs = append(specs[:before],
					slices.DeleteFunc(specs[before:], func(s kernel.Spec) bool { return s.Name == "matmul" })...)
			}
			add(conformance.RandomShape(rand.New(rand.NewPCG(1, 1)), conformance.Latent), arith.F32, 8)
			add(half, arith.BF16, 8)
			add(odd, arith.BF16, 8)
			for _, spec := range kernelsOfBlockDrafter(t, card, releasedBlockDrafters[0], 1) {
				if strings.HasPrefix(spec.Name, "draft_") {
					specs = append(specs, spec)
				}
			}
		}

		builder, err := kernel.NewBuilder(compiler, card.Capability)
		must(t, err)
		builder.CacheDir = ""
		builder.Strict = true
		for _, name := range builder.Names() {
			used := slices.ContainsFunc(specs, func(s kernel.Spec) bool { return s.Name == name })
			if card.Capability == 90 && !used {
				t.Errorf("no program uses %s.cu", name)
			}
		}
		t.Log(len(specs), "kernels")
		var group errgroup.Group
		group.SetLimit(runtime.NumCPU())
		for _, spec := range specs {
			group.Go(func() error {
				if _, err := builder.Build(spec); err != nil {
					t.Error(err)
				}
				return nil
			})
		}
		must(t, group.Wait())
	})
}

// By default, this compiles only the kernels with the most sums, in the formats that take the most registers.
func TestEveryQuantizedFormatCompilesWithoutSpills(t *testing.T) {
	compiler := cudatest.Compiler(t)
	cards := []*driver.Device{h200}
	names := []string{"NVFP4 divisor", "INT4 128 zero"}
	if testenv.Long() {
		names = append(names, "MXFP4", "INT4 32 zero", "INT8 128", "FP8 row")
		cards = append(cards, rtxPro6000, &driver.Device{Capability: 80, SMs: 108, SharedBytes: 163 << 10})
	}
	quick := map[string]string{"NVFP4 divisor": "HALF=128 HEIGHT=160", "INT4 128 zero": "HALF=128 HEIGHT=112"}
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for _, card := range cards {
		builder, err := kernel.NewBuilder(compiler, card.Capability)
		must(t, err)
		builder.CacheDir = ""
		builder.Strict = true
		for _, name := range names {
			specs := formatSpecs(t, card, releasedSchemes[name], 4096)
			if !testenv.Long() {
				tiling := quick[name]
				i := slices.IndexFunc(specs, func(s kernel.Spec) bool { return strings.Contains(s.Macros, tiling) })
				specs = specs[i : i+1]
			}
			for _, spec := range specs {
				group.Go(func() error {
					if _, err := builder.Build(spec); err != nil {
						t.Error(err)
					}
					return nil
				})
			}
		}
	}
	must(t, group.Wait())
}

func released(t *testing.T, name string) *graph.Program {
	m, err := model.Build(shapes.Config(name, `"num_hidden_layers": 4`))
	must(t, err)
	must(t, m.AddMTP(nil))
	selfdraft.QuantizeDrafter(m.Program)
	return m.Program
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
