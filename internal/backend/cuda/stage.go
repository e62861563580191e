package cuda

import (
	"math"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/graph"
)

// This file groups the fused operations into stages. A stage is usually one launch, so it takes every operation of its
// kind whose inputs are ready, even if the model recorded that operation later.

// A stage has one of the types below, or else is a single fused operation.
type (
	// matmulStage is dense GEMMs that share an input. Only a lone GEMM may have a SwiGLU.
	matmulStage []*gemm
	// groupedGEMMStage is independent GEMMs that one kernel can run. Only the first may have a router. If sum is set,
	// it adds up the first one's experts.
	groupedGEMMStage struct {
		gemms []*gemm
		sum   *graph.WeightedSum
	}
	// rowsStage is row-wise operations. Only the first may be an AllReduce.
	rowsStage []graph.Op
)

// stages is a program cut into stages.
type stages struct {
	all     []any
	ends    []int                       // the index in all at which each of the program's Segments ends
	readers map[*graph.Value][]graph.Op // the fused operations
	lastUse map[*graph.Value]int        // the last stage that reads it
}

// An inspector stands for the host as a reader of a value. See Options.Inspect.
type inspector struct{ unary }

// A scheduler takes the fused operations of a program into stages.
type scheduler struct {
	*stages
	plan    *plan
	waiting []graph.Op
	written map[*graph.Value]bool // by earlier stages
	taken   []graph.Op            // into the current stage
}

func split(p *plan, program *graph.Program, inspected []*graph.Value) (*stages, error) {
	segments, err := fuse(p, program, inspected)
	if err != nil {
		return nil, err
	}
	s := &scheduler{stages: &stages{readers: map[*graph.Value][]graph.Op{}, lastUse: map[*graph.Value]int{}},
		plan: p, written: map[*graph.Value]bool{}}
	for _, op := range slices.Concat(segments...) {
		in, _ := op.Operands()
		for _, v := range in {
			s.readers[v] = append(s.readers[v], op)
		}
	}
	for _, v := range inspected {
		s.readers[v] = append(s.readers[v], &inspector{unary{in: v}})
		s.lastUse[v] = math.MaxInt
	}
	for _, segment := range segments {
		for s.waiting = segment; len(s.waiting) > 0; {
			s.addStage()
		}
		s.ends = append(s.ends, len(s.all))
	}
	return s.stages, nil
}

// addStage makes a stage from the first waiting operation and any that can join it.
func (s *scheduler) addStage() {
	first := s.waiting[0]
	s.waiting = s.waiting[1:]
	s.taken = []graph.Op{first}
	var stage any = first
	if g, ok := first.(*gemm); ok && g.dense() {
		stage = s.matmuls(g)
	} else if ok {
		stage = s.groupedGEMMs(g)
	} else if inRowKernel(first) {
		stage = s.rowOps()
	}
	for _, op := range s.taken {
		in, out := op.Operands()
		for _, v := range in {
			s.lastUse[v] = max(s.lastUse[v], len(s.all))
		}
		s.written[out] = true
	}
	s.all = append(s.all, stage)
}

// takeAll moves into the current stage each waiting operation that works on the stage's rows and passes a test. It
// looks no further than the next fence.
func (s *scheduler) takeAll(joins func(graph.Op) bool) {
	for i := 0; i < len(s.waiting) && !isFence(s.waiting[i]); {
		op := s.waiting[i]
		if graph.Rows(op).OutputRowsOnly == graph.Rows(s.taken[0]).OutputRowsOnly && joins(op) {
			s.taken = append(s.taken, op)
			s.waiting = slices.Delete(s.waiting, i, i+1)
		} else {
			i++
		}
	}
}

// isFence reports whether no operation may move ahead of op. That keeps every write of a state after its reads, the
// collectives in the same order on all ranks, and each operation within its pass.
func isFence(op graph.Op) bool {
	switch op.(type) {
	case *attentionOp, *graph.AllReduce:
		return true
	default:
		return hasOwnKernel(op)
	}
}

// ready reports whether earlier stages, or else some of the given operations, write all the inputs of op.
func (s *scheduler) ready(op graph.Op, beside ...graph.Op) bool {
	in, _ := op.Operands()
	return !slices.ContainsFunc(in, func(v *graph.Value) bool { return !s.written[v] && !writes(beside, v) })
}

func writes(ops []graph.Op, v *graph.Value) bool {
	return slices.ContainsFunc(ops, func(op graph.Op) bool {
		_, out := op.Operands()
		return out == v
	})
}

func (s *scheduler) rowOps() rowsStage {
	s.takeAll(func(op graph.Op) bool {
		return inRowKernel(op) && s.ready(op, s.taken...) && !graph.NeedsBarrier(op, s.taken)
	})
	return s.taken
}

// takeGEMMs returns the stage's first GEMM, and the waiting ones that are ready and pass a test.
func (s *scheduler) takeGEMMs(joins func(*gemm) bool) (gemms []*gemm) {
	s.takeAll(func(op graph.Op) bool {
		g, ok := op.(*gemm)
		return ok && s.ready(g) && joins(g)
	})
	for _, op := range s.taken {
		gemms = append(gemms, op.(*gemm))
	}
	return gemms
}

func (s *scheduler) matmuls(first *gemm) matmulStage {
	return s.takeGEMMs(func(g *gemm) bool {
		return g.dense() && g.In == first.In && g.swiGLU == nil && first.swiGLU == nil &&
			g.Matrix.DType == first.Matrix.DType && (g.biases[0] == nil) == (first.biases[0] == nil)
	})
}

// groupedGEMMs takes a dense GEMM only beside routed experts. That is how a shared expert runs in their launches.
func (s *scheduler) groupedGEMMs(first *gemm) groupedGEMMStage {
	types := s.plan.gemmTypes(first)
	if types.operands == arith.F32 {
		return groupedGEMMStage{gemms: []*gemm{first}}
	}
	stage := groupedGEMMStage{gemms: s.takeGEMMs(func(g *gemm) bool {
		return g.Router == nil && (!g.dense() || first.Router != nil) && g.biases[1] == nil &&
			s.plan.gemmTypes(g) == types
	})}
	s.takeAll(func(op graph.Op) bool {
		sum, ok := op.(*graph.WeightedSum)
		if !ok || stage.sum != nil || !s.ready(sum, s.taken...) || !s.endsExperts(sum, stage.gemms) {
			return false
		}
		stage.sum = sum
		return true
	})
	return stage
}

// endsExperts reports whether a sum adds up the experts of the first GEMM, and would need a launch of its own because
// an all-reduce follows. Any other sum joins the row kernel of the residual add.
func (s *scheduler) endsExperts(sum *graph.WeightedSum, gemms []*gemm) bool {
	experts := gemms[0]
	if experts.Router == nil || sum.In != experts.Out || sum.Weights != experts.Router.Out || sum.FirstWeight != 0 ||
		sum.GroupSize != sum.Out.Width || len(s.readers[sum.Out]) != 1 {
		return false
	}
	_, allReduced := s.readers[sum.Out][0].(*graph.AllReduce)
	return allReduced && !slices.ContainsFunc(gemms, func(g *gemm) bool {
		_, outputs, _ := g.Matrix.Matrices()
		return outputs != sum.Out.Width
	})
}
