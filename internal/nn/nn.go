// Package nn holds the blocks that architectures share. A block declares its weights under their names in the
// checkpoint, and records its operations into a graph.Program. It knows nothing of devices, pages or requests.
package nn

import (
	"strconv"

	"lathe/internal/graph"
)

// Scope records into a program, and puts a module's prefix before the names of weights.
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

// attention records an attention layer whose KV cache belongs to this module.
func (s Scope) attention(spec graph.AttentionSpec, q, k, v *graph.Value, indexer *graph.SparseIndexer) *graph.Value {
	var sinks *graph.Weight
	if spec.HasSinks {
		sinks = s.Param("sinks", graph.Replicated, spec.Heads)
	}
	out := s.AttentionWithSinks(spec, q, k, v, indexer, sinks)
	s.States[len(s.States)-1].Module = s.prefix
	return out
}

// tensor returns a whole tensor of this module, as a piece from which weights can be cut.
func (s Scope) tensor(name string, shape ...int) graph.Piece {
	return graph.Whole(s.prefix+name, shape...)
}

// assemble declares a weight that is made of pieces of tensors. It takes the name of the first piece.
func (s Scope) assemble(pieces []graph.Piece, shard graph.Shard, shape ...int) *graph.Weight {
	w := s.Weight(pieces[0].Tensor, shard, shape...)
	w.Layouts = [][]graph.Piece{pieces}
	return w
}

// vector declares a piece as one flat vector.
func (s Scope) vector(p graph.Piece) *graph.Weight {
	return s.assemble([]graph.Piece{p}, graph.Replicated, p.Rows*p.Shape[len(p.Shape)-1])
}

// perHead divides a tensor's rows evenly among heads, and returns the same range of rows from each head.
func perHead(tensor graph.Piece, heads, first, rows int) []graph.Piece {
	pieces := make([]graph.Piece, heads)
	for h := range pieces {
		pieces[h] = tensor.Cut(h*tensor.Rows/heads+first, rows)
	}
	return pieces
}

// Norm is a model's RMSNorm. It multiplies by its weight plus WeightOffset.
type Norm struct{ Eps, WeightOffset float32 }

// Of normalises whole rows.
func (n Norm) Of(s Scope, x *graph.Value) *graph.Value { return n.Heads(s, x, x.Width) }

// Heads normalises each head of dim columns. All heads share one weight.
func (n Norm) Heads(s Scope, x *graph.Value, dim int) *graph.Value { return n.record(s, x, dim, dim) }

// Streams normalises each residual stream of the given width. Each stream has its own weight.
func (n Norm) Streams(s Scope, x *graph.Value, width int) *graph.Value {
	return n.record(s, x, width, x.Width)
}

// Parts is Streams for a checkpoint that has a numbered module for each part of the given width.
func (n Norm) Parts(s Scope, x *graph.Value, width int) *graph.Value {
	var pieces []graph.Piece
	for i := range x.Width / width {
		pieces = append(pieces, s.In(strconv.Itoa(i)).tensor("weight", width))
	}
	weight := s.assemble(pieces, graph.Replicated, x.Width)
	weight.Offset = n.WeightOffset
	return s.Norm(graph.Norm{In: x, GroupSize: width, Weight: weight, Eps: n.Eps})
}

func (n Norm) record(s Scope, x *graph.Value, groupSize, weightLen int) *graph.Value {
	weight := s.Param("weight", graph.Replicated, weightLen)
	weight.Offset = n.WeightOffset
	return s.Norm(graph.Norm{In: x, GroupSize: groupSize, Weight: weight, Eps: n.Eps})
}

// given normalises whole rows, whose mean squares are in a column of squares.
func (n Norm) given(s Scope, x, squares *graph.Value, column int) *graph.Value {
	weight := s.Param("weight", graph.Replicated, x.Width)
	weight.Offset = n.WeightOffset
	return s.DivideByRMS(graph.DivideByRMS{In: x, Squares: squares, Column: column, Weight: weight, Eps: n.Eps})
}

// Linear maps [rows, inputs] to [rows, outputs].
func Linear(s Scope, x *graph.Value, outputs int, shard graph.Shard, biased bool) *graph.Value {
	matrix := s.Param("weight", shard, outputs, x.Width)
	var bias *graph.Weight
	if biased {
		bias = s.Param("bias", graph.Replicated, outputs)
	}
	return s.Linear(x, matrix, bias)
}

// splitLinear is a fused projection, such as QKV. For each head, its outputs are parts of the given widths. It returns
// each part as a separate value, or nil for a part whose width is zero.
func splitLinear(s Scope, x *graph.Value, shard graph.Shard, heads int, widths ...int) []*graph.Value {
	total := 0
	for _, width := range widths {
		total += width
	}
	tensor := s.tensor("weight", heads*total, x.Width)
	parts := make([]*graph.Value, len(widths))
	first := 0
	for i, width := range widths {
		if width > 0 {
			matrix := s.assemble(perHead(tensor, heads, first, width), shard, heads*width, x.Width)
			parts[i] = s.Linear(x, matrix, nil)
		}
		first += width
	}
	return parts
}

// A Block is one half of a layer: attention or an MLP. It maps [tokens, hidden] to the same shape.
type Block interface {
	Forward(s Scope, x *graph.Value) *graph.Value
}
