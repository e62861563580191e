// Package check tests a user's own device for `lathe check`. It checks that the device computes what the reference back
// end does and that batching changes no bit, and it times the kernels.
//
// The names of checks are values of --only and are stored in reports, so they must not change.
package check

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/ref"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// Check is one test. Earlier checks in a list cover less, so the first one that fails locates the problem best.
type Check struct {
	Name string
	// Run takes a nil GPU for the CPU. It may add figures to the result.
	Run func(*cuda.GPU, *Result) error
}

// A namedCase is one run of the conformance suite.
type namedCase struct {
	name  string
	shape conformance.Shape
	cache arith.DType
}

// On a GPU, the first case uses no tensor cores, the second uses them only for attention, and later 16-bit cases use
// them for matmuls too.
var smallCases = []namedCase{
	{"float32", conformance.Shape{Vocab: 177, Hidden: 37, MLP: 50, Heads: 2, KVHeads: 1, Dim: 22, Rotary: 9,
		DType: arith.BF16}, arith.F32},
	{"attention", conformance.Shape{Vocab: 45, Hidden: 24, MLP: 9, Heads: 7, KVHeads: 1, Dim: 40, Rotary: 20,
		Tied: true, DType: arith.F32}, arith.BF16},
	{"bf16", conformance.Shape{Vocab: 141, Hidden: 67, MLP: 90, Heads: 6, KVHeads: 2, Dim: 16, Rotary: 8, Tied: true,
		DType: arith.BF16}, arith.BF16},
	{"f16", conformance.Shape{Vocab: 33, Hidden: 20, MLP: 30, Heads: 1, KVHeads: 1, Dim: 2, Rotary: 1,
		DType: arith.F16}, arith.BF16},
	{"streams-float32", hybrid(conformance.Streams, arith.FP8, 19, 10, 6), arith.F32},
	{"latent-float32", groupedExperts(hybrid(conformance.Latent, arith.BF16, 19, 10, 6)), arith.F32},
	{"gated", hybrid(conformance.Gated, arith.BF16, 32, 144, 16), arith.BF16},
	{"streams", hybrid(conformance.Streams, arith.BF16, 16, 16, 16), arith.BF16},
	{"latent-fp8", hybrid(conformance.Latent, arith.FP8, 144, 16, 16), arith.BF16},
	{"fp8-cache", conformance.Shape{Vocab: 33, Hidden: 20, MLP: 9, Heads: 2, KVHeads: 1, Dim: 22, Rotary: 9,
		DType: arith.BF16}, arith.FP8},
	{"fp8-cache-streams", hybrid(conformance.Streams, arith.BF16, 16, 16, 16), arith.FP8},
	{"mixed-attention", hybrid(conformance.Mixed, arith.BF16, 16, 16, 16), arith.BF16},
	{"quantized-float32", quantized(conformance.Dense, 37, 10, 50), arith.F32},
	{"quantized", quantized(conformance.Gated, 144, 16, 48), arith.BF16},
}

// groupedExperts lets each row select from only two of three groups of experts.
func groupedExperts(shape conformance.Shape) conformance.Shape {
	shape.Experts = 9
	shape.ExpertGroups = graph.ExpertGroups{Count: 3, TopK: 2}
	return shape
}

// quantized mixes the released formats. Some neighbours share one, so that their launches are merged.
func quantized(family conformance.Family, hidden, dim, mlp int) conformance.Shape {
	shape := hybrid(family, arith.BF16, hidden, dim, mlp)
	nvfp4 := quant.NVFP4(quant.GlobalDivisor)
	shape.Schemes = []quant.Scheme{nvfp4, nvfp4, nvfp4, quant.Integers(quant.UInt4, 32, arith.F16, true), quant.MXFP4,
		quant.Integers(quant.UInt8, 256, arith.BF16, false), quant.NVFP4(quant.GlobalFactor)}
	return shape
}

// The small towers' images are long enough to reach a second attention span. The large tower has the heads of Qwen's.
var (
	smallTowers = []conformance.TowerCase{{Heads: 1, Dim: 12, MLP: 19, Height: 5, Width: 13, Cache: arith.F32},
		{Heads: 2, Dim: 8, MLP: 21, Height: 13, Width: 5}}
	largeTower = conformance.TowerCase{Heads: 16, Dim: 72, MLP: 4304, Height: 20, Width: 31}
)

// farCases use pages that lie more than the given bytes into the KV cache. In 16 bits, a page of dense attention has 1
// KiB, and a page of sparse attention up to 2 KiB.
func farCases(beyond int) []conformance.FarCase {
	narrow, wide := beyond/1024+3, beyond/2048+3
	return []conformance.FarCase{{Cache: arith.F32, Pages: wide}, {Sparse: true, Cache: arith.F32, Pages: wide},
		{Pages: narrow}, {Sparse: true, Pages: narrow}}
}

