package ref

import (
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
)

func embed(op *graph.Embed, out, table []float32, row host.Row) {
	if at := int(row.Token) - op.First; row.Embedding == nil && at >= 0 && at < op.Table.Shape[0] {
		copy(out, table[at*len(out):])
	} else if op.First == 0 {
		copy(out, row.Embedding)
	}
}

func norm(op *graph.Norm, x, weight, bias []float32) []float32 {
	out := make([]float32, len(x))
	if weight == nil {
		weight = []float32{op.Scale}
	}
	for at := 0; at < len(x); at += op.GroupSize {
		group := x[at:][:op.GroupSize]
		if bias != nil {
			op.LayerNorm(out[at:], group, weight, bias)
			continue
		}
		var squares arith.Lanes
		squares.AddSquares(group)
		factor := arith.InverseRMS(squares.Sum(), op.GroupSize, op.Eps)
		for i, v := range group {
			out[at+i] = v * factor * weight[(at+i)%len(weight)]
		}
	}
	return out
}

func swiGLU(op *graph.SwiGLU, gate, up []float32) []float32 {
	return zip(gate, up, func(gate, up float32) float32 {
		if op.Limit != 0 {
			gate = min(gate, op.Limit)
			up = max(min(up, op.Limit), -op.Limit)
		}
		if op.Alpha != 0 {
			return arith.SwiGLUWithAlpha(gate, up, op.Alpha)
		}
		return arith.SwiGLU(gate, up)
	})
}

func weightedSum(op *graph.WeightedSum, x, weights, addend []float32) []float32 {
	out := make([]float32, op.Out.Width)
	groups := len(x) / op.GroupSize
	copy(out, addend)
	for c := range out {
		for j := range groups {
			weight := op.Factor
			if weights != nil {
				weight = weights[op.FirstWeight+c/op.GroupSize*groups+j]
			}
			if weight != 0 {
				out[c] = arith.FMA(x[j*op.GroupSize+c%op.GroupSize], weight, out[c])
			}
		}
	}
	return out
}

func rotary(x []float32, rope *graph.Rope, row host.Row) []float32 {
	n := len(rope.Freqs)
	cos := make([]float32, n)
	sin := make([]float32, n)
	rope.Angles(cos, sin, row.Images, row.Index)
	out := slices.Clone(x)
	for head := range slices.Chunk(out, rope.HeadDim) {
		for j := range n {
			x, y := rope.Pair(j)
			head[x], head[y] = arith.Rotate(head[x], head[y], cos[j], sin[j])
		}
	}
	return out
}

func add(a, b float32) float32 { return a + b }

func zip(a, b []float32, f func(a, b float32) float32) []float32 {
	out := make([]float32, len(a))
	for i := range out {
		out[i] = f(a[i], b[i])
	}
	return out
}
