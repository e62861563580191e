package chat

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
)

const (
	effortVariable   = "reasoning_effort"
	thinkingVariable = "enable_thinking"
)

// effortNames is in rising order.
var effortNames = []string{"none", "minimal", "low", "medium", "high", "xhigh", "max"}

// efforts is a template's use of reasoning_effort.
type efforts struct {
	levels  []effortLevel // in rising order
	refused []string      // names on which it raises
}

type effortLevel struct {
	rank  int             // in effortNames
	value json.RawMessage // nil for the level that the template has when given none
}

func (t *Template) findEfforts(source string) (e efforts) {
	render := func(value json.RawMessage) string {
		variables := map[string]json.RawMessage{thinkingVariable: json.RawMessage("true")}
		if value != nil {
			variables[effortVariable] = value
		}
		return t.probe(nil, variables, probeUser)
	}
	if !strings.Contains(source, effortVariable) {
		return e
	}
	// A template that prints any name says nothing of its model's, so it gets the three usual ones.
	prints := strings.Contains(render(json.RawMessage(`"probe_effort"`)), "probe_effort")
	unset, unsetIsNamed := render(nil), false
	for rank, name := range effortNames {
		value := json.RawMessage(strconv.Quote(name))
		own := strings.Contains(source, "'"+name+"'") || strings.Contains(source, string(value))
		if prints {
			own = name == "low" || name == "medium" || name == "high"
		}
		if prompt := render(value); prompt == "" {
			e.refused = append(e.refused, name)
		} else if own {
			e.levels = append(e.levels, effortLevel{rank, value})
			unsetIsNamed = unsetIsNamed || prompt == unset
		}
	}
	// DeepSeek's template names only the levels above its ordinary one.
	if medium := slices.Index(effortNames, "medium"); !unsetIsNamed && len(e.levels) > 0 && e.levels[0].rank > medium {
		e.levels = slices.Insert(e.levels, 0, effortLevel{rank: medium})
	}
	return e
}

// nearest returns the value for the template's level that is closest to name, the higher of two.
func (e efforts) nearest(name string) (value json.RawMessage) {
	rank, best := slices.Index(effortNames, name), len(effortNames)
	for _, level := range e.levels {
		if distance := max(level.rank-rank, rank-level.rank); distance <= best {
			best, value = distance, level.value
		}
	}
	return value
}

// apply returns variables with effort added. Those already there win, unless the template would raise.
func (e efforts) apply(variables map[string]json.RawMessage, effort string) map[string]json.RawMessage {
	fitted := map[string]json.RawMessage{}
	if slices.Contains(effortNames, effort) {
		fitted[thinkingVariable] = json.RawMessage(strconv.FormatBool(effort != "none"))
		fitted[effortVariable] = e.nearest(effort)
	}
	maps.Copy(fitted, variables)
	var given string
	if json.Unmarshal(variables[effortVariable], &given) == nil && slices.Contains(e.refused, given) {
		fitted[effortVariable] = e.nearest(given)
		if given == "none" && variables[thinkingVariable] == nil {
			fitted[thinkingVariable] = json.RawMessage("false")
		}
	}
	if fitted[effortVariable] == nil {
		delete(fitted, effortVariable)
	}
	return fitted
}
