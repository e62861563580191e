package quant

import (
	"regexp"
	"slices"
	"strings"
)

// This file matches the names of modules against the lists in a config.

// A query is a module's name in the forms that selectors need.
type query struct {
	// name is spelled as in the checkpoint, and plain as in a text-only one.
	name, plain string
	// paths has every run of consecutive components of plain, such as "layers.3" and "mlp.gate".
	paths []string
	// steps is the work that patterns may still do for this module.
	steps int
}

// plainName drops the component that a multimodal checkpoint adds. Configs' lists have names with and without it.
func plainName(module string) string { return strings.Replace(module, "language_model.", "", 1) }

func newQuery(module string) *query {
	q := &query{name: module, plain: plainName(module), steps: maxSteps}
	components := strings.Split(q.plain, ".")
	for first := range components {
		for last := first; last < len(components); last++ {
			q.paths = append(q.paths, strings.Join(components[first:last+1], "."))
		}
	}
	return q
}

func (q *query) within(paths ...string) bool {
	return slices.ContainsFunc(paths, func(path string) bool { return slices.Contains(q.paths, path) })
}

// A selector reports whether a rule applies to a module.
type selector func(q *query) bool

// linearModules selects what transformers builds as a Linear. An MoE's router is not one.
func linearModules(q *query) bool { return !q.within("mlp.gate", "router") }

// decoderMatrices selects what releases quantize unless they say otherwise. That is the decoder layers, without the
// narrow matrices whose outputs weight or select something.
func decoderMatrices(q *query) bool {
	return q.within("layers") && linearModules(q) && !q.within("shared_expert_gate", "weights_proj")
}

func routedExperts(q *query) bool { return q.within("experts") }

func lmHead(q *query) bool { return q.plain == "lm_head" }

// A moduleList is a config's list of names and patterns.
type moduleList struct {
	names    map[string]bool
	patterns []*pattern
}

func (l *moduleList) addName(name string) {
	if l.names == nil {
		l.names = map[string]bool{}
	}
	l.names[plainName(name)] = true
}

// exactly selects the modules that the list names, and those that its patterns match.
func (l *moduleList) exactly(q *query) bool {
	return l.names[q.plain] || slices.ContainsFunc(l.patterns, func(p *pattern) bool { return p.matches(q) })
}

// loosely is exactly, but a name also selects its submodules, and may leave out the start of a path.
func (l *moduleList) loosely(q *query) bool {
	return slices.ContainsFunc(q.paths, func(path string) bool { return l.names[path] }) || l.exactly(q)
}

// addPattern adds one of Python's regular expressions to a list.
func (c *Config) addPattern(l *moduleList, expression string) error {
	c.patternBytes += len(expression) + 1
	if c.patternBytes > maxPatternBytes {
		return unsupportedf("more than %d bytes of patterns for module names", maxPatternBytes)
	}
	p, err := parsePattern(expression)
	if err != nil {
		return err
	}
	l.patterns = append(l.patterns, p)
	return nil
}

var wildcardsToPattern = strings.NewReplacer(`\*`, `.*`, `\?`, `.`)

// wildcards selects the listed modules and their submodules. A name may have the wildcards * and ?.
func (c *Config) wildcards(names []string) (selector, error) {
	var list moduleList
	for _, name := range withFullLayerNames(names) {
		if !strings.ContainsAny(name, "*?") {
			list.addName(name)
			continue
		}
		if err := c.addPattern(&list, wildcardsToPattern.Replace(regexp.QuoteMeta(name))+`(\.|$)`); err != nil {
			return nil, err
		}
	}
	return list.loosely, nil
}

// withFullLayerNames adds the usual spelling of each name that omits "model." before "layers.". NVIDIA's NVFP4 release
// of Kimi K2.5 lists its unquantized modules in that way.
func withFullLayerNames(names []string) []string {
	all := slices.Clone(names)
	for _, name := range names {
		if rest, ok := strings.CutPrefix(name, "language_model.layers."); ok {
			all = append(all, "language_model.model.layers."+rest)
		}
	}
	return all
}
