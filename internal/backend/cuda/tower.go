package cuda

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// CompileTower loads a vision tower's weights and returns its encoder. The encoder has its own stream, so it may run
// during an executor's steps.
func (g *GPU) CompileTower(p *graph.Program, limits backend.Limits, o Options) (backend.Encoder, error) {
	e, err := g.Compile(p, limits, o)
	if err != nil {
		return nil, err
	}
	return e, nil
}

// endSegment makes a segment of the tasks that were added since the previous segment.
func (p *plan) endSegment() {
	p.segments = append(p.segments, p.passes[graph.TargetPass].body[len(slices.Concat(p.segments...)):])
	clear(p.angles)
}

// Encode implements backend.Encoder, for the executor of a tower. A slice launches a few large kernels, so it needs no
// CUDA graph.
func (e *Executor) Encode(s *graph.Slice) error {
	f := e.spare[0]
	t := &e.tables
	patches := s.Image.Len()
	f.reset(&graph.Batch{}, nil)
	t.reset()
	patch(f, e.slots, 0, kernel.Slot{Computed: int32(s.First), Length: int32(patches)})
	for len(e.imagePages)*graph.PageTokens < patches {
		e.imagePages = append(e.imagePages, int32(len(e.imagePages)))
	}
	patch(f, e.pages, 0, e.imagePages...)
	for _, g := range e.attention.groups {
		g.addSeq(tiledSeq{rows: s.Rows, context: patches})
	}

	data := place[float32](f, len(s.Data))
	image := pin(f, []graph.ImageSpan{s.Image})
	width := len(s.Data) / s.Rows
	if s.Segment == 0 {
		copy(data, s.Data)
	}
	for r := range s.Rows {
		t.rows = append(t.rows, kernel.Row{Offset: int32(r), Images: 1, Image: image,
			Embedding: [2]kernel.Pointer[float32]{addressOf(data[r*width:])}})
	}
	e.upload(f)
	sizes := buckets(e.limits.Rows)
	bucket, _ := slices.BinarySearch(sizes, s.Rows)
	for _, task := range e.segments[s.Segment] {
		task.issue(e.queue, sizes[bucket])
	}
	err := e.queue.Finish()
	if s.Segment > 0 {
		copy(s.Data, data)
	}
	return err
}
