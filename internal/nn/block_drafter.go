package nn

import (
	"strconv"

	"lathe/internal/graph"
)

// BlockDrafter is the network of DFlash, and of its successors DFlash2 and DSpark: Qwen3's layers over a block of
// masks. The context's keys and values are projections of the target model's hidden states, so the layers never run
// over the context.
type BlockDrafter struct {
	Block graph.DraftBlock
	// Attention needs a Rope and a QKNorm. Each layer has its own window.
	Attention Attention
	Layers    []BlockLayer
	MLP       MLP
	Norm      Norm

	// ConvTaps, unless it is zero, gives each half of a layer DFlash2's two convolutions. ConvGroup columns share the
	// dynamic part of their weights.
	ConvTaps, ConvGroup int
	// Candidates and Rank size a graph.Transition, unless they are zero. That is DSpark's Markov head if Markov is set,
	// and otherwise DFlash2's candidate selector.
	Candidates, Rank int
	Markov           bool
	// Confidence adds DSpark's confidence head, which with ConfidenceReadsMarkov also sees the previous token.
	Confidence, ConfidenceReadsMarkov bool
}

// A BlockLayer says what the rows of a block attend to, as the fields of graph.AttentionSpec do.
type BlockLayer struct {
	Window        int
	Bidirectional bool
}

// BlockEnds records the parts of a BlockDrafter that depend on the target model.
type BlockEnds struct {
	// Embed returns the embeddings of the block's rows.
	Embed func() *graph.Value
	// Logits applies the LM head to the output rows, and gives a logit for each of the target model's tokens.
	Logits func(x *graph.Value) *graph.Value
	// TargetHidden returns the target model's hidden states for every row, side by side.
	TargetHidden func() *graph.Value
}

// MarkovSuccessors is the name of the Markov head's table of graph.Transition.Successors.
const MarkovSuccessors = "markov_head.markov_w2.weight"

// A contextKV has what one layer needs to turn the context into its keys and values.
type contextKV struct {
	k, v  *graph.Linear
	kNorm *graph.Norm
	cache *graph.State
}

// Record adds the drafter to the scope's program.
func (d BlockDrafter) Record(s Scope, ends BlockEnds) {
	var contexts []contextKV
	draft := func() {
		x := ends.Embed() // [block rows, hidden]
		for i, layer := range d.Layers {
			s := s.In("layers." + strconv.Itoa(i))
			attention := func(x *graph.Value) *graph.Value {
				out, context := d.attend(s.In("self_attn"), layer, x)
				contexts = append(contexts, context)
				return out
			}
			mlp := func(x *graph.Value) *graph.Value { return d.MLP.Forward(s.In("mlp"), x) }
			x = s.Add(x, d.convolved(s.In("attention_conv"), d.Norm.Of(s.In("input_layernorm"), x), attention))
			x = s.Add(x, d.convolved(s.In("mlp_conv"), d.Norm.Of(s.In("post_attention_layernorm"), x), mlp))
		}
		d.sample(s, d.Norm.Of(s.In("norm"), s.GatherOutputRows(x)), ends)
	}
	extend := func() { d.writeContext(s, ends.TargetHidden(), contexts) }
	s.RecordBlockDrafter(d.Block, draft, extend)
}

