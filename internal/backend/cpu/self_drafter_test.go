package cpu_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// drafterOutputs returns what the drafter's matrices compute, before and after LoadDrafter has finished.
func drafterOutputs(t *testing.T, p *graph.Program, o cpu.Options) (before, after []float32) {
	e, err := cpu.Compile(p, backend.Limits{Rows: 4, Outputs: 4, SpecRows: 4, Slots: 1, Pages: 40}, o)
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	before = cpu.DrafterOutputs(e, p)
	for done := false; !done; {
		done = e.(backend.DrafterLoader).LoadDrafter()
	}
	return before, cpu.DrafterOutputs(e, p)
}

func TestALazyDrafterGetsTheSameWeights(t *testing.T) {
	rng, sets := rand.New(rand.NewPCG(21, 0)), kernel.Available()
	for n := range 40 {
		shape := conformance.RandomShape(rng, conformance.Family(n)%conformance.Families)
		if n == 0 {
			shape.Vocab = 400_000 // takes several calls
		}
		if n%3 == 1 {
			shape.Scheme = cpu.Schemes[n/3%len(cpu.Schemes)]
		}
		mtp := n%5 == 4
		p := shape.WithDrafter(mtp)
		options := cpu.Options{Threads: 2, ISA: sets[n%len(sets)]}
		want, _ := drafterOutputs(t, p, options)
		options.LazyDrafter = true
		before, after := drafterOutputs(t, p, options)
		if !slices.Equal(after, want) {
			t.Errorf("%+v: the weights differ", shape)
		}
		if slices.Equal(before, want) != mtp {
			t.Errorf("%+v: only an MTP head should be loaded by Compile", shape)
		}
	}
}
