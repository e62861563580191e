package frontend

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"lathe/internal/chat/reply"
	"lathe/internal/frontend/apierror"
	"lathe/internal/grammar"
	"lathe/internal/grammar/guide"
)

// A grammarSource describes a grammar that has not been compiled yet.
type grammarSource struct {
	param string // the request field to name in an error
	key   guide.Key
	build func(context.Context) (grammar.Expr, error)
}

// setGrammar constrains the request's replies to the grammar that build returns. Compiled grammars are cached, so the
// response format and keyParts together must identify the grammar.
func (req *Request) setGrammar(param string, build func(context.Context) (grammar.Expr, error), keyParts ...any) error {
	fe := req.Frontend
	if len(fe.Defaults.StopTokens) == 0 && len(req.stopTokens) == 0 {
		return apierror.Invalid(param, "needs a token that ends the reply, and the model has none; give stop_token_ids")
	}
	// The key includes the cache salt, so that a tenant cannot learn another tenant's schemas by timing the cache.
	digest := sha256.New()
	fmt.Fprintf(digest, "%q %q", req.EngineRequest.Salt, keyParts)
	if req.ResponseFormat != nil {
		fmt.Fprintf(digest, " %d %q", req.ResponseFormat.kind, req.ResponseFormat.sources)
	}
	req.grammarSource = &grammarSource{param: param, key: guide.Key(digest.Sum(nil)), build: build}
	req.markerIDs = fe.markerIDs(fe.Format)
	return nil
}

// compileConstraints compiles the request's grammar, and reports whether each choice needs a guide to mask its logits.
func (req *Request) compileConstraints(ctx context.Context) (guided bool, err error) {
	r := &req.constraints
	if l := req.grammarSource; l != nil {
		req.moveEndRulesToGuide()
		r.Grammar, err = req.Frontend.guides.Grammar(ctx, l.key, l.build)
		_, isAPIError := err.(*apierror.Error) //nolint:errorlint // build returns it unwrapped
		if errors.Is(err, guide.ErrBusy) {
			err = apierror.Unavailable(err.Error())
		} else if err != nil && !isAPIError && ctx.Err() == nil {
			err = unenforceable(l.param, err)
		}
	}
	r.StopTokens = req.EngineRequest.Sampling.StopTokens
	r.Allowed = req.EngineRequest.Allowed
	return r.Grammar != nil || r.Budget != nil || len(r.BadWords) > 0, err
}

// moveEndRulesToGuide moves min_tokens and ignore_eos from the sampler to the guide. The guide lifts both rules when
// the grammar allows nothing but the end of the reply.
func (req *Request) moveEndRulesToGuide() {
	sampling := &req.EngineRequest.Sampling
	req.constraints.MinTokens = sampling.MinTokens
	sampling.MinTokens = 0
	for _, end := range req.Frontend.Defaults.StopTokens {
		if !slices.Contains(sampling.StopTokens, end) {
			req.constraints.IgnoredStopTokens = append(req.constraints.IgnoredStopTokens, end)
		}
	}
	sampling.StopTokens = sortedSet(slices.Concat(sampling.StopTokens, req.constraints.IgnoredStopTokens))
}

// minTokens returns the request's min_tokens, whether the sampler or the guide enforces it.
func (req *Request) minTokens() int {
	return max(req.EngineRequest.Sampling.MinTokens, req.constraints.MinTokens)
}

func unenforceable(param string, cause error) error {
	return apierror.Invalid(param, "cannot be enforced: %.1000s", cause)
}

// markerIDs returns the special tokens that mark reasoning and tool calls in a format. The detokenizer keeps them for
// the parser, even with skip_special_tokens.
func (m *Model) markerIDs(f reply.Format) (ids []int32) {
	for _, marker := range f.Markers() {
		if id, ok := m.Tokenizer.ID(marker); ok && m.Tokenizer.Special(id) &&
			!slices.Contains(m.Defaults.StopTokens, id) {
			ids = append(ids, id)
		}
	}
	return ids
}

// tokenizeBadWords returns two token sequences for each word: one without a leading space, and one with it.
func (fe *Frontend) tokenizeBadWords(words []string) (all [][]int32, err error) {
	if len(words) > maxBadWords {
		return nil, apierror.Invalid("bad_words", "may hold at most %d strings", maxBadWords)
	}
	for _, word := range words {
		word = strings.TrimLeft(word, " ")
		if word == "" || len(word) > maxBadWordBytes {
			return nil, apierror.Invalid("bad_words", "must hold strings of 1 to %d bytes, after any leading spaces",
				maxBadWordBytes)
		}
		for _, text := range []string{word, " " + word} {
			// The model cannot generate a token outside its vocabulary, so such a sequence needs no ban.
			if ids := fe.Tokenizer.EncodeFragment(text); len(ids) > 0 && int(slices.Max(ids)) < fe.Vocab {
				all = append(all, ids)
			}
		}
	}
	return all, nil
}

// setThinkingBudget adds the rule that ends the reasoning after the given number of tokens. It does nothing if the
// reply cannot have reasoning.
func (req *Request) setThinkingBudget(tokens int, c reply.Config) {
	fe := req.Frontend
	plan := req.plan
	closing, reopening := plan.ForcedClose()
	b := &guide.Budget{Tokens: tokens, Ends: plan.ReasoningEnds(), Close: fe.Tokenizer.EncodeFragment(closing)}
	if !c.Format.Reasoning.Enabled() || c.Phase == reply.Answering || fe.CheckTokenIDs("", b.Close) != nil {
		return
	}
	if c.Phase == reply.Undecided {
		b.Opens = c.Format.Reasoning.Openings()
	}
	if len(b.Ends) > 1 { // a tool call may also end the reasoning, and only the parser can tell a call from an example
		b.NewParser = func() guide.Parser { return plan.NewParser() }
	}
	req.constraints.Budget = b
	if ids := fe.Tokenizer.EncodeFragment(reopening); len(ids) > 0 && fe.CheckTokenIDs("", ids) == nil {
		req.constraints.BadWords = append(req.constraints.BadWords, ids)
	}
}
