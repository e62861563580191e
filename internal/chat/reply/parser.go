package reply

import "strings"

// Kind says what an Event holds.
type Kind uint8

// The kinds of event. Only Arguments events come between a CallStart and its CallEnd.
const (
	Reasoning Kind = iota
	Text
	CallStart // Text is the tool's name
	Arguments // Text is a piece of JSON
	CallEnd
)

// Event is one piece of a parsed reply.
type Event struct {
	Kind Kind
	Text string
}

// A state reads the start of text and returns how many bytes it used. It returns wait if it can do nothing until
// more text comes. Once Parser.last is set, a state returns wait only when the reply has been parsed to its end.
type state func(p *Parser, text string) int

const wait = -1

// Parser parses one reply.
type Parser struct {
	plan   *Plan
	state  state
	events []Event
	held   strings.Builder // text that no state has used yet
	offset int             // the position of the unused text in the reply
	last   bool            // no more text will come
	cut    bool

	thinking      bool
	closeExpected bool // a call ended the reasoning, whose closing marker may still come
	shownOpen     bool // the reasoning's opening marker has been delivered as text, but not yet its closing one
	newlines      int  // newlines read but not delivered, because a marker may follow
	plainUpTo     int  // no call opens before this offset

	call   call
	inList bool // a JSON list or a block of calls is open

	markdown     markdown // follows the reasoning or the answer since the last call
	ahead        readAhead
	followedUpTo int // the Markdown reader has already seen the text before this offset

	harmony harmonyState

	overrun bool    // text has followed the only call that is allowed
	skimmed []Event // a buffer that Skim reuses
}

// call is the state of the call being read.
type call struct {
	tool     *tool // nil if the request has none of that name
	scanned  int   // bytes of the held text that a waiting state has already searched
	repairer jsonRepairer
	gemma    gemmaConverter
	members  int
	value    valueTypes
	// bareArguments says that the arguments are not inside a JSON object that also holds the name.
	bareArguments bool
}

// NewParser returns a parser for one of the request's replies.
func (p *Plan) NewParser() *Parser {
	parser := &Parser{plan: p, state: (*Parser).opening, thinking: p.phase == Thinking}
	switch {
	case p.isHarmony() && p.phase == Undecided:
		parser.state = (*Parser).harmonyHeader
	case p.isHarmony():
		parser.openHarmonyBody(p.phase == Thinking)
	case p.phase == Answering:
		parser.state = (*Parser).answerStart
	}
	parser.markdown.read(p.continued)
	return parser
}

// Add parses the next piece of the reply and appends the resulting events to events. The piece must hold whole
// characters.
func (p *Parser) Add(events []Event, text string) []Event {
	p.events = events
	if p.held.Len() > 0 {
		p.held.WriteString(text)
		text = p.held.String()
	}
	start := p.offset
	for n := p.state(p, text); n != wait; n = p.state(p, text) {
		text, p.offset = text[n:], p.offset+n
	}
	if p.offset > start || p.held.Len() == 0 {
		p.held.Reset()
		p.held.WriteString(text)
	}
	if !p.thinking {
		p.closeShownReasoning()
	}
	events, p.events = p.events, nil
	return events
}

// Finish ends the reply. cut says that a limit such as max_tokens ended the reply, and not the model. An open
// call is then left unrepaired and gets no CallEnd.
func (p *Parser) Finish(events []Event, cut bool) []Event {
	p.last, p.cut = true, cut
	return p.Add(events, "")
}

// Thinking reports whether the text so far ends inside the reasoning.
func (p *Parser) Thinking() bool { return p.thinking }

// Undecided reports whether text is held back because its meaning is not known yet.
func (p *Parser) Undecided() bool { return p.held.Len() > 0 }

// Skim is Add for a caller that wants only the parser's state. text may split characters.
func (p *Parser) Skim(text string) { p.skimmed = p.Add(p.skimmed[:0], text) }

// Overrun reports whether the model has gone on after the only call that it may make. The reply should
// end here, since the parser delivers nothing more.
func (p *Parser) Overrun() bool { return p.overrun }

