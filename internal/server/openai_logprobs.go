package server

import (
	"fmt"
	"math"
	"strconv"
	"unicode/utf8"

	"lathe/internal/engine"
	"lathe/internal/sample"
)

// wireLogprob widens p, so that it is printed with enough digits for a client to read back the very
// same number at either width. JSON has no infinity or NaN; OpenAI writes -9999 for "impossible".
func wireLogprob(p float32) float64 {
	if wide := float64(p); !math.IsNaN(wide) && !math.IsInf(wide, 0) {
		return wide
	}
	return -9999
}

// tokenName returns a token's text. Names are used as keys, so tokens that hold part of a
// character, or no text, must not all collapse into one.
func (c *openAICall) tokenName(id int32) string {
	return c.model.tokenName(id, c.tokensAsIDs)
}

func (m *served) tokenName(id int32, asID bool) string {
	text := m.Tokenizer.Bytes(id)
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

// likeliest returns t's first n alternatives. The engine has one count for prompt and reply, and
// is asked for the larger.
func likeliest(t engine.Token, n int) []sample.Scored { return t.Top[:min(n, len(t.Top))] }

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
	Content []chatPosition `json:"content"`
}

func (c *openAICall) chatLogprobs(tokens []engine.Token) *chatLogprobs {
	score := func(id int32, logprob float32) chatScore {
		text := c.model.Tokenizer.Bytes(id)
		s := chatScore{c.tokenName(id), wireLogprob(logprob), make([]int, len(text))}
		for i, b := range text {
			s.Bytes[i] = int(b)
		}
		return s
	}
	content := make([]chatPosition, len(tokens))
	for i, t := range tokens {
		content[i] = chatPosition{score(t.ID, t.Logprob), make([]chatScore, 0, c.top)}
		for _, s := range likeliest(t, c.top) {
			content[i].Top = append(content[i].Top, score(s.Token, s.Logprob))
		}
	}
	return &chatLogprobs{content}
}

// textLogprobs is the form that plain completions use: parallel arrays, with nulls for the first
// token of an echoed prompt.
type textLogprobs struct {
	Tokens   []string             `json:"tokens"`
	Logprobs []*float64           `json:"token_logprobs"`
	Top      []map[string]float64 `json:"top_logprobs"`
	Offsets  []int                `json:"text_offset"`
}

func newTextLogprobs() *textLogprobs {
	return &textLogprobs{[]string{}, []*float64{}, []map[string]float64{}, []int{}}
}

func (l *textLogprobs) add(name string, logprob *float64, top map[string]float64, offset int) {
	l.Tokens = append(l.Tokens, name)
	l.Logprobs = append(l.Logprobs, logprob)
	l.Top = append(l.Top, top)
	l.Offsets = append(l.Offsets, offset)
}

// addScored adds t, which stands among its own alternatives whatever its rank.
func (c *openAICall) addScored(l *textLogprobs, t engine.Token, offset int) {
	name, logprob := c.tokenName(t.ID), wireLogprob(t.Logprob)
	top := map[string]float64{name: logprob}
	for _, s := range likeliest(t, c.top) {
		top[c.tokenName(s.Token)] = wireLogprob(s.Logprob)
	}
	l.add(name, &logprob, top, offset)
}

// rankedScore is an entry of prompt_logprobs. The engine does not rank a token that is not among
// the alternatives.
type rankedScore struct {
	Logprob float64 `json:"logprob"`
	Rank    *int    `json:"rank"`
	Token   string  `json:"decoded_token"`
}

func (c *openAICall) rankedScores(scores []engine.Token) []map[int32]rankedScore {
	positions := make([]map[int32]rankedScore, 1, 1+len(scores)) // nothing predicts the first token
	for _, t := range scores {
		position := map[int32]rankedScore{t.ID: {wireLogprob(t.Logprob), nil, c.tokenName(t.ID)}}
		for i, s := range likeliest(t, c.promptTop) {
			position[s.Token] = rankedScore{wireLogprob(s.Logprob), new(i + 1), c.tokenName(s.Token)}
		}
		positions = append(positions, position)
	}
	return positions
}
