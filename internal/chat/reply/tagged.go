package reply

import "strings"

// tags describes a format that writes each argument between markers, and strings without quotes.
type tags struct {
	keyOpen, keyClose     string
	valueOpen, valueClose string
	wrap                  string // between a value and each of its markers
	afterKey, afterValue  string // whitespace that follows keyClose and valueClose
	end                   string // after the last argument
	opener, closer        string // around the call, or around its block
	// typed says that an attribute after each key tells whether the value is a string.
	typed bool
	// pythonWords says that some of the format's templates write None, True and False, and so do their models.
	pythonWords bool
}

var (
	qwenTags = tags{keyOpen: "<parameter=", keyClose: ">", valueClose: "</parameter>", wrap: "\n", end: functionClose,
		afterValue: "\n", opener: callOpen, closer: callClose, pythonWords: true}
	glmTags = tags{keyOpen: "<arg_key>", keyClose: "</arg_key>", valueOpen: "<arg_value>", valueClose: "</arg_value>",
		end: callClose, opener: callOpen, closer: callClose}
)

// In typed tags, one of these stands between a key and keyClose.
const (
	stringAttribute = `" string="true`
	otherAttribute  = `" string="false`
)

// onLines returns the same tags with a newline after each key and each value.
func (t *tags) onLines() *tags {
	lines := *t
	lines.afterKey = "\n"
	lines.afterValue = "\n"
	return &lines
}

func (p *Plan) tags() *tags { return p.calls.syntax().tags }

// typesOf takes what stands between keyOpen and keyClose. It returns the key, and how to read the key's value.
func (t *tags) typesOf(of *tool, written string) (string, valueTypes) {
	if key, isString := strings.CutSuffix(written, stringAttribute); t.typed && isString {
		return key, valueTypes{kinds: stringKind}
	}
	if key, isOther := strings.CutSuffix(written, otherAttribute); t.typed && isOther {
		return key, valueTypes{kinds: anyKind &^ stringKind}
	}
	return written, of.typesOf(written)
}

// openTagged reads the header of a Qwen XML or GLM call.
func (p *Parser) openTagged(text string) (int, bool) {
	c := p.look(text)
	name, opens := "", false
	switch marked := c.take(callOpen); {
	case p.plan.calls.isGLM() && marked:
		name = strings.TrimSpace(c.until("<"))
		opens = c.sees(glmTags.keyOpen) || p.plan.toolsByName[name] != nil &&
			(c.sees(callClose) || p.unfinished(text[c.at:], glmTags.keyOpen, callClose))
	case p.plan.calls.isGLM():
	case marked && c.next(functionOpen),
		// Qwen3-Coder often leaves callOpen out. Under a grammar such a call is text, because the grammar has
		// not checked it.
		!marked && !p.thinking && !p.plan.constrains && c.take(functionOpen):
		name = strings.TrimSpace(c.until("<>\n"))
		opens = c.take(">") && (marked || p.plan.toolsByName[name] != nil)
	}
	if c.short || !opens || !p.accepts(name, false) {
		return wait, c.short
	}
	p.startCall(name)
	p.state = (*Parser).member
	return c.at, true
}

// key reads the markers and the name that come before a value.
func (t *tags) key(c *cursor) (string, bool) {
	if !c.next(t.keyOpen) {
		return "", false
	}
	start := c.at
	for c.until(t.keyClose[:1]); !c.take(t.keyClose); c.until(t.keyClose[:1]) {
		if c.short || c.at == len(c.text) {
			return "", false
		}
		c.at++
	}
	key := c.text[start : c.at-len(t.keyClose)]
	if t.valueOpen != "" && !c.next(t.valueOpen) {
		return "", false
	}
	c.take(t.wrap)
	return key, true
}

