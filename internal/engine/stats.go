package engine

import (
	"math/bits"
	"time"

	"lathe/internal/graph"
	"lathe/internal/sched"
	"lathe/internal/spec"
)

// Stats holds the engine's gauges and counters. The counters cover the engine's whole life.
type Stats struct {
	// Running and Waiting count requests.
	Running, Waiting int
	// LongestWait is how long the request that has waited longest has been in the queue so far.
	LongestWait time.Duration
	// Pages is the size of the KV cache, and HeldPages is the part of it that a new request could not take.
	Pages, HeldPages int
	sched.Usage
	// DiskBytes is the size of the disk tier, and UsedDiskBytes is the size of its files.
	DiskBytes, UsedDiskBytes int
	// PrefixQueries counts the prompt tokens that were looked up in the prefix cache, and PrefixHits the tokens found.
	PrefixQueries, PrefixHits int64
	// HostHits and DiskHits are the parts of PrefixHits that had to be restored from those tiers.
	HostHits, DiskHits int64
	// Restored counts the tokens whose KV cache came back from host memory or from disk.
	Restored    int64
	Preemptions int64
	// Encoded counts the images that went through the vision tower, and ImageHits those that the encoder cache had.
	Encoded, ImageHits int64
	// Drafts counts the draft tokens that were verified and accepted.
	Drafts spec.Counts
	// Steps is a histogram. Steps[i] counts the steps that computed more than 2^(i-1) tokens and at most 2^i.
	Steps [32]int64
	// StepTokens is the sum of those steps' tokens. Rejected drafts do not count.
	StepTokens int64
	// Paused and SleepLevel are the state of a controller over all engines. An engine leaves them zero.
	Paused     bool
	SleepLevel int
	// Deferred is the part of Waiting that waits for the controller and not for capacity. An engine leaves it zero too.
	Deferred int
}

// Add adds another engine's statistics to s.
func (s *Stats) Add(other Stats) {
	s.Running += other.Running
	s.Waiting += other.Waiting
	s.LongestWait = max(s.LongestWait, other.LongestWait)
	s.Usage.Add(other.Usage)
	s.DiskBytes += other.DiskBytes
	s.UsedDiskBytes += other.UsedDiskBytes
	s.Pages += other.Pages
	s.HeldPages += other.HeldPages
	s.PrefixQueries += other.PrefixQueries
	s.PrefixHits += other.PrefixHits
	s.HostHits += other.HostHits
	s.DiskHits += other.DiskHits
	s.Restored += other.Restored
	s.Preemptions += other.Preemptions
	s.Encoded += other.Encoded
	s.ImageHits += other.ImageHits
	s.Drafts.Add(&other.Drafts)
	for i, n := range other.Steps {
		s.Steps[i] += n
	}
	s.StepTokens += other.StepTokens
}

// Stats returns the engine's statistics as of the last step. Requests that are still in the inbox count as waiting.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	stats := e.stats
	stats.Waiting += len(e.arrivals)
	// The wait is measured now, and not in the loop, so that it keeps growing while a step is stuck.
	if !e.waitingSince.IsZero() {
		stats.LongestWait = time.Since(e.waitingSince)
	}
	return stats
}

// countStep adds a finished step to the histogram, unless the step only copied pages.
func (e *Engine) countStep(b *graph.Batch, result *graph.BatchResult) {
	tokens := 0
	for i := range b.Seqs {
		tokens += b.Seqs[i].Rows - b.Seqs[i].Outputs + len(result.Seqs[i].Accepted)
	}
	if tokens == 0 {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Steps[bits.Len(uint(tokens-1))]++
	e.stats.StepTokens += int64(tokens)
}

// updateStats copies the scheduler's and the chooser's figures to where other goroutines can read them.
func (e *Engine) updateStats() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Running, e.stats.Waiting, e.stats.HeldPages = e.sched.Load()
	e.stats.PrefixQueries = e.sched.Queried
	e.stats.PrefixHits = e.sched.Hits
	e.stats.HostHits = e.sched.HostHits
	e.stats.DiskHits = e.sched.DiskHits
	e.stats.Preemptions = e.sched.Preemptions
	e.stats.Restored = e.sched.Restored
	e.stats.Usage = e.sched.Usage()
	e.stats.DiskBytes, e.stats.UsedDiskBytes = 0, 0
	if disk := e.config.Disk; disk != nil {
		e.stats.DiskBytes, e.stats.UsedDiskBytes = disk.Size(), disk.Used()
	}
	e.waitingSince = e.oldestWaitBegan()
	if e.chooser != nil {
		e.stats.Drafts = e.chooser.Counts
	}
}

// oldestWaitBegan returns the new value of waitingSince. The loop calls it, holding the lock.
func (e *Engine) oldestWaitBegan() time.Time {
	q, since := e.sched.LongestWaiting()
	switch {
	case q != nil && e.streams[q].status.Started.IsZero():
		return e.streams[q].arrived // the time in the inbox counts too
	case q != nil: // it has been preempted
		return e.epoch.Add(time.Duration(since * float64(time.Second)))
	case len(e.arrivals) > 0:
		return e.arrivals[0].arrived
	}
	return time.Time{}
}
