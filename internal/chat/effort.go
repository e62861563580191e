package chat

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// The template variables that a reasoning effort sets.
const (
	EffortVariable   = "reasoning_effort"
	ThinkingVariable = "enable_thinking"
)

// shortThinkingVariable is what Kimi's and DeepSeek's templates call ThinkingVariable.
const shortThinkingVariable = "thinking"

// EffortNames lists the reasoning efforts that a request may name, from lowest to highest.
var EffortNames = []string{"none", "minimal", "low", "medium", "high", "xhigh", "max"}

// efforts describes how a template uses reasoning_effort.
type efforts struct {
	levels  []effortLevel // in rising order
	refused []string      // the names that make the template raise an error
	// shortSwitch says that the template reads shortThinkingVariable, and ignores ThinkingVariable.
	shortSwitch bool
}

type effortLevel struct {
	order int             // the index in EffortNames
	value json.RawMessage // nil for the template's default level
}

func (t *Template) findEfforts(source string) (e efforts) {
	render := func(value json.RawMessage) string {
		variables := map[string]json.RawMessage{ThinkingVariable: json.RawMessage("true")}
		if value != nil {
			variables[EffortVariable] = value
		}
		return t.probe(nil, variables, probeUser)
	}
	e.shortSwitch = !t.isSwitch(ThinkingVariable) && t.isSwitch(shortThinkingVariable)
	if !strings.Contains(source, EffortVariable) {
		return e
	}
	// A template that prints whatever name it is given does not show which levels its model knows, so it gets
	// low, medium and high.
	prints := strings.Contains(render(json.RawMessage(`"probe_effort"`)), "probe_effort")
	unset, unsetIsNamed := render(nil), false
	for order, name := range EffortNames {
		value := json.RawMessage(strconv.Quote(name))
		own := strings.Contains(source, "'"+name+"'") || strings.Contains(source, string(value))
		if prints {
			own = name == "low" || name == "medium" || name == "high"
		}
		if prompt := render(value); prompt == "" {
			e.refused = append(e.refused, name)
		} else if own {
			e.levels = append(e.levels, effortLevel{order, value})
			unsetIsNamed = unsetIsNamed || prompt == unset
		}
	}
	// DeepSeek's template names only the levels above its ordinary one.
	if medium := slices.Index(EffortNames, "medium"); !unsetIsNamed && len(e.levels) > 0 && e.levels[0].order > medium {
		e.levels = slices.Insert(e.levels, 0, effortLevel{order: medium})
	}
	return e
}

// isSwitch reports whether the prompt depends on the truth of a variable.
func (t *Template) isSwitch(variable string) bool {
	render := func(value string) string {
		return t.probe(nil, map[string]json.RawMessage{variable: json.RawMessage(value)}, probeUser)
	}
	return render("true") != render("false")
}

// nearest returns the value of the template's level that is closest to name. A tie goes to the higher level.
func (e efforts) nearest(name string) (value json.RawMessage) {
	order := slices.Index(EffortNames, name)
	best := len(EffortNames)
	for _, level := range e.levels {
		if distance := max(level.order-order, order-level.order); distance <= best {
			best, value = distance, level.value
		}
	}
	return value
}

// apply returns variables with those for effort added. A variable that is already set wins, unless its value
// would make the template raise an error.
func (e efforts) apply(variables map[string]json.RawMessage, effort string) map[string]json.RawMessage {
	fitted := map[string]json.RawMessage{}
	if slices.Contains(EffortNames, effort) {
		fitted[ThinkingVariable] = json.RawMessage(strconv.FormatBool(effort != "none"))
		fitted[EffortVariable] = e.nearest(effort)
	}
	maps.Copy(fitted, variables)
	var given string
	if json.Unmarshal(variables[EffortVariable], &given) == nil && slices.Contains(e.refused, given) {
		fitted[EffortVariable] = e.nearest(given)
		if given == "none" && variables[ThinkingVariable] == nil {
			fitted[ThinkingVariable] = json.RawMessage("false")
		}
	}
	if e.shortSwitch && fitted[shortThinkingVariable] == nil && fitted[ThinkingVariable] != nil {
		fitted[shortThinkingVariable] = fitted[ThinkingVariable]
	}
	if fitted[EffortVariable] == nil {
		delete(fitted, EffortVariable)
	}
	return fitted
}
