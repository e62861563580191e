package jinja

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/tidwall/gjson"
)

// FromJSON reads a value as Python's json.loads does: keys keep their order, and 1 differs from 1.0.
func FromJSON(text []byte) (any, error) {
	if !json.Valid(text) {
		return nil, errors.New("not valid JSON")
	}
	return fromJSON(gjson.ParseBytes(text), 0)
}

func fromJSON(r gjson.Result, depth int) (any, error) {
	if depth > maxDepth {
		return nil, fmt.Errorf("JSON is nested over %d deep", maxDepth)
	}
	switch r.Type {
	case gjson.Null:
		return None, nil
	case gjson.True, gjson.False:
		return r.Bool(), nil
	case gjson.String:
		return r.Str, nil
	case gjson.Number:
		if strings.ContainsAny(r.Raw, ".eE") {
			return r.Num, nil
		}
		if n, err := strconv.Atoi(r.Raw); err == nil {
			return n, nil
		}
		return bigInt(r.Raw), nil
	}
	var list List
	var dict Dict
	if r.IsObject() {
		dict = Dict{}
	}
	for key, child := range r.ForEach {
		value, err := fromJSON(child, depth+1)
		switch {
		case err != nil:
			return nil, err
		case dict != nil:
			dict.Set(key.Str, value)
		default:
			list = append(list, value)
		}
	}
	if dict != nil {
		return dict, nil
	}
	return list, nil
}

// jsonWriter is Python's json.dumps.
type jsonWriter struct {
	builder
	ascii, sorted, indented bool
	indent, comma, colon    string
}

// toJSON takes the arguments of the tojson that transformers installs, in their order.
func toJSON(s *sandbox, v any, a args) any {
	w := jsonWriter{builder: builder{s: s}, comma: ", ", colon: ": "}
	w.ascii = truthy(a.get(0, "ensure_ascii", false))
	if indent := a.get(1, "indent", None); !omitted(indent) {
		w.indented = true
		w.indent = s.indentation(indent)
		w.comma = ","
	}
	if separators := a.get(2, "separators", None); !omitted(separators) {
		pair := s.unpack(separators, 2)
		w.comma, w.colon = asString(pair[0]), asString(pair[1])
	}
	w.sorted = truthy(a.get(3, "sort_keys", false))
	w.value(v, 0)
	return w.out.String()
}

// Respace returns JSON as tojson would write it, so that a prompt does not depend on a client's spacing. Text
// that is not JSON is returned unchanged.
func Respace(text string) string {
	value, err := FromJSON([]byte(text))
	if err != nil {
		return text
	}
	return JSON(value)
}

// JSON returns a value from FromJSON as tojson would write it.
func JSON(value any) string { return asString(toJSON(&sandbox{bytesLeft: math.MaxInt}, value, args{})) }

// SortedJSON is JSON with the keys of every object sorted.
func SortedJSON(value any) string {
	w := jsonWriter{builder: builder{s: &sandbox{bytesLeft: math.MaxInt}}, comma: ", ", colon: ": ", sorted: true}
	w.value(value, 0)
	return w.out.String()
}

// Str returns a value from FromJSON as a template would print it.
func Str(value any) string { return (&sandbox{bytesLeft: math.MaxInt}).str(value) }

// Quote returns text as a JSON string. Unlike package json, it keeps a Mark.
func Quote(text string) string { return JSON(text) }

// indentation takes a string or a number of spaces.
func (s *sandbox) indentation(width any) string {
	if text, ok := width.(string); ok {
		return text
	}
	return asString(s.repeat(" ", asInt(width)))
}

func (w *jsonWriter) value(v any, depth int) {
	w.s.descend(depth)
	switch v := plain(v).(type) {
	case string:
		w.text(v)
	case List, tuple:
		w.container("[", w.s.iterate(v), "]", depth, func(item any) { w.value(item, depth+1) })
	case Dict:
		keys := w.s.keys(v)
		if w.sorted {
			slices.SortFunc(keys, func(a, b any) int { return w.s.order(a, b, 0) })
		}
		w.container("{", keys, "}", depth, func(key any) {
			name, ok := key.(string)
			if !ok {
				name = jsonScalar(key)
			}
			w.text(name)
			w.add(w.colon)
			w.value(v[key].value, depth+1)
		})
	default:
		w.add(jsonScalar(v))
	}
}

func jsonScalar(v any) string {
	switch v := v.(type) {
	case noneType:
		return "null"
	case bool:
		return strconv.FormatBool(v)
	case int:
		return strconv.Itoa(v)
	case bigInt:
		return string(v)
	case float64:
		return formatFloat(v, "Infinity", "NaN")
	}
	panic(fail("cannot write %s as JSON", typeName(v)))
}

func (w *jsonWriter) container(open string, items List, end string, depth int, write func(any)) {
	w.add(open)
	for i, item := range items {
		if i > 0 {
			w.add(w.comma)
		}
		w.newline(depth + 1)
		write(item)
	}
	if len(items) > 0 {
		w.newline(depth)
	}
	w.add(end)
}

func (w *jsonWriter) newline(depth int) {
	if w.indented {
		w.add("\n")
		for range depth {
			w.add(w.indent)
		}
	}
}

var jsonEscapes = [...]string{'"': `\"`, '\\': `\\`, '\n': `\n`, '\r': `\r`, '\t': `\t`, '\b': `\b`, '\f': `\f`}

func (w *jsonWriter) text(text string) {
	w.add(`"`)
	w.escaped(text, func(r rune) string {
		switch {
		case int(r) < len(jsonEscapes) && jsonEscapes[r] != "":
			return jsonEscapes[r]
		case r >= ' ' && (r <= '~' || !w.ascii):
			return ""
		case r > 0xffff:
			high, low := utf16.EncodeRune(r)
			return fmt.Sprintf(`\u%04x\u%04x`, high, low)
		}
		return fmt.Sprintf(`\u%04x`, r)
	})
	w.add(`"`)
}
