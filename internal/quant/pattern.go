package quant

import (
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
)

// A pattern is one of Python's regular expressions, which matches the start of a module's name as re.match does.
//
// Configs use lookarounds, which package regexp lacks. So they are parsed as named groups, and the tree is matched by
// backtracking.
type pattern struct{ tree *syntax.Regexp }

// A config is untrusted, so the size of its patterns and their work for each module are limited. Once the steps are
// spent, no further pattern matches that module. Only the prediction of its format can then be wrong.
const (
	maxPatternBytes = 1 << 18
	maxSteps        = 1 << 17
)

// fromPython rewrites the syntax that only Python has. The first two pairs keep escaped characters as they are.
var fromPython = strings.NewReplacer(`\\`, `\\`, `\(`, `\(`, `\Z`, `\z`, `{,`, `{0,`,
	`(?=`, `(?P<_ahead>`, `(?!`, `(?P<_notAhead>`, `(?<=`, `(?P<_behind>`, `(?<!`, `(?P<_notBehind>`)

func parsePattern(expression string) (*pattern, error) {
	tree, err := syntax.Parse(fromPython.Replace(expression), syntax.Perl&^syntax.UnicodeGroups)
	if err != nil {
		return nil, unsupportedf("the regular expression %.200q", expression)
	}
	return &pattern{tree}, nil
}

func (p *pattern) matches(q *query) bool { return q.match(p.tree, 0, anyEnd) }

// A continuation reports whether the rest of a pattern matches from a position.
type continuation func(at int) bool

func anyEnd(int) bool { return true }

// match reports whether re matches the name from a position, in some way after which rest matches too. Modules' names
// are ASCII.
func (q *query) match(re *syntax.Regexp, at int, rest continuation) bool {
	q.steps--
	if q.steps < 0 {
		return false
	}
	switch re.Op {
	case syntax.OpEmptyMatch:
		return rest(at)
	case syntax.OpLiteral:
		end := at + len(re.Rune)
		return end <= len(q.name) && equalsLiteral(q.name[at:end], re) && rest(end)
	case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return at < len(q.name) && rest(at+1)
	case syntax.OpCharClass:
		return at < len(q.name) && inRanges(rune(q.name[at]), re.Rune) && rest(at+1)
	case syntax.OpBeginLine, syntax.OpBeginText:
		return at == 0 && rest(at)
	case syntax.OpEndLine, syntax.OpEndText:
		return at == len(q.name) && rest(at)
	case syntax.OpWordBoundary, syntax.OpNoWordBoundary:
		atBoundary := q.isWordByte(at-1) != q.isWordByte(at)
		return atBoundary == (re.Op == syntax.OpWordBoundary) && rest(at)
	case syntax.OpCapture:
		return q.matchGroup(re, at, rest)
	case syntax.OpConcat:
		return q.matchAll(re.Sub, at, rest)
	case syntax.OpAlternate:
		for i := 0; i < len(re.Sub) && q.steps >= 0; i++ {
			if q.match(re.Sub[i], at, rest) {
				return true
			}
		}
	case syntax.OpQuest:
		return q.repeat(re.Sub[0], 0, 1, at, rest)
	case syntax.OpStar:
		return q.repeat(re.Sub[0], 0, -1, at, rest)
	case syntax.OpPlus:
		return q.repeat(re.Sub[0], 1, -1, at, rest)
	case syntax.OpRepeat:
		return q.repeat(re.Sub[0], re.Min, re.Max, at, rest)
	}
	return false
}

func equalsLiteral(text string, re *syntax.Regexp) bool {
	foldsCase := re.Flags&syntax.FoldCase != 0
	for i, want := range re.Rune {
		got := rune(text[i])
		if got != want && (!foldsCase || unicode.ToLower(got) != unicode.ToLower(want)) {
			return false
		}
	}
	return true
}

// inRanges searches a class's sorted bounds, which are the first and the last character of each range.
func inRanges(r rune, bounds []rune) bool {
	i, isBound := slices.BinarySearch(bounds, r)
	return isBound || i%2 == 1
}

func (q *query) isWordByte(at int) bool {
	return at >= 0 && at < len(q.name) && syntax.IsWordChar(rune(q.name[at]))
}

func (q *query) matchAll(parts []*syntax.Regexp, at int, rest continuation) bool {
	if len(parts) == 0 {
		return rest(at)
	}
	return q.match(parts[0], at, func(at int) bool { return q.matchAll(parts[1:], at, rest) })
}

// repeat matches re from least to most times. A negative most is no limit.
func (q *query) repeat(re *syntax.Regexp, least, most, at int, rest continuation) bool {
	if least <= 0 && rest(at) {
		return true
	}
	return most != 0 && q.match(re, at, func(end int) bool {
		return (end > at || least > 0) && q.repeat(re, least-1, most-1, end, rest)
	})
}

func (q *query) matchGroup(group *syntax.Regexp, at int, rest continuation) bool {
	found := false
	switch group.Name {
	case "_ahead", "_notAhead":
		found = q.match(group.Sub[0], at, anyEnd)
	case "_behind", "_notBehind":
		for start := at; start >= 0 && !found; start-- {
			found = q.match(group.Sub[0], start, func(end int) bool { return end == at })
		}
	default:
		return q.match(group.Sub[0], at, rest)
	}
	negated := strings.HasPrefix(group.Name, "_not")
	return q.steps >= 0 && found != negated && rest(at)
}
