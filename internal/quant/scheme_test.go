package quant

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
)

func TestDequantizeAndDotOnKnownRows(t *testing.T) {
	int4 := make([]byte, DraftInt4.RowBytes(34))
	copy(int4, slices.Repeat([]byte{0x88}, 32))
	int4[0] = 0x90  // inputs 0 and 2
	int4[2] = 0x8f  // input 1
	int4[16] = 0x8a // input 32
	wantInt4 := make([]float32, 34)
	copy(wantInt4, []float32{-4, 3.5, 0.5})
	wantInt4[32] = -6

	for _, c := range []struct {
		scheme     Scheme
		row        []byte
		want       []float32
		zeroPoints []float32
	}{
		{BlockFP8(Block{Outputs: 4, Inputs: 2}), []byte{0x38, 0xc0, 0x7e}, []float32{0.5, -1, -1344}, nil},
		{DraftInt4, int4, wantInt4, nil},
		{Integers(UInt4, 2, arith.F16, false), []byte{0xf0, 0x09}, []float32{-4, 3.5, -3}, nil},
		{Integers(UInt8, 2, arith.F16, true), []byte{0, 255, 7}, []float32{-50, 77.5, -6}, []float32{100, 5}},
		{NVFP4(GlobalFactor).SliceInputs(2, 2), []byte{0xf1, 0x05}, []float32{1, -12, -36}, nil},
		{NVFP4(GlobalDivisor).SliceInputs(2, 2), []byte{0xf1, 0x05}, []float32{0.0625, -0.75, -2.25}, nil},
	} {
		s, scales := c.scheme, RowScales{Blocks: []float32{0.5, -3}, ZeroPoints: c.zeroPoints, Global: 4}
		if size := s.RowBytes(len(c.want)); size != len(c.row) {
			t.Errorf("%v: a row has %d bytes, want %d", s.Element, size, len(c.row))
		}
		got := make([]float32, len(c.want))
		s.Dequantize(got, c.row, scales)
		if !slices.Equal(got, c.want) {
			t.Errorf("%v: got %v, want %v", s.Element, got, c.want)
		}

		codes := make([]float32, len(c.want))
		for i := range codes {
			codes[i] = s.Code(c.row, i)
		}
		x := slices.Repeat([]float32{254}, len(codes)) // which INT8 holds exactly
		if got, want := s.Dot(x, codes, scales, arith.Dot, arith.FMA), arith.Dot(x, c.want); got != want {
			t.Errorf("%v: the dot product is %v, want %v", s.Element, got, want)
		}
	}
}

func TestEveryBlockOfAShardLiesInOneBlockOfTheMatrix(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		size := 1 + rng.IntN(32)
		first := rng.IntN(100)
		n := 1 + rng.IntN(100)
		whole := BlockFP8(Block{Outputs: size, Inputs: size})
		shard := whole.SliceOutputs(first, n).SliceInputs(first, n)
		if first%size == 0 && n%size == 0 && shard != whole {
			t.Fatalf("[%d, %d) divides no block of %d, but got %v", first, first+n, size, shard.Block)
		}
		grid := whole.Grid(first+n, first+n)
		for i := range n {
			output := first + i - i%shard.Block.Outputs
			input := first + i - i%shard.Block.Inputs
			if grid.Index(0, output, input) != grid.Index(0, first+i, first+i) {
				t.Fatalf("[%d, %d) with blocks of %d got %v", first, first+n, size, shard.Block)
			}
		}
	}
}