// member reads the next argument's key, or ends the arguments.
func (p *Parser) member(text string) int {
	t := p.plan.tags()
	c := newCursor(text, p.last && !p.cut)
	key, found := t.key(&c)
	if !found {
		c.at = 0
		if p.plan.calls.isBlock() {
			c.sees(t.end) // closeBlockItem reads the marker, but a part of it must wait here
		} else if !c.sees(t.closer) {
			c.next(t.end)
		}
	}
	switch {
	case c.short && p.cut:
		p.state = (*Parser).afterCutCall
		return 0
	case c.short:
		return wait
	case !found && p.call.members == 0:
		p.emit(Arguments, "{}")
		p.state = (*Parser).closing
	case !found:
		p.emit(Arguments, "}")
		p.state = (*Parser).closing
	default:
		separator := ", "
		p.call.members++
		if p.call.members == 1 {
			separator = "{"
		}
		key, p.call.value = t.typesOf(p.call.tool, key)
		p.emit(Arguments, separator+`"`+escape(key)+`": `)
		p.call.scanned = 0
		p.state = (*Parser).undecidedValue
		if p.plan.constrains && p.call.value.kinds&stringKind == 0 {
			p.state = (*Parser).checkedValue
			p.call.repairer = jsonRepairer{}
		}
	}
	return c.at
}

// checkedValue skips to the end of an object or array that a grammar has checked. The search for the closing
// marker starts only there, because the strings inside may hold any marker.
func (p *Parser) checkedValue(text string) int {
	if text == "" || text[0] == '{' || text[0] == '[' {
		m := &p.call.repairer
		p.call.scanned += m.read(text[p.call.scanned:], p.last)
		m.out = m.out[:0]
		if !m.done && !p.last {
			return wait
		}
	}
	p.state = (*Parser).undecidedValue
	return 0
}

// undecidedValue holds a value back for as long as it may be something other than a string.
func (p *Parser) undecidedValue(text string) int {
	end, next := p.valueEnd(text, p.call.scanned)
	switch {
	case p.call.value.isString(text[:end]):
		p.emit(Arguments, `"`)
		p.state = (*Parser).stringValue
		return 0
	case next != wait:
		p.emit(Arguments, p.call.value.toJSON(text[:end]))
		p.state = (*Parser).member
	case p.cut:
		p.emit(Arguments, text[:end])
		p.state = (*Parser).afterCutCall
		return 0
	}
	p.call.scanned = end
	return next
}

func (p *Parser) stringValue(text string) int {
	end, next := p.valueEnd(text, 0)
	p.emit(Arguments, escape(text[:end]))
	switch {
	case next != wait:
		p.emit(Arguments, `"`)
		p.state = (*Parser).member
		return next
	case p.cut:
		p.state = (*Parser).afterCutCall
	case end == 0:
		return wait
	}
	return end
}

// valueEnd searches text[from:] for the end of a value. text[:end] is certainly part of the value. If the value
// is complete, next is the offset after its closing marker. Otherwise next is wait.
func (p *Parser) valueEnd(text string, from int) (end, next int) {
	t := p.plan.tags()
	for end = from; ; end++ {
		n := strings.IndexAny(text[end:], "<\n")
		if n < 0 {
			break
		}
		end += n
		c := p.look(text[end:])
		ends := p.endsValue(&c, t)
		if c.short || !ends && p.cut && p.unfinished(strings.TrimPrefix(text[end:], t.wrap), t.valueClose) {
			return end, wait
		}
		if ends {
			return end, end + c.at
		}
	}
	if p.last && !p.cut {
		return len(text), len(text)
	}
	return len(text), wait
}

// endsValue reports whether a value ends at c, and passes over its closing marker.
func (p *Parser) endsValue(c *cursor, t *tags) bool {
	wrapped := c.take(t.wrap)
	if p.plan.constrains && !wrapped {
		return false
	}
	// Values are not escaped, so a marker counts only if what follows fits too.
	if c.take(t.valueClose) {
		rest := *c
		ends := rest.sees(t.keyOpen) || rest.sees(t.end) || rest.sees(t.closer) || rest.sees(t.opener) ||
			p.unfinished(c.text[c.at:], t.keyOpen, t.end, t.closer) || rest.ends()
		c.short = rest.short
		return ends
	}
	if p.plan.constrains {
		return false
	}
	// The model may have left the closing marker out.
	start := c.at
	defer func() { c.at = start }()
	if t.wrap != "" && wrapped && c.take(t.keyOpen) {
		return p.call.tool.declares(c.until(">\n")) && c.take(">")
	}
	if c.take(t.end) {
		c.next(t.closer)
	} else if !c.take(t.closer) {
		return t.wrap != "" && wrapped && !p.cut && c.at == len(c.text)
	}
	return c.sees(t.opener) || !p.cut && c.ends()
}
