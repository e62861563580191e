package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// everySet lists what the processor has, so that the start-up probe cannot hide a wrong kernel from these tests.
func everySet() []ISA { return append(supported(), Plain) }

// stored returns n random numbers of a dtype. Their magnitudes are below two, and some are subnormal.
func stored(rng *rand.Rand, f arith.DType, n int) []byte {
	b := make([]byte, n*f.Size())
	for i := range b {
		b[i] = byte(rng.Uint32())
		if (i+1)%f.Size() == 0 {
			b[i] &= 0xbf // finite, and below two
		}
	}
	return b
}

func values(f arith.DType, b []byte) []float32 {
	x := make([]float32, len(b)/f.Size())
	Plain.Widen(x, Width, b, f, len(x))
	return x
}

// activations returns random rows. In every third draw, their products with weights near one are near the smallest
// normal number.
func activations(rng *rand.Rand, rows, width int) Rows {
	return Rows{normal(rng, rows*(width+3), []float64{1, 1, 0x1p-124}[rng.IntN(3)]), width + 3, rows}
}

// inputsFor fills what a matmul must not read with NaN.
func (isa ISA) inputsFor(x Rows, width int, bf16 bool) Inputs {
	inputs := Inputs{Rows{slices.Repeat([]float32{math.Float32frombits(^uint32(0))}, len(x.Data)), x.Stride, x.N}, bf16}
	for r := range x.N {
		isa.SetInputs(inputs, r, x.Row(r, width))
	}
	return inputs
}

// dot is the definition of one output of a matmul.
func dot(x, w []float32, bf16 bool) float32 {
	if !bf16 {
		return arith.Dot(x, w)
	}
	rounded := make([]float32, len(x))
	for i, v := range x {
		rounded[i] = arith.NearestBF16(v)
	}
	return arith.DotBF16(rounded, w)
}

// A linearCase is a matrix, both packed and plain.
type linearCase struct {
	w       Panels
	weights []float32
	scales  []float32 // output o's scales start at index o
	bf16    bool
}

func newLinearCase(rng *rand.Rand, kind tileKind, outputs int) linearCase {
	dtype := [tileKinds]arith.DType{arith.BF16, arith.F16, arith.F32, arith.FP8, arith.BF16, arith.FP8,
		arith.FP8}[kind]
	c := linearCase{w: Panels{DType: dtype, Inputs: 1 + rng.IntN(70)}, bf16: kind >= bf16ByBF16}
	matrix := stored(rng, dtype, outputs*c.w.Inputs)
	c.weights = values(dtype, matrix)
	if dtype == arith.BF16 && rng.IntN(2) == 0 { // of like sizes, so that the order of the sum matters
		Plain.narrow(matrix, normal(rng, len(c.weights), 1))
		c.weights = values(dtype, matrix)
	}
	if kind == fp32ByScaledFP8 || kind == bf16ByScaledFP8 {
		c.w.Scheme = quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 1 + rng.IntN(40)})
		c.scales = normal(rng, outputs+c.w.Inputs, 1)
	}
	c.w.Data = slices.Repeat([]byte{0xff}, outputs/Width*c.w.PanelBytes()) // NaN, where nothing is packed
	packer := everySet()[rng.IntN(len(everySet()))]
	packer.mustPack(c.w, matrix, func(output int) quant.RowScales { return quant.RowScales{Blocks: c.scales[output:]} })
	return c
}

func (c linearCase) want(x []float32, output int) (total float32) {
	weights := slices.Clone(c.weights[output*len(x):][:len(x)])
	if c.scales == nil {
		return dot(x, weights, c.bf16)
	}
	fma := arith.FMA
	if c.bf16 {
		fma = arith.FlushedFMA
	}
	Plain.Scale(weights, weights, 1./arith.FP8Unit)
	block := c.w.Scheme.Block.Inputs
	for first := 0; first < len(x); first += block {
		last := min(first+block, len(x))
		total = fma(dot(x[first:last], weights[first:last], c.bf16),
			c.scales[output+first/block]*arith.FP8Unit, total)
	}
	return total
}

// Seven panels take tiles of every width, so this runs every tile of every kind.
func TestLinearHasTheBitsOfItsDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for kind := range tileKinds {
		for trial := range 4 * (2*tallRows + 2) {
			rows, outputs := 1+trial/4, Width*[]int{7, 7, 1 + rng.IntN(6), 9}[trial%4]
			c := newLinearCase(rng, kind, outputs)
			x := activations(rng, rows, c.w.Inputs)
			want := Rows{make([]float32, rows*(outputs+1)), outputs + 1, rows}
			for r := range rows {
				for o := range outputs {
					want.Row(r, outputs)[o] = c.want(x.Row(r, c.w.Inputs), o)
				}
			}
			for _, isa := range everySet() {
				got := Rows{make([]float32, len(want.Data)), want.Stride, rows}
				isa.Linear(got, isa.inputsFor(x, c.w.Inputs, c.bf16), c.w)
				if !sameBits(got.Data, want.Data) {
					t.Fatalf("%v, kind %d: %d rows by [%d, %d] differ", isa, kind, rows, outputs, c.w.Inputs)
				}
			}
		}
	}
}

