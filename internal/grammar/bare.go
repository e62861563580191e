package grammar

import "strings"

// This file writes values and objects without JSON's punctuation, for tool-call formats such as Qwen's XML.

// Bare returns a conforming value followed by end, as XML-like tool-call formats write an argument. A string is
// written without quotes or escapes, and cannot contain end. Other values are written as JSON.
//
// The reply's parser may take a bare string such as 5 for a value of another type. readAs names those types.
// Such a string is not generated, unless the value that it would be taken for conforms too.
func (s *Schema) Bare(end string, readAs ...string) Expr {
	return s.locked(func() Expr {
		var options []Expr
		barred := s.doc.lookalikes(s.clauses, readAs)
		for _, sh := range s.doc.shapes(s.clauses) {
			if sh.generatedTypes()&typeString != 0 {
				options = append(options, s.doc.bareString(sh, end, barred))
			}
			options = append(options, s.doc.shapeJSON(sh, sh.generatedTypes()&^typeString))
		}
		return Sequence(Choice(options...), Text(end))
	})
}

// BareString returns the conforming strings that do not contain end, without quotes or escapes. It is for formats
// that say beside a value whether it is a string. The caller must put end after it.
func (s *Schema) BareString(end string) Expr {
	return s.locked(func() Expr {
		var options []Expr
		barred := s.doc.lookalikes(s.clauses, nil)
		for _, sh := range s.doc.shapes(s.clauses) {
			if sh.generatedTypes()&typeString != 0 {
				options = append(options, s.doc.bareString(sh, end, barred))
			}
		}
		return Choice(options...)
	})
}

// NonString returns the conforming values other than strings, as JSON.
func (s *Schema) NonString() Expr {
	return s.locked(func() Expr {
		var options []Expr
		for _, sh := range s.doc.shapes(s.clauses) {
			options = append(options, s.doc.shapeJSON(sh, sh.generatedTypes()&^typeString))
		}
		return Choice(options...)
	})
}

// Members returns the conforming objects as a sequence of members, without braces or separators, as XML-like
// tool-call formats write their arguments. member returns the text of a declared property, and these come in order.
// other returns the text of an undeclared property, whose key contains no '<', '>' or newline. If other is nil, or
// the schema does not allow them, there are no undeclared properties.
func (s *Schema) Members(member func(key string, value *Schema) Expr, other func(key Expr, value *Schema) Expr) Expr {
	var objects []*object
	failure := s.locked(func() Expr {
		for _, sh := range s.doc.shapes(s.clauses) {
			if sh.bareObjects == nil && sh.types&typeObject != 0 {
				sh.bareObjects = s.doc.bareObjects(sh)
			}
			objects = append(objects, sh.bareObjects...)
		}
		return Expr{}
	})
	if failure.term != nil {
		return failure
	}
	// The lock is not held here, since the callbacks call the methods of the members' schemas.
	var options []Expr
	for _, o := range objects {
		var written writtenMembers
		for _, p := range o.declared {
			written.declared = append(written.declared, member(p.name, &Schema{s.doc, p.value}))
		}
		if other != nil {
			for _, p := range o.others {
				written.others = append(written.others, other(p.key, &Schema{s.doc, p.value}))
			}
			for _, p := range o.last {
				written.last = append(written.last, other(p.key, &Schema{s.doc, p.value}))
			}
		}
		options = append(options, orRefused(func() Expr {
			some, none := o.arrange(new(effort), written)
			return Choice(some, none)
		}))
	}
	return Choice(options...)
}

// PythonWords returns those of Python's None, True and False whose JSON values conform to the schema.
func (s *Schema) PythonWords() Expr {
	return s.locked(func() Expr {
		var options []Expr
		for _, word := range []struct {
			value
			python string
		}{
			{value{typ: typeNull, text: "null"}, "None"},
			{value{typ: typeBoolean, text: "true"}, "True"},
			{value{typ: typeBoolean, text: "false"}, "False"},
		} {
			if s.doc.admits(s.clauses, &word.value, strict) {
				options = append(options, Text(word.python))
			}
		}
		return Choice(options...)
	})
}

