package hub

import (
	"context"
	"errors"
	"time"
)

const (
	maxAttempts = 5
	// A server that asks for a longer wait is reported instead, so that a start never seems hung.
	maxWait = time.Minute
)

// firstPause doubles after each failure. Tests shorten it.
var firstPause = 500 * time.Millisecond

// retry repeats try while it fails with a transient fault. An attempt that advanced resets the
// count, so a large file gets through a link that drops every few minutes.
func retry(ctx context.Context, out *console, try func() (advanced bool, err error)) error {
	for failures := 0; ; failures++ {
		advanced, err := try()
		if advanced {
			failures = 0
		}
		f, ok := errors.AsType[*fault](err)
		if !ok || !f.transient || f.wait > maxWait || failures+1 == maxAttempts || ctx.Err() != nil {
			return err
		}
		pause := max(firstPause<<failures, f.wait)
		if failures == 0 {
			out.warn("Retrying in %v: %s", pause, f.cause)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
