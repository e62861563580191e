package sched

import (
	"cmp"

	"lathe/internal/kvcache"
)

// CompareArrivals orders sequences by when they were added.
func CompareArrivals(a, b *Seq) int { return cmp.Compare(a.order.serial, b.order.serial) }

// Withdraw cancels an unfinished sequence, and returns a copy with which any scheduler of the same model can go on. To
// that scheduler's Readmit, the copy is like a preempted sequence: its tokens are computed again, and none is reported
// twice.
func (s *Scheduler) Withdraw(q *Seq) *Seq {
	next := *q
	s.Cancel(q)
	next.cacheTokens = nil
	next.residency = residency{}
	next.flow = nil
	next.pin = pin{}
	next.queuePos = queuePos{}
	next.chain = kvcache.Chain{}
	next.resumePoints = nil
	next.retained = nil
	return &next
}
