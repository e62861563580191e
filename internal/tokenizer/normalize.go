package tokenizer

import (
	"encoding/json"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// normalizer is a list of steps, applied in order.
type normalizer []normalizerStep

type normalizerStep interface{ apply(text string) string }

// prepend is the Prepend normalizer. It acts on each run of text between added tokens.
type prepend string

func (p prepend) apply(text string) string {
	if text == "" {
		return ""
	}
	return string(p) + text
}

func isPrepend(step normalizerStep) bool {
	_, ok := step.(prepend)
	return ok
}

func (n normalizer) prepends() bool { return slices.ContainsFunc(n, isPrepend) }

// replaceOptions describes the Replace normalizer or decoder.
type replaceOptions struct {
	Pattern struct{ String string } `json:"pattern"`
	Content string                  `json:"content"`
}

func (o replaceOptions) apply(text string) string {
	return strings.ReplaceAll(text, o.Pattern.String, o.Content)
}

type normalizerOptions struct {
	replaceOptions
	Prepend prepend `json:"prepend"`
}

// form is a Unicode normal form.
//
// Package norm supplies the data but cannot do the whole job. It inserts U+034F into any run of
// more than 30 combining marks, and it reorders and composes characters newer than Unicode 9,
// which the library leaves alone.
type form struct {
	target     norm.Form
	decomposed norm.Form // the decomposed form from which target is composed
}

var forms = map[string]form{
	"NFC":  {norm.NFC, norm.NFD},
	"NFD":  {norm.NFD, norm.NFD},
	"NFKC": {norm.NFKC, norm.NFKD},
	"NFKD": {norm.NFKD, norm.NFKD},
}

func parseNormalizer(raw json.RawMessage) (normalizer, error) {
	steps, err := flatten[normalizerOptions](raw, "normalizers")
	if err != nil {
		return nil, err
	}
	var n normalizer
	for _, step := range steps {
		switch o := step.options; step.kind {
		case "Prepend":
			n = append(n, o.Prepend)
		case "Replace":
			if o.Pattern.String == "" || o.Content == "" {
				return nil, unsupported("a Replace that has a regex or that deletes text")
			}
			n = append(n, o.replaceOptions)
		default:
			f, ok := forms[step.kind]
			if !ok {
				return nil, unsupported("type %q", step.kind)
			}
			n = append(n, f)
		}
	}
	return n, nil
}

func (n normalizer) apply(text string) string {
	for _, f := range n {
		text = f.apply(text)
	}
	return text
}

// character is a code point with the properties that normalizing needs.
type character struct {
	r     rune
	class uint8 // canonical combining class; 0 for a starter
	joins bool  // it may compose with an earlier character
}

func (f form) apply(text string) string {
	var out []byte
	var chars []character
	for {
		start := f.target.QuickSpanString(text)
		if start == len(text) {
			break
		}
		// Reordering and composition never reach back past an ASCII character, so only the text from one ASCII
		// character to the next needs normalizing.
		end := start + 1
		for start > 0 && text[start] >= utf8.RuneSelf {
			start--
		}
		for end < len(text) && text[end] >= utf8.RuneSelf {
			end++
		}
		chars = f.decompose(chars[:0], text[start:end])
		reorder(chars)
		if f.target != f.decomposed {
			chars = compose(chars)
		}
		out = append(slices.Grow(out, end), text[:start]...)
		for _, c := range chars {
			out = utf8.AppendRune(out, c.r)
		}
		text = text[end:]
	}
	if out == nil {
		return text
	}
	return string(append(out, text...))
}

func (f form) decompose(chars []character, text string) []character {
	chars = slices.Grow(chars, utf8.RuneCountInString(text))
	var buf []byte
	for i, r := range text {
		if !unicode.Is(normalizerRepertoire, r) {
			chars = append(chars, character{r: r})
			continue
		}
		buf = f.decomposed.AppendString(buf[:0], text[i:i+utf8.RuneLen(r)])
		for rest := buf; len(rest) > 0; {
			part, size := utf8.DecodeRune(rest)
			p := norm.NFC.Properties(rest)
			chars = append(chars, character{part, p.CCC(), !p.BoundaryBefore()})
			rest = rest[size:]
		}
	}
	return chars
}

// reorder sorts each run of combining marks by class, keeping the order within a class.
func reorder(chars []character) {
	for start := 0; start < len(chars); start++ {
		end, sorted := start, true
		for ; end < len(chars) && chars[end].class != 0; end++ {
			sorted = sorted && (end == start || chars[end-1].class <= chars[end].class)
		}
		if !sorted {
			sortByClass(chars[start:end])
		}
		start = end
	}
}

// sortByClass is a counting sort, because a run of marks may be as long as the text.
func sortByClass(marks []character) {
	var next [256]int
	for _, c := range marks {
		next[c.class]++
	}
	total := 0
	for class, count := range next {
		next[class] = total
		total += count
	}
	for _, c := range slices.Clone(marks) {
		marks[next[c.class]] = c
		next[c.class]++
	}
}

// compose joins, in place, each character to the last starter if a composite exists and no mark of
// the same class stands between them.
func compose(chars []character) []character {
	out, starter := chars[:0], -1
	for _, c := range chars {
		if last := len(out) - 1; c.joins && starter >= 0 && (last == starter || out[last].class < c.class) {
			if r, ok := composite(out[starter].r, c.r); ok {
				out[starter].r = r
				continue
			}
		}
		if c.class == 0 {
			starter = len(out)
		}
		out = append(out, c)
	}
	return out
}

// composite returns the one character that a and b compose to, if there is one.
func composite(a, b rune) (rune, bool) {
	both := string([]rune{a, b})
	joined := norm.NFC.String(both)
	r, size := utf8.DecodeRuneInString(joined)
	return r, size == len(joined) && unicode.Is(normalizerRepertoire, a)
}
