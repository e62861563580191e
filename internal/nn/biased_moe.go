package nn

import "lathe/internal/graph"

// BiasedMoE is gpt-oss's mixture of experts. The router and every projection have biases, and the weights of the
// selected experts are the softmax of their own logits.
type BiasedMoE struct {
	Experts, TopK, Width int
	Limit, Alpha         float32 // as in graph.SwiGLU
}

// Forward implements Block.
func (m BiasedMoE) Forward(s Scope, x *graph.Value) *graph.Value {
	hidden := x.Width
	logits := Linear(s.In("router"), x, m.Experts, graph.Replicated, true)
	router := s.TopKRouter(graph.TopKRouter{In: logits, TopK: m.TopK, Softmax: true, Normalize: true, Scale: 1})

	// project applies the nth of the projections that a tensor holds, each of which has the given outputs.
	project := func(x *graph.Value, name string, n, projections, outputs, inputs int, shard graph.Shard) *graph.Value {
		pieces := func(name string, inputs int) []graph.Piece {
			tensor := s.tensor("experts."+name, m.Experts, projections*outputs, inputs)
			tensor.ByInput = true
			return perHead(tensor, m.Experts, n*outputs, outputs)
		}
		matrix := s.assemble(pieces(name, inputs), shard, m.Experts, outputs, inputs)
		bias := s.assemble(pieces(name+"_bias", 1), graph.Replicated, m.Experts*outputs)
		bias.Groups = m.Experts
		return s.GroupedLinearWithBias(x, matrix, bias, router)
	}
	gate := project(x, "gate_up_proj", 0, 2, m.Width, hidden, graph.ColumnParallel) // [tokens, top k, width]
	up := project(x, "gate_up_proj", 1, 2, m.Width, hidden, graph.ColumnParallel)
	activated := s.SwiGLUWithAlpha(gate, up, m.Limit, m.Alpha)
	routed := project(activated, "down_proj", 0, 1, hidden, m.Width, graph.RowParallel) // [tokens, top k, hidden]
	return s.WeightedSum(1, graph.WeightedSum{In: routed, GroupSize: hidden, Weights: router.Out})
}
