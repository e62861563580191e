package cuda

import (
	"cmp"
	"math"
	"slices"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

// Timing describes the tasks of a step that share a name.
type Timing struct {
	Name string
	Kind backend.KernelKind
	// Count is the number of such tasks in the step. The other fields describe one task.
	Count        int
	Bytes, Flops int
	Time         time.Duration

	// Method names the kernel that the tuner chose, if the stage has a choice. A dense matmul on the tensor cores also
	// has the time of our best kernel, and that of cuBLASLt's best algorithm, which may sum in any order and writes
	// 16-bit results.
	Method        string
	Ours, Library time.Duration
}

// Profile runs a batch and times each kind of task on that batch's tables. No other step may be in flight. The timed
// runs repeat tasks out of order, so the batch's results and what it leaves in the KV cache are meaningless.
func (e *Executor) Profile(b *graph.Batch) ([]Timing, error) {
	f := e.begin(b, nil)
	tasks := e.passes[graph.TargetPass]
	graphs := e.graphs[graph.TargetPass]
	body := smallest(graphs.body, len(e.tables.rows))
	output := smallest(graphs.output, len(e.tables.outputs))
	e.queue.Replay(body.graph)
	if err := e.queue.Finish(); err != nil {
		return nil, err
	}
	size := stepSize{seqs: len(b.Seqs), rows: len(e.tables.rows)}
	for i, seq := range b.Seqs {
		rows := seq.Rows + seq.SpecRows()
		reach := f.seqs[i].slot.reach
		size.keys += reach
		size.pairs += rows*reach - rows*(rows-1)/2
	}

	scratch := e.queue.gpu.newQueue()
	defer scratch.Close()
	timings := e.timeTasks(scratch, tasks.body, body.rows, size)
	if output.rows > 0 {
		timings = append(timings,
			e.timeTasks(scratch, tasks.output, output.rows, stepSize{rows: len(e.tables.outputs)})...)
	}
	if err := scratch.Finish(); err != nil {
		return nil, err
	}
	e.end(f)
	return timings, e.Wait(new(graph.BatchResult))
}

func (e *Executor) timeTasks(q *queue, all []*task, rows int, size stepSize) (timings []Timing) {
	for _, first := range all {
		if slices.ContainsFunc(timings, func(t Timing) bool { return t.Name == first.name }) {
			continue
		}
		tasks := slices.DeleteFunc(slices.Clone(all), func(t *task) bool { return t.name != first.name })
		timing := Timing{Name: first.name, Kind: cmp.Or(first.kind, backend.RowKernel), Count: len(tasks),
			Time: bestTime(q, tasks, rows)}
		if typical := tasks[len(tasks)-1]; typical.cost != nil {
			timing.Bytes, timing.Flops = typical.cost(size)
		}
		if first.servedBy != nil {
			timing.Method = first.servedBy(rows)
		}
		if first.matmul != nil {
			timing.Ours, timing.Library = raceLibrary(q, first.matmul, rows)
		}
		timings = append(timings, timing)
	}
	return timings
}

// TimeKeyGather runs a batch, and returns the time of its collectives other than the all-reduces. That is zero if the
// step gathers no keys. All ranks must call it at the same time, with no other step in flight.
func (e *Executor) TimeKeyGather(b *graph.Batch) (total time.Duration, _ error) {
	f := e.begin(b, nil)
	q := e.queue
	body := smallest(e.graphs[graph.TargetPass].body, len(e.tables.rows))
	var marks []driver.Event
	mark := func() {
		marks = append(marks, q.NewEvent())
		q.Record(marks[len(marks)-1])
	}
	if e.gather.active() {
		for _, t := range e.passes[graph.TargetPass].body {
			if t.gathering != nil {
				q.markCollective = mark
			}
			issueGathering(q, []*task{t}, body.rows)
			q.markCollective = nil
		}
	} else {
		q.Replay(body.graph)
	}
	e.end(f)
	err := e.Wait(new(graph.BatchResult))
	for pair := range slices.Chunk(marks, 2) {
		total += q.Elapsed(pair[0], pair[1])
	}
	return total, err
}

// raceLibrary returns the best time of our kernels and of cuBLASLt's algorithms, over all layers of a matmul's shape.
func raceLibrary(q *queue, m *matmul, rows int) (ours, library time.Duration) {
	race := func(best *time.Duration, taskOf func(layer *matmul) *task) {
		var tasks []*task
		for _, layer := range m.choice.layers {
			tasks = append(tasks, taskOf(layer))
		}
		if took := bestTime(q, tasks, rows); *best == 0 || took < *best {
			*best = took
		}
	}
	for _, k := range m.choice.offered(q.gpu.Device, m, rows) {
		race(&ours, func(layer *matmul) *task { return m.choice.task(layer, k) })
	}
	out := newMatrix(rows, m.outputs, m.operands)
	allocate(q, out.buffer)
	for _, algorithm := range m.unrestrictedAlgorithms(q, rows, out) {
		race(&library, func(layer *matmul) *task {
			return &task{issue: func(q *queue, _ int) { q.Matmul(algorithm, layer.productArgs(out)) }}
		})
	}
	return ours, library
}

// bestTime returns the best of three runs. It repeats a short list of tasks, so that launching the CUDA graph is a
// small part of the time.
func bestTime(q *queue, tasks []*task, rows int) time.Duration {
	best := time.Duration(math.MaxInt64)
	for range 3 {
		best = min(best, q.time(slices.Repeat(tasks, ceilDiv(8, len(tasks))), rows))
	}
	return best
}

// ReadBandwidth measures, in bytes per second, how fast a kernel reads a buffer of about the given size.
func (g *GPU) ReadBandwidth(size int) (float64, error) {
	const width = 4096
	rows := size / (2 * width)
	block := newMatrix(rows, width, arith.BF16)
	if err := g.load(checksumKernel, randomKernel(block.format)); err != nil {
		return 0, err
	}
	q := g.newQueue()
	defer q.Close()
	allocate(q, block.buffer)
	randomize(q, block, rows, probeInputs[block.format])
	sums := q.Pin(8 * checksumBlocks(g.Device))
	took := bestTime(q, []*task{{issue: func(q *queue, _ int) {
		checksum(q, block.at, block.size, sums)
		q.chained = false // the checksum kernel never calls await_inputs, so it must not overlap
	}}}, 0)
	return float64(block.size) / max(took, 1).Seconds(), q.Err()
}
