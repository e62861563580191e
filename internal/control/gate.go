package control

import (
	"context"
	"sync"
	"sync/atomic"

	"lathe/internal/engine"
)

// A gate lets requests into the engines, holds them back, or refuses them.
type gate struct {
	// isOverfull reports whether it would be too many to hold some number of requests.
	isOverfull func(held int) bool
	held       atomic.Int64

	// A request has mu read-locked while it submits its choices, so the gate shuts only between requests.
	mu      sync.RWMutex
	shut    bool
	refusal error         // nil if a shut gate holds requests
	changed chan struct{} // is closed and replaced at each change
}

func newGate(isOverfull func(held int) bool) *gate {
	return &gate{isOverfull: isOverfull, changed: make(chan struct{})}
}

func (g *gate) open()            { g.set(false, nil) }
func (g *gate) hold()            { g.set(true, nil) }
func (g *gate) refuse(err error) { g.set(true, err) }

func (g *gate) set(shut bool, refusal error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.shut = shut
	g.refusal = refusal
	close(g.changed)
	g.changed = make(chan struct{})
}

// Enter waits until a request may be submitted. The caller then submits all the request's choices, and calls leave.
func (c *Controller) Enter(ctx context.Context) (leave func(), _ error) {
	g := c.gate
	for {
		g.mu.RLock()
		if !g.shut {
			return g.mu.RUnlock, nil
		}
		err, changed := g.refusal, g.changed
		g.mu.RUnlock()
		if err == nil {
			err = g.await(ctx, changed)
		}
		if err != nil {
			return nil, err
		}
	}
}

func (g *gate) await(ctx context.Context, changed <-chan struct{}) error {
	held := g.held.Add(1)
	defer g.held.Add(-1)
	if g.isOverfull(int(held)) {
		return engine.ErrBusy
	}
	select {
	case <-changed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Held returns the number of requests that wait in Enter.
func (c *Controller) Held() int { return int(c.gate.held.Load()) }
