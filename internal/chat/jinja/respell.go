package jinja

import (
	"slices"

	"github.com/nikolalohinski/gonja/v2/tokens"
)

// A test becomes a filter named with one of these prefixes, which no template can spell.
const (
	testPrefix    = "is "
	notTestPrefix = "is not "
)

// keywords gives each word the token type that has its precedence in Jinja2. Gonja's parser has no
// conditional expression, so "if" and "else" pass as kinds of "or" and the binder regroups them.
var keywords = map[string]tokens.Type{
	"if": tokens.Or, "else": tokens.Or, "or": tokens.Or, "and": tokens.And, "not": tokens.Not,
	"in": tokens.Equals, "is": tokens.Is,
}

// respell rewrites the tokens inside one tag so that gonja groups them as Jinja2 does. It sets Col
// to each token's bracket depth, since the syntax tree forgets parentheses.
func respell(in []*tokens.Token, isLoop bool) []*tokens.Token {
	classify(in, isLoop)
	var out []*tokens.Token
	emit := func(kind tokens.Type, text string, at *tokens.Token) {
		out = append(out, &tokens.Token{Type: kind, Val: text, Pos: at.Pos, Line: at.Line, Col: at.Col})
	}
	closeAt := map[int]int{} // index in `in` → parentheses to close after it
	for i := 0; i < len(in); i++ {
		switch t := in[i]; {
		case t.Type == tokens.Not && typeAt(in, i+1) == tokens.Equals && in[i+1].Val == "in":
			emit(tokens.Equals, "not in", t)
			i++
		case t.Type == tokens.Is:
			prefix := testPrefix
			if i++; typeAt(in, i) == tokens.Not {
				prefix = notTestPrefix
				i++
			}
			if i == len(in) {
				panic(fail("a test's name must follow \"is\""))
			}
			emit(tokens.Pipe, "|", t)
			emit(tokens.Name, prefix+in[i].Val, t)
			if end := bareArgumentEnd(in, i+1); end > i+1 {
				emit(tokens.LeftParenthesis, "(", t)
				closeAt[end-1]++
			}
		case t.Type == tokens.String && typeAt(in, i+1) == tokens.String:
			in[i+1].Val = t.Val + in[i+1].Val
		case t.Type == tokens.Comma && endsArguments(in, i):
		default:
			out = append(out, t)
		}
		for range closeAt[i] {
			emit(tokens.RightParenthesis, ")", in[i])
		}
	}
	return out
}

// classify sets the type of each keyword and the depth of each token. A loop's own "in" and "if"
// are left for its tag to parse.
func classify(in []*tokens.Token, isLoop bool) {
	var loopWords []string
	if isLoop {
		loopWords = []string{"in", "if"}
	}
	depth := 0
	for i, t := range in {
		t.Col = depth
		kind, isKeyword := keywords[t.Val]
		switch {
		case opens(t.Type):
			depth++
			checkDepth(depth)
		case closes(t.Type):
			depth--
			t.Col = depth
		case !isKeyword || t.Type == tokens.String:
		case typeAt(in, i-1) == tokens.Dot:
			t.Type = tokens.Name
		case depth == 0 && len(loopWords) > 0 && t.Val == loopWords[0]:
			if loopWords = loopWords[1:]; t.Val == "in" {
				t.Type = tokens.In
			}
		default:
			t.Type = kind
		}
	}
}

// bareArgumentEnd returns where the argument of a test such as `is sameas x.y` ends, or i if none
// starts at i.
func bareArgumentEnd(in []*tokens.Token, i int) int {
	switch typeAt(in, i) {
	case tokens.Name, tokens.String, tokens.Integer, tokens.Float:
		i++
	case tokens.LeftBracket, tokens.LeftBrace:
	default:
		return i
	}
	for {
		switch kind := typeAt(in, i); {
		case kind == tokens.Dot:
			i = min(i+2, len(in))
		case opens(kind):
			depth := in[i].Col
			for i++; i < len(in) && in[i].Col > depth; {
				i++
			}
			i = min(i+1, len(in))
		default:
			return i
		}
	}
}

// endsArguments reports whether the comma at i trails a dict or a call, where gonja refuses one.
// In a tuple it has a meaning.
func endsArguments(in []*tokens.Token, i int) bool {
	if kind := typeAt(in, i+1); kind != tokens.RightParenthesis {
		return kind == tokens.RightBrace
	}
	depth := in[i].Col
	for i >= 0 && in[i].Col >= depth {
		i--
	}
	callee := typeAt(in, i-1)
	return callee == tokens.Name || closes(callee)
}

func typeAt(in []*tokens.Token, i int) tokens.Type {
	if i < 0 || i >= len(in) {
		return tokens.EOF
	}
	return in[i].Type
}

func opens(kind tokens.Type) bool {
	return slices.Contains([]tokens.Type{tokens.LeftParenthesis, tokens.LeftBracket, tokens.LeftBrace}, kind)
}

func closes(kind tokens.Type) bool {
	return slices.Contains([]tokens.Type{tokens.RightParenthesis, tokens.RightBracket, tokens.RightBrace}, kind)
}
