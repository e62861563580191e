package frontend

import (
	"cmp"
	"slices"
	"time"
)

// An Outcome says how far a Generation got, for logs and traces. It holds nothing of the prompts or the replies.
type Outcome struct {
	Settings Settings
	// Usage counts the tokens of all choices so far. A prompt counts once, however many choices it has.
	Usage Usage
	// LongestReply is the most tokens in one choice.
	LongestReply int
	// FinishReasons lists the distinct ways in which the choices have finished, in alphabetical order.
	FinishReasons []string
	// Unfinished counts the other choices.
	Unfinished int
	// Queued is when the request was submitted, Started when a choice first left the queue, FirstToken when the first
	// delta was ready, and Ended when Stream returned. Started and FirstToken are zero if the request ended sooner.
	Queued, Started, FirstToken, Ended time.Time
}

// Settings are a request's main sampling settings, after the defaults have been applied. MaxTokens is that of the first
// prompt.
type Settings struct {
	N, MaxTokens      int
	Temperature, TopP float32
}

// Outcome sums up a generation whose Stream has returned, with or without an error.
func (g *Generation) Outcome() Outcome {
	o := Outcome{
		Settings: g.request.mainSettings(), Usage: g.usage(),
		Queued: g.queued, FirstToken: g.firstToken, Ended: g.ended,
	}
	for i := range g.choices {
		d := &g.choices[i].delta
		o.LongestReply = max(o.LongestReply, d.Usage.Completion)
		if !d.Started.IsZero() && (o.Started.IsZero() || d.Started.Before(o.Started)) {
			o.Started = d.Started
		}
		if !g.choices[i].finished() {
			o.Unfinished++
		} else if !slices.Contains(o.FinishReasons, d.FinishReason()) {
			o.FinishReasons = append(o.FinishReasons, d.FinishReason())
		}
	}
	slices.Sort(o.FinishReasons)
	return o
}

// AbandonedOutcome sums up a request whose client has left during Submit, which was called at the time queued.
func (req *Request) AbandonedOutcome(queued time.Time) Outcome {
	o := Outcome{Settings: req.mainSettings(), Unfinished: req.NumChoices(), Queued: queued, Ended: time.Now()}
	for _, prompt := range req.Prompts {
		o.Usage.Prompt += len(prompt.IDs)
	}
	return o
}

func (req *Request) mainSettings() Settings {
	sampling := &req.EngineRequest.Sampling
	return Settings{
		N: req.N, MaxTokens: req.Prompts[0].maxTokens, Temperature: sampling.Temperature, TopP: sampling.TopP,
	}
}

func (g *Generation) usage() (total Usage) {
	for i := range g.choices {
		u := g.choices[i].delta.Usage
		total.Completion += u.Completion
		total.Reasoning += u.Reasoning
		if g.request.isFirstChoice(i) {
			total.Prompt += u.Prompt
			total.Cached += u.Cached
		}
	}
	return total
}

// QueueTime returns how long the request was in the queue, whether or not it ever left it.
func (o *Outcome) QueueTime() time.Duration { return cmp.Or(o.Started, o.Ended).Sub(o.Queued) }
