package host

import (
	"slices"

	"lathe/internal/graph"
)

// Queue is the part of an executor that holds submitted batches. A batch runs when it is waited for.
type Queue struct{ batches []*graph.Batch }

// Depth implements backend.Executor. Planning ahead would hide nothing here, and would make a new
// request wait one step longer.
func (q *Queue) Depth() int { return 1 }

// Submit implements backend.Executor.
func (q *Queue) Submit(b *graph.Batch) { q.batches = append(q.batches, b) }

// Next removes and returns the oldest batch.
func (q *Queue) Next() *graph.Batch {
	b := q.batches[0]
	q.batches = slices.Delete(q.batches, 0, 1)
	return b
}
