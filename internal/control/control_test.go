package control

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"lathe/internal/engine"
)

// fakeEngines have requests that never finish. Package loader tests the controller with real engines.
type fakeEngines struct {
	requests          atomic.Int32
	loaded, announced string
	// broken has the folders whose weights fail to load.
	broken map[string]bool
	open   int // how many sets of weights have not been closed
}

func (e *fakeEngines) Stats() engine.Stats { return engine.Stats{Running: int(e.requests.Load())} }
func (*fakeEngines) Err() error            { return nil }
func (*fakeEngines) SetPaused(bool) error  { return nil }
func (*fakeEngines) ClearCache() error     { return nil }

func (e *fakeEngines) Abort() error {
	e.requests.Store(0)
	return nil
}

func (e *fakeEngines) Unload() error {
	e.loaded = ""
	return nil
}

type fakeWeights struct {
	*fakeEngines
	folder string
}

func (w fakeWeights) Announce() { w.announced = w.folder }
func (w fakeWeights) Close()    { w.open-- }

func (w fakeWeights) Load(context.Context) error {
	if w.broken[w.folder] {
		return errors.New("no room")
	}
	w.loaded = w.folder
	return nil
}

func (w fakeWeights) ReadNext(_ context.Context, folder string) (Weights, error) {
	w.open++
	return fakeWeights{w.fakeEngines, folder}, nil
}

func start(ctx context.Context, maxRequests int) (*Controller, *fakeEngines) {
	e := &fakeEngines{loaded: "old", announced: "old", broken: map[string]bool{}, open: 1}
	return New(ctx, e, fakeWeights{e, "old"}, maxRequests, slog.New(slog.DiscardHandler)), e
}

func enter(ctx context.Context, c *Controller) error {
	leave, err := c.Enter(ctx)
	if err == nil {
		leave()
	}
	return err
}

func TestWeightsThatFailToLoadBringTheOldOnesBack(t *testing.T) {
	ctx := t.Context()
	c, e := start(ctx, 0)
	e.broken["new"] = true
	err := c.Reload(ctx, "new")
	if err == nil || !strings.Contains(err.Error(), "are back") || e.loaded != "old" || enter(ctx, c) != nil {
		t.Fatalf("got %v, with %q loaded", err, e.loaded)
	}

	e.broken["old"] = true
	if err := c.Reload(ctx, "new"); err == nil || !c.State().Asleep() || !errors.Is(enter(ctx, c), engine.ErrPaused) {
		t.Fatalf("got %v, in the state %+v", err, c.State())
	}
	clear(e.broken)
	awake, err := c.Wake(ctx, AllTags)
	if !awake || err != nil || e.loaded != "old" || e.announced != "old" || e.open != 1 || enter(ctx, c) != nil {
		t.Errorf("got %v, and the engines %+v", err, e)
	}
}

func TestAnAbortCutsAWaitShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, e := start(t.Context(), 0)
		e.requests.Store(1)
		waited := make(chan error, 1)
		go func() { waited <- c.Pause(t.Context(), Wait, false) }()
		synctest.Wait()
		if len(waited) > 0 || !errors.Is(enter(t.Context(), c), engine.ErrPaused) {
			t.Error("the pause did not wait, or took a new request")
		}
		if err := errors.Join(c.Pause(t.Context(), Abort, false), <-waited); err != nil {
			t.Error(err)
		}
	})
}

func TestHeldRequestsAreBoundedAndEndAtShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		life, shutDown := context.WithCancel(t.Context())
		c, e := start(life, 2)
		e.requests.Store(1)
		if err := c.Pause(t.Context(), Keep, false); err != nil {
			t.Fatal(err)
		}
		held := make(chan error, 1)
		go func() { held <- enter(t.Context(), c) }()
		synctest.Wait()
		if err := enter(t.Context(), c); !errors.Is(err, engine.ErrBusy) {
			t.Errorf("a third request got %v", err)
		}
		time.Sleep(time.Minute)
		if err := c.Sleep(t.Context(), 1, Keep); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		if requests, longestWait := c.Held(); requests != 1 || longestWait != time.Minute {
			t.Errorf("%d requests are held, for up to %v", requests, longestWait)
		}
		shutDown()
		synctest.Wait()
		if err := <-held; !errors.Is(err, engine.ErrStopped) || e.requests.Load() > 0 {
			t.Errorf("the held request got %v, and %d are frozen", err, e.requests.Load())
		}
	})
}
