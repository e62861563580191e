package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

func (isa ISA) mustPack(p Panels, src []byte, scales func(output int) quant.RowScales) {
	if err := isa.Pack(p, src, scales); err != nil {
		panic(err)
	}
}

var testSchemes = []quant.Scheme{
	quant.NVFP4(quant.GlobalFactor), quant.NVFP4(quant.GlobalDivisor), quant.MXFP4,
	quant.Integers(quant.UInt4, 32, arith.BF16, false), quant.Integers(quant.UInt4, 16, arith.F16, true),
	quant.Integers(quant.UInt4, 1000, arith.F32, true), quant.Integers(quant.UInt8, 12, arith.F16, false),
	quant.Integers(quant.UInt8, 32, arith.BF16, true), quant.Integers(quant.UInt8, 1000, arith.F32, true),
	quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 20}),
}

// A quantizedCase is a quantized matrix, both packed and plain.
type quantizedCase struct {
	w      Panels
	codes  []byte
	scales []quant.RowScales
}

// randomScale returns a scale of either sign. Some are zero or subnormal.
func randomScale(rng *rand.Rand, f arith.DType) float32 {
	switch f {
	case arith.E8M0:
		return f.Load([]byte{byte(rng.IntN(4) + []int{0, 120, 124}[rng.IntN(3)])}, 0)
	case arith.FP8:
		return f.Load([]byte{byte(rng.Uint32())}, 0)
	case arith.F16:
		return f.Load(stored(rng, f, 1), 0)
	}
	scale := float32(rng.NormFloat64() * []float64{1, 1, 1, 1e-39}[rng.IntN(4)])
	if f == arith.BF16 {
		return arith.NearestBF16(scale)
	}
	return scale
}

func newQuantizedCase(rng *rand.Rand, s quant.Scheme, panels, inputs int) quantizedCase {
	c := quantizedCase{w: Panels{DType: s.Element.DType(), Scheme: s, Inputs: inputs}}
	c.codes = make([]byte, panels*Width*s.RowBytes(inputs))
	for i := range c.codes {
		c.codes[i] = byte(rng.Uint32())
	}
	for range panels * Width {
		row := quant.RowScales{Global: float32(rng.NormFloat64())}
		for range s.Grid(1, inputs).Columns {
			row.Blocks = append(row.Blocks, randomScale(rng, s.ScaleType))
			if s.BlockZeroPoints {
				row.ZeroPoints = append(row.ZeroPoints, float32(rng.IntN(min(1<<s.Element.Bits()+1, 256))))
			}
		}
		c.scales = append(c.scales, row)
	}
	c.pack()
	return c
}

func (c *quantizedCase) pack() {
	c.w.Data = slices.Repeat([]byte{0xff}, len(c.scales)/Width*c.w.PanelBytes())
	packer := everySet()[c.w.Inputs/8%len(everySet())]
	packer.mustPack(c.w, c.codes, func(output int) quant.RowScales { return c.scales[output] })
}

// check compares every instruction set with the definition of the matmul.
func (c *quantizedCase) check(t *testing.T, x Rows, bf16 bool) {
	t.Helper()
	s, inputs, outputs := c.w.Scheme, c.w.Inputs, len(c.scales)
	fma := arith.FMA
	if bf16 {
		fma = arith.FlushedFMA
	}
	want := Rows{slices.Repeat([]float32{7}, x.N*(outputs+1)), outputs + 1, x.N}
	codes := make([]float32, inputs)
	for o, scales := range c.scales {
		for i := range codes {
			codes[i] = s.Code(c.codes[o*s.RowBytes(inputs):], i)
		}
		for r := range x.N {
			want.Row(r, outputs)[o] = s.Dot(x.Row(r, inputs), codes, scales,
				func(x, w []float32) float32 { return dot(x, w, bf16) }, fma)
		}
	}
	for _, isa := range everySet() {
		got := Rows{slices.Repeat([]float32{7}, len(want.Data)), want.Stride, x.N}
		scratch := slices.Repeat([]byte{0xff}, c.w.WidenedBytes())
		isa.LinearQuantized(got, isa.inputsFor(x, inputs, bf16), c.w, scratch)
		if !sameBits(got.Data, want.Data) {
			t.Fatalf("%v, %+v, BF16 %t: %d rows by [%d, %d] differ", isa, s, bf16, x.N, outputs, inputs)
		}
		if math.Float32bits(smallestNormal/2) != 1<<22 {
			t.Fatalf("%v, %+v: the processor still flushes", isa, s)
		}
	}
}

// Seven panels take fused tiles of every width, and leave one panel to be widened.
func TestQuantizedMatmulsHaveTheBitsOfTheirDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(21, 22))
	for _, s := range testSchemes {
		for _, rows := range []int{1, 2, 3, 4, 5, 6, 7, 8, 9, tallRows, widenedFP8Rows} {
			c := newQuantizedCase(rng, s, 7, 8*(3+rng.IntN(7)))
			c.check(t, activations(rng, rows, c.w.Inputs), true)

			c = newQuantizedCase(rng, s, 1+rng.IntN(4), 8*(1+rng.IntN(9)))
			c.check(t, activations(rng, rows, c.w.Inputs), false)

			odd := s
			odd.Block.Inputs = 1 + rng.IntN(20)
			c = newQuantizedCase(rng, odd, 1+rng.IntN(3), 1+rng.IntN(50))
			c.check(t, activations(rng, rows, c.w.Inputs), rng.IntN(2) == 0)
		}
	}
}

// A sum hides its small terms, so here each output has a single one.
func TestEveryFP4CodeIsScaledExactlyByEveryScale(t *testing.T) {
	const inputs = 8
	for _, s := range []quant.Scheme{quant.NVFP4(quant.NoGlobalScale), quant.MXFP4} {
		c := quantizedCase{w: Panels{DType: arith.U8, Scheme: s, Inputs: inputs}}
		for n := range 256 * 16 {
			scale := min(s.ScaleType.Load([]byte{byte(n / 16)}, 0), maxFP4Scale)
			c.scales = append(c.scales, quant.RowScales{Blocks: []float32{scale}})
			c.codes = append(c.codes, slices.Repeat([]byte{byte(n % 16 * 0x11)}, inputs/2)...)
		}
		c.pack()
		for _, rows := range []int{1, maxFusedRows + 1} {
			x := Rows{make([]float32, rows*inputs), inputs, rows}
			for r := range rows {
				x.Row(r, inputs)[r%inputs] = 1
			}
			c.check(t, x, true)
			c.check(t, x, false)
		}
	}
}

func TestPackingRefusesWhatTheKernelsWouldGetWrong(t *testing.T) {
	for want, s := range map[string]quant.Scheme{"too large": quant.MXFP4,
		"out of range": quant.Integers(quant.UInt4, 32, arith.F32, true)} {
		w := Panels{DType: arith.U8, Scheme: s, Inputs: 32}
		w.Data = make([]byte, w.PanelBytes())
		err := Plain.Pack(w, make([]byte, Width*16), func(int) quant.RowScales {
			return quant.RowScales{Blocks: []float32{2 * maxFP4Scale}, ZeroPoints: []float32{maxInt4ZeroPoint + 1}}
		})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", s, err, want)
		}
	}
}
