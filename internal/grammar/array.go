package grammar

import (
	"fmt"
	"slices"
)

// A containment bounds how many items, from an index on, conform to a schema. It is a generalized "contains".
type containment struct {
	item  *clause
	from  int
	count countRange
}

// array returns the JSON texts of a shape's arrays.
func (d *document) array(s *shape) Expr {
	if s.itemCount.empty() {
		return Choice()
	}
	punctuation := Text
	if keyword := s.unique(); keyword != nil && s.itemCount.most > 1 && d.canTrack(keyword) {
		punctuation = guarded
		d.requireDistinctItems(s, keyword)
	}
	separator := Sequence(punctuation(","), whitespace())
	list := &itemList{document: d, shape: s, wanted: s.containments(), separator: separator}
	none := emptyIf(list.mayEnd(0, make([]int, len(list.wanted))))
	return enclosed(punctuation("["), list.build(), none, punctuation("]"))
}

// An itemList builds the lists of one or more items that a shape allows.
type itemList struct {
	*document
	shape     *shape
	wanted    []*containment
	separator Expr

	// With containments, the list is a state machine. It has a rule for each distinct index and set of counts.
	horizon int             // all indexes from here on behave alike
	rules   map[string]Expr // by index and counts
	waiting []listState     // the rules whose bodies build writes
}

type listState struct {
	rule   Expr
	index  int   // of the next item
	counts []int // the matching items so far, for each containment
}

func (l *itemList) build() Expr {
	if l.wanted == nil {
		return l.plain(0)
	}
	s := l.shape
	l.horizon = max(s.prefixLength(), s.itemCount.least)
	for _, wanted := range l.wanted {
		l.horizon = max(l.horizon, wanted.from)
	}
	if s.itemCount.most != unbounded {
		l.horizon = s.itemCount.most
	}
	l.rules = map[string]Expr{}
	list := l.from(0, make([]int, len(l.wanted)))
	for i := 0; i < len(l.waiting); i++ { //nolint:intrange // the loop appends to the slice
		state := l.waiting[i]
		state.rule.parts[0] = l.choose(state, 0, s.item(state.index), state.counts)
	}
	return list
}

// plain returns the items from index first on, when no containment is left to count.
func (l *itemList) plain(first int) Expr {
	s := l.shape
	fixed := max(first, min(s.prefixLength(), s.itemCount.most))
	room := s.itemCount.most
	if room != unbounded {
		room -= fixed
	}
	some := Choice()
	if room > 0 {
		some = separated(l.json(s.item(fixed)), l.separator, s.itemCount.least-fixed, room)
	}
	for i := fixed - 1; i >= first; i-- {
		l.spend(20 + len(s.clauses))
		mayEnd := emptyIf(i+1 >= s.itemCount.least)
		some = Sequence(l.json(s.item(i)), Choice(Sequence(l.separator, some), mayEnd))
	}
	return some
}

// from returns the items from an index on, given the counts of the earlier items.
func (l *itemList) from(index int, counts []int) Expr {
	if index >= l.shape.itemCount.most {
		return Choice()
	}
	index = min(index, l.horizon)
	key := fmt.Sprint(index, counts)
	if _, known := l.rules[key]; known {
		return l.rules[key]
	}
	l.spend(400)
	counting := false
	for i, wanted := range l.wanted {
		counting = counting || counts[i] < wanted.count.least || wanted.count.most != unbounded
	}
	if counting {
		l.rules[key] = newRule()
		l.waiting = append(l.waiting, listState{l.rules[key], index, counts})
	} else {
		l.rules[key] = l.plain(index)
	}
	return l.rules[key]
}

// choose returns the body of a state's rule. For each containment from the i-th on, it branches on whether the
// state's item counts towards that containment.
func (l *itemList) choose(state listState, i int, item conjunction, counts []int) Expr {
	l.spend(100)
	if l.unsatisfiable(item) {
		return Choice()
	}
	if i == len(l.wanted) {
		more := Sequence(l.separator, l.from(state.index+1, counts))
		return Sequence(l.json(item), Choice(more, emptyIf(l.mayEnd(state.index+1, counts))))
	}
	wanted := l.wanted[i]
	capped := wanted.count.most != unbounded
	if state.index < wanted.from || !capped && counts[i] >= wanted.count.least {
		return l.choose(state, i+1, item, counts)
	}
	uncounted := item
	// Among distinct items, an item that matched without being counted could use up the only value that counts.
	if capped || l.shape.unique() != nil {
		uncounted = item.and(conjunction{l.negation(wanted.item)})
	}
	options := []Expr{l.choose(state, i+1, uncounted, counts)}
	if counts[i] < wanted.count.most {
		raised := slices.Clone(counts)
		raised[i]++
		options = append(options, l.choose(state, i+1, item.and(conjunction{wanted.item}), raised))
	}
	return Choice(options...)
}

// mayEnd reports whether an array may end with the given length and counts.
func (l *itemList) mayEnd(length int, counts []int) bool {
	for i, wanted := range l.wanted {
		if !wanted.count.contains(counts[i]) {
			return false
		}
	}
	return length >= l.shape.itemCount.least
}
