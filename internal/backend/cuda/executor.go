package cuda

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// Options change how fast a program runs, never what it computes.
type Options struct {
	// Shuffle, if set, makes every choice among equivalent kernels at random. That is how checks
	// show them to be equivalent.
	Shuffle *rand.Rand
}

// Executor implements backend.Executor.
type Executor struct {
	*plan
	queue   *queue
	side    *queue // for copies that run beside a step
	vocab   int
	shuffle *rand.Rand
	// The head has a graph for no outputs too, which only advances the slots.
	trunkGraphs, headGraphs []bucket

	running  []*slot
	tables   tables
	inFlight []*frame // oldest first
	last     *frame   // the one before those, whose end is still needed
	spare    []*frame
	usage    Usage

	host      *hostTier
	transfers []kernel.Transfer // scratch
}

type bucket struct {
	rows  int
	graph driver.Graph
}

// Usage is how the device has spent its time, by its own clock.
type Usage struct {
	Steps int
	// Idle is the time between steps that were planned back to back.
	Busy, Idle time.Duration
}

// overhead is for what the driver allocates itself: kernels, graphs and its own tables.
const overhead = 256 << 20

// Footprint returns the bytes that Compile takes. It needs only the card's description.
func Footprint(card *driver.Device, program *graph.Program, limits backend.Limits) (backend.Footprint, error) {
	p, err := newPlan(card, program, limits)
	if err != nil {
		return backend.Footprint{}, err
	}
	f := backend.Footprint{Weights: footprint(p.weights), Working: footprint(p.working) + overhead, Page: p.pool.pageBytes(), StatePages: p.pool.statePages}
	for _, table := range p.pinned {
		f.Host += table.Bytes()
	}
	return f, nil
}

// Compile loads the program's weights and returns an executor for it.
func (g *GPU) Compile(program *graph.Program, limits backend.Limits, o Options) (*Executor, error) {
	p, err := newPlan(g.Device, program, limits)
	if err == nil {
		err = g.load(p.specs...)
	}
	if err != nil {
		return nil, err
	}
	e := &Executor{plan: p, queue: g.newQueue(), side: g.newQueue(), host: newHostTier(g.Device, limits.HostPages, p.pool.pageBytes()),
		vocab: program.Vocab(), shuffle: o.Shuffle, running: make([]*slot, limits.Slots)}
	if err := e.prepare(); err != nil {
		e.Close()
		if driver.OutOfMemory(err) {
			err = fmt.Errorf("the GPU's memory ran out (%w); stop the other programs that use it, or lower --gpu-memory-utilization", err)
		}
		return nil, err
	}
	return e, nil
}

func (e *Executor) prepare() error {
	q := e.queue
	allocate(q, append(slices.Concat(e.weights, e.working), e.pool.buffer)...)
	for _, table := range e.pinned {
		if err := pinTable(q, table); err != nil {
			return err
		}
	}
	for _, fill := range e.constants {
		fill(q)
	}
	if err := q.Finish(); err != nil {
		return err
	}
	if err := q.gpu.loadWeights(e.placements); err != nil {
		return err
	}
	if err := e.tune(); err != nil {
		return err
	}

	for _, rows := range buckets(e.limits.Rows) {
		e.trunkGraphs = append(e.trunkGraphs, bucket{rows, q.capture(e.trunk, rows)})
	}
	e.headGraphs = []bucket{{0, q.capture([]*task{e.advance}, 0)}}
	for _, rows := range buckets(e.limits.Outputs) {
		e.headGraphs = append(e.headGraphs, bucket{rows, q.capture(append(slices.Clip(e.head), e.advance), rows)})
	}
	for range e.Depth() + 1 {
		e.spare = append(e.spare, newFrame(q.Stream))
	}
	return q.Finish()
}

// smallest returns the first bucket that holds so many rows.
func smallest(buckets []bucket, rows int) bucket {
	return buckets[slices.IndexFunc(buckets, func(b bucket) bool { return b.rows >= rows })]
}

// Depth implements backend.Executor.
func (e *Executor) Depth() int { return 2 }

// StatePages implements backend.Executor.
func (e *Executor) StatePages() int { return e.pool.statePages }

// Submit implements backend.Executor.
func (e *Executor) Submit(b *graph.Batch) {
	f := e.begin(b)
	if len(b.Seqs) > 0 {
		e.queue.Replay(smallest(e.trunkGraphs, len(e.tables.rows)).graph)
	}
	e.end(f)
}

func (e *Executor) begin(b *graph.Batch) *frame {
	if len(e.spare) == 0 {
		e.spare = append(e.spare, newFrame(e.queue.Stream))
	}
	f := e.spare[len(e.spare)-1]
	f.reset(b)
	f.queued = len(e.inFlight) > 0
	e.spare, e.inFlight = e.spare[:len(e.spare)-1], append(e.inFlight, f)

	e.copyFirst(f)
	e.stage(f, b)
	e.queue.Record(f.begin)
	e.copyBeside(f)
	return f
}

func (e *Executor) end(f *frame) {
	e.queue.Replay(smallest(e.headGraphs, len(e.tables.outputs)).graph)
	if f.beside {
		e.queue.Follow(f.copied)
	}
	e.queue.Record(f.end)
}

// Wait implements backend.Executor.
func (e *Executor) Wait() error {
	f, q := e.inFlight[0], e.queue
	e.inFlight = slices.Delete(e.inFlight, 0, 1)
	q.Await(f.end)
	e.usage.Steps++
	e.usage.Busy += q.Between(f.begin, f.end)
	if f.queued && e.last != nil {
		e.usage.Idle += q.Between(e.last.end, f.begin)
	}
	if err := cmp.Or(e.host.err, q.Err(), e.side.Err()); err != nil {
		return err
	}
	collect(f)
	if e.last != nil {
		e.spare = append(e.spare, e.last)
	}
	e.last = f
	return nil
}

// Plain reports whether some product or attention runs in FP32, without the tensor cores.
func (e *Executor) Plain() bool { return e.plain }

// Usage returns the totals so far.
func (e *Executor) Usage() Usage { return e.usage }

// Close implements backend.Executor.
func (e *Executor) Close() {
	_ = e.queue.Finish() // each stream may be waiting for the other
	e.side.Close()
	e.host.close()
	e.queue.Close()
}
