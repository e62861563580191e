package cpu

import (
	"sync"
	"sync/atomic"
	"time"
)

// spinTime is how long an idle thread polls before it sleeps: enough to last from one decode step
// to the next, since a core that went idle is slow to come back.
const spinTime = 3 * time.Millisecond

// A job is work in independent tasks.
type job interface {
	run(w *worker, task int)
}

// pool runs one job at a time on all threads, the caller's included. Threads claim tasks as they
// go, and a job ends when its tasks do, so a thread that lost its core to another program delays
// the job by one task at most.
type pool struct {
	job       job
	tasks     int
	unclaimed atomic.Int64
	_         [64]byte // keeps the counters on separate cache lines
	pending   atomic.Int64
	closed    atomic.Bool

	workers []*worker // the first is the caller's
	threads sync.WaitGroup
}

func newPool(workers []*worker) *pool {
	p := &pool{workers: workers}
	for _, w := range workers {
		w.wake = make(chan struct{}, 1)
	}
	for _, w := range workers[1:] {
		p.threads.Go(func() {
			for !p.closed.Load() {
				w.await(func() bool { return p.unclaimed.Load() > 0 || p.closed.Load() })
				p.drain(w)
			}
		})
	}
	return p
}

func (p *pool) run(j job, tasks int) {
	caller := p.workers[0]
	if tasks == 1 {
		j.run(caller, 0)
		return
	}
	p.job, p.tasks = j, tasks
	p.pending.Store(int64(tasks))
	p.unclaimed.Store(int64(tasks))
	p.wake()
	p.drain(caller)
	caller.await(func() bool { return p.pending.Load() == 0 })
}

// drain runs tasks until none is unclaimed. Only the holder of a task may read p.job and p.tasks.
func (p *pool) drain(w *worker) {
	var done int64
	for left := p.unclaimed.Add(-1); left >= 0; left = p.unclaimed.Add(-1) {
		p.job.run(w, p.tasks-1-int(left))
		done++
	}
	if done > 0 && p.pending.Add(-done) == 0 {
		p.workers[0].notify()
	}
}

func (p *pool) wake() {
	for _, w := range p.workers[1:] {
		w.notify()
	}
}

func (p *pool) close() {
	p.closed.Store(true)
	p.wake()
	p.threads.Wait()
}

// sleeper lets one thread wait for a condition that others bring about.
type sleeper struct {
	asleep atomic.Bool
	wake   chan struct{}
}

func (s *sleeper) await(ready func() bool) {
	for start := time.Now(); time.Since(start) < spinTime; yieldCore() {
		for range 4096 {
			if ready() {
				return
			}
		}
	}
	s.asleep.Store(true)
	for !ready() {
		<-s.wake
	}
	s.asleep.Store(false)
}

// notify must follow any change that may make the sleeper's condition true.
func (s *sleeper) notify() {
	if s.asleep.Load() {
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}
