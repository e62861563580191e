package reply

import (
	"slices"
	"strings"
)

// This file parses Harmony, gpt-oss's format. A reply is a series of messages, and each has a header and a body:
//
//	<|channel|>analysis<|message|>Reasoning.<|end|>
//	<|start|>assistant<|channel|>commentary<|message|>A preamble.<|end|>
//	<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k":1}<|call|>
//
// The prompt ends with the first message's "<|start|>assistant". A message with a recipient is a call. Otherwise the
// analysis channel is reasoning, and the other channels are text. <|call|> and <|return|> are stop tokens, so the
// parser never sees them.

const (
	harmonyStart     = "<|start|>"
	harmonyChannel   = "<|channel|>"
	harmonyConstrain = "<|constrain|>"
	harmonyMessage   = "<|message|>"
	harmonyEnd       = "<|end|>"

	// HarmonyAssistant starts each of the model's messages.
	HarmonyAssistant = harmonyStart + "assistant"

	analysisChannel   = harmonyChannel + "analysis"
	commentaryChannel = harmonyChannel + "commentary"
	finalChannel      = harmonyChannel + "final"
	recipientKey      = " to="
	functionsPrefix   = "functions."
	jsonContentType   = " " + harmonyConstrain + "json"
)

var harmonyMarkers = []string{harmonyStart, harmonyChannel, harmonyConstrain, harmonyMessage, harmonyEnd}

// IsHarmony reports whether f is gpt-oss's format, in which reasoning and calls cannot be parsed apart.
func (f Format) IsHarmony() bool { return f.Reasoning == HarmonyChannels }

func (p *Plan) isHarmony() bool { return p.reasoning == HarmonyChannels }

// HarmonyCall spells a call as gpt-oss writes it, up to the stop token. preamble is the text before the call, if any.
func HarmonyCall(preamble, name, arguments string) string {
	const start = HarmonyAssistant + commentaryChannel
	call := start + recipientKey + functionsPrefix + name + jsonContentType + harmonyMessage + arguments
	if preamble == "" {
		return call
	}
	return start + harmonyMessage + preamble + harmonyEnd + call
}

// harmonyState is what the parser remembers across the messages of a Harmony reply.
type harmonyState struct {
	markerEnds []int          // the offset after each marker that was a token, in rising order
	delivered  [Text + 1]bool // whether any reasoning, and any text, has been delivered
}

// AddMarker is Add for the text of a token that is one of the format's Markers. See Config.MarkersAreTokens.
func (p *Parser) AddMarker(events []Event, text string) []Event {
	if p.plan.markersAreTokens {
		p.harmony.markerEnds = append(p.harmony.markerEnds, p.offset+p.held.Len()+len(text))
	}
	return p.Add(events, text)
}

// isMarker reports whether the marker that ends at the given offset of the unused text counts as a marker.
func (p *Parser) isMarker(end int) bool {
	_, wasToken := slices.BinarySearch(p.harmony.markerEnds, p.offset+end)
	return wasToken || !p.plan.markersAreTokens
}

// harmonyHeader is the state before a message. Text that is no header is delivered as the answer.
func (p *Parser) harmonyHeader(text string) int {
	if text == "" {
		return wait
	}
	c := p.look(text)
	c.next(HarmonyAssistant)
	start := c.at
	opens := c.sees(harmonyChannel) || c.sees(strings.TrimSpace(recipientKey)) || c.sees(harmonyMessage) ||
		c.sees(harmonyConstrain)
	header, _, complete := strings.Cut(c.text[start:], harmonyMessage)
	end := start + len(header) + len(harmonyMessage)
	switch {
	case opens && complete && !strings.Contains(header, harmonyEnd) && p.isMarker(end):
		p.openHarmonyMessage(header)
		return end
	case c.short, opens && !complete && c.open:
		return wait
	case p.cut && len(text) < lookahead &&
		(opens && !complete || p.unfinished(text[start:], HarmonyAssistant, harmonyChannel, "to=")):
		return len(text) // the start of a header is not the reply's text
	}
	p.openHarmonyBody(false)
	if start == 0 && strings.HasPrefix(text, harmonyStart) && p.isMarker(len(harmonyStart)) {
		// The model is writing as another role. Its body must not end at this same marker.
		p.deliverHarmony(harmonyStart)
		return len(harmonyStart)
	}
	return start
}

