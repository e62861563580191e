// Package group runs the executors of a model's tensor-parallel ranks as one executor.
//
// Each rank has its own goroutine, because a rank may block until the others reach a collective. All ranks read the
// same batches and must produce the same tokens. If a rank fails, hangs or disagrees, the group breaks off the
// collectives and fails at once, without waiting for the other ranks.
package group

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"lathe/internal/backend"
	"lathe/internal/graph"
)

// Options describe the ranks.
type Options struct {
	Ranks int
	// Compile returns one rank's executor. It is called for all ranks concurrently.
	Compile func(rank int) (backend.Executor, error)
	// Break makes every collective return, now and later.
	Break func()
	// Abandoned, if set, is called once every rank has been closed after Compile has failed, which may be much later.
	Abandoned func()
	// Timeout, if not zero, bounds each Submit and Wait.
	Timeout time.Duration
}

// Executor implements backend.Executor.
type Executor struct {
	options Options
	ranks   []*rank
	reports chan report
	timer   *time.Timer
	// err is the group's first failure. broken is closed when err is set.
	err    error
	broken chan struct{}
	// relays has one relay for each batch in flight, oldest first.
	relays, spareRelays []*maskRelay
}

type rank struct {
	backend.Executor // nil until the rank has compiled
	jobs             chan job
	busy             bool // its goroutine owes a report
	// result is unused on rank 0, which writes to the caller's result instead.
	result graph.BatchResult
}

// A job is the arguments of one call on a rank: Wait if result is set, and otherwise Submit or SubmitWithBudget.
type job struct {
	batch  *graph.Batch
	masks  backend.MaskSource
	budget *graph.DraftBudget
	result *graph.BatchResult
}

// A report says that a rank has finished compiling, or has finished a job.
type report struct {
	rank int
	err  error
}

// closeGrace is how long Close waits for busy ranks once their collectives are broken off.
const closeGrace = 2 * time.Second

// Compile returns one executor for all the ranks. With a single rank, that is the rank's own executor.
func Compile(o Options) (backend.Executor, error) {
	if o.Ranks == 1 {
		return o.Compile(0)
	}
	e := &Executor{
		options: o,
		reports: make(chan report, o.Ranks),
		timer:   time.NewTimer(time.Hour), // awaitRanks sets the real duration
		broken:  make(chan struct{}),
	}
	for n := range o.Ranks {
		r := &rank{jobs: make(chan job), busy: true}
		e.ranks = append(e.ranks, r)
		go e.serve(n, r)
	}
	e.awaitRanks(0)
	if e.err != nil {
		e.closeAfterFailedCompile()
		return nil, e.err
	}
	if _, ok := e.ranks[0].Executor.(backend.DraftBudgeter); ok {
		return budgeter{e}, nil
	}
	return e, nil
}

// closeAfterFailedCompile frees the ranks' memory even if a rank is slow to finish, because a server that fails to wake
// lives on and tries again.
func (e *Executor) closeAfterFailedCompile() {
	e.awaitRanks(closeGrace)
	finish := func() {
		e.awaitRanks(0)
		e.Close()
		if e.options.Abandoned != nil {
			e.options.Abandoned()
		}
	}
	if e.anyBusy() {
		go finish()
	} else {
		finish()
	}
}

// serve is the goroutine of rank n. It compiles the rank, and then does the rank's jobs.
func (e *Executor) serve(n int, r *rank) {
	executor, err := e.options.Compile(n)
	if err == nil {
		r.Executor = executor
	}
	e.reports <- report{n, err}
	for j := range r.jobs {
		e.reports <- report{n, r.do(j)}
	}
}

func (r *rank) do(j job) error {
	if j.result != nil {
		return r.Wait(j.result)
	}
	if j.budget != nil {
		r.Executor.(backend.DraftBudgeter).SubmitWithBudget(j.batch, j.masks, j.budget)
	} else {
		r.Submit(j.batch, j.masks)
	}
	// A failure to queue is reported at once, because the other ranks' devices would wait for collectives that this
	// rank never queued.
	if queue, ok := r.Executor.(interface{ Err() error }); ok {
		return queue.Err()
	}
	return nil
}

// awaitRanks returns when no rank is busy, when the group first fails, or after the timeout. A timeout of zero means no
// limit.
func (e *Executor) awaitRanks(timeout time.Duration) {
	e.timer.Stop()
	if timeout > 0 {
		e.timer.Reset(timeout)
	}
	for e.anyBusy() {
		select {
		case got := <-e.reports:
			e.ranks[got.rank].busy = false
			if got.err != nil && e.err == nil {
				e.fail(fmt.Errorf("rank %d: %w", got.rank, got.err))
				return
			}
		case <-e.timer.C:
			e.fail(fmt.Errorf("a rank has hung: a step did not end within %v", timeout))
			return
		}
	}
}

