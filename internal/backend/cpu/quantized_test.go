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

func TestQuantizedWeightsHaveTheReferencesBits(t *testing.T) {
	sets := kernel.Available()
	for n, scheme := range Schemes {
		c := conformance.RandomCase(uint64(n))
		c.Shape = withScheme(c.Shape, scheme, n%3 != 1)
		c.Cache = []arith.DType{arith.BF16, arith.BF16, arith.BF16, arith.F32}[n%4]
		compiled := n
		target := conformance.Target{Reference: ref.Compile,
			Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
				compiled++ // runs that must agree get different thread counts and instruction sets
				return Compile(p, limits, Options{Threads: 1 + compiled%3, ISA: sets[compiled%len(sets)]})
			}}
		if err := target.Check(c); err != nil {
			t.Errorf("%+v: %v", scheme, err)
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
