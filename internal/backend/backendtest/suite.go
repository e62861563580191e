// Package backendtest is the conformance suite that every back end must pass.
//
// The oracle is the plain run: one sequence, one token a step. A back end's plain run must match
// the reference back end's, and every other way of batching must reproduce it bit for bit.
package backendtest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/ref"
	"lathe/internal/graph"
)

// Compile is a back end's constructor.
type Compile func(*graph.Program, backend.Limits) (backend.Executor, error)

const maxChunk = 150

type suite struct {
	compile Compile
	rng     *rand.Rand
	shape   Shape
	limits  backend.Limits
	tasks   []*task
	plain   [][]graph.Result // by task
}

// Run tests a back end on the given number of random programs.
func Run(t *testing.T, compile Compile, programs int) {
	for seed := range programs {
		rng := rand.New(rand.NewPCG(uint64(seed), 0))
		s := &suite{compile: compile, rng: rng, shape: RandomShape(rng), limits: backend.Limits{
			Rows: 4 * maxChunk, Outputs: 4 * maxChunk, Slots: 4, Pages: 100, Cache: []arith.Format{arith.BF16, arith.F32}[seed%2],
		}}
		// One reply crosses into the second attention span, and one prompt into the third.
		for _, prompt := range []int{2*graph.SpanTokens + 9, graph.SpanTokens - 7, 1, 17} {
			s.tasks = append(s.tasks, newTask(rng, s.shape, prompt, 20))
		}
		t.Run(fmt.Sprintf("%d", seed), func(t *testing.T) {
			t.Logf("%+v, cache %v", s.shape, s.limits.Cache)
			s.plain = s.plainRun(t, compile)
			t.Run("reference", s.matchesReference)
			t.Run("inputs", s.usesEveryInput)
			t.Run("batching", s.batching)
			t.Run("sharing", s.sharing)
			t.Run("drafts", s.drafts)
		})
	}
}

func (s *suite) device(t *testing.T, compile Compile) *device {
	executor, err := compile(s.shape.Program(), s.limits)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(executor.Close)
	d := &device{Executor: executor, t: t}
	for _, page := range s.rng.Perm(s.limits.Pages) {
		d.free = append(d.free, int32(page))
	}
	return d
}

func (s *suite) plainRun(t *testing.T, compile Compile) (results [][]graph.Result) {
	d := s.device(t, compile)
	for _, k := range s.tasks {
		results = append(results, d.finish(d.start(k), 1))
	}
	return results
}

func same(t *testing.T, got, want []graph.Result) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %d results, want %d", len(got), len(want))
	}
	for i := range got {
		if got[i] != want[i] {
			t.Fatalf("result %d differs:\n got %v\nwant %v", i, got[i], want[i])
		}
	}
}

func (s *suite) matchesReference(t *testing.T) {
	for i, want := range s.plainRun(t, ref.Compile) {
		same(t, s.plain[i], want)
		k := s.tasks[i]
		for j, result := range want {
			mask := k.masks[j+1]
			switch {
			case j+1 < k.open.Prompt && result.Token != k.open.Tokens[j+1]:
				t.Fatalf("result %d does not score the prompt's next token", j)
			case mask != nil && mask[result.Token/32]>>(result.Token%32)&1 == 0:
				t.Fatalf("result %d is outside its mask", j)
			case !(result.Logprob < 0) || math.IsInf(float64(result.Logprob), 0):
				t.Fatalf("result %d has log-probability %v", j, result.Logprob)
			}
		}
	}
}

