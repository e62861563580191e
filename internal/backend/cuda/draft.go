package cuda

import (
	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file plans what only speculative decoding needs: the MTP head's hidden state, and the logs. A log holds a
// recurrent layer's inputs for the speculative rows, because the state must not take them until they are accepted.

func addLoadDraftHidden(p *plan, op *graph.LoadDraftHidden) {
	const threads = 256
	planOut := p.value
	if op.First > 0 {
		planOut = p.indices
	}
	out := planOut(op.Out)
	saved := draftHidden(p)
	spec := p.kernel("load_draft_hidden", "THREADS=%d OUT=%s", threads, out.cType())
	p.add(op.Out, &task{name: "load draft hidden", issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, ceilDiv(out.width, threads)}, p.step, saved, op.First, out, out.width)
	}})
}

// draftHidden returns the matrix that has the seeded MTP head's last hidden state for each slot.
func draftHidden(p *plan) view {
	if p.savedHidden.buffer == nil {
		p.savedHidden = newMatrix(p.limits.Slots, graph.SavedHiddenWidth(p.drafters), arith.F32)
		p.savedHidden.padded = true // so that it starts as zeros
		p.working = append(p.working, p.savedHidden.buffer)
	}
	return p.savedHidden
}

// planLogs plans every log, and the kernel that commits accepted rows to the convolution states.
func planLogs(p *plan, program *graph.Program) {
	ops, _ := program.Logged()
	var convStates []*graph.State
	for _, op := range ops {
		width := op.Traits().LogWidth
		state := op.Traits().State
		rows := p.limits.SpecRows
		if _, ok := op.(*graph.GatedDeltaRule); ok {
			rows *= 2 // a step reads the previous step's rows while it writes its own
		}
		p.logs[state] = view{buffer: reserve[float32](&p.memory, max(1, rows*width)), width: width, stride: width,
			format: arith.F32}
		if _, ok := op.(*graph.UpdateConvState); ok && state.Heads > 0 {
			convStates = append(convStates, state)
		}
	}
	if len(convStates) == 0 || p.limits.SpecRows == 0 {
		return
	}
	table := constant(&p.memory, len(convStates), func() (all []kernel.ConvState) {
		for _, state := range convStates {
			all = append(all, kernel.ConvState{Log: p.logs[state].operand(),
				First: int32(p.cache.cells.Of(state, 0, 0)), Past: int32(state.Heads)})
		}
		return all
	})
	spec := p.kernel("commit_conv_state", "")
	p.ending.commits = append(p.ending.commits, &task{issue: func(q *queue, seqs int) {
		q.launch(spec, driver.Grid{seqs, len(convStates)}, p.step, table)
	}})
}
