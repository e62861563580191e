package engine_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
)

func TestTheLongestWaitGrowsWhileAStepIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		executor, c := compile(t, 1, 1)
		gate := make(chan error)
		e := enginetest.Start(t, gated{executor, gate}, c)
		defer close(gate)
		submit := func() (cancel func()) {
			ctx, cancel := context.WithCancel(t.Context())
			if _, err := e.Submit(ctx, engine.Request{Prompt: []int32{1}, MaxTokens: 100}); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Second)
			return cancel
		}
		step := func() {
			synctest.Wait()
			gate <- nil
			synctest.Wait()
		}
		expect := func(when string, seconds time.Duration) {
			t.Helper()
			if got := e.Stats().LongestWait; got != seconds*time.Second {
				t.Errorf("%s, the longest wait is %v, want %d s", when, got, seconds)
			}
		}
		submit()
		expect("with the only slot taken", 0)
		cancelSecond := submit()
		expect("with a request in the inbox", 1)
		step()
		cancelThird := submit()
		expect("with that request in the queue and another in the inbox", 2)
		cancelSecond()
		step()
		expect("once the older request has left", 1)
		cancelThird()
		step()
		expect("once both have left", 0)
	})
}

func TestAddingStatsSumsTheTiersAndKeepsTheLongestWait(t *testing.T) {
	stats := func(n int, wait time.Duration) (s engine.Stats) {
		s.LongestWait = wait
		s.HeldContexts, s.PinnedPages, s.FilledPages, s.HostPages, s.FilledHostPages = n, 2*n, 3*n, 4*n, 5*n
		s.DiskBytes, s.UsedDiskBytes = 6*n, 7*n
		s.HostHits, s.DiskHits, s.ImageHits = int64(8*n), int64(9*n), int64(10*n)
		return s
	}
	sum := stats(1, time.Minute)
	sum.Add(stats(2, time.Second))
	if sum != stats(3, time.Minute) {
		t.Errorf("the sum is %+v", sum)
	}
}
