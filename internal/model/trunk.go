package model

import (
	"fmt"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// A trunk has the parts of a target model that a separate drafter may read.
type trunk struct {
	vocabulary *nn.Vocabulary
	// residuals[i] is the residual stream after i layers, so the first is the embedding. This is the numbering of
	// vLLM's auxiliary hidden states.
	residuals []*graph.Value
}

func newTrunk(vocabulary *nn.Vocabulary, embedding *graph.Value) *trunk {
	return &trunk{vocabulary: vocabulary, residuals: []*graph.Value{embedding}}
}

func (t *trunk) addLayer(output *graph.Value) { t.residuals = append(t.residuals, output) }

func (t *trunk) layers() int { return len(t.residuals) - 1 }

// auxHiddenStates checks a list of numbers of layers. It returns a function for a drafter's Extend to call, which
// records the residual stream after each of those numbers of layers, for every row. Several streams are averaged.
// The target model's own operations stay as they are.
func (m *Model) auxHiddenStates(after []int) (record func() []*graph.Value, err error) {
	t := m.trunk
	for _, n := range after {
		if n < 0 || n > t.layers() {
			return nil, fmt.Errorf("it reads the hidden state after %d layers, and the target model has %d",
				n, t.layers())
		}
	}
	targetOps := m.Program.Ops
	return func() (states []*graph.Value) {
		s := nn.Scope{Program: m.Program}
		hidden := t.vocabulary.Hidden
		for _, n := range after {
			x := s.AllRows(targetOps, t.residuals[n])
			if x.Width > hidden {
				x = nn.Streams{Count: x.Width / hidden, Hidden: hidden}.Mean(s, x)
			}
			states = append(states, x)
		}
		return states
	}, nil
}

// concat joins values side by side.
func concat(s nn.Scope, values []*graph.Value) *graph.Value {
	joined := values[0]
	for _, v := range values[1:] {
		joined = s.Concat(joined, v, 1)
	}
	return joined
}
