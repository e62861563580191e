package reply

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Choice is a request's tool_choice.
type Choice uint8

// The values of tool_choice. A named tool is Required with that one name in Config.AllowedTools.
const (
	Auto Choice = iota
	None
	Required
)

// Config is what a request says about its reply.
type Config struct {
	Format       Format
	Phase        Phase
	Tools        []json.RawMessage // each in OpenAI's chat form
	Choice       Choice
	AllowedTools []string // the tools that may be called; empty means all
	SingleCall   bool     // at most one call
	Structured   bool     // the answer must follow the client's structured output
	Continued    string   // the start of the reply, with continue_final_message
	// MarkersAreTokens says that the caller gives every marker token to Parser.AddMarker. Without a grammar, Harmony's
	// parser then takes a marker that the model only spells out, such as one that it quotes, for text.
	MarkersAreTokens bool
}

// Plan is a Config that has been checked and prepared for parsing. It is safe for concurrent use.
type Plan struct {
	reasoning  ReasoningFormat
	calls      CallFormat // NoCalls if the request has no tools
	phase      Phase
	choice     Choice
	singleCall bool
	structured bool
	constrains bool // the reply is generated under Grammar

	markersAreTokens bool // see Config; never under a grammar, which cannot tell a token from its spelling

	paddedReasoning bool   // the chat template puts newlines just inside the reasoning markers
	reasoningAsText bool   // never before a structured answer, which must be the whole content
	continued       string // the reasoning or the answer that the reply continues
	openerBytes     string // the bytes with which a call can start
	markerBytes     string // openerBytes, and the first byte of the marker that closes reasoning

	tools       []*tool
	toolsByName map[string]*tool
}

type tool struct {
	name       string
	parameters json.RawMessage
	strict     bool
	allowed    bool
	types      parameterTypes
}

// NewPlan checks c and prepares it. The text of an error can be shown to the client.
func NewPlan(c Config) (*Plan, error) {
	p := &Plan{
		reasoning:       c.Format.Reasoning,
		calls:           c.Format.Calls,
		phase:           c.Phase,
		choice:          c.Choice,
		singleCall:      c.SingleCall,
		structured:      c.Structured && c.Choice != Required,
		paddedReasoning: c.Format.Reasoning.padded && !c.Format.Calls.syntax().tightReasoning,
		reasoningAsText: c.Format.Reasoning.inContent && !c.Structured,
		toolsByName:     make(map[string]*tool, len(c.Tools)),
	}
	if !p.reasoning.Enabled() {
		p.phase = Answering
	}
	switch {
	case len(c.Tools) == 0 && c.Choice == Required:
		return nil, errors.New("tool_choice requires a call, but the request has no tools")
	case len(c.Tools) == 0:
		p.calls = NoCalls
	case p.calls == NoCalls && c.Choice == Required:
		p.calls = Llama
	}
	p.setMarkerBytes()
	if p.parsesCalls() && c.Choice != Required { // a required call is never an example
		p.continued = p.reasoning.lastSection(c.Continued)
	}
	for i, text := range c.Tools {
		if err := p.addTool(text, len(c.AllowedTools) == 0); err != nil {
			return nil, fmt.Errorf("tools[%d]: %w", i, err)
		}
	}
	for _, name := range c.AllowedTools {
		if p.toolsByName[name] == nil {
			return nil, fmt.Errorf("tool_choice names %q, which is not among the tools", name)
		}
		p.toolsByName[name].allowed = true
	}
	strict := slices.ContainsFunc(p.tools, func(t *tool) bool { return t.strict })
	p.constrains = c.Structured ||
		p.calls != NoCalls && (c.Choice != Auto || strict || c.SingleCall || len(c.AllowedTools) > 0)
	p.markersAreTokens = c.MarkersAreTokens && p.isHarmony() && !p.constrains
	isFreeText := !c.Structured && c.Choice != Required
	if p.reasoning == GemmaThought && p.phase == Answering && isFreeText && c.Continued == "" {
		p.phase = Undecided // the model may open the channel again although the prompt has closed it
	}
	return p, nil
}

