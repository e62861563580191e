package loader

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/debug"
	"slices"

	"golang.org/x/sync/errgroup"

	"lathe/internal/control"
	"lathe/internal/engine"
	"lathe/internal/replica"
)

// allEngines implements control.Engines.
type allEngines struct {
	replica.Engine
	model *Model
}

// each calls do for all the engines concurrently.
func (a allEngines) each(do func(*engine.Engine) error) error {
	var group errgroup.Group
	for _, w := range a.model.workers {
		group.Go(func() error { return do(w.engine) })
	}
	return group.Wait()
}

func (a allEngines) SetPaused(paused bool) error {
	return a.each(func(e *engine.Engine) error { return e.SetPaused(paused) })
}

func (a allEngines) Abort() error { return a.each((*engine.Engine).Abort) }

func (a allEngines) ClearCache() error {
	defer a.publishCleared()
	return a.each((*engine.Engine).ClearCache)
}

func (a allEngines) publishCleared() {
	if events := a.model.events; events != nil {
		events.Cleared()
	}
}

func (a allEngines) Unload() error {
	if err := a.each((*engine.Engine).Unload); err != nil {
		return err
	}
	a.publishCleared()
	all := a.model.workers
	all.close()
	for n, w := range all {
		all[n] = worker{engine: w.engine}
	}
	debug.FreeOSMemory()
	return nil
}

// Load implements control.Weights. It is a start without the sizing: the program is recorded and compiled again, and
// gets new caches, so nothing that was derived from earlier weights can remain.
func (w *weightSet) Load(ctx context.Context) error {
	m := w.model
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // which stops any rank that is still reading after another has failed
	// Compiling for the CPU asks for more Go processors, which the first start has already got.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	stopReports := w.config.progress.Start()
	defer stopReports()

	sized, vision, err := w.record()
	if err != nil {
		return err
	}
	if err := m.device.prepareToReload(sized); err != nil {
		return err
	}
	loaded, programs, err := w.config.startWorkers(ctx, m.device, sized, vision, warningsOnly(m.log))
	if err != nil {
		m.device.noteFailedLoad()
		return err
	}
	if !slices.Equal(programs, w.programs) {
		loaded.close()
		return errors.New("the private copy of the weights has been damaged; load them again with reload_weights")
	}
	for n := range loaded {
		loaded[n].engine = m.workers[n].engine
	}
	copy(m.workers, loaded)
	for _, w := range m.workers {
		if err := w.engine.Load(w.executor, w.config); err != nil {
			return fmt.Errorf("an engine has stopped: %w", err)
		}
	}
	return nil
}

// warningsOnly leaves out what a load says about its choices, which a trainer would get at each step.
func warningsOnly(log *slog.Logger) *slog.Logger { return slog.New(warningHandler{log.Handler()}) }

type warningHandler struct{ slog.Handler }

func (h warningHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && h.Handler.Enabled(ctx, level)
}

// withController adds what a controller knows to an engine's statistics.
type withController struct {
	replica.Engine
	controller *control.Controller
}

func (e withController) Stats() engine.Stats {
	stats := e.Engine.Stats()
	held, longestHold := e.controller.Held()
	stats.Waiting += held
	stats.Deferred = held
	stats.LongestWait = max(stats.LongestWait, longestHold)
	state := e.controller.State()
	stats.Paused = state.Paused()
	stats.SleepLevel = state.Level
	if stats.Paused {
		stats.Deferred = stats.Waiting
	}
	return stats
}
