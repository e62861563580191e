package sim

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/graph"
)

// A Pass is the work of one of a program's passes, as kernel launches.
//
// Lathe and the open engines are both assumed to fuse operations by these rules, which leave 13 launches and two
// all-reduces in a layer of GLM-5.3:
//   - Matmuls of one kind that share an input are one launch.
//   - A SwiGLU, an MoE router and the weighted sum of the experts are free, as the end of the matmul before them.
//   - A shared expert is launched with the routed experts.
//   - Any other run of row-wise operations is one launch.
type Pass struct {
	graph.Work
	groups []group
	// keyGather is zero except in a target pass with a sharded KV cache.
	keyGather backend.KeyGather
}

// A group adds up the launches whose work grows with a step in the same way.
type group struct {
	groupKey
	launches int
	// weights is in bytes. flops, activations and sentBytes are for one row, and activations counts numbers.
	weights, flops, activations, sentBytes int
	// sequenceState counts the numbers of one sequence's recurrent state, and tokenState those cached for one token.
	sequenceState, tokenState int
	// pairFlops are spent on each pair of a row and a key.
	pairFlops int
}

type groupKey struct {
	kind backend.KernelKind
	// outputRows says that the launches run only on a step's output rows.
	outputRows bool
	// expertShare is the share of the weights that one row reads, or zero if every row reads them all.
	expertShare float64
	// maxKeys is a sliding window, or the number of keys that sparse attention selects. Zero means no limit.
	maxKeys int
	// tokensPerKey is the length of context for which an indexer has one key on this rank.
	tokensPerKey int
}

// NewPass lists the launches of a pass. With tensor parallelism, the program is that of any one rank.
func NewPass(p *graph.Program, pass graph.Pass) Pass {
	f := fuser{Pass: Pass{Work: p.PassWork(pass)}, ops: p.Pass(pass), lastReader: map[*graph.Value]int{},
		multiplied: map[matmulInput]bool{}}
	if pass == graph.TargetPass {
		f.keyGather = backend.NewKeyGather(f.ops)
	} else if f.ops != nil {
		f.block = p.Drafters[pass.Drafter()].Block
	}
	for i, op := range f.ops {
		in, _ := op.Operands()
		for _, v := range in {
			f.lastReader[v] = i
		}
	}
	for i := 0; i < len(f.ops); {
		if backend.KernelKindOf(f.ops[i]) == backend.RowKernel {
			i = f.addRows(i)
			continue
		}
		f.addKernel(f.ops[i])
		i++
	}
	return f.Pass
}

// Launches returns how many kernels of a kind the pass launches.
func (p Pass) Launches(kind backend.KernelKind) (n int) {
	for _, g := range p.groups {
		if g.kind == kind {
			n += g.launches
		}
	}
	return n
}

// Uses reports whether the pass has any work of a kind.
func (p Pass) Uses(kind backend.KernelKind) bool {
	return slices.ContainsFunc(p.groups, func(g group) bool { return g.kind == kind })
}

// A fuser sorts a pass's operations into groups.
type fuser struct {
	Pass
	ops        []graph.Op
	block      graph.DraftBlock     // of a block drafter
	lastReader map[*graph.Value]int // an index in ops
	multiplied map[matmulInput]bool
	// expertsOut is the output of the latest routed matmul, until the weighted sum has read it.
	expertsOut *graph.Value
}

type matmulInput struct {
	kind  backend.KernelKind
	value *graph.Value
}

// groupOf returns an operation's group, which it adds if it is new. The pointer is valid until the next call.
func (f *fuser) groupOf(op graph.Op) *group {
	key := groupKey{kind: backend.KernelKindOf(op), outputRows: graph.Rows(op).OutputRowsOnly}
	switch op := op.(type) {
	case *graph.GroupedLinear:
		if op.Router != nil {
			key.expertShare = op.Router.Traits().Work.ExpertShare
		}
	case *graph.Attention:
		key.maxKeys = op.Window
		if op.Sparse {
			key.maxKeys = op.Indexer.Traits().Work.MaxSparseKeys
		}
	case *graph.SparseIndexer:
		key.tokensPerKey = op.Cache.TokensPerEntry * op.Cache.Shards
	}
	i := slices.IndexFunc(f.groups, func(g group) bool { return g.groupKey == key })
	if i < 0 {
		i = len(f.groups)
		f.groups = append(f.groups, group{groupKey: key})
	}
	return &f.groups[i]
}

