package control

import (
	"container/list"
	"context"
	"sync"
	"time"

	"lathe/internal/engine"
)

// A gate lets requests into the engines, holds them back, or refuses them.
type gate struct {
	// isOverfull reports whether it would be too many to hold some number of requests.
	isOverfull func(held int) bool

	heldMu sync.Mutex
	held   list.List // the time at which each held request arrived, oldest first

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
	var place *list.Element // the request keeps it from one control call to the next
	defer func() { g.release(place) }()
	for {
		g.mu.RLock()
		if !g.shut {
			return g.mu.RUnlock, nil
		}
		err, changed := g.refusal, g.changed
		g.mu.RUnlock()
		if err == nil && place == nil {
			place, err = g.takePlace()
		}
		if err != nil {
			return nil, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (g *gate) takePlace() (*list.Element, error) {
	g.heldMu.Lock()
	defer g.heldMu.Unlock()
	if g.isOverfull(g.held.Len() + 1) {
		return nil, engine.ErrBusy
	}
	return g.held.PushBack(time.Now()), nil
}

// release gives up a place, which may be nil.
func (g *gate) release(place *list.Element) {
	if place == nil {
		return
	}
	g.heldMu.Lock()
	defer g.heldMu.Unlock()
	g.held.Remove(place)
}

// Held returns the number of requests that wait in Enter, and how long the first of them has waited.
func (c *Controller) Held() (requests int, longestWait time.Duration) {
	g := c.gate
	g.heldMu.Lock()
	defer g.heldMu.Unlock()
	if first := g.held.Front(); first != nil {
		longestWait = time.Since(first.Value.(time.Time))
	}
	return g.held.Len(), longestWait
}
