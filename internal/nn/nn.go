// Package nn holds the blocks that architectures share. A block declares its weights under their
// checkpoint names and records its operations; it knows no device, page or request.
package nn

import (
	"math"

	"lathe/internal/graph"
)

// Scope records into a program, naming weights under a prefix.
type Scope struct {
	*graph.Program
	prefix string
}

// Root returns the outermost scope of a new program.
func Root() Scope { return Scope{Program: &graph.Program{}} }

// In returns the scope of a submodule.
func (s Scope) In(name string) Scope { return Scope{s.Program, s.prefix + name + "."} }

// Param declares a weight of this module.
func (s Scope) Param(name string, shard graph.Shard, shape ...int) *graph.Weight {
	return s.Weight(s.prefix+name, shard, shape...)
}

// RMSNorm normalises each run of width columns.
func RMSNorm(s Scope, x *graph.Value, width int, eps float32) *graph.Value {
	return s.Norm(x, s.Param("weight", graph.Replicated, width), eps)
}

// Linear maps [rows, inputs] to [rows, outputs].
func Linear(s Scope, x *graph.Value, outputs int, shard graph.Shard, biased bool) *graph.Value {
	matrix := s.Param("weight", shard, outputs, x.Width)
	var bias *graph.Weight
	switch {
	case biased && shard == graph.ByOutputs:
		bias = s.Param("bias", shard, outputs)
	case biased:
		bias = s.Param("bias", graph.Replicated, outputs)
	}
	return s.Linear(x, matrix, bias)
}

// MLP is the SwiGLU feed-forward block.
type MLP struct {
	Width int
	Bias  bool
}

// Forward maps [tokens, hidden] to the same.
func (m MLP) Forward(s Scope, x *graph.Value) *graph.Value {
	gate := Linear(s.In("gate_proj"), x, m.Width, graph.ByOutputs, m.Bias)
	up := Linear(s.In("up_proj"), x, m.Width, graph.ByOutputs, m.Bias)
	return Linear(s.In("down_proj"), s.SwiGLU(gate, up), x.Width, graph.ByInputs, m.Bias)
}

// Attention is grouped-query self-attention with rotary positions.
type Attention struct {
	Heads, KVHeads   int
	Rope             *graph.Rope
	QKVBias, OutBias bool
	// QKNorm normalises each query and key head before it is turned.
	QKNorm bool
	Eps    float32
}

// Forward maps [tokens, hidden] to the same.
func (a Attention) Forward(s Scope, x *graph.Value) *graph.Value {
	dim := a.Rope.HeadDim
	q := Linear(s.In("q_proj"), x, a.Heads*dim, graph.ByOutputs, a.QKVBias)   // [tokens, heads, dim]
	k := Linear(s.In("k_proj"), x, a.KVHeads*dim, graph.ByOutputs, a.QKVBias) // [tokens, kv heads, dim]
	v := Linear(s.In("v_proj"), x, a.KVHeads*dim, graph.ByOutputs, a.QKVBias)
	if a.QKNorm {
		q = RMSNorm(s.In("q_norm"), q, dim, a.Eps)
		k = RMSNorm(s.In("k_norm"), k, dim, a.Eps)
	}
	mixed := s.Attention(s.Rotary(q, a.Rope), s.Rotary(k, a.Rope), v, dim, float32(1/math.Sqrt(float64(dim))))
	return Linear(s.In("o_proj"), mixed, x.Width, graph.ByInputs, a.OutBias)
}
