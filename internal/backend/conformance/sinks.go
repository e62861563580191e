package conformance

import (
	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
)

// SinkCases returns small cases with gpt-oss's blocks. On a GPU, the first uses no tensor cores, and the last has heads
// that are too wide for the usual attention kernel.
func SinkCases() []Case {
	shape := func(hidden, mlp, kvHeads, dim int, scheme quant.Scheme) Shape {
		return Shape{Vocab: 33, Hidden: hidden, MLP: mlp, Heads: 2 * kvHeads, KVHeads: kvHeads, Dim: dim, Rotary: 4,
			DType: arith.BF16, Scheme: scheme, Experts: 5, Window: 21, Sinks: true}
	}
	return []Case{
		{Shape: shape(19, 21, 2, 10, quant.Scheme{}), Cache: arith.F32, Seed: 1},
		{Shape: shape(32, 32, 2, 16, quant.MXFP4), Cache: arith.BF16, Seed: 2, MTP: true},
		{Shape: shape(16, 48, 1, 144, quant.Scheme{}), Cache: arith.BF16, Seed: 3},
	}
}

// withSinks records the layers of a Dense shape that has Sinks.
func (s Shape) withSinks(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	full := nn.Attention{Heads: s.Heads, KVHeads: s.KVHeads, HeadDim: s.Dim, Rope: rope, QKVBias: true, OutBias: true,
		Sinks: true}
	sliding := full
	sliding.Window = s.Window
	// The random biases are from 1/2 to 1, so the limit clamps about half of the gates.
	moe := nn.BiasedMoE{Experts: s.Experts, TopK: 3, Width: s.MLP, Limit: 0.75, Alpha: 1.702}
	return residual(root, x, sliding, moe, full), full
}
