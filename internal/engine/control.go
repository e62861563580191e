package engine

import (
	"context"
	"errors"
	"maps"
	"slices"

	"lathe/internal/backend"
	"lathe/internal/sched"
)

// This file has the control calls. The step loop runs each of them while no step is in flight. Their caller makes one
// at a time, and keeps Submit from being called during ClearCache, and from Unload until Load has returned.

// ErrDiskBusy says that ClearCache has cleared nothing.
var ErrDiskBusy = errors.New("the disk cache is still writing pages; try again")

// A command is a control call on its way to the loop. An error from run means that the device has failed.
type command struct {
	run  func() error
	done chan struct{}
}

// call has the loop call run, and waits for that.
func (e *Engine) call(run func() error) error {
	c := command{run, make(chan struct{})}
	select {
	case e.commands <- c:
		e.wake()
	case <-e.stopped:
	}
	select {
	case <-c.done:
		return nil
	case <-e.stopped:
		return e.Err()
	}
}

func (e *Engine) obey(c command) error {
	e.readInbox()
	if err := e.finishSteps(); err != nil {
		return err
	}
	if err := c.run(); err != nil {
		return err
	}
	e.updateStats()
	close(c.done)
	return nil
}

// finishSteps waits for all the steps in flight.
func (e *Engine) finishSteps() error {
	e.watchdog.beginWork()
	defer e.watchdog.endWork()
	for e.inFlight > 0 {
		if err := e.finishStep(); err != nil {
			return err
		}
		e.watchdog.progress()
	}
	return nil
}

// rest is the loop's turn while it is paused. Clients can still cancel their requests.
func (e *Engine) rest(ctx context.Context) {
	e.readInbox()
	e.updateStats()
	select {
	case <-e.wakeUp:
	case <-ctx.Done():
	}
}

// SetPaused stops or restarts the steps. The requests of a paused engine keep their places and their KV cache.
func (e *Engine) SetPaused(paused bool) error {
	return e.call(func() error {
		e.paused = paused
		return nil
	})
}

// Abort ends every request with FinishAbort.
func (e *Engine) Abort() error {
	return e.call(func() error {
		for q, s := range e.streams {
			e.sched.Cancel(q)
			s.send(nil, FinishAbort, nil)
			e.forget(s)
		}
		return nil
	})
}

// ClearCache empties the prefix cache on the device and in the host tier, the encoder cache, and the history of the
// suffix drafter. Unfinished requests compute their tokens again.
func (e *Engine) ClearCache() error {
	var flushed bool
	err := e.call(func() (err error) {
		kept := e.withdrawAll()
		// A read or write in progress uses a host page, which a new scheduler would take for free.
		flushed, err = e.flush()
		if flushed {
			e.reattach(e.executor)
		}
		e.readmit(kept)
		return err
	})
	if err == nil && !flushed {
		return ErrDiskBusy
	}
	return err
}

// Unload pauses the engine, and ends its use of the executor, the vision tower and the disk tier. The caller can then
// close those. Unfinished requests wait for Load.
func (e *Engine) Unload() error {
	return e.call(func() error {
		kept := e.withdrawAll()
		_, err := e.flush()
		e.paused = true
		e.config.Disk = nil
		e.config.Vision = nil
		e.config.Limits.HostPages = 0
		e.reattach(absent{statePages: e.executor.StatePages()})
		e.readmit(kept)
		return err
	})
}

// absent stands in for the executor between Unload and Load, when the scheduler only holds the queue.
type absent struct {
	backend.Executor
	statePages int
}

func (absent) Depth() int        { return 0 }
func (a absent) StatePages() int { return a.statePages }

// Load gives an unloaded engine a new executor, and leaves the engine paused. c may differ from the engine's first
// configuration only in the program's weights and drafter, the vision tower and the tiers.
func (e *Engine) Load(executor backend.Executor, c Config) error {
	return e.call(func() error {
		kept := e.withdrawAll()
		e.config.Program = c.Program
		e.config.Speculation = c.Speculation
		e.config.Vision = c.Vision
		e.config.Limits = c.Limits
		e.config.Disk = c.Disk
		e.config.Experts = c.Experts
		e.reattach(executor)
		e.readmit(kept)
		return nil
	})
}

// reattach is attach for an engine that has run before, whose counters go on.
func (e *Engine) reattach(executor backend.Executor) {
	if e.images != nil {
		e.images.dropJob()
	}
	e.images = nil
	e.drafterLoader = nil
	oldScheduler, oldChooser := e.sched, e.chooser
	e.attach(executor)
	e.sched.Counts = oldScheduler.Counts
	if oldChooser != nil && e.chooser != nil {
		e.chooser.Counts = oldChooser.Counts
	}
}

// withdrawAll takes every request out of the scheduler, and returns them in the order of their arrival.
func (e *Engine) withdrawAll() (kept []*stream) {
	for _, q := range slices.SortedFunc(maps.Keys(e.streams), sched.CompareArrivals) {
		s := e.streams[q]
		s.seq = e.sched.Withdraw(q)
		kept = append(kept, s)
	}
	clear(e.streams)
	return kept
}

func (e *Engine) readmit(kept []*stream) {
	for _, s := range kept {
		q := s.seq
		if e.chooser != nil {
			q.Speculation = e.chooser.NewSequence(q.Tokens[:q.PromptLen], q.PromptLen+q.MaxNew, q.Salt)
		}
		e.streams[q] = s
		e.sched.Readmit(q, e.now())
	}
}
