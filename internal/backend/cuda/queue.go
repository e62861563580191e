package cuda

import (
	"time"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
)

// A queue is a stream that launches kernels by their specs.
type queue struct {
	*driver.Stream
	gpu *GPU
	// chained says that the last work captured was one of our kernels, which the next kernel may overlap.
	capturing, chained bool
	stopwatch          [2]driver.Event
	// counted is set if the queue has no stream, and only counts its work.
	counted *launchCount
	// markCollective, if set, is called before and after each collective.
	markCollective func()
}

func (g *GPU) newQueue() *queue { return &queue{Stream: g.NewStream(), gpu: g} }

// launch queues a loaded kernel. An argument may be a view, a buffer, or anything that driver.Stream.Launch takes.
func (q *queue) launch(spec kernel.Spec, grid driver.Grid, args ...any) {
	if q.counted != nil {
		q.counted.kernels++
		return
	}
	for i, arg := range args {
		switch arg := arg.(type) {
		case view:
			args[i] = kernel.Rows{Data: arg.address(), Stride: int64(arg.stride)}
		case *buffer:
			args[i] = arg.address()
		}
	}
	function, loaded := q.gpu.functions[spec]
	if !loaded {
		panic("cuda: the plan did not list kernel " + spec.Name)
	}
	q.Launch(function, grid, q.chained, args...)
	q.chained = q.capturing
}

func (q *queue) allGather(ranks int, to, from driver.Address, size int) {
	q.collective((ranks-1)*size, func() { q.AllGather(q.gpu.link, ranks, to, from, size) })
}

func (q *queue) allToAll(ranks int, to, from driver.Address, size int) {
	q.collective((ranks-1)*size, func() { q.AllToAll(q.gpu.link, ranks, to, from, size) })
}

func (q *queue) collective(sentBytes int, call func()) {
	if q.counted != nil {
		q.counted.collectives++
		q.counted.sentBytes += sentBytes
		return
	}
	if q.markCollective != nil {
		q.markCollective()
		defer q.markCollective()
	}
	call()
	q.chained = false
}

// A launchCount counts our kernels and NCCL's calls. Each is a node of a CUDA graph. sentBytes go to other ranks.
type launchCount struct{ kernels, collectives, sentBytes int }

// countLaunches returns what some tasks queue for a bucket, with the kernels chosen so far. It needs no device.
func countLaunches(card *driver.Device, tasks []*task, rows int) launchCount {
	q := &queue{gpu: &GPU{Device: card, link: &driver.Link{}}, counted: &launchCount{}}
	for _, t := range tasks {
		t.issue(q, rows)
	}
	return *q.counted
}

// capture records tasks as a CUDA graph, for steps of up to the given rows.
func (q *queue) capture(tasks []*task, rows int) driver.Graph {
	q.capturing = true
	defer func() { q.capturing, q.chained = false, false }()
	return q.Capture(func() {
		for _, t := range tasks {
			t.issue(q, rows)
		}
	})
}

// time returns the mean time of some tasks. They run as a CUDA graph, so that the host's speed plays no part.
func (q *queue) time(tasks []*task, rows int) time.Duration {
	if q.stopwatch[0] == 0 {
		q.stopwatch = [2]driver.Event{q.NewEvent(), q.NewEvent()}
	}
	graph := q.capture(tasks, rows)
	q.Record(q.stopwatch[0])
	q.Replay(graph)
	q.Record(q.stopwatch[1])
	q.Await(q.stopwatch[1])
	return q.Elapsed(q.stopwatch[0], q.stopwatch[1]) / time.Duration(len(tasks))
}

// write queues a copy of values to the device. It is only for start-up, since its pinned memory is not freed until the
// queue closes.
func write[T any](q *queue, to driver.Address, values ...T) {
	pinned := q.Pin(len(values) * sizeOf[T]())
	copy(driver.View[T](pinned), values)
	q.Upload(to, pinned)
}
