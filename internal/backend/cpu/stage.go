package cpu

import (
	"slices"

	"lathe/internal/graph"
)

// A stage is a job that every step runs.
type stage interface {
	job
	// prepare returns the number of tasks in this step.
	prepare() int
}

// split fuses operations into groups that need no barrier inside: products of one input, and runs
// of operations that stay within a row.
func split(ops []graph.Op) (groups [][]graph.Op) {
	for i, op := range ops {
		if i > 0 && fuses(ops[i-1], op) {
			groups[len(groups)-1] = append(groups[len(groups)-1], op)
		} else {
			groups = append(groups, []graph.Op{op})
		}
	}
	return groups
}

func fuses(a, b graph.Op) bool {
	inA, outA := a.Operands()
	inB, outB := b.Operands()
	_, linearA := a.(*graph.Linear)
	_, linearB := b.(*graph.Linear)
	if linearA && linearB {
		return slices.Equal(inA, inB)
	}
	return rowwise(a) && rowwise(b) && outA.Selected == outB.Selected
}

func rowwise(op graph.Op) bool {
	switch op.(type) {
	case *graph.Linear, *graph.Attention, *graph.Sample:
		return false
	default:
		return true
	}
}

// bind appends the stages that compute one group of operations.
func (e *executor) bind(ops []graph.Op) {
	switch op := ops[0].(type) {
	case *graph.Linear:
		e.stages = append(e.stages, e.newLinear(ops))
	case *graph.Attention:
		// The cache write is the last step of whatever prepared the keys.
		rows := e.rowStage(op.K)
		rows.steps = append(rows.steps, e.cacheWrite(op))
		e.stages = append(e.stages, e.newAttention(op))
	case *graph.Sample:
		e.stages = append(e.stages, &sampleStage{e, op.Logits})
	default:
		_, out := op.Operands()
		rows := e.rowStage(out)
		for _, op := range ops {
			rows.steps = append(rows.steps, e.rowStep(op))
		}
	}
}

// sampleStage has a task for each sequence.
type sampleStage struct {
	e      *executor
	logits *graph.Value
}

func (s *sampleStage) prepare() int { return len(s.e.slots.Runs) }

func (s *sampleStage) run(w *worker, task int) {
	logits := s.e.values[s.logits.ID]
	s.e.slots.Finish(task, w.sampler, logits.Data, logits.Stride, s.logits.Width)
}
