// Package cpu runs programs on the host's cores. The target model's results have the same bits as on the reference back
// end. A drafter's may differ, because anchors and rescoring bring its logits closer to the target model's.
//
// Compile packs the weights, plans memory and splits the program into stages. A stage is a set of independent tasks,
// and threads synchronize only between stages. A step allocates nothing.
package cpu

import (
	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
	"lathe/internal/progress"
	"lathe/internal/sample"
)

// Options change how fast a program runs, never what it computes.
type Options struct {
	Threads int
	ISA     kernel.ISA
	// Link connects this rank to the other tensor-parallel ranks. It is nil if there is only one rank.
	Link *host.Link
	// LazyDrafter makes Compile skip a self-drafter's matrices. LoadDrafter quantizes them later.
	LazyDrafter bool
	// Progress, which may be nil, follows the loading of the weights.
	Progress *progress.Reporter
}

type executor struct {
	host.Queue
	isa        kernel.ISA
	limits     backend.Limits
	slots      *host.Slots
	link       *host.Link
	passes     [graph.Passes][]stage
	replay     []stage
	stages     []stage      // of the pass being bound
	lastLinear *linearStage // of the pass being bound
	pool       *pool
	// These are set only for a vision tower. savedHidden holds the hidden states between its segments, in slots of
	// slotFloats numbers.
	segments    [][]stage
	savedHidden []float32
	slotFloats  int

	mappings [][]byte
	matrices map[*graph.Weight]kernel.Panels
	vectors  map[*graph.Weight][]float32
	pending  []pendingMatrix // the drafter's matrices that LoadDrafter has yet to quantize
	values   []kernel.Rows   // the activations, by value ID; N is not set
	rounded  kernel.Rows     // the BF16 inputs of the next linear stage
	partials []float32       // attention's partial results for each span
	anchors  anchors
	logs     map[*graph.State]kernel.Rows
	angles   map[*graph.Rope]kernel.Rows // of the pass being bound

	pageLayout
	cache, hostTier []byte
	prefaulter      prefaulter
	groupings       map[*graph.TopKRouter]*grouping
}

// A worker is one thread's private memory.
type worker struct {
	sleeper
	thread   int
	sampler  *sample.Sampler
	scratch  []float32
	totals   []arith.Softmax
	sortKeys []uint32 // a sparse indexer's sort keys
	int8     int8Rows
	widened  []byte // quantized weights, converted to BF16
}

// needScratch grows each worker's scratch to at least the given number of floats, and its softmax totals to at least
// the given number of queries.
func (e *executor) needScratch(floats, queries int) {
	for _, w := range e.pool.workers {
		if len(w.scratch) < floats {
			w.scratch = make([]float32, floats)
		}
		if len(w.totals) < queries {
			w.totals = make([]arith.Softmax, queries)
		}
	}
}

// A scratchArena hands out a worker's scratch as matrices.
type scratchArena []float32

func (c *scratchArena) rows(n, width int) kernel.Rows {
	m := kernel.Rows{Data: *c, Stride: stride(width), N: n}
	*c = (*c)[n*stride(width):]
	return m
}

// Compile loads the program's weights and returns an executor for it.
func Compile(p *graph.Program, limits backend.Limits, o Options) (backend.Executor, error) {
	e, err := newExecutor(p, limits, o)
	if err != nil {
		return nil, err
	}
	for pass := range graph.Passes {
		e.passes[pass] = e.bindAll(p.Pass(pass))
	}
	e.bindReplay(p)
	return e, nil
}

