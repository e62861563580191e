package frontend

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"strings"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/grammar"
)

// A ChatInput is a conversation, with the settings for rendering it and the rules for the reply's reasoning and tool
// calls. Every dialect that has conversations translates its request to a ChatInput.
type ChatInput struct {
	// BeforeFetch, if set, is called before remote images are fetched. It may wait, or refuse with an error.
	BeforeFetch func() error

	frontend     *Frontend
	param        string // the request field that holds the conversation
	Conversation chat.Conversation
	Options      chat.Options
	AddSpecial   bool

	images           []*image // image i is the one that chat.Image(i) marks in a message
	hasProcessorArgs bool     // the request has mm_processor_kwargs

	// render sets these three. fitted and fittedOptions are Conversation and Options as adapted to the chat template;
	// the originals do not change.
	fitted        chat.Conversation
	fittedOptions chat.Options
	prompt        chat.Prompt

	effort         string
	thinkingBudget *wire.Int // max tokens of reasoning; nil or -1 means no limit

	ToolChoice   reply.Choice
	AllowedTools []string // the tools that may be called; empty means all
	SingleCall   bool
	// deferred holds the tools that the model may call but that the chat template does not list. See DeferredTools.
	deferred []json.RawMessage
}

// ChatFields are the request fields that all dialects with conversations share. Only the forms of tool_choice differ.
type ChatFields struct {
	Variables  map[string]json.RawMessage `json:"chat_template_kwargs"`
	Budget     *wire.Int                  `json:"thinking_token_budget"`
	ToolChoice json.RawMessage            `json:"tool_choice"`
	Parallel   *bool                      `json:"parallel_tool_calls"`
	Processor  map[string]json.RawMessage `json:"mm_processor_kwargs"`
	Date       *string                    `json:"template_date"`
}

// NewChatInput returns a ChatInput without messages or tools. param is the request field that holds the conversation.
func (f *ChatFields) NewChatInput(fe *Frontend, param string) (*ChatInput, error) {
	in := &ChatInput{frontend: fe, param: param, thinkingBudget: f.Budget, SingleCall: !wire.ValueOr(f.Parallel, true),
		hasProcessorArgs: len(f.Processor) > 0}
	now, badDate := readTemplateDate(f.Date)
	in.Options = chat.Options{AddGenerationPrompt: true, Variables: f.Variables, Now: now}
	return in, cmp.Or(badDate, wire.CheckRange("thinking_token_budget", f.Budget, -1, math.MaxInt32))
}

// AddChat renders and tokenizes a conversation as the request's only prompt. It also sets up the parser for the reply's
// reasoning and tool calls, and the grammar that constrains them.
func (req *Request) AddChat(ctx context.Context, in *ChatInput, limit ReplyLimit) error {
	fe := req.Frontend
	text, err := fe.render(in)
	if err != nil {
		return err
	}
	if fe.Template.ReadsClock() {
		req.templateDate = in.Options.Now.Format(templateDateLayout)
	}
	if err := req.checkTextSize(in.param, text); err != nil {
		return err
	}
	l, err := in.layout(ctx, text, fe.encodeChat(in, fe.memo, req.EngineRequest.Salt))
	if err != nil {
		return err
	}
	if err := req.addLayout(in.param, l, limit); err != nil {
		return err
	}
	if fe.WantsStablePrefix && !req.Truncates() {
		req.EngineRequest.StablePrefixLen = l.expandedLen(fe.stablePrefixLen(in, text, l.ids))
	}

	return req.planReply(in, fe.initialPhase(in, text))
}

// planReply sets up the parser, the thinking budget and the grammar for the reply to a rendered conversation.
func (req *Request) planReply(in *ChatInput, phase reply.Phase) (err error) {
	fe := req.Frontend
	c := reply.Config{
		Format: fe.Format, Phase: phase, Structured: req.ResponseFormat != nil,
		Tools: in.AllTools(), Choice: in.ToolChoice, AllowedTools: in.AllowedTools, SingleCall: in.SingleCall,
		MarkersAreTokens: len(fe.markerIDs(fe.Format)) == len(fe.Format.Markers()),
	}
	if in.Options.ContinueFinalMessage {
		c.Continued = in.Conversation.Messages[len(in.Conversation.Messages)-1].Content
	}
	req.plan, err = reply.NewPlan(c)
	if err != nil {
		return apierror.Invalid("tools", "cannot be used: %.1000s", err)
	}
	for _, tool := range c.Tools {
		req.toolBytes += len(tool)
	}
	if budget := wire.ValueOr(in.thinkingBudget, -1); budget >= 0 {
		req.setThinkingBudget(int(budget), c)
	}
	if req.ResponseFormat != nil && c.Phase == reply.Answering && in.answerHasBegun(fe.Format.Reasoning) {
		return apierror.Invalid(req.ResponseFormat.param, "cannot continue an answer that the last message has begun")
	}
	req.markerIDs = fe.markerIDs(fe.Format)
	if len(c.Tools) == 0 {
		req.markerIDs = fe.markerIDs(reply.Format{Reasoning: fe.Format.Reasoning})
	}
	if !req.plan.Constrains() {
		return nil
	}
	param := "tools"
	if req.ResponseFormat != nil && len(c.Tools) == 0 {
		param = req.ResponseFormat.param
	}
	settings := fmt.Sprint(c.SingleCall, c.Choice, c.Phase, c.Continued == "")
	return req.setGrammar(param, req.replyGrammar, c.Tools, c.AllowedTools, settings)
}

func (in *ChatInput) answerHasBegun(reasoning reply.ReasoningFormat) bool {
	text := strings.TrimSpace(in.fitted.Messages[len(in.fitted.Messages)-1].Content)
	return in.Options.ContinueFinalMessage && text != "" && !reasoning.JustClosed(text)
}

func (req *Request) replyGrammar(ctx context.Context) (answer grammar.Expr, err error) {
	if req.ResponseFormat != nil {
		answer, err = req.ResponseFormat.expr(ctx)
		if err != nil {
			return answer, unenforceable(req.ResponseFormat.param, err)
		}
	}
	return req.plan.Grammar(ctx, answer)
}

// initialPhase says whether the reply starts inside the model's reasoning, after it, or where the model may still
// choose.
func (fe *Frontend) initialPhase(in *ChatInput, prompt string) reply.Phase {
	last := in.fitted.Messages[len(in.fitted.Messages)-1]
	switch {
	case !in.Options.ContinueFinalMessage || cmp.Or(last.Content, last.Reasoning) == "":
		return fe.Format.Phase(prompt)
	case fe.Format.Reasoning.LeftOpen(last.Content):
		return reply.Thinking
	}
	return reply.Answering
}

// stablePrefixLen returns how many tokens of a rendered conversation will also start the prompts of its later turns.
func (fe *Frontend) stablePrefixLen(in *ChatInput, text string, ids []int32) int {
	n := len(ids)
	unstableBytes := len(text) - fe.Template.StablePrefixLen(in.fitted, in.fittedOptions, text)
	for unstableBytes > 0 && n > 0 {
		n--
		unstableBytes -= len(fe.Tokenizer.Bytes(ids[n]))
	}
	return n
}
