package grammar

import "slices"

// An object is the members that a shape's objects may have.
type object struct {
	declared []property
	others   []otherProperties // with keys that no two share
	size     limits
}

type property struct {
	name     string
	value    conjunction
	required bool
}

type otherProperties struct {
	keys  language
	value conjunction
	key   Expr // as Members writes it
}

// bareObjects is what Members writes: the object of a shape, or one for each of its constants.
func (d *document) bareObjects(s *shape) (all []*object) {
	if s.enum == nil {
		o := d.object(s)
		for i, other := range o.others {
			o.others[i].key = other.keys.and(&d.effort, bareKeys()).raw(&d.effort)
		}
		return []*object{o}
	}
	for _, v := range d.constants(s) {
		if v.typ != typeObject {
			continue
		}
		o := &object{size: noLimits}
		for _, item := range v.items {
			c := d.blank(item)
			c.enums = []enum{newEnum([]*value{item})}
			o.declared = append(o.declared, property{item.name, conjunction{c}, true})
		}
		all = append(all, o)
	}
	return all
}

func (d *document) object(s *shape) *object {
	o := &object{size: s.size}
	var names []string
	for _, c := range s.clauses {
		names = append(names, c.names...)
	}
	required, seen := map[string]bool{}, map[string]bool{}
	for _, name := range s.required() {
		required[name], names = true, append(names, name)
	}
	for _, name := range names {
		if d.spend(20); seen[name] {
			continue
		}
		seen[name] = true
		if d.admitsKey(s, name) {
			o.declared = append(o.declared, property{name, d.property(s, name), required[name]})
		} else if required[name] {
			return &object{size: limits{1, 0}}
		}
	}
	o.others = d.otherProperties(s, names)
	// Undeclared keys may repeat, so only the first is sure to count.
	if len(o.others) > 0 && o.size.least > len(o.declared)+1 {
		i := slices.IndexFunc(s.clauses, func(c *clause) bool { return c.size.least == o.size.least })
		d.enforce(s.clauses[i].source.field("minProperties"), func() { refuse("not supported where it needs several undeclared keys") })
		o.size.least = 0
	}
	return o
}

// otherProperties splits the undeclared keys by the patterns that they match.
func (d *document) otherProperties(s *shape, declared []string) (others []otherProperties) {
	var patterns []asserted[*automaton]
	var listed, invited bool
	for _, c := range s.clauses {
		listed, invited = listed || c.properties != nil, invited || c.additional != nil
		for _, p := range c.patterned {
			patterns = append(patterns, p.keys)
		}
	}
	var split func(keys language, matched []*automaton, rest []asserted[*automaton])
	split = func(keys language, matched []*automaton, rest []asserted[*automaton]) {
		if keys.empty() {
			return
		}
		if len(rest) > 0 {
			d.enforce(rest[0].keyword, func() {
				defer d.depth.enter(maxChain)()
				split(keys.and(&d.effort, rest[0].it), append(slices.Clip(matched), rest[0].it), rest[1:])
				split(keys.minus(&d.effort, rest[0].it), matched, rest[1:])
			})
			return
		}
		var value conjunction
		for _, c := range s.clauses {
			value = value.and(c.property(nil, func(a *automaton) bool { return slices.Contains(matched, a) }))
		}
		if value.types() == 0 || listed && !invited && matched == nil {
			return
		}
		if declared != nil {
			keys = keys.minus(&d.effort, oneOf(&d.effort, declared))
		}
		others = append(others, otherProperties{keys: keys, value: value})
	}
	for _, name := range d.shapes(s.propertyName()) {
		if name.types&typeString != 0 {
			split(d.language(name), nil, patterns)
		}
	}
	return others
}

// arrange orders the members, given how each is written. It returns the lists with some members and with none.
func (o *object) arrange(e *effort, declared, others []Expr, separator Expr) (some, none Expr) {
	n, size, required := len(declared), o.size, 0
	for _, p := range o.declared {
		required += int(flag(p.required))
	}
	if size.least > size.most {
		return Choice(), Choice()
	}
	if size.least <= required {
		size.least = 0
	}
	if len(others) == 0 && size.most >= n {
		size.most = unbounded
	}
	// Counts of members above top need not be told apart.
	top := min(size.least, n)
	if size.most != unbounded {
		top = min(size.most, n)
	}
	// from[k] is the lists of one or more members from the i-th on, after k others.
	from, other := make([]Expr, top+1), Choice(others...)
	for k := range from {
		room := size.most
		if room != unbounded {
			room -= k
		}
		if from[k] = Choice(); len(others) > 0 && k+1 >= size.least {
			from[k] = separated(other, separator, 1, room)
		}
	}
	restOptional := true
	for i := n - 1; i >= 0; i-- {
		e.spend(40 * len(from))
		for k := range from {
			taken := Choice()
			if k < size.most {
				rest := Choice(Sequence(separator, from[min(k+1, top)]), emptyIf(restOptional && k+1 >= size.least))
				taken = Sequence(declared[i], rest)
			}
			if !o.declared[i].required {
				taken = Choice(taken, from[k])
			}
			from[k] = taken
		}
		restOptional = restOptional && !o.declared[i].required
	}
	return from[0], emptyIf(restOptional && size.least == 0)
}
