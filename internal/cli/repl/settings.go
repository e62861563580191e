package repl

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Settings are fields of every request, by their names in the API. A field that is absent has the server's default.
type Settings map[string]any

// A valueParser reads a setting's value. The server checks its range, since servers differ in what they allow.
type valueParser struct {
	expected string
	parse    func(text string) (value any, ok bool)
}

var (
	number = valueParser{"a number", func(text string) (any, bool) {
		x, err := strconv.ParseFloat(text, 64)
		return x, err == nil && !math.IsNaN(x) && !math.IsInf(x, 0)
	}}
	integer = valueParser{"a whole number", func(text string) (any, bool) {
		n, err := strconv.ParseInt(text, 10, 64)
		return n, err == nil
	}}
	// A quoted text may have escapes such as \n, and spaces at its ends.
	quotable = valueParser{"a text", func(text string) (any, bool) {
		if unquoted, err := strconv.Unquote(text); err == nil && text[0] == '"' {
			text = unquoted
		}
		return text, text != ""
	}}
)

var settingParsers = map[string]valueParser{
	"temperature":        number,
	"top_p":              number,
	"top_k":              integer,
	"min_p":              number,
	"max_tokens":         integer,
	"seed":               integer,
	"presence_penalty":   number,
	"frequency_penalty":  number,
	"repetition_penalty": number,
	"stop":               quotable,
	"reasoning_effort":   quotable,
	"template_date":      quotable,
}

// ollamaNames has the settings that Ollama spells differently.
var ollamaNames = map[string]string{"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}

func settingNames() string { return strings.Join(slices.Sorted(maps.Keys(settingParsers)), ", ") }

// settingName returns a setting's name in the API, given that or the name of its flag.
func settingName(typed string) (string, error) {
	name := strings.ReplaceAll(strings.ToLower(typed), "-", "_")
	if renamed, ok := ollamaNames[name]; ok {
		name = renamed
	}
	if _, ok := settingParsers[name]; !ok {
		return "", fmt.Errorf("there is no setting %q; use one of %s", typed, settingNames())
	}
	return name, nil
}

// Set parses a setting's value. Each value of stop is added to the earlier ones.
func (s Settings) Set(typed, text string) error {
	name, err := settingName(typed)
	if err != nil {
		return err
	}
	parser := settingParsers[name]
	value, ok := parser.parse(text)
	if !ok {
		return fmt.Errorf("%s must be %s, not %q", name, parser.expected, text)
	}
	if name == "stop" {
		earlier, _ := s[name].([]any)
		s[name] = append(earlier, value)
		return nil
	}
	s[name] = value
	return nil
}
