package cuda

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/progress"
	"lathe/internal/sample"
)

// Options change how fast a program runs, never what it computes.
type Options struct {
	// Shuffle, if set, makes every choice among equivalent kernels at random. Checks use it to show that the kernels
	// really are equivalent.
	Shuffle *rand.Rand
	// Log, if set, is told how the pinning of the host tier goes, and when a kernel is refused.
	Log *slog.Logger
	// CacheTuning keeps the tuner's choices beside the compiled kernels, and uses those that it finds there. It is for
	// a server, so it also rules out every fast kernel that Guard has not passed, and all of them if Guard is nil.
	CacheTuning bool
	// Guard, if set, restricts the fast kernels to those that it has passed. With neither a Guard nor CacheTuning, they
	// run untried. That is only for checks and tests, whose processes may crash.
	Guard *Guard
	// CustomAllReduce makes the ranks of a small step write each other's memory, instead of calling NCCL.
	CustomAllReduce bool
	// Inspect lists the values that Executor.Inspect can read. They are stored in FP32.
	Inspect []*graph.Value
	// PinLater leaves it to the caller of Ranks.Compile to call PinHostTiers, once all else has loaded.
	PinLater bool

	host hostShare // set by Ranks.Compile if the GPU is one of several ranks
}

// Executor implements backend.Executor.
type Executor struct {
	*plan
	queue   *queue
	side    *queue // for the offloads and restores that run during a step
	vocab   int
	shuffle *rand.Rand
	cudaGraphs

	// expertsPerRow is the Width of the program's Routing.
	expertsPerRow int

	running     []*slot
	pageTables  [][]int32 // a copy of each slot's main page table
	pendingRows pendingRows
	tables      tables
	inFlight    []*frame // oldest first
	held        *frame   // the newest frame, if it gathers keys or lacks masks, until all of it is queued
	last        *frame   // the last finished frame, whose end event is still needed
	spare       []*frame
	usage       Usage

	host       hostShare
	transfers  []kernel.Transfer // scratch
	imagePages []int32           // a tower's page table
}

// Usage is how the device has spent its time, by its own clock.
type Usage struct {
	Steps int
	// Idle is the gap between steps that were submitted back to back. Drafting is the part of Busy spent in the
	// drafter.
	Busy, Idle, Drafting time.Duration
}

// overhead allows for the memory that the driver allocates itself, for kernels and its own tables. It also covers
// either the custom all-reduce's mailbox of at most 16 MiB, or a tower's cuBLASLt workspace.
const overhead = 128 << 20

// Footprint returns the bytes that Compile takes, whichever fast kernels it may use. It needs only the card's
// description.
func Footprint(card *driver.Device, program *graph.Program, limits backend.Limits) (backend.Footprint, error) {
	p, err := newPlan(card, program, limits, Options{})
	if err != nil {
		return backend.Footprint{}, err
	}
	f := backend.Footprint{Weights: footprint(p.weights), Working: footprint(p.working) + p.graphBytes() + overhead,
		Page: p.cache.pageBytes(), StatePages: p.cache.statePages}
	f.Working += p.moe.libraryGraphBytes(card)
	for _, table := range p.pinned {
		f.Host += table.Bytes()
	}
	return f, nil
}

// Compile loads the program's weights and returns an executor for it.
func (g *GPU) Compile(program *graph.Program, limits backend.Limits, o Options) (*Executor, error) {
	p, err := newPlan(g.Device, program, limits, o)
	if err == nil {
		err = g.loadKernels(p, o)
	}
	if err != nil {
		return nil, err
	}
	if o.host.hostTier == nil {
		o.host.hostTier = newHostTier([]*GPU{g}, limits, p.cache.pageBytes(), o.Log)
	}
	e := &Executor{plan: p, queue: g.newQueue(), side: g.newQueue(), host: o.host,
		vocab: program.Vocab(), shuffle: o.Shuffle, running: make([]*slot, limits.Slots),
		pageTables: make([][]int32, limits.Slots), pendingRows: newPendingRows(p),
		expertsPerRow: program.Routing().Width(), tables: tables{hasState: p.cache.statePages > 0}}
	if err := e.prepare(o); err != nil {
		e.Close()
		if driver.OutOfMemory(err) {
			err = fmt.Errorf("the GPU's memory ran out (%w); "+
				"stop the other programs that use it, or lower --gpu-memory-utilization", err)
		}
		return nil, err
	}
	return e, nil
}

func (e *Executor) prepare(o Options) error {
	q := e.queue
	allocate(q, append(slices.Concat(e.weights, e.working), e.cache.buffer)...)
	if e.tower != nil && q.gpu.BLAS != nil {
		q.UseOwnBLASWorkspace() // a tower runs during the steps of another executor
	}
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
	resumePinning := pausePinning()
	err := e.tune(o)
	resumePinning()
	if err != nil {
		return err
	}

	if t := e.tower; t != nil {
		e.spare = append(e.spare, newFrame(q.Stream, chunkBytes+e.limits.Rows*4*max(t.In, t.Out)))
		return q.Finish()
	}
	capturing := q.gpu.Progress.Begin(progress.Capturing, 0)
	e.cudaGraphs = e.captureAll(func(tasks []*task, rows int) driver.Graph {
		defer capturing.Add(1)
		return q.capture(tasks, rows)
	})
	capturing.End()
	// Frames are sized for the largest step now, because pinning memory later could deadlock: pinning may wait for
	// every GPU to be idle, while another GPU waits in a collective for this rank.
	room := chunkBytes + (e.limits.Rows+e.limits.Slots)*ceilDiv(e.limits.Embedding, 4)*16
	room += e.limits.Rows * e.expertsPerRow * sizeOf[uint16]()
	if q.gpu.link != nil {
		room += min(maxFrameBytes, e.limits.Slots*4*(e.limits.Longest()+2*e.vocab)) + e.gather.uploadBytes()
		room += (e.limits.Outputs*sizeOf[sample.Scored]() + e.limits.Slots*4) * sample.MaxTopLogprobs
	}
	for range e.Depth() + 1 {
		e.spare = append(e.spare, newFrame(q.Stream, room))
	}
	return q.Finish()
}

