package conformance

import (
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// sandwich records the layers of the Sandwich family.
func (s Shape) sandwich(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	local := nn.Attention{Heads: s.Heads, KVHeads: s.KVHeads, HeadDim: s.Dim, Rope: rope, QKNorm: &norm,
		ValueNorm: true}
	wideRope := *rope
	wideRope.HeadDim = 2 * s.Dim
	global := local
	global.HeadDim = wideRope.HeadDim
	global.Rope = &wideRope
	global.KeysAsValues = true
	// A norm restores a block's small output to full size, and so would its rounding errors, but for this factor.
	const branchScale = 0.05
	for _, block := range []nn.Block{local, nn.GeGLUMLP{Width: s.MLP}, global,
		nn.GeGLUMoE{Experts: s.Experts, TopK: 3, Width: s.MLP, Norm: norm}} {
		branch := norm.Of(root, block.Forward(root, norm.Of(root, x)))
		x = root.Add(x, root.Scale(branch, branchScale))
		x = root.LearnedScale(x, root.Param("layer_scalar", graph.Replicated, 1))
	}
	return norm.Of(root, root.GatherOutputRows(x)), local
}
