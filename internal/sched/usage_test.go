package sched

import (
	"math"
	"math/rand/v2"
	"testing"

	"lathe/internal/graph"
	"lathe/internal/kvcache"
)

func TestUsageFollowsAHeldContext(t *testing.T) {
	r := newRig(t, roomy, 1)
	r.workflows.gaps.hold[0], r.workflows.gaps.hold[1], r.workflows.gaps.nextEstimate = 10, 10, math.Inf(1)
	expect := func(when string, want Usage) {
		t.Helper()
		if got := r.Usage(); got != want {
			t.Errorf("%s, the usage is %+v, want %+v", when, got, want)
		}
	}
	first := r.add(&Seq{Tokens: randomTokens(1, 160), MaxNew: 1})
	r.drain()
	expect("between turns", Usage{HeldContexts: 1, PinnedPages: 10, FilledPages: 10})
	r.add(&Seq{Tokens: append(first.Tokens, randomTokens(2, 31)...), MaxNew: 1})
	expect("while the next turn waits", Usage{PinnedPages: 10, FilledPages: 10})
	r.drain()
	expect("after that turn", Usage{HeldContexts: 1, PinnedPages: 12, FilledPages: 12})
	r.clock += 11
	r.tick()
	expect("once the hold has expired", Usage{FilledPages: 12})
}

func TestAPreemptedSequenceWaitsFromItsPreemption(t *testing.T) {
	r := newRig(t, roomy, 1)
	q := r.add(&Seq{Tokens: randomTokens(1, 5), MaxNew: 100})
	r.tick()
	r.tick()
	r.preempt()
	if got, since := r.LongestWaiting(); got != q || since == 0 || since != r.now {
		t.Errorf("at %v, the longest wait began at %v", r.now, since)
	}
}

func TestHitsAreCountedByTier(t *testing.T) {
	c := roomy
	c.Limits.Pages = 12
	c.Limits.HostPages = 40
	disk := &fakeDisk{rng: rand.New(rand.NewPCG(1, 2)), sound: true, pages: map[kvcache.Key][graph.PageTokens]cell{}}
	c.Disk = disk
	var r *rig
	restart := func() {
		r = newRig(t, c, 1)
		disk.device = r.device
	}
	ask := func(prompt uint64, device, host, fromDisk int64) {
		t.Helper()
		r.Counts = Counts{}
		r.add(&Seq{Tokens: randomTokens(prompt, 177), MaxNew: 1})
		r.drain()
		if r.Hits != device+host+fromDisk || r.HostHits != host || r.DiskHits != fromDisk {
			t.Errorf("the counts are %+v, want hits of %d, %d and %d", r.Counts, device, host, fromDisk)
		}
	}
	restart()
	ask(1, 0, 0, 0)
	restart()
	ask(1, 0, 0, 176)
	ask(1, 176, 0, 0)
	ask(2, 0, 0, 0)
	// These pages once came from the disk, but the host has kept them since.
	ask(1, 0, 176, 0)
	if u := r.Usage(); u.FilledHostPages != 22 || u.HostPages != 40 {
		t.Errorf("the usage is %+v", u)
	}
}