// usesEveryInput checks that embeddings and positions mean what tokens and indexes would.
func (s *suite) usesEveryInput(t *testing.T) {
	table, err := s.shape.Program().Weights[0].Floats()
	if err != nil {
		t.Fatal(err)
	}
	implicit := newTask(s.rng, s.shape, 40, 1)
	implicit.embeddings, implicit.positions, implicit.shift = nil, nil, 1000
	explicit := *implicit
	explicit.shift = 0
	for i, token := range implicit.open.Tokens {
		at := int32(1000 + i)
		explicit.positions = append(explicit.positions, graph.Position{at, at, at})
		explicit.embeddings = append(explicit.embeddings, table[int(token)*s.shape.Hidden:][:s.shape.Hidden])
	}
	d := s.device(t, s.compile)
	run := func(k *task) []graph.Result { d.slots = 0; return d.finish(d.start(k), 7) }
	want := run(implicit)
	same(t, run(&explicit), want)

	for axis := range min(len(graph.Position{}), s.shape.Rotary) {
		explicit.positions[20][axis] += 9
		if got := run(&explicit); slices.Equal(got[20:], want[20:]) || !slices.Equal(got[:20], want[:20]) {
			t.Errorf("moving a row on axis %d must change it and later rows only", axis)
		}
		explicit.positions[20][axis] -= 9
	}
	explicit.embeddings[20] = make([]float32, s.shape.Hidden)
	if run(&explicit)[20] == want[20] {
		t.Error("a row's embedding is ignored")
	}

	// A token that is not finite fails its own row, and leaves the earlier rows of its chunk alone.
	explicit.embeddings[20][0], d.slots = float32(math.NaN()), 0
	c := d.start(&explicit)
	d.run([]*graph.Batch{{Seqs: []graph.Seq{c.next(21, nil)}}}, c)
	if same(t, c.results[:20], want[:20]); !math.IsNaN(float64(c.results[20].Logprob)) {
		t.Errorf("a NaN gave %v", c.results[20])
	}
}

// batching mixes the tasks in random chunks, with several steps in flight.
func (s *suite) batching(t *testing.T) {
	d := s.device(t, s.compile)
	var cursors []*cursor
	for _, k := range s.tasks {
		cursors = append(cursors, d.start(k))
	}
	for slices.ContainsFunc(cursors, func(c *cursor) bool { return !c.done() }) {
		var batches []*graph.Batch
		for range 1 + s.rng.IntN(3) {
			b := &graph.Batch{}
			for _, i := range s.rng.Perm(len(cursors)) {
				if c := cursors[i]; !c.done() && s.rng.IntN(4) > 0 {
					b.Seqs = append(b.Seqs, c.next(1+s.rng.IntN(maxChunk), nil))
				}
			}
			if len(b.Seqs) > 0 {
				batches = append(batches, b)
			}
		}
		d.run(batches, cursors...)
	}
	for i, c := range cursors {
		same(t, c.results, s.plain[i])
	}
}

// sharing starts a task on another's whole pages and a copy of its partial one, and computes the
// rest of the prompt without outputs.
func (s *suite) sharing(t *testing.T) {
	d, k := s.device(t, s.compile), s.tasks[1]
	first, second := d.start(k), d.start(k)
	d.finish(first, maxChunk)

	second.at = k.open.Prompt - 1 - s.rng.IntN(maxChunk)
	whole := second.at / graph.PageTokens
	copy(second.pages, first.pages[:whole])
	seq := second.next(maxChunk, nil)
	seq.Outputs, seq.Masks = 1, seq.Masks[seq.Rows-1:]
	d.run([]*graph.Batch{{Copies: []graph.Copy{{From: first.pages[whole], To: second.pages[whole]}}, Seqs: []graph.Seq{seq}}}, second)
	same(t, d.finish(second, 1), s.plain[1][k.open.Prompt-1:])
}

// drafts verifies guesses that are right up to a random point. The step behind each is submitted
// before anyone knows how many were accepted.
func (s *suite) drafts(t *testing.T) {
	d := s.device(t, s.compile)
	for i, k := range s.tasks {
		c := d.start(k)
		for c.at < k.open.Prompt {
			d.run([]*graph.Batch{{Seqs: []graph.Seq{c.next(maxChunk, nil)}}}, c)
		}
		for c.at < k.open.Limit-7 {
			drafts, right := make([]int32, 4), s.rng.IntN(5)
			for j := range drafts {
				if drafts[j] = s.plain[i][c.at+j].Token; j == right {
					drafts[j] = (drafts[j] + 1) % int32(s.shape.Vocab)
				}
			}
			verify := &graph.Batch{Seqs: []graph.Seq{c.next(1, drafts)}}
			behind := &graph.Batch{Seqs: []graph.Seq{c.next(1, nil)}}
			behind.Seqs[0].Masks = k.masks[c.at+right:][:1]
			d.run([]*graph.Batch{verify, behind}, c)
			if got := verify.Seqs[0].Yield; got != right+1 {
				t.Fatalf("%d right drafts yielded %d tokens", right, got)
			}
		}
		same(t, d.finish(c, 1), s.plain[i])
	}
}
