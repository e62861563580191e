package sched

import (
	"cmp"
	"container/heap"
	"container/list"
	"math"
)

// An order is the sort key of a sequence or a pin. The smallest is served first, and gives up its memory last.
type order struct {
	priority int
	// Sequences are numbered as they arrive. firstSerial is the number of the conversation's first turn.
	firstSerial, serial int
}

func (a order) compare(b order) int {
	if a.priority != b.priority {
		return cmp.Compare(a.priority, b.priority)
	}
	return cmp.Or(cmp.Compare(a.firstSerial, b.firstSerial), cmp.Compare(a.serial, b.serial))
}

func compareSeqs(a, b *Seq) int { return a.order.compare(b.order) }

const (
	// maxWaitSeconds is how long a sequence can be the longest-waiting one. It is then promoted above every priority,
	// and preempts if it must. That bounds every wait, and upsets the order at most once in this time.
	maxWaitSeconds = 60
	// promoted is the priority of a promoted sequence.
	promoted = math.MinInt
)

// A queue holds the waiting sequences, sorted in three ways.
type queue struct {
	byOrder, bySize seqHeap
	byAge           list.List
	oldestSince     float64 // when the front of byAge became the front
}

// A queuePos is where a waiting sequence is in each of the queue's sortings.
type queuePos struct {
	byOrder, bySize int
	byAge           *list.Element
	// size is about how many tokens the sequence will have when it ends.
	size  int
	since float64 // when it entered the queue
}

func newQueue() queue {
	return queue{
		byOrder: seqHeap{compare: compareSeqs, index: func(q *Seq) *int { return &q.queuePos.byOrder }},
		bySize:  seqHeap{compare: bySize, index: func(q *Seq) *int { return &q.queuePos.bySize }},
	}
}

// bySize sorts by priority, and then puts the smallest sequence first.
func bySize(a, b *Seq) int {
	return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.queuePos.size, b.queuePos.size), compareSeqs(a, b))
}

func (w *queue) Len() int { return w.byAge.Len() }

// front returns the sequence that is first in the order.
func (w *queue) front() *Seq { return w.byOrder.seqs[0] }

func (w *queue) smallest() *Seq { return w.bySize.seqs[0] }

// oldestFew returns up to n of the sequences that have waited longest.
func (w *queue) oldestFew(n int) (seqs []*Seq) {
	for e := w.byAge.Front(); e != nil && len(seqs) < n; e = e.Next() {
		seqs = append(seqs, e.Value.(*Seq))
	}
	return seqs
}

func (w *queue) add(q *Seq, size int, now float64) {
	if w.Len() == 0 {
		w.oldestSince = now
	}
	q.queuePos.size = size
	q.queuePos.since = now
	heap.Push(&w.byOrder, q)
	heap.Push(&w.bySize, q)
	q.queuePos.byAge = w.byAge.PushBack(q)
}

func (w *queue) remove(q *Seq, now float64) {
	if w.byAge.Front() == q.queuePos.byAge {
		w.oldestSince = now
	}
	heap.Remove(&w.byOrder, q.queuePos.byOrder)
	heap.Remove(&w.bySize, q.queuePos.bySize)
	w.byAge.Remove(q.queuePos.byAge)
}

// overdueAt returns when the longest-waiting sequence will be promoted.
func (w *queue) overdueAt() float64 { return w.oldestSince + maxWaitSeconds }

// promoteIfOverdue promotes and returns the longest-waiting sequence if it is overdue. Otherwise it returns nil.
func (w *queue) promoteIfOverdue(now float64) *Seq {
	if w.Len() == 0 || now < w.overdueAt() {
		return nil
	}
	q := w.byAge.Front().Value.(*Seq)
	q.order.priority = promoted
	w.oldestSince = now
	heap.Fix(&w.byOrder, q.queuePos.byOrder)
	heap.Fix(&w.bySize, q.queuePos.bySize)
	return q
}

// A seqHeap implements heap.Interface, and keeps each sequence's index in its queuePos up to date.
type seqHeap struct {
	seqs    []*Seq
	compare func(a, b *Seq) int
	index   func(*Seq) *int
}

func (h *seqHeap) Len() int           { return len(h.seqs) }
func (h *seqHeap) Less(i, j int) bool { return h.compare(h.seqs[i], h.seqs[j]) < 0 }

func (h *seqHeap) Swap(i, j int) {
	h.seqs[i], h.seqs[j] = h.seqs[j], h.seqs[i]
	*h.index(h.seqs[i]) = i
	*h.index(h.seqs[j]) = j
}

func (h *seqHeap) Push(x any) {
	*h.index(x.(*Seq)) = len(h.seqs)
	h.seqs = append(h.seqs, x.(*Seq))
}

func (h *seqHeap) Pop() any {
	last := len(h.seqs) - 1
	h.seqs[last] = nil
	h.seqs = h.seqs[:last]
	return nil
}
