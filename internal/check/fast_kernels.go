package check

import (
	"context"
	"log/slog"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cuda"
	"lathe/internal/model/shapes"
	"lathe/internal/parallel"
)

// fastKernels probes the fast kernels as a first start of the server would, and ignores the cached verdicts. A refusal
// does not fail the check, because the server then uses the kernel's twin and gives the same replies.
func fastKernels(g *cuda.GPU, quick bool, r *Result) error {
	workloads := tinyWorkloads()
	if !quick {
		var err error
		if workloads, err = releasedWorkloads(); err != nil {
			return err
		}
	}
	guard := cuda.NewGuard(cuda.GuardOptions{}, slog.New(slog.DiscardHandler))
	if err := guard.Probe(context.Background(), g, workloads...); err != nil {
		return err
	}
	for _, family := range cuda.Families() {
		r.FastKernels = append(r.FastKernels, guard.Outcome(family))
	}
	return nil
}

// tinyWorkloads have the smallest layers that the fast kernels take.
func tinyWorkloads() []cuda.Workload {
	shape := conformance.Shape{Vocab: 45, Hidden: 64, MLP: 64, Heads: 2, KVHeads: 1, Dim: 128, Rotary: 4,
		DType: arith.FP8, Block: [2]int{64, 128}}
	limits := backend.Limits{Rows: 40, Outputs: 1, Slots: 1, Pages: 20}
	return []cuda.Workload{{Program: shape.Program(), Limits: limits}}
}

// releasedWorkloads have one rank of each released model, as it is usually served, and a vision tower.
func releasedWorkloads() (workloads []cuda.Workload, _ error) {
	ranks := map[string]int{"glm-5.3": 8, "glm-5.3-flash": 4, "qwen3.8-flash-next": 4}
	limits := backend.Limits{Rows: heavy.rows, Outputs: 64, SpecRows: 64, Slots: 64, Pages: 4096}
	for _, name := range shapes.Names() {
		program, err := size{config: shapes.Config(name, `"num_hidden_layers": 4`)}.program(false)
		if err == nil && ranks[name] > 1 {
			program, err = parallel.Rank(program, parallel.Layout{Ranks: ranks[name]}, 0)
		}
		if err != nil {
			return nil, err
		}
		workloads = append(workloads, cuda.Workload{Program: program, Limits: limits})
	}
	towerLimits := backend.TowerLimits(heavy.rows, heavy.rows, arith.BF16)
	return append(workloads, cuda.Workload{Program: largeTower.Program(), Limits: towerLimits}), nil
}
