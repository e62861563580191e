package runbatch

import (
	"context"
	"errors"
	"net/http"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"lathe/internal/server/intake"
)

const (
	// retryPause is the longest wait before a request that met a full server is tried again, and the wait after an
	// error that was not the request's fault.
	retryPause = 250 * time.Millisecond
	// maxFailures is how often a request may fail for no fault of its own before its line reports that.
	maxFailures = 3
)

// A dispatcher runs the requests that have no result yet, in the order of their prefixes.
type dispatcher struct {
	input  *input
	output *output
	server Server

	// preparing has a unit for each request that is on its way to an engine's queue. Having few keeps the requests in
	// order, and keeps few bodies in memory.
	preparing *semaphore.Weighted
	spools    spoolPool
	// finished wakes one request that waits for room in the server.
	finished chan struct{}

	mu sync.Mutex
	// active and begun count the calls of the handler, to tell whether a request had the server to itself.
	active, begun int64
}

func newDispatcher(in *input, out *output, spools spoolPool, s Server) *dispatcher {
	preparers := min(max(runtime.NumCPU(), intake.MaxFetchers), intake.MaxParsers)
	return &dispatcher{input: in, output: out, server: s, preparing: semaphore.NewWeighted(int64(preparers)),
		spools: spools, finished: make(chan struct{}, 1)}
}

func (d *dispatcher) run(outer context.Context) error {
	ctx, stop := context.WithCancelCause(outer)
	defer stop(nil)
	var inflight errgroup.Group
	inflight.SetLimit(d.server.MaxInflight)
	err := d.input.byPrefix.each(func(_ []byte, n int64) error {
		if done, err := d.output.has(n); done || err != nil {
			return err
		}
		if err := d.preparing.Acquire(ctx, 1); err != nil {
			return err
		}
		inflight.Go(func() error {
			if err := d.answer(ctx, n); err != nil {
				stop(err)
			}
			return nil
		})
		return nil
	})
	if err != nil {
		stop(err)
	}
	_ = inflight.Wait() // the first error is the context's cause
	return context.Cause(ctx)
}

// answer writes a request's line, unless the run must stop. The caller has acquired a unit of d.preparing for it.
func (d *dispatcher) answer(ctx context.Context, n int64) error {
	queued := sync.OnceFunc(func() { d.preparing.Release(1) })
	defer queued()
	for failures := 0; ctx.Err() == nil; {
		final, status, err := d.attempt(ctx, n, queued, failures+1 == maxFailures)
		if final || err != nil {
			select {
			case d.finished <- struct{}{}:
			default:
			}
			return err
		}

		// A request that is refused keeps its unit of d.preparing, so a full server holds back the later requests.
		wake := d.finished
		if status != http.StatusTooManyRequests {
			failures++
			wake = nil
		}
		select {
		case <-wake:
		case <-time.After(retryPause):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// attempt runs a request once. It writes the result if that is final, which the server's load never makes it.
func (d *dispatcher) attempt(ctx context.Context, n int64, queued func(), lastTry bool) (
	final bool, status int, _ error) {
	r, lineNumber, err := d.input.read(n)
	if err != nil {
		return false, 0, err
	}
	if r.problem != nil {
		return true, r.problem.Status, d.output.add(n, refusal(r, lineNumber, r.problem))
	}

	c := newCall(ctx, r, lineNumber, d.spools, queued)
	defer c.body.close()
	alone := d.serve(c)
	if ctx.Err() != nil {
		return false, 0, context.Cause(ctx) // the reply may be partial, or an error that says only this
	}
	if c.body.err != nil {
		return false, 0, c.body.err
	}
	answer := c.result()
	switch {
	case answer.status == http.StatusTooManyRequests && !alone:
		return false, answer.status, nil
	case answer.status >= http.StatusInternalServerError:
		if !healthy(ctx, d.server.Handler) {
			return false, answer.status, errEngine
		}
		if !lastTry {
			return false, answer.status, nil
		}
	}
	return true, answer.status, d.output.add(n, answer)
}

var errEngine = errors.New("the engine has failed")

// serve runs a call, and reports whether no other call ran at the same time.
func (d *dispatcher) serve(c *call) (alone bool) {
	d.mu.Lock()
	alone = d.active == 0
	d.active++
	d.begun++
	begun := d.begun
	d.mu.Unlock()

	c.run(d.server.Handler)

	d.mu.Lock()
	defer d.mu.Unlock()
	d.active--
	return alone && d.begun == begun
}
