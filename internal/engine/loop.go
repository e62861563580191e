package engine

import (
	"context"
	"fmt"
	"time"

	"lathe/internal/backend"
	"lathe/internal/sched"
)

// Run is the step loop. It serves until ctx ends, and then flushes the disk tier. It returns an error only if the
// device fails. In either case every unfinished request gets an error.
func (e *Engine) Run(ctx context.Context) error {
	if e.config.StepTimeout > 0 {
		stopWatchdog := e.startWatchdog()
		defer stopWatchdog()
	}
	for ctx.Err() == nil {
		if err := e.turn(ctx); err != nil {
			err = fmt.Errorf("the device failed: %w", err)
			e.stop(err)
			return err
		}
	}
	e.stop(ErrStopped)
	for q := range e.streams {
		e.sched.Cancel(q)
	}
	if _, err := e.flush(); err != nil {
		return fmt.Errorf("the device failed: %w", err)
	}
	return nil
}

// turn runs one control call or one iteration, or waits until there may be one to run.
func (e *Engine) turn(ctx context.Context) error {
	if len(e.commands) > 0 {
		return e.obey(<-e.commands)
	}
	if e.paused {
		e.rest(ctx)
		return nil
	}
	e.watchdog.beginWork()
	busy, err := e.iterate()
	e.watchdog.endWork()
	if err == nil && !busy {
		e.sleep(ctx, e.idleWork)
	}
	return err
}

// iterate runs one step, and then gives a slice of time to encoding images or to loading the drafter. It reports
// whether there was any work.
func (e *Engine) iterate() (busy bool, err error) {
	began := time.Now()
	stepped, err := e.step()
	if err != nil {
		return false, err
	}
	e.watchdog.progress()
	stepTime := time.Since(began)

	encoded, err := e.encodeImages(e.encoderTime(stepTime))
	// Loading the drafter takes as long as the step did, which leaves decodes half their speed. It never delays a
	// prefill or an image.
	if e.drafterLoader != nil && stepped && !e.lastStepHadPrefill && !encoded {
		e.loadDrafter(stepTime)
	}
	return stepped || encoded, err
}

// step fills the executor's queue with new batches, waits for the oldest batch, and hands out its results. It reports
// whether there was a batch to wait for.
func (e *Engine) step() (bool, error) {
	e.readInbox()
	e.fillQueue()
	e.updateStats()
	if e.inFlight == 0 {
		return false, nil
	}
	return true, e.finishStep()
}

// finishStep waits for the oldest batch, and hands out its results.
func (e *Engine) finishStep() error {
	step := e.steps[0]
	if err := e.executor.Wait(&step.Result); err != nil {
		return err
	}
	copy(e.steps, e.steps[1:])
	e.steps[len(e.steps)-1] = step
	e.inFlight--

	if e.config.Experts != nil {
		e.config.Experts.follow(&step.Batch, &step.Result)
	}
	e.sched.Commit(step, e.now())
	e.lastStepHadPrefill = step.HasPrefill()
	e.countStep(&step.Batch, &step.Result)
	e.updateStats()
	for _, p := range step.Progress {
		e.emit(p)
	}
	return nil
}

// fillQueue plans and submits steps until the executor's queue is full or the scheduler has nothing more to run.
func (e *Engine) fillQueue() {
	for e.inFlight < len(e.steps) {
		step := e.steps[e.inFlight]
		if !e.sched.Plan(step, e.now()) {
			return
		}
		for _, q := range step.Started {
			e.streams[q].start(time.Now(), e.currentFingerprint())
		}
		e.submitStep(step)
		e.inFlight++
	}
}

// submitStep queues a step's batch on the device. The step itself is the source of the batch's grammar masks.
func (e *Engine) submitStep(step *sched.Step) {
	if step.DraftBudget != nil {
		e.executor.(backend.DraftBudgeter).SubmitWithBudget(&step.Batch, step, step.DraftBudget)
		return
	}
	e.executor.Submit(&step.Batch, step)
}

// emit sends a sequence's new results to its stream, and ends the stream if the sequence has ended.
func (e *Engine) emit(p sched.Progress) {
	s := e.streams[p.Seq]
	if s.wantsExperts {
		e.config.Experts.send(s, p)
	}
	switch p.Seq.End {
	case sched.Unfinished:
		s.send(p.Results, Unfinished, nil)
		return
	case sched.Stopped:
		s.send(p.Results, FinishStop, nil)
	case sched.ReachedLimit:
		s.send(p.Results, FinishLength, nil)
	default:
		err := errNoToken
		if s.guide != nil && s.guide.Err() != nil {
			err = fmt.Errorf("%w: %w", ErrInvalid, s.guide.Err())
		}
		s.send(p.Results, Unfinished, err)
	}
	e.forget(s)
}

// stop fails every unfinished request with err, and refuses later requests with the same error.
func (e *Engine) stop(err error) {
	e.mu.Lock()
	e.err = err
	e.mu.Unlock()
	close(e.stopped)
	e.readInbox()
	for _, s := range e.streams {
		s.send(nil, Unfinished, err)
	}
}

// FlushTime bounds how long a shutdown, or a control call, spends writing the KV cache to the disk tier.
const FlushTime = 10 * time.Second

// flush keeps running steps until the scheduler, which must have no sequences, has no more pages to copy. It reports
// whether that happened in time.
func (e *Engine) flush() (done bool, _ error) {
	if e.config.Disk == nil {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), FlushTime)
	defer cancel()
	for ctx.Err() == nil {
		e.fillQueue()
		if e.inFlight > 0 {
			if err := e.finishSteps(); err != nil {
				return false, err
			}
			continue
		}
		if !e.sched.Copying() {
			return true, nil
		}
		e.sleep(ctx, noIdleWork)
	}
	return false, nil
}
