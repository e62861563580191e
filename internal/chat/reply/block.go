package reply

import (
	"slices"
	"strings"
	"sync"

	"lathe/internal/grammar"
)

// A block describes a format that puts all the calls of a reply between two markers. A call is its head, the
// tool's name, afterName, the arguments and its tail.
//
// The pieces are spelled as the chat templates spell them, and a grammar enforces that spelling. The parser accepts
// any whitespace around each piece.
type block struct {
	open, close           string
	margin                string // after open, and before close
	between               string // between two calls
	head, afterName, tail []string
	numbered              bool // a call shows an id such as "functions.name:0" in place of the name
}

// openBlock reads the marker that opens a block, and the header of the block's first call.
func (p *Parser) openBlock(text string) (int, bool) {
	c := p.look(text)
	if !c.take(p.plan.calls.syntax().block.open) {
		return wait, c.short
	}
	return p.openBlockItem(&c)
}

// openBlockItem reads the header of the call that comes next at c.
func (p *Parser) openBlockItem(c *cursor) (int, bool) {
	syntax := p.plan.calls.syntax()
	b := syntax.block
	if !c.nextAll(b.head) {
		return wait, c.short
	}
	name := strings.TrimSpace(c.until("<\"\n"))
	if b.numbered {
		name = nameInID(name)
	}
	if !c.nextAll(b.afterName) || !p.accepts(name, false) {
		return wait, c.short
	}
	argumentsEnd := strings.TrimSpace(b.tail[0])
	hasJSON := syntax.tags == nil && c.sees("{")
	opens := syntax.tags != nil || hasJSON || c.sees(argumentsEnd)
	if c.short || !opens {
		return wait, c.short
	}
	p.startCall(name)
	p.inList = true
	switch {
	case syntax.tags != nil:
		p.state = (*Parser).member
	case hasJSON:
		c.space()
		p.call.bareArguments = true
		p.call.repairer.end = argumentsEnd
		p.state = (*Parser).arguments
	default:
		p.emit(Arguments, "{}")
		p.state = (*Parser).closing
	}
	return c.at, true
}

// closeBlockItem reads the tail of a call, and the block's closing marker if that follows. The model may have left
// out any of them.
func (p *Parser) closeBlockItem(text string) int {
	b := p.plan.calls.syntax().block
	c := p.look(text)
	if !p.plan.calls.isTagged() {
		c.next("}") // one brace too many is a common mistake
	}
	for _, piece := range b.tail {
		marker := strings.TrimSpace(piece)
		if !c.next(marker) && p.cut && p.unfinished(text[c.at:], marker) {
			p.state = (*Parser).afterCutCall
			return 0
		}
	}
	more := c.sees(b.head[0])
	closed := !more && c.next(b.close)
	if c.short {
		return wait
	}
	p.endCall()
	switch {
	case more && !p.plan.singleCall:
		p.inList = true
		p.state = (*Parser).nextBlockItem
	case !more && !closed && p.cut && p.unfinished(text[c.at:], b.head[0], b.close):
		return len(text) // the start of a marker is not the reply's text
	}
	return c.at
}

// nextBlockItem is the state before a later call of a block. If that is no call, the rest of the block is text.
func (p *Parser) nextBlockItem(text string) int {
	c := newCursor(text, p.last && !p.cut)
	n, found := p.openBlockItem(&c)
	switch {
	case !found:
		p.inList = false
		p.state = (*Parser).afterCall
	case n == wait && p.cut:
		p.state = (*Parser).afterCutCall // the start of a header is not the reply's text
	default:
		return n
	}
	return 0
}

// isWhole reports whether text that parsed as a block has its closing marker.
func (b *block) isWhole(text string) bool {
	return strings.HasSuffix(text, b.close) && strings.Count(text, b.open) <= strings.Count(text, b.close)
}

// call is the grammar of one call of the named tool.
func (b *block) call(name string, arguments grammar.Expr) grammar.Expr {
	shown := grammar.Text(name)
	if b.numbered {
		shown = grammar.Sequence(grammar.Text(idPrefix+name+":"), callNumber())
	}
	joined := func(pieces []string) grammar.Expr { return grammar.Text(strings.Join(pieces, "")) }
	return grammar.Sequence(joined(b.head), shown, joined(b.afterName), arguments, joined(b.tail))
}

var callNumber = sync.OnceValue(func() grammar.Expr { return mustRegex("[0-9]{1,6}") })

// body is the grammar of what follows the opening marker.
func (b *block) body(call grammar.Expr, single bool) grammar.Expr {
	calls := call
	if !single {
		calls = grammar.Sequence(call, grammar.Repeat(grammar.Sequence(grammar.Text(b.between), call), 0, -1))
	}
	return grammar.Sequence(grammar.Text(b.margin), calls, grammar.Text(b.margin+b.close))
}

// Example spells one call, for a prompt that has to teach the format. It returns "" unless the format is a block
// whose calls hold a plain name and JSON.
func (c CallFormat) Example(name, arguments string) string {
	b := c.syntax().block
	if b == nil || b.numbered || c.isTagged() {
		return ""
	}
	call := slices.Concat(b.head, []string{name}, b.afterName, []string{arguments}, b.tail)
	return b.open + b.margin + strings.Join(call, "") + b.margin + b.close
}
