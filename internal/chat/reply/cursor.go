package reply

import "strings"

// lookahead bounds how far a cursor reads, and so how much text one undecided marker holds back.
const lookahead = 1024

// A cursor reads ahead in text that may be unfinished. If short is set afterwards, the caller must discard what
// the cursor found and wait for more text.
type cursor struct {
	text  string
	at    int
	open  bool // more text may come
	short bool // a result depended on text that has not come yet
}

func newCursor(text string, last bool) cursor {
	if len(text) >= lookahead {
		return cursor{text: text[:lookahead]}
	}
	return cursor{text: text, open: !last}
}

// take passes over word if it comes next.
func (c *cursor) take(word string) bool {
	rest := c.text[c.at:]
	if strings.HasPrefix(rest, word) {
		c.at += len(word)
		return true
	}
	c.short = c.short || c.open && strings.HasPrefix(word, rest)
	return false
}

// next skips whitespace and takes word. It does not move if word is not there.
func (c *cursor) next(word string) bool {
	start := c.at
	c.space()
	if c.take(word) {
		return true
	}
	c.at = start
	return false
}

// nextAll takes the pieces in order, whatever whitespace surrounds them. It stops at the first that is missing.
func (c *cursor) nextAll(pieces []string) bool {
	for _, piece := range pieces {
		if !c.next(strings.TrimSpace(piece)) {
			return false
		}
	}
	return true
}

// sees reports whether next would succeed, without moving.
func (c *cursor) sees(word string) bool {
	start := c.at
	defer func() { c.at = start }()
	return c.next(word)
}

func (c *cursor) space() {
	c.at = len(c.text) - len(strings.TrimLeft(c.text[c.at:], whitespace))
	c.short = c.short || c.open && c.at == len(c.text)
}

// until passes over and returns the text before the first of the bytes in stops.
func (c *cursor) until(stops string) string {
	rest := c.text[c.at:]
	n := strings.IndexAny(rest, stops)
	if n < 0 {
		n, c.short = len(rest), c.short || c.open
	}
	c.at += n
	return rest[:n]
}

// ends reports whether only whitespace is left of the reply.
func (c *cursor) ends() bool {
	c.space()
	return c.at == len(c.text) && len(c.text) < lookahead
}

func leadingWhitespace(text string) int { return len(text) - len(strings.TrimLeft(text, whitespace)) }