func (e *Executor) anyBusy() bool {
	return slices.ContainsFunc(e.ranks, func(r *rank) bool { return r.busy })
}

// fail records the group's first failure, and breaks off the collectives.
func (e *Executor) fail(err error) {
	if e.err != nil {
		return
	}
	e.err = err
	close(e.broken)
	go e.options.Break() // which may itself hang
}

// run gives each rank a job, and waits until all have done theirs or one has failed.
func (e *Executor) run(jobFor func(rank int) job) {
	for n, r := range e.ranks {
		r.busy = true
		r.jobs <- jobFor(n)
	}
	e.awaitRanks(e.options.Timeout)
}

// Submit implements backend.Executor. All ranks read the same batch.
func (e *Executor) Submit(b *graph.Batch, masks backend.MaskSource) { e.submit(b, masks, nil) }

// A budgeter is a group whose ranks are DraftBudgeters.
type budgeter struct{ *Executor }

// SubmitWithBudget implements backend.DraftBudgeter.
func (e budgeter) SubmitWithBudget(b *graph.Batch, masks backend.MaskSource, budget *graph.DraftBudget) {
	e.submit(b, masks, budget)
}

func (e *Executor) submit(b *graph.Batch, masks backend.MaskSource, budget *graph.DraftBudget) {
	if e.err != nil {
		return
	}
	if len(e.spareRelays) == 0 {
		e.spareRelays = append(e.spareRelays, newMaskRelay(len(e.ranks), e.broken))
	}
	relay := e.spareRelays[len(e.spareRelays)-1]
	e.spareRelays = e.spareRelays[:len(e.spareRelays)-1]
	e.relays = append(e.relays, relay)
	relay.source = masks
	e.run(func(rank int) job { return job{batch: b, masks: relay.forRank(rank), budget: budget} })
}

// Wait implements backend.Executor. The result is rank 0's, and every other rank must have chosen the same tokens.
func (e *Executor) Wait(result *graph.BatchResult) error {
	if e.err != nil {
		return e.err
	}
	e.run(func(rank int) job {
		if rank == 0 {
			return job{result: result}
		}
		return job{result: &e.ranks[rank].result}
	})
	if e.err != nil {
		return e.err
	}
	e.spareRelays = append(e.spareRelays, e.relays[0])
	e.relays = slices.Delete(e.relays, 0, 1)
	for rank := 1; rank < len(e.ranks); rank++ {
		if !slices.EqualFunc(result.Seqs, e.ranks[rank].result.Seqs, sameTokens) {
			e.fail(fmt.Errorf("ranks 0 and %d chose different tokens; run lathe check", rank))
			break
		}
	}
	return e.err
}

func sameTokens(a, b graph.SeqResult) bool {
	return slices.EqualFunc(a.Accepted, b.Accepted, func(a, b graph.Result) bool { return a.Token == b.Token })
}

// Depth implements backend.Executor.
func (e *Executor) Depth() int { return e.ranks[0].Depth() }

// StatePages implements backend.Executor.
func (e *Executor) StatePages() int { return e.ranks[0].StatePages() }

// ReserveHostPage implements backend.HostReserver.
func (e *Executor) ReserveHostPage(n int32) (reserved, pending bool) {
	for _, r := range e.ranks {
		reserver, ok := r.Executor.(backend.HostReserver)
		if !ok {
			continue
		}
		if reserved, pending := reserver.ReserveHostPage(n); !reserved {
			return false, pending
		}
	}
	return true, false
}

// HostPage implements backend.Executor.
func (e *Executor) HostPage(n int32) (pieces [][]byte) {
	for _, r := range e.ranks {
		pieces = append(pieces, r.HostPage(n)...)
	}
	return pieces
}

// Close implements backend.Executor. A rank that is still busy may be reading the other ranks' memory. In that case no
// rank is closed, and the memory is freed when the process exits.
func (e *Executor) Close() {
	e.awaitRanks(closeGrace)
	abandoned := e.anyBusy()
	var closing sync.WaitGroup
	for _, r := range e.ranks {
		close(r.jobs)
		if !abandoned && r.Executor != nil {
			closing.Go(r.Close)
		}
	}
	closing.Wait()
}
