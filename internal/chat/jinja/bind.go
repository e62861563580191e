package jinja

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	builtin "github.com/nikolalohinski/gonja/v2/builtins/control_structures"
	"github.com/nikolalohinski/gonja/v2/exec"
	"github.com/nikolalohinski/gonja/v2/nodes"
	"github.com/nikolalohinski/gonja/v2/tokens"
)

// binder replaces each operation in gonja's syntax tree by a filter that does it Python's way.
// It refuses a node that it does not know, so nothing runs outside the sandbox.
type binder struct {
	filters map[string]exec.FilterFunction
	line    int
	depth   int
}

// operation gets its first operand apart from the rest, as a filter does. It must not change rest.
type operation func(s *sandbox, first any, rest []any) any

// filter registers f and returns the expression that applies it.
func (b *binder) filter(f exec.FilterFunction, in nodes.Expression, arguments []nodes.Expression) nodes.Expression {
	name := strconv.Itoa(len(b.filters))
	b.filters[name] = f
	return &nodes.FilteredExpression{Expression: in, Filters: []*nodes.FilterCall{{Name: name, Args: arguments}}}
}

// apply takes operands that are already bound.
func (b *binder) apply(op operation, first nodes.Expression, rest ...nodes.Expression) nodes.Expression {
	line := b.line
	constants, allConstant := literals(rest)
	if allConstant {
		rest = nil
	}
	return b.filter(func(e *exec.Evaluator, in *exec.Value, arguments *exec.VarArgs) *exec.Value {
		s := e.Loader.(*sandbox)
		s.line = line
		s.step()
		values := constants
		if !allConstant {
			values = make([]any, len(arguments.Args))
			for i, argument := range arguments.Args {
				values[i] = fromGonja(argument)
			}
		}
		return exec.AsValue(op(s, fromGonja(in), values))
	}, first, rest)
}

// literals returns the values of operands if all are string literals, as in m['role']. They are then read
// once instead of at every use.
func literals(operands []nodes.Expression) ([]any, bool) {
	values := make([]any, len(operands))
	for i, operand := range operands {
		text, ok := operand.(*nodes.String)
		if !ok {
			return nil, false
		}
		values[i] = text.Val
	}
	return values, true
}

// fromGonja unwraps a value, and turns those that gonja's macros and loops make into ours.
func fromGonja(v *exec.Value) any {
	switch value := v.Interface().(type) {
	case error:
		panic(failure{value})
	case exec.Macro:
		return gonjaFunction(value)
	case func(*exec.VarArgs) *exec.Value:
		return gonjaFunction(value)
	case [2]*exec.Value:
		return tuple{fromGonja(value[0]), fromGonja(value[1])}
	default:
		return value
	}
}

func gonjaFunction(f exec.Macro) function {
	return function{call: func(s *sandbox, _ any, a args) any {
		arguments := exec.NewVarArgs()
		for _, value := range a.positional {
			arguments.Args = append(arguments.Args, exec.AsValue(value))
		}
		for i, name := range a.names {
			arguments.KwArgs[name] = exec.AsValue(a.named[i])
		}
		s.calls++
		checkDepth(s.calls)
		result := f(arguments)
		s.calls--
		return fromGonja(result)
	}}
}

// undefined is an expression that gonja evaluates to nil.
func (b *binder) undefined() nodes.Expression {
	return &nodes.None{Location: &tokens.Token{Line: b.line}}
}

func (b *binder) statements(list []nodes.Node) {
	write := func(s *sandbox, v any, _ []any) any { return s.print(v) }
	for i, node := range list {
		b.line = node.Position().Line
		switch n := node.(type) {
		case *nodes.Data:
			// Literal text is paid for too: a loop can repeat it without end.
			list[i] = &nodes.Output{Start: n.Data, Expression: b.apply(write, &nodes.String{Location: n.Data, Val: n.Data.Val})}
		case *nodes.Output:
			n.Expression = b.apply(write, b.expression(n.Expression))
		case *nodes.ControlStructureBlock:
			n.ControlStructure = b.tag(n.ControlStructure)
		default:
			panic(fail("unsupported syntax %s", node))
		}
	}
}

func (b *binder) bodies(bodies ...*nodes.Wrapper) {
	b.depth++
	defer func() { b.depth-- }()
	for _, body := range bodies {
		if body != nil {
			b.statements(body.Nodes)
		}
	}
}

