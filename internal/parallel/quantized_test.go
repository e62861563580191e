package parallel

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

func dequantized(t *testing.T, w *graph.Weight) []float32 {
	numbers, err := w.Floats()
	if err != nil {
		t.Fatal(err)
	}
	matrices, rows, width := w.Matrices()
	scales, err := w.ReadScales(0, matrices*rows)
	if err != nil {
		t.Fatal(err)
	}
	for row := range scales {
		w.Scheme.ApplyScales(numbers[row*width:][:width], scales[row])
	}
	return numbers
}

func TestAShardOfAnyFormatHasTheWholeMatrixsWeights(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		shape := []int{2 + rng.IntN(3), 4 + rng.IntN(20), 4 + rng.IntN(70)}
		schemes := []quant.Scheme{quant.NVFP4(quant.GlobalFactor), quant.NVFP4(quant.GlobalDivisor), quant.MXFP4,
			quant.Integers(quant.UInt4, 8, arith.F16, true), quant.Integers(quant.UInt8, shape[2], arith.BF16, false),
			quant.BlockFP8(quant.Block{Outputs: 1 + rng.IntN(8), Inputs: 1 + rng.IntN(8)})}
		program := &graph.Program{}
		w := program.Weight("experts", graph.Replicated, shape...)
		program.Randomize(arith.BF16)
		w.RandomizeQuantized(schemes[rng.IntN(len(schemes))])
		axis := rng.IntN(3)
		share := part{of: 2 + rng.IntN(min(3, shape[axis]-1))}
		share.number = rng.IntN(share.of)

		var want []float32
		for i, number := range dequantized(t, w) {
			place := [3]int{i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]}[axis]
			if first := share.start(shape[axis]); first <= place && place < first+share.length(shape[axis]) {
				want = append(want, number)
			}
		}
		if got := dequantized(t, cut(w, axis, share)); !slices.Equal(got, want) {
			t.Fatalf("part %v along axis %d of %v in %+v differs", share, axis, shape, w.Scheme)
		}
	}
}
