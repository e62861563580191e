// Package engine runs the step loop, like vLLM's engine core: schedule a batch, run it, and hand out the results. It
// deals in token ids, and knows nothing of text formats, model families or devices.
//
// One goroutine, the step loop, owns the scheduler and the executor. Other goroutines put new requests and
// cancellations in an inbox, which the loop reads between steps. Results go back through a stream for each request. The
// loop never waits for a stream's reader.
//
// Between steps, the loop also runs the vision tower and any background work of the executor.
package engine

import (
	"sync"
	"time"

	"lathe/internal/backend"
	"lathe/internal/sched"
	"lathe/internal/spec"
)

// Engine serves requests on one executor. Run is called once, and any goroutine may call the other methods.
type Engine struct {
	config Config
	epoch  time.Time     // time zero of the scheduler's clock
	wakeUp chan struct{} // has a value when the loop may have new work
	// commands has the control call that the loop is to run next. stopped is closed when the loop has stopped.
	commands chan command
	stopped  chan struct{}
	// chooser is nil without speculative decoding. Outside the loop, only its NewSequence may be called.
	chooser *spec.Chooser

	mu          sync.Mutex
	arrivals    []*stream // the inbox's new requests
	cancelled   []*stream // the inbox's cancellations
	stats       Stats
	err         error // why the loop has stopped, or nil
	watchdog    watchdog
	fingerprint string
	// waitingSince is when the request that has waited longest was queued, or zero if none is waiting.
	waitingSince time.Time

	// The remaining fields belong to the loop.
	executor backend.Executor
	paused   bool
	sched    *sched.Scheduler
	streams  map[*sched.Seq]*stream // every request that the scheduler has
	// steps[:inFlight] have been submitted to the executor, oldest first. The other steps are free for reuse.
	steps    []*sched.Step
	inFlight int
	// lastStepHadPrefill is about the last step that finished.
	lastStepHadPrefill bool
	// images is nil if the model takes no images.
	images *images
	// drafterLoader is nil once the drafter is ready.
	drafterLoader backend.DrafterLoader
}

// New returns an engine that will serve once Run is called.
func New(executor backend.Executor, c Config) *Engine {
	e := &Engine{
		config:   c,
		epoch:    time.Now(),
		wakeUp:   make(chan struct{}, 1),
		commands: make(chan command, 1),
		stopped:  make(chan struct{}),
		stats:    Stats{Pages: c.Limits.Pages},
		watchdog: watchdog{alarm: make(chan struct{})},
		streams:  map[*sched.Seq]*stream{},
	}
	e.attach(executor)
	return e
}

// attach starts to use an executor, with a new scheduler and empty caches.
func (e *Engine) attach(executor backend.Executor) {
	c := e.config
	e.executor = executor
	e.chooser = newChooser(executor, c)
	policy := c.Policy(executor.StatePages())
	policy.Chooser = e.chooser
	policy.DefersMasks = executor.Depth() > 1
	e.sched = sched.New(policy)

	if loader, ok := executor.(backend.DrafterLoader); ok && e.chooser != nil && !loader.DrafterReady() {
		e.drafterLoader = loader
		e.chooser.DrafterLoading = true
	}
	if reserver, ok := executor.(backend.HostReserver); ok {
		e.sched.ReserveHostPagesWith(reserver.ReserveHostPage)
	}
	if c.Vision != nil {
		e.images = newImages(*c.Vision)
	}
	e.steps = nil
	for range executor.Depth() {
		e.steps = append(e.steps, e.sched.NewStep())
	}
}

// newChooser returns nil if speculative decoding is off.
func newChooser(executor backend.Executor, c Config) *spec.Chooser {
	if c.Speculation == nil {
		return nil
	}
	config := *c.Speculation
	config.Program = c.Program
	_, config.UsesDraftBudget = executor.(backend.DraftBudgeter)
	return spec.NewChooser(config)
}

// SetFingerprint names the weights that the executor holds. A request that leaves the queue from now on reports that
// name in its updates.
func (e *Engine) SetFingerprint(fingerprint string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.fingerprint = fingerprint
}

func (e *Engine) currentFingerprint() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.fingerprint
}

// Err returns why the engine is not serving, or nil if it is.
func (e *Engine) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.errLocked()
}

func (e *Engine) errLocked() error {
	if e.err == nil && e.watchdog.hung {
		return ErrHung
	}
	return e.err
}

// now returns the time on the scheduler's clock, in seconds.
func (e *Engine) now() float64 { return time.Since(e.epoch).Seconds() }

// wake ends the loop's current or next sleep. Any goroutine may call it.
func (e *Engine) wake() { notify(e.wakeUp) }

// notify puts a value in a channel with a buffer of one, unless a value is already there.
func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
