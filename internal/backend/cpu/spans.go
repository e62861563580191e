package cpu

import (
	"cmp"
	"slices"

	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// A spanStage is split-KV attention, as in flash decoding: it computes the spans of sequences that have a long context
// and few rows. A task is one span with all its heads, so any number of threads can share a sequence, and each thread
// reads contiguous parts of its pages.
//
// Sequences that share a span through the prefix cache attend to it in one task, up to a block's worth of rows. The
// span is then read from memory once, and their queries fill the tiles together.
type spanStage struct {
	*attentionStage
	readers []reader // sorted so that readers with a common prefix are neighbours
}

// A reader is a block whose spans the spanStage computes.
type reader struct {
	block
	// pages are those that all of the block's rows see in full. A block that has outgrown its sliding window lists
	// none, and so shares no span.
	pages []int32
	spans int
	// The reader's first sharedSpans spans are computed in the tasks of the previous reader. Each of its other spans
	// has a task of its own, and end is the number after the last of those tasks.
	sharedSpans, end int
}

const (
	// A spanStage takes the sequences that have at most maxSplitRows rows and at least minSplitSpans spans.
	maxSplitRows, minSplitSpans = 8, 2
	// maxPartialFloats holds one row of Qwen3.8-27B at a million tokens. Rows that do not fit are left to the
	// attentionStage, which has a task for each head.
	maxPartialFloats = 32 << 20
	spanPages        = graph.SpanTokens / graph.PageTokens
)

// partialFloats returns the size of the buffer for the results of spans.
func partialFloats(p *graph.Program, limits backend.Limits) (floats int) {
	spans := ceilDiv(limits.Longest(), graph.SpanTokens)
	for _, op := range p.AllOps() {
		if op, ok := op.(*graph.Attention); ok && !tokenMajor(op) && !op.NonCausal {
			floats = max(floats, min(limits.Rows, maxSplitRows*limits.Slots)*spans*rowPartial(op))
		}
	}
	return min(floats, maxPartialFloats)
}

// rowPartial returns the size of one row's results for one span. Each head has its weighted sum of values, and then its
// softmax maximum and sum.
func rowPartial(op *graph.Attention) int { return op.Heads * (op.HeadDim + 2) }

func (s *spanStage) prepare() (tasks int) {
	s.blocks = s.e.cutRuns(s.blocks[:0], s.blockRows)
	s.readers = s.readers[:0]
	room := s.e.partials
	totalWork := 0 // pairs of a row and a span
	for i, b := range s.blocks {
		first := &s.e.slots.Rows[b.first]
		last := &s.e.slots.Rows[b.first+b.rows-1]
		firstSpan := s.op.FirstKey(first.ContextLen(s.op)-1) / graph.SpanTokens
		spans := ceilDiv(last.ContextLen(s.op), graph.SpanTokens) - firstSpan
		size := spans * b.rows * rowPartial(s.op)
		if last.Before+last.After < maxSplitRows && spans >= minSplitSpans && size <= len(room) {
			s.blocks[i].partials = room[:size]
			room = room[size:]
			totalWork += spans * b.rows
			s.blocks[i].firstSpan = firstSpan
			r := reader{block: s.blocks[i], spans: spans}
			if s.op.FirstKey(last.ContextLen(s.op)-1) == 0 {
				r.pages = s.e.pageTable(s.op.Cache, b.first)[:first.ContextLen(s.op)/graph.PageTokens]
			}
			s.readers = append(s.readers, r)
		}
	}
	slices.SortFunc(s.readers, bySpans)
	// A task's rows must fit a block's scratch, and be no more than one thread's share of the work.
	rows := 0
	maxRows := min(s.blockRows, totalWork/len(s.e.pool.workers))
	for i := range s.readers {
		r := &s.readers[i]
		rows += r.rows
		if i > 0 && rows <= maxRows {
			r.sharedSpans = commonSpans(s.readers[i-1].pages, r.pages)
		}
		if r.sharedSpans == 0 {
			rows = r.rows
		}
		tasks += r.spans - r.sharedSpans
		r.end = tasks
	}
	return tasks
}

// bySpans orders readers by their pages. It compares only one page of each span, since every layer sorts while the
// other threads wait.
func bySpans(a, b reader) int {
	for page := spanPages - 1; page < min(len(a.pages), len(b.pages)); page += spanPages {
		if a.pages[page] != b.pages[page] {
			return cmp.Compare(a.pages[page], b.pages[page])
		}
	}
	return len(a.pages)/spanPages - len(b.pages)/spanPages
}

// commonSpans returns the number of whole spans with which two page tables both start.
func commonSpans(a, b []int32) int {
	n := 0
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n / spanPages
}

// hasOwners hides the method of attentionStage: a span belongs to no thread's rows.
func (s *spanStage) hasOwners() bool { return false }

func (s *spanStage) run(w *worker, task int) {
	from, _ := slices.BinarySearchFunc(s.readers, task+1, func(r reader, end int) int { return r.end - end })
	span := s.readers[from].spans - (s.readers[from].end - task)
	to := from + 1
	for to < len(s.readers) && s.readers[to].sharedSpans > span {
		to++
	}
	for head := range s.op.Cache.Heads {
		scratch := scratchArena(w.scratch)
		a := s.attend(&scratch, s.readers[from].block, head)
		for _, r := range s.readers[from+1 : to] {
			a.add(r.block)
		}
		a.spanStart = (a.firstSpan + span) * graph.SpanTokens
		// Prefetching the next head keeps memory busy. It read 22.9 GB/s instead of 19.5, on a machine that reads
		// weights at 24.9.
		if head+1 < s.op.Cache.Heads {
			a.keys.Ahead = headBytes(a.dim, a.keys.DType)
			a.values.Ahead = a.keys.Ahead
		}
		owner := from
		before := 0 // the queries of the readers before owner
		a.span(func(first int, sums kernel.Rows) {
			for r, part := range a.parts[:sums.N] {
				if first+r-before == s.readers[owner].rows*a.group {
					owner++
					before = first + r
				}
				partial := a.partialRows(s.readers[owner].block).Row(first+r-before, a.dim+2)
				copy(partial, sums.Row(r, a.dim))
				partial[a.dim], partial[a.dim+1] = part.Max, part.Sum
			}
		})
	}
}

// partialRows returns where a block's queries store their results for the current span and head.
func (a *attend) partialRows(b block) kernel.Rows {
	span := a.spanStart/graph.SpanTokens - b.firstSpan
	first := (span*a.op.Cache.Heads + a.head) * b.rows * a.group
	return kernel.Rows{Data: b.partials[first*(a.dim+2):], Stride: a.dim + 2, N: b.rows * a.group}
}
