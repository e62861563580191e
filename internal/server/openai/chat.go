package openai

import (
	"cmp"
	"strings"

	"lathe/internal/chat/reply"
	"lathe/internal/frontend"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/server/httpcall"
	"lathe/internal/server/intake"
)

type chatRequest struct {
	frontend.RequestOptions
	conversationFields
	Logprobs         bool     `json:"logprobs"`
	TopLogprobs      wire.Int `json:"top_logprobs"`
	AddSpecial       bool     `json:"add_special_tokens"`
	IncludeReasoning *bool    `json:"include_reasoning"`
}

type chatResponder struct {
	*baseResponder
	echo           string // the assistant's last message, if the reply is to start with it
	showReasoning  bool
	promptReported bool

	callWriters []callWriter    // one for each choice
	customTools map[string]bool // the names of the custom tools
	legacyCalls bool            // the request had functions, so the reply has function_call
}

func (c *chatResponder) Respond(hc *httpcall.Call) error {
	if c.stream {
		return c.run(hc, "chatcmpl-", "chat.completion.chunk", c.add)
	}
	return c.run(hc, "chatcmpl-", "chat.completion", c.add)
}

// Chat serves POST /v1/chat/completions.
func Chat(hc *httpcall.Call) error { return httpcall.ServeGeneration(hc, prepareChat) }

func prepareChat(hc *httpcall.Call, body []byte) (*chatResponder, error) {
	fe := hc.Frontend
	var r chatRequest
	if err := wire.DecodeSupported(body, wire.ChatBody, hc.Memory, &r, "verbosity"); err != nil {
		return nil, err
	}
	base, err := newBaseResponder(hc, &r.RequestOptions)
	if err != nil {
		return nil, err
	}
	if err := fe.CheckTopLogprobs("top_logprobs", &r.TopLogprobs); err != nil {
		return nil, err
	}
	switch {
	case r.Logprobs:
		err = base.wantLogprobs(int(r.TopLogprobs), r.LogprobTokenIDs)
	case r.TopLogprobs > 0:
		err = apierror.Invalid("top_logprobs", "needs logprobs to be true")
	case len(r.LogprobTokenIDs) > 0:
		err = apierror.Invalid("logprob_token_ids", "needs logprobs to be true")
	}
	if err != nil {
		return nil, err
	}
	limit, err := r.ReplyLimit(cmp.Or(fe.MaxNewTokens, fe.MaxLen))
	if err != nil {
		return nil, err
	}
	in, err := r.read(hc)
	if err != nil {
		return nil, err
	}
	in.AddSpecial = r.AddSpecial
	// The Python SDK's stream helper orders choices by arrival and not by index. It also counts the log-probabilities
	// twice in the first chunk of every choice but one. Empty opening chunks avoid both problems.
	base.openChoicesInOrder = base.N > 1
	c := &chatResponder{baseResponder: base,
		showReasoning: wire.ValueOr(r.IncludeReasoning, r.Thinking.Display != "omitted")}
	c.callWriters = make([]callWriter, c.N)
	for choice := range c.callWriters {
		c.callWriters[choice] = callWriter{request: c.Request, choice: choice}
	}
	c.customTools = r.custom
	c.legacyCalls = len(r.Functions) > 0
	if last := r.Messages[len(r.Messages)-1]; r.Echo && last.Role == "assistant" {
		c.echo = last.text()
	}
	switch {
	case c.N*len(c.echo) > intake.MaxBodyBytes:
		return nil, errEchoSize
	case !c.showReasoning && (c.logprobs || c.returnIDs):
		return nil, apierror.Invalid("include_reasoning",
			"cannot be false with logprobs or return_token_ids, which would show the reasoning")
	}
	c.RetainedBytes = c.N * len(c.echo)
	return c, c.AddChat(hc.Context(), in, limit)
}

type chatChoice struct {
	choiceReport
	Message  *chatReply    `json:"message,omitempty"`
	Delta    *chatReply    `json:"delta,omitempty"`
	Logprobs *chatLogprobs `json:"logprobs"`
}

type chatReply struct {
	Role    string  `json:"role,omitempty"`
	Content *string `json:"content"`
	// vLLM's clients read reasoning, and most other clients read reasoning_content.
	Reasoning        string        `json:"reasoning,omitempty"`
	ReasoningContent string        `json:"reasoning_content,omitempty"`
	ToolCalls        []toolCall    `json:"tool_calls,omitempty"`
	FunctionCall     *functionCall `json:"function_call,omitempty"`
}

func (c *chatResponder) add(e *envelope, d *frontend.Delta) {
	message, text := new(chatReply), d.Text
	// The role is sent with the first token. Benchmarks time any chunk as output, so an earlier chunk would falsify the
	// time to first token.
	if d.First {
		message.Role = "assistant"
		text = c.echo + d.Text
	}
	c.addEvents(message, d)
	if text != "" || message.Reasoning == "" && len(message.ToolCalls) == 0 && message.FunctionCall == nil {
		message.Content = &text
	}
	choice := &chatChoice{choiceReport: c.reportChoice(d)}
	if c.legacyCalls && d.EndedWithToolCall() {
		choice.FinishReason = new("function_call")
	}
	if c.stream {
		choice.Delta = message
	} else {
		choice.Message = message
	}
	if c.logprobs {
		choice.Logprobs = c.chatLogprobs(d.Tokens)
	}
	if !c.promptReported {
		e.promptReport = c.reportPrompt(d)
		c.promptReported = true
	}
	e.Choices = append(e.Choices, choice)
}

// addEvents adds a delta's reasoning and tool calls to a message.
func (c *chatResponder) addEvents(m *chatReply, d *frontend.Delta) {
	var reasoning strings.Builder
	for _, e := range d.Events {
		if e.Kind == reply.Reasoning && c.showReasoning {
			reasoning.WriteString(e.Text)
		}
	}
	m.Reasoning, m.ReasoningContent = reasoning.String(), reasoning.String()

	calls := c.callWriters[d.Choice].write(d, c.customTools)
	if c.legacyCalls && len(calls) > 0 {
		m.FunctionCall = calls[0].Function // a request with functions allows only one call
		return
	}
	for i := 0; !c.stream && i < len(calls); i++ {
		calls[i].Index = nil
	}
	m.ToolCalls = calls
}
