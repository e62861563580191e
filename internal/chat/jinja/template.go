// Package jinja makes gonja behave like the Jinja2 sandbox that transformers renders chat
// templates in. Gonja lexes, parses and runs a template. Left alone it computes with Go's values,
// so this package supplies Python's: every operator, filter and method is bound to a gonja filter
// that follows Python and draws on the render's allowance.
//
// What always holds: values are immutable, except namespaces; data is never parsed as a template;
// a template reaches no file and no Go method; and whatever it does ends in text or an error
// within the limits in sandbox.go.
//
// What chat templates seldom use is an error, never an approximation: the call and with tags,
// recursive loops, loops over three or more names, loop.changed, * and ** in calls, format
// specifications, and the filters missing from filters.go. Lazy objects differ silently: range, a
// dict's views and filters such as select give lists, which print as lists and are false when empty.
package jinja

import (
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/nikolalohinski/gonja/v2/config"
	"github.com/nikolalohinski/gonja/v2/exec"
	"github.com/nikolalohinski/gonja/v2/nodes"
	"github.com/nikolalohinski/gonja/v2/parser"
	"github.com/nikolalohinski/gonja/v2/tokens"
)

// Template is a compiled template. It is safe for concurrent use.
type Template struct {
	root    *nodes.Template
	filters *exec.FilterSet
	timeout time.Duration
}

// Input is what one render sees.
type Input struct {
	// Variables holds values from FromJSON, strings, ints, bools, None, Lists and Dicts.
	Variables map[string]any
	// Bytes is roughly the size of Variables as text. A larger input may use more memory.
	Bytes int
	Now   time.Time
}

// Compile parses source.
func Compile(source string) (_ *Template, err error) {
	if len(source) > maxSourceBytes {
		return nil, fmt.Errorf("the template has %d bytes; the limit is %d", len(source), maxSourceBytes)
	}
	b := &binder{filters: map[string]exec.FilterFunction{}}
	defer catch(&err, &b.line)
	stream := tokens.NewStream(lex(source, &b.line))
	root, err := parser.NewParser("template", stream, config.New(), nil, &tagSet{}).Parse()
	if err != nil {
		return nil, err
	}
	b.statements(root.Nodes)
	return &Template{root: root, filters: exec.NewFilterSet(b.filters), timeout: maxRenderTime}, nil
}

// Render runs the template.
func (t *Template) Render(in Input) (_ string, err error) {
	s := &sandbox{now: in.Now, bytesLeft: baseBytes + bytesPerInputByte*in.Bytes, timeout: t.timeout}
	defer time.AfterFunc(t.timeout, func() { s.late.Store(true) }).Stop()
	defer catch(&err, &s.line)

	variables := maps.Clone(globals)
	maps.Copy(variables, in.Variables)
	env := &exec.Environment{Filters: t.filters, Context: exec.NewContext(variables)}
	// Filters are handed the loader of the renderer's template, so an empty template loaded from
	// the sandbox is what carries this render's allowance to them.
	carrier, err := exec.NewTemplate("", config.New(), s, env)
	if err != nil {
		return "", err
	}
	var out strings.Builder
	out.Grow(in.Bytes)
	if err := nodes.Walk(exec.NewRenderer(env, &out, config.New(), s, carrier), t.root); err != nil {
		return "", err
	}
	return out.String(), nil
}