func (p *Plan) setMarkerBytes() {
	for _, opener := range p.calls.syntax().openers {
		p.openerBytes += opener[:1]
	}
	if p.calls == Llama {
		p.openerBytes += "{" // Llama's opener is optional
	}
	p.markerBytes = p.openerBytes
	if p.reasoning.Enabled() {
		p.markerBytes += p.reasoning.Close[:1]
	}
}

func (p *Plan) addTool(text json.RawMessage, allowed bool) error {
	var form struct {
		Function struct {
			Name       string
			Parameters json.RawMessage
			Strict     bool
		}
	}
	if err := json.Unmarshal(text, &form); err != nil {
		return errors.New("a tool must be an object whose function has a string name and, if any, a boolean strict")
	}
	f := form.Function
	if !isName(f.Name) {
		return fmt.Errorf("function.name must have 1 to %d bytes, "+
			"and no control character, quote, backslash, angle bracket or space at an end", maxName)
	}
	if p.calls == Mistral && strings.ContainsAny(f.Name, "[{") {
		return errors.New("function.name cannot hold [ or {, which end a name in this model's tool calls")
	}
	if p.calls == Gemma && strings.Contains(f.Name, "{") {
		return errors.New("function.name cannot hold {, which ends a name in this model's tool calls")
	}
	if p.toolsByName[f.Name] != nil {
		return nil // agents that combine tool servers do repeat names; the first tool wins
	}
	t := &tool{name: f.Name, parameters: f.Parameters, strict: f.Strict, allowed: allowed}
	if p.calls.isTagged() {
		t.types = resolveTypes(f.Parameters)
	}
	p.tools = append(p.tools, t)
	p.toolsByName[t.name] = t
	return nil
}

const maxName = 256

// isName reports whether name can be written in a call without escaping.
func isName(name string) bool {
	return name != "" && len(name) <= maxName && name == strings.TrimSpace(name) &&
		!strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || strings.ContainsRune(`"\<>`, r) })
}

// Constrains reports whether the reply must be generated under Grammar.
func (p *Plan) Constrains() bool { return p.constrains }

func (p *Plan) parsesCalls() bool { return p.calls != NoCalls && p.choice != None }

// callsInReasoning reports whether a call may open inside the reasoning. Llama's calls may not, because they are
// bare JSON, which a model may write as part of its thinking.
func (p *Plan) callsInReasoning() bool { return p.parsesCalls() && p.calls != Llama && !p.structured }

// ReasoningEnds returns the texts that end the reasoning: its closing marker, and the start of a call.
func (p *Plan) ReasoningEnds() []string {
	ends := []string{p.reasoning.Close}
	if !p.callsInReasoning() || p.isHarmony() {
		return ends
	}
	openers := p.calls.syntax().openers
	if p.constrains {
		return append(ends, openers...)
	}
	// Without a grammar the model may only be mentioning an opener, so the start of a call must follow.
	starts := p.callStarts()
	for _, opener := range openers {
		for _, start := range starts {
			ends = append(ends, opener+start)
		}
	}
	return ends
}

// callStarts returns the usual texts with which a call goes on after its opener.
func (p *Plan) callStarts() []string {
	if b := p.calls.syntax().block; b != nil {
		return slices.Compact([]string{b.head[0], b.margin + b.head[0]})
	}
	var starts []string
	switch p.calls {
	case Hermes:
		starts = []string{"{", "\n{"}
	case Gemma:
		starts = []string{gemmaHead}
	case QwenXML:
		starts = []string{functionOpen, "\n" + functionOpen}
	case Granite, Mistral, MistralList:
		starts = []string{"[", " [", "\n["}
	}
	if p.calls.isGLM() || p.calls.IsMistral() {
		for _, t := range p.tools {
			starts = append(starts, t.name[:1])
		}
	}
	slices.Sort(starts)
	return slices.Compact(starts)
}
