package frontend

import (
	"slices"
	"time"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
)

// Usage counts tokens. Cached is part of Prompt, and Reasoning is part of Completion.
type Usage struct{ Prompt, Cached, Completion, Reasoning int }

// A Delta is the new output of one choice. Its tokens may run ahead of its text, because text is held back until a
// character is complete and cannot be the start of a stop string.
type Delta struct {
	Choice int  // the prompt's index times n, plus the choice's index for that prompt
	First  bool // this is the choice's first delta
	// PromptScores is set in a first delta. It holds the log-probabilities of the prompt tokens after the one at
	// prompt_logprob_start, and is shared by the prompt's choices.
	PromptScores []engine.Token

	// Experts continues the choice's routed experts, if the request wants them.
	Experts []byte

	// Text is the new text of the answer. In a chat, Events has the same text in order with the reasoning and the tool
	// calls.
	Text    string
	Events  []reply.Event
	calls   int  // tool calls begun so far
	inCall  bool // the last tool call has not ended
	Tokens  []engine.Token
	Offsets []int // where each token starts in the choice's text, in characters

	Finish     engine.Finish
	StopString string // the stop string that ended the choice, if any
	Usage      Usage  // the choice's totals so far

	// Queued is when the choice was submitted to the engine. Started is when it left the queue, or zero if it never
	// did.
	Queued, Started time.Time
}

// EndedWithToolCall reports whether the choice has ended by calling tools.
func (d *Delta) EndedWithToolCall() bool {
	return d.Finish == engine.FinishStop && d.calls > 0 && !d.inCall
}

// FinishReason returns "stop", "length" or "abort", as vLLM names the ways that a choice ends. It returns "" if the
// choice goes on.
func (d *Delta) FinishReason() string {
	switch d.Finish {
	case engine.FinishStop:
		return "stop"
	case engine.FinishLength:
		return "length"
	case engine.FinishAbort:
		return "abort"
	}
	return ""
}

// MatchedStopToken returns the token that ended the choice, if that token is in the request's stop_token_ids.
func (req *Request) MatchedStopToken(d *Delta) (int32, bool) {
	if d.Finish != engine.FinishStop || d.StopString != "" || len(d.Tokens) == 0 {
		return 0, false
	}
	id := d.Tokens[len(d.Tokens)-1].ID
	return id, slices.Contains(req.stopTokens, id)
}
