package cuda

import (
	"fmt"
	"slices"

	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file rewrites a program's operations as the ones that the kernels implement. Some of those fuse several of the
// program's operations, and others are one piece of an operation. stage.go then groups them into launches.

// A gemm is a Linear or a GroupedLinear, or a gate and an up projection with their SwiGLU. A Linear has the form of a
// group of one matrix.
type gemm struct {
	*graph.GroupedLinear // the gate projection, or the only one
	up                   *graph.Weight
	swiGLU               *graph.SwiGLU
	biases               [2]*graph.Weight
	linear, trimmed      bool
	// gelu says that swiGLU stands for a GeGLU.
	gelu bool
}

func (g *gemm) Operands() ([]*graph.Value, *graph.Value) {
	in, out := g.GroupedLinear.Operands()
	if g.swiGLU != nil {
		out = g.swiGLU.Out
	}
	return in, out
}

// dense reports whether matmul.cu and cuBLASLt can run the GEMM.
func (g *gemm) dense() bool { return g.linear && !g.Matrix.Scheme.Quantized() }

func (g *gemm) matrices() []*graph.Weight {
	if g.up == nil {
		return []*graph.Weight{g.Matrix}
	}
	return []*graph.Weight{g.Matrix, g.up}
}

// An attentionOp is attention with what is fused ahead of it. It reads q, k and v in place of its own Q, K and V.
//
// Outside MLA, queries and keys both have a norm or neither does, and the same goes for RoPE. In MLA, a writeLatentKey
// has stored the key. If there is a qRope, each query head is then a head of q followed by a head of qRope's output.
type attentionOp struct {
	*graph.Attention
	q, k, v      *graph.Value
	qNorm, kNorm *graph.Norm
	qRope, kRope *graph.Rotary
	vNorm        *graph.Norm // has no weight, and comes only with the other norms
}

func (a *attentionOp) Operands() ([]*graph.Value, *graph.Value) {
	in := []*graph.Value{a.q, a.k, a.v, a.Tokens}
	if a.Latent && a.qRope != nil {
		in = append(in, a.qRope.In)
	}
	return slices.DeleteFunc(in, func(v *graph.Value) bool { return v == nil }), a.Out
}

// An indexerOp is a SparseIndexer whose key a writeIndexerKey has stored. It applies any qRope to q.
type indexerOp struct {
	*graph.SparseIndexer
	q     *graph.Value
	qRope *graph.Rotary
}

func (op *indexerOp) Operands() ([]*graph.Value, *graph.Value) {
	if op.Weights == nil {
		return []*graph.Value{op.q}, op.Out
	}
	return []*graph.Value{op.q, op.Weights}, op.Out
}

// A mergeOp is the all-to-all that returns attention's unmerged results, with their merge.
type mergeOp struct {
	*graph.AllToAll
	merge *graph.MergeAttnStates
}

func (op *mergeOp) Operands() ([]*graph.Value, *graph.Value) {
	return []*graph.Value{op.In}, op.merge.Out
}

// unary is the operands of the row-wise operations below. out may be nil.
type unary struct{ in, out *graph.Value }

func (op *unary) Operands() ([]*graph.Value, *graph.Value) { return []*graph.Value{op.in}, op.out }
func (op *unary) Traits() graph.Traits                     { return graph.Traits{Rowwise: true} }

type (
	writeLatentKey struct {
		unary
		cache *graph.State
	}
	writeIndexerKey struct {
		unary
		cache *graph.State
	}
	// padHeads extends each head with zeros.
	padHeads struct {
		unary
		heads int
	}
	// convert copies a value into another type or layout.
	convert struct{ unary }
)

// A fuser consumes the operations of one segment, and lists the fused ones.
type fuser struct {
	plan    *plan
	readers map[*graph.Value]int
	rest    []graph.Op
	fused   []graph.Op
	// widened has the copies that widenHeads has made, since several passes may share a weight.
	widened map[*graph.Weight]*graph.Weight
}

// fuse returns the fused operations of each segment. It never fuses away an inspected value.
func fuse(p *plan, program *graph.Program, inspected []*graph.Value) (segments [][]graph.Op, err error) {
	readers := map[*graph.Value]int{}
	for _, v := range inspected {
		readers[v]++
	}
	for _, op := range program.AllOps() {
		in, _ := op.Operands()
		for _, v := range in {
			readers[v]++
		}
	}
	for _, ops := range program.Segments() {
		f := &fuser{plan: p, readers: readers, rest: ops, widened: map[*graph.Weight]*graph.Weight{}}
		for len(f.rest) > 0 {
			if !f.try(f.attention) && !f.try(f.indexer) && !f.try(f.merge) && !f.try(f.gemm) && !f.try(f.single) {
				return nil, unsupported(fmt.Sprintf("operation %d, %T", len(ops)-len(f.rest), f.rest[0]))
			}
		}
		segments = append(segments, f.fused)
	}
	return segments, nil
}

func unsupported(what string) error {
	return fmt.Errorf("the CUDA back end has no kernel for this model's %s; use --device cpu", what)
}

// try gives back the operations that a pattern has taken, unless the whole pattern matches.
func (f *fuser) try(pattern func() bool) bool {
	before := f.rest
	matched := pattern()
	if !matched {
		f.rest = before
	}
	return matched
}

// take consumes the next operation, if it has the type.
func take[T any](f *fuser) *T {
	if len(f.rest) == 0 {
		return nil
	}
	op, ok := any(f.rest[0]).(*T)
	if !ok {
		return nil
	}
	f.rest = f.rest[1:]
	return op
}

// feeds reports whether v is the given operand and has no other reader, so that it need not be stored.
func (f *fuser) feeds(v, operand *graph.Value) bool { return v == operand && f.readers[v] == 1 }

// producer returns the listed operation that writes v, if it has the type and v has only one reader.
func producer[T any](f *fuser, v *graph.Value) *T {
	for _, op := range slices.Backward(f.fused) {
		if _, out := op.Operands(); out != nil && f.feeds(out, v) {
			found, _ := any(op).(*T)
			return found
		}
	}
	return nil
}

func (f *fuser) add(op graph.Op) bool {
	f.fused = append(f.fused, op)
	return true
}

func (f *fuser) remove(op graph.Op) {
	i := slices.Index(f.fused, op)
	f.fused = slices.Delete(f.fused, i, i+1)
}

func (f *fuser) attention() bool {
	a := &attentionOp{qNorm: take[graph.Norm](f), kNorm: take[graph.Norm](f),
		qRope: take[graph.Rotary](f), kRope: take[graph.Rotary](f), vNorm: take[graph.Norm](f),
		Attention: take[graph.Attention](f)}
	if a.Attention == nil {
		return false
	}
	bare := *a == attentionOp{Attention: a.Attention}
	if a.Latent {
		return bare && f.latentAttention(a)
	}
	a.q = a.Q
	if !a.NonCausal {
		a.k, a.v = a.K, a.V
	}
	if bare {
		return f.add(a)
	}

	if a.kRope == nil || !f.feeds(a.qRope.Out, a.q) || !f.feeds(a.kRope.Out, a.k) ||
		a.qRope.Rope != a.kRope.Rope || a.qRope.Rope.HeadDim != a.HeadDim || a.qRope.Rope.Interleaved {
		return false
	}
	a.q, a.k = a.qRope.In, a.kRope.In
	if a.qNorm == nil {
		return a.vNorm == nil && f.add(a)
	}
	normsHeads := func(op *graph.Norm, operand *graph.Value) bool {
		return op != nil && f.feeds(op.Out, operand) && op.GroupSize == a.HeadDim &&
			op.Bias == nil && op.Weight != nil && op.Weight.Len() == a.HeadDim
	}
	if !normsHeads(a.qNorm, a.q) || !normsHeads(a.kNorm, a.k) || a.qNorm.Eps != a.kNorm.Eps {
		return false
	}
	a.q, a.k = a.qNorm.In, a.kNorm.In
	if v := a.vNorm; v != nil {
		plain := graph.Norm{In: v.In, GroupSize: a.HeadDim, Scale: 1, Eps: a.qNorm.Eps, Out: v.Out}
		if *v != plain || !f.feeds(v.Out, a.v) {
			return false
		}
		a.v = v.In
	}
	return f.add(a)
}

// queryChunk is how many columns of a query attention copies at a time.
const queryChunk = 8

// latentAttention leaves MLA no kernel of its own ahead of attention. The key is stored by the row kernel that
// normalises it, and attention reads the queries where the GEMMs have left them.
func (f *fuser) latentAttention(a *attentionOp) bool {
	f.add(&writeLatentKey{unary{in: a.K}, a.Cache})
	a.q = a.Q
	tensorCores := f.plan.attentionUsesTensorCores(a.Attention)
	if concat := producer[graph.Concat](f, a.Q); tensorCores && concat != nil && concat.Heads == a.Heads {
		rope := producer[graph.Rotary](f, concat.B)
		if rope != nil && rope.Rope.HeadDim*a.Heads == concat.B.Width && concat.A.Width/a.Heads%queryChunk == 0 {
			f.remove(concat)
			f.remove(rope)
			a.q = concat.A
			a.qRope = rope
			return f.add(a)
		}
	}
	if !tensorCores || a.HeadDim%queryChunk != 0 {
		a.q = &graph.Value{Width: a.Heads * padded(a.HeadDim)}
		f.add(&padHeads{unary{a.Q, a.q}, a.Heads})
	}
	return f.add(a)
}

// indexer fuses the queries' RoPE if that would otherwise need a launch of its own.
func (f *fuser) indexer() bool {
	op := &indexerOp{SparseIndexer: take[graph.SparseIndexer](f)}
	if op.SparseIndexer == nil {
		return false
	}
	f.add(&writeIndexerKey{unary{in: op.K}, op.Cache})
	op.q = op.Q
	rope := producer[graph.Rotary](f, op.Q)
	if rope != nil && rope.Rope.HeadDim == op.K.Width && producer[gemm](f, rope.In) != nil &&
		f.plan.indexerUsesTensorCores(op.SparseIndexer) {
		f.remove(rope)
		op.q = rope.In
		op.qRope = rope
	}
	return f.add(op)
}

func (f *fuser) merge() bool {
	op := &mergeOp{take[graph.AllToAll](f), take[graph.MergeAttnStates](f)}
	return op.AllToAll != nil && op.merge != nil && f.feeds(op.Out, op.merge.In) && f.add(op)
}

func (f *fuser) takeGEMM() *gemm {
	if op := take[graph.Linear](f); op != nil {
		return &gemm{GroupedLinear: &graph.GroupedLinear{In: op.In, Matrix: op.Matrix, Out: op.Out},
			biases: [2]*graph.Weight{op.Bias}, linear: true, trimmed: op.Trimmed}
	}
	if op := take[graph.GroupedLinear](f); op != nil {
		return &gemm{GroupedLinear: op, biases: [2]*graph.Weight{op.Bias}}
	}
	return nil
}

// takeActivation takes a SwiGLU, or a GeGLU in the form of one. Neither matmul.cu nor Triton's grouped GEMM has a
// GeGLU, and a B200 gains more from Triton's kernel than from the fusion.
func (f *fuser) takeActivation(gate *gemm) (_ *graph.SwiGLU, gelu bool) {
	if !gate.dense() && f.plan.card.Capability != kernel.TritonCapability {
		if op := take[graph.GeGLU](f); op != nil {
			return &graph.SwiGLU{Gate: op.Gate, Up: op.Up, Out: op.Out}, true
		}
	}
	return take[graph.SwiGLU](f), false
}

func (f *fuser) gemm() bool {
	g := f.takeGEMM()
	if g == nil {
		return false
	}
	f.try(func() bool {
		up := f.takeGEMM()
		swiGLU, gelu := f.takeActivation(g)
		if up == nil || swiGLU == nil || !f.feeds(g.Out, swiGLU.Gate) || !f.feeds(up.Out, swiGLU.Up) {
			return false
		}
		alike := up.In == g.In && up.Router == g.Router && up.linear == g.linear &&
			up.Matrix.DType == g.Matrix.DType && up.Matrix.Scheme == g.Matrix.Scheme &&
			(up.biases[0] == nil) == (g.biases[0] == nil)
		// matmul.cu has only the plain SwiGLU, and moe_grouped_gemm.cu has no biases in a Linear's SwiGLU.
		plain := swiGLU.Limit == 0 && swiGLU.Alpha == 0
		if !alike || g.dense() && !plain || g.linear && !g.dense() && g.biases[0] != nil {
			return false
		}
		g.up = up.Matrix
		g.biases[1] = up.biases[0]
		g.swiGLU = swiGLU
		g.gelu = gelu
		return true
	})
	if f.plan.needsWidening(g) {
		f.widenHeads(g)
	}
	return f.add(g)
}

func (f *fuser) single() bool {
	op := f.rest[0]
	f.rest = f.rest[1:]
	return (inRowKernel(op) || hasOwnKernel(op)) && f.add(op)
}

// inRowKernel reports whether the generated row kernels run an operation.
func inRowKernel(op graph.Op) bool {
	_, allReduce := op.(*graph.AllReduce)
	return allReduce || op.Traits().Rowwise && !hasOwnKernel(op)
}

// hasOwnKernel reports whether an operation is a stage by itself.
func hasOwnKernel(op graph.Op) bool {
	switch op.(type) {
	case *graph.Embed, *graph.LoadDraftHidden, *graph.NGram, *graph.GatedDeltaRule, *graph.Sample, *graph.DraftSample,
		*graph.AllGather, *mergeOp, *graph.GlobalTopK, *graph.WriteKV, *graph.BlockSample:
		return true
	default:
		return false
	}
}
