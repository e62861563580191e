package cuda

import (
	"fmt"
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

// These models bring grouped routing, MLA without an indexer, and their own numbers of heads. Their matmuls differ from
// other models' only in constants.
func TestDeepSeeksRelativesCompileWithoutSpills(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile these models")
	}
	compiler := cudatest.Compiler(t)
	releases := map[string]int{"zai-org--GLM-4.7-Flash": 1, "deepseek-ai--DeepSeek-R1": 8,
		"deepseek-ai--DeepSeek-V3.2": 8, "moonshotai--Kimi-K2.5": 8}
	for capability, shared := range map[int]int{80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10,
		120: 99 << 10} {
		t.Run(fmt.Sprint("sm_", capability), func(t *testing.T) {
			card := &driver.Device{Capability: capability, SMs: 132, SharedBytes: shared, GroupedBLAS: true}
			builder, err := kernel.NewBuilder(compiler, capability)
			must(t, err)
			builder.CacheDir = ""
			builder.Strict = true
			var built []kernel.Spec
			for release, ranks := range releases {
				for _, spec := range releasedSpecs(t, card, release, ranks) {
					if spec.Name == "matmul" || slices.Contains(built, spec) {
						continue
					}
					built = append(built, spec)
					if _, err := builder.Build(spec); err != nil {
						t.Errorf("%s: %v", release, err)
					}
				}
			}
			t.Log(len(built), "kernels")
		})
	}
}

// releasedSpecs returns the kernels of one rank of a released model.
func releasedSpecs(t *testing.T, card *driver.Device, release string, ranks int) []kernel.Spec {
	files, err := checkpoint.Open(testenv.Data(t, "released/"+release))
	must(t, err)
	m, err := model.Build(files.Config)
	must(t, err)
	m.Randomize()
	if m.HasMTP(nil) {
		must(t, m.AddMTP(nil))
	}
	rank, err := parallel.Rank(m.Program, parallel.Layout{Ranks: ranks}, 0)
	must(t, err)
	limits := backend.Limits{Rows: 4096, Outputs: 4096, SpecRows: 4096, Slots: 1, Pages: 10000}
	p, err := newPlan(card, rank, limits, Options{CustomAllReduce: true})
	must(t, err)
	return p.specs
}
