package engine

import (
	"context"
	"sync/atomic"
	"time"
)

// A watchdog notices a step that does not end. If it does end after all, the engine serves again.
type watchdog struct {
	beats atomic.Uint64 // odd during a step

	// The engine's mutex guards these. alarm is closed while it is hung.
	hung  bool
	alarm chan struct{}
}

// watchTicks divide the timeout. Counting them, and not the time, forgives a process that was suspended.
const watchTicks = 8

func (e *Engine) watch() (stop func()) {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		ticker := time.NewTicker(max(e.config.StepTimeout/watchTicks, time.Millisecond))
		defer ticker.Stop()
		for last, still := uint64(0), 0; ; {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			beats := e.watchdog.beats.Load()
			if still++; beats != last || beats%2 == 0 {
				last, still = beats, 0
			}
			e.setHung(still >= watchTicks)
		}
	}()
	return stop
}

func (e *Engine) setHung(hung bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch w := &e.watchdog; {
	case hung && !w.hung:
		close(w.alarm)
	case w.hung && !hung:
		w.alarm = make(chan struct{})
	}
	e.watchdog.hung = hung
}
