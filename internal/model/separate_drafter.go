package model

import (
	"errors"
	"fmt"

	"lathe/internal/checkpoint"
	"lathe/internal/graph"
)

// A SeparateDrafter is a drafter that has a checkpoint of its own.
type SeparateDrafter struct {
	// Config is its config.json.
	Config []byte
	// Weights is nil for random weights.
	Weights *checkpoint.Weights
}

// AddDrafter records a separate drafter into the program, and returns vLLM's name for its method, which follows from
// its config. After an error, the program must not be used.
func (m *Model) AddDrafter(d SeparateDrafter) (method string, err error) {
	if isEAGLE3(d.Config) {
		return "eagle3", m.addEAGLE3(d)
	}
	if family, ok := blockFamilyOf(d.Config); ok {
		return family.method(), m.addBlockDrafter(d, family)
	}
	return "draft_model", m.addDraftModel(d)
}

// drafterPrefix keeps the names of a separate drafter's weights apart from the target model's.
const drafterPrefix = "drafter."

func (m *Model) addDraftModel(d SeparateDrafter) error {
	draft, err := Build(d.Config)
	if err != nil {
		return err
	}
	if got, want := draft.Program.Vocab(), m.Program.Vocab(); got != want {
		return fmt.Errorf("its vocabulary has %d tokens, and the target model's has %d", got, want)
	}
	if d.Weights == nil {
		draft.Randomize()
	} else if err := draft.Bind(d.Weights); err != nil {
		return err
	}
	for _, w := range draft.Program.Weights {
		w.Name = drafterPrefix + w.Name
	}
	m.Program.RecordDraftModel(draft.Program)
	return checkCacheGroups(m.Program)
}

// checkCacheGroups refuses the one combination of states that the prefix cache cannot hold.
func checkCacheGroups(p *graph.Program) error {
	if groups, _ := p.CacheGroups(); groups.Window > 0 && p.Cells().Count > 0 {
		return errors.New("one of the two models has sliding windows, and the other has recurrent state")
	}
	return nil
}
