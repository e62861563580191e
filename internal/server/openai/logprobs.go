package openai

import (
	"fmt"
	"math"
	"strconv"
	"unicode/utf8"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/sample"
	"lathe/internal/server/httpcall"
)

// wireLogprob widens p to float64, so that it is printed with enough digits for a client to read back exactly the same
// number as a float32 or a float64. JSON has no infinity or NaN; OpenAI writes -9999 for an impossible token.
func wireLogprob(p float32) float64 {
	if wide := float64(p); !math.IsNaN(wide) && !math.IsInf(wide, 0) {
		return wide
	}
	return -9999
}

// tokenName returns the name of a token in log-probabilities, which is usually its text. Names are used as JSON keys,
// so tokens that hold part of a character, or no text, still get distinct names.
func (c *baseResponder) tokenName(id int32) string {
	return tokenName(c.Frontend, id, c.tokensAsIDs)
}

func tokenName(fe *frontend.Frontend, id int32, asID bool) string {
	text := fe.Tokenizer.Bytes(id)
	switch {
	case asID || len(text) == 0:
		return "token_id:" + strconv.Itoa(int(id))
	case utf8.Valid(text):
		return string(text)
	}
	name := []byte("bytes:")
	for _, b := range text {
		name = fmt.Appendf(name, `\x%02x`, b)
	}
	return string(name)
}

// topAlternatives returns the n most likely alternatives to t. The engine may have returned more: it takes one count
// for the prompt and the reply, and is given the larger.
func topAlternatives(t engine.Token, n int) []sample.Scored { return t.Top[:min(n, len(t.Top))] }

type chatScore struct {
	Token   string  `json:"token"`
	Logprob float64 `json:"logprob"`
	Bytes   []int   `json:"bytes"`
}

type chatPosition struct {
	chatScore
	Top []chatScore `json:"top_logprobs"`
}

type chatLogprobs struct {
	Content *httpcall.Lazy `json:"content"` // an array of chatPosition
}

func (c *baseResponder) chatLogprobs(tokens []engine.Token) *chatLogprobs {
	score := func(id int32, logprob float32) chatScore {
		text := c.Frontend.Tokenizer.Bytes(id)
		s := chatScore{c.tokenName(id), wireLogprob(logprob), make([]int, len(text))}
		for i, b := range text {
			s.Bytes[i] = int(b)
		}
		return s
	}
	return &chatLogprobs{c.hc.LazyArray(len(tokens), func(i int) any {
		t := tokens[i]
		position := chatPosition{score(t.ID, t.Logprob), make([]chatScore, 0, c.top)}
		for _, s := range topAlternatives(t, c.top) {
			position.Top = append(position.Top, score(s.Token, s.Logprob))
		}
		return position
	})}
}

// textLogprobs is the form that plain completions use: parallel arrays, with nulls for the tokens of an echoed prompt
// that are not scored.
type textLogprobs struct {
	Tokens   *httpcall.Lazy `json:"tokens"`
	Logprobs *httpcall.Lazy `json:"token_logprobs"`
	Top      *httpcall.Lazy `json:"top_logprobs"`
	Offsets  *httpcall.Lazy `json:"text_offset"`
}

// A textPosition is the source of one entry in each array of a textLogprobs.
type textPosition struct {
	engine.Token
	offset   int
	top      int  // how many alternatives to report
	unscored bool // the first token of a prompt, or one up to prompt_logprob_start
}

func (c *baseResponder) textLogprobs(length int, at func(i int) textPosition) *textLogprobs {
	scored := func(value func(textPosition) any) *httpcall.Lazy {
		return c.hc.LazyArray(length, func(i int) any {
			p := at(i)
			if p.unscored {
				return nil
			}
			return value(p)
		})
	}
	return &textLogprobs{
		Tokens:   c.hc.LazyArray(length, func(i int) any { return c.tokenName(at(i).ID) }),
		Logprobs: scored(func(p textPosition) any { return wireLogprob(p.Logprob) }),
		Top:      scored(func(p textPosition) any { return c.alternatives(p.Token, p.top) }),
		Offsets:  c.hc.LazyArray(length, func(i int) any { return at(i).offset }),
	}
}

// alternatives returns the log-probabilities of t's first n alternatives by name. It always includes t itself.
func (c *baseResponder) alternatives(t engine.Token, n int) map[string]float64 {
	top := map[string]float64{c.tokenName(t.ID): wireLogprob(t.Logprob)}
	for _, s := range topAlternatives(t, n) {
		// A byte piece such as <0x41> shares its name with the piece "A". The entry of t or the likelier one stays.
		name := c.tokenName(s.Token)
		if _, taken := top[name]; !taken {
			top[name] = wireLogprob(s.Logprob)
		}
	}
	return top
}

// rankedScore is an entry of prompt_logprobs. Rank is null for a token that is not among the top alternatives.
type rankedScore struct {
	Logprob float64 `json:"logprob"`
	Rank    *int    `json:"rank"`
	Token   string  `json:"decoded_token"`
}

// rankedScores returns prompt_logprobs: for each prompt token, a map from token id to rankedScore.
func (c *baseResponder) rankedScores(scores []engine.Token) *httpcall.Lazy {
	unscored := 1 + c.EngineRequest.ScoreStart // nothing predicts the first token
	return c.hc.LazyArray(unscored+len(scores), func(i int) any {
		if i < unscored {
			return nil
		}
		t := scores[i-unscored]
		position := make(map[int32]rankedScore, 1+c.promptTop)
		position[t.ID] = rankedScore{wireLogprob(t.Logprob), nil, c.tokenName(t.ID)}
		for k, s := range topAlternatives(t, c.promptTop) {
			position[s.Token] = rankedScore{wireLogprob(s.Logprob), new(k + 1), c.tokenName(s.Token)}
		}
		return position
	})
}
