package tokenizer

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

// splitter is one pre-tokenizer: it passes the pieces of text to emit in order, none of them empty.
type splitter func(text string, emit func(string))

// chain returns a function that runs a text through the splitters and passes the words to emit.
// Each stage hands its pieces straight to the next, so no list of words is ever built.
func chain(splitters []splitter, emit func(string)) func(string) {
	for _, split := range slices.Backward(splitters) {
		next := emit
		emit = func(piece string) { split(piece, next) }
	}
	return emit
}

// gpt2Pattern is the split that ByteLevel has built in.
const gpt2Pattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

type splitOptions struct {
	metaspaceOptions

	// ByteLevel
	UseRegex *bool `json:"use_regex"` // true if absent

	// Digits
	IndividualDigits bool `json:"individual_digits"`

	// Split
	Pattern  struct{ Regex, String string } `json:"pattern"`
	Behavior string                         `json:"behavior"`
	Invert   bool                           `json:"invert"`
}

// parsePreTokenizer sets t.metaspace and t.splitters.
func (t *Tokenizer) parsePreTokenizer(raw json.RawMessage) error {
	steps, err := flatten[splitOptions](raw, "pretokenizers")
	if err != nil {
		return err
	}
	t.splitting = describeSplitting(steps)
	if t.vocab.plain && len(steps) > 0 && steps[0].kind == "Metaspace" {
		o := steps[0].options
		t.metaspace, err = parseMetaspace(o.metaspaceOptions)
		if err != nil {
			return err
		}
		if o.Split == nil || *o.Split {
			t.splitters = []splitter{t.metaspace.split}
		}
		steps = steps[1:]
	}
	rest, err := parseSplitters(steps, t.vocab.plain)
	t.splitters = append(t.splitters, rest...)
	return err
}

func parseSplitters(steps []step[splitOptions], pieces bool) ([]splitter, error) {
	var splitters []splitter
	for i, step := range steps {
		o := step.options
		switch step.kind {
		case "Digits":
			splitters = append(splitters, splitDigits(o.IndividualDigits))
		case "Split":
			s, err := parseSplit(o)
			if err != nil {
				return nil, err
			}
			splitters = append(splitters, s)
		case "ByteLevel":
			// A later step would expect text converted to the byte-level alphabet, and this package never
			// converts it.
			if i+1 < len(steps) {
				return nil, unsupported("%q after ByteLevel", steps[i+1].kind)
			}
			if o.AddPrefixSpace != nil && *o.AddPrefixSpace {
				splitters = append(splitters, addPrefixSpace)
			}
			if o.UseRegex != nil && !*o.UseRegex {
				return splitters, nil
			}
			s, err := splitPattern(gpt2Pattern, true, true)
			return append(splitters, s), err
		default:
			return nil, unsupported("type %q", step.kind)
		}
	}
	if pieces {
		return splitters, nil
	}
	return nil, unsupported("a ByteLevel decoder in a tokenizer without a ByteLevel step")
}

func parseSplit(o splitOptions) (splitter, error) {
	expr := o.Pattern.Regex
	if expr == "" {
		expr = regexp.QuoteMeta(o.Pattern.String)
	}
	switch o.Behavior {
	case "Isolated":
		return splitPattern(expr, true, true)
	case "Removed":
		return splitPattern(expr, o.Invert, !o.Invert)
	case "MergedWithPrevious":
		if o.Pattern.String == "" || o.Invert {
			return nil, unsupported("Split with behavior %q and a regex or invert", o.Behavior)
		}
		return splitAfter(o.Pattern.String), nil
	default:
		return nil, unsupported("Split with behavior %q", o.Behavior)
	}
}

func splitAfter(separator string) splitter {
	return func(text string, emit func(string)) {
		for word := range strings.SplitAfterSeq(text, separator) {
			if word != "" {
				emit(word)
			}
		}
	}
}

func addPrefixSpace(text string, emit func(string)) {
	if text[0] != ' ' {
		text = " " + text
	}
	emit(text)
}

// splitDigits cuts between digits and other characters. If individual is true, it also cuts between digits.
func splitDigits(individual bool) splitter {
	return func(text string, emit func(string)) {
		start, afterNumber := 0, false
		for i, r := range text {
			number := '0' <= r && r <= '9' || r >= utf8.RuneSelf && isNumber(r)
			if i > start && (number != afterNumber || number && individual) {
				emit(text[start:i])
				start = i
			}
			afterNumber = number
		}
		emit(text[start:])
	}
}
