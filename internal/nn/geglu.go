package nn

import "lathe/internal/graph"

// GeGLUMLP is the feed-forward block with a GELU gate.
type GeGLUMLP struct{ Width int }

// Forward implements Block.
func (m GeGLUMLP) Forward(s Scope, x *graph.Value) *graph.Value {
	gate := Linear(s.In("gate_proj"), x, m.Width, graph.ColumnParallel, false)
	up := Linear(s.In("up_proj"), x, m.Width, graph.ColumnParallel, false)
	return Linear(s.In("down_proj"), s.GeGLU(gate, up), x.Width, graph.RowParallel, false)
}

// GeGLUMoE is Gemma's mixture of experts. Every expert is a GeGLUMLP of the given Width, with a learned scale. The
// router and the experts each normalise the residual stream for themselves.
type GeGLUMoE struct {
	Experts, TopK, Width int
	Norm                 Norm
}

// Forward implements Block. s is the scope of the whole layer, and x is not yet normalised.
func (m GeGLUMoE) Forward(s Scope, x *graph.Value) *graph.Value {
	hidden := x.Width
	normed := m.Norm.Of(s.In("pre_feedforward_layernorm_2"), x)
	router := m.route(s.In("router"), x)

	stored := MoE{Experts: m.Experts}
	gateUp := s.tensor("experts.gate_up_proj", m.Experts, 2*m.Width, hidden)
	down := s.tensor("experts.down_proj", m.Experts, hidden, m.Width)
	gateProj := stored.experts(s, "gate_proj", gateUp, 0, m.Width, graph.ColumnParallel)
	upProj := stored.experts(s, "up_proj", gateUp, m.Width, m.Width, graph.ColumnParallel)
	downProj := stored.experts(s, "down_proj", down, 0, hidden, graph.RowParallel)

	gate := s.GroupedLinear(normed, gateProj, router) // [tokens, top k, width]
	up := s.GroupedLinear(normed, upProj, router)
	routed := s.GroupedLinear(s.GeGLU(gate, up), downProj, router) // [tokens, top k, hidden]
	return s.WeightedSum(1, graph.WeightedSum{In: routed, GroupSize: hidden, Weights: router.Out})
}

func (m GeGLUMoE) route(s Scope, x *graph.Value) *graph.TopKRouter {
	weight := s.Param("scale", graph.Replicated, x.Width)
	normed := s.Norm(graph.Norm{In: x, GroupSize: x.Width, Weight: weight, Eps: m.Norm.Eps})
	logits := Linear(s.In("proj"), s.Scale(normed, inverseSqrt(x.Width)), m.Experts, graph.Replicated, false)
	return s.TopKRouter(graph.TopKRouter{In: logits, TopK: m.TopK, Softmax: true, Normalize: true, Scale: 1,
		ExpertScales: s.Param("per_expert_scale", graph.Replicated, m.Experts)})
}