func TestPackingChangesNoWeight(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 10))
	for trial := range 90 {
		c := newLinearCase(rng, []tileKind{fp32ByBF16, fp32ByF16, fp32ByF32}[trial%3], 2*Width)
		for o := range 2 * Width {
			got := make([]float32, c.w.Inputs)
			c.w.Output(got, o)
			if !sameBits(got, c.weights[o*len(got):][:len(got)]) {
				t.Fatalf("%v: output %d of %d inputs changed", c.w.DType, o, len(got))
			}
		}
	}
}

// Arm would flush the first sum, since it is subnormal before rounding.
func TestSumsAreFlushedAfterRounding(t *testing.T) {
	x, w := probeOperands()
	for _, isa := range everySet() {
		got := isa.roundAndMultiply(x, w)
		if got[0] != 0x1p-126 || got[1] != 0 {
			t.Errorf("%v: the sums are %x and %x", isa, got[0], got[1])
		}
		if !matchesTwin(isa) {
			t.Errorf("%v fails the probe", isa)
		}
	}
}

var smallestNormal float32 = 0x1p-126 // a variable, so that the processor does the arithmetic

func TestAMatmulLeavesSubnormalNumbersToGoCode(t *testing.T) {
	rng := rand.New(rand.NewPCG(19, 20))
	for kind := range tileKinds {
		for _, isa := range everySet() {
			c := newLinearCase(rng, kind, Width)
			isa.Linear(Rows{make([]float32, Width), 0, 1},
				isa.inputsFor(activations(rng, 1, c.w.Inputs), c.w.Inputs, c.bf16), c.w)
			if math.Float32bits(smallestNormal/2) != 1<<22 {
				t.Fatalf("%v, kind %d: the processor still flushes", isa, kind)
			}
		}
	}
}

// Each of these is a way in which some processor or emulator could differ.
func TestTheProbeTellsOtherArithmeticApart(t *testing.T) {
	flushed := func(v float32) float32 {
		if math.Abs(float64(v)) < 0x1p-126 {
			return v * 0
		}
		return v
	}
	pairs := func(step func(x, w []float32, sum float32) float32) func(x, w []float32) float32 {
		return func(x, w []float32) (sum float32) {
			for i := 0; i < len(x); i += 2 {
				sum = step(x[i:], w[i:], sum)
			}
			return sum
		}
	}
	chain := func(fma func(a, b, c float32) float32) func(x, w []float32) float32 {
		return pairs(func(x, w []float32, sum float32) float32 { return fma(x[0], w[0], fma(x[1], w[1], sum)) })
	}
	others := map[string]func(x, w []float32) float32{
		"the first of each pair first": pairs(func(x, w []float32, sum float32) float32 {
			return arith.FlushedFMA(x[1], w[1], arith.FlushedFMA(x[0], w[0], sum))
		}),
		"each pair summed apart": pairs(func(x, w []float32, sum float32) float32 {
			return flushed(sum + arith.DotBF16(x[:2], w[:2]))
		}),
		"subnormal operands": chain(func(a, b, c float32) float32 {
			if sum := arith.FMA(a, b, c); sum != 0x1p-126 {
				return flushed(sum)
			}
			return arith.FlushedFMA(a, b, c)
		}),
		"subnormal results": chain(func(a, b, c float32) float32 {
			if sum := arith.FMA(flushed(a), flushed(b), c); sum != 0x1p-126 {
				return sum
			}
			return arith.FlushedFMA(a, b, c)
		}),
		"flushing after a subnormal's rounding": chain(func(a, b,
			c float32) float32 {
			return flushed(arith.FMA(flushed(a), flushed(b), c))
		}),
	}
	x, w := probeOperands()
	results := func(dot func(x, w []float32) float32) (all []float32) {
		for r := range x.N {
			for o := range w.Len() * Width {
				weights := make([]float32, w.Inputs)
				w.Output(weights, o)
				all = append(all, dot(x.Row(r, w.Inputs), weights))
			}
		}
		return all
	}
	want := Plain.roundAndMultiply(x, w)
	if !sameBits(results(chain(arith.FlushedFMA)), want) {
		t.Fatal("the right arithmetic differs")
	}
	for name, other := range others {
		if sameBits(results(other), want) {
			t.Errorf("the probe would accept %s", name)
		}
	}
}