func newExecutor(p *graph.Program, limits backend.Limits, o Options) (*executor, error) {
	e := &executor{isa: o.ISA, link: o.Link, limits: limits, slots: host.NewSlots(limits, p.Drafters),
		groupings: map[*graph.TopKRouter]*grouping{}}
	workers := make([]*worker, o.Threads)
	for i := range workers {
		workers[i] = &worker{sampler: sample.New(p.Vocab(), o.ISA)}
	}
	e.pool = newPool(workers)

	err := e.allocate(p)
	if err == nil {
		err = e.load(p, o)
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

// bindAll returns the stages that compute one pass.
func (e *executor) bindAll(ops []graph.Op) []stage {
	e.lastLinear = nil
	e.stages = nil
	e.angles = map[*graph.Rope]kernel.Rows{}
	for _, group := range split(ops) {
		e.bind(group)
	}
	return e.stages
}

// allocate reserves all memory except the weights'.
func (e *executor) allocate(p *graph.Program) error {
	offsets, floats := planActivations(p, e.limits)
	rounded := roundedFloats(p, e.limits)
	kept := savedHiddenFloats(p, e.limits)
	memory, err := e.reserve(4 * (floats + rounded + kept + partialFloats(p, e.limits)))
	if err != nil {
		return err
	}
	e.rounded = kernel.Rows{Data: asFloats(memory)[floats:], Stride: roundedStride(p, e.limits)}
	e.savedHidden = e.rounded.Data[rounded:]
	e.partials = e.savedHidden[kept:]
	for _, v := range p.Values {
		e.values = append(e.values, kernel.Rows{Data: asFloats(memory)[offsets[v.ID]:], Stride: stride(v.Width)})
	}
	e.anchors = newAnchors(p)
	if err := e.allocateLogs(p); err != nil {
		return err
	}
	e.pageLayout = planPage(p, e.limits)
	e.slots.UseCacheGroups(e.groups)
	e.slots.UseRouting(p.Routing())
	e.cache, err = e.reserve((e.limits.Pages + e.limits.HostPages) * e.pageBytes)
	if err != nil {
		return err
	}
	e.hostTier = e.cache[e.limits.Pages*e.pageBytes:]
	return nil
}

// Wait implements backend.Executor. Submit only queues a batch, and Wait runs the oldest queued batch.
func (e *executor) Wait(result *graph.BatchResult) error {
	job := e.Next()
	b := job.Batch
	for _, c := range b.Evictions {
		copy(e.hostPage(c.To), e.page(c.From))
	}
	for _, c := range b.Copies {
		copy(e.page(c.To), e.page(c.From))
	}
	for _, c := range b.Saves {
		copy(e.hostPage(c.To), e.page(c.From))
	}
	for _, c := range b.Loads {
		copy(e.page(c.To), e.hostPage(c.From))
	}
	if len(b.Seqs) == 0 {
		result.Reset(b)
		return nil
	}
	e.anchors.begin(b.Seqs)
	e.prefaulter.note(b.Seqs, e.pageBytes)
	e.slots.Step(job, result, e)
	return nil
}

// Compute implements host.Computer.
func (e *executor) Compute(pass graph.Pass) { e.run(e.passes[pass]) }

// Replay implements host.Computer.
func (e *executor) Replay() { e.run(e.replay) }

func (e *executor) run(stages []stage) {
	for _, s := range stages {
		if tasks := s.prepare(); tasks > 0 {
			e.pool.run(s, tasks)
		}
	}
}

func (e *executor) Close() {
	e.pool.close()
	for _, memory := range e.mappings {
		unmapMemory(memory)
	}
	e.mappings = nil
}

func (e *executor) page(n int32) []byte { return e.cache[int(n)*e.pageBytes:][:e.pageBytes] }

func (e *executor) HostPage(n int32) [][]byte { return [][]byte{e.hostPage(n)} }

func (e *executor) hostPage(n int32) []byte { return e.hostTier[int(n)*e.pageBytes:][:e.pageBytes] }

// rows returns how many rows a value has in this step.
func (e *executor) rows(v *graph.Value) int {
	if v.OutputRowsOnly {
		return len(e.slots.Outputs)
	}
	return len(e.slots.Rows)
}

func (e *executor) row(v *graph.Value, r int) []float32 { return e.values[v.ID].Row(r, v.Width) }

func ceilDiv(a, b int) int { return (a + b - 1) / b }
