package guide

import (
	"slices"
	"strings"
)

// A Budget ends a reply's reasoning after so many tokens, by dictating the marker that closes it.
type Budget struct {
	Tokens int
	// Each of Opens starts reasoning at the beginning of a reply. There are none if the prompt has started it.
	Opens []string
	// Ends are the markers that end it, and Close the tokens of one.
	Ends  []string
	Close []int32
}

// thinking is how far the reasoning has come.
type thinking struct {
	open, over bool
	spent      int
	tail       string // what may be the start of a marker
}

func (b *Budget) start() thinking { return thinking{open: len(b.Opens) == 0} }

func (b *Budget) next(t thinking, token []byte) thinking {
	if t.over {
		return t
	}
	text := t.tail + string(token)
	if t.open {
		t.spent++
	} else if !slices.ContainsFunc(b.Opens, func(open string) bool { return strings.HasPrefix(text, open) }) {
		return thinking{over: !slices.ContainsFunc(b.Opens, func(open string) bool { return strings.HasPrefix(open, text) }), tail: text}
	}
	longest := 0
	for _, end := range b.Ends {
		t.over, longest = t.over || strings.Contains(text, end), max(longest, len(end))
	}
	t.open, t.tail = true, text[max(0, len(text)-longest):]
	return t
}

// due returns the token that must come next, if the budget is spent. b may be nil.
func (b *Budget) due(t thinking) (int32, bool) {
	if b == nil || !t.open || t.over || t.spent < b.Tokens || t.spent-b.Tokens >= len(b.Close) {
		return 0, false
	}
	return b.Close[t.spent-b.Tokens], true
}
