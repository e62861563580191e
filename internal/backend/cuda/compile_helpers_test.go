package cuda

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/checkpoint"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/testenv"
)

// sharedBytes is the shared memory of a thread block, for each compute capability that kernels are compiled for.
var sharedBytes = map[int]int{80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}

var (
	everyCapability = []int{80, 89, 90, 100, 120}
	// mainCapabilities leaves out Ada, which lies between the others.
	mainCapabilities = []int{80, 90, 100, 120}
)

// forCards runs a subtest with a card of each compute capability.
func forCards(t *testing.T, capabilities []int, test func(t *testing.T, card *driver.Device)) {
	for _, capability := range capabilities {
		shared := sharedBytes[capability]
		card := &driver.Device{Capability: capability, SMs: 132, SharedBytes: shared, GroupedBLAS: true}
		t.Run(fmt.Sprint("sm_", capability), func(t *testing.T) { test(t, card) })
	}
}

// largeSteps are limits under which a plan has the kernels for every size of step.
var largeSteps = backend.Limits{Rows: 4096, Outputs: 4096, SpecRows: 4096, Slots: 1, Pages: 10000}

// planOfRank plans the first rank's share of a program.
func planOfRank(t *testing.T, card *driver.Device, whole *graph.Program, ranks int, limits backend.Limits) *plan {
	program, err := parallel.Rank(whole, parallel.Layout{Ranks: ranks}, 0)
	must(t, err)
	p, err := newPlan(card, program, limits, Options{CustomAllReduce: true})
	must(t, err)
	return p
}

const allLayers = 0

// programOfRelease returns a published config's first layers and any MTP head, with random weights.
func programOfRelease(t *testing.T, release string, layers int) *graph.Program {
	files, err := checkpoint.Open(testenv.Data(t, filepath.Join("released", release)))
	must(t, err)
	config := files.Config
	if layers != allLayers {
		changes := fmt.Sprintf(`{"num_hidden_layers": %d}`, layers)
		if bytes.Contains(config, []byte(`"text_config"`)) {
			changes = `{"text_config": ` + changes + `}`
		}
		config, err = checkpoint.Override(config, []byte(changes), model.Rejects)
		must(t, err)
	}
	m, err := model.Build(config)
	must(t, err)
	m.Randomize()
	if m.HasMTP(nil) {
		must(t, m.AddMTP(nil))
	}
	return m.Program
}

// kernelsOfRelease returns the kernels of a release's first layers and its MTP head, for each number of ranks.
func kernelsOfRelease(t *testing.T, card *driver.Device, release string, layers int, ranks ...int) []kernel.Spec {
	program := programOfRelease(t, release, layers)
	var specs []kernel.Spec
	for _, n := range ranks {
		specs = append(specs, planOfRank(t, card, program, n, largeSteps).specs...)
	}
	return specs
}

// compileWithoutSpills compiles each distinct kernel with the real NVRTC, and fails the test if one spills registers.
func compileWithoutSpills(t *testing.T, capability int, specs []kernel.Spec) {
	builder, err := kernel.NewBuilder(cudatest.Compiler(t), capability)
	must(t, err)
	builder.CacheDir = ""
	builder.Strict = true
	for i, spec := range specs {
		// Dense matmuls differ from those of other tests only in a constant.
		if spec.Name == "matmul" || slices.Index(specs, spec) < i {
			continue
		}
		if _, err := builder.Build(spec); err != nil {
			t.Error(err)
		}
	}
}
