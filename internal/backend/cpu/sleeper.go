package cpu

import (
	"sync/atomic"
	"time"
)

// spinTime is how long an idle thread polls before it sleeps: enough to last from one decode step
// to the next, since a core that went idle is slow to come back.
const spinTime = 3 * time.Millisecond

// upcomingBytes is the most that a waiting thread reads ahead. It must stay in the core's own cache.
const upcomingBytes = 256 << 10

// sleeper lets one thread wait for a condition that others bring about.
type sleeper struct {
	// upcoming is weights that the thread will need next. It reads them while it waits, so that memory stays busy
	// between the stages of a decode step.
	upcoming []byte
	checksum byte // keeps those reads from being optimised away

	_      [64]byte // other threads read what follows
	asleep atomic.Bool
	wake   chan struct{}
}

func (s *sleeper) await(ready func() bool) {
	for len(s.upcoming) > 0 && !ready() {
		s.readAhead()
	}
	if ready() {
		return
	}
	for start := time.Now(); time.Since(start) < spinTime; yieldCore() {
		for range 4096 {
			if ready() {
				return
			}
		}
	}
	s.asleep.Store(true)
	for !ready() {
		<-s.wake
	}
	s.asleep.Store(false)
}

// readAhead brings the next few cache lines of upcoming into the cache.
func (s *sleeper) readAhead() {
	const lines, lineBytes = 16, 64
	part := s.upcoming[:min(len(s.upcoming), lines*lineBytes)]
	var sum byte
	for i := 0; i < len(part); i += lineBytes {
		sum += part[i]
	}
	s.checksum = sum
	s.upcoming = s.upcoming[len(part):]
}

// notify must follow any change that may make the sleeper's condition true.
func (s *sleeper) notify() {
	if s.asleep.Load() {
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}
