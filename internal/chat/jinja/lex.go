package jinja

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/nikolalohinski/gonja/v2/config"
	"github.com/nikolalohinski/gonja/v2/tokens"
)

var (
	newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")

	// Gonja's lexer misreads line breaks inside tags and strings that end in a backslash. It gets
	// a copy of equal length without either, and text is then cut from the original by position.
	mask = strings.NewReplacer("\n", " ", `\\`, "__", `\'`, "__", `\"`, "__")

	escapeSequence = regexp.MustCompile(`(?s)\\(x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|[0-7]{1,3}|.)`)
)

// lex returns tokens for gonja's parser with comments, raw tags and whitespace control already
// applied. It keeps *line at the place it has reached.
func lex(source string, line *int) []*tokens.Token {
	source = strings.TrimSuffix(newlines.Replace(source), "\n")
	stream := tokens.LexAll(mask.Replace(source), config.New())
	*line = 1
	counted := 0
	next := func() *tokens.Token {
		if stream.End() {
			panic(fail("unclosed or malformed tag"))
		}
		t := stream.Next()
		*line += strings.Count(source[counted:t.Pos], "\n")
		t.Line, counted = *line, t.Pos
		return t
	}

	var out []*tokens.Token
	closer := "" // of the previous tag
	for !stream.EOF() {
		t := next()
		if t.Type == tokens.Data {
			if t.Val = trimText(source, t.Pos, t.Pos+len(t.Val), closer, stream.Current().Val); t.Val != "" {
				out = append(out, t)
			}
			continue
		}
		var inside []*tokens.Token
		end := next()
		for ; end.Type != tokens.BlockEnd && end.Type != tokens.VariableEnd && end.Type != tokens.CommentEnd; end = next() {
			if end.Type == tokens.String {
				// The parser interprets backslashes once more.
				end.Val = strings.ReplaceAll(unescape(source[end.Pos+1:][:len(end.Val)]), `\`, `\\`)
			}
			if inside = append(inside, end); len(inside) > maxTagTokens {
				panic(fail("%w: a tag has over %d tokens", ErrLimit, maxTagTokens))
			}
		}
		closer = end.Val
		// Without their signs, the parser does no trimming of its own.
		t.Val, end.Val = strings.Trim(t.Val, "+-"), strings.Trim(end.Val, "+-")
		switch {
		case t.Type == tokens.CommentBegin:
		case t.Type == tokens.VariableBegin:
			if strings.HasPrefix(source[t.Pos:], "{{+") {
				inside = inside[1:]
			}
			out = append(append(append(out, t), respell(inside, false)...), end)
		case inside[0].Val == "raw":
			if closer == "%}" {
				closer = "+%}" // Jinja2 keeps the line break after this one tag
			}
		case inside[0].Val != "endraw":
			out = append(append(append(out, t, inside[0]), respell(inside[1:], inside[0].Val == "for")...), end)
		}
	}
	return out
}

// trimText applies "-", trim_blocks and lstrip_blocks to source[start:end], which lies between
// two delimiters. Gonja's own lstrip_blocks also strips between two tags on one line.
func trimText(source string, start, end int, closer, opener string) string {
	switch {
	case strings.HasPrefix(closer, "-"):
		start = end - len(strings.TrimLeftFunc(source[start:end], IsSpace))
	case (closer == "%}" || closer == "#}") && source[start] == '\n':
		start++
	}
	text := source[start:end]
	switch {
	case strings.HasSuffix(opener, "-"):
		return strings.TrimRightFunc(text, IsSpace)
	case opener == "{%" || opener == "{#":
		kept := strings.TrimRightFunc(text, func(r rune) bool { return r != '\n' && IsSpace(r) })
		if at := start + len(kept); at == 0 || source[at-1] == '\n' {
			return kept
		}
	}
	return text
}

// unescape reads the inside of a Python string literal.
func unescape(literal string) string {
	return escapeSequence.ReplaceAllStringFunc(literal, func(sequence string) string {
		switch c := sequence[1]; {
		case c == '\n':
			return ""
		case c == '\'' || c == '"':
			return sequence[1:]
		case c >= '0' && c <= '7':
			code, _ := strconv.ParseInt(sequence[1:], 8, 32) // the pattern admits only octal digits
			return string(rune(code))
		}
		if r, _, _, err := strconv.UnquoteChar(sequence, 0); err == nil {
			return string(r)
		}
		return sequence
	})
}
