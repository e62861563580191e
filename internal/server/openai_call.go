package server

import (
	"crypto/rand"
	"net/http"
)

// openAICall is a checked chat or plain completion: the job, and how to report it.
type openAICall struct {
	job
	model        *served
	promptTokens int // of all choices

	stream, finalUsage, runningUsage bool
	returnIDs, tokensAsIDs           bool
	logprobs, promptLogprobs         bool
	top, promptTop                   int
	// announce opens a stream with an empty first delta for each choice, in order.
	announce bool
}

var errEchoSize = invalid("echo", "may repeat at most %d MiB of text", maxBodyBytes>>20)

// wantLogprobs asks for the reply's log-probabilities, with top alternatives each.
func (c *openAICall) wantLogprobs(top int) {
	c.logprobs, c.top = true, top
	c.request.Logprobs, c.request.Top = true, max(c.request.Top, top)
}

// addPrompt checks ids, which came from the field param, and adds them to the job.
func (c *openAICall) addPrompt(param string, ids []int32, limit replyLimit) error {
	p, err := c.model.fit(param, ids, limit)
	if err != nil {
		return err
	}
	c.prompts = append(c.prompts, p)
	c.promptTokens += c.n * len(ids)
	switch r := &c.request; {
	case r.Sampling.MinTokens > p.maxTokens:
		return invalid("min_tokens", "exceeds the reply's limit of %d tokens", p.maxTokens)
	case c.promptTokens > maxJobTokens:
		return invalid(param, "times n may come to at most %d tokens", maxJobTokens)
	case r.ScorePrompt && c.promptTokens*(r.Top+1) > maxScores:
		return invalid(param, "is too long to score: tokens times n times (alternatives + 1) may be at most %d", maxScores)
	}
	return nil
}

// envelope is a whole reply or one event of a stream.
type envelope struct {
	ID      string       `json:"id"`
	Object  string       `json:"object"`
	Created int64        `json:"created"`
	Model   string       `json:"model"`
	Choices []any        `json:"choices"`
	Usage   *usageReport `json:"usage,omitempty"`
	// A chat has one prompt, and reports it here rather than in each choice.
	promptReport
}

type promptReport struct {
	PromptTokenIDs []int32                 `json:"prompt_token_ids,omitempty"`
	PromptLogprobs []map[int32]rankedScore `json:"prompt_logprobs,omitempty"`
}

func (c *openAICall) reportPrompt(d *delta) (r promptReport) {
	if d.first && c.returnIDs {
		r.PromptTokenIDs = c.prompt(d.choice).ids
	}
	if d.first && c.promptLogprobs {
		r.PromptLogprobs = c.rankedScores(d.scores)
	}
	return r
}

// choiceReport holds the fields that every kind of choice has.
type choiceReport struct {
	Index        int     `json:"index"`
	FinishReason *string `json:"finish_reason"`
	StopReason   any     `json:"stop_reason"`
	TokenIDs     []int32 `json:"token_ids,omitzero"`
}

func (c *openAICall) reportChoice(d *delta) choiceReport {
	r := choiceReport{Index: d.choice}
	if reason := &finishReasons[d.finish]; *reason != "" {
		r.FinishReason = reason
	}
	if id, ok := c.stopToken(d); ok {
		r.StopReason = id
	} else if d.stop != "" {
		r.StopReason = d.stop
	}
	if c.returnIDs {
		r.TokenIDs = make([]int32, len(d.tokens))
		for i, t := range d.tokens {
			r.TokenIDs[i] = t.ID
		}
	}
	return r
}

type usageReport struct {
	Prompt     int `json:"prompt_tokens"`
	Completion int `json:"completion_tokens"`
	Total      int `json:"total_tokens"`
	Details    struct {
		Cached int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
}

func reportUsage(u usage) *usageReport {
	r := &usageReport{Prompt: u.prompt, Completion: u.reply, Total: u.prompt + u.reply}
	r.Details.Cached = u.cached
	return r
}

// answer runs the job and sends its reply, streamed or whole. add puts a delta into an envelope.
func (c *openAICall) answer(x *exchange, idPrefix, object string, add func(*envelope, *delta)) error {
	e := &envelope{ID: idPrefix + rand.Text(), Object: object, Created: x.arrived.Unix(), Model: c.model.Names[0]}
	if !c.stream {
		whole, total, err := c.model.collect(x.r.Context(), &c.job, x.arrived)
		if err != nil {
			return err
		}
		for i := range whole {
			add(e, &whole[i])
		}
		e.Usage = reportUsage(total)
		return x.reply(http.StatusOK, e)
	}

	send := func(d *delta) error {
		add(e, d)
		if c.runningUsage {
			e.Usage = reportUsage(d.usage)
		}
		err := x.event(e)
		e.Choices, e.promptReport = e.Choices[:0], promptReport{}
		return err
	}
	if c.announce {
		send = announcing(c.choices(), send)
	}
	total, err := c.model.generate(x.r.Context(), &c.job, x.arrived, send)
	if err != nil {
		return err
	}
	if c.finalUsage {
		e.Usage = reportUsage(total)
		if err := x.event(e); err != nil {
			return err
		}
	}
	return x.textEvent(streamEnd)
}

// announcing passes deltas to send, after an empty first one for each choice of a single prompt.
// Those wait for the first token of any choice.
func announcing(choices int, send func(*delta) error) func(*delta) error {
	announced := 0
	return func(d *delta) error {
		for ; announced < choices; announced++ {
			if err := send(&delta{choice: announced, first: true, usage: usage{prompt: d.usage.prompt}}); err != nil {
				return err
			}
		}
		later := *d
		later.first = false
		return send(&later)
	}
}

const streamEnd = "[DONE]"

// sendOpenAIError sends f as the reply or, if a stream has begun, as its last event.
func sendOpenAIError(x *exchange, f *failure) {
	orNull := func(s string) any {
		if s == "" {
			return nil
		}
		return s
	}
	kind := "invalid_request_error"
	if f.status >= http.StatusInternalServerError {
		kind = "server_error"
	}
	body := map[string]any{"error": map[string]any{
		"message": f.message, "type": kind, "param": orNull(f.param), "code": orNull(f.code),
	}}
	// If these writes fail, there is nobody to tell.
	if !x.streaming {
		_ = x.reply(f.status, body)
	} else if x.event(body) == nil {
		_ = x.textEvent(streamEnd)
	}
}
