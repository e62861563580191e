package nn

import (
	"cmp"
	"strconv"

	"lathe/internal/graph"
)

// MoE is a mixture of experts. Each token passes through the TopK experts that a router selects, and through the shared
// expert if there is one. Every expert is a SwiGLU MLP of the given Width.
type MoE struct {
	Experts, TopK, Width int
	Limit                float32 // as in graph.SwiGLU
	// Sigmoid scores each expert on its own, with a bias that affects only the selection. Otherwise the scores are a
	// softmax.
	Sigmoid bool
	// Groups, unless it is zero, limits each token to its best groups of experts.
	Groups graph.ExpertGroups
	// Normalize makes the selected experts' weights sum to one. They are then multiplied by RoutedScale.
	Normalize   bool
	RoutedScale float32
	// Shared is the width of the shared expert, or zero if there is none. SharedGate weights its output by a sigmoid.
	Shared     int
	SharedGate bool
	// Names may be left empty if the checkpoint has transformers' usual names.
	Names MoENames
	// MixtralNames says that the experts' projections are called w1, w3 and w2, and that the router's bias is in the
	// MoE's own module.
	MixtralNames bool
}

// MoENames are an MoE's names in a checkpoint. Router is a submodule. GateUp, [experts, 2*width, hidden], and Down,
// [experts, hidden, width], are the fused tensors of all experts.
type MoENames struct{ Router, GateUp, Down string }

// Forward implements Block.
func (m MoE) Forward(s Scope, x *graph.Value) *graph.Value {
	names := cmp.Or(m.Names, MoENames{Router: "gate", GateUp: "experts.gate_up_proj", Down: "experts.down_proj"})
	hidden := x.Width

	// The two matmuls of x are recorded next to each other, so that back ends can fuse them.
	logits := Linear(s.In(names.Router), x, m.Experts, graph.Replicated, false)
	var sharedWeight *graph.Value
	if m.SharedGate {
		sharedWeight = s.SigmoidGate(Linear(s.In("shared_expert_gate"), x, 1, graph.Replicated, false), 1, 1, nil)
	}
	biasScope := s.In(names.Router)
	if m.MixtralNames {
		biasScope = s
	}
	router := m.route(biasScope, logits)

	gateUp := s.tensor(names.GateUp, m.Experts, 2*m.Width, hidden)
	gateProj := m.experts(s, "gate_proj", gateUp, 0, m.Width, graph.ColumnParallel)
	upProj := m.experts(s, "up_proj", gateUp, m.Width, m.Width, graph.ColumnParallel)
	downProj := m.experts(s, "down_proj", s.tensor(names.Down, m.Experts, hidden, m.Width), 0, hidden,
		graph.RowParallel)
	gate := s.GroupedLinear(x, gateProj, router) // [tokens, top k, width]
	up := s.GroupedLinear(x, upProj, router)
	routed := s.GroupedLinear(s.SwiGLU(gate, up, m.Limit), downProj, router) // [tokens, top k, hidden]

	var shared *graph.Value
	sharedExpert := MLP{Width: m.Shared, Limit: m.Limit}
	if m.SharedGate {
		shared = sharedExpert.Forward(s.In("shared_expert"), x)
		shared = s.WeightedSum(1, graph.WeightedSum{In: shared, GroupSize: hidden, Weights: sharedWeight})
	} else if m.Shared > 0 {
		shared = sharedExpert.Forward(s.In("shared_experts"), x)
	}
	return s.WeightedSum(1, graph.WeightedSum{In: routed, GroupSize: hidden, Weights: router.Out, Addend: shared})
}

func (m MoE) route(s Scope, logits *graph.Value) *graph.TopKRouter {
	router := graph.TopKRouter{In: logits, TopK: m.TopK, Softmax: !m.Sigmoid, Normalize: m.Normalize,
		Scale: m.RoutedScale, Groups: m.Groups}
	if m.Sigmoid {
		router.In = s.SigmoidGate(logits, 1, 1, nil)
		router.Bias = s.Param("e_score_correction_bias", graph.Replicated, m.Experts)
	}
	return s.TopKRouter(router)
}

// experts declares one projection of all experts, [experts, outputs, inputs]. In the fused tensor, each expert has that
// projection from firstRow on. With the usual names, a checkpoint may instead have a tensor for each expert.
func (m MoE) experts(s Scope, name string, fused graph.Piece, firstRow, outputs int, shard graph.Shard) *graph.Weight {
	inputs := fused.Shape[2]
	fusedPieces := perHead(fused, m.Experts, firstRow, outputs)
	if m.Names != (MoENames{}) {
		return s.assemble(fusedPieces, shard, m.Experts, outputs, inputs)
	}
	if m.MixtralNames {
		name = map[string]string{"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[name]
	}
	separate := make([]graph.Piece, m.Experts)
	shape := []int{outputs, inputs}
	for e := range separate {
		separate[e] = s.tensor("experts."+strconv.Itoa(e)+"."+name+".weight", shape...)
	}
	w := s.assemble(separate, shard, m.Experts, outputs, inputs)
	w.Layouts = append(w.Layouts, fusedPieces)
	return w
}