// addKernel adds an operation that is not of the kind backend.RowKernel.
func (f *fuser) addKernel(op graph.Op) {
	g := f.groupOf(op)
	w := op.Traits().Work
	g.weights += w.RowWeights + w.OutputWeights + w.ExpertWeights
	g.flops += w.RowFlops + w.OutputFlops
	g.sentBytes += w.RowTraffic.SentBytes + w.OutputTraffic.SentBytes
	g.sequenceState += w.SequenceState
	g.tokenState += w.TokenState + w.IndexState
	g.pairFlops += w.PairFlops + w.IndexFlops

	in, out := op.Operands()
	switch op.(type) {
	case *graph.Linear, *graph.GroupedLinear:
		f.addMatmul(g, in[0], out)
		return
	case *graph.BlockSample:
		g.activations += in[0].Width
		g.launches += f.block.Drafts() // the positions are sampled in turn
		return
	case *graph.Sample, *graph.DraftSample, *graph.AllReduce:
		g.activations += in[0].Width
	}
	g.launches++
}

func (f *fuser) addMatmul(g *group, in, out *graph.Value) {
	routed := g.expertShare > 0
	if routed {
		f.expertsOut = out
	}
	g.activations += out.Width
	input := matmulInput{g.kind, in}
	if f.multiplied[input] {
		return
	}
	f.multiplied[input] = true
	g.activations += in.Width
	isSharedExpert := !routed && f.expertsOut != nil
	if !isSharedExpert {
		g.launches++
	}
}

// addRows adds the run of row-wise operations that starts at an index, and returns the index after the run.
func (f *fuser) addRows(start int) (end int) {
	if next := f.skipEpilogue(start); next > start {
		return next
	}
	g := f.groupOf(f.ops[start])
	g.launches++
	for end = start; end < len(f.ops); end++ {
		op := f.ops[end]
		if backend.KernelKindOf(op) != backend.RowKernel || graph.Rows(op).OutputRowsOnly != g.outputRows {
			break
		}
	}
	// Only the values that enter or leave the run pass through memory.
	atHand := map[*graph.Value]bool{}
	for _, op := range f.ops[start:end] {
		g.sequenceState += op.Traits().Work.SequenceState
		in, out := op.Operands()
		for _, v := range in {
			if v == f.expertsOut {
				f.expertsOut = nil
			}
			if !atHand[v] {
				g.activations += v.Width
			}
			atHand[v] = true
		}
		atHand[out] = true
		if out != nil && f.lastReader[out] >= end {
			g.activations += out.Width
		}
	}
	return end
}

// skipEpilogue returns the index after the operations from start on that the matmul before them can finish with.
func (f *fuser) skipEpilogue(start int) int {
	switch op := f.ops[start].(type) {
	case *graph.SwiGLU:
		if start > 0 && isMatmul(f.ops[start-1]) {
			return start + 1
		}
	case *graph.WeightedSum:
		if op.In == f.expertsOut {
			f.expertsOut = nil
			return start + 1
		}
	case *graph.SigmoidGate:
		if start+1 < len(f.ops) && isRouter(f.ops[start+1]) {
			return start + 2
		}
	case *graph.TopKRouter:
		return start + 1
	}
	return start
}

func isMatmul(op graph.Op) bool {
	switch op.(type) {
	case *graph.Linear, *graph.GroupedLinear:
		return true
	}
	return false
}

func isRouter(op graph.Op) bool {
	_, ok := op.(*graph.TopKRouter)
	return ok
}

// readsKVCache reports whether a kind's work grows with the context.
func readsKVCache(kind backend.KernelKind) bool {
	return kind == backend.AttentionKernel || kind == backend.WideAttentionKernel ||
		kind == backend.SparseAttentionKernel || kind == backend.IndexerKernel
}