func hybrid(family conformance.Family, format arith.DType, hidden, dim, mlp int) conformance.Shape {
	return conformance.Shape{Vocab: 45, Hidden: hidden, MLP: mlp, Heads: 3, KVHeads: 1, Dim: dim, Rotary: 4,
		DType: format, Block: [2]int{4, 128},
		Family: family, KeyDim: 16, ValueDim: mlp + 2, Experts: 5, SelectedTokens: graph.SpanTokens + 12, PoolSize: 4}
}

// realShape has two of Qwen3-0.6B's layers, and its vocabulary.
var realShape = conformance.Shape{Vocab: 151936, Hidden: 1024, MLP: 3072, Heads: 16, KVHeads: 8, Dim: 128, Rotary: 64,
	Tied: true, DType: arith.BF16}

// large-gated has the heads of Qwen3.6, and large-latent has an MLA cache of GLM's size and DeepSeek's groups.
var largeCases = []namedCase{
	{"large-float32", realShape, arith.F32},
	{"large-bf16", realShape, arith.BF16},
	{"large-gated", conformance.Shape{Vocab: 2000, Hidden: 1024, MLP: 512, Heads: 16, KVHeads: 2, Dim: 256, Rotary: 32,
		Family: conformance.Gated, KeyDim: 128, ValueDim: 128, Experts: 32}, arith.BF16},
	{"large-latent", conformance.Shape{Vocab: 2000, Hidden: 1024, MLP: 512, Heads: 64, KVHeads: 1, Dim: 512, Rotary: 32,
		DType: arith.FP8, Block: [2]int{64, 128},
		Family: conformance.Latent, KeyDim: 128, ValueDim: 128, Experts: 32, SelectedTokens: 400, PoolSize: 1,
		ExpertGroups: graph.ExpertGroups{Count: 8, TopK: 4}}, arith.BF16},
	// This has the widths of gpt-oss, with its experts split between two ranks.
	{"large-sinks", conformance.Shape{Vocab: 2000, Hidden: 2880, MLP: 1440, Heads: 64, KVHeads: 8, Dim: 64, Rotary: 32,
		Scheme: quant.MXFP4, Experts: 8, Window: 128, Sinks: true}, arith.BF16},
	{"large-fp8-cache", realShape, arith.FP8},
}

// largeBlockCases give block drafters real heads on the tensor cores, and a real vocabulary to choose candidates from.
var largeBlockCases = []conformance.Case{
	{Shape: realShape, Cache: arith.BF16, Seed: 1, MTP: true, Block: conformance.DFlash2},
	{Shape: realShape, Cache: arith.F32, Seed: 2, MTP: true, Block: conformance.DSpark},
}

// sandwichCases have Gemma's blocks. The last is too large for the quick checks: it has heads of 256 and 512, and norms
// that a whole thread block sums.
var sandwichCases = []namedCase{
	{"sandwich-float32", hybrid(conformance.Sandwich, arith.BF16, 19, 10, 6), arith.F32},
	{"sandwich", hybrid(conformance.Sandwich, arith.BF16, 16, 16, 16), arith.BF16},
	{"large-sandwich", conformance.Shape{Vocab: 300, Hidden: 576, MLP: 64, Heads: 2, KVHeads: 1, Dim: 256,
		Rotary: 128, Family: conformance.Sandwich, Experts: 8}, arith.BF16},
}

