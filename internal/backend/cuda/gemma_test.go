package cuda

import (
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/testenv"
)

// Only the long tests compile the kernels.
func TestGemmaRunsOnEveryCardsTensorCoresWithoutSpills(t *testing.T) {
	cases := []struct {
		release string
		ranks   int
		cache   arith.DType
	}{{"google--gemma-4-26B-A4B", 1, arith.BF16}, {"nvidia--Gemma-4-31B-IT-NVFP4", 2, arith.FP8}}
	forCards(t, everyCapability, func(t *testing.T, card *driver.Device) {
		var specs []kernel.Spec
		for _, c := range cases {
			program := programOfRelease(t, c.release, 2) // one sliding layer and one global layer
			limits := backend.Limits{Rows: 4096, Outputs: 256, SpecRows: 256, Slots: 1, Pages: 10000, Cache: c.cache}
			p := planOfRank(t, card, program, c.ranks, limits)
			if p.plain {
				t.Errorf("%s does not run on the tensor cores alone", c.release)
			}
			specs = append(specs, p.specs...)
		}
		if testenv.Long() {
			compileWithoutSpills(t, card.Capability, specs)
		}
	})
}