func (p *Parser) emit(kind Kind, text string) {
	if text == "" && kind != CallEnd {
		return
	}
	if kind != Reasoning {
		p.closeShownReasoning()
	} else if p.plan.reasoningAsText {
		kind = Text
		if !p.shownOpen {
			p.shownOpen = true
			text = p.plan.reasoning.Open + "\n" + text
		}
	}
	p.events = append(p.events, Event{kind, text})
}

// closeShownReasoning ends reasoning that is being delivered as text.
func (p *Parser) closeShownReasoning() {
	if p.shownOpen {
		p.shownOpen = false
		p.events = append(p.events, Event{Text, "\n" + p.plan.reasoning.Close + maxPadding})
	}
}

func (p *Parser) look(text string) cursor { return newCursor(text, p.last) }

// afterCutCall is the state after a call that was cut short.
func (p *Parser) afterCutCall(string) int { return wait }

func (p *Parser) startCall(name string) {
	p.closeExpected = p.closeExpected || p.thinking
	p.thinking, p.newlines = false, 0
	p.call = call{tool: p.plan.toolsByName[name]}
	p.emit(CallStart, name)
}

func (p *Parser) endCall() {
	p.emit(CallEnd, "")
	p.state = (*Parser).afterCall
	if p.plan.isHarmony() {
		p.state = (*Parser).afterHarmonyCall
	}
	p.call = call{}
	p.inList = false
	if p.plan.singleCall {
		p.state = (*Parser).afterOnlyCall
	}
	if p.offset >= p.followedUpTo {
		p.markdown.reset()
	}
}

// afterOnlyCall drops the rest of the reply.
func (p *Parser) afterOnlyCall(text string) int {
	if text == "" {
		return wait
	}
	p.overrun = true
	return len(text)
}

// accepts reports whether a call of this name counts as a call. A well-formed call of an unknown tool does,
// so that the client can tell the model of its mistake. The exceptions are the places where such a call is
// more likely to be quoted text: in reasoning, under a grammar, and in bare JSON that has no opener.
func (p *Parser) accepts(name string, bare bool) bool {
	if p.plan.toolsByName[name] != nil {
		return true
	}
	return !p.thinking && !p.plan.constrains && !bare && isName(name) && !strings.Contains(name, " ")
}

// closing reads the marker that ends a call whose arguments are complete.
func (p *Parser) closing(text string) int {
	if p.plan.calls.isBlock() {
		return p.closeBlockItem(text)
	}
	if p.inList {
		return p.closeListItem(text)
	}
	c := p.look(text)
	closer := callClose
	if p.plan.calls == Gemma {
		closer = gemmaClose
	}
	hasBraces := p.plan.calls == Hermes || p.plan.calls == Gemma
	if hasBraces {
		c.next("}") // one brace too many is a common mistake
	}
	if hasBraces || p.plan.calls.isTagged() {
		closed := c.next(closer)
		if !closed && p.cut && p.unfinished(text[c.at:], closer) {
			p.state = (*Parser).afterCutCall
			return 0
		}
	}
	if c.short {
		return wait
	}
	p.endCall()
	return c.at
}

// unfinished reports whether the reply ends in text before one of the markers can be complete.
func (p *Parser) unfinished(text string, markers ...string) bool {
	c := newCursor(text, false)
	for _, marker := range markers {
		c.sees(marker)
	}
	return p.last && c.short
}

// afterCall drops the text that separates one call from the next.
func (p *Parser) afterCall(text string) int {
	if n := leadingWhitespace(text); n > 0 {
		return n
	}
	c := p.look(text)
	switch {
	case text == "":
		return wait
	case p.plan.calls == Llama && c.take(";"):
	case p.closeExpected && c.take(p.plan.reasoning.Close):
		p.closeExpected = false
		p.markdown.reset()
	case c.short:
		return wait
	default:
		p.state = (*Parser).prose
	}
	return c.at
}
