package cpu

import (
	"slices"

	"lathe/internal/backend/host"
	"lathe/internal/graph"
)

// A stage is a set of independent tasks that runs once in every step. Threads wait for one another only between stages.
type stage interface {
	job
	// prepare returns the number of tasks in this step.
	prepare() int
}

// ownedRows is the minimum number of rows per thread at which threads own rows: they divide a step's rows among them,
// and each thread keeps the same rows from stage to stage. Activations then stay in one core's cache, but every thread
// reads all the weights. On two Zen 5 cores that share no cache, this makes a 256-row step of SmolLM2-135M 10% faster.
// With 12 rows per thread, it would make SmolLM2-1.7B 16% slower.
const ownedRows = 24

// ownsRows reports whether threads own rows in a step of the given size.
func (e *executor) ownsRows(rows int) bool { return rows >= ownedRows*len(e.pool.workers) }

// split fuses operations into groups that need no barrier inside: matmuls of the same input, and consecutive row-wise
// operations.
func split(ops []graph.Op) (groups [][]graph.Op) {
	for i, op := range ops {
		if i > 0 && fuses(groups[len(groups)-1], op) {
			groups[len(groups)-1] = append(groups[len(groups)-1], op)
		} else {
			groups = append(groups, []graph.Op{op})
		}
	}
	return groups
}

// fuses reports whether op can join the group before it.
func fuses(group []graph.Op, op graph.Op) bool {
	switch a := group[0].(type) {
	case *graph.Linear:
		b, ok := op.(*graph.Linear)
		return ok && a.In == b.In
	case *graph.GroupedLinear:
		b, ok := op.(*graph.GroupedLinear)
		return ok && a.In == b.In && a.Router == b.Router && slices.Equal(a.Matrix.Shape, b.Matrix.Shape) &&
			a.Matrix.DType == b.Matrix.DType && a.Matrix.Scheme.Int8Inputs == b.Matrix.Scheme.Int8Inputs
	}
	return group[0].Traits().Rowwise && op.Traits().Rowwise &&
		graph.Rows(group[0]).OutputRowsOnly == graph.Rows(op).OutputRowsOnly && !graph.NeedsBarrier(op, group)
}

// bind appends the stages that compute one group of operations. The write to a KV cache joins the row-wise stage that
// computed the keys, if there is one.
func (e *executor) bind(ops []graph.Op) {
	var s stage
	switch op := ops[0].(type) {
	case *graph.Linear:
		s = e.newLinear(ops)
		if op.Trimmed && op.Matrix.QuantizedFrom != nil && op.Bias == nil {
			e.stages = append(e.stages, s)
			s = &outputStage{e, e.rescore(op)}
		}
	case *graph.GroupedLinear:
		s = e.newGrouped(ops)
	case *graph.GatedDeltaRule:
		e.addRowStep(op.K, e.logDelta(op))
		e.needScratch(op.State.Width, 0)
		s = &deltaStage{e: e, op: op}
	case *graph.SparseIndexer:
		e.addRowStep(op.K, e.entryWrite(op.Cache, op.K, nil))
		indexer := e.newIndexer(op)
		e.stages = append(e.stages, scanStage{indexer})
		s = indexer
	case *graph.Attention:
		if tokenMajor(op) {
			e.addRowStep(op.K, e.entryWrite(op.Cache, op.K, op.V))
			s = e.newTokenMajorAttention(op)
			break
		}
		if !op.NonCausal {
			e.addRowStep(op.K, e.cacheWrite(op.Cache, op.K, op.V))
		}
		attention := e.newAttention(op)
		e.stages = append(e.stages, &spanStage{attention, make([]reader, 0, cap(attention.blocks))})
		s = attention
	case *graph.AllReduce, *graph.AllGather, *graph.AllToAll:
		s = e.newCollective(op)
	case *graph.Sample:
		s = &outputStage{e, func(w *worker, o int) { e.slots.Sample(o, w.sampler, e.row(op.Logits, o)) }}
	case *graph.DraftSample:
		s = &outputStage{e, func(w *worker, o int) {
			var hidden []float32
			if op.Hidden != nil {
				hidden = e.row(op.Hidden, o)
			}
			e.slots.DraftSample(o, w.sampler, e.row(op.Logits, o), hidden)
		}}
	case *graph.BlockSample:
		e.needScratch(2*op.Rank(), 0)
		s = &blockSampleStage{&rowEnv{ISA: e.isa, e: e}, op}
	default:
		rows := &rowStage{e: e, like: graph.Rows(op)}
		for _, op := range ops {
			rows.steps = append(rows.steps, e.rowStep(op))
		}
		s = rows
	}
	e.stages = append(e.stages, s)
}

// An outputStage has a task for each output row.
type outputStage struct {
	e    *executor
	task func(w *worker, o int)
}

func (s *outputStage) prepare() int { return len(s.e.slots.Outputs) }

func (s *outputStage) run(w *worker, o int) { s.task(w, o) }

// A blockSampleStage has a task for each sequence.
type blockSampleStage struct {
	env *rowEnv
	op  *graph.BlockSample
}

func (s *blockSampleStage) prepare() int { return len(s.env.e.slots.Runs) }

func (s *blockSampleStage) run(w *worker, run int) {
	sampler := host.BlockSampler{BlockSample: s.op, Env: s.env, Sampler: w.sampler, Scratch: w.scratch}
	s.env.e.slots.SampleBlock(run, sampler)
}
