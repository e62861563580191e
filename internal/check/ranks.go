package check

import (
	"fmt"
	"math/rand/v2"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/parallel"
)

// rankCases each get one attention head for each rank. The first case's FP8 experts are too small to split, so each
// rank holds whole experts.
var rankCases = []namedCase{
	{"fp8", conformance.Shape{Vocab: 24, Hidden: 16, MLP: 16, Dim: 16, Rotary: 4, DType: arith.FP8,
		Block:  [2]int{4, 128},
		Family: conformance.Latent, KeyDim: 16, ValueDim: 16, SelectedTokens: graph.SpanTokens + 12, PoolSize: 1},
		arith.BF16},
	{"float32", conformance.Shape{Vocab: 48, Hidden: 16, MLP: 8, Dim: 8, Rotary: 2, Tied: true,
		Family: conformance.Latent, KeyDim: 4, ValueDim: 4, SelectedTokens: 24, PoolSize: 4}, arith.F32},
	{"streams", conformance.Shape{Vocab: 48, Hidden: 32, MLP: 128, Dim: 16, Rotary: 4,
		Family: conformance.Streams, KeyDim: 16, ValueDim: 16, SelectedTokens: 24, PoolSize: 4}, arith.BF16},
	{"sinks", conformance.Shape{Vocab: 48, Hidden: 32, MLP: 128, Dim: 16, Rotary: 4, Window: 21, Sinks: true},
		arith.BF16},
	{"dense-mla", conformance.Shape{Vocab: 48, Hidden: 32, MLP: 128, Dim: 16, Rotary: 4, Family: conformance.Mixed,
		KeyDim: 16, ValueDim: 16}, arith.BF16},
}

const stepTimeout = 2 * time.Minute

// OnRanks returns a back end that shards each program and passes the ranks' programs to compile.
func OnRanks(l parallel.Layout,
	compile func([]*graph.Program, backend.Limits) (backend.Executor, error)) conformance.Compile {
	return func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
		ranks, err := parallel.Split(p, l)
		if err != nil {
			return nil, err
		}
		return compile(ranks, limits)
	}
}

// widestLayout uses as many of the visible GPUs as one model can.
func widestLayout(first *cuda.GPU) (l parallel.Layout) {
	for _, n := range parallel.Counts {
		if n <= first.Count {
			l.Ranks = n
		}
	}
	return l
}

// ranks runs a case on as many GPUs as it can, and compares them with the same number of ranks on the CPU.
func ranks(first *cuda.GPU, c conformance.Case, r *Result) error {
	l := widestLayout(first)
	version, missing := driver.NCCLVersion()
	r.Note = fmt.Sprintf("NCCL %s on %d of %d GPUs", version, l.Ranks, first.Count)
	if l.Ranks == 1 {
		if missing != nil {
			r.Note = "nothing was tried: there is one GPU, and no NCCL"
			return nil
		}
		mesh, err := driver.Connect([]*driver.Device{first.Device})
		if err == nil {
			mesh.Close()
		}
		return err
	}
	c.Shape.Heads = l.Ranks
	c.Shape.KVHeads = l.Ranks / 2
	c.Shape.Experts = l.Ranks + 3
	gpus, err := cuda.OpenRanks(0, l.Ranks)
	if err != nil {
		return err
	}
	defer gpus.Close()
	shuffle := rand.New(rand.NewPCG(1, 2))
	return conformance.Target{TensorCores: true, Unsharded: onCPU,
		Compile: OnRanks(l, func(ranks []*graph.Program, limits backend.Limits) (backend.Executor, error) {
			return gpus.Compile(ranks, limits, cuda.Options{Shuffle: shuffle}, stepTimeout)
		}),
		Reference: OnRanks(l, func(ranks []*graph.Program, limits backend.Limits) (backend.Executor, error) {
			return cpu.CompileRanks(ranks, limits, cpu.Options{Threads: 1, ISA: kernel.Available()[0]}, stepTimeout)
		})}.Check(c)
}
