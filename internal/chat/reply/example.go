package reply

import (
	"strings"
	"unicode/utf8"
)

// A call that opens inside a code fence or a code span is an example if that code is closed, and a real
// call if it never is. The parser holds the text back from the call's opener until it knows which, and
// meanwhile reads ahead. Backticks within a whole call belong to its arguments, and close nothing.

// readAhead is the state of the search that decides whether a call is an example. Its offsets are in the held
// text.
type readAhead struct {
	// probe is a second parser that reads the held calls only to find where they end. It lives as long as the
	// reply, because it remembers which text it has already searched without success.
	probe     *Parser
	at        int // the next byte to read
	inCall    bool
	callStart int
}

// maybeExample is the state at a possible opener when a code fence or code span may be open.
func (p *Parser) maybeExample(text string) int {
	a, m := &p.ahead, &p.markdown
	if a.probe == nil {
		a.probe = &Parser{plan: p.plan}
	}
	a.probe.last, a.probe.cut = p.last, p.cut
	if m.verdict == noVerdict {
		n, found := p.probeOpener(text)
		switch {
		case found && n == wait:
			return wait
		case !found:
			p.state = (*Parser).prose
			return p.deliverFirstByte(text)
		}
		p.enterCall(n)
	}
	if m.verdict == noVerdict { // the code ended just before this call
		p.state = (*Parser).prose
		return 0
	}
	for m.verdict == pending {
		if !p.readOn(text) {
			return wait
		}
	}

	end, v := a.at, m.verdict
	p.state = (*Parser).prose
	p.followedUpTo = p.offset + end
	*a = readAhead{probe: a.probe}
	m.verdict = noVerdict
	if v != example {
		return 0 // prose reads the held text again, and finds its calls
	}
	p.deliverBeforeMarker(text[:end])
	return end
}

// probeOpener runs openCall at the next byte to read. Inside a broken call that has already been searched, it
// treats every possible opener as a call of length 0, because searching again would take quadratic time.
func (p *Parser) probeOpener(text string) (n int, found bool) {
	probe := p.ahead.probe
	probe.offset = p.offset + p.ahead.at
	probe.thinking = p.thinking
	probe.events = probe.events[:0]
	if probe.offset < probe.plainUpTo {
		return 0, true
	}
	probe.inList = false
	return probe.openCall(text[p.ahead.at:])
}

// enterCall passes over the header of a call, which has the given length.
func (p *Parser) enterCall(headerLen int) {
	a := &p.ahead
	p.markdown.beginCall()
	if p.markdown.verdict == pending && a.probe.offset >= a.probe.plainUpTo {
		a.inCall, a.callStart = true, a.at
		a.at += headerLen
	}
}

// readOn takes one step towards a verdict. It returns false if it needs more text.
func (p *Parser) readOn(text string) bool {
	a, m := &p.ahead, &p.markdown
	rest := text[a.at:]
	switch {
	case a.inCall:
		return p.readCall(text)
	case rest == "" && p.cut:
		m.decide(example) // the model may have been about to close the code
		return true
	case rest == "" && p.last:
		m.finish()
		return true
	case rest == "":
		return false
	}

	c := p.look(rest)
	if (p.thinking || p.closeExpected) && c.take(p.plan.reasoning.Close) {
		m.finish()
		return true
	}
	if c.short {
		return false
	}
	if strings.IndexByte(p.plan.openerBytes, rest[0]) >= 0 && p.offset+a.at >= a.probe.plainUpTo {
		if n, found := p.probeOpener(text); found {
			if n != wait {
				p.enterCall(n)
			}
			return n != wait
		}
	}
	_, size := utf8.DecodeRuneInString(rest)
	m.read(rest[:size])
	a.at += size
	return true
}

// readCall takes one step through a held call. It returns false if it needs more text.
func (p *Parser) readCall(text string) bool {
	a, probe := &p.ahead, p.ahead.probe
	probe.events = probe.events[:0]
	probe.offset = p.offset + a.at
	wasInList := probe.inList
	n := probe.state(probe, text[a.at:])
	switch {
	case n == wait && !p.last:
		return false
	case n == wait:
		a.at = len(text) // the call was cut short
	default:
		a.at += n
		callEnded := len(probe.events) > 0 && probe.events[len(probe.events)-1].Kind == CallEnd
		if probe.inList || !wasInList && !callEnded { // a list counts as one call
			return true
		}
	}
	a.inCall = false
	call := text[a.callStart:a.at]
	// DeepSeek V3's calls hold a fence of their own, which must not end a code span just because the reply was cut.
	cutInFence := p.plan.calls == DeepSeekV3 && p.cut && a.at == len(text) && strings.Count(call, deepSeekOpen) == 1
	if cutInFence || p.plan.isWhole(call) {
		p.markdown.skipCall()
		return true
	}
	// An incomplete example can make the probe read past the closing fence. So its text is read again as
	// Markdown, to find that fence.
	probe.plainUpTo = max(probe.plainUpTo, p.offset+a.at)
	a.at = a.callStart
	return true
}

// isWhole reports whether text that parsed as one call is complete as written, with nothing that the parser had
// to supply.
func (p *Plan) isWhole(call string) bool {
	switch {
	case p.constrains:
		return true // the grammar allows no incomplete call
	case p.calls.isBlock():
		return p.calls.syntax().block.isWhole(call)
	case p.calls == Gemma:
		return strings.HasSuffix(call, gemmaClose) && strings.Count(call, gemmaOpen) <= strings.Count(call, gemmaClose)
	case p.calls == Llama:
		_, ok := repairJSON(strings.TrimPrefix(call, pythonTag))
		return ok
	case p.calls == Granite, p.calls.IsMistral():
		return p.isWholeJSON(call)
	}
	if strings.Count(call, callOpen) > strings.Count(call, callClose) ||
		strings.Count(call, functionOpen) > strings.Count(call, functionClose) {
		return false
	}
	return strings.HasSuffix(call, callClose) || strings.HasSuffix(call, functionClose)
}

// follow gives the Markdown reader the next text, except what it has seen while reading ahead.
func (p *Parser) follow(text string) {
	if p.plan.parsesCalls() {
		seen := min(max(p.followedUpTo-p.offset, 0), len(text))
		p.markdown.read(text[seen:])
	}
}
