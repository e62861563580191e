package jinja

import (
	"slices"

	builtin "github.com/nikolalohinski/gonja/v2/builtins/control_structures"
	"github.com/nikolalohinski/gonja/v2/nodes"
	"github.com/nikolalohinski/gonja/v2/parser"
	"github.com/nikolalohinski/gonja/v2/tokens"
)

// gonjaTags leaves out every tag that loads another template.
var gonjaTags = []string{"if", "for", "break", "continue", "macro"}

var ownTags = map[string]parser.ControlStructureParser{
	"set": parseSet, "filter": parseFilter, "generation": parseGeneration,
}

// tagSet offers the parser its tags and bounds their nesting.
type tagSet struct{ depth int }

func (set *tagSet) Get(name string) (parser.ControlStructureParser, bool) {
	parse, ok := ownTags[name]
	if slices.Contains(gonjaTags, name) {
		parse, ok = builtin.All.Get(name)
	}
	return func(p, args *parser.Parser) (nodes.ControlStructure, error) {
		set.depth++
		defer func() { set.depth-- }()
		checkDepth(set.depth)
		return parse(p, args)
	}, ok
}

// bodyName holds a block's text while its filters run. No template can spell it.
const bodyName = "block body"

// valueTag computes a value, perhaps from its body, and assigns or prints it. It stands for set,
// filter and generation: gonja lacks the last, and hides the others' expressions from the binder.
type valueTag struct {
	at        *tokens.Token
	body      *nodes.Wrapper
	value     nodes.Expression
	targets   []string // none: print the value
	attribute string   // of the namespace targets[0]
}

func (t *valueTag) Position() *tokens.Token { return t.at }
func (t *valueTag) String() string          { return "block" }

func parseSet(p, args *parser.Parser) (nodes.ControlStructure, error) {
	t := &valueTag{at: args.Current()}
	for more := true; more; more = args.Match(tokens.Comma) != nil {
		name := args.Match(tokens.Name)
		if name == nil {
			return nil, args.Error("expected a name", t.at)
		}
		t.targets = append(t.targets, name.Val)
	}
	if len(t.targets) == 1 && args.Match(tokens.Dot) != nil {
		name := args.Match(tokens.Name)
		if name == nil {
			return nil, args.Error("expected an attribute", t.at)
		}
		t.attribute = name.Val
	}
	if args.Match(tokens.Assign) == nil {
		return t, t.parseBody(p, args, "endset", args.Match(tokens.Pipe) != nil)
	}
	var values []nodes.Expression
	for more := true; more; more = args.Match(tokens.Comma) != nil {
		value, err := args.ParseExpression()
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	if t.value = values[0]; len(values) > 1 {
		t.value = &nodes.Tuple{Location: t.at, Val: values}
	}
	return t, expectEnd(args)
}

func parseFilter(p, args *parser.Parser) (nodes.ControlStructure, error) {
	t := &valueTag{at: args.Current()}
	return t, t.parseBody(p, args, "endfilter", true)
}

// parseGeneration reads the tag with which transformers marks the assistant's text for training.
func parseGeneration(p, args *parser.Parser) (nodes.ControlStructure, error) {
	t := &valueTag{at: p.Current()}
	return t, t.parseBody(p, args, "endgeneration", false)
}

func (t *valueTag) parseBody(p, args *parser.Parser, endTag string, filtered bool) (err error) {
	value := &nodes.FilteredExpression{Expression: &nodes.Name{Name: &tokens.Token{Val: bodyName, Line: t.at.Line}}}
	for more := filtered; more; more = args.Match(tokens.Pipe) != nil {
		filter, err := args.ParseFilter()
		if err != nil {
			return err
		}
		value.Filters = append(value.Filters, filter)
	}
	t.value = value
	if t.body, _, err = p.WrapUntil(endTag); err != nil {
		return err
	}
	return expectEnd(args)
}

func expectEnd(args *parser.Parser) error {
	if !args.End() {
		return args.Error("expected the end of the tag", args.Current())
	}
	return nil
}