func TestDotProductsComeFirstOnlyIfRightAndFaster(t *testing.T) {
	for _, c := range []struct {
		matches bool
		dot     time.Duration // FMA takes 10
		want    []ISA
	}{
		{true, 5, []ISA{AVX512BF16, AVX512, Plain}},
		{true, 12, []ISA{AVX512, AVX512BF16, Plain}},
		{false, 5, []ISA{AVX512, Plain}},
	} {
		timed := func(isa ISA) time.Duration { return map[ISA]time.Duration{AVX512BF16: c.dot, AVX512: 10}[isa] }
		if got := orderByProbes([]ISA{AVX512BF16, AVX512, Plain}, func(ISA) bool { return c.matches },
			timed); !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestPagedMatmulsFollowThePageTable(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	for trial := range 300 {
		dtype, isa := []arith.DType{arith.BF16, arith.F32, arith.FP8}[trial%3], everySet()[trial/3%len(everySet())]
		rows := 1 + rng.IntN(isa.TileRows())
		dim := 1 + rng.IntN(150)
		tokens := 1 + rng.IntN(90)
		bf16 := dtype != arith.F32
		keys := Paged{DType: dtype, PageStride: ValueBytes(dtype, dim), Dim: dim, Ahead: 1 << 40}
		for _, page := range rng.Perm(Pad(tokens) / Width) {
			keys.Pages = append(keys.Pages, int32(page))
		}
		cached := keys
		keys.Data = make([]byte, len(keys.Pages)*keys.PageStride)
		cached.Data = slices.Repeat([]byte{0xff}, len(keys.Data)) // NaN, where no token is

		queries, weights := activations(rng, rows, dim), activations(rng, rows, tokens)
		scores, mixed := Rows{make([]float32, rows*Pad(tokens)), Pad(tokens), rows},
			Rows{make([]float32, rows*dim), dim, rows}
		var entries [][]byte
		columns := make([][]float32, dim)
		for token := range tokens {
			vector, at := normal(rng, dim, 1), int(keys.Pages[token/Width])*keys.PageStride
			isa.StoreKey(keys.Data[at:], dtype, token%Width, vector)
			isa.StoreValue(cached.Data[at:], dtype, token%Width, vector)
			entry := make([]byte, (1+dim)*dtype.Size())
			for d, v := range vector {
				dtype.Store(entry, 1+d, v)
				columns[d] = append(columns[d], dtype.Load(entry, 1+d))
			}
			entries = append(entries, entry)
			for r := range rows {
				scores.Row(r, tokens)[token] = dot(queries.Row(r, dim), values(dtype, entry)[1:], bf16)
			}
		}
		for n := range mixed.Data {
			mixed.Data[n] = dot(weights.Row(n/dim, tokens), columns[n%dim], bf16)
		}

		got := Rows{make([]float32, rows*Pad(max(dim, tokens))), Pad(max(dim, tokens)), rows}
		check := func(name string, want Rows, width int) {
			for r := range rows {
				if !sameBits(got.Row(r, width), want.Row(r, width)) {
					t.Fatalf("%v, %v: the %s of %d rows and %d tokens of width %d differ", isa, dtype, name,
						rows, tokens, dim)
				}
			}
			clear(got.Data)
		}
		isa.Scores(got, isa.inputsFor(queries, dim, bf16), keys)
		check("scores", scores, tokens)
		isa.WeightedValues(got, isa.inputsFor(weights, tokens, bf16), cached, tokens)
		check("sums", mixed, dim)
		isa.Linear(got, isa.inputsFor(weights, tokens, bf16),
			isa.Gather(make([]float32, Pad(dim)*Pad(tokens)), dtype, entries, 1, dim))
		check("sums of gathered values", mixed, dim)

		loaded := Inputs{Rows{make([]float32, dim), dim, 1}, bf16}
		isa.LoadInputs(loaded, 0, entries[0], dtype, dim)
		if !sameBits(isa.widened(loaded, 0, dim), values(dtype, entries[0])[:dim]) {
			t.Fatalf("%v, %v: a key of width %d changes as it is loaded", isa, dtype, dim)
		}
	}
}

func TestEveryFP8NumberIsWidenedExactly(t *testing.T) {
	const inputs = 8 // the max number of inputs in one iteration of any tile
	for at := range inputs {
		matrix, x := make([]byte, 256*inputs), Rows{make([]float32, inputs), inputs, 1}
		for code := range 256 {
			matrix[code*inputs+at] = byte(code)
		}
		x.Data[at] = 1
		for kind, scale := range map[tileKind]float64{fp32ByScaledFP8: 3, bf16ByScaledFP8: 3, bf16ByFP8: 1} {
			w := Panels{DType: arith.FP8, Inputs: inputs}
			if kind != bf16ByFP8 {
				w.Scheme = quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 128})
			}
			w.Data = make([]byte, 256/Width*w.PanelBytes())
			Plain.mustPack(w, matrix, func(int) quant.RowScales { return quant.RowScales{Blocks: []float32{3}} })
			for _, isa := range everySet() {
				got := make([]float32, 256)
				isa.Linear(Rows{got, 256, 1}, isa.inputsFor(x, inputs, kind != fp32ByScaledFP8), w)
				for code, v := range got {
					exponent, fraction := code>>3&15, float64(code&7)/8
					want := scale * math.Ldexp(min(float64(exponent), 1)+fraction,
						max(exponent, 1)-7) * float64(1-code>>7*2)
					if code&0x7f != 0x7f && float64(v) != want {
						t.Fatalf("%v, kind %d: %#x at input %d gave %v, want %v", isa, kind, code, at, v, want)
					}
				}
			}
		}
	}
}
