package cuda

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// A samplePlanner plans the sampling of the target model's tokens and of the drafter's. Both use the same launch
// size and scratch.
type samplePlanner struct {
	// The kernels take up to maxRows rows at a time.
	maxRows, threads, sms int
	// For each such row: the logits after bias, penalties and masks, then the segments' best tokens and the shortlist
	// for top-k, and then a counter for the row's blocks.
	adjusted, keys view
	arrivals       *buffer
}

// partKeys is the room, in sort keys, for what each of a row's blocks finds.
const partKeys = 128

// launch divides each row's vocabulary among up to 32 blocks, with at most two blocks for each SM. sampling.cuh says
// why several blocks need two launches.
func (sp *samplePlanner) launch(q *queue, spec kernel.Spec, rows int, args ...any) {
	const prepare, draw = 1, 2
	parts := 1
	for parts < 32 && parts*rows <= sp.sms && rows <= sp.maxRows {
		parts *= 2
	}
	launches := []int{prepare, draw}
	if parts == 1 {
		launches = []int{prepare | draw}
	}
	for _, phases := range launches {
		q.launch(spec, driver.Grid{min(rows, sp.maxRows), parts},
			slices.Concat(args, []any{sp.adjusted, sp.keys, sp.arrivals, phases})...)
	}
}

func (sp *samplePlanner) addSample(p *plan, op *graph.Sample) {
	logits := p.views[op.Logits]
	sp.sms = p.card.SMs
	sp.maxRows = min(p.limits.Outputs, sp.sms)
	sp.threads = min(blockSize(logits.width, 32), 512) // more threads would leave each too few registers
	stride := ceilDiv(logits.width, 32*sp.threads) * 32 * sp.threads
	sp.adjusted = view{buffer: reserve[float32](&p.memory, sp.maxRows*stride), stride: stride}
	keys := sp.threads + partKeys + stride
	sp.keys = view{buffer: reserve[uint64](&p.memory, sp.maxRows*keys), stride: keys}
	sp.arrivals = p.counters(sp.maxRows)
	spec := p.kernel("sample", "THREADS=%d PART_KEYS=%d", sp.threads, partKeys)
	cost := bytesPerRow(logits.rowBytes())
	p.add(op.Logits, &task{name: "sample", kind: backend.SamplerKernel, cost: cost, issue: func(q *queue, rows int) {
		sp.launch(q, spec, rows, p.step, logits, logits.width)
	}})
	p.ending.accept = perSeqTask(p, "accept_tokens", func() []any { return []any{p.step, p.ending.earlierAccepted} })
	p.ending.advance = perSeqTask(p, "advance_slots", func() []any { return []any{p.step} })
}

// addDraftSample must follow addSample.
func (sp *samplePlanner) addDraftSample(p *plan, op *graph.DraftSample) {
	logits := p.views[op.Logits]
	hidden := p.views[op.Hidden]
	outputs := p.outputsOf(op.Logits)
	lead := p.lead()
	const noBlockPosition = -1
	var saved view
	if op.Hidden != nil {
		saved = draftHidden(p)
	}
	spec := p.kernel("draft_sample", "THREADS=%d PART_KEYS=%d", sp.threads, partKeys)
	t := &task{name: "draft sample", kind: backend.SamplerKernel, cost: bytesPerRow(logits.rowBytes())}
	t.issue = func(q *queue, rows int) {
		sp.launch(q, spec, rows, p.step, p.live(op.Logits), outputs, lead,
			logits, logits.width, graph.BandTokens(logits.width), hidden, saved, hidden.width,
			noBlockPosition, flag(false))
	}
	p.add(op.Logits, t)
}

// perSeqTask launches a kernel with one thread for each sequence. args is called once planning is complete.
func perSeqTask(p *plan, name string, args func() []any) *task {
	const threads = 32
	spec := p.kernel(name, "THREADS=%d", threads)
	return &task{name: name, issue: func(q *queue, _ int) {
		q.launch(spec, driver.Grid{ceilDiv(p.limits.Slots, threads), 1}, args()...)
	}}
}
