package cuda

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/checkpoint"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/testenv"
)

// Only the long tests compile the kernels.
func TestGemmaRunsOnEveryCardsTensorCoresWithoutSpills(t *testing.T) {
	for capability, shared := range map[int]int{80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10,
		120: 99 << 10} {
		t.Run(fmt.Sprint("sm_", capability), func(t *testing.T) {
			card := &driver.Device{Capability: capability, SMs: 132, SharedBytes: shared, GroupedBLAS: true}
			specs := slices.Concat(
				gemmaKernels(t, card, "google--gemma-4-26B-A4B", 1, arith.BF16),
				gemmaKernels(t, card, "nvidia--Gemma-4-31B-IT-NVFP4", 2, arith.FP8),
			)
			if !testenv.Long() {
				return
			}
			compileWithoutSpills(t, capability, specs)
		})
	}
}

// gemmaKernels returns the kernels of one sliding layer and one global layer of a release.
func gemmaKernels(t *testing.T, card *driver.Device, release string, ranks int, cache arith.DType) []kernel.Spec {
	files, err := checkpoint.Open(testenv.Data(t, filepath.Join("released", release)))
	must(t, err)
	config, err := checkpoint.Override(files.Config, []byte(`{"text_config": {"num_hidden_layers": 2}}`), model.Rejects)
	must(t, err)
	m, err := model.Build(config)
	must(t, err)
	m.Randomize()
	program, err := parallel.Rank(m.Program, parallel.Layout{Ranks: ranks}, 0)
	must(t, err)
	limits := backend.Limits{Rows: 4096, Outputs: 256, SpecRows: 256, Slots: 1, Pages: 10000, Cache: cache}
	p, err := newPlan(card, program, limits, Options{CustomAllReduce: true})
	must(t, err)
	if p.plain {
		t.Errorf("%s does not run on the tensor cores alone", release)
	}
	return p.specs
}