// Depth implements backend.Executor.
func (e *Executor) Depth() int { return 2 }

// StatePages implements backend.Executor.
func (e *Executor) StatePages() int { return e.cache.statePages }

// Submit implements backend.Executor.
func (e *Executor) Submit(b *graph.Batch, masks backend.MaskSource) {
	e.host.pinOnDemand()
	e.issueHeld()
	f := e.begin(b, masks)
	if f.lacksMasks {
		e.queue.Record(f.downloaded)
	}
	if len(b.Seqs) > 0 && !e.gather.active() {
		e.queue.Replay(smallest(e.graphs[graph.TargetPass].body, len(e.tables.rows)).graph)
	}
	// The caller must first collect the step ahead if this step's masks depend on that one's tokens. It should also do
	// so if this step gathers keys, because issuing such a step takes most of its duration.
	e.held = f
	mustWait := f.queued && (f.lacksMasks || e.gather.active())
	if !mustWait {
		e.issueHeld()
	}
}

// issueHeld queues the rest of the held step, if there is one.
func (e *Executor) issueHeld() {
	if e.held == nil {
		return
	}
	if e.gather.active() {
		// NCCL takes no collective outside a CUDA graph while a graph is unfinished. The queue keeps any error.
		_ = e.queue.Finish()
		bucket := smallest(e.graphs[graph.TargetPass].body, len(e.tables.rows))
		issueGathering(e.queue, e.passes[graph.TargetPass].body, bucket.rows)
	}
	if e.held.lacksMasks {
		e.supplyMasks(e.held)
	}
	e.end(e.held)
	e.held = nil
}

// begin queues a step's page copies and draft passes, and uploads the tables of its target pass.
func (e *Executor) begin(b *graph.Batch, masks backend.MaskSource) *frame {
	if len(e.spare) == 0 {
		e.spare = append(e.spare, newFrame(e.queue.Stream, chunkBytes))
	}
	f := e.spare[len(e.spare)-1]
	f.reset(b, masks)
	f.queued = len(e.inFlight) > 0
	e.spare = e.spare[:len(e.spare)-1]
	e.inFlight = append(e.inFlight, f)

	e.settlePending(f)
	e.copyFirst(f)
	e.queue.Record(f.begin)
	e.copyBeside(f)
	e.admit(f)
	for n := 0; len(e.drafters) > 0 && e.stageDraftPass(f, n); n++ {
		e.replay(graph.DraftPass(b.Drafter), len(e.tables.outputs))
		f.hasDraftPass = true
	}
	if f.hasDraftPass {
		e.queue.Record(f.drafted)
	}
	e.stageTargetPass(f)
	return f
}

func (e *Executor) replay(pass graph.Pass, outputs int) {
	e.queue.Replay(smallest(e.graphs[pass].body, len(e.tables.rows)).graph)
	if outputs > 0 {
		e.queue.Replay(smallest(e.graphs[pass].output, outputs).graph)
	}
}

// end queues everything after the body of the target pass.
func (e *Executor) end(f *frame) {
	t := &e.tables
	e.queue.Replay(smallest(e.graphs[graph.TargetPass].output, len(t.outputs)).graph)
	f.hasSeeds = t.seeds > 0
	if f.hasSeeds {
		e.queue.Record(f.sampled)
	}
	for i, d := range e.drafters {
		switch {
		case d.Extend == nil || len(t.seqs) == 0:
		case f.batch.Seeds(i):
			e.replay(graph.ExtendPass(i), t.seeds)
		default:
			e.replay(graph.ExtendPass(i), 0)
		}
	}
	if t.specRows > 0 && len(e.ending.commits) > 0 {
		e.queue.Replay(smallest(e.endings, len(t.seqs)).graph)
	} else if t.unfinished {
		e.queue.Replay(e.endings[0].graph)
	}
	if f.hasSideCopies {
		e.queue.WaitEvent(f.copied)
	}
	e.queue.Record(f.end)
}

// Wait implements backend.Executor.
func (e *Executor) Wait(result *graph.BatchResult) error {
	f, q := e.inFlight[0], e.queue
	if f == e.held {
		e.issueHeld()
	}
	e.inFlight = slices.Delete(e.inFlight, 0, 1)
	q.Await(f.end)
	e.usage.Steps++
	e.usage.Busy += q.Elapsed(f.begin, f.end)
	if f.queued && e.last != nil {
		e.usage.Idle += q.Elapsed(e.last.end, f.begin)
	}
	var drafting time.Duration
	if f.hasDraftPass {
		drafting = q.Elapsed(f.begin, f.drafted)
	}
	if f.hasSeeds {
		drafting += q.Elapsed(f.sampled, f.end)
	}
	e.usage.Drafting += drafting
	if err := e.Err(); err != nil {
		return err
	}
	e.collect(f, result)
	result.DraftSeconds = drafting.Seconds()
	if e.last != nil {
		e.spare = append(e.spare, e.last)
	}
	e.last = f
	return nil
}

// Err returns the first error, even that of a step that has only been submitted.
func (e *Executor) Err() error {
	return cmp.Or(e.queue.gpu.link.Err(), e.host.err, e.queue.Err(), e.side.Err())
}

// Plain reports whether some matmul or attention runs in FP32, without the tensor cores.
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
