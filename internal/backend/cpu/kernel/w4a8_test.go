package kernel

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

func TestQuantizeMatchesItsTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for trial := range 200 {
		inputs := 1 + rng.IntN([]int{100, 5000}[trial%10/9])
		x := make([]float32, int4Groups(inputs)*quant.Int4Group)
		copy(x, normal(rng, inputs, []float64{1, 1e-35, 0, 1e20}[trial%4]))
		if trial%3 == 0 { // ties, for the largest and between codes
			for i := range inputs {
				x[i] = float32(rng.IntN(33) - 16)
			}
		}
		got, want := make([]byte, quant.Int4RowBytes(inputs)), make([]byte, quant.Int4RowBytes(inputs))
		Available()[0].QuantizeInt4(got, x, inputs)
		Plain.QuantizeInt4(want, x, inputs)
		if !bytes.Equal(got, want) {
			t.Fatalf("%v:\n got %x\nwant %x", x, got, want)
		}
	}
}

func TestW4A8MatchesItsTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for trial := range 300 {
		rows := 1 + rng.IntN([]int{4, 2 * w4a8TileRows}[trial%10/9])
		panels := 1 + rng.IntN(24)
		inputs := 1 + rng.IntN(300)
		size := quant.Int4RowBytes(inputs)
		stored, x := make([]byte, panels*Width*size), normal(rng, rows*inputs, []float64{1, 1e-35, 0}[trial%3])
		for i := range stored {
			stored[i] = byte(rng.Uint32())
		}
		if trial%6 == 0 { // the largest sums
			for i := range stored {
				stored[i], x[i%len(x)] = 0xff, -3
			}
		}
		for output := range panels * Width {
			for g := range int4Groups(inputs) {
				arith.BF16.Store(quant.Int4Row(stored[output*size:]).Scales(inputs), g, float32(rng.NormFloat64()))
			}
		}
		w := Panels{DType: arith.U8, Scheme: quant.DraftInt4, Inputs: inputs}
		w.Data = make([]byte, panels*w.PanelBytes())
		Plain.mustPack(w, stored, nil)
		run := func(isa ISA) []float32 {
			dst := Rows{slices.Repeat([]float32{7}, rows*(panels*Width+1)), panels*Width + 1, rows}
			rounded := make([]byte, rows*Int8Bytes(inputs))
			for r := range rows {
				isa.QuantizeInt8(rounded[r*Int8Bytes(inputs):], x[r*inputs:][:inputs])
			}
			isa.LinearW4A8(dst, rounded, w)
			return dst.Data
		}
		want := run(Plain)
		for _, isa := range supported() {
			if got := run(isa); !sameBits(got, want) {
				t.Fatalf("%v, %d rows of %d inputs:\n got %v\nwant %v", isa, rows, inputs, got, want)
			}
		}
	}
}
