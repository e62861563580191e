package grammar

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
)

// A lexeme is an automaton made ready for masks. It may count characters, so that a length limit adds no states.
type lexeme struct {
	*automaton
	digest   [16]byte // equal lexemes of different grammars share their masks
	states   []lexemeState
	farthest int32 // the largest of the states' distances
	open     bool  // it can end at many places in a token, as free text can
}

type lexemeState struct {
	first    byteSet
	distance int32  // the fewest characters that lead to acceptance
	home     uint16 // where all characters beyond ASCII lead, or dead
	counts   bool   // entering it completes a character
	last     bool   // nothing can follow
	loops    bool   // every plain character leads back to it
}

// A quota is how many more characters a lexeme must and may take.
type quota struct{ need, room int32 }

func (q quota) less() quota {
	if q.need = max(q.need-1, 0); q.room != unbounded {
		q.room--
	}
	return q
}

func (a *automaton) expr() Expr { return newLexeme(a, nil).expr(0, unbounded) }

// expr limits the count to [least, most]. Unless least is 0, every state but the last must be able to end after
// any number of characters from its distance up, or there would be dead ends.
func (l *lexeme) expr(least, most int) Expr {
	if l.empty() || least > most || int(l.states[initial].distance) > most {
		return Choice()
	}
	return Expr{&term{kind: kindLexeme, lexeme: l, least: least, most: most}}
}

// newLexeme counts entries to the states that counts picks, if it is not nil.
func newLexeme(a *automaton, counts func(q uint16) bool) *lexeme {
	l := &lexeme{automaton: a, states: make([]lexemeState, len(a.accept))}
	content := slices.Clone(a.class[:])
	for q := initial; q < len(l.states); q++ {
		s, row := &l.states[q], a.row(q)
		for b, class := range a.class {
			if row[class] != dead {
				s.first.add(byte(b))
			}
		}
		s.last = s.first == byteSet{}
		s.counts = counts != nil && counts(uint16(q))
		s.home = a.beyondASCII(uint16(q))
		s.loops = s.home == uint16(q) && a.loopsOnASCII(s.home)
		l.open = l.open || a.accept[q] && s.first.size() >= 26
		for _, to := range row {
			content = binary.LittleEndian.AppendUint16(content, to)
		}
		content = append(content, flag(a.accept[q]), flag(s.counts))
	}
	if counts != nil {
		l.measure()
	}
	sum := sha256.Sum256(content)
	l.digest = [16]byte(sum[:])
	return l
}

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// measure finds the distances, one count at a time.
func (l *lexeme) measure() {
	sources, done := l.sources(), make([]bool, len(l.states))
	var level []uint16
	for q, accepts := range l.accept {
		if accepts {
			level = append(level, uint16(q))
		}
	}
	for distance := int32(0); len(level) > 0; distance++ {
		var further []uint16
		for i := 0; i < len(level); i++ {
			q := level[i]
			if done[q] {
				continue
			}
			done[q], l.states[q].distance, l.farthest = true, distance, distance
			if l.states[q].counts {
				further = append(further, sources[q]...)
			} else {
				level = append(level, sources[q]...)
			}
		}
		level = further
	}
}

func (a *automaton) loopsOnASCII(q uint16) bool {
	for b := byte(' '); b < 0x80; b++ {
		if plainBytes.has(b) && a.step(q, b) != q {
			return false
		}
	}
	return true
}

// beyondASCII returns the state that every longer character leads to, or dead if they differ, or if the text
// could end inside one but not after it.
func (a *automaton) beyondASCII(from uint16) uint16 {
	home := a.step(a.step(from, 0xC2), 0x80)
	if home == dead {
		return dead
	}
	same := true
	encodeSpan(0x80, anyClass[0].hi, func(lo, hi []byte) {
		level := []uint16{from}
		for i := range lo {
			var reached []uint16
			for _, q := range level {
				for _, to := range a.row(int(q))[a.class[lo[i]] : int(a.class[hi[i]])+1] {
					if same = same && (a.accept[home] || !a.accept[to]); !slices.Contains(reached, to) {
						reached = append(reached, to)
					}
				}
			}
			level = reached
		}
		same = same && len(level) == 1 && level[0] == home
	})
	if !same {
		return dead
	}
	return home
}

// advance reads a byte. It returns dead if the lexeme could no longer end within its quota.
func (l *lexeme) advance(q uint16, left quota, b byte) (uint16, quota) {
	if q = l.step(q, b); q == dead || left == (quota{0, unbounded}) {
		return q, left
	}
	s := &l.states[q]
	if s.counts {
		left = left.less()
	}
	if s.distance > left.room || s.last && left.need > 0 {
		return dead, left
	}
	return q, left
}

func (l *lexeme) ends(q uint16, left quota) bool { return l.accept[q] && left.need == 0 }

func (l *lexeme) bytes() int { return 1024 + 2*len(l.next) + 49*len(l.states) }
