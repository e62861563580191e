package control

import (
	"context"
	"fmt"
	"time"
)

// Tags is a set of the parts of the devices' memory.
type Tags uint8

// The tags are vLLM's.
const (
	TagWeights Tags = 1 << iota
	TagKVCache
	AllTags = TagWeights | TagKVCache
)

// Sleep pauses generation and, unless level is 0, frees the devices' memory and the host tier. Levels 1 and 2 do the
// same, because the weights that Wake needs are on disk either way.
func (c *Controller) Sleep(ctx context.Context, level int, mode Mode) error {
	return c.run(ctx, mode, func(ctx context.Context) error {
		if err := c.pause(ctx, mode); err != nil || level == 0 {
			return err
		}
		if !c.State().Asleep() {
			began := time.Now()
			if err := c.engines.Unload(); err != nil {
				return err
			}
			c.log.Info("asleep", "level", level, "took", since(began))
		}
		c.setState(State{Pause: mode, Level: level})
		return nil
	})
}

// Wake wakes some tags. Once all are awake, it takes the memory back, resumes generation and reports true. Until then
// the memory stays free, so a Reload between two calls loads the devices only once. After an error the server is still
// asleep, and the call can be repeated.
func (c *Controller) Wake(ctx context.Context, tags Tags) (awake bool, _ error) {
	err := c.run(ctx, "", func(context.Context) error {
		s := c.State()
		if s.Asleep() {
			s.woken |= tags
			if s.woken != AllTags {
				c.setState(s)
				return nil
			}
			began := time.Now()
			// A client that gives up waiting still wants the server to wake, so only a shutdown stops the load.
			if err := c.weights.Load(c.life); err != nil {
				return fmt.Errorf("the server is still asleep, and /wake_up can be called again: %w", err)
			}
			c.log.Info("awake", "took", since(began))
		}
		awake = true
		return c.resume()
	})
	return awake, err
}

func since(began time.Time) time.Duration { return time.Since(began).Round(time.Millisecond) }
