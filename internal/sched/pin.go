package sched

import (
	"math"
	"slices"

	"lathe/internal/kvcache"
)

// A pin keeps cached pages from eviction. It holds the context of a conversation that is between turns, the prefix of
// a sequence that has not opened, or the snapshots or windows from which a running sequence's conversation may resume.
//
// A pin is only a preference. A waiting sequence that is ahead of it in the order may break it, and so may any running
// sequence.
type pin struct {
	lease     kvcache.Lease
	window    kvcache.Lease // the window pages that are on the device
	offloaded int           // how many more window pages are only in the tiers
	snapshots []kvcache.Lease
	order     order
	// reusable is how many tokens a sequence can reuse from the pin.
	reusable int
	// exclusive is how many pages only this pin held when it was listed, which is about what breaking it frees.
	exclusive int
	until     float64   // when it expires; infinite for a sequence's pin
	flow      *workflow // nil without prefix caching
	seq       *Seq      // nil for a conversation that is between turns
	listed    bool      // it is in pins.all
}

func (p *pin) expires() bool { return !math.IsInf(p.until, 1) }

// opening reports whether the pin holds the prefix of a sequence that has been admitted but has not opened. Admitting
// another sequence must not break such a pin: its pages were promised, and may be half restored.
func (p *pin) opening() bool { return p.seq != nil && p.seq.admitted && !p.seq.opened }

type pins struct {
	all      []*pin  // sorted by order
	expiry   float64 // no pin expires before this time
	contexts int     // how many of the pins belong to conversations that are between turns
}

func (ps *pins) search(o order) int {
	i, _ := slices.BinarySearchFunc(ps.all, o, func(p *pin, o order) int { return p.order.compare(o) })
	return i
}

// around splits the pins at a sequence's order. The sequence's own pin counts as ahead.
func (ps *pins) around(q *Seq) (ahead, behind []*pin) {
	i := ps.search(q.order)
	if i < len(ps.all) && ps.all[i] == &q.pin {
		i++
	}
	return ps.all[:i], ps.all[i:]
}

// pinPrefix moves a sequence's pin to a prefix. The caller must then call listPin, after it has released any other
// lease on the same pages.
func (s *Scheduler) pinPrefix(q *Seq, p prefix) {
	next := pin{
		snapshots: s.pinSnapshots(p.snapshot),
		order:     q.order,
		reusable:  p.reusable,
		offloaded: p.window.Offloaded,
		until:     math.Inf(1),
		flow:      q.flow,
		seq:       q,
	}
	s.cache.Pin(&next.lease, p.Match)
	s.cache.PinWindow(&next.window, &q.chain, p.window)
	s.unpin(&q.pin, s.useNow(q.flow))
	q.pin = next
}

// pinSnapshots pins as much of each snapshot as is on the device.
func (s *Scheduler) pinSnapshots(snapshots ...kvcache.Snapshot) (leases []kvcache.Lease) {
	for _, snapshot := range snapshots {
		if m, _ := s.cache.FindSnapshot(snapshot); m.Tokens > 0 {
			leases = append(leases, kvcache.Lease{})
			s.cache.Pin(&leases[len(leases)-1], m)
		}
	}
	return leases
}

// listPin adds a pin to pins.all, unless it holds no page.
func (s *Scheduler) listPin(p *pin) {
	if len(p.lease.Pages)+len(p.window.Pages)+len(p.snapshots) == 0 {
		return
	}
	p.exclusive = s.cache.ExclusivePages(&p.lease) + s.cache.ExclusivePages(&p.window)
	for i := range p.snapshots {
		p.exclusive += s.cache.ExclusivePages(&p.snapshots[i])
	}
	p.listed = true
	if p.seq == nil {
		s.pins.contexts++
	}
	s.pins.all = slices.Insert(s.pins.all, s.pins.search(p.order), p)
	s.pins.expiry = min(s.pins.expiry, p.until)
}

func (s *Scheduler) releaseAll(leases []kvcache.Lease, use kvcache.Use) {
	for i := range leases {
		s.cache.Release(&leases[i], use)
	}
}

// unpin empties a pin. Its pages stay in the prefix cache, where use decides how soon they are evicted.
func (s *Scheduler) unpin(p *pin, use kvcache.Use) {
	if p.listed {
		i := s.pins.search(p.order)
		s.pins.all = slices.Delete(s.pins.all, i, i+1)
		if p.seq == nil {
			s.pins.contexts--
		}
		s.cache.Release(&p.lease, use)
		s.cache.Release(&p.window, use)
		s.releaseAll(p.snapshots, use)
		s.unfit = nil
	}
	*p = pin{}
}

// breakPin ends a pin whose owner has not asked for that.
func (s *Scheduler) breakPin(p *pin) {
	if p.expires() {
		s.unpin(p, s.useWhenLeft(p.flow))
	} else {
		s.unpin(p, s.useWanted())
	}
}

// breakLastPin breaks the pin that is last in the order, and reports whether there was one.
func (s *Scheduler) breakLastPin() bool {
	if len(s.pins.all) == 0 {
		return false
	}
	s.breakPin(s.pins.all[len(s.pins.all)-1])
	return true
}

// breakablePages returns about how many pages admission could free by breaking some pins.
func breakablePages(pins []*pin) (pages int) {
	for _, p := range pins {
		if !p.opening() {
			pages += p.exclusive
		}
	}
	return pages
}

// breakPinsFrom breaks pins, from the last down to index first, until that should have freed enough pages.
func (s *Scheduler) breakPinsFrom(first, pages int) {
	for i := len(s.pins.all) - 1; pages > 0 && i >= first; i-- {
		if p := s.pins.all[i]; !p.opening() {
			pages -= p.exclusive
			s.breakPin(p)
		}
	}
}

func (s *Scheduler) expirePins() {
	if s.now < s.pins.expiry {
		return
	}
	s.pins.expiry = math.Inf(1)
	for i := len(s.pins.all) - 1; i >= 0; i-- {
		if p := s.pins.all[i]; p.until <= s.now {
			s.breakPin(p)
		} else {
			s.pins.expiry = min(s.pins.expiry, p.until)
		}
	}
}

// grow extends a running sequence's lease to some length, and breaks pins if it must. A broken pin loses only the pages
// that are taken, whereas a preemption stops a reply.
func (s *Scheduler) grow(q *Seq, tokens int) bool {
	for !s.growLeases(q, tokens) {
		if !s.breakLastPin() {
			return false
		}
	}
	return true
}
