// Package control lets a trainer pause the engines, put them to sleep, and replace their weights. It owns the state
// that those calls change, and the gate through which requests reach the engines. It knows nothing of HTTP, devices or
// files.
//
// These always hold:
//   - Control calls run one at a time. State never waits for them.
//   - All choices of a request enter the engines under the same weights, and end before those weights are replaced.
//   - After any call, even one that has failed, the server either serves whole weights under their own identity, or is
//     asleep and can be woken.
package control

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"lathe/internal/engine"
)

// Engines are all the data-parallel engines of a server. Their methods do what those of engine.Engine do.
type Engines interface {
	Stats() engine.Stats
	Err() error
	SetPaused(paused bool) error
	Abort() error
	ClearCache() error
	// Unload also frees the devices' memory and the host tier.
	Unload() error
}

// Weights are a checkpoint's weights that have passed their checks. They do not depend on its folder any more.
type Weights interface {
	// Load puts the weights on the devices of unloaded engines. After an error, the engines are still unloaded.
	Load(ctx context.Context) error
	// Announce makes the weights' identity the server's.
	Announce()
	// ReadNext checks and reads the weights in a folder, which must have the same shape. An empty name means the folder
	// that these weights came from.
	ReadNext(ctx context.Context, folder string) (Weights, error)
	Close()
}

// Mode says what a pause does with requests.
type Mode string

// The modes are vLLM's.
const (
	Abort Mode = "abort" // end the open requests, and refuse new ones
	Wait  Mode = "wait"  // let the open requests finish, and refuse new ones
	Keep  Mode = "keep"  // freeze the open requests, and queue new ones
)

// State says whether the server generates. The zero value means that it does.
type State struct {
	// Pause is the mode of the pause, or empty. A sleeping server is also paused.
	Pause Mode
	// Level is 1 or 2 while the devices' memory is free, and otherwise 0.
	Level int
	// woken has the tags that have been woken since the server fell asleep.
	woken Tags
}

// Paused reports whether generation is paused.
func (s State) Paused() bool { return s.Pause != "" }

// Asleep reports whether the devices' memory is free.
func (s State) Asleep() bool { return s.Level > 0 }

// ErrAsleep refuses a call that cannot be served while the server sleeps.
var ErrAsleep = errors.New("the server is asleep; call /wake_up first")

// A Controller serves the control calls of one model. It is safe for concurrent use.
type Controller struct {
	engines Engines
	log     *slog.Logger
	gate    *gate
	// life ends when the server begins to shut down.
	life context.Context
	end  context.CancelFunc

	// turn has a value during a control call. Only that call writes state, or uses weights.
	turn    chan struct{}
	state   atomic.Pointer[State]
	weights Weights
	// aborts counts the calls with the mode Abort that wait for their turn.
	aborts atomic.Int32
}

// New returns the controller of engines that are serving some weights, which it will close. maxRequests bounds the
// requests at the gate and in the engines together, unless it is zero. ctx ends when the server begins to shut down.
func New(ctx context.Context, engines Engines, weights Weights, maxRequests int, log *slog.Logger) *Controller {
	c := &Controller{engines: engines, weights: weights, log: log, turn: make(chan struct{}, 1)}
	c.gate = newGate(func(held int) bool { return maxRequests > 0 && held+c.requests() > maxRequests })
	c.life, c.end = context.WithCancel(ctx)
	c.state.Store(&State{})
	context.AfterFunc(c.life, c.shutDown)
	return c
}

// State returns the state as of the last change.
func (c *Controller) State() State { return *c.state.Load() }

// shutDown ends the requests that would otherwise wait, until the shutdown's time is up, for a call that cannot come.
func (c *Controller) shutDown() {
	c.turn <- struct{}{}
	defer c.endTurn()
	if !c.State().Paused() {
		return
	}
	c.gate.refuse(engine.ErrStopped)
	if c.State().Pause == Keep {
		_ = c.engines.Abort() // an engine that has stopped has ended its requests itself
	}
}

// Close interrupts any call, waits for it, and closes the weights.
func (c *Controller) Close() {
	c.end()
	c.turn <- struct{}{}
	defer c.endTurn()
	c.weights.Close()
}

// run waits for its turn, and then makes a call, whose context also ends when the server begins to shut down.
func (c *Controller) run(ctx context.Context, mode Mode, call func(ctx context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(engine.ErrStopped) })()
	if mode == Abort {
		c.aborts.Add(1)
		defer c.aborts.Add(-1)
	}
	select {
	case c.turn <- struct{}{}:
		defer c.endTurn()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if c.life.Err() != nil {
		return engine.ErrStopped
	}
	if err := c.engines.Err(); err != nil {
		return err
	}
	return call(ctx)
}

func (c *Controller) endTurn() { <-c.turn }

// setState also sets the gate as the state demands.
func (c *Controller) setState(s State) {
	c.state.Store(&s)
	switch {
	case !s.Paused():
		c.gate.open()
	case s.Pause == Keep:
		c.gate.hold()
	case s.Asleep():
		c.gate.refuse(fmt.Errorf("%w, because the server is asleep; try again after /wake_up", engine.ErrPaused))
	default:
		c.gate.refuse(fmt.Errorf("%w; try again after /resume", engine.ErrPaused))
	}
}

// requests returns the number of requests in the engines.
func (c *Controller) requests() int {
	stats := c.engines.Stats()
	return stats.Running + stats.Waiting
}

// drain runs the engines until they have no requests. The gate must be shut. A call with the mode Abort does not wait
// behind a drain, but cuts it short.
func (c *Controller) drain(ctx context.Context) error {
	const pollInterval = 2 * time.Millisecond
	err := c.engines.SetPaused(false)
	for err == nil && c.requests() > 0 {
		if c.aborts.Load() > 0 {
			return c.engines.Abort()
		}
		select {
		case <-time.After(pollInterval):
			err = c.engines.Err()
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	return err
}
