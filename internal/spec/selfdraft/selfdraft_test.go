package selfdraft

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// dequantized returns all of a matrix's weights.
func dequantized(t *testing.T, w *graph.Weight) []float32 {
	weights, err := w.Floats()
	if err != nil {
		t.Fatal(err)
	}
	if !w.Scheme.Quantized() {
		return weights
	}
	groups, outputs, inputs := w.Matrices()
	scales, err := w.ReadScales(0, groups*outputs)
	if err != nil {
		t.Fatal(err)
	}
	for row := range scales {
		w.Scheme.ApplyScales(weights[row*inputs:][:inputs], scales[row])
	}
	return weights
}

// relativeError returns the root mean square error of a matrix's quantized copy, relative to the matrix.
func relativeError(t *testing.T, w graph.Weight) float64 {
	copied := QuantizedCopy(w)
	_, outputs, _ := w.Matrices()
	stored, half := make([]byte, copied.Bytes()), outputs/2*copied.RowBytes()
	if copied.Read(stored[:half], 0) != nil || copied.Read(stored[half:], half) != nil ||
		copied.Read(stored[:1], 0) == nil {
		t.Fatal("whole rows, and only whole rows, must be readable")
	}
	copied.Data = bytes.NewReader(stored)
	got := dequantized(t, copied)
	var errors, squares float64
	for i, v := range dequantized(t, &w) {
		errors += math.Pow(float64(got[i]-v), 2)
		squares += math.Pow(float64(v), 2)
	}
	return math.Sqrt(errors / squares)
}

func normal(outputs, inputs int) graph.Weight {
	rng, data := rand.New(rand.NewPCG(1, 1)), make([]byte, 2*outputs*inputs)
	for i := range outputs*inputs - 40 { // the last group is all zero
		arith.BF16.Store(data, i, float32(rng.NormFloat64()/50))
	}
	return graph.Weight{Shape: []int{outputs, inputs}, Data: bytes.NewReader(data)}
}

func TestCopiesAreCloseInEveryFormatAndShape(t *testing.T) {
	if relative := relativeError(t, normal(300, 1000)); !(relative < 0.086) {
		t.Errorf("normal weights have a relative error of %v", relative)
	}
	rng := rand.New(rand.NewPCG(1, 1))
	for trial := range 60 {
		p := &graph.Program{}
		w := p.Weight("w", graph.Replicated, 1+rng.IntN(3), 8+rng.IntN(40), 1+rng.IntN(200))
		p.Randomize(arith.FloatDTypes[trial%3])
		if trial%4 == 0 {
			w.RandomizeQuantized(quant.BlockFP8(quant.Block{Outputs: 1 << rng.IntN(6), Inputs: 1 << rng.IntN(8)}))
		}
		if relative := relativeError(t, *w); !(relative < 0.12) {
			t.Errorf("%v %v has a relative error of %v", w.DType, w.Shape, relative)
		}
	}
}

func BenchmarkRound(b *testing.B) {
	w := normal(2048, 2048)
	copied := QuantizedCopy(w)
	stored := make([]byte, copied.Bytes())
	b.SetBytes(int64(w.Bytes()))
	for b.Loop() {
		if err := copied.Read(stored, 0); err != nil {
			b.Fatal(err)
		}
	}
}