// List returns the checks for a GPU or for the CPU. With quick, they use only tiny models.
func List(gpu, quick bool) (checks []Check) {
	cases := smallCases
	towers := smallTowers
	beyond := 0
	if !quick {
		beyond = 4 << 30
	}
	if gpu {
		checks = append(checks, Check{"products", func(g *cuda.GPU, _ *Result) error { return g.VerifyMatmuls() }})
		checks = append(checks, tensorCoreChecks()...)
		checks = append(checks, judged("norms", wideNorms), Check{"invariance/shared-prefix", sharedPrefix})
		checks = append(checks, Check{"fast-kernels",
			func(g *cuda.GPU, r *Result) error { return fastKernels(g, quick, r) }})
		if !quick {
			cases = slices.Concat(cases, largeCases)
			towers = append(slices.Clip(towers), largeTower)
		}
	}
	cases = slices.Concat(cases, sandwichCases[:2])
	if gpu && !quick {
		cases = append(cases, sandwichCases[2])
	}
	for i, c := range cases {
		checks = append(checks, Check{"conformance/" + c.name, func(g *cuda.GPU, _ *Result) error {
			return Target(g).Check(conformance.Case{Shape: c.shape, Cache: c.cache, Seed: uint64(i),
				MTP: c.shape.Family != conformance.Gated && i%3 != 2})
		}})
	}
	checks = append(checks, Check{"conformance/draft-model", func(g *cuda.GPU, _ *Result) error {
		return Target(g).Check(conformance.Case{Shape: hybrid(conformance.Gated, arith.BF16, 16, 16, 14), Seed: 1,
			MTP: true, DraftModel: true})
	}})
	checks = append(checks, Check{"conformance/reused-selection", func(g *cuda.GPU, _ *Result) error {
		return Target(g).Check(conformance.Case{Shape: hybrid(conformance.Latent, arith.BF16, 16, 16, 16), Seed: 1,
			MTP: true})
	}})
	for _, c := range conformance.BlockCases() {
		checks = append(checks, Check{fmt.Sprint("conformance/", c.Block),
			func(g *cuda.GPU, _ *Result) error { return Target(g).Check(c) }})
	}
	for i := 0; gpu && !quick && i < len(largeBlockCases); i++ {
		c := largeBlockCases[i]
		checks = append(checks, Check{fmt.Sprint("conformance/large-", c.Block),
			func(g *cuda.GPU, _ *Result) error { return Target(g).Check(c) }})
	}
	for _, c := range conformance.WindowCases() {
		checks = append(checks, Check{fmt.Sprint("conformance/window-", c.Shape.Window),
			func(g *cuda.GPU, _ *Result) error { return Target(g).Check(c) }})
	}
	for _, c := range conformance.SinkCases() {
		checks = append(checks, Check{fmt.Sprint("conformance/sinks-", c.Shape.Dim),
			func(g *cuda.GPU, _ *Result) error { return Target(g).Check(c) }})
	}
	for _, c := range towers {
		checks = append(checks, Check{fmt.Sprintf("tower/%d-%v", c.Dim, c.Cache),
			func(g *cuda.GPU, _ *Result) error { return Target(g).CheckTower(c) }})
	}
	checks = append(checks, Check{"position-1048575", func(g *cuda.GPU, _ *Result) (err error) {
		for _, c := range farCases(beyond) {
			_, caseErr := Target(g).CheckFar(c)
			err = errors.Join(err, caseErr)
		}
		return err
	}})
	for i := 0; gpu && i < len(rankCases) && (i == 0 || !quick); i++ {
		c := rankCases[i]
		checks = append(checks, Check{"ranks/" + c.name, func(g *cuda.GPU, r *Result) error {
			return ranks(g, conformance.Case{Shape: c.shape, Cache: c.cache, Seed: uint64(i), MTP: i != 1}, r)
		}})
	}
	dense := tiny
	if gpu && !quick {
		dense = large
	}
	for i, s := range append([]size{dense}, hybrids(quick || !gpu)...) {
		suffix := ""
		if i > 0 {
			suffix = "/" + s.name
		}
		checks = append(checks, Check{"invariance" + suffix,
			func(g *cuda.GPU, _ *Result) error { return invariance(g, s) }})
		if gpu {
			checks = append(checks, Check{"kernels" + suffix,
				func(g *cuda.GPU, r *Result) error { return timeKernels(g, s, r) }})
		}
	}
	if gpu {
		checks = append(checks,
			Check{"kernels/prefill", func(g *cuda.GPU, r *Result) error { return timePrefill(g, quick, r) }},
			Check{"kernels/key-gather", func(g *cuda.GPU, r *Result) error { return timeKeyGather(g, quick, r) }})
		checks = append(checks, Check{"ranks/custom-all-reduce",
			func(g *cuda.GPU, r *Result) error { return customAllReduce(g, quick, r) }})
	}
	return checks
}

// Target returns a device in the form that the conformance suite takes. A GPU chooses its kernels at random. It is
// compared with the CPU back end, which has the reference's bits and is fast enough for real widths.
func Target(g *cuda.GPU) conformance.Target {
	if g == nil {
		return conformance.Target{Compile: onCPU, Reference: ref.Compile, CompileTower: towerOnCPU,
			ReferenceTower: ref.CompileTower}
	}
	o := cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 2))}
	return conformance.Target{Reference: onCPU, ReferenceTower: towerOnCPU, TensorCores: true, Compile: onGPU(g, o),
		CompileTower: func(p *graph.Program, limits backend.Limits) (backend.Encoder, error) {
			return g.CompileTower(p, limits, o)
		}}
}

func onCPU(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
	return cpu.Compile(p, limits, cpuOptions())
}

func towerOnCPU(p *graph.Program, limits backend.Limits) (backend.Encoder, error) {
	return cpu.CompileTower(p, limits, cpuOptions())
}

func cpuOptions() cpu.Options {
	return cpu.Options{Threads: min(runtime.GOMAXPROCS(0), 8), ISA: kernel.Available()[0]}
}

func onGPU(g *cuda.GPU, o cuda.Options) conformance.Compile {
	return func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
		executor, err := g.Compile(p, limits, o)
		if err != nil {
			return nil, err
		}
		return executor, nil
	}
}
