package sched

import (
	"iter"

	"lathe/internal/graph"
	"lathe/internal/kvcache"
)

const (
	// readAhead is how many pages of one context the disk is asked for at once.
	readAhead = 32
	// diskWaitSeconds is how long a sequence waits for its next page from the disk before it computes the rest.
	diskWaitSeconds = 2
	// maxRestores is how many times a sequence may restore the whole of its context and snapshot before it opens.
	maxRestores = 2
)

// A restoration copies pages from the host tier to the device, in one step. They hold either tokens[from:to] of a
// context or of a snapshot, or the window pages with some numbers.
type restoration struct {
	lease       kvcache.Lease
	tokens      []int32
	from, to    int
	snapshot    bool
	windowPages []int
	diskPages   int     // how many of the pages came from the disk
	deadline    float64 // when to stop waiting for the disk, or zero
}

func (r *restoration) inFlight() bool { return r.to > 0 || len(r.windowPages) > 0 }

// restore restores the pages that follow a sequence's cached prefix, and then its latest snapshot or window, wherever
// that is quicker than computing them. It reports whether the sequence should wait for them.
func (s *Scheduler) restore(step *Step, q *Seq) (wait bool) {
	// Running sequences may take the restored pages away again. The sequence then computes the rest, or it might never
	// start.
	if q.restoredPages > maxRestores*(s.config.Groups.Pages(q.known())+s.config.StatePages+1) {
		return false
	}
	q.restoring.snapshot = false
	if s.restoreContext(step, q, q.Salt, s.mainTokens(q.reusable()), graph.PageTokens) {
		return true
	}
	if s.windowed() {
		return s.restoreWindow(step, q)
	}
	return s.recurrent() && s.restoreSnapshot(step, q)
}

func (s *Scheduler) restoreSnapshot(step *Step, q *Seq) (wait bool) {
	snapshot := s.match(q, anywhere).snapshot
	rowsSaved := snapshot.Tokens - s.match(q, onDevice).reusable
	if rowsSaved <= 0 {
		return false
	}
	q.restoring.snapshot = true
	return s.restoreContext(step, q, snapshot.Salt, s.cache.SnapshotTokens(snapshot), rowsSaved/s.config.StatePages+1)
}

// restoreContext restores one path of the radix tree, of which each page saves computing rowsPerPage rows. It loads the
// pages that are on the host, up to the first that is not, and asks the disk for the following ones.
func (s *Scheduler) restoreContext(step *Step, q *Seq, salt string, tokens []int32, rowsPerPage int) (wait bool) {
	cached := s.cache.Match(salt, tokens).Whole()
	r := &q.restoring
	notOnHost := 0
	for key, location := range s.pagesWorthRestoring(cached, tokens, rowsPerPage) {
		if location == kvcache.OnHost && notOnHost == 0 {
			wait = !s.tiers.CanLoad()
			if wait || !s.loadPage(r, cached, tokens, key) {
				break
			}
			continue
		}
		if location == kvcache.OnDisk {
			s.tiers.Fetch(key)
		}
		notOnHost++
		if notOnHost == readAhead {
			break
		}
	}
	return s.awaitRestore(step, q, wait, notOnHost)
}

// awaitRestore adds a sequence's restoration to the step, and reports whether the sequence should wait. It waits for
// the pages that are being loaded, for the next step's copy budget if this one's is used up, or for the disk.
func (s *Scheduler) awaitRestore(step *Step, q *Seq, budgetUsedUp bool, notOnHost int) (wait bool) {
	r := &q.restoring
	if r.inFlight() {
		q.lastStep = s.steps
		step.restoring = append(step.restoring, q.ref())
		return true
	}
	if len(r.lease.Pages) > 0 {
		s.finishRestore(q) // the lease was taken, but no page could be loaded
	}
	return budgetUsedUp || notOnHost > 0 && s.awaitDisk(r)
}

