package reply

import "strings"

// opening reads the marker that opens reasoning, if the reply starts with it. Some models repeat the marker
// although the prompt already ends with it.
func (p *Parser) opening(text string) int {
	c := p.look(text)
	for c.at < len(maxPadding) && c.take("\n") {
		continue
	}
	opens := c.take(p.plan.reasoning.Open)
	switch {
	case c.short:
		return wait
	case !opens && p.cut && p.plan.reasoning.endsInLabel(text[c.at:]):
		return len(text)
	case opens:
		p.thinking = true
		p.state = (*Parser).reasoningStart
		return c.at
	case p.thinking:
		p.state = (*Parser).reasoningStart
	default:
		p.state = (*Parser).answerStart
	}
	return 0
}

func (p *Parser) reasoningStart(text string) int {
	switch {
	case text == "":
		return wait
	case text[0] == '\n' && p.plan.paddedReasoning:
		return 1
	}
	p.state = (*Parser).prose
	return 0
}

// afterReasoning drops the newlines that pad the end of the reasoning. A structured answer may itself start with
// newlines, so before one it drops only as many as the grammar allows for padding.
func (p *Parser) afterReasoning(text string) int {
	switch {
	case text == "":
		return wait
	case text[0] == '\n' && p.plan.reasoning.padded && (!p.plan.structured || p.newlines < len(maxPadding)):
		p.newlines++
		return 1
	}
	if !p.plan.structured {
		// SmolLM3 sometimes closes its reasoning twice.
		c := p.look(text)
		if c.take(p.plan.reasoning.Close) {
			return c.at
		}
		if c.short {
			return wait
		}
	}
	p.state = (*Parser).answerStart
	p.newlines = 0
	return 0
}

// answerStart is the state at the start of the answer. It is the only place where a call may replace a
// structured answer.
func (p *Parser) answerStart(text string) int {
	if p.plan.calls == Granite && !p.plan.constrains && p.plan.continued == "" {
		if n, found := p.openBareList(text); found {
			return n
		}
	}
	if !p.plan.structured && p.plan.parsesCalls() {
		p.state = (*Parser).prose
		return 0
	}
	if p.plan.parsesCalls() {
		if n, found := p.openCall(text); found {
			return n
		}
	}
	p.state = (*Parser).verbatim
	return 0
}

func (p *Parser) verbatim(text string) int {
	if text == "" {
		return wait
	}
	p.emit(Text, text)
	return len(text)
}

// prose delivers reasoning or an answer up to the next marker.
func (p *Parser) prose(text string) int {
	if text == "" {
		if p.last {
			p.deliver("")
		}
		return wait
	}
	calls := p.plan.parsesCalls() && (!p.thinking || p.plan.callsInReasoning())
	n := strings.IndexAny(text, p.plan.markerBytes)
	if n < 0 {
		n = len(text)
	}
	if n > 0 {
		p.follow(text[:n])
		p.deliverBeforeMarker(text[:n])
		return n
	}
	if p.thinking || p.closeExpected {
		c := p.look(text)
		if c.take(p.plan.reasoning.Close) {
			p.state = (*Parser).afterReasoning
			p.thinking = false
			p.closeExpected = false
			p.newlines = 0
			p.markdown.reset()
			return c.at
		}
		if c.short {
			return wait
		}
	}
	if calls && p.offset >= p.plainUpTo {
		if p.offset >= p.followedUpTo && p.markdown.mayBeInCode() {
			p.state = (*Parser).maybeExample
			return 0
		}
		if n, found := p.openCall(text); found {
			return n
		}
	}
	return p.deliverFirstByte(text)
}

// deliverFirstByte delivers a byte that could have started a marker, but does not.
func (p *Parser) deliverFirstByte(text string) int {
	p.follow(text[:1])
	p.deliver(text[:1])
	return 1
}

// openCall reads the header of a call, which is everything before its arguments. found is false once it is certain
// that text does not start with a call. If found is true, n is the number of bytes used, or wait.
func (p *Parser) openCall(text string) (n int, found bool) {
	if p.plan.calls.isBlock() {
		return p.openBlock(text)
	}
	switch p.plan.calls {
	case Hermes:
		return p.openHermes(text)
	case Llama:
		return p.openLlama(text)
	case Gemma:
		return p.openGemma(text)
	case Granite:
		return p.openGranite(text)
	case Mistral, MistralList:
		return p.openMistral(text)
	}
	return p.openTagged(text)
}

// deliver emits the newlines that were held back, and then text.
func (p *Parser) deliver(text string) {
	kind := Text
	if p.thinking {
		kind = Reasoning
	} else if p.plan.choice == Required && (p.cut || p.closeExpected) {
		return // the start of a cut-off call, or reasoning that went on after a call
	}
	p.emit(kind, maxPadding[:p.newlines])
	p.emit(kind, text)
	p.newlines = 0
}

// deliverBeforeMarker delivers text but holds back its last newlines. If a marker follows, those newlines are
// the chat template's padding and are dropped.
func (p *Parser) deliverBeforeMarker(text string) {
	padding := p.plan.calls.syntax().padding
	if p.thinking {
		padding = 0
		if p.plan.paddedReasoning {
			padding = 1
		}
	}
	keep := min(padding, len(text)-len(strings.TrimRight(text, "\n")))
	if keep < len(text) {
		p.deliver(text[:len(text)-keep])
	} else if over := p.newlines + keep - padding; over > 0 {
		p.newlines, keep = over, padding
		p.deliver("")
	}
	p.newlines += keep
}
