package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
)

func normal(rng *rand.Rand, n int, scale float64) []float32 {
	x := make([]float32, n)
	for i := range x {
		x[i] = float32(rng.NormFloat64() * scale)
	}
	return x
}

// sameBits treats all NaNs as one.
func sameBits(a, b []float32) bool {
	return slices.EqualFunc(a, b, func(x, y float32) bool {
		return math.Float32bits(x) == math.Float32bits(y) || math.IsNaN(float64(x)) && math.IsNaN(float64(y))
	})
}

func TestVectorKernelsMatchTheirTwins(t *testing.T) {
	kernels := map[string]func(isa ISA, a, b, c, d []float32) float32{
		"Add":        func(isa ISA, a, b, c, _ []float32) float32 { isa.Add(a, b, c); return 0 },
		"Multiply":   func(isa ISA, a, b, c, _ []float32) float32 { isa.Multiply(a, b, c); return 0 },
		"AddProduct": func(isa ISA, a, b, c, _ []float32) float32 { isa.AddProduct(a, b, c); return 0 },
		"Sigmoid":    func(isa ISA, a, b, _, _ []float32) float32 { isa.Sigmoid(a, b, 0.25, -5); return 0 },
		"SwiGLU":     func(isa ISA, a, b, c, _ []float32) float32 { isa.SwiGLU(a, b, c); return 0 },
		"Norm":       func(isa ISA, a, b, c, _ []float32) float32 { isa.Norm(a, b, c, 1e-5); return 0 },
		"Rotate":     func(isa ISA, a, b, c, d []float32) float32 { isa.Rotate(a, b, c, d); return 0 },
		"Blend":      func(isa ISA, a, b, _, _ []float32) float32 { isa.Blend(a, 0.3, b, 0.9); return 0 },
		"Max":        func(isa ISA, _, b, _, _ []float32) float32 { return isa.Max(b) },
		"ExpSum":     func(isa ISA, a, b, _, _ []float32) float32 { return isa.ExpSum(a, b, 0.7, 1.3) },
	}
	odd := []float32{0, float32(math.Copysign(0, -1)), arith.NegInf, -arith.NegInf, float32(math.NaN()), 1e-42, -87, 88, -1e30}
	rng := rand.New(rand.NewPCG(1, 2))
	for trial := range 600 {
		n := 1 + trial%100
		input := normal(rng, 4*(n+1), []float64{1, 50, 1e-20}[trial/100%3]) // a guard follows each vector
		for i := 0; trial >= 300 && i < 3; i++ {
			input[n+1+rng.IntN(n)] = odd[rng.IntN(len(odd))]
		}
		for name, kernel := range kernels {
			run := func(isa ISA) []float32 {
				x := slices.Clone(input)
				part := func(i int) []float32 { return x[i*(n+1):][:n] }
				return append(x, kernel(isa, part(0), part(1), part(2), part(3)))
			}
			for _, isa := range Available() {
				if got, want := run(isa), run(Plain); !sameBits(got, want) {
					t.Fatalf("%v, %s of %v:\n got %v\nwant %v", isa, name, input, got, want)
				}
			}
		}
	}
}

// stored returns n random numbers in a format.
func stored(rng *rand.Rand, f arith.Format, n int) []byte {
	b := make([]byte, n*f.Size())
	for i := range b {
		b[i] = byte(rng.Uint32())
		if (i+1)%f.Size() == 0 {
			b[i] &= 0xbf // finite, and below two
		}
	}
	return b
}

func TestLinearIsOneChainPerOutput(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for trial := range 400 {
		format := arith.Formats[trial%3]
		rows, inputs, outputs := 1+rng.IntN(2*tallRows+2), 1+rng.IntN(70), Width*(1+rng.IntN(7))
		matrix := stored(rng, format, outputs*inputs)
		w := Panels{Data: make([]byte, len(matrix)), Format: format, Inputs: inputs}
		Available()[trial/3%len(Available())].Pack(w, matrix)
		x := Rows{normal(rng, rows*(inputs+3), 1), inputs + 3, rows}

		want := Rows{make([]float32, rows*(outputs+1)), outputs + 1, rows}
		for o := range outputs {
			column := make([]float32, inputs)
			w.Output(column, o)
			for i, v := range column {
				if v != format.Load(matrix, o*inputs+i) {
					t.Fatalf("%v: packing changed weight [%d, %d]", format, o, i)
				}
				for r := range rows {
					want.Row(r, outputs)[o] = arith.FMA(x.Row(r, inputs)[i], v, want.Row(r, outputs)[o])
				}
			}
		}
		for _, isa := range Available() {
			got := Rows{make([]float32, len(want.Data)), want.Stride, rows}
			if isa.Linear(got, x, w); !sameBits(got.Data, want.Data) {
				t.Fatalf("%v, %v: %d rows by [%d, %d] differ", isa, format, rows, outputs, inputs)
			}
		}
	}
}

