package cuda

import (
	"cmp"
	"slices"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

// This file lists a plan's CUDA graphs, and the memory that they take.

// cudaGraphs are all those of an executor.
type cudaGraphs struct {
	graphs [graph.Passes]passGraphs
	// endings finish what accept_tokens.cu left undone. They are bucketed by sequences, and the bucket for none only
	// advances the slots. replays are bucketed likewise.
	endings, replays []bucket
}

// passGraphs are one pass's CUDA graphs. The target pass also has an output graph for no rows, which only runs
// accept_tokens.cu.
type passGraphs struct{ body, output []bucket }

type bucket struct {
	rows  int
	graph driver.Graph
}

// smallest returns the first bucket that holds the given rows.
func smallest(buckets []bucket, rows int) bucket {
	return buckets[slices.IndexFunc(buckets, func(b bucket) bool { return b.rows >= rows })]
}

// captureAll calls capture for each of the plan's CUDA graphs. A tower has none.
func (p *plan) captureAll(capture func(tasks []*task, rows int) driver.Graph) (all cudaGraphs) {
	if p.tower != nil {
		return all
	}
	// series stops at the first size that holds maxRows.
	series := func(tasks []*task, sizes []int, maxRows int) (found []bucket) {
		for i := 0; len(tasks) > 0 && i < len(sizes) && (i == 0 || sizes[i-1] < maxRows); i++ {
			found = append(found, bucket{sizes[i], capture(tasks, sizes[i])})
		}
		return found
	}
	limits, end := p.limits, p.ending
	for pass, tasks := range p.passes {
		g := &all.graphs[pass]
		maxRows := limits.Rows
		blockRows := 0
		switch pass := graph.Pass(pass); {
		case pass == graph.TargetPass:
			g.output = series([]*task{end.accept}, []int{0}, 0)
			tasks.output = append(slices.Clip(tasks.output), end.accept)
		case !pass.Extends():
			maxRows = limits.SpecRows
			if len(tasks.body) > 0 { // a block has its rows however few drafts are wanted
				blockRows = p.drafters[pass.Drafter()].Block.Rows * min(limits.Slots, limits.SpecRows/2)
			}
		}
		g.body = series(tasks.body, buckets(limits.Rows), max(maxRows, blockRows))
		g.output = append(g.output, series(tasks.output, buckets(limits.Outputs), maxRows)...)
	}
	all.endings = series([]*task{end.advance}, []int{0}, 0)
	if len(end.commits) > 0 {
		tasks := append(slices.Clip(end.commits), end.advance)
		all.endings = append(all.endings, series(tasks, buckets(limits.Slots), limits.Slots)...)
	}
	all.replays = series(end.replays, buckets(limits.Slots), limits.Slots)
	return all
}

// estimatedNodeBytes is the device memory that a node of a CUDA graph is assumed to take, unless it is measured to take
// more. NVIDIA does not document it.
const estimatedNodeBytes = 4 << 10

// graphBytes returns the memory of the plan's CUDA graphs. NCCL's kernels have 4 KiB of parameters, so each collective
// counts as two nodes.
func (p *plan) graphBytes() int {
	nodes := 0
	type counted struct {
		first *task
		rows  int
	}
	// Counting is slow, and only the small buckets differ much, so the others are counted as the largest.
	known := map[counted]launchCount{}
	p.captureAll(func(tasks []*task, rows int) driver.Graph {
		key := counted{tasks[0], maxOneShotRows}
		if rows > maxOneShotRows {
			key.rows = p.limits.Rows
		}
		count, found := known[key]
		if !found {
			count = countLaunches(p.card, tasks, key.rows)
			known[key] = count
		}
		nodes += count.kernels + 2*count.collectives
		return 0
	})
	return nodes * max(p.card.GraphNodeBytes, estimatedNodeBytes)
}

// MeasureGraphs sets GraphNodeBytes, by capturing a large CUDA graph and seeing how much free memory it has taken. The
// KV cache's address and size are captured in the real graphs, so those cannot be measured until it is too late.
func (g *GPU) MeasureGraphs() error {
	const nodes = 4096 // the driver allocates in blocks of 2 MiB
	// Another program may allocate meanwhile, so a figure that no driver could need is not believed.
	const maxNodeBytes = 64 << 10
	if err := g.load(copyKernel); err != nil {
		return err
	}
	q := g.newQueue()
	defer q.Close()
	before, _, errBefore := g.Memory()
	q.capture(slices.Repeat([]*task{{issue: func(q *queue, _ int) {
		q.launch(copyKernel, driver.Grid{1, 1}, driver.Address(0), 0, 0, 0)
	}}}, nodes), 0)
	errCapture := q.Finish()
	after, _, errAfter := g.Memory()
	g.GraphNodeBytes = min((before-after)/nodes, maxNodeBytes)
	return cmp.Or(errBefore, errCapture, errAfter)
}
