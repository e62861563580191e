package model

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

func TestEveryArchitectureOffersEachLayersOutput(t *testing.T) {
	configs, _ := filepath.Glob("testdata/*/config.json")
	if len(configs) < len(architectures)/2 {
		t.Fatalf("found only %d tiny models", len(configs))
	}
	for _, path := range configs {
		config, _ := os.ReadFile(path)
		m, err := Build(config)
		if err != nil {
			t.Fatal(path, err)
		}
		var all []int
		for n := 0; n == 0 || slices.ContainsFunc(m.Program.Weights, inLayer(n-1)); n++ {
			all = append(all, n)
		}
		if _, err := m.auxHiddenStates([]int{len(all)}); err == nil {
			t.Errorf("%s has an output beyond its last layer", path)
		}
		record, err := m.auxHiddenStates(all)
		if err != nil {
			t.Fatal(path, err)
		}
		seen := map[*graph.Value]bool{}
		for n, v := range record() {
			if seen[v] || v.OutputRowsOnly || v.Width != m.trunk.vocabulary.Hidden {
				t.Errorf("%s: the state after %d layers is %+v", path, n, v)
			}
			seen[v] = true
		}
	}
}

func inLayer(i int) func(*graph.Weight) bool {
	prefix := layerScope(nn.Root(), i).Param("", graph.Replicated).Name
	return func(w *graph.Weight) bool { return strings.HasPrefix(w.Name, prefix) }
}
