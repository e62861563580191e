package parallel

import (
	"errors"
	"fmt"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/spec/selfdraft"
)

// A plan says how each value of a program is divided among the ranks. It implements graph.ShardPlan.
type plan struct {
	layout Layout
	// parts has the values whose columns are split, and the number of equal parts of each.
	parts map[*graph.Value]int
	// allReduced has the partial sums that are followed by an all-reduce.
	allReduced      map[*graph.Value]bool
	expertParallel  map[*graph.TopKRouter]bool
	contextParallel map[*graph.SparseIndexer]bool
	// err names the part of the model that the ranks do not divide.
	err error
}

func newPlan(program *graph.Program, layout Layout) (*plan, error) {
	p := &plan{
		layout:          layout,
		parts:           map[*graph.Value]int{},
		allReduced:      map[*graph.Value]bool{},
		expertParallel:  map[*graph.TopKRouter]bool{},
		contextParallel: map[*graph.SparseIndexer]bool{},
	}
	ops := program.AllOps()
	for _, op := range slices.Backward(ops) {
		graph.PlanShards(op, p)
	}
	p.deferAllReduces(ops)
	return p, p.err
}

// deferAllReduces moves all-reduces past the operations that are linear in their partial sums. An MoE layer then needs
// one all-reduce after its experts are combined, instead of one for the routed experts and one for the shared expert.
func (p *plan) deferAllReduces(ops []graph.Op) {
	readers := map[*graph.Value]int{}
	for _, op := range ops {
		in, _ := op.Operands()
		for _, v := range in {
			readers[v]++
		}
	}
	cannotDefer := func(v *graph.Value) bool { return !p.allReduced[v] || readers[v] > 1 }
	for _, op := range ops {
		inputs := op.Traits().LinearIn
		if len(inputs) == 0 || slices.ContainsFunc(inputs, cannotDefer) {
			continue
		}
		for _, v := range inputs {
			p.allReduced[v] = false
		}
		_, out := op.Operands()
		p.allReduced[out] = true
	}
}

func (p *plan) Ranks() int { return p.layout.Ranks }

func (p *plan) ContextRanks() int { return p.layout.Context }

func (p *plan) Parts(v *graph.Value) (parts int, split bool) {
	parts, split = p.parts[v]
	return max(parts, 1), split
}

func (p *plan) Split(parts int, values ...*graph.Value) {
	for _, v := range values {
		if v != nil {
			p.parts[v] = parts
		}
	}
}

func (p *plan) MarkPartial(v *graph.Value) { p.allReduced[v] = true }

func (p *plan) SplitContext(indexer *graph.SparseIndexer) { p.contextParallel[indexer] = true }

// RequireDivisible replaces any earlier error, since a count that does not divide is the clearest reason to give.
func (p *plan) RequireDivisible(count, parts int, what string) {
	if count%parts != 0 {
		p.err = fmt.Errorf("%d %s", count, what)
	}
}

func (p *plan) Refuse(what string) {
	if p.err == nil {
		p.err = errors.New(what)
	}
}

// PlanExperts splits every expert, unless the layout asks for expert parallelism or a split would be uneven or fall
// inside a quantization block.
func (p *plan) PlanExperts(down *graph.GroupedLinear) {
	ranks := p.layout.Ranks
	w := selfdraft.Source(down.Matrix)
	experts, _, width := w.Matrices()
	scaledByRow := w.Scheme.Block.Inputs >= width
	clean := width%ranks == 0 && (scaledByRow || w.Scheme.SplitsBetweenBlocks(width/ranks))
	switch {
	case clean && !p.layout.WholeExperts:
		p.Split(ranks, down.In)
	case experts < ranks:
		p.RequireDivisible(experts, ranks, "experts")
	default:
		p.expertParallel[down.Router] = true
	}
}

func (p *plan) ExpertParallel(router *graph.TopKRouter) bool { return p.expertParallel[router] }

func (p *plan) ContextParallel(indexer *graph.SparseIndexer) bool { return p.contextParallel[indexer] }
