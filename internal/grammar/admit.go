package grammar

import (
	"math/big"
	"slices"
	"unicode/utf8"
)

// constants returns the values of a shape's enum that its other keywords allow.
func (d *document) constants(s *shape) []*value {
	return slices.DeleteFunc(slices.Clone(s.enum.values), func(v *value) bool { return !d.fits(s, v) })
}

func (d *document) admits(all conjunction, v *value) bool {
	return slices.ContainsFunc(d.shapes(all), func(s *shape) bool { return d.fits(s, v) })
}

func (d *document) fits(s *shape, v *value) bool {
	if s.types&v.typ == 0 {
		return false
	}
	for _, c := range s.clauses {
		d.spend(4 + len(v.text)/4)
		for _, e := range c.enums {
			form := v.canonical()
			if d.spend(len(form)); !e.has[form] {
				return false
			}
		}
		if v.typ == typeNumber && !c.fitsNumber(v.number()) {
			return false
		}
		for _, pattern := range c.text {
			if v.typ == typeString && !pattern.it.matches(v.text) {
				return false
			}
		}
	}
	switch v.typ {
	case typeString:
		return s.chars.holds(utf8.RuneCountInString(v.text))
	case typeArray:
		for i, item := range v.items {
			if d.spend(len(s.clauses)); !d.admits(s.item(i), item) {
				return false
			}
		}
		return s.len.holds(len(v.items))
	case typeObject:
		for _, item := range v.items {
			if !d.admitsKey(s, item.name) || !d.admits(d.property(s, item.name), item) {
				return false
			}
		}
		d.spend(len(s.required()))
		return s.size.holds(len(v.items)) && !slices.ContainsFunc(s.required(), func(key string) bool { return v.fields[key] == nil })
	}
	return true
}

func (d *document) admitsKey(s *shape, key string) bool {
	return d.admits(s.propertyName(), &value{typ: typeString, text: key})
}

func (c *clause) fitsNumber(n *big.Rat) bool {
	for _, b := range c.bounds {
		if !b.it.allows(n.Cmp(b.it.at)) {
			return false
		}
	}
	return (n.IsInt() || c.types&typeFraction != 0) && (c.multiple.it == nil || new(big.Rat).Quo(n, c.multiple.it).IsInt())
}

// checkOneOf proves that no value satisfies two branches, which lets oneOf be treated as anyOf.
func (d *document) checkOneOf(c *clause) {
	if len(c.oneOf) < 2 || d.loose {
		return
	}
	d.enforce(c.source.field("oneOf"), func() {
		var earlier []*shape
		for i, branch := range c.oneOf {
			others := earlier
			for _, way := range d.cross(d.combine(c, c.anyOf), d.expand(branch)) {
				s := newShape(way)
				if slices.ContainsFunc(others, func(t *shape) bool { return !d.disjoint(s, t, 4) }) {
					refuse("branch %d may overlap an earlier one; use anyOf, or a required property with a const", i)
				}
				earlier = append(earlier, s)
			}
		}
	})
}

// disjoint is true only if no value fits both shapes. It looks so many levels into objects and arrays.
func (d *document) disjoint(a, b *shape, levels int) bool {
	if d.spend(4); a.enum == nil {
		a, b = b, a
	}
	if a.enum != nil {
		return !slices.ContainsFunc(a.enum.values, func(v *value) bool { return d.fits(b, v) && d.fits(a, v) })
	}
	apart := func(x, y conjunction) bool {
		for _, s := range d.shapes(x) {
			if slices.ContainsFunc(d.shapes(y), func(t *shape) bool { return levels == 0 || !d.disjoint(s, t, levels-1) }) {
				return false
			}
		}
		return true
	}
	both := newShape(a.clauses.and(b.clauses))
	byKey := func(key string) bool { return apart(d.property(a, key), d.property(b, key)) }
	switch common := both.types; {
	case common&(typeNull|typeBoolean) != 0,
		common&typeNumber != 0 && !emptyRange(both.clauses),
		common&typeString != 0 && !d.language(both).empty(),
		common&typeArray != 0 && both.len.least <= both.len.most && (both.len.least == 0 || !apart(a.item(0), b.item(0))),
		common&typeObject != 0 && !slices.ContainsFunc(both.required(), byKey):
		return false
	}
	return true
}

func emptyRange(all conjunction) bool {
	low, high := tightest(all, +1).it, tightest(all, -1).it
	return low.at != nil && high.at != nil && (!low.allows(high.at.Cmp(low.at)) || !high.allows(low.at.Cmp(high.at)))
}
