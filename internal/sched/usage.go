package sched

import "lathe/internal/graph"

// Usage says what the KV cache holds.
type Usage struct {
	// HeldContexts counts the conversations whose contexts are held between their turns.
	HeldContexts int
	// PinnedPages counts the pages that no running sequence uses, and that a pin keeps from eviction.
	PinnedPages int
	// FilledPages counts the device's pages that are in use or in the prefix cache.
	FilledPages int
	// HostPages is the size of the host tier, and FilledHostPages is how much of it holds offloaded pages.
	HostPages, FilledHostPages int
}

// Add adds another scheduler's usage to u.
func (u *Usage) Add(other Usage) {
	u.HeldContexts += other.HeldContexts
	u.PinnedPages += other.PinnedPages
	u.FilledPages += other.FilledPages
	u.HostPages += other.HostPages
	u.FilledHostPages += other.FilledHostPages
}

// Usage takes constant time, so it can be called in every step.
func (s *Scheduler) Usage() Usage {
	u := Usage{HeldContexts: s.pins.contexts, PinnedPages: s.cache.Pinned(), FilledPages: s.cache.Filled()}
	if s.tiers != nil {
		u.FilledHostPages, u.HostPages = s.tiers.HostUsage()
	}
	return u
}

// LongestWaiting returns the sequence that has been in the queue longest, and when it entered. It returns nil if the
// queue is empty.
func (s *Scheduler) LongestWaiting() (q *Seq, since float64) {
	if s.waiting.Len() == 0 {
		return nil, 0
	}
	q = s.waiting.byAge.Front().Value.(*Seq)
	return q, q.queuePos.since
}

// countRestored counts the tokens of a sequence's restoration that has finished.
func (s *Scheduler) countRestored(q *Seq, tokens int) {
	s.Restored += int64(tokens)
	q.restoredTokens += tokens
	q.diskTokens += min(tokens, q.restoring.diskPages*graph.PageTokens)
}

// countHits counts the lookup of a sequence that has opened for the first time. The sequence may reuse fewer tokens
// than it has restored, because pages can be taken away again before it opens.
func (s *Scheduler) countHits(q *Seq) {
	s.Queried += int64(q.PromptLen)
	s.Hits += int64(q.CachedTokens)
	restored := min(q.restoredTokens, q.CachedTokens)
	fromDisk := min(q.diskTokens, restored)
	s.HostHits += int64(restored - fromDisk)
	s.DiskHits += int64(fromDisk)
}
