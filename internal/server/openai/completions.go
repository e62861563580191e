package openai

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
	"unicode/utf8"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/intake"
)

// maxChoices bounds n times the number of prompts.
const maxChoices = 1024

// defaultCompletionTokens is OpenAI's default for max_tokens in a plain completion.
const defaultCompletionTokens = 16

type completionRequest struct {
	frontend.RequestOptions
	Prompt     promptList `json:"prompt"`
	Logprobs   *wire.Int  `json:"logprobs"`
	AddSpecial *bool      `json:"add_special_tokens"`
	// ThinkingBudget is decoded only to be refused. Without a chat template, the server cannot tell where reasoning
	// starts.
	ThinkingBudget *wire.Int `json:"thinking_token_budget"`
}

// promptList holds prompts as texts or as ids, never both.
type promptList struct {
	texts []string
	ids   []wire.TokenIDs
}

func (promptList) Forms() string {
	return "a string, an array of token ids, or an array of either"
}

func (p *promptList) UnmarshalJSON(data []byte) error {
	*p = promptList{}
	if data[0] == 'n' {
		return nil
	}
	if data[0] != '[' {
		p.texts = make([]string, 1)
		return wire.DecodeAs[promptList](data, &p.texts[0])
	}
	switch bytes.TrimSpace(data[1:])[0] {
	case '"', ']':
		var texts []*string // pointers, so that a null is not read as an empty prompt
		err := wire.DecodeAs[promptList](data, &texts)
		for _, text := range texts {
			if text == nil {
				return &json.UnmarshalTypeError{Value: "null", Type: reflect.TypeFor[promptList]()}
			}
			p.texts = append(p.texts, *text)
		}
		return err
	case '[':
		return wire.DecodeAs[promptList](data, &p.ids)
	default:
		p.ids = make([]wire.TokenIDs, 1)
		return wire.DecodeAs[promptList](data, &p.ids[0])
	}
}

type completionResponder struct {
	*baseResponder
	echoes []echo // one for each prompt, if the request has echo
	// echoTop is the number of alternatives to an echoed token, which logprob_token_ids does not change.
	echoTop int
}

// echo is a prompt as the reply repeats it.
type echo struct {
	text    string
	chars   int
	offsets []int // where each token starts in text, in characters; only with logprobs
}

func (c *completionResponder) Respond(hc *httpcall.Call) error {
	return c.run(hc, "cmpl-", "text_completion", c.add)
}

// Complete serves POST /v1/completions.
func Complete(hc *httpcall.Call) error { return httpcall.ServeGeneration(hc, prepareCompletion) }

func prepareCompletion(hc *httpcall.Call, body []byte) (*completionResponder, error) {
	var r completionRequest
	if err := wire.DecodeSupported(body, wire.PlainBody, hc.Memory, &r); err != nil {
		return nil, err
	}
	base, err := newBaseResponder(hc, &r.RequestOptions)
	if err != nil {
		return nil, err
	}
	if wire.ValueOr(r.ThinkingBudget, -1) != -1 {
		return nil, apierror.Unsupported("thinking_token_budget",
			"is not supported on this route; use /v1/chat/completions")
	}
	if err := hc.Frontend.CheckTopLogprobs("logprobs", r.Logprobs); err != nil {
		return nil, err
	}
	if r.Logprobs != nil {
		err = base.wantLogprobs(int(*r.Logprobs), r.LogprobTokenIDs)
		base.EngineRequest.ScorePrompt = base.EngineRequest.ScorePrompt || r.Echo
	} else if len(r.LogprobTokenIDs) > 0 {
		err = apierror.Invalid("logprob_token_ids", "needs logprobs to be set")
	}
	if err != nil {
		return nil, err
	}
	limit, err := r.ReplyLimit(defaultCompletionTokens)
	if err != nil {
		return nil, err
	}
	switch count := len(r.Prompt.texts) + len(r.Prompt.ids); {
	case limit.Tokens == 0 && len(r.LogprobTokenIDs) > 0:
		return nil, apierror.Invalid("logprob_token_ids", "applies only to the reply, so max_tokens cannot be 0")
	case count == 0:
		return nil, apierror.Invalid("prompt", "is required")
	case count*base.N > maxChoices:
		return nil, apierror.Invalid("prompt",
			"has too many entries: with n for each, a request may have at most %d choices", maxChoices)
	}

	for _, ids := range r.Prompt.ids {
		if err := base.AddPrompt("prompt", ids, limit); err != nil {
			return nil, err
		}
	}
	for _, text := range r.Prompt.texts {
		if err := base.AddText("prompt", text, wire.ValueOr(r.AddSpecial, true), limit); err != nil {
			return nil, err
		}
	}
	if err := base.EnforceResponseFormat(); err != nil {
		return nil, err
	}
	c := &completionResponder{baseResponder: base, echoTop: int(wire.ValueOr(r.Logprobs, 0))}
	if r.Echo {
		err = c.prepareEchoes(r.Prompt.texts)
	}
	return c, err
}

// prepareEchoes builds the echo of each prompt. texts are the prompts as they were sent, or nil if they came as ids.
func (c *completionResponder) prepareEchoes(texts []string) error {
	size := 0
	for i, p := range c.Prompts {
		size += c.N * c.Frontend.DecodedBytes(p.IDs)
		if size > intake.MaxBodyBytes {
			return errEchoSize
		}
		decoded := c.Frontend.Tokenizer.Decode(p.IDs, false)
		e := echo{text: decoded}
		if texts != nil && !c.Truncates() {
			e.text = texts[i]
		}
		e.chars = utf8.RuneCountInString(e.text)
		if c.logprobs {
			// Tokens that the tokenizer put before the text, such as BOS, all get the offset zero.
			at := -utf8.RuneCountInString(decoded[:max(0, strings.Index(decoded, e.text))])
			decoder := c.Frontend.Tokenizer.NewTextStream(false)
			for _, id := range p.IDs {
				e.offsets = append(e.offsets, min(max(at, 0), e.chars))
				at += utf8.RuneCountInString(decoder.Add(id))
			}
		}
		c.echoes = append(c.echoes, e)
		c.RetainedBytes += (1+c.N)*len(e.text) + 8*cap(e.offsets)
	}
	return nil
}

type completionChoice struct {
	choiceReport
	Text     string        `json:"text"`
	Logprobs *textLogprobs `json:"logprobs"`
	promptReport
}

func (c *completionResponder) add(e *envelope, d *frontend.Delta) {
	choice := &completionChoice{choiceReport: c.reportChoice(d), Text: d.Text, promptReport: c.reportPrompt(d)}
	e.Choices = append(e.Choices, choice)
	var before echo
	if c.echoes != nil {
		before = c.echoes[d.Choice/c.N]
	}
	if d.First {
		choice.Text = before.text + d.Text
	}
	if !c.logprobs {
		return
	}
	prompt := c.PromptOf(d.Choice).IDs
	echoed := 0
	if d.First && c.echoes != nil {
		echoed = len(prompt)
	}
	unscored := len(prompt) - len(d.PromptScores)
	choice.Logprobs = c.textLogprobs(echoed+len(d.Tokens), func(i int) textPosition {
		switch {
		case i >= echoed:
			return textPosition{Token: d.Tokens[i-echoed], offset: before.chars + d.Offsets[i-echoed], top: c.top}
		case i < unscored:
			return textPosition{Token: engine.Token{ID: prompt[i]}, offset: before.offsets[i], unscored: true}
		}
		return textPosition{Token: d.PromptScores[i-unscored], offset: before.offsets[i], top: c.echoTop}
	})
}
