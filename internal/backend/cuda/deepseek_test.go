package cuda

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/testenv"
)

// These models bring grouped routing, MLA without an indexer, and their own numbers of heads. Their matmuls differ from
// other models' only in constants.
func TestDeepSeeksRelativesCompileWithoutSpills(t *testing.T) {
	if !testenv.Long() {
		t.Skip("only the long tests compile these models")
	}
	releases := map[string]int{"zai-org--GLM-4.7-Flash": 1, "deepseek-ai--DeepSeek-R1": 8,
		"deepseek-ai--DeepSeek-V3.2": 8, "moonshotai--Kimi-K2.5": 8}
	forCards(t, everyCapability, func(t *testing.T, card *driver.Device) {
		var specs []kernel.Spec
		for release, ranks := range releases {
			specs = append(specs, kernelsOfRelease(t, card, release, allLayers, ranks)...)
		}
		compileWithoutSpills(t, card.Capability, specs)
	})
}

// oneRow is the environment of a router without a bias.
type oneRow struct {
	graph.RowEnv
	values map[*graph.Value][]float32
}

func (oneRow) Vector(*graph.Weight) []float32        { return nil }
func (e oneRow) Row(v *graph.Value, _ int) []float32 { return e.values[v] }

// The scores are few and include NaN and the infinities, so that many groups tie. The numbers of groups give a group
// every possible number of lanes.
func TestGroupedRoutingSelectsTheCPUsExperts(t *testing.T) {
	cudatest.EmulateQuickly(t)
	const topK, rows = 3, 200
	inf := float32(math.Inf(1))
	levels := []float32{0, 0, 1, 1, 2, 3, 4, 5, -1, -2, -3, -inf, float32(math.NaN())}
	var routers []*graph.TopKRouter
	var results []*graph.Value
	var tables []*graph.Weight
	program := recordGEMMs(func(s nn.Scope, input func(int) *graph.Value) {
		for count, size := range []int{2: 19, 3: 3, 8: 32, 11: 5, 32: 2} {
			if size == 0 {
				continue
			}
			scores := input(count * size)
			tables = append(tables, s.Weights[len(s.Weights)-1])
			groups := graph.ExpertGroups{Count: count, TopK: (count + 1) / 2}
			router := s.TopKRouter(graph.TopKRouter{In: scores, TopK: topK, Scale: 1, Groups: groups})
			routers = append(routers, router)
			results = append(results, scores, router.Out)
		}
	})
	rng := rand.New(rand.NewPCG(1, 1))
	for _, table := range tables {
		scores := make([]float32, table.Len())
		for i := range scores {
			scores[i] = levels[rng.IntN(len(levels))]
		}
		scores[0] = inf
		table.Random = nil
		table.SetFloats(scores)
	}
	got := compileGEMMs(t, openGPU(t), program, rows, results).step(t, rows)
	for i, router := range routers {
		for r := range rows {
			want := make([]float32, 2*topK)
			router.RowFunc(oneRow{values: map[*graph.Value][]float32{router.In: got[2*i][r], router.Out: want}})(r)
			if experts := got[2*i+1][r][topK:]; !slices.Equal(experts, want[topK:]) {
				t.Fatalf("%+v: row %d has the experts %v, want %v", router.Groups, r, experts, want[topK:])
			}
		}
	}
}
