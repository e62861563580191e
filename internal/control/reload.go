package control

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// ErrRefused marks a folder that has failed its checks.
var ErrRefused = errors.New("the folder was refused, and the old weights are kept")

// ErrNotRead marks an error of ReadNext for which the folder is not to blame.
var ErrNotRead = errors.New("the folder could not be read, and the old weights are kept")

// Reload replaces the weights by those in a folder. An empty name means the folder of the current weights. The server
// goes on serving while the folder is read and checked, and is afterwards as paused or as asleep as it was before.
//
// If the server is not paused, open requests finish on the old weights, and new ones wait for the new weights. Requests
// that a pause has frozen cannot finish on the old weights, so they are aborted.
func (c *Controller) Reload(ctx context.Context, folder string) error {
	return c.run(ctx, "", func(ctx context.Context) error {
		began := time.Now()
		next, err := c.weights.ReadNext(ctx, folder)
		switch {
		case err == nil:
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, ErrNotRead):
			return err
		default:
			c.log.Warn("refused a folder of weights", "cause", err)
			return fmt.Errorf("%w: %w", ErrRefused, err)
		}

		s := c.State()
		if !s.Paused() {
			c.gate.hold()
		}
		if !s.Asleep() {
			err = c.swap(ctx, next)
		}
		if err == nil {
			err = c.engines.Abort()
		}
		if err == nil {
			next.Announce()
			c.weights, next = next, c.weights
			c.log.Info("reloaded the weights", "took", since(began))
		}
		next.Close()
		if !c.State().Paused() {
			err = errors.Join(err, c.resume())
		}
		return err
	})
}

// swap puts other weights on the devices. The devices may have no room for two sets, so it frees the old set first, and
// loads that set again if the new one fails to load. If that fails too, the server is left asleep.
func (c *Controller) swap(ctx context.Context, next Weights) error {
	s := c.State()
	if !s.Paused() || s.Pause == Wait {
		if err := c.drain(ctx); err != nil {
			return err
		}
	}
	if err := c.engines.Unload(); err != nil {
		return err
	}
	failure := next.Load(c.life)
	if failure == nil {
		return nil
	}
	err := c.weights.Load(c.life)
	if err == nil {
		return fmt.Errorf("the new weights failed to load, and the old weights are back: %w", failure)
	}
	if !s.Paused() {
		s.Pause = Abort
	}
	s.Level = 1
	c.setState(s)
	return fmt.Errorf("the new weights failed to load (%w), and so did the old ones (%w); "+
		"the server is asleep with the old weights, and /wake_up tries again", failure, err)
}
