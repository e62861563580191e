package cuda

import (
	"unsafe"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// block returns the block of the pass being planned, and whether that pass is a block drafter's Ops.
func (p *plan) block() (graph.DraftBlock, bool) {
	if p.pass == graph.TargetPass || p.pass.Extends() {
		return graph.DraftBlock{}, false
	}
	d := p.drafters[p.pass.Drafter()]
	return d.Block, d.Kind == graph.BlockDrafter
}

// addBlockSample must follow addSample. Each draft depends on the one before, so each position of the block has its own
// launches, which take that position of every sequence.
func (sp *samplePlanner) addBlockSample(p *plan, op *graph.BlockSample) {
	block, _ := p.block()
	logits := p.views[op.Logits]
	transition := sp.planTransition(p, op)
	spec := p.kernel("draft_sample", "THREADS=%d PART_KEYS=%d", sp.threads, partKeys)
	t := &task{name: "block sample", kind: backend.SamplerKernel, cost: bytesPerRow(logits.rowBytes())}
	t.issue = func(q *queue, rows int) {
		seqs := min(rows, p.limits.Slots)
		liveSeqs := p.field(unsafe.Offsetof(kernel.Step{}.Seqs))
		var none view
		for position := range min(rows, block.Drafts()) {
			if transition != nil {
				transition(q, seqs, position)
			}
			sp.launch(q, spec, seqs, p.step, liveSeqs, p.outputs, -block.FirstOutput(),
				logits, logits.width, graph.BandTokens(logits.width), none, none, 0, position, flag(op.Hidden != nil))
		}
	}
	p.add(op.Logits, t)
}

// planTransition adds the search for each row's candidates, and returns the launch that must precede the sampling of
// each position. It returns nil if the operation has neither a transition nor a confidence head.
func (sp *samplePlanner) planTransition(p *plan, op *graph.BlockSample) func(q *queue, seqs, position int) {
	if op.Rank() == 0 && op.Hidden == nil {
		return nil
	}
	logits, gate, hidden := p.views[op.Logits], p.views[op.Gate], p.views[op.Hidden]
	var candidates *buffer
	var predecessors, successors view
	types := "PREDECESSOR=f32 SUCCESSOR=f32"
	if op.Rank() > 0 {
		candidates = sp.addCandidates(p, op)
		predecessors, successors = p.matrix(op.Predecessors), p.matrix(op.Successors)
		types = "PREDECESSOR=" + predecessors.cType() + " SUCCESSOR=" + successors.cType()
	}
	weights, bias := p.vector(op.Weights), p.vector(op.Bias)
	confidenceWidth := 0
	if op.Hidden != nil {
		confidenceWidth = op.Weights.Len()
	}
	const threads, lanes = 256, 16 // a block scores one candidate with every 16 threads
	spec := p.kernel("draft_transition", "THREADS=%d RANK=%d %s", threads, op.Rank(), types)
	parts := ceilDiv(op.Candidates, threads/lanes) + int(flag(op.Hidden != nil))
	return func(q *queue, seqs, position int) {
		q.launch(spec, driver.Grid{seqs, parts}, p.step, position, logits, candidates, op.Candidates,
			predecessors, successors, gate, hidden, hidden.width, weights, confidenceWidth, bias)
	}
}

// addCandidates plans the search for each output row's candidates, and returns the table that lists them.
func (sp *samplePlanner) addCandidates(p *plan, op *graph.BlockSample) *buffer {
	logits := p.views[op.Logits]
	candidates := reserve[int32](&p.memory, p.limits.Outputs*op.Candidates)
	spec := p.kernel("draft_candidates", "THREADS=%d PART_KEYS=%d", sp.threads, partKeys)
	t := &task{name: "draft candidates", kind: backend.SamplerKernel, cost: bytesPerRow(2 * logits.rowBytes())}
	t.issue = func(q *queue, rows int) {
		q.launch(spec, driver.Grid{min(rows, sp.maxRows), 1},
			p.step, logits, logits.width, graph.BandTokens(logits.width), sp.keys, candidates, op.Candidates)
	}
	p.add(op.Logits, t)
	return candidates
}
