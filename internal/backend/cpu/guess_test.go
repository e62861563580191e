package cpu

import (
	"math"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
)

const guessHidden, guessVocab = 200, 3001

// A guesser is a model that sees only its latest token, with a copy of itself as its drafter.
type guesser struct{ backend.Executor }

// newGuesser lets change alter the drafter of a model with layers of some widths.
func newGuesser(t *testing.T, change func(*graph.Program), widths ...int) guesser {
	root, vocabulary := nn.Root(), nn.Vocabulary{Size: guessVocab, Hidden: guessHidden}
	x := vocabulary.Embed(root)
	for _, width := range widths {
		x = nn.Linear(root, x, width, graph.Replicated, true)
	}
	vocabulary.Sample(root, root.Select(x))
	root.Randomize(arith.BF16)
	root.DraftItself()
	change(root.Program)
	e, err := Compile(root.Program, backend.Limits{Rows: 300, Outputs: 2, Tentative: 2, Slots: 1, Pages: 20}, Options{Threads: 3, ISA: kernel.Available()[0]})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(e.Close)
	return guesser{e}
}

func unrounded(*graph.Program) {}

func unaided(p *graph.Program) {
	quant.Drafter(p)
	for _, op := range p.Drafter.Ops {
		if op, ok := op.(*graph.Linear); ok {
			op.Exact = nil
		}
	}
}

func (g guesser) run(b *graph.Batch) {
	g.Submit(b)
	_ = g.Wait() // the CPU cannot fail
}

// read computes a prompt that repeats a token, or else an embedding.
func (g guesser) read(rows int, token int32, embedding []float32) {
	b := stepAt(1, rows, 0, 0)
	b.Seqs[0].Open.Tokens, b.Seqs[0].Embeddings = slices.Repeat([]int32{token}, rows), slices.Repeat([][]float32{embedding}, rows)
	g.run(b)
}

func (g guesser) guess(token int32, skip graph.Bands) graph.Guessed {
	b := stepAt(1, 1, 0, 0)
	seq := &b.Seqs[0]
	seq.Open.Tokens[0], seq.Open.Limit, seq.Guesses = token, 3, make([]graph.Guessed, 1)
	b.Results, b.Skip = make([]graph.Result, 2), skip
	g.run(b)
	return seq.Guesses[0]
}

func near(a, b graph.Guessed) bool {
	return a.Token == b.Token && math.Abs(float64(a.Margin/b.Margin-1)) < 1e-3
}

func TestRoundingCostsNothingForARowLikeTheLatest(t *testing.T) {
	widths := []int{1500, guessHidden}
	exact, aided, plain := newGuesser(t, unrounded, widths...), newGuesser(t, quant.Drafter, widths...), newGuesser(t, unaided, widths...)
	for i, before := range []float32{0, 1, float32(math.NaN()), float32(math.Inf(1)), 1e30} {
		token := int32(7 + i)
		aided.read(3, token, slices.Repeat([]float32{before}, guessHidden))
		for range 15 {
			aided.read([]int{anchorRows, 2*blockRows + 1}[i%2], token, nil)
		}
		want := exact.guess(token, 0)
		if got := aided.guess(token, 0); !near(got, want) {
			t.Errorf("after rows of %v, the guess is %v, want %v", before, got, want)
		}
		if near(plain.guess(token, 0), want) {
			t.Errorf("token %d shows no rounding error to begin with", token)
		}
	}
}

func TestTheBestLogitsOfAGuessAreExact(t *testing.T) {
	exact, aided, plain := newGuesser(t, unrounded), newGuesser(t, quant.Drafter), newGuesser(t, unaided)
	wrong := 0
	for token := range int32(100) {
		skip := []graph.Bands{0, 0x555555, 0x7fffff}[token%3] // the last leaves only a band that is cut short
		want := exact.guess(token, skip)
		if got := aided.guess(token, skip); got != want {
			t.Errorf("the guess after %d is %v, want %v", token, got, want)
		}
		if plain.guess(token, skip).Token != want.Token {
			wrong++
		}
	}
	if wrong == 0 {
		t.Error("rounding changes no guess to begin with")
	}
}
