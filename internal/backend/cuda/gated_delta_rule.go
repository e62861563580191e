package cuda

import (
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

// addGatedDeltaRule plans a linear attention layer. With speculation, the same kernel also replays accepted rows by
// itself, as pending.go describes.
func addGatedDeltaRule(p *plan, op *graph.GatedDeltaRule) {
	heads, group, keyDim, valueDim := op.Dims()
	qs, ks, vs := p.views[op.Q], p.views[op.K], p.views[op.V]
	decay := p.views[op.Decay]
	beta := p.views[op.Beta]
	out := p.value(op.Out)
	firstCell := p.cache.cells.Of(op.State, 0, 0)
	const blockColumns = 32
	spec := p.kernel("gated_delta_rule", "KEY_DIM=%d FACTORS=%d BLOCK_COLUMNS=%d OUT=%s",
		keyDim, op.Decay.Width/heads, blockColumns, out.cType())
	blocks := heads * ceilDiv(valueDim, blockColumns)
	stores := p.pass == graph.TargetPass || p.pass.Extends()
	launch := func(q *queue, seqs int, pendingCounts *buffer) {
		q.launch(spec, driver.Grid{blocks, seqs}, p.step, qs, ks, vs, decay, beta, group, valueDim, firstCell,
			p.logs[op.State], flag(stores), pendingCounts, out)
	}
	if stores && p.limits.SpecRows > 0 {
		p.ending.replays = append(p.ending.replays, &task{issue: func(q *queue, seqs int) { launch(q, seqs, nil) }})
	}
	var pendingCounts *buffer
	if p.pass.Extends() {
		if p.ending.earlierAccepted == nil {
			p.ending.earlierAccepted = reserve[int32](&p.memory, p.limits.Slots)
		}
		pendingCounts = p.ending.earlierAccepted
	}
	p.add(op.Out, &task{name: "gated delta rule", kind: backend.DeltaRuleKernel, issue: func(q *queue, rows int) {
		launch(q, min(rows, p.limits.Slots), pendingCounts)
	}, cost: func(size stepSize) (bytes, flops int) {
		stateBytes := 2 * 4 * size.seqs * op.State.Heads * op.State.Width // read and written
		return stateBytes + 4*size.rows*(2*qs.width+2*vs.width+decay.width), 7 * size.rows * keyDim * vs.width
	}})
}