// pagesWorthRestoring yields the pages that follow a match, for as long as the tiers have them and restoring is quicker
// than computing.
func (s *Scheduler) pagesWorthRestoring(
	cached kvcache.Match, tokens []int32, rowsPerPage int,
) iter.Seq2[kvcache.Key, kvcache.Location] {
	return func(yield func(kvcache.Key, kvcache.Location) bool) {
		key := s.cache.KeyAt(cached)
		for at := cached.Tokens; at+graph.PageTokens <= len(tokens); at += graph.PageTokens {
			key = s.cache.NextKey(key, tokens[at:])
			location := s.tiers.Find(key)
			if !s.worthRestoring(location, s.units(at, rowsPerPage)) || !yield(key, location) {
				return
			}
		}
	}
}

// worthRestoring reports whether a page can be restored sooner than some units of work can be computed.
func (s *Scheduler) worthRestoring(location kvcache.Location, units float64) bool {
	if location == kvcache.Nowhere {
		return false
	}
	seconds := s.config.PageCopySeconds
	if location == kvcache.OnDisk {
		seconds += s.config.Disk.ReadSeconds()
	}
	return s.pace.unitSeconds == 0 || seconds <= s.pace.unitSeconds*units
}

// loadPage extends a restoration by a page that is on the host, if the device has room for it.
func (s *Scheduler) loadPage(r *restoration, cached kvcache.Match, tokens []int32, key kvcache.Key) bool {
	if !r.inFlight() {
		if cached.Cost(cached.Tokens+graph.PageTokens) > s.cache.Available() {
			return false
		}
		s.cache.Acquire(&r.lease, cached, nil)
		r.tokens = tokens
		r.from = cached.Tokens
	}
	if !s.loadNextPage(r, key) {
		return false
	}
	r.to = len(r.lease.Pages) * graph.PageTokens
	return true
}

// loadNextPage adds a page to a restoration's lease, and has the step fill it from the host.
func (s *Scheduler) loadNextPage(r *restoration, key kvcache.Key) bool {
	last := len(r.lease.Pages)
	if !s.cache.Grow(&r.lease, (last+1)*graph.PageTokens) {
		return false
	}
	// Growing may offload an evicted page, and that may overwrite this very page on the host.
	if s.tiers.Find(key) != kvcache.OnHost {
		return false
	}
	if s.tiers.Load(key, r.lease.Pages[last]) {
		r.diskPages++
	}
	return true
}

// awaitDisk reports whether to go on waiting for the disk. Each wait has a deadline, because a disk that has stalled
// gives no measure of its speed.
func (s *Scheduler) awaitDisk(r *restoration) bool {
	if r.deadline == 0 {
		r.deadline = s.now + diskWaitSeconds
	}
	if s.now >= r.deadline {
		return false
	}
	s.diskDeadline = min(s.diskDeadline, r.deadline)
	return true
}

// finishRestore puts the pages that a sequence has restored in the prefix cache, and extends its pin over them.
func (s *Scheduler) finishRestore(q *Seq) {
	r := &q.restoring
	if pages := len(r.windowPages); pages > 0 {
		q.restoredPages += pages
		s.cache.StoreWindowPages(&r.lease, &q.chain, r.windowPages)
		if s.config.Groups.WindowOnly { // otherwise the main table's pages count the tokens
			s.countRestored(q, pages*graph.PageTokens)
		}
	} else {
		s.storeRestoredContext(q)
	}

	p := s.match(q, anywhere)
	snapshot, _ := s.cache.FindSnapshot(p.snapshot)
	s.cache.TouchOnDisk(snapshot)
	s.cache.TouchWindowOnDisk(&q.chain, p.window)
	s.cache.TouchOnDisk(p.Match)
	s.pinPrefix(q, p)
	s.cache.Release(&r.lease, s.useWanted())
	s.listPin(&q.pin)
	*r = restoration{}
}

func (s *Scheduler) storeRestoredContext(q *Seq) {
	r := &q.restoring
	end := max(r.from, r.to)
	q.restoredPages += max(1, (end-r.from)/graph.PageTokens)
	s.cache.ConvertToPin(&r.lease, r.tokens[:end])
	if !r.snapshot {
		s.countRestored(q, end-r.from)
		s.cache.DiscoverSnapshots(&r.lease, r.tokens, r.from)
	}
}

// abandonRestore frees the pages that were being restored for a sequence that leaves its slot.
func (s *Scheduler) abandonRestore(q *Seq, use kvcache.Use) {
	r := &q.restoring
	s.cache.KeepPublished(&r.lease)
	s.cache.Release(&r.lease, use)
}
