// Package openai is the dialect of OpenAI's chat completions, plain completions and model list, with vLLM's extensions
// such as /tokenize. It also exports the content parts, custom tools and error form that the Responses API shares.
package openai

import (
	"net/http"

	"lathe/internal/engine"
	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/intake"
)

// object is a JSON object whose order does not matter.
type object = map[string]any

// baseResponder holds what chat completions and plain completions share: a checked request, and how to report its
// reply.
type baseResponder struct {
	*frontend.Request
	hc *httpcall.Call

	stream, finalUsage, runningUsage bool
	returnIDs, tokensAsIDs           bool
	logprobs, promptLogprobs         bool
	top, promptTop                   int
	// openChoicesInOrder opens a stream with an empty first delta for each choice, in order.
	openChoicesInOrder bool
}

func newBaseResponder(hc *httpcall.Call, o *frontend.RequestOptions) (*baseResponder, error) {
	req, err := o.NewRequest(hc.Frontend, nil)
	if err == nil && !o.Stream { // as in vLLM, a stream has no routed experts
		err = req.WantRoutedExperts(int(o.ExpertsStart))
	}
	return &baseResponder{
		hc:             hc,
		Request:        req,
		stream:         o.Stream,
		finalUsage:     o.StreamOptions.IncludeUsage,
		runningUsage:   o.StreamOptions.IncludeUsage && o.StreamOptions.ContinuousUsage,
		returnIDs:      o.ReturnTokenIDs,
		tokensAsIDs:    wire.ValueOr(o.TokensAsIDs, hc.Frontend.Logprobs.TokensAsIDs),
		promptLogprobs: o.PromptLogprobs != nil,
		promptTop:      int(wire.ValueOr(o.PromptLogprobs, 0)),
	}, err
}

var errEchoSize = apierror.Invalid("echo", "may repeat at most %d MiB of text", intake.MaxBodyBytes>>20)

// wantLogprobs asks for the reply's log-probabilities. The arguments are those of frontend.Request.WantLogprobs.
func (c *baseResponder) wantLogprobs(top int, ids []int32) (err error) {
	c.logprobs = true
	c.top, err = c.WantLogprobs(top, ids)
	return err
}

// envelope is a whole reply or one event of a stream.
type envelope struct {
	ID      string       `json:"id"`
	Object  string       `json:"object"`
	Created int64        `json:"created"`
	Model   string       `json:"model"`
	Choices []any        `json:"choices"`
	Usage   *usageReport `json:"usage,omitempty"`
	frontend.Replay
	// A chat has one prompt, so it reports the prompt here. A plain completion reports it in each choice.
	promptReport
}

type promptReport struct {
	PromptTokenIDs []int32        `json:"prompt_token_ids,omitempty"`
	PromptLogprobs *httpcall.Lazy `json:"prompt_logprobs,omitempty"`
}

func (c *baseResponder) reportPrompt(d *frontend.Delta) (r promptReport) {
	if d.First && c.returnIDs {
		r.PromptTokenIDs = c.PromptOf(d.Choice).IDs
	}
	if d.First && c.promptLogprobs {
		r.PromptLogprobs = c.rankedScores(d.PromptScores)
	}
	return r
}

// choiceReport holds the fields that every kind of choice has.
type choiceReport struct {
	Index         int     `json:"index"`
	FinishReason  *string `json:"finish_reason"`
	StopReason    any     `json:"stop_reason"`
	TokenIDs      []int32 `json:"token_ids,omitzero"`
	RoutedExperts []byte  `json:"routed_experts,omitempty"`
}

func (c *baseResponder) reportChoice(d *frontend.Delta) choiceReport {
	r := choiceReport{Index: d.Choice, RoutedExperts: npyFile(c.RoutedExperts(d))}
	if d.EndedWithToolCall() {
		r.FinishReason = new("tool_calls")
	} else if d.Finish != engine.Unfinished {
		r.FinishReason = new(d.FinishReason())
	}
	if id, ok := c.MatchedStopToken(d); ok {
		r.StopReason = id
	} else if d.StopString != "" {
		r.StopReason = d.StopString
	}
	if c.returnIDs {
		r.TokenIDs = make([]int32, len(d.Tokens))
		for i, t := range d.Tokens {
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
	ReplyDetails struct {
		Reasoning int `json:"reasoning_tokens"`
	} `json:"completion_tokens_details"`
}

func reportUsage(u frontend.Usage) *usageReport {
	r := &usageReport{Prompt: u.Prompt, Completion: u.Completion, Total: u.Prompt + u.Completion}
	r.Details.Cached = u.Cached
	r.ReplyDetails.Reasoning = u.Reasoning
	return r
}

// run runs the request and sends its reply, streamed or whole. add puts a delta into an envelope.
func (c *baseResponder) run(hc *httpcall.Call, idPrefix, kind string, add func(*envelope, *frontend.Delta)) error {
	hc.AdoptID(c.ID)
	e := &envelope{ID: idPrefix + hc.ID, Object: kind, Created: hc.Arrived.Unix(), Model: c.Frontend.Names[0]}
	if !c.stream {
		collector := c.NewCollector()
		total, err := hc.Generate(c.Request, collector.Add)
		if err != nil {
			return err
		}
		for i := range collector.Choices {
			add(e, &collector.Choices[i])
			e.Choices[i] = hc.LazyValue(e.Choices[i])
		}
		e.Usage = reportUsage(total)
		e.Replay = c.Replay()
		return hc.Reply(http.StatusOK, e)
	}

	hc.QueueKeepAlive = hc.QueueComment
	send := func(d *frontend.Delta) error {
		add(e, d)
		e.Replay = c.Replay()
		if c.runningUsage {
			e.Usage = reportUsage(d.Usage)
		}
		err := hc.SendEvent(e)
		e.Choices = e.Choices[:0]
		e.promptReport = promptReport{}
		return err
	}
	if c.openChoicesInOrder {
		send = withOpeningChunks(c.NumChoices(), send)
	}
	total, err := hc.Generate(c.Request, send)
	if err != nil {
		return err
	}
	if c.finalUsage {
		e.Usage = reportUsage(total)
		if err := hc.SendEvent(e); err != nil {
			return err
		}
	}
	return hc.SendTextEvent(streamEnd)
}

// withOpeningChunks wraps send for a request with one prompt. When the first token of any choice arrives, it first
// sends an empty opening delta for every choice.
func withOpeningChunks(choices int, send func(*frontend.Delta) error) func(*frontend.Delta) error {
	announced := 0
	return func(d *frontend.Delta) error {
		for ; announced < choices; announced++ {
			if err := send(&frontend.Delta{Choice: announced, First: true,
				Usage: frontend.Usage{Prompt: d.Usage.Prompt}}); err != nil {
				return err
			}
		}
		later := *d
		later.First = false
		return send(&later)
	}
}

const streamEnd = "[DONE]"