func (d BlockDrafter) attend(s Scope, layer BlockLayer, x *graph.Value) (out *graph.Value, context contextKV) {
	a := d.Attention
	last := func() graph.Op { return s.Ops[len(s.Ops)-1] }
	q := Linear(s.In("q_proj"), x, a.Heads*a.HeadDim, graph.ColumnParallel, a.QKVBias)
	k := Linear(s.In("k_proj"), x, a.KVHeads*a.HeadDim, graph.ColumnParallel, a.QKVBias)
	context.k = last().(*graph.Linear)
	v := Linear(s.In("v_proj"), x, a.KVHeads*a.HeadDim, graph.ColumnParallel, a.QKVBias)
	context.v = last().(*graph.Linear)
	q = a.QKNorm.Heads(s.In("q_norm"), q, a.HeadDim)
	k = a.QKNorm.Heads(s.In("k_norm"), k, a.HeadDim)
	context.kNorm = last().(*graph.Norm)
	q = s.Rotary(q, a.Rope)
	k = s.Rotary(k, a.Rope)

	spec := a.spec()
	spec.Window = layer.Window
	spec.Bidirectional = layer.Bidirectional
	out, context.cache = s.BlockAttention(spec, q, k, v)
	return Linear(s.In("o_proj"), out, x.Width, graph.RowParallel, a.OutBias), context
}

// convolved applies half a layer, between DFlash2's convolutions if the drafter has them.
func (d BlockDrafter) convolved(s Scope, x *graph.Value, half func(*graph.Value) *graph.Value) *graph.Value {
	if d.ConvTaps == 0 {
		return half(x)
	}
	perSide := d.ConvTaps * x.Width / d.ConvGroup
	deltas := Linear(s.In("kernel_projection"), x, 2*perSide, graph.Replicated, false) // [rows, side, tap, group]
	bases := s.tensor("base_kernel", 2, d.ConvTaps, x.Width)
	convolve := func(side int, x *graph.Value) *graph.Value {
		base := s.vector(bases.Cut(side*d.ConvTaps, d.ConvTaps))
		return s.BlockConv(graph.BlockConv{In: x, Deltas: deltas, Base: base, GroupSize: d.ConvGroup,
			FirstDelta: side * perSide})
	}
	return convolve(1, half(convolve(0, x)))
}

// sample ends the block's pass. x has the final hidden states of the output rows.
func (d BlockDrafter) sample(s Scope, x *graph.Value, ends BlockEnds) {
	op := graph.BlockSample{Logits: ends.Logits(x)}
	vocab := op.Logits.Width
	table := func(name string) *graph.Weight { return s.Param(name, graph.Replicated, vocab, d.Rank) }
	op.Candidates = min(d.Candidates, vocab)
	switch {
	case d.Candidates == 0:
	case d.Markov:
		op.Predecessors = table("markov_head.markov_w1.weight")
		op.Successors = table(MarkovSuccessors)
	default:
		op.Predecessors = table("candidate_selector.predecessor_codebook")
		op.Successors = table("candidate_selector.successor_codebook")
		op.Gate = Linear(s.In("candidate_selector.hidden_projection"), x, d.Rank, graph.Replicated, false)
	}
	if d.Confidence {
		inputs := x.Width
		if d.ConfidenceReadsMarkov {
			inputs += d.Rank
		}
		head := s.In("confidence_head.proj")
		op.Confidence = graph.Confidence{Hidden: x, Weights: head.vector(head.tensor("weight", 1, inputs)),
			Bias: head.Param("bias", graph.Replicated, 1)}
	}
	s.BlockSample(op)
}

// writeContext fills every layer's KV cache from the target model's hidden states. It records each kind of operation
// for all layers together, so that back ends can fuse them.
func (d BlockDrafter) writeContext(s Scope, targetHidden *graph.Value, layers []contextKV) {
	width := layers[0].k.In.Width
	context := d.Norm.Of(s.In("hidden_norm"), Linear(s.In("fc"), targetHidden, width, graph.Replicated, false))
	var keys, values []*graph.Value
	for _, layer := range layers {
		keys = append(keys, s.Linear(context, layer.k.Matrix, layer.k.Bias))
		values = append(values, s.Linear(context, layer.v.Matrix, layer.v.Bias))
	}
	for i, layer := range layers {
		norm := *layer.kNorm
		norm.In = keys[i]
		keys[i] = s.Rotary(s.Norm(norm), d.Attention.Rope)
	}
	for i, layer := range layers {
		s.WriteContextKV(keys[i], values[i], layer.cache)
	}
}
