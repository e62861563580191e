package engine

import (
	"context"
	"fmt"
	"iter"
	"time"
)

// Submit validates a request and queues it. The iterator yields updates until one has Finish set, or until it yields an
// error. Cancelling ctx, or leaving the iteration early, cancels the request.
func (e *Engine) Submit(ctx context.Context, r Request) (iter.Seq2[Update, error], error) {
	if err := r.check(&e.config); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	s := newStream(r, e.config.Program.Vocab())
	if e.chooser != nil {
		s.seq.Speculation = e.chooser.NewSequence(r.Prompt, len(r.Prompt)+r.MaxTokens, r.Salt)
	}
	if r.Guide != nil {
		r.Guide.Start(ctx, e.wake)
	}
	if r.MaxTokens == 0 && s.promptScoresLeft == 0 {
		// There is nothing to compute, so the request finishes without reaching the loop.
		s.status = Update{Finish: FinishLength, Started: time.Now()}
	} else if err := e.postArrival(s); err != nil {
		return nil, err
	}

	cancel := func() { e.postCancellation(s) }
	stopWatchingContext := context.AfterFunc(ctx, cancel)
	return func(yield func(Update, error) bool) {
		for {
			u, err := s.next(ctx)
			if !yield(u, err) || err != nil || u.Finish != Unfinished {
				break
			}
		}
		// Cancelling a request that has already ended does nothing.
		if stopWatchingContext() {
			cancel()
		}
	}, nil
}

// postArrival puts a new request in the inbox, unless the engine is stopped, hung or full.
func (e *Engine) postArrival(s *stream) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.errLocked(); err != nil {
		return err
	}
	requests := e.stats.Running + e.stats.Waiting + len(e.arrivals)
	if e.config.MaxRequests > 0 && requests >= e.config.MaxRequests {
		return ErrBusy
	}
	s.hung = e.watchdog.alarm
	s.arrived = time.Now()
	if e.waitingSince.IsZero() {
		e.waitingSince = s.arrived
	}
	e.arrivals = append(e.arrivals, s)
	e.wake()
	return nil
}

func (e *Engine) postCancellation(s *stream) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.err != nil {
		return // a stopped engine has nothing left to cancel
	}
	e.cancelled = append(e.cancelled, s)
	e.wake()
}

// readInbox passes the new requests and the cancellations to the scheduler.
func (e *Engine) readInbox() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.arrivals {
		e.streams[s.seq] = s
		e.sched.Add(s.seq, e.now())
	}
	for _, s := range e.cancelled {
		if e.streams[s.seq] != nil {
			e.sched.Cancel(s.seq)
			e.forget(s)
		}
	}
	// The arrivals must keep counting against MaxRequests until the next updateStats.
	e.stats.Waiting += len(e.arrivals)
	e.arrivals = nil
	e.cancelled = nil
}

// forget drops a sequence that has ended. The reader may keep the stream for much longer, and must not keep the
// sequence alive, because the sequence's copy of the prompt and its n-gram index can take megabytes.
func (e *Engine) forget(s *stream) {
	delete(e.streams, s.seq)
	s.seq = nil
}
