package nn

import (
	"cmp"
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
	// Prefix comes before the names of the two projections, fc1 and fc2.
	Prefix string
}

// Forward implements Block.
func (m GELUMLP) Forward(s Scope, x *graph.Value) *graph.Value {
	x = s.GELU(Linear(s.In(m.Prefix+"fc1"), x, m.Width, graph.Replicated, true), m.Tanh)
	return Linear(s.In(m.Prefix+"fc2"), x, m.Out, graph.Replicated, true)
}

// ViT is a vision transformer in which every patch attends to every other.
type ViT struct {
	// A patch is Frames frames of Patch by Patch pixels, in three colours. A token is Side by Side patches.
	Patch, Frames, Side   int
	Hidden, Heads, Layers int
	// Theta is the base of 2D RoPE, or zero if there is none.
	Theta float64
	// Names may be left empty if the checkpoint has the names of Qwen's and GLM's towers.
	Names ViTNames
	Bias  bool
	Norm  func(s Scope, x *graph.Value) *graph.Value
	// QKNorm may be nil.
	QKNorm *Norm
	MLP    Block
	// Taps lists the layers whose outputs are kept for Tapped.
	Taps []int
}

// ViTNames are a ViT's names in a checkpoint. If SeparateQKV is set, attention has q_proj, k_proj and v_proj in place
// of qkv.
type ViTNames struct {
	Patches, Layers                       string
	Norm1, Attention, AttentionOut, Norm2 string
	SeparateQKV                           bool
}

func (v ViT) names() ViTNames {
	return cmp.Or(v.Names, ViTNames{Patches: "patch_embed.proj", Layers: "blocks", Norm1: "norm1", Attention: "attn",
		AttentionOut: "proj", Norm2: "norm2"})
}

// Embed begins a tower with the patch embedding. That is a convolution whose windows do not overlap, so it is a Linear.
func (v ViT) Embed(s Scope) *graph.Value {
	patches := s.PatchInput(3*v.Frames*v.Patch*v.Patch, v.Side)
	s = s.In(v.names().Patches)
	kernel := s.assemble([]graph.Piece{s.tensor("weight", v.Hidden, 3, v.Frames, v.Patch, v.Patch)}, graph.Replicated,
		v.Hidden, patches.Width)
	return s.Linear(patches, kernel, s.Param("bias", graph.Replicated, v.Hidden))
}

// Forward records the layers. Each row of the result is one token, with its patches side by side.
func (v ViT) Forward(s Scope, x *graph.Value) *graph.Value {
	rope := v.rope()
	s.SaveHidden(x, 0)
	for i := range v.Layers {
		if i > 0 {
			x = s.NextSegment(1)
		}
		x = v.layer(s.In(v.names().Layers).In(strconv.Itoa(i)), x, rope)
		s.SaveHidden(x, 0)
		if tap := slices.Index(v.Taps, i); tap >= 0 {
			s.SaveHidden(x, 1+tap)
		}
	}
	return s.NextSegment(v.Side * v.Side)
}

func (v ViT) rope() *graph.Rope {
	if v.Theta == 0 {
		return nil
	}
	rope := &graph.Rope{HeadDim: v.Hidden / v.Heads}
	perAxis := rope.HeadDim / 4
	for j := range 2 * perAxis {
		rope.Freqs = append(rope.Freqs, arith.Pow(v.Theta, -float64(j%perAxis)/float64(perAxis)))
		rope.Axes = append(rope.Axes, uint8(1+j/perAxis)) // height, then width
	}
	return rope
}

// Tapped returns the output of layer Taps[tap], in the form of Forward's result. It must be called after Forward.
func (v ViT) Tapped(s Scope, tap int) *graph.Value { return s.LoadHidden(v.Side*v.Side, 1+tap) }

// layer records two segments, since every key must be in the cache before any query attends. Each segment computes the
// first norm for itself, which costs less than saving the queries.
func (v ViT) layer(s Scope, x *graph.Value, rope *graph.Rope) *graph.Value {
	names := v.names()
	attention := s.In(names.Attention)
	dim := v.Hidden / v.Heads
	// project applies one third of qkv. Parts 0, 1 and 2 are the queries, the keys and the values.
	project := func(x *graph.Value, part int) *graph.Value {
		if names.SeparateQKV {
			name := []string{"q_proj", "k_proj", "v_proj"}[part]
			return Linear(attention.In(name), x, v.Hidden, graph.Replicated, v.Bias)
		}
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
		if rope == nil {
			return x
		}
		return s.Rotary(x, rope)
	}

	x = v.Norm(s.In(names.Norm1), x)
	keys, values := project(x, 1), project(x, 2)
	kv := s.WriteKV(rotate("k_norm", keys), values, dim)

	x = s.NextSegment(1)
	queries := project(v.Norm(s.In(names.Norm1), x), 0)
	out := s.NonCausalAttention(rotate("q_norm", queries), kv, inverseSqrt(dim))
	x = s.Add(x, Linear(attention.In(names.AttentionOut), out, v.Hidden, graph.Replicated, v.Bias))
	return s.Add(x, v.MLP.Forward(s.In("mlp"), v.Norm(s.In(names.Norm2), x)))
}

// AddPositions adds learned position embeddings, from a table of side by side entries.
func (v ViT) AddPositions(s Scope, x *graph.Value, side int) *graph.Value {
	return s.AddPosEmbed(x, s.vector(s.tensor("weight", side*side, v.Hidden)), side)
}

// AddTilePositions adds learned position embeddings to a tile of side by side patches. The checkpoint's table has the
// patches row by row, and is reordered as it loads, so that each token's patches are consecutive.
func (v ViT) AddTilePositions(s Scope, x *graph.Value, side int) *graph.Value {
	table := s.tensor("weight", side*side, v.Hidden)
	var pieces []graph.Piece
	for top := 0; top < side; top += v.Side {
		for left := 0; left < side; left += v.Side {
			for y := range v.Side {
				pieces = append(pieces, table.Cut((top+y)*side+left, v.Side))
			}
		}
	}
	return s.Add(x, s.PositionLookup(s.assemble(pieces, graph.Replicated, side*side*v.Hidden), v.Hidden))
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
