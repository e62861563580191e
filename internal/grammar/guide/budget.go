package guide

import (
	"slices"
	"strings"
)

// A Budget implements thinking_token_budget. Once a reply's reasoning has that many tokens, it forces the marker
// that closes the reasoning.
type Budget struct {
	Tokens int
	// Opens are the texts that start reasoning at the beginning of a reply. It is empty if the prompt has started it.
	Opens []string
	// Ends are the markers that end the reasoning.
	Ends []string
	// Close is the tokens that are forced. Their text starts with one of Ends, and may go on after it.
	Close []int32
	// NewParser, if set, makes a parser for each reply, which decides whether a marker has really ended the reasoning.
	// If the marker was only quoted, the count continues.
	NewParser func() Parser
}

// A Parser parses a reply. It cannot roll back, so it sees only accepted tokens and never drafts.
type Parser interface {
	// Skim takes the next token's text.
	Skim(text string)
	// Thinking reports whether the reasoning has yet to end.
	Thinking() bool
	// Undecided reports whether the text so far may still turn out to have ended the reasoning.
	Undecided() bool
}

// A reasoningState says how far a reply's reasoning has come, judging by its markers alone.
type reasoningState struct {
	started bool
	ended   bool   // also set, without started, if the reply has no reasoning
	spent   int    // the tokens since the reasoning started
	tail    string // the end of the text, which may be the start of a marker
}

func (b *Budget) start() reasoningState { return reasoningState{started: len(b.Opens) == 0} }

// next returns the state after a token's text.
func (b *Budget) next(s reasoningState, token []byte) reasoningState {
	if s.ended {
		return s
	}
	text := s.tail + string(token)
	opened := func(open string) bool { return strings.HasPrefix(text, open) }
	if s.started {
		s.spent++
	} else if !slices.ContainsFunc(b.Opens, opened) {
		mayOpen := slices.ContainsFunc(b.Opens, func(open string) bool { return strings.HasPrefix(open, text) })
		return reasoningState{ended: !mayOpen, tail: text}
	}
	s.started = true
	longest := 0
	for _, end := range b.Ends {
		s.ended = s.ended || strings.Contains(text, end)
		longest = max(longest, len(end))
	}
	if forced := s.spent - b.Tokens; forced > 0 && forced <= len(b.Close) {
		s.ended = forced == len(b.Close)
	}
	s.tail = text[max(0, len(text)-longest):]
	return s
}

// confirmReasoning gives the parser the token that led to s. If s says that the reasoning has ended and the parser
// is sure that it has not, the count resumes.
func (g *Guide) confirmReasoning(s *reasoningState, token int32) {
	g.parser.Skim(string(g.library.tokenizer.Bytes(token)))
	if !s.ended {
		return
	}
	if !s.started || !g.parser.Thinking() {
		g.parser = nil
	} else if !g.parser.Undecided() {
		*s = reasoningState{started: true, spent: min(s.spent, g.Budget.Tokens)}
	}
}

// forcedToken returns the token of Close that must come next, if the budget is spent. b may be nil.
func (b *Budget) forcedToken(s reasoningState) (int32, bool) {
	if b == nil || !s.started || s.ended {
		return 0, false
	}
	excess := s.spent - b.Tokens
	if excess < 0 || excess >= len(b.Close) {
		return 0, false
	}
	return b.Close[excess], true
}
