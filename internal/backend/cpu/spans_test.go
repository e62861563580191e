package cpu

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
)

// forest returns sequences of which each begins in the pages of an earlier one, for any number of them.
func forest(rng *rand.Rand, seqs, vocab int) (all []graph.Seq, pages int) {
	for slot := range seqs {
		context, rows := rng.IntN(5*graph.SpanTokens), 1+rng.IntN(1+rng.IntN(maxSplitRows+1))
		if rng.IntN(3) == 0 {
			context = max(0, context-context%graph.SpanTokens-rng.IntN(3)) // its rows are at the edge of a span
		}
		seq := graph.Seq{Slot: slot, Rows: rows, Outputs: rows,
			Open: graph.Open{Computed: context, Limit: context + rows + 1, Logprobs: true}}
		for range context + rows {
			seq.Open.Tokens = append(seq.Open.Tokens, rng.Int32N(int32(vocab)))
		}
		seq.Open.Prompt = len(seq.Open.Tokens)
		if slot > 0 {
			parent := all[rng.IntN(slot)]
			most := min(context, parent.Open.Computed) / graph.PageTokens
			seq.Pages = slices.Clone(parent.Pages[:min(most, rng.IntN(2*most+1))])
		}
		for ; len(seq.Pages)*graph.PageTokens < context+rows; pages++ {
			seq.Pages = append(seq.Pages, int32(pages))
		}
		all = append(all, seq)
	}
	return all, pages
}

func TestSequencesThatShareSpansHaveTheBitsOfEachAlone(t *testing.T) {
	spared := 0
	for seed := range uint64(24) {
		rng := rand.New(rand.NewPCG(seed, 5))
		shape := conformance.RandomShape(rng, conformance.Dense)
		seqs, pages := forest(rng, 2+rng.IntN(30), shape.Vocab)
		rows := len(seqs) * (maxSplitRows + 1)
		compiled, err := Compile(shape.Program(),
			backend.Limits{Rows: rows, Outputs: rows, Slots: len(seqs), Pages: pages, Cache: arith.BF16},
			Options{Threads: 1 + rng.IntN(3), ISA: kernel.Available()[0]})
		if err != nil {
			t.Fatal(err)
		}
		e := compiled.(*executor)
		_, _ = randomBF16.ReadAt(e.cache, 0)
		run := func(seqs ...graph.Seq) (results []graph.Result) {
			for _, seq := range runBatch(e, &graph.Batch{Seqs: seqs}).Seqs {
				results = append(results, seq.Accepted...)
			}
			return results
		}
		var alone []graph.Result
		for _, seq := range seqs {
			alone = append(alone, run(seq)...)
		}
		if !slices.EqualFunc(run(seqs...), alone, graph.Result.Equal) {
			t.Errorf("seed %d: the results differ", seed)
		}
		for _, s := range e.passes[graph.TargetPass] {
			if s, ok := s.(*spanStage); ok {
				for _, r := range s.readers {
					spared += r.sharedSpans
				}
			}
		}
		e.Close()
	}
	if spared < 100 {
		t.Errorf("only %d spans were shared", spared)
	}
}