func TestPagedProductsFollowThePageTable(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	for trial := range 300 {
		format := []arith.Format{arith.BF16, arith.F32, arith.FP8}[trial%3]
		rows, dim, tokens := 1+rng.IntN(TileRows), 1+rng.IntN(90), 1+rng.IntN(90)
		keys := Paged{Format: format, PageStride: Pad(dim) * Width * format.Size(), Dim: dim}
		for _, page := range rng.Perm(Pad(tokens) / Width) {
			keys.Pages = append(keys.Pages, int32(page))
		}
		values := keys
		keys.Data, values.Data = make([]byte, len(keys.Pages)*keys.PageStride), make([]byte, len(keys.Pages)*keys.PageStride)

		queries, weights := Rows{normal(rng, rows*dim, 1), dim, rows}, Rows{normal(rng, rows*tokens, 1), tokens, rows}
		scores, mixed := make([]float32, rows*Pad(tokens)), make([]float32, rows*Pad(dim))
		for token := range tokens {
			vector, at := normal(rng, dim, 1), int(keys.Pages[token/Width])*keys.PageStride
			StoreKey(keys.Data[at:], format, token%Width, vector)
			StoreValue(values.Data[at:], format, token%Width, vector)
			for d, v := range vector {
				var rounded [4]byte
				format.Store(rounded[:], 0, v)
				for r := range rows {
					score, mix := &scores[r*Pad(tokens)+token], &mixed[r*Pad(dim)+d]
					*score = arith.FMA(queries.Row(r, dim)[d], format.Load(rounded[:], 0), *score)
					*mix = arith.FMA(weights.Row(r, tokens)[token], format.Load(rounded[:], 0), *mix)
				}
			}
		}
		for _, isa := range Available() {
			gotScores, gotMixed := make([]float32, len(scores)), make([]float32, len(mixed))
			isa.Scores(Rows{gotScores, Pad(tokens), rows}, queries, keys)
			isa.Mix(Rows{gotMixed, Pad(dim), rows}, weights, values, tokens)
			if !sameBits(gotScores, scores) || !sameBits(gotMixed, mixed) {
				t.Fatalf("%v, %v: %d rows, %d tokens of width %d differ", isa, format, rows, tokens, dim)
			}
		}
	}
}

func TestEveryFP8NumberIsWidenedExactly(t *testing.T) {
	matrix := make([]byte, 256)
	for i := range matrix {
		matrix[i] = byte(i)
	}
	w := Panels{Format: arith.FP8, Inputs: 1, Block: 128}
	w.Data = make([]byte, 256/Width*w.PanelBytes())
	w.PackFP8(matrix, func(int) []float32 { return []float32{3} })
	for _, isa := range Available() {
		got := make([]float32, 256)
		isa.Linear(Rows{got, 256, 1}, Rows{[]float32{1}, 1, 1}, w)
		for i, v := range got {
			exponent, fraction := i>>3&15, float64(i&7)/8
			want := math.Ldexp(min(float64(exponent), 1)+fraction, max(exponent, 1)-7) * float64(1-i>>7*2)
			if i&0x7f != 0x7f && float64(v) != 3*want {
				t.Errorf("%v: %#x times 3 gave %v, want %v", isa, i, v, 3*want)
			}
		}
	}
}

func TestScaledProductsMatchTheirTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	for range 150 {
		rows, outputs := 1+rng.IntN(2*tallRows+2), Width*(1+rng.IntN(7))
		w := Panels{Format: arith.FP8, Inputs: 1 + rng.IntN(70), Block: 1 + rng.IntN(40)}
		w.Data = make([]byte, outputs/Width*w.PanelBytes())
		scales := normal(rng, outputs+w.Inputs, 1)
		w.PackFP8(stored(rng, arith.FP8, outputs*w.Inputs), func(output int) []float32 { return scales[output:] })
		x, want := Rows{normal(rng, rows*w.Inputs, 1), w.Inputs, rows}, make([]float32, rows*outputs)
		Plain.Linear(Rows{want, outputs, rows}, x, w)
		for _, isa := range Available() {
			got := make([]float32, len(want))
			if isa.Linear(Rows{got, outputs, rows}, x, w); !sameBits(got, want) {
				t.Fatalf("%v: %d rows by [%d, %d] differ", isa, rows, outputs, w.Inputs)
			}
		}
	}
}
