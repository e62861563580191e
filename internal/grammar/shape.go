package grammar

import (
	"encoding/binary"
	"slices"
)

// A conjunction is clauses that a value must satisfy together. An empty one allows any value.
type conjunction []*clause

func (c conjunction) and(more conjunction) conjunction {
	all := slices.Clone(c)
	for _, m := range more {
		if !slices.Contains(c, m) {
			all = append(all, m)
		}
	}
	return all
}

func (c conjunction) key() string {
	var key []byte
	for _, cl := range c {
		key = binary.AppendUvarint(key, uint64(cl.id))
	}
	return string(key)
}

func (c conjunction) types() types {
	allowed := typeAny
	for _, cl := range c {
		allowed &= cl.types
	}
	return allowed
}

// A shape is one way to satisfy a schema: clauses whose $ref, allOf, anyOf and oneOf need no more attention.
type shape struct {
	clauses          conjunction
	types, hinted    types
	chars, size, len limits
	enum             *enum // the first, if there are any

	// Worked out on first use.
	strings *language
	bare    []*object
}

func (d *document) shapes(all conjunction) []*shape {
	shapes, known := d.shapesOf[all.key()]
	if known {
		return shapes
	}
	ways := []conjunction{nil}
	for _, c := range all {
		ways = d.cross(ways, d.expand(c))
	}
	for _, way := range ways {
		shapes = append(shapes, newShape(way))
	}
	d.shapesOf[all.key()] = shapes
	return shapes
}

func newShape(way conjunction) *shape {
	s := &shape{clauses: way, types: way.types(), chars: noLimits, size: noLimits, len: noLimits}
	for _, c := range way {
		s.hinted |= c.hinted
		s.chars, s.size, s.len = s.chars.and(c.chars), s.size.and(c.size), s.len.and(c.len)
		if s.enum == nil && len(c.enums) > 0 {
			s.enum = &c.enums[0]
		}
	}
	return s
}

// written is the types to generate. A schema with "properties" and no "type" allows a number, but means an object.
func (s *shape) written() types {
	if s.types == typeAny && s.hinted != 0 && s.enum == nil {
		return s.hinted
	}
	return s.types
}

// expand multiplies out a clause's combinators.
func (d *document) expand(c *clause) []conjunction {
	if c.alternatives != nil {
		return c.alternatives
	}
	if c.expanding {
		refuse("the schema at %s refers to itself outside any property or item", c.source.pointer())
	}
	defer d.depth.enter(maxChain)()
	c.expanding = true
	defer func() { c.expanding = false }()
	ways := d.combine(c, c.anyOf, c.oneOf)
	c.alternatives = append([]conjunction{}, ways...)
	return ways
}

func (d *document) combine(c *clause, unions ...[]*clause) []conjunction {
	ways := []conjunction{{c}}
	for _, part := range c.allOf {
		ways = d.cross(ways, d.expand(part))
	}
	for _, branches := range unions {
		var union []conjunction
		for _, branch := range branches {
			union = append(union, d.expand(branch)...)
			d.spend(len(d.expand(branch)) * 4)
		}
		if branches != nil {
			ways = d.cross(ways, union)
		}
	}
	return ways
}

func (d *document) cross(left, right []conjunction) (ways []conjunction) {
	for _, l := range left {
		for _, r := range right {
			d.spend(4 + len(l) + len(r) + len(l)*len(r)/16)
			if l.types()&r.types() != 0 {
				ways = append(ways, l.and(r))
			}
		}
		if len(ways) > maxAlternatives {
			refuse("anyOf, oneOf and allOf multiply out to more than the limit of %d alternatives", maxAlternatives)
		}
	}
	return ways
}

func (s *shape) item(i int) (all conjunction) {
	for _, c := range s.clauses {
		if i < len(c.prefix) {
			all = all.and(conjunction{c.prefix[i]})
		} else if c.items != nil {
			all = all.and(conjunction{c.items})
		}
	}
	return all
}

func (d *document) property(s *shape, key string) (all conjunction) {
	for _, c := range s.clauses {
		d.spend(4 + len(all) + len(c.patterned)*(1+len(key)/8))
		all = all.and(c.property(c.properties[key], func(a *automaton) bool { return a.matches(key) }))
	}
	return all
}

func (s *shape) propertyName() (all conjunction) {
	for _, c := range s.clauses {
		if c.propertyName != nil {
			all = all.and(conjunction{c.propertyName})
		}
	}
	return all
}

func (s *shape) required() (keys []string) {
	for _, c := range s.clauses {
		keys = append(keys, c.required...)
	}
	return keys
}
