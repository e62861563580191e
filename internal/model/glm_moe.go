package model

import (
	"cmp"
	"fmt"

	"lathe/internal/graph"
	"lathe/internal/nn"
)

// glmMLPs has the settings of DeepSeek-V3's MLPs, which every GLM shares: some dense layers, and then MoE layers with
// a sigmoid router.
type glmMLPs struct {
	MLPWidth     int     `json:"intermediate_size"`
	DenseLayers  int     `json:"first_k_dense_replace"`
	Experts      int     `json:"n_routed_experts"`
	LocalExperts *int    `json:"num_local_experts"` // another name for n_routed_experts, which takes precedence
	TopK         int     `json:"num_experts_per_tok"`
	ExpertWidth  int     `json:"moe_intermediate_size"`
	Shared       int     `json:"n_shared_experts"`
	Normalize    bool    `json:"norm_topk_prob"`
	RoutedScale  float32 `json:"routed_scaling_factor"`
	Groups       int     `json:"n_group"`
	TopKGroups   int     `json:"topk_group"`
}

// moe checks the settings of a model that has the given number of layers, and returns its MoE block.
func (c *glmMLPs) moe(layers int) (nn.MoE, error) {
	c.Experts = *cmp.Or(c.LocalExperts, &c.Experts)
	err := cmp.Or(
		checkRouting("n_routed_experts", c.Experts, c.TopK, layers),
		checkSizes(
			size{"moe_intermediate_size", c.ExpertWidth, 1 << 18},
			size{"intermediate_size", c.MLPWidth, 1 << 20},
			size{"n_shared_experts", c.Shared, 64},
		),
	)
	groups, badGroups := expertGroups(c.Groups, c.TopKGroups, c.Experts, c.TopK)
	return nn.MoE{
		Experts: c.Experts, TopK: c.TopK, Width: c.ExpertWidth, Shared: c.Shared * c.ExpertWidth,
		Sigmoid: true, Normalize: c.Normalize, RoutedScale: c.RoutedScale, Groups: groups,
	}, cmp.Or(err, badGroups)
}

// expertGroups checks n_group and topk_group. It returns no groups if every group is open to every token.
func expertGroups(count, open, experts, topK int) (graph.ExpertGroups, error) {
	if open == count {
		return graph.ExpertGroups{}, nil
	}
	err := cmp.Or(
		checkSizes(size{"n_group", count, min(graph.MaxExpertGroups, experts/2)}, size{"topk_group", open, count}),
		checkMultiple("n_routed_experts", experts, "n_group", count),
	)
	if err == nil && topK > experts/count*open {
		err = fmt.Errorf("num_experts_per_tok is %d, but the topk_group groups have only %d experts",
			topK, experts/count*open)
	}
	return graph.ExpertGroups{Count: count, TopK: open}, err
}
