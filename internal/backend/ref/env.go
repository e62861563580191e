package ref

import (
	"lathe/internal/arith"
	"lathe/internal/graph"
)

// rowEnv implements graph.RowEnv with plain loops.
type rowEnv struct{ e *executor }

func (env rowEnv) Row(v *graph.Value, r int) []float32 { return env.e.in(v, r) }

func (env rowEnv) Vector(w *graph.Weight) []float32 { return env.e.weights[w] }

func (env rowEnv) Index(r int) int { return env.e.slots.Rows[r].Index }

func (env rowEnv) RowsBefore(r int) int { return env.e.slots.Rows[r].Before }

func (env rowEnv) Entry(dst []float32, table *graph.Weight, token int32) {
	copy(dst, env.e.weights[table][int(token)*len(dst):])
}

func (env rowEnv) Images(r int) graph.ImageSpans { return env.e.slots.Rows[r].Images }

func (env rowEnv) Embedding(r int) []float32 { return env.e.slots.Rows[r].Embedding }

func (env rowEnv) Experts(r int) []uint16 { return env.e.slots.Experts(r) }

func (rowEnv) Add(dst, a, b []float32) {
	for i := range dst {
		dst[i] = a[i] + b[i]
	}
}

func (rowEnv) Multiply(dst, a, b []float32) {
	for i := range dst {
		dst[i] = a[i] * b[i]
	}
}

func (rowEnv) Scale(dst, x []float32, factor float32) {
	for i := range dst {
		dst[i] = x[i] * factor
	}
}

func (rowEnv) Blend(x []float32, a float32, y []float32, b float32) {
	for i := range x {
		x[i] = arith.Blend(x[i], a, y[i], b)
	}
}

func (rowEnv) Sigmoid(dst, x []float32, inScale, outScale float32) {
	for i := range dst {
		dst[i] = arith.Sigmoid(x[i], inScale, outScale)
	}
}