// openHarmonyMessage takes what stands between a message's role and its body.
func (p *Parser) openHarmonyMessage(header string) {
	if name := p.harmonyRecipient(header); p.plan.parsesCalls() && p.accepts(name, false) {
		p.startCall(name)
		p.state = (*Parser).harmonyArgumentsStart
		return
	}
	_, channel, _ := strings.Cut(header, harmonyChannel)
	p.openHarmonyBody(strings.HasPrefix(strings.TrimSpace(channel), "analysis"))
}

// harmonyRecipient returns the tool to which a message is addressed, or "". The recipient may stand before or after
// the channel, and a content type such as "json" may follow it without a marker.
func (p *Parser) harmonyRecipient(header string) string {
	_, rest, _ := strings.Cut(header, strings.TrimSpace(recipientKey))
	rest, _, _ = strings.Cut(rest, "<")
	rest, isFunction := strings.CutPrefix(strings.TrimSpace(rest), functionsPrefix)
	// A tool's name may contain spaces, so the longest known name wins.
	for p.plan.toolsByName[rest] == nil && strings.Contains(rest, " ") {
		rest = rest[:strings.LastIndex(rest, " ")]
	}
	if !isFunction && slices.Contains([]string{"assistant", "user", "all"}, rest) {
		return ""
	}
	return rest
}

func (p *Parser) openHarmonyBody(thinking bool) {
	p.thinking = thinking
	p.state = (*Parser).harmonyBody
	if !thinking && p.plan.structured {
		p.state = (*Parser).verbatim
	}
	p.newlines = 0
	if p.harmony.delivered[p.harmonyKind()] {
		p.newlines = 1 // messages of one kind are joined with a newline, as in vLLM
	}
}

func (p *Parser) harmonyKind() Kind {
	if p.thinking {
		return Reasoning
	}
	return Text
}

func (p *Parser) deliverHarmony(text string) {
	if text == "" {
		return
	}
	kind := p.harmonyKind()
	p.emit(kind, maxPadding[:p.newlines]+text)
	p.newlines = 0
	p.harmony.delivered[kind] = true
}

// bodyEnd returns how much of text certainly belongs to a message's body. If the body ends there, next is the offset of
// the next header. Otherwise next is wait.
func (p *Parser) bodyEnd(text string) (end, next int) {
	for ; ; end++ {
		n := strings.IndexByte(text[end:], '<')
		if n < 0 {
			return len(text), wait
		}
		end += n
		c := p.look(text[end:])
		switch {
		case c.take(harmonyEnd) && p.isMarker(end+c.at):
			return end, end + c.at
		case c.at == 0 && c.take(harmonyStart) && p.isMarker(end+c.at):
			return end, end // with ignore_eos, a message may follow a stop token
		case c.short && !p.plan.markersAreTokens: // a token never arrives in pieces
			return end, wait
		}
	}
}

// harmonyBody delivers reasoning or text up to the end of its message.
func (p *Parser) harmonyBody(text string) int {
	end, next := p.bodyEnd(text)
	p.deliverHarmony(text[:end])
	switch {
	case next != wait:
		p.thinking = false
		p.state = (*Parser).harmonyHeader
		return next
	case end == 0:
		return wait
	}
	return end
}

// harmonyArgumentsStart is the state at the start of a call's body.
func (p *Parser) harmonyArgumentsStart(text string) int {
	if n := leadingWhitespace(text); n > 0 {
		return n
	}
	if strings.HasPrefix(text, "{") {
		p.call.bareArguments = true
		p.call.repairer.end = harmonyEnd
		p.state = (*Parser).arguments
		return 0
	}
	switch end, next := p.bodyEnd(text); {
	case end > 0:
		p.state = (*Parser).harmonyRawArguments
	case next == wait && !p.last:
		return wait
	case next == wait && p.cut:
		p.state = (*Parser).afterCutCall
	default:
		p.emit(Arguments, "{}")
		p.state = (*Parser).closing
	}
	return 0
}

// harmonyRawArguments passes on a body that is not a JSON object, such as the code that gpt-oss sends to "python".
func (p *Parser) harmonyRawArguments(text string) int {
	end, next := p.bodyEnd(text)
	p.emit(Arguments, text[:end])
	switch {
	case next != wait, p.last && !p.cut:
		p.state = (*Parser).closing
	case p.cut:
		p.state = (*Parser).afterCutCall
	case end == 0:
		return wait
	}
	return end
}

// afterHarmonyCall drops what is left of a call's message after its arguments.
func (p *Parser) afterHarmonyCall(text string) int {
	end, next := p.bodyEnd(text)
	switch {
	case next != wait:
		p.state = (*Parser).harmonyHeader
		return next
	case end == 0:
		return wait
	}
	return end
}