func (b *binder) tag(tag nodes.ControlStructure) nodes.ControlStructure {
	switch t := tag.(type) {
	case *valueTag:
		t.value = b.expression(t.value)
		b.bodies(t.body)
	case *builtin.IfControlStructure:
		t.Conditions = b.expressions(t.Conditions...)
		b.bodies(t.Wrappers...)
		return ifTag{t}
	case *builtin.ForControlStructure:
		if t.Recursive {
			panic(fail("recursive loops are not supported"))
		}
		t.ObjectEvaluator = b.apply(func(s *sandbox, v any, _ []any) any {
			return s.loopItems(v, t.Value != "")
		}, b.expression(t.ObjectEvaluator))
		if t.IfCondition != nil {
			t.IfCondition = b.apply(func(_ *sandbox, v any, _ []any) any { return truthy(v) }, b.expression(t.IfCondition))
		}
		b.bodies(t.BodyWrapper, t.EmptyWrapper)
		return forTag{t}
	case *builtin.MacroControlStructure:
		for _, parameter := range t.Kwargs {
			parameter.Value = b.expression(parameter.Value)
		}
		b.bodies(t.Wrapper)
		return macroTag{t, b.depth + 1}
	case *builtin.BreakControlStructure, *builtin.ContinueControlStructure:
	default:
		panic(fail("unsupported tag %s", tag))
	}
	return tag
}

func (b *binder) expressions(list ...nodes.Expression) []nodes.Expression {
	bound := make([]nodes.Expression, len(list))
	for i, e := range list {
		bound[i] = b.expression(e)
	}
	return bound
}

func (b *binder) expression(node nodes.Expression) nodes.Expression {
	b.depth++
	defer func() { b.depth-- }()
	checkDepth(b.depth)

	switch n := node.(type) {
	case *nodes.String, *nodes.Integer, *nodes.Float, *nodes.Bool:
		return n
	case *nodes.Name, *nodes.None:
		// Gonja also writes a None node, under the parameter's name, for a missing default.
		if word := n.Position().Val; word != "none" && word != "None" {
			return n
		}
		return b.apply(func(*sandbox, any, []any) any { return None }, b.undefined())
	case *nodes.List:
		return b.apply(func(s *sandbox, _ any, items []any) any {
			return append(s.newList(len(items)), items...)
		}, b.undefined(), b.expressions(n.Val...)...)
	case *nodes.Tuple:
		return b.apply(func(s *sandbox, _ any, items []any) any {
			return tuple(append(s.newList(len(items)), items...))
		}, b.undefined(), b.expressions(n.Val...)...)
	case *nodes.Dict:
		return b.dict(n)
	case *nodes.GetAttribute:
		return b.attribute(n)
	case *nodes.GetItem:
		return b.apply(func(s *sandbox, v any, key []any) any {
			return s.item(v, key[0])
		}, b.expression(n.Node), b.expression(n.Arg))
	case *nodes.GetSlice:
		bound := func(e nodes.Node) nodes.Expression { return cmp.Or[nodes.Node](e, b.undefined()) }
		return b.apply(func(s *sandbox, v any, bounds []any) any {
			return s.slice(v, bounds[0], bounds[1], bounds[2])
		}, b.expression(n.Node), b.expressions(bound(n.Start), bound(n.End), bound(n.Step))...)
	case *nodes.Call:
		return b.call(n)
	case *nodes.FilteredExpression:
		checkDepth(b.depth + len(n.Filters))
		in := b.expression(n.Expression)
		for _, f := range n.Filters {
			in = b.invoke(findFilter(f.Name), in, f.Args, f.Kwargs)
		}
		return in
	case *nodes.Negation:
		return b.apply(func(_ *sandbox, v any, _ []any) any { return !truthy(v) }, b.expression(n.Term))
	case *nodes.UnaryExpression:
		sign := 1
		if n.Negative {
			sign = -1
		}
		return b.apply(func(_ *sandbox, v any, _ []any) any { return arithmetic("*", sign, v) }, b.expression(n.Term))
	case *nodes.BinaryExpression:
		return b.binary(n)
	}
	panic(fail("unsupported expression"))
}

func (b *binder) dict(n *nodes.Dict) nodes.Expression {
	var operands []nodes.Expression
	for _, pair := range n.Pairs {
		operands = append(operands, pair.Key, pair.Value)
	}
	return b.apply(func(s *sandbox, _ any, operands []any) any {
		d := s.newDict(len(operands) / 2)
		for pair := range slices.Chunk(operands, 2) {
			d.Set(hashable(pair[0]), pair[1])
		}
		return d
	}, b.undefined(), b.expressions(operands...)...)
}

func (b *binder) attribute(n *nodes.GetAttribute) nodes.Expression {
	op := func(s *sandbox, v any, _ []any) any { return s.attribute(v, n.Attribute) }
	if n.Attribute == "" {
		op = func(s *sandbox, v any, _ []any) any { return s.item(v, n.Index) }
	}
	return b.apply(op, b.expression(n.Node))
}

