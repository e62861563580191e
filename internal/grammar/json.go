package grammar

import "sync"

// This file turns shapes into the Expr of their JSON text.

// whitespace is what may come inside brackets and after a comma: nothing, a space, or a newline and its indentation.
var whitespace = builtinExpr(`( |\n( {0,64}|\t{1,16}))?`)

func comma() Expr { return Sequence(Text(","), whitespace()) }

var optionalSpace = optional(Text(" "))

func pair(key, value Expr) Expr { return Sequence(key, Text(":"), optionalSpace, value) }

// bracketed is enclosed for a pair of brackets such as "[]".
func bracketed(brackets string, some, none Expr) Expr {
	return enclosed(Text(brackets[:1]), some, none, Text(brackets[1:]))
}

// enclosed puts an opener and a closer around either some, which is the nonempty contents, or none.
// none is the empty text if the contents may be empty, and otherwise matches nothing.
func enclosed(opener, some, none, closer Expr) Expr {
	return Sequence(opener, whitespace(), Choice(Sequence(some, whitespace()), none), closer)
}

// separated matches from `least` to `most` texts of e, and at least one, with a separator between them.
func separated(e, separator Expr, least, most int) Expr {
	if most < 1 {
		return Choice()
	}
	if most != unbounded {
		most--
	}
	return Sequence(e, Repeat(Sequence(separator, e), least-1, most))
}

// emptyIf matches the empty text if allowed is set, and otherwise nothing.
func emptyIf(allowed bool) Expr {
	if allowed {
		return Expr{}
	}
	return Choice()
}

// anyJSON returns any JSON value, and any JSON object.
var anyJSON = sync.OnceValues(func() (value, object Expr) {
	text := anyString().expr(0, unbounded)
	return valuesOf(text, text)
})

// valuesOf returns any value, and any object, given the spellings of any key and of any string.
func valuesOf(key, text Expr) (value, object Expr) {
	value = newRule()
	object = bracketed("{}", separated(pair(key, value), comma(), 1, unbounded), Expr{})
	array := bracketed("[]", separated(value, comma(), 1, unbounded), Expr{})
	value.parts[0] = Choice(object, array, text, anyNumber(), Text("true"), Text("false"), Text("null"))
	return value, object
}

// JSONObject matches any JSON object.
func JSONObject() Expr {
	_, object := anyJSON()
	return object
}

// json returns the JSON texts that satisfy a conjunction.
func (d *document) json(all conjunction) Expr {
	key := all.key()
	if e, known := d.exprs[key]; known {
		return e
	}
	if len(all) == 0 {
		return d.anyValue()
	}
	defer d.depth.enter(maxChain)()
	// Only a recursive reference finds this rule in the cache. Later callers get the Expr itself.
	rule := newRule()
	d.exprs[key] = rule
	e, err := attempt(func() Expr {
		var options []Expr
		for _, s := range d.shapes(all) {
			options = append(options, d.shapeJSON(s, s.generatedTypes()))
		}
		return Choice(options...)
	})
	if err != nil {
		rule.parts[0] = refused(err) // later calls find the rule, and must fail too
		panic(refusal{err})
	}
	rule.parts[0] = e
	d.exprs[key] = e
	return e
}

// shapeJSON returns the JSON texts that fit a shape and have one of the types t.
func (d *document) shapeJSON(s *shape, t types) Expr {
	d.spend(50 + len(s.clauses))
	var options []Expr
	if s.enum != nil {
		for _, v := range d.constants(s) {
			if v.typ&t != 0 {
				options = append(options, d.constant(v))
			}
		}
		return Choice(options...)
	}
	if t&typeNull != 0 {
		options = append(options, Text("null"))
	}
	if t&typeBoolean != 0 {
		options = append(options, Text("true"), Text("false"))
	}
	if t&typeNumber != 0 {
		options = append(options, d.number(s))
	}
	if t&typeString != 0 {
		options = append(options, d.stringValue(s))
	}
	if t&typeArray != 0 {
		options = append(options, d.array(s))
	}
	if t&typeObject != 0 {
		options = append(options, d.objectJSON(d.object(s)))
	}
	return Choice(options...)
}

// quoted is stringSet.quoted with a cache.
func (d *document) quoted(l stringSet) Expr {
	if _, known := d.strings[l]; !known {
		d.strings[l] = l.quoted(&d.effort)
	}
	return d.strings[l]
}

// constant returns the JSON texts of one value, which differ only in whitespace.
func (d *document) constant(v *value) Expr {
	d.spend(10 + len(v.text))
	var parts []Expr
	for i, item := range v.items {
		e := d.constant(item)
		if v.typ == typeObject {
			e = pair(d.constantKey(item.name), e)
		}
		if i > 0 {
			parts = append(parts, comma())
		}
		parts = append(parts, e)
	}
	some := Sequence(emptyIf(parts != nil), Sequence(parts...))
	switch v.typ {
	case typeString:
		return d.constantString(v.text)
	case typeArray:
		return bracketed("[]", some, emptyIf(parts == nil))
	case typeObject:
		return bracketed("{}", some, emptyIf(parts == nil))
	}
	return Text(v.text)
}

func (d *document) objectJSON(o *object) Expr {
	d.sortKeys(o.declared)
	punctuation := Text
	if o.distinctKeys != nil && d.canTrack(o.distinctKeys) {
		punctuation = guarded
		d.requireDistinctKeys(o, o.distinctKeys)
	}
	member := func(key Expr, value conjunction) Expr {
		return Sequence(key, punctuation(":"), optionalSpace, d.json(value))
	}
	written := writtenMembers{separator: comma()}
	for _, p := range o.declared {
		written.declared = append(written.declared, member(d.constantKey(p.name), p.value))
	}
	for _, other := range o.others {
		written.others = append(written.others, member(d.keys(other.keys), other.value))
	}
	for _, last := range o.last {
		written.last = append(written.last, member(d.keys(last.keys), last.value))
	}
	some, none := o.arrange(&d.effort, written)
	return enclosed(punctuation("{"), some, none, Text("}"))
}
