package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
)

func TestEveryTileMatchesItsTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 10))
	for trial := range len(arith.Formats) * tallRows * tilePanels {
		format, rows, panels := arith.Formats[trial%4], 1+trial/4%tallRows, 1+trial/4/tallRows%tilePanels
		const perPage, inputs = 7, 19
		size := perPage * Width * format.Size()
		for _, isa := range Available() {
			if rows > isa.tallest() {
				continue
			}
			shape := tile{format: format, x: Rows{normal(rng, rows*inputs, 1), inputs, rows}, w: stored(rng, format, 3*tilePanels*perPage*Width),
				panels: isa.widest(rows, panels), pages: []int32{2, 0, 1}, pageStride: tilePanels * size, perPage: perPage, inputs: inputs,
				dstPanelStride: Width + 1, ahead: 1 << 40}
			shape.space(size)
			got, want, before := shape, shape, normal(rng, rows*100, 1)
			got.dst, want.dst = Rows{before, 100, rows}, Rows{slices.Clone(before), 100, rows}
			isa.run(&got)
			if Plain.run(&want); !sameBits(got.dst.Data, want.dst.Data) {
				t.Fatalf("%v, %v: %d rows by %d panels differ", isa, format, rows, shape.panels)
			}
		}
	}
}

func TestDeltaMatchesItsTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(11, 12))
	for trial := range 40 {
		n := deltaChains * (1 + trial/2)
		state, q, k, decay := normal(rng, (n+1)*Width, 1), normal(rng, n, 1), normal(rng, n, 1), normal(rng, []int{1, n}[trial%2], 1)
		run := func(isa ISA) []float32 {
			x := slices.Clone(state)
			isa.Delta(x[Width:], (*[Width]float32)(x), q, k, decay, 0.3)
			return x
		}
		for _, isa := range Available() {
			if !sameBits(run(isa), run(Plain)) {
				t.Fatalf("%v: %d rows with %d decays differ", isa, n, len(decay))
			}
		}
	}
}

func TestWidenMatchesItsTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(13, 14))
	for n := range 200 {
		format := []arith.Format{arith.BF16, arith.F32, arith.FP8}[n%3]
		src := make([]byte, n*format.Size())
		for i := range src {
			src[i] = byte(rng.Uint32())
		}
		for _, isa := range Available() {
			got, want := make([]float32, 2*Pad(n)), make([]float32, 2*Pad(n))
			isa.Widen(got, Width+3, src, format, n)
			if Plain.Widen(want, Width+3, src, format, n); !sameBits(got, want) {
				t.Fatalf("%v: %d numbers of %v differ", isa, n, format)
			}
		}
	}
}

// Processors' own maxima differ in just these cases.
func TestMaxSkipsEveryNaNAndDropsTheSignOfZero(t *testing.T) {
	for _, odd := range []uint32{0x7fc00000, 0xffc00000, 0x7f800001, 0xff800001, 1 << 31} {
		for at := range 3 * Width {
			x := slices.Repeat([]float32{-1}, 3*Width)
			x[at], x[(at+Width)%len(x)] = math.Float32frombits(1<<31), math.Float32frombits(odd)
			for _, isa := range Available() {
				if got := isa.Max(x); math.Float32bits(got) != 0 {
					t.Fatalf("%v: with %#x, the maximum of %v is %v", isa, odd, x, got)
				}
			}
		}
	}
}

func TestMergeMatchesItsTwin(t *testing.T) {
	rng := rand.New(rand.NewPCG(15, 16))
	draw := func(n int) (all []arith.Softmax) {
		for _, v := range normal(rng, n, 60) {
			tops := []float32{v, v, v, 0, 1, arith.NegInf, -arith.NegInf, float32(math.NaN())}
			all = append(all, arith.Softmax{Max: tops[rng.IntN(len(tops))], Sum: 1 + rng.Float32()})
		}
		return all
	}
	for trial := range 300 {
		before, parts := draw(1+trial%TileRows), draw(1+trial%TileRows)
		for _, isa := range Available() {
			totals, factors := slices.Clone(before), [Width]float32(normal(rng, Width, 1))
			isa.Merge(&factors, totals, parts, 0.7)
			for i, want := range before {
				a, b := want.Merge(parts[i], 0.7)
				if !sameBits([]float32{factors[2*i], factors[2*i+1], totals[i].Max, totals[i].Sum}, []float32{a, b, want.Max, want.Sum}) {
					t.Fatalf("%v: %v and %v gave %v, want %v", isa, before[i], parts[i], totals[i], want)
				}
			}
		}
	}
}
