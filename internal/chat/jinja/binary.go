package jinja

import (
	"slices"

	"github.com/nikolalohinski/gonja/v2/nodes"
	"github.com/nikolalohinski/gonja/v2/tokens"
)

func (b *binder) binary(n *nodes.BinaryExpression) expression {
	operator := n.Operator.Token
	switch {
	case operator.Type == tokens.Or:
		return b.conditional(b.chain(n, func(t *tokens.Token) bool { return t.Type == tokens.Or }))
	case operator.Type == tokens.And:
		return shortCircuit(b.expression(n.Left), b.expression(n.Right), false)
	case comparisons[operator.Val] != nil:
		return b.comparison(b.chain(n, func(t *tokens.Token) bool { return comparisons[t.Val] != nil }))
	}
	return b.apply(func(s *sandbox, left any, right []any) any {
		return s.operate(operator.Val, left, right[0])
	}, b.expression(n.Left), b.expression(n.Right))
}

// chain flattens operators of one precedence that no parenthesis separates. operators[i] stands
// between operands[i] and operands[i+1], which are bound.
func (b *binder) chain(n *nodes.BinaryExpression, member func(*tokens.Token) bool) (operands []expression, operators []*nodes.BinOperator) {
	depth := n.Operator.Token.Col
	var terms []nodes.Expression
	var rest nodes.Expression
	for ok := true; ok && member(n.Operator.Token) && n.Operator.Token.Col == depth; n, ok = rest.(*nodes.BinaryExpression) {
		terms, operators, rest = append(terms, n.Right), append(operators, n.Operator), n.Left
	}
	terms = append(terms, rest)
	slices.Reverse(terms)
	slices.Reverse(operators)
	b.depth += len(operators)
	defer func() { b.depth -= len(operators) }()
	return b.expressions(terms...), operators
}

// conditional regroups a chain of "or", "if" and "else".
func (b *binder) conditional(operands []expression, operators []*nodes.BinOperator) expression {
	i := 0
	next := func(word string) bool {
		found := i < len(operators) && operators[i].Token.Val == word
		if found {
			i++
		}
		return found
	}
	alternatives := func() expression {
		e := operands[i]
		for next("or") {
			e = shortCircuit(e, operands[i], true)
		}
		return e
	}
	value := alternatives()
	for next("if") {
		chosen, condition, otherwise := value, alternatives(), expression(undefined)
		if next("else") {
			otherwise, i = b.conditional(operands[i:], operators[i:]), len(operators)
		}
		value = func(in *scope) any { return choose(truthy(condition(in)), chosen, otherwise)(in) }
	}
	if i < len(operators) {
		panic(fail("\"else\" without \"if\""))
	}
	return value
}

// comparison reads a < b < c as a < b and b < c.
func (b *binder) comparison(operands []expression, operators []*nodes.BinOperator) expression {
	holds := make([]relation, len(operators))
	for i, operator := range operators {
		holds[i] = comparisons[operator.Token.Val]
	}
	line := b.line
	return func(in *scope) any {
		s, left := in.sandbox, plain(operands[0](in))
		for i, operand := range operands[1:] {
			right := plain(operand(in))
			s.line = line
			s.step()
			if !holds[i](s, left, right) {
				return false
			}
			left = right
		}
		return true
	}
}

// shortCircuit is "or" if decisive is true, and otherwise "and".
func shortCircuit(left, right expression, decisive bool) expression {
	return func(in *scope) any {
		if v := left(in); truthy(v) == decisive {
			return v
		}
		return right(in)
	}
}
