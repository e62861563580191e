package cpu

import (
	"math/rand/v2"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/ref"
	"lathe/internal/graph"
	"lathe/internal/quant"
	"lathe/internal/testenv"
)

// Schemes has a scheme of each kind for the tests. The last two have odd blocks.
var Schemes = []quant.Scheme{
	quant.NVFP4(quant.GlobalFactor), quant.NVFP4(quant.GlobalDivisor), quant.MXFP4,
	quant.Integers(quant.UInt4, 16, arith.BF16, false), quant.Integers(quant.UInt4, 32, arith.F16, true),
	quant.Integers(quant.UInt8, 128, arith.F32, false), quant.Integers(quant.UInt8, 8, arith.BF16, true),
	{Element: quant.E4M3, Block: quant.Block{Outputs: 8, Inputs: 16}, ScaleType: arith.BF16},
	{Element: quant.E2M1, Block: quant.Block{Outputs: 3, Inputs: 5}, ScaleType: arith.E8M0},
	{Element: quant.UInt4, BlockZeroPoints: true, Block: quant.Block{Outputs: 7, Inputs: 1}, ScaleType: arith.F16},
}

// withScheme quantizes a shape. If regular is set, it rounds the main widths up to what the assembly takes.
func withScheme(s conformance.Shape, scheme quant.Scheme, regular bool) conformance.Shape {
	s.Scheme = scheme
	if regular {
		s.Hidden = 8 * ceilDiv(s.Hidden, 8)
		s.MLP = 8 * ceilDiv(s.MLP, 8)
	}
	return s
}

// The whole suite takes about four seconds for each scheme, so by default it runs only for the first.
func TestConformanceOfQuantizedWeights(t *testing.T) {
	sets := kernel.Available()
	for n, scheme := range Schemes {
		if n > 0 && !testenv.Long() {
			break
		}
		c := conformance.RandomCase(uint64(n))
		c.Shape = withScheme(c.Shape, scheme, n%3 != 1)
		target := conformance.Target{Reference: ref.Compile,
			Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
				return Compile(p, limits, Options{Threads: 2, ISA: sets[n%len(sets)]})
			}}
		if err := target.Check(c); err != nil {
			t.Error(err)
		}
	}
}

// logprobAfter runs a prompt as one step, and returns the log-probability of the next token.
func logprobAfter(t *testing.T, e backend.Executor, rows int) float32 {
	t.Helper()
	batch := stepAt(1, rows, 0, e.StatePages())
	batch.Seqs[0].Open.Logprobs = true
	for r := range rows {
		batch.Seqs[0].Open.Tokens[r] = int32(r * 7 % 20)
	}
	logprob := runBatch(e, batch).Seqs[0].Accepted[0].Logprob
	if !(logprob < 0) {
		t.Fatalf("the log-probability is %v", logprob)
	}
	return logprob
}

func TestEverySchemeHasTheReferencesBitsInEveryFamily(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 5))
	sets := kernel.Available()
	for n := range len(Schemes) * int(conformance.Families) {
		shape := conformance.RandomShape(rng, conformance.Family(n/len(Schemes)))
		shape = withScheme(shape, Schemes[n%len(Schemes)], rng.IntN(3) > 0)
		p := shape.Program()
		limits := backend.Limits{Rows: 30, Outputs: 1, Slots: 1, Pages: 400,
			Cache: []arith.DType{arith.BF16, arith.BF16, arith.F32}[n%3]}
		reference, err := ref.Compile(p, limits)
		if err != nil {
			t.Fatal(err)
		}
		rows := []int{1 + rng.IntN(8), 9 + rng.IntN(22)}[rng.IntN(2)]
		want := logprobAfter(t, reference, rows)
		reference.Close()
		for i, isa := range sets {
			e, err := Compile(p, limits, Options{Threads: 1 + (n+i)%3, ISA: isa})
			if err != nil {
				t.Fatal(err)
			}
			if got := logprobAfter(t, e, rows); got != want {
				t.Errorf("%v, %d rows of %+v: the log-probability is %v, want %v", isa, rows, shape, got, want)
			}
			e.Close()
		}
	}
}

func TestAQuantizedStepAllocatesNothing(t *testing.T) {
	for _, scheme := range Schemes {
		shape := conformance.RandomShape(rand.New(rand.NewPCG(3, 3)), conformance.Gated)
		e, err := Compile(withScheme(shape, scheme, true).Program(),
			backend.Limits{Rows: 40, Outputs: 2, Slots: 2, Pages: 400}, Options{Threads: 2, ISA: kernel.Available()[0]})
		if err != nil {
			t.Fatal(err)
		}
		for _, rows := range []int{1, 20} {
			batch := stepAt(2, rows, 30, e.StatePages())
			var result graph.BatchResult
			if n := testing.AllocsPerRun(3, func() { e.Submit(batch, nil); _ = e.Wait(&result) }); n > 0 {
				t.Errorf("%+v: %v allocations with %d rows", scheme, n, rows)
			}
		}
		e.Close()
	}
}
