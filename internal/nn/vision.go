package nn

import (
	"slices"
	"strconv"

	"lathe/internal/arith"
	"lathe/internal/graph"
)

// LayerNorm normalises each group of width columns. All groups share the weight and the bias.
func LayerNorm(s Scope, x *graph.Value, width int, eps float32) *graph.Value {
	weight := s.Param("weight", graph.Replicated, width)
	bias := s.Param("bias", graph.Replicated, width)
	return s.Norm(graph.Norm{In: x, GroupSize: width, Weight: weight, Bias: bias, Eps: eps})
}

// GELUMLP is the feed-forward block without a gate.
type GELUMLP struct {
	Width, Out int
	Tanh       bool
}

// Forward implements Block.
func (m GELUMLP) Forward(s Scope, x *graph.Value) *graph.Value {
	x = s.GELU(Linear(s.In("linear_fc1"), x, m.Width, graph.Replicated, true), m.Tanh)
	return Linear(s.In("linear_fc2"), x, m.Out, graph.Replicated, true)
}

// ViT is a vision transformer in which every patch attends to every other, with 2D RoPE.
type ViT struct {
	// A patch is Frames frames of Patch by Patch pixels, in three colours. A token is Side by Side patches.
	Patch, Frames, Side   int
	Hidden, Heads, Layers int
	Theta                 float64
	Bias                  bool
	Norm                  func(s Scope, x *graph.Value) *graph.Value
	// QKNorm may be nil.
	QKNorm *Norm
	MLP    Block
	// Taps lists the layers whose outputs are kept for Tapped.
	Taps []int
}

// Embed begins a tower with the patch embedding. That is a convolution whose windows do not overlap, so it is a Linear.
func (v ViT) Embed(s Scope) *graph.Value {
	patches := s.PatchInput(3*v.Frames*v.Patch*v.Patch, v.Side)
	s = s.In("patch_embed.proj")
	kernel := s.assemble([]graph.Piece{s.tensor("weight", v.Hidden, 3, v.Frames, v.Patch, v.Patch)}, graph.Replicated,
		v.Hidden, patches.Width)
	return s.Linear(patches, kernel, s.Param("bias", graph.Replicated, v.Hidden))
}

// Forward records the layers. Each row of the result is one token, with its patches side by side.
func (v ViT) Forward(s Scope, x *graph.Value) *graph.Value {
	rope := &graph.Rope{HeadDim: v.Hidden / v.Heads}
	perAxis := rope.HeadDim / 4
	for j := range 2 * perAxis {
		rope.Freqs = append(rope.Freqs, arith.Pow(v.Theta, -float64(j%perAxis)/float64(perAxis)))
		rope.Axes = append(rope.Axes, uint8(1+j/perAxis)) // height, then width
	}
	s.SaveHidden(x, 0)
	for i := range v.Layers {
		if i > 0 {
			x = s.NextSegment(1)
		}
		x = v.layer(s.In("blocks."+strconv.Itoa(i)), x, rope)
		s.SaveHidden(x, 0)
		if tap := slices.Index(v.Taps, i); tap >= 0 {
			s.SaveHidden(x, 1+tap)
		}
	}
	return s.NextSegment(v.Side * v.Side)
}

// Tapped returns the output of layer Taps[tap], in the form of Forward's result. It must be called after Forward.
func (v ViT) Tapped(s Scope, tap int) *graph.Value { return s.LoadHidden(v.Side*v.Side, 1+tap) }

// layer records two segments, since every key must be in the cache before any query attends. Each segment computes the
// first norm for itself, which costs less than saving the queries.
func (v ViT) layer(s Scope, x *graph.Value, rope *graph.Rope) *graph.Value {
	attention := s.In("attn")
	dim := rope.HeadDim
	// project applies one third of qkv. Parts 0, 1 and 2 are the queries, the keys and the values.
	project := func(x *graph.Value, part int) *graph.Value {
		rows := func(tensor graph.Piece) graph.Piece { return tensor.Cut(part*v.Hidden, v.Hidden) }
		matrix := s.assemble([]graph.Piece{rows(attention.tensor("qkv.weight", 3*v.Hidden, v.Hidden))},
			graph.Replicated,
			v.Hidden, v.Hidden)
		if !v.Bias {
			return s.Linear(x, matrix, nil)
		}
		return s.Linear(x, matrix, s.vector(rows(attention.tensor("qkv.bias", 3*v.Hidden, 1))))
	}
	rotate := func(norm string, x *graph.Value) *graph.Value {
		if v.QKNorm != nil {
			x = v.QKNorm.Heads(attention.In(norm), x, dim)
		}
		return s.Rotary(x, rope)
	}

	x = v.Norm(s.In("norm1"), x)
	keys, values := project(x, 1), project(x, 2)
	kv := s.WriteKV(rotate("k_norm", keys), values, dim)

	x = s.NextSegment(1)
	queries := project(v.Norm(s.In("norm1"), x), 0)
	out := s.NonCausalAttention(rotate("q_norm", queries), kv, inverseSqrt(dim))
	x = s.Add(x, Linear(attention.In("proj"), out, v.Hidden, graph.Replicated, v.Bias))
	return s.Add(x, v.MLP.Forward(s.In("mlp"), v.Norm(s.In("norm2"), x)))
}

// AddPositions adds learned position embeddings, from a table of side by side entries.
func (v ViT) AddPositions(s Scope, x *graph.Value, side int) *graph.Value {
	return s.AddPosEmbed(x, s.vector(s.tensor("weight", side*side, v.Hidden)), side)
}

// Downsample is a convolution over each token's patches. The checkpoint orders its kernel by channel and then by patch,
// while a row of x is ordered by patch and then by channel, so the kernel is transposed as it loads.
func (v ViT) Downsample(s Scope, x *graph.Value, outputs int) *graph.Value {
	tensor := s.tensor("weight", outputs, v.Hidden, v.Side, v.Side)
	tensor.Rows = outputs * v.Hidden
	tensor.Columns = v.Side * v.Side
	kernel := s.assemble(perHead(tensor, outputs, 0, v.Hidden), graph.Replicated, outputs, x.Width)
	kernel.Transposed = true
	return s.Linear(x, kernel, s.Param("bias", graph.Replicated, outputs))
}
