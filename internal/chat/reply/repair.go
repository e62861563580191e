package reply

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// A jsonRepairer copies a JSON object or array as it streams in, and finds its end. Valid JSON is copied byte for
// byte. Mistakes that have only one reading are repaired: Python's words and quotes, raw control characters and
// unknown escapes in strings, a comma before a closing bracket, and brackets that are still open at callClose,
// mistralOpen or end.
type jsonRepairer struct {
	out     []byte
	closers []byte // of the open brackets, innermost last
	quote   byte   // that opened the current string
	done    bool
	end     string // a marker that follows the value in this format, or ""
}

var pythonWords = map[byte][2]string{'T': {"True", "true"}, 'F': {"False", "false"}, 'N': {"None", "null"}}

// read copies from text and returns how many bytes it used. It stops at the end of the value, or where it needs
// more text.
func (m *jsonRepairer) read(text string, last bool) int {
	at := 0
	for at < len(text) && !m.done {
		c := newCursor(text[at:], last)
		if m.quote != 0 {
			m.inString(&c)
		} else {
			m.outside(&c)
		}
		if c.short {
			break
		}
		at += c.at
	}
	return at
}

func (m *jsonRepairer) outside(c *cursor) {
	b := c.text[0]
	if m.end != "" && b == m.end[0] && c.sees(m.end) {
		m.close()
	}
	if m.done || c.short {
		return
	}
	switch b {
	case '"', '\'':
		m.quote, b = b, '"'
	case '{':
		m.closers = append(m.closers, '}')
	case '[':
		if c.sees(mistralOpen) {
			m.close()
		}
		if m.done || c.short {
			return
		}
		m.closers = append(m.closers, ']')
	case '}', ']':
		m.closers = m.closers[:max(0, len(m.closers)-1)]
		m.done = len(m.closers) == 0
	case ',':
		c.at = 1
		if c.sees("}") || c.sees("]") || c.short {
			return
		}
	case '<':
		if c.sees(callClose) {
			m.close()
			return
		}
	case 'T', 'F', 'N':
		if word := pythonWords[b]; c.take(word[0]) {
			m.out = append(m.out, word[1]...)
			return
		}
	}
	if !c.short {
		m.out, c.at = append(m.out, b), 1
	}
}

func (m *jsonRepairer) inString(c *cursor) {
	c.at = 1
	switch b := c.text[0]; {
	case b == m.quote:
		m.out, m.quote = append(m.out, '"'), 0
	case b != '\\':
		m.out = appendEscaped(m.out, c.text[:1])
	case c.take("'"):
		m.out = append(m.out, '\'')
	case c.short:
	case len(c.text) > 1 && strings.IndexByte(`"\/bfnrt`, c.text[1]) >= 0:
		m.out = append(m.out, c.text[:2]...)
		c.at = 2
	case c.take("u") && strings.Trim(c.text[2:min(6, len(c.text))], "0123456789abcdefABCDEF") == "" &&
		(c.open || len(c.text) >= 6):
		c.short = len(c.text) < 6
		if !c.short {
			m.out = append(m.out, `\u`...)
		}
	default:
		m.out, c.at = append(m.out, `\\`...), 1
	}
}

// close supplies the missing brackets. An open string stays open, since its end is unknown.
func (m *jsonRepairer) close() {
	if m.quote == 0 {
		slices.Reverse(m.closers)
		m.out = append(m.out, m.closers...)
	}
	m.closers, m.done = nil, true
}

// take returns the output since the previous call of take.
func (m *jsonRepairer) take() string {
	text := string(m.out)
	m.out = m.out[:0]
	return text
}

// repairJSON returns a whole value as JSON, and whether it is valid.
func repairJSON(text string) (string, bool) {
	var m jsonRepairer
	text = strings.Trim(text, whitespace)
	n := m.read(text, true)
	return string(m.out), n == len(text) && json.Valid(m.out)
}

// appendEscaped appends text as the inside of a JSON string.
func appendEscaped(out []byte, text string) []byte {
	for i := range len(text) {
		switch b := text[i]; {
		case b == '"', b == '\\':
			out = append(out, '\\', b)
		case b >= ' ':
			out = append(out, b)
		case b == '\n':
			out = append(out, `\n`...)
		case b == '\t':
			out = append(out, `\t`...)
		default:
			out = fmt.Appendf(out, `\u%04x`, b)
		}
	}
	return out
}

func escape(text string) string { return string(appendEscaped(nil, text)) }
