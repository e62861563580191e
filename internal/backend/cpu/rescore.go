package cpu

import (
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// rescoredPanels is the number of the LM head's panels that are recomputed. On real text, the best four already contain
// nearly every greedy choice.
const rescoredPanels = 8

// rescore returns a task that recomputes the drafter's highest logits for one output row, using the target model's
// exact LM head. Quantizing the LM head alone causes a quarter of SmolLM2's rejected drafts.
func (e *executor) rescore(op *graph.Linear) func(w *worker, o int) {
	matrix := e.matrices[op.Matrix.QuantizedFrom]
	bandTokens := graph.BandTokens(op.Out.Width)
	e.needScratch(stride(op.In.Width), 0)
	return func(w *worker, o int) {
		scratch := scratchArena(w.scratch)
		x := e.inputsOf(&scratch, 1, op.Matrix.QuantizedFrom)
		e.isa.SetInputs(x, 0, e.row(op.In, o))
		logits := e.row(op.Out, o)
		var best topPanels
		for first := 0; first < len(logits); first += kernel.Width {
			if !e.slots.SkipVocab.Has(first / bandTokens) {
				best.offer(first/kernel.Width, e.isa.Max(logits[first:min(first+kernel.Width, len(logits))]))
			}
		}
		for _, panel := range best.panels[:best.n] {
			out := e.values[op.Out.ID].Slice(o, o+1).FromColumn(panel * kernel.Width)
			w.linear(e.isa, out, x, matrix.Slice(panel, panel+1))
		}
	}
}

// topPanels holds the panels with the highest logits, in descending order.
type topPanels struct {
	panels    [rescoredPanels]int
	maxLogits [rescoredPanels]float32
	n         int
}

func (l *topPanels) offer(panel int, maxLogit float32) {
	if l.n == rescoredPanels && maxLogit <= l.maxLogits[l.n-1] {
		return
	}
	l.n = min(l.n+1, rescoredPanels)
	at := l.n - 1
	for ; at > 0 && l.maxLogits[at-1] < maxLogit; at-- {
		l.panels[at], l.maxLogits[at] = l.panels[at-1], l.maxLogits[at-1]
	}
	l.panels[at], l.maxLogits[at] = panel, maxLogit
}