// lookalikes returns a pattern for the bare strings that look like a value of one of the named types, and that might
// not conform if they were parsed as that value. It returns "" if there are none.
func (d *document) lookalikes(all conjunction, names []string) string {
	var misread types
	for _, name := range names {
		misread |= typeNames[name]
	}
	for _, s := range d.shapes(all) {
		if s.enum == nil {
			misread &^= s.types &^ s.constrainedTypes
		}
	}
	var patterns []string
	for _, l := range []struct {
		value
		pattern string
	}{
		{value{typ: typeNull, text: "null"}, `null|None`},
		{value{typ: typeBoolean, text: "true"}, `true|True`},
		{value{typ: typeBoolean, text: "false"}, `false|False`},
		{value{typ: typeInteger}, `-?(0|[1-9]\d*)`},
		{value{typ: typeFraction}, `-?(0|[1-9]\d*)(\.\d+|(\.\d+)?[eE][+-]?\d+)`},
		{value{typ: typeArray}, `\[\s*((["\[{\d-]|true|false|null)[^]*)?\]`},
		{value{typ: typeObject}, `\{\s*("[^]*)?\}`},
	} {
		if misread&l.typ != 0 && (l.text == "" || !d.admits(all, &l.value, strict)) {
			patterns = append(patterns, l.pattern)
		}
	}
	return strings.Join(patterns, "|")
}

// bareString returns a shape's strings without quotes or escapes. It leaves out those in which end would occur too
// early, and those that the pattern barred matches as a whole.
func (d *document) bareString(s *shape, end, barred string) Expr {
	a := d.before(end)
	if s.enum != nil {
		var options []Expr
		for _, v := range d.constants(s) {
			if v.typ == typeString && a.matches(v.text) {
				options = append(options, Text(v.text))
			}
		}
		return Choice(options...)
	}
	key := bareStringKey{d.stringSet(s), end, barred}
	if _, known := d.bareStrings[key]; !known {
		if barred != "" {
			a = a.and(&d.effort, d.pattern("^(?!("+barred+")$)"))
		}
		l := stringSet{a, key.charCount}
		if key.dfa != nil {
			l = key.and(&d.effort, a)
		}
		d.bareStrings[key] = l.raw(&d.effort)
	}
	return d.bareStrings[key]
}

// before returns the DFA of the UTF-8 texts that end can follow without occurring earlier.
func (d *document) before(end string) *dfa {
	if d.textsBefore[end] == nil {
		d.textsBefore[end] = anyText().and(&d.effort, textsBefore(&d.effort, end))
	}
	return d.textsBefore[end]
}

// A bareStringKey holds all that the result of bareString depends on.
type bareStringKey struct {
	stringSet
	end, barred string
}

// bareObjects returns the objects that Schema.Members writes: the shape's object, or one for each of its constants.
func (d *document) bareObjects(s *shape) (all []*object) {
	if s.enum == nil {
		o := d.object(s)
		if o.distinctKeys != nil {
			d.enforce(o.distinctKeys, func() {
				refuse("not supported where it needs several undeclared keys outside JSON")
			})
		}
		for _, members := range [][]otherProperties{o.others, o.last} {
			for i, other := range members {
				members[i].key = other.keys.and(&d.effort, bareKeys()).raw(&d.effort)
			}
		}
		return []*object{o}
	}
	for _, v := range d.constants(s) {
		if v.typ != typeObject {
			continue
		}
		o := &object{propertyCount: anyCount}
		for _, item := range v.items {
			c := d.newClause(item)
			c.enums = []enum{newEnum([]*value{item})}
			o.declared = append(o.declared, property{item.name, conjunction{c}, true})
		}
		all = append(all, o)
	}
	return all
}
