package control

import (
	"context"
	"errors"
)

// Pause stops generation, and returns once the devices are idle. If ctx ends while open requests are being waited for,
// the server stays paused, and those requests still finish.
func (c *Controller) Pause(ctx context.Context, mode Mode, clearCache bool) error {
	return c.run(ctx, mode, func(ctx context.Context) error {
		if err := c.pause(ctx, mode); err != nil || !clearCache || c.State().Asleep() {
			return err
		}
		return c.engines.ClearCache()
	})
}

func (c *Controller) pause(ctx context.Context, mode Mode) error {
	s := c.State()
	if mode == Wait && s.Asleep() && c.requests() > 0 {
		return ErrAsleep // the requests that were kept cannot finish
	}
	s.Pause = mode
	c.setState(s)
	if mode == Wait && !s.Asleep() {
		if err := c.drain(ctx); err != nil {
			return err
		}
	}
	if err := c.engines.SetPaused(true); err != nil {
		return err
	}
	c.log.Info("paused", "mode", mode, "kept_requests", c.keptBy(mode))
	if mode == Abort {
		return c.engines.Abort()
	}
	return nil
}

func (c *Controller) keptBy(mode Mode) int {
	if mode != Keep {
		return 0
	}
	return c.requests()
}

// Resume ends a pause.
func (c *Controller) Resume(ctx context.Context) error {
	return c.run(ctx, "", func(context.Context) error {
		if c.State().Asleep() {
			return ErrAsleep
		}
		return c.resume()
	})
}

func (c *Controller) resume() error {
	if c.State().Paused() {
		c.log.Info("resumed")
	}
	err := c.engines.SetPaused(false)
	c.setState(State{})
	return err
}

// ClearCache empties the caches on the devices and in the host tier, and reports whether it has. Open requests would
// have to compute their tokens again, so it does nothing if there are any, unless evenIfBusy is set.
func (c *Controller) ClearCache(ctx context.Context, evenIfBusy bool) (cleared bool, _ error) {
	err := c.run(ctx, "", func(context.Context) error {
		s := c.State()
		if s.Asleep() {
			cleared = true // falling asleep has emptied them
			return nil
		}
		if !evenIfBusy && c.requests() > 0 {
			return nil
		}
		if !s.Paused() {
			c.gate.hold()
			defer c.gate.open()
		}
		err := c.engines.SetPaused(true)
		if err == nil {
			err = c.engines.ClearCache()
		}
		cleared = err == nil
		// The mode Wait may have left requests that have yet to finish.
		return errors.Join(err, c.engines.SetPaused(s.Paused() && s.Pause != Wait))
	})
	return cleared, err
}