func (b *binder) call(n *nodes.Call) nodes.Expression {
	name := "the value"
	switch callee := n.Func.(type) {
	case *nodes.Name:
		name = callee.Name.Val
	case *nodes.GetAttribute:
		name = callee.Attribute
	}
	return b.invoke(func(s *sandbox, callee any, a args) any {
		f, ok := callee.(function)
		if !ok {
			panic(fail("cannot call %s, which is %s", name, typeName(callee)))
		}
		return f.call(s, f.self, a)
	}, b.expression(n.Func), n.Args, n.Kwargs)
}

// invoke applies f to in, which is bound, and to arguments, which are not yet.
func (b *binder) invoke(f callable, in nodes.Expression, positional []nodes.Expression, named map[string]nodes.Expression) nodes.Expression {
	// dict() keeps the order in which its keywords were written.
	names := slices.SortedFunc(maps.Keys(named), func(x, y string) int {
		return named[x].Position().Pos - named[y].Position().Pos
	})
	operands := b.expressions(positional...)
	for _, name := range names {
		operands = append(operands, b.expression(named[name]))
	}
	n := len(positional)
	return b.apply(func(s *sandbox, v any, values []any) any {
		return f(s, plain(v), args{positional: values[:n], names: names, named: values[n:]})
	}, in, operands...)
}

func (b *binder) binary(n *nodes.BinaryExpression) nodes.Expression {
	operator := n.Operator.Token
	switch {
	case operator.Type == tokens.Or:
		return b.conditional(b.chain(n, func(t *tokens.Token) bool { return t.Type == tokens.Or }))
	case operator.Type == tokens.And:
		return &nodes.BinaryExpression{Left: b.expression(n.Left), Right: b.expression(n.Right), Operator: n.Operator}
	case comparisons[operator.Val] != nil:
		return b.comparison(b.chain(n, func(t *tokens.Token) bool { return comparisons[t.Val] != nil }))
	}
	return b.apply(func(s *sandbox, left any, right []any) any {
		return s.operate(operator.Val, left, right[0])
	}, b.expression(n.Left), b.expression(n.Right))
}

// chain flattens operators of one precedence that no parenthesis separates. operators[i] stands
// between operands[i] and operands[i+1], which are bound.
func (b *binder) chain(n *nodes.BinaryExpression, member func(*tokens.Token) bool) (operands []nodes.Expression, operators []*nodes.BinOperator) {
	depth := n.Operator.Token.Col
	var rest nodes.Expression
	for ok := true; ok && member(n.Operator.Token) && n.Operator.Token.Col == depth; n, ok = rest.(*nodes.BinaryExpression) {
		operands, operators, rest = append(operands, n.Right), append(operators, n.Operator), n.Left
	}
	operands = append(operands, rest)
	slices.Reverse(operands)
	slices.Reverse(operators)
	b.depth += len(operators)
	defer func() { b.depth -= len(operators) }()
	return b.expressions(operands...), operators
}

// conditional regroups a chain of "or", "if" and "else".
func (b *binder) conditional(operands []nodes.Expression, operators []*nodes.BinOperator) nodes.Expression {
	i := 0
	next := func(word string) bool {
		found := i < len(operators) && operators[i].Token.Val == word
		if found {
			i++
		}
		return found
	}
	alternatives := func() nodes.Expression {
		e := operands[i]
		for next("or") {
			e = &nodes.BinaryExpression{Left: e, Right: operands[i], Operator: operators[i-1]}
		}
		return e
	}
	value := alternatives()
	for next("if") {
		chosen, condition, otherwise := value, alternatives(), b.undefined()
		if next("else") {
			otherwise, i = b.conditional(operands[i:], operators[i:]), len(operators)
		}
		value = b.filter(func(e *exec.Evaluator, in *exec.Value, _ *exec.VarArgs) *exec.Value {
			if truthy(fromGonja(in)) {
				return e.Eval(chosen)
			}
			return e.Eval(otherwise)
		}, condition, nil)
	}
	if i < len(operators) {
		panic(fail("\"else\" without \"if\""))
	}
	return value
}

// comparison reads a < b < c as a < b and b < c.
func (b *binder) comparison(operands []nodes.Expression, operators []*nodes.BinOperator) nodes.Expression {
	holds := make([]relation, len(operators))
	for i, operator := range operators {
		holds[i] = comparisons[operator.Token.Val]
	}
	line := b.line
	return b.filter(func(e *exec.Evaluator, in *exec.Value, _ *exec.VarArgs) *exec.Value {
		s, left := e.Loader.(*sandbox), plain(fromGonja(in))
		for i, operand := range operands[1:] {
			right := plain(fromGonja(e.Eval(operand)))
			s.line = line
			s.step()
			if !holds[i](s, left, right) {
				return exec.AsValue(false)
			}
			left = right
		}
		return exec.AsValue(true)
	}, operands[0], nil)
}
