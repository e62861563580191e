// Package sched decides who is admitted and what runs next. It works on token, page and slot
// numbers alone, and never reads a clock.
//
// A step may yield several tokens for a sequence, and may be planned before earlier steps have
// been committed. That is safe because the device takes steps in order: a page or slot released
// while a step still uses it can only be given to a later one.
package sched

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/cache"
	"lathe/internal/graph"
)

// Config describes what there is to schedule.
type Config struct {
	Limits backend.Limits
	// Reuse keeps computed prefixes for later sequences.
	Reuse bool
	// BusyRows is how many rows make a step bound by arithmetic, so that more would only lengthen
	// it. Beside running streams, prompts then get few more than that. Zero lets them fill the step.
	BusyRows int
	// Draft, if set, guesses up to n tokens. They follow the given ones and the pending ones, which
	// steps in flight will yield if all their drafts stand.
	Draft func(tokens []int32, pending, n int) []int32
}

// Counts are totals over the scheduler's life.
type Counts struct {
	// Queried counts the prompt tokens looked up in the cache, and Hits those found.
	Queried, Hits, Preemptions int64
}

// Scheduler serves sequences in order of arrival. One goroutine uses it.
type Scheduler struct {
	Counts

	config    Config
	cache     *cache.Cache
	waiting   []*Seq
	running   []*Seq // oldest first
	freeSlots []int
}

// New returns a scheduler with an empty cache.
func New(c Config) *Scheduler {
	s := &Scheduler{config: c, cache: cache.New(c.Limits.Pages, c.Reuse)}
	for slot := c.Limits.Slots - 1; slot >= 0; slot-- {
		s.freeSlots = append(s.freeSlots, slot)
	}
	return s
}

// Load returns the number of running and waiting sequences, and of pages that the running hold.
func (s *Scheduler) Load() (running, waiting, pages int) {
	return len(s.running), len(s.waiting), s.cache.Held()
}

// Add queues a sequence. It must have room for a second token, and must fit the cache alone.
func (s *Scheduler) Add(q *Seq) {
	q.Prompt, q.reported = len(q.Tokens), len(q.Tokens)
	if q.Score {
		q.reported = 1
	}
	if q.reported >= q.limit() || cache.PagesFor(q.limit()-1) > s.cache.Size() {
		panic("sched: a sequence that has nothing to compute, or cannot fit")
	}
	q.Tokens = slices.Clip(q.Tokens)
	s.waiting = append(s.waiting, q)
}

// Cancel ends a sequence wherever it is. What it computed stays in the cache.
func (s *Scheduler) Cancel(q *Seq) {
	if q.End != Unfinished {
		return
	}
	q.End = Cancelled
	if i := slices.Index(s.waiting, q); i >= 0 {
		s.waiting = slices.Delete(s.waiting, i, i+1)
	} else {
		s.vacate(q)
	}
}

// admit gives the first waiting sequence a slot, if its known tokens fit beside one more page for
// each running sequence. Without that margin it would often be preempted at once.
func (s *Scheduler) admit(step *Step) *Seq {
	if len(s.waiting) == 0 || len(s.freeSlots) == 0 {
		return nil
	}
	q := s.waiting[0]
	match := s.cache.Match(q.Salt, q.Tokens[:q.reported-1])
	if match.Cost(q.known())+len(s.running) > s.cache.Size()-s.cache.Held() {
		return nil
	}
	room := graph.Room(len(q.Tokens), q.limit())
	q.Tokens = slices.Grow(q.Tokens, room-len(q.Tokens))
	q.lease.Pages = slices.Grow(q.lease.Pages, cache.PagesFor(room))
	step.Batch.Copies = s.cache.Acquire(&q.lease, match, q.known(), step.Batch.Copies)
	q.computed, q.planned = match.Tokens, match.Tokens
	q.open = &graph.Open{Tokens: q.Tokens, Computed: q.computed, Prompt: q.Prompt, Limit: q.limit(),
		Sampling: q.Sampling, Logprobs: q.Logprobs, Top: q.Top}
	if !q.started {
		q.started, q.Cached = true, match.Tokens
		step.Started = append(step.Started, q)
		if s.config.Reuse {
			s.Queried += int64(q.Prompt)
			s.Hits += int64(q.Cached)
		}
	}

	last := len(s.freeSlots) - 1
	q.slot, s.freeSlots = s.freeSlots[last], s.freeSlots[:last]
	s.waiting[0], s.waiting, s.running = nil, s.waiting[1:], append(s.running, q)
	return q
}

// preempt sends the youngest running sequence back to the head of the queue, and returns it.
func (s *Scheduler) preempt() *Seq {
	q := s.running[len(s.running)-1]
	s.vacate(q)
	s.waiting = slices.Insert(s.waiting, 0, q)
	s.Preemptions++
	return q
}

// vacate frees a running sequence's slot and pages. Its steps in flight will be ignored.
func (s *Scheduler) vacate(q *Seq) {
	i := slices.Index(s.running, q)
	s.running = slices.Delete(s.running, i, i+1)
	s.freeSlots = append(s.freeSlots, q.slot)
	s.cache.Release(&q.lease, q.Tokens[:q.computed])
	q.stay++
}
