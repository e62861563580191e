package sched

import (
	"slices"

	"lathe/internal/graph"
	"lathe/internal/kvcache"
)

// A prefix is what the prefix cache has for a sequence.
type prefix struct {
	kvcache.Match
	snapshot kvcache.Snapshot
	window   kvcache.WindowMatch
	// reusable is how many tokens the sequence need not compute. With recurrent state, that is only as far as the
	// snapshot, which may lie well before the end of the pages that match. The same goes for a sliding window.
	reusable int
}

// onDevice and anywhere tell match where to look for a snapshot or a window: only on the device, or in the tiers too.
const onDevice, anywhere = false, true

// match looks a sequence up in the prefix cache.
func (s *Scheduler) match(q *Seq, where bool) prefix {
	m := s.cache.Match(q.Salt, q.reusable())
	if s.windowed() {
		return s.matchWindow(q, m, where)
	}
	if !s.recurrent() {
		return prefix{Match: m, reusable: m.Tokens}
	}
	snapshot := s.cache.LatestSnapshot(m, q.reusable(), where)
	return prefix{Match: m, snapshot: snapshot, reusable: snapshot.Tokens}
}

// usable returns the part of the match that the sequence can start from.
func (p prefix) usable() kvcache.Match { return p.Truncate(p.reusable) }

// blocked reports whether an admitted sequence must wait before its next chunk.
func (q *Seq) blocked() bool {
	awaitsLeader := q.leader.valid() && q.leader.seq.computed < q.awaited
	awaitsImage := q.opened && q.encodedRows(1) == 0
	return q.restoring.inFlight() || awaitsLeader || awaitsImage
}

// openSeq starts an admitted sequence on the longest prefix that can be had. It reports false if that prefix must
// first be restored from the tiers, or if there are too few pages.
func (s *Scheduler) openSeq(step *Step, q *Seq) bool {
	if s.tiers != nil && s.restore(step, q) {
		return false
	}
	// The sequence's own pin may be holding the one page that it needs.
	s.unpin(&q.pin, s.useWanted())
	p, fits := s.makeRoomToOpen(q)
	if !fits {
		return false
	}
	s.unretain(q)

	// Reserving room now keeps decode steps from allocating.
	room := graph.Room(len(q.Tokens), q.limit())
	q.Tokens = slices.Grow(q.Tokens, room-len(q.Tokens))
	q.lease.Pages = slices.Grow(q.lease.Pages, kvcache.PagesFor(room))

	snapshot := s.pinSnapshots(p.snapshot) // before anything can evict it
	step.Batch.Copies = s.cache.Acquire(&q.lease, p.usable(), step.Batch.Copies)
	if s.windowed() {
		g := s.config.Groups
		q.chain.Reserve(room)
		q.window.Pages = slices.Grow(q.window.Pages, min(kvcache.PagesFor(room), g.WindowBlocks()+2)*g.WindowTables)
		s.cache.AcquireWindow(&q.window, &q.chain, p.window)
	}
	s.growLeases(q, p.reusable+1)
	q.opened = true
	q.computed = p.reusable
	q.planned = p.reusable
	q.leader = seqRef{}
	q.common = 0
	q.lastStep = s.steps
	if s.recurrent() {
		s.openState(step, q, snapshot, p.Common)
	}
	q.open = &graph.Open{
		Tokens:        q.Tokens,
		Images:        q.ImageSpans,
		Computed:      q.computed,
		State:         slices.Clone(q.state.Pages),
		Prompt:        q.PromptLen,
		Limit:         q.limit(),
		Sampling:      q.Sampling,
		Logprobs:      q.Logprobs,
		TopLogprobs:   q.TopLogprobs,
		LogprobTokens: q.LogprobTokens,
		LogprobsMode:  q.LogprobsMode,
	}
	if !q.started {
		s.recordStart(step, q)
	}
	return true
}

// makeRoomToOpen returns the prefix to open on. It breaks pins and preempts until there is room for that prefix and for
// one more token.
func (s *Scheduler) makeRoomToOpen(q *Seq) (p prefix, fits bool) {
	for {
		p = s.match(q, onDevice)
		if q.leader.valid() && !s.recurrent() && !s.windowed() {
			p.Match = s.cache.Extend(p.Match, &q.leader.seq.lease, q.common)
			p.reusable = p.Tokens
		}
		need := s.cost(p, p.reusable+1) + s.config.StatePages + s.snapshotCost(p.snapshot)
		if need <= s.cache.Available() {
			return p, true
		}
		if !s.breakLastPin() && !s.preemptFor(q) {
			// If no other sequence uses a page, the KV cache is too small for a recurrent state and its snapshot
			// together. The sequence then starts from its first token.
			return prefix{Match: p.Match}, s.cache.Used() == 0
		}
	}
}

// recordStart counts the prefix cache hit of a sequence that has opened for the first time.
func (s *Scheduler) recordStart(step *Step, q *Seq) {
	q.started = true
	q.CachedTokens = q.computed
	step.Started = append(step.Started, q)
	if s.config.PrefixCaching {
		s.countHits(q)
	}
}

// preemptFor preempts the last running sequence in the order, unless that is q itself or is already part of the step.
// It also declines while borrowed window pages are about to be returned.
func (s *Scheduler) preemptFor(q *Seq) bool {
	if last := s.running[len(s.running)-1]; last == q || last.lastStep == s.steps || s.borrowingInFlight > 0 {
		return false
	}
	s.preempt()
	return true
}
