package repl

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode"

	"golang.org/x/term"
)

// A screen writes answers to one stream and everything else to another, so that a pipe gets only the answers.
type screen struct {
	answers, info io.Writer
	unfinished    io.Writer // the stream whose last line has no newline yet, if any
	thinking      bool
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// printable replaces whatever could control a terminal or reorder its text. It looks at one character
// at a time, so it also catches an escape sequence that is split between chunks.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\r':
			return -1
		case unicode.IsControl(r) && r != '\n' && r != '\t', r >= '\u202a' && r <= '\u202e',
			r >= '\u2066' && r <= '\u2069':
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

func (s *screen) write(w io.Writer, text string, dim bool) {
	text = printable(text)
	if text == "" {
		return
	}
	s.unfinished = w
	if strings.HasSuffix(text, "\n") {
		s.unfinished = nil
	}
	if dim && isTerminal(w) {
		text = "\x1b[2m" + text + "\x1b[0m"
	}
	fmt.Fprint(w, text)
}

func (s *screen) endLine() {
	if s.unfinished != nil {
		s.write(s.unfinished, "\n", false)
	}
}

func (s *screen) show(reasoning, answer string) {
	s.write(s.info, reasoning, true)
	s.thinking = s.thinking || reasoning != ""
	if s.thinking && answer != "" {
		s.note("")
	}
	s.write(s.answers, answer, false)
}

func (s *screen) note(text string) {
	s.endLine()
	s.write(s.info, text+"\n", true)
	s.thinking = false
}

// stats describes a reply's speed. The rate leaves out the first token, whose time is spent on prefill.
func (r reply) stats() string {
	var parts []string
	if r.tokens > 0 {
		parts = append(parts, fmt.Sprintf("%d tokens", r.tokens))
	}
	if r.tokens > 1 && r.last > r.first {
		parts = append(parts, fmt.Sprintf("%.1f tokens/s", float64(r.tokens-1)/(r.last-r.first).Seconds()))
	}
	if r.first > 0 {
		parts = append(parts, fmt.Sprintf("first token after %v", r.first.Round(time.Millisecond)))
	}
	if r.seed != "" {
		parts = append(parts, "seed "+r.seed)
	}
	if r.finish == "length" {
		parts = append(parts, "cut short at the length limit")
	}
	return "[" + strings.Join(parts, ", ") + "]"
}
