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
	"lathe/internal/model"
	"lathe/internal/parallel"
	"lathe/internal/testenv"
)

func TestReleasedMoEsWithGQACompileWithoutSpills(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile these models")
	}
	releases := []string{"MiniMaxAI--MiniMax-M2.7", "zai-org--GLM-4.5-Air", "Qwen--Qwen3-Next-80B-A3B-Instruct",
		"openai--gpt-oss-20b"}
	for capability, shared := range map[int]int{80: 163 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10} {
		t.Run(fmt.Sprint("sm_", capability), func(t *testing.T) {
			card := &driver.Device{Capability: capability, SMs: 132, SharedBytes: shared, GroupedBLAS: true}
			var specs []kernel.Spec
			for _, release := range releases {
				specs = append(specs, kernelsOfRelease(t, card, release)...)
			}
			compileWithoutSpills(t, capability, specs)
		})
	}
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

// kernelsOfRelease returns the kernels of a release's first layers and its MTP head, on one GPU and on one of four.
func kernelsOfRelease(t *testing.T, card *driver.Device, release string) (specs []kernel.Spec) {
	files, err := checkpoint.Open(testenv.Data(t, filepath.Join("released", release)))
	must(t, err)
	changes := `{"num_hidden_layers": 4}`
	if bytes.Contains(files.Config, []byte(`"text_config"`)) {
		changes = `{"text_config": ` + changes + `}`
	}
	config, err := checkpoint.Override(files.Config, []byte(changes), model.Rejects)
	must(t, err)
	m, err := model.Build(config)
	must(t, err)
	m.Randomize()
	if m.HasMTP(nil) {
		must(t, m.AddMTP(nil))
	}
	limits := backend.Limits{Rows: 4096, Outputs: 4096, SpecRows: 4096, Slots: 1, Pages: 10000}
	for _, ranks := range []int{1, 4} {
		program, err := parallel.Rank(m.Program, parallel.Layout{Ranks: ranks}, 0)
		must(t, err)
		p, err := newPlan(card, program, limits, Options{CustomAllReduce: true})
		must(t, err)
		specs = append(specs, p.specs...)
	}
	return specs
}
