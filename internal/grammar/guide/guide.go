// Package guide computes the token bitmask for each step of one reply. It combines a grammar (structured output),
// a thinking budget, bad words and a list of allowed tokens. In vLLM these are the grammar bitmask and several
// logits processors. The package also compiles and caches grammars (library.go).
//
// What always holds: a mask depends only on the reply's tokens, and never on timing. Timing decides only which
// goroutine computes the mask. A mask that would delay the step loop is computed in the background, and its reply
// is left out of the steps until the mask is ready (background.go).
package guide

import (
	"context"
	"errors"
	"slices"
	"unicode/utf8"

	"lathe/internal/grammar"
	"lathe/internal/sample"
)

// A Guide applies a request's Rules to one of its replies. It implements engine.Guide.
type Guide struct {
	*Rules
	library *Library
	allowed sample.Mask // Rules.Allowed as a mask, or nil
	parser  Parser      // the budget's parser; nil once the reasoning has certainly ended
	ctx     context.Context
	wake    func() // tells the engine that a background mask is ready

	// path[0] is the end of the reply so far, and path[i] is the position after i of the drafts that were last tried.
	path []position
	// tokens is the reply. Those drafts follow it in the slice's spare capacity.
	tokens []int32
	spare  []sample.Mask // masks to reuse, so that a step need not allocate one

	// pending delivers the mask of path[0] from a background goroutine. It is nil if no such mask is awaited.
	pending chan maskResult
	// slow says that the last background mask took long, so the next mask goes straight to the background too.
	slow bool
}

// A position is the state of the rules after some tokens.
type position struct {
	matcher   grammar.Matcher
	reasoning reasoningState
	mask      sample.Mask // nil allows every token
	maskKnown bool
}

// NewGuide returns a guide for one reply. All guides that share the same Rules must be made on one goroutine.
func (l *Library) NewGuide(r *Rules) *Guide {
	if r.maskTurn == nil {
		r.maskTurn = new(maskTurn)
	}
	g := &Guide{Rules: r, library: l, path: make([]position, 1)}
	if r.Grammar != nil {
		g.path[0].matcher = r.Grammar.Start()
	}
	if r.Budget != nil {
		g.path[0].reasoning = r.Budget.start()
		if r.Budget.NewParser != nil {
			g.parser = r.Budget.NewParser()
		}
	}
	if len(r.Allowed) > 0 {
		g.allowed = sample.NewMask(l.vocabSize, r.Allowed)
	}
	return g
}

// Start implements engine.Guide.
func (g *Guide) Start(ctx context.Context, wake func()) {
	g.ctx = ctx
	g.wake = wake
}

// Mask implements sched.Guide. It returns the mask for the token after the reply and some drafts.
func (g *Guide) Mask(drafts []int32) (sample.Mask, bool) {
	drafted := len(drafts) > 0
	if drafted && g.slow {
		return nil, false
	}
	if !g.extendPath(drafts) {
		return nil, false
	}
	p := &g.path[len(drafts)]
	if drafted && g.parser != nil && p.reasoning.started && p.reasoning.ended {
		// Only the parser can tell whether the reasoning has really ended here, and the parser sees no drafts.
		return nil, false
	}
	if p.maskKnown {
		return p.mask, true
	}
	if g.Grammar != nil && !g.grammarMask(p, !drafted) {
		return nil, false
	}
	g.restrict(p, g.tokens[:len(g.tokens)+len(drafts)])
	p.maskKnown = true
	return p.mask, true
}

// Validate implements sched.Guide. Bad words and the thinking budget show only in masks, so it may pass a draft that
// breaks them.
func (g *Guide) Validate(drafts []int32) int {
	if g.slow {
		return 0
	}
	if g.extendPath(drafts) {
		return len(drafts)
	}
	return len(g.path) - 1
}

// extendPath makes the path start with some drafts, and reports whether the rules allow all of them.
// It keeps the positions that the path already has for those drafts.
func (g *Guide) extendPath(drafts []int32) bool {
	replyLen := len(g.tokens)
	for i, token := range drafts {
		at := replyLen + i
		if i+1 < len(g.path) && g.tokens[:at+1][at] == token {
			continue
		}
		g.truncatePath(i + 1)
		next, ok := g.advance(&g.path[i], token)
		if !ok {
			return false
		}
		g.path = append(g.path, next)
		g.tokens = append(g.tokens[:at], token)[:replyLen]
	}
	return true
}

// advance returns the position after a token. It returns false if the token is not allowed or ends the reply.
func (g *Guide) advance(from *position, token int32) (next position, ok bool) {
	if slices.Contains(g.StopTokens, token) || from.mask != nil && !from.mask.Has(token) {
		return position{}, false
	}
	if g.Grammar != nil {
		next.matcher, ok = from.matcher.Next(token)
		if !ok {
			return position{}, false
		}
	}
	if g.Budget != nil {
		next.reasoning = g.Budget.next(from.reasoning, g.library.tokenizer.Bytes(token))
	}
	return next, true
}

// truncatePath keeps the first n positions of the path.
func (g *Guide) truncatePath(n int) {
	for _, p := range g.path[n:] {
		g.recycle(p.mask)
	}
	g.path = g.path[:n]
}

func (g *Guide) recycle(m sample.Mask) {
	if m != nil {
		g.spare = append(g.spare, m)
	}
}

// newMask returns a mask whose contents are undefined.
func (g *Guide) newMask() sample.Mask {
	last := len(g.spare) - 1
	if last < 0 {
		return sample.NewMask(g.library.vocabSize, nil)
	}
	mask := g.spare[last]
	g.spare = g.spare[:last]
	return mask
}

// Accept implements sched.Guide. It appends a token to the reply.
func (g *Guide) Accept(token int32) {
	if !g.extendPath([]int32{token}) {
		return // the token ends the reply
	}
	g.recycle(g.path[0].mask)
	g.path = slices.Delete(g.path, 0, 1)
	g.tokens = g.tokens[:len(g.tokens)+1]
	if g.parser != nil {
		seemedEnded := g.path[0].reasoning.ended
		g.confirmReasoning(&g.path[0].reasoning, token)
		if seemedEnded {
			g.truncatePath(1) // the later positions assumed that the reasoning had ended
		}
	}
}

// maxJumpForwardBytes is about as much text as one step's drafts can hold.
const maxJumpForwardBytes = 96

// Forced implements sched.Guide. It returns the grammar's jump-forward text as tokens, for the scheduler to draft.
func (g *Guide) Forced() []int32 {
	if g.Grammar == nil || g.slow {
		return nil
	}
	text := g.path[0].matcher.JumpForward(maxJumpForwardBytes)
	if len(text) < 2 || !utf8.RuneStart(text[0]) {
		return nil
	}
	// The last token is dropped, since the model is likely to choose a longer one that runs past the forced text.
	tokens := g.library.tokenizer.EncodeFragment(string(text))
	return tokens[:max(0, len(tokens)-1)]
}

var errContradiction = errors.New(
	"no token can be chosen: the output's format, bad_words and allowed_token_ids together exclude them all")

// Err implements engine.Guide. It says why the mask at the end of the reply is empty.
func (g *Guide) Err() error {
	switch p := &g.path[0]; {
	case g.Grammar != nil && p.matcher.Err() != nil:
		return p.matcher.Err()
	case p.mask != nil && p.mask.Empty():
		return errContradiction
	}
	return nil
}
