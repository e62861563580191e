// Package progress logs how far the slow phases of a start-up have come. A Reporter logs at fixed intervals, so a quick
// start logs nothing, and a phase that hangs keeps showing where it is.
//
// A nil *Reporter and a nil *Task are valid, and do nothing. All methods are safe for concurrent use.
package progress

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
)

// Interval is the time between two reports.
const Interval = 5 * time.Second

// A Phase is a kind of work. Tasks of one phase that overlap, such as those of several ranks, are reported as one.
type Phase struct {
	message string
	bytes   bool // the work is counted in bytes, and not in items
}

// The phases.
var (
	Copying   = Phase{message: "copying the weights", bytes: true}
	Weights   = Phase{message: "loading the weights", bytes: true}
	Compiling = Phase{message: "compiling kernels"}
	Tuning    = Phase{message: "tuning kernels"}
	Capturing = Phase{message: "capturing CUDA graphs"}
)

// A Reporter follows a start-up, and then each wake and each reload.
type Reporter struct {
	log *slog.Logger

	mu     sync.Mutex
	active []*tally // oldest first
}

// A tally is the sum of a phase's overlapping tasks.
type tally struct {
	Phase
	began       time.Time
	tasks       int
	done, total int
}

// NewReporter returns a reporter that makes no reports until it is started.
func NewReporter(log *slog.Logger) *Reporter { return &Reporter{log: log} }

// Start makes a report at every Interval. None follows the return of stop.
func (r *Reporter) Start() (stop func()) {
	if r == nil {
		return func() {}
	}
	began := time.Now()
	stopped := make(chan struct{})
	var reporting sync.WaitGroup
	reporting.Go(func() {
		ticker := time.NewTicker(Interval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				r.report(began)
			case <-stopped:
				return
			}
		}
	})
	return func() {
		close(stopped)
		reporting.Wait()
	}
}

func (r *Reporter) report(began time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.active) == 0 {
		r.log.Info("still loading", "seconds", time.Since(began).Round(time.Second).Seconds())
	}
	for _, t := range r.active {
		r.log.Info(t.message, t.fields(time.Second)...)
	}
}

func (t *tally) fields(precision time.Duration) []any {
	amount := func(n int) any {
		if t.bytes {
			return humanize.IBytes(uint64(n))
		}
		return n
	}
	fields := []any{"done", amount(t.done)}
	if t.total > 0 {
		fields = append(fields, "of", amount(t.total), "progress", fmt.Sprintf("%d%%", 100*t.done/t.total))
	}
	return append(fields, "seconds", time.Since(t.began).Round(precision).Seconds())
}

// A Task is one goroutine's or one rank's part of a phase.
type Task struct {
	reporter *Reporter
	tally    *tally
}

// Begin starts a task, which the caller must end. total is its amount of work, or zero if that is not known.
func (r *Reporter) Begin(phase Phase, total int) *Task {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.active, func(t *tally) bool { return t.Phase == phase })
	if i < 0 {
		i = len(r.active)
		r.active = append(r.active, &tally{Phase: phase, began: time.Now()})
	}
	t := r.active[i]
	t.tasks++
	t.total += total
	return &Task{reporter: r, tally: t}
}

// Add counts work that has been done.
func (t *Task) Add(done int) {
	if t == nil {
		return
	}
	t.reporter.mu.Lock()
	defer t.reporter.mu.Unlock()
	t.tally.done += done
}

// End ends a task. When a phase's last task ends, the debug log gets the phase's time.
func (t *Task) End() {
	if t == nil {
		return
	}
	r := t.reporter
	r.mu.Lock()
	defer r.mu.Unlock()
	t.tally.tasks--
	if t.tally.tasks > 0 {
		return
	}
	r.active = slices.DeleteFunc(r.active, func(other *tally) bool { return other == t.tally })
	if t.tally.done > 0 {
		r.log.Debug("finished "+t.tally.message, t.tally.fields(time.Millisecond)...)
	}
}
