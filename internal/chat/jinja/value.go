package jinja

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// A value is nil (Jinja2's undefined), a bool, an int, a float64, a string or one of the types
// below.
type (
	// List is Python's list.
	List []any
	// Dict is Python's dict. It is filled with Set and never shrinks, so the positions of its entries have no
	// gaps.
	Dict  map[any]entry
	entry struct {
		position int
		value    any
	}

	tuple     []any
	noneType  bool
	bigInt    string // the digits of an integer from JSON that int cannot hold
	markup    string // the result of safe or escape; "+" escapes the other operand
	namespace struct{ attributes Dict }
	function  struct {
		call callable
		self any
	}
)

// None is Python's None.
const None noneType = false

// Set adds or replaces an entry, keeping the order in which keys first came.
func (d Dict) Set(key, value any) {
	e, ok := d[key]
	if !ok {
		e.position = len(d)
	}
	d[key] = entry{e.position, value}
}

// Get returns the value of a key, or nil if d lacks the key.
func (d Dict) Get(key any) any { return d[key].value }

func (s *sandbox) keys(d Dict) List {
	keys := s.newList(len(d))[:len(d)]
	for key, e := range d {
		keys[e.position] = key
	}
	return keys
}

func (s *sandbox) pairs(d Dict) List {
	s.spend(2*len(d), itemBytes)
	pairs := s.keys(d)
	for i, key := range pairs {
		pairs[i] = tuple{key, d[key].value}
	}
	return pairs
}

func isHashable(v any) bool {
	switch v.(type) {
	case nil, noneType, bool, int, bigInt, float64, string, markup:
		return true
	}
	return false
}

func hashable(v any) any {
	if !isHashable(v) {
		panic(fail("%s cannot be a key", typeName(v)))
	}
	return plain(v)
}

// plain converts markup to an ordinary string, and returns any other value as it is.
func plain(v any) any {
	if m, ok := v.(markup); ok {
		return string(m)
	}
	return v
}

func typeName(v any) string {
	switch v.(type) {
	case nil:
		return "undefined"
	case noneType:
		return "None"
	case bool:
		return "a boolean"
	case int, bigInt, float64:
		return "a number"
	case string, markup:
		return "a string"
	case List:
		return "a list"
	case tuple:
		return "a tuple"
	case Dict:
		return "a mapping"
	case function:
		return "a function"
	}
	return "an object"
}

func truthy(v any) bool {
	switch v := plain(v).(type) {
	case nil, noneType:
		return false
	case bool:
		return v
	case int:
		return v != 0
	case float64:
		return v != 0
	case string:
		return v != ""
	case List, tuple, Dict:
		return length(v) > 0
	}
	return true
}

func length(v any) int {
	switch v := v.(type) {
	case nil:
		return 0
	case string:
		return utf8.RuneCountInString(v)
	case List:
		return len(v)
	case tuple:
		return len(v)
	case Dict:
		return len(v)
	}
	panic(fail("%s has no length", typeName(v)))
}

// iterate returns v's items. The caller must not change them.
func (s *sandbox) iterate(v any) List {
	switch v := plain(v).(type) {
	case nil:
		return nil
	case List:
		return v
	case tuple:
		return List(v)
	case Dict:
		return s.keys(v)
	case string:
		return s.stringList(strings.SplitSeq(v, ""))
	}
	panic(fail("cannot iterate over %s", typeName(v)))
}

// copyItems is iterate for a caller that changes the result.
func (s *sandbox) copyItems(v any) List {
	items := s.iterate(v)
	return append(s.newList(len(items)), items...)
}

func (s *sandbox) unpack(v any, n int) List {
	items := s.iterate(v)
	if len(items) != n {
		panic(fail("cannot unpack %d values into %d names", len(items), n))
	}
	return items
}

// callable is a filter, a method or a function. self is the filter's input or the receiver.
type callable func(s *sandbox, self any, a args) any

type args struct {
	positional []any
	names      []string
	named      []any
}

// get returns the argument given at position i or by name. Position -1 is for keywords only.
func (a args) get(i int, name string, fallback any) any {
	if i >= 0 && i < len(a.positional) {
		return plain(a.positional[i])
	}
	if at := slices.Index(a.names, name); at >= 0 {
		return plain(a.named[at])
	}
	return fallback
}

// from drops the positional arguments before i.
func (a args) from(i int) args {
	a.positional = a.positional[min(i, len(a.positional)):]
	return a
}

func asString(v any) string {
	text, ok := plain(v).(string)
	if !ok {
		panic(fail("expected a string, not %s", typeName(v)))
	}
	return text
}

func asInt(v any) int {
	n, ok := integer(v)
	if !ok {
		panic(fail("expected an integer, not %s", typeName(v)))
	}
	return n
}

func is[T any](v any) bool {
	_, ok := v.(T)
	return ok
}
