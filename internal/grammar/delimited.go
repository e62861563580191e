package grammar

import (
	"slices"
	"strings"
)

// This file writes values in the notation of Gemma's tool calls, which a Reader with a Delimiter asks for. It differs
// from JSON in three ways. A string stands between two delimiters and has no escapes. A key needs no delimiters. An
// object's declared keys are sorted without regard to case, as Gemma's chat template sorts them.

// undelimitedKeys is the keys that cannot be mistaken for punctuation.
var undelimitedKeys = builtinDFA(`[^\s:,{}\[\]<"']([^:,{}\[\]<]*[^\s:,{}\[\]<])?`)

func (d *document) delimited(e Expr) Expr { return Sequence(Text(d.delimiter), e, Text(d.delimiter)) }

// constantString returns the one spelling of a string.
func (d *document) constantString(text string) Expr {
	switch {
	case d.delimiter == "":
		return Text(quote(text))
	case !d.before(d.delimiter).matches(text):
		return Choice()
	}
	return d.delimited(Text(text))
}

// constantKey returns the one spelling of a key.
func (d *document) constantKey(key string) Expr {
	if d.delimiter != "" && undelimitedKeys().matches(key) {
		return Text(key)
	}
	return d.constantString(key)
}

// stringValue returns the spellings of a shape's strings.
func (d *document) stringValue(s *shape) Expr {
	if d.delimiter == "" {
		return d.quoted(d.stringSet(s))
	}
	return d.delimited(d.bareString(s, d.delimiter, ""))
}

// keys returns the spellings of a set of keys.
func (d *document) keys(l stringSet) Expr {
	if d.delimiter == "" {
		return d.quoted(l)
	}
	if _, known := d.strings[l]; !known {
		matching := func(a *dfa) Expr { return l.and(&d.effort, a).raw(&d.effort) }
		d.strings[l] = Choice(matching(undelimitedKeys()), d.delimited(matching(d.before(d.delimiter))))
	}
	return d.strings[l]
}

// anyValue returns the spellings of all values.
func (d *document) anyValue() Expr {
	if d.delimiter == "" {
		value, _ := anyJSON()
		return value
	}
	key := conjunction(nil).key()
	text := d.delimited(d.before(d.delimiter).expr())
	d.exprs[key], _ = valuesOf(d.keys(stringSet{charCount: anyCount}), text)
	return d.exprs[key]
}

// sortKeys orders the properties as the notation writes them.
func (d *document) sortKeys(declared []property) {
	if d.delimiter != "" {
		slices.SortStableFunc(declared, func(a, b property) int {
			return strings.Compare(strings.ToLower(a.name), strings.ToLower(b.name))
		})
	}
}

// canTrack reports whether a tracker can enforce a keyword. Trackers read only JSON, so in another notation the keyword
// is refused, or dropped from a loose document.
func (d *document) canTrack(keyword *value) bool {
	if d.delimiter != "" {
		d.enforce(keyword, func() { refuse("not supported where it needs distinct values outside JSON") })
	}
	return d.delimiter == ""
}
