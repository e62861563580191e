package reply

import "strings"

// This file parses Gemma 4's calls. Their arguments are like JSON, except that keys are bare and that a string stands
// between two GemmaQuote tokens, without escapes:
//
//	<|tool_call>call:f{at:{x:[1,null]},s:<|"|>a "b"<|"|>}<tool_call|>

const (
	gemmaOpen  = "<|tool_call>"
	gemmaClose = "<tool_call|>"
	gemmaHead  = "call:"

	// GemmaCallStart comes before the tool's name in a call.
	GemmaCallStart = gemmaOpen + gemmaHead
	// GemmaQuote stands on both sides of a string in Gemma's calls.
	GemmaQuote = `<|"|>`
)

var gemmaSyntax = callSyntax{parser: "gemma4", openers: []string{gemmaOpen}, markers: []string{gemmaClose, GemmaQuote}}

// openGemma reads the header of a Gemma call.
func (p *Parser) openGemma(text string) (int, bool) {
	c := p.look(text)
	if !c.take(gemmaOpen) || !c.next(gemmaHead) {
		return wait, c.short
	}
	name := strings.TrimSpace(c.until("{<\n"))
	hasArguments := c.sees("{")
	if !hasArguments && !c.sees(gemmaClose) || c.short || !p.accepts(name, false) {
		return wait, c.short
	}
	p.startCall(name)
	p.state = (*Parser).gemmaArguments
	if !hasArguments {
		p.emit(Arguments, "{}")
		p.state = (*Parser).closing
	}
	return c.at, true
}

// gemmaArguments streams a call's arguments as JSON.
func (p *Parser) gemmaArguments(text string) int {
	g := &p.call.gemma
	n := g.read(text, p.last && !p.cut)
	switch {
	case g.done:
		p.state = (*Parser).closing
	case p.cut:
		g.cutWord()
		p.state = (*Parser).afterCutCall
	case p.last:
		g.close()
		p.state = (*Parser).closing
	case n == 0:
		return wait
	}
	p.emit(Arguments, g.take())
	return n
}

// A gemmaConverter turns arguments into JSON as they stream in. It also takes the strings of JSON and of Python, which
// the model sometimes writes instead, and it reads any other bare value as a string.
type gemmaConverter struct {
	jsonRepairer        // holds the output and the open brackets, and copies strings that have ordinary quotes
	word         []byte // the bare key or value that is being read
	inGemmaQuote bool
	inValue      bool // the innermost object's current member has had its colon
	commaDue     bool // a comma has been read, and is written only if an item follows
}

// read converts from text and returns how many bytes it used. It stops at the end of the arguments, or where it needs
// more text.
func (g *gemmaConverter) read(text string, last bool) int {
	at := 0
	for at < len(text) && !g.done {
		c := newCursor(text[at:], last)
		switch {
		case g.inGemmaQuote:
			g.inGemmaString(&c)
		case g.quote != 0:
			g.inString(&c)
		default:
			g.betweenStrings(&c)
		}
		if c.short {
			break
		}
		at += c.at
	}
	return at
}

func (g *gemmaConverter) inGemmaString(c *cursor) {
	if c.take(GemmaQuote) {
		g.out = append(g.out, '"')
		g.inGemmaQuote = false
	} else if !c.short {
		g.out = appendEscaped(g.out, c.text[:1])
		c.at = 1
	}
}

func (g *gemmaConverter) betweenStrings(c *cursor) {
	b := c.text[0]
	if b == '<' && c.sees(gemmaClose) {
		g.close()
		return
	}
	if len(g.word) == 0 && c.take(GemmaQuote) {
		g.write(`"`)
		g.inGemmaQuote = true
		return
	}
	if c.short {
		return
	}
	c.at = 1
	switch {
	case b == ':' && g.inKey():
		g.endWord()
		g.out = append(g.out, ": "...)
		g.inValue = true
	case b == ',':
		g.endWord()
		g.commaDue = true
		g.inValue = false
	case b == '}', b == ']':
		g.endWord()
		g.out = append(g.out, b)
		g.closers = g.closers[:len(g.closers)-1]
		g.done = len(g.closers) == 0
		g.commaDue = false
	case len(g.word) > 0:
		g.word = append(g.word, b)
	case b == '{', b == '[':
		g.write(c.text[:1])
		g.closers = append(g.closers, "}]"[strings.IndexByte("{[", b)])
		g.inValue = false
	case b == '"', b == '\'':
		g.write(`"`)
		g.quote = b
	case strings.IndexByte(whitespace, b) < 0:
		g.word = append(g.word, b)
	}
}

func (g *gemmaConverter) inKey() bool { return !g.inValue && g.closers[len(g.closers)-1] == '}' }

// write starts a key or a value.
func (g *gemmaConverter) write(text string) {
	if g.commaDue {
		g.out = append(g.out, ", "...)
		g.commaDue = false
	}
	g.out = append(g.out, text...)
}

// endWord writes the bare key or value that has been read, if there is one.
func (g *gemmaConverter) endWord() {
	if len(g.word) == 0 {
		return
	}
	word := strings.TrimRight(string(g.word), whitespace)
	g.word = g.word[:0]
	if value, kind := readBare(word); kind != 0 && !g.inKey() {
		g.write(value)
	} else {
		g.write(`"` + escape(word) + `"`)
	}
}

// cutWord writes the start of a bare key or value whose end will never come.
func (g *gemmaConverter) cutWord() {
	switch word := string(g.word); {
	case word == "":
	case g.inKey():
		g.write(`"` + escape(word))
	default:
		g.write(word)
	}
}

// close supplies the missing brackets. An open string stays open, since its end is unknown.
func (g *gemmaConverter) close() {
	g.endWord()
	if g.inGemmaQuote {
		g.closers = nil
	}
	g.jsonRepairer.close()
}
