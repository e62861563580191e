package grammar

import (
	"slices"
	"sync"
	"unicode/utf8"
)

// A reach is how far tokens get from one state of a lexeme, whatever grammar it is in.
type reach struct {
	// The tokens that stay inside the lexeme: a whole mask, or the words of it that are not 0.
	dense  []uint32
	sparse []maskWord
	// exits are the nodes just before whose byte the lexeme may end, by byte.
	exits []int32
}

type maskWord struct{ index, bits uint32 }

type reachKey struct {
	digest [16]byte
	quota  quota
	state  uint16
	narrow bool
}

// reach returns nil if the work ran out first.
func (v *Vocabulary) reach(in *instruction, state uint16, left quota, work *int) *reach {
	// No token can tell large quotas apart.
	if left.need = min(left.need, v.longest+1); left.room > v.longest+in.lexeme.farthest {
		left.room = unbounded
	}
	key := reachKey{in.lexeme.digest, left, state, in.narrow}
	if r := v.reaches.get(key); r != nil {
		return r
	}
	s := survey{v: v, lexeme: in.lexeme, narrow: in.narrow, mask: make([]uint32, v.words), work: *work - v.words/2}
	from := int32(0)
	if home := in.lexeme.states[state].home; s.takesPlain(home) {
		from = v.odd
		s.assumePlain(state, home, left)
	}
	s.walk(from, int32(len(v.nodes)-1), state, left, false)
	if *work = s.work; s.work < 0 {
		return nil
	}
	r := &reach{exits: slices.Clone(s.exits)}
	v.sortByByte(r.exits)
	for i, bits := range s.mask {
		if len(r.sparse) > v.words/8 {
			r.dense, r.sparse = s.mask, nil
			break
		}
		if bits != 0 {
			r.sparse = append(r.sparse, maskWord{uint32(i), bits})
		}
	}
	v.reaches.put(key, r)
	return r
}

// A survey runs a lexeme over the tries.
type survey struct {
	v      *Vocabulary
	lexeme *lexeme
	narrow bool
	mask   []uint32
	exits  []int32
	work   int
}

// takesPlain says that all plain text stays in the state, with no exit that matters.
func (s *survey) takesPlain(state uint16) bool {
	return s.lexeme.states[state].loops && (s.narrow || !s.lexeme.accept[state])
}

// assumePlain allows the plain tokens at once, as if all led home, and walks only those that begin otherwise.
func (s *survey) assumePlain(state, home uint16, left quota) {
	v := s.v
	chars := max(left.room-s.lexeme.states[home].distance, 0)
	copy(s.mask, v.plainUpTo[min(chars, longestPlain)])
	for _, n := range v.roots {
		if root := v.nodes[n]; n < v.odd && root.b < utf8.RuneSelf && s.lexeme.step(state, root.b) != home {
			ids := v.tokens[root.token:v.nodes[root.end].token]
			for _, id := range ids {
				s.mask[id/32] &^= 1 << (id % 32)
			}
			s.work -= len(ids) / 4
			s.walk(n, root.end, state, left, false)
		}
	}
}

// walk visits the siblings in [from, to) and what lies under them.
func (s *survey) walk(from, to int32, state uint16, left quota, ends bool) {
	nodes, l := s.v.nodes, s.lexeme
	for n := from; n < to && s.work >= 0; n = nodes[n].end {
		s.work--
		b, end := nodes[n].b, nodes[n].end
		if ends && (!s.narrow || !plainBytes.has(b)) {
			s.exits = append(s.exits, n)
			s.work--
		}
		q, rest := l.advance(state, left, b)
		switch {
		case q == dead:
		case end == n+1, n < s.v.odd && rest.room == unbounded && s.takesPlain(q) && utf8.RuneStart(nodes[n+1].b):
			s.work -= s.v.allowNodes(s.mask, n, end) / 4
		default:
			s.v.allowNodes(s.mask, n, n+1)
			s.walk(n+1, end, q, rest, l.ends(q, rest))
		}
	}
}

func (r *reach) addTo(mask []uint32) {
	unite(mask, r.dense)
	for _, w := range r.sparse {
		mask[w.index] |= w.bits
	}
}

// A reachCache keeps two generations, and drops the older when the newer is full.
type reachCache struct {
	mu           sync.Mutex
	newer, older map[reachKey]*reach
	bytes        int // of the newer
}

const reachGenerationBytes = 32 << 20

func (c *reachCache) get(key reachKey) *reach {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.newer[key]
	if r == nil {
		if r = c.older[key]; r != nil {
			c.keep(key, r)
		}
	}
	return r
}

func (c *reachCache) put(key reachKey, r *reach) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keep(key, r)
}

func (c *reachCache) keep(key reachKey, r *reach) {
	if c.newer == nil || c.bytes > reachGenerationBytes {
		c.older, c.newer, c.bytes = c.newer, map[reachKey]*reach{}, 0
	}
	c.newer[key] = r
	c.bytes += 192 + 4*cap(r.dense) + 8*cap(r.sparse) + 4*cap(r.exits)
}
