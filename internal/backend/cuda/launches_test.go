package cuda

import (
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/model"
	"lathe/internal/model/shapes"
	"lathe/internal/parallel"
)

var h200 = &driver.Device{Capability: 90, SMs: 132, SharedBytes: 227 << 10}

// planOnH200 plans one rank of a released model. overrides changes its config.json.
func planOnH200(t *testing.T, name, overrides string, layout parallel.Layout, limits backend.Limits, o Options) *plan {
	t.Helper()
	m, err := model.Build(shapes.Config(name, overrides))
	must(t, err)
	m.Randomize()
	rank, err := parallel.Rank(m.Program, layout, layout.Ranks-1)
	must(t, err)
	p, err := newPlan(h200, rank, limits, o)
	must(t, err)
	return p
}

func TestTheLaunchesAndCollectivesOfAGLMStep(t *testing.T) {
	const layers, indexers = 78, 21
	count := func(contextRanks int, o Options) launchCount {
		p := planOnH200(t, "glm-5.3", "", parallel.Layout{Ranks: 8, Context: contextRanks},
			backend.Limits{Rows: 256, Outputs: 256, SpecRows: 256, Slots: 64, Pages: 100000, Context: 200000}, o)
		target := p.passes[graph.TargetPass]
		found := countLaunches(h200, slices.Concat(target.body, target.output), maxOneShotRows)
		t.Logf("-dcp %d, custom all-reduce %t: %+v", contextRanks, o.CustomAllReduce, found)
		return found
	}

	// Outside the layers, the embedding has an all-reduce and the logits have an all-gather.
	usual := count(1, Options{})
	if usual.kernels > 14*layers || usual.collectives != 2*layers+2 {
		t.Errorf("a step has %+v", usual)
	}
	if got := count(1, Options{CustomAllReduce: true}); got.kernels != usual.kernels || got.collectives != 1 {
		t.Errorf("with the custom all-reduce, a step has %+v", got)
	}
	if got := count(8, Options{}); got.collectives != 4*layers+indexers+2 {
		t.Errorf("with the cache split, a step has %+v", got)
	}
}
