package model

import (
	"errors"
	"regexp"
	"strconv"

	"lathe/internal/graph"
)

// layerInName finds the number that layerScope puts in a weight's name.
var layerInName = regexp.MustCompile(`\blayers\.(\d+)\.`)

// ReportRouting makes the program report the routed experts of every token. It must precede the recording of a drafter.
func (m *Model) ReportRouting() error {
	layerOf := map[*graph.TopKRouter]int{}
	for _, op := range m.Program.Ops {
		if op, ok := op.(*graph.GroupedLinear); ok && op.Router != nil {
			layerOf[op.Router], _ = strconv.Atoi(layerInName.FindStringSubmatch(op.Matrix.Name)[1])
		}
	}
	if len(layerOf) == 0 {
		return errors.New("the model has no MoE layers")
	}
	if groups, _ := m.Program.CacheGroups(); groups.WindowOnly {
		return errors.New("every layer has a sliding window, so no page keeps the experts of earlier tokens")
	}
	config, err := flatten(m.config)
	if err != nil {
		return err
	}
	var c struct {
		Layers int `json:"num_hidden_layers"`
	}
	if err := decode(config, &c); err != nil {
		return err
	}
	for _, layer := range layerOf {
		c.Layers = max(c.Layers, layer+1) // a config may leave the number to its default
	}
	m.Program.ReportRouting(c.Layers, layerOf)
	return nil
}
