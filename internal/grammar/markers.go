package grammar

// Without is any bytes, UTF-8 or not, that hold none of the markers. It holds the empty text.
func Without(markers ...string) Expr {
	return orRefused(func() Expr {
		w := newWatch("", markers)
		return explore(new(effort), &w.cuts, 0, w.step, func(q int32) bool { return !w.states[q].barred }).expr()
	})
}

// Through is any bytes up to and including the first occurrence of end, with no barred marker in them.
func Through(end string, barred ...string) Expr {
	if end == "" {
		return Expr{}
	}
	return orRefused(func() Expr {
		w := newWatch(end, barred)
		return explore(new(effort), &w.cuts, 0, w.step, func(q int32) bool { return w.states[q].ended }).expr()
	})
}

// before accepts the texts that end may follow as its first occurrence.
func before(e *effort, end string) *automaton {
	w := newWatch(end, nil)
	return explore(e, &w.cuts, 0, w.step, func(q int32) bool {
		ok := true
		for i := 0; ok && i < len(end); i++ {
			e.spend(1)
			q, ok = w.step(q, end[i])
		}
		return ok
	})
}

// A watch looks for markers, after Aho and Corasick: its state is the longest end of the text that begins one.
type watch struct {
	cuts
	states []watchState
}

type watchState struct {
	next          [256]int32
	ended, barred bool
}

func newWatch(end string, barred []string) *watch {
	w := &watch{states: make([]watchState, 1)}
	size := 0
	insert := func(marker string) (q int32) {
		size += len(marker)
		checkSize("a set of markers", size, maxMarkers)
		w.each(marker)
		for _, b := range []byte(marker) {
			if w.states[q].next[b] == 0 {
				w.states[q].next[b] = int32(len(w.states))
				w.states = append(w.states, watchState{})
			}
			q = w.states[q].next[b]
		}
		return q
	}
	for _, marker := range barred {
		q := insert(marker)
		w.states[q].barred = marker != ""
	}
	if end != "" {
		q := insert(end)
		w.states[q].ended = true
	}
	type link struct{ state, suffix int32 }
	for queue := []link{{}}; len(queue) > 0; queue = queue[1:] {
		state, suffix := &w.states[queue[0].state], &w.states[queue[0].suffix]
		state.ended, state.barred = state.ended || suffix.ended, state.barred || suffix.barred
		for b, to := range state.next {
			switch {
			case to == 0:
				state.next[b] = suffix.next[b]
			case state == suffix:
				queue = append(queue, link{to, 0})
			default:
				queue = append(queue, link{to, suffix.next[b]})
			}
		}
	}
	return w
}

func (w *watch) step(q int32, b byte) (int32, bool) {
	to := w.states[q].next[b]
	return to, !w.states[q].ended && !w.states[to].barred
}
