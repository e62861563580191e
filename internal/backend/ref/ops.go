package ref

import (
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
)

func embed(table []float32, width int, row host.Row) []float32 {
	if row.Embedding != nil {
		return row.Embedding
	}
	return table[int(row.Token)*width:][:width]
}

func norm(x, scale []float32, eps float32) (out []float32) {
	for group := range slices.Chunk(x, len(scale)) {
		var squares arith.Lanes
		squares.AddSquares(group)
		factor := arith.InverseRMS(squares.Sum(), len(group), eps)
		out = append(out, zip(group, scale, func(v, s float32) float32 { return v * factor * s })...)
	}
	return out
}

func linear(x, matrix, bias []float32) (out []float32) {
	for weights := range slices.Chunk(matrix, len(x)) {
		out = append(out, dot(x, weights))
	}
	if bias != nil {
		return zip(out, bias, add)
	}
	return out
}

func rotary(x []float32, rope *graph.Rope, at graph.Position) []float32 {
	n := len(rope.Freqs)
	cos, sin := make([]float32, n), make([]float32, n)
	rope.Angles(cos, sin, at)
	out := slices.Clone(x)
	for head := range slices.Chunk(out, rope.HeadDim) {
		for j := range n {
			head[j], head[j+n] = arith.Rotate(head[j], head[j+n], cos[j], sin[j])
		}
	}
	return out
}

// attention takes one row's queries, and the keys and values of each token in its context.
func attention(op *graph.Attention, queries []float32, context [][]float32) []float32 {
	dim := op.Dim()
	result := make([]float32, len(queries))
	for h := range len(queries) / dim {
		query, out := queries[h*dim:][:dim], result[h*dim:][:dim]
		keyAt := h / op.Group() * dim
		valueAt := op.K.Width + keyAt

		total := arith.Softmax{Max: arith.NegInf}
		for span := range slices.Chunk(context, graph.SpanTokens) {
			weights := make([]float32, len(span))
			for t, entry := range span {
				weights[t] = dot(query, entry[keyAt:])
			}
			part := arith.Softmax{Max: arith.Vector{}.Max(weights)}
			part.Sum = arith.Vector{}.ExpSum(weights, weights, part.Max, op.Scale)
			a, b := total.Merge(part, op.Scale)
			for d := range out {
				var mixed float32
				for t, entry := range span {
					mixed = arith.FMA(weights[t], entry[valueAt+d], mixed)
				}
				out[d] = arith.Blend(out[d], a, mixed, b)
			}
		}
		for d := range out {
			out[d] *= 1 / total.Sum
		}
	}
	return result
}

// dot is one chain of fused multiply-adds, in order.
func dot(x, y []float32) (sum float32) {
	for i := range x {
		sum = arith.FMA(x[i], y[i], sum)
	}
	return sum
}

func add(a, b float32) float32 { return a + b }

func zip(a, b []float32, f func(a, b float32) float32) []float32 {
	out := make([]float32, len(a))
	for i := range out {
		out[i] = f(a[i], b[i])
	}
	return out
}
