package sim

import (
	"testing"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
	"lathe/internal/parallel"
)

func TestOnlyLathesLongPrefillsArePricedWithGatheredKeys(t *testing.T) {
	const layers = 78
	glm, err := model.Build(shapes.Config("glm-5.3", ""))
	if err != nil {
		t.Fatal(err)
	}
	glm.Randomize()
	rank, err := parallel.Rank(glm.Program, parallel.Layout{Ranks: 8}, 0)
	if err != nil {
		t.Fatal(err)
	}
	pass := NewPass(rank, graph.TargetPass)
	// layerMilliseconds returns the time of a mean layer's exchanges, with its share of the indexers'.
	layerMilliseconds := func(gathers bool, seq SeqLoad) float64 {
		k := only(backend.ExchangeKernel, EstimatedKernels(GPUs["h200"], 8).Quotes[backend.ExchangeKernel].Price)
		k.GathersKeys = gathers
		m := Model{Kernels: k, Bus: 1, Target: pass}
		return 1e3 * m.Seconds(Load{Seqs: []SeqLoad{seq}}) / layers
	}

	for _, c := range []struct {
		seq  SeqLoad
		want float64
	}{{SeqLoad{Computed: 4096, Rows: 4096}, 0.38}, {SeqLoad{Computed: 100_000 - 4096, Rows: 4096}, 0.73}} {
		got := layerMilliseconds(true, c.seq)
		t.Logf("%+v: %.2f ms a layer, or %.2f with keys gathered", c.seq, layerMilliseconds(false, c.seq), got)
		if !near(got, c.want, 0.05) {
			t.Errorf("%+v: got %.2f ms, want %.2f", c.seq, got, c.want)
		}
	}
	turn := SeqLoad{Computed: 100_000, Rows: 500}
	if layerMilliseconds(true, turn) != layerMilliseconds(false, turn) {
		t.Error("a short turn gathers keys")
	}
	if !EstimatedKernels(GPUs["h200"], 8).GathersKeys || OpenKernels(GPUs["h200"], 8).GathersKeys {
		t.Error("only Lathe's kernels should gather keys")
	}
}
