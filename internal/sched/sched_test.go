package sched

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

const vocab = 5

// The fake model's state for a token is a hash of the prefix, and the hash picks the next token.
func extend(state uint64, token int32) uint64 { return state*0x9e3779b97f4a7c15 + uint64(token) + 1 }

func successor(tokens []int32) int32 {
	var state uint64
	for _, token := range tokens {
		state = extend(state, token)
	}
	return int32(state >> 40 % vocab)
}

// foresee is a drafter that is always right.
func foresee(tokens []int32, pending, n int) []int32 {
	tokens = slices.Clone(tokens)
	for range pending + n {
		tokens = append(tokens, successor(tokens))
	}
	return tokens[len(tokens)-n:]
}

// A fake device keeps that state in pages, and fails the test if a row sees a wrong one.
type fake struct {
	t      *testing.T
	limits backend.Limits
	slots  *host.Slots
	pages  [][graph.PageTokens]cell
	rows   int // computed so far
}

type cell struct {
	token int32
	state uint64
}

func newFake(t *testing.T, limits backend.Limits) *fake {
	return &fake{t: t, limits: limits, slots: host.NewSlots(limits), pages: make([][graph.PageTokens]cell, limits.Pages)}
}

func (f *fake) run(b *graph.Batch) {
	for _, c := range b.Copies {
		f.pages[c.To] = f.pages[c.From]
	}
	f.slots.Begin(b)
	if len(f.slots.Rows) > f.limits.Rows || len(f.slots.Outputs) > f.limits.Outputs || len(f.slots.Outputs) != len(b.Results) {
		f.t.Fatalf("%d rows, %d outputs and %d results under %+v", len(f.slots.Rows), len(f.slots.Outputs), len(b.Results), f.limits)
	}
	var logits []float32
	for r, row := range f.slots.Rows {
		at := func(i int) *cell { return &f.pages[row.Pages[i/graph.PageTokens]][i%graph.PageTokens] }
		var state uint64
		for i := range row.Index {
			if state = extend(state, at(i).token); state != at(i).state {
				f.t.Fatalf("token %d has another prefix's state", i)
			}
		}
		*at(row.Index) = cell{row.Token, extend(state, row.Token)}
		if slices.Contains(f.slots.Outputs, r) {
			logits = append(logits, make([]float32, vocab)...)
			logits[len(logits)-vocab+int(at(row.Index).state>>40%vocab)] = 1
		}
	}
	f.rows += len(f.slots.Rows)
	for i := range b.Seqs {
		f.slots.Finish(i, sample.New(vocab, arith.Vector{}), logits, vocab, vocab)
	}
}

// A rig keeps up to depth steps in flight, and records each sequence's results.
type rig struct {
	*Scheduler
	device   *fake
	depth    int
	inFlight []*Step
	results  map[*Seq][]int32
	longest  int // the most tokens sampled for one sequence in one step
}

func newRig(t *testing.T, c Config, depth int) *rig {
	return &rig{Scheduler: New(c), device: newFake(t, c.Limits), depth: depth, results: map[*Seq][]int32{}}
}

func (r *rig) tick() bool {
	for step := r.NewStep(); len(r.inFlight) < r.depth && r.Plan(step); step = r.NewStep() {
		r.inFlight = append(r.inFlight, step)
	}
	if len(r.inFlight) == 0 {
		return false
	}
	step := r.inFlight[0]
	r.inFlight = r.inFlight[1:]
	r.device.run(&step.Batch)
	r.Commit(step)
	for _, p := range step.Progress {
		for _, result := range p.Results {
			r.results[p.Seq] = append(r.results[p.Seq], result.Token)
		}
		if !p.Seq.Score {
			r.longest = max(r.longest, len(p.Results))
		}
	}
	return true
}

func (r *rig) drain() {
	for steps := 0; r.tick(); steps++ {
		if steps > 100_000 {
			r.device.t.Fatal("no end in sight")
		}
	}
}

// plain returns the results that a sequence must get, and how it must end.
func plain(q *Seq) ([]int32, End) {
	tokens, end := slices.Clone(q.Tokens[:q.Prompt]), Full
	for len(tokens) < q.limit() && end == Full {
		if tokens = append(tokens, successor(tokens)); slices.Contains(q.Sampling.Ends, tokens[len(tokens)-1]) {
			end = Stopped
		}
	}
	if q.Score {
		return tokens[1:], end
	}
	return tokens[q.Prompt:], end
}

func TestEverySequenceGetsThePlainResults(t *testing.T) {
	var total Counts
	longest := 0
	for seed := range uint64(400) {
		rng := rand.New(rand.NewPCG(seed, 0))
		c := Config{Reuse: rng.IntN(4) > 0, BusyRows: rng.IntN(3) * 5, Limits: backend.Limits{
			Rows: 1 + rng.IntN(50), Outputs: 1 + rng.IntN(12), Slots: 1 + rng.IntN(8), Pages: 1 + rng.IntN(14)}}
		if rng.IntN(2) == 0 {
			c.Draft = func(tokens []int32, pending, n int) []int32 {
				guess := foresee(tokens, pending, rng.IntN(min(n, 4)+1))
				for i := range guess {
					guess[i] = (guess[i] + rng.Int32N(4)/3) % vocab
				}
				return guess
			}
		}
		r := newRig(t, c, 1+rng.IntN(3))
		var all []*Seq
		for len(all) < 25 {
			switch action := rng.IntN(20); {
			case action < 4:
				all = append(all, randomSeq(rng, all, c.Limits.Pages*graph.PageTokens+1))
				r.Add(all[len(all)-1])
			case action == 4 && len(all) > 0:
				r.Cancel(all[rng.IntN(len(all))])
			default:
				r.tick()
			}
		}
		r.drain()

		for _, q := range all {
			got := r.results[q]
			want, end := plain(q)
			if q.End == Cancelled {
				want, end = want[:min(len(got), len(want))], Cancelled
			}
			if !slices.Equal(got, want) || q.End != end {
				t.Fatalf("seed %d: got %v ending in %d, want %v ending in %d", seed, got, q.End, want, end)
			}
		}
		if running, waiting, pages := r.Load(); running+waiting+pages != 0 || len(r.freeSlots) != c.Limits.Slots {
			t.Fatalf("seed %d: left %d running, %d waiting and %d pages held", seed, running, waiting, pages)
		}
		if !c.Reuse && r.Hits > 0 {
			t.Fatalf("seed %d: reused a prefix with reuse off", seed)
		}
		total.Hits, total.Preemptions, longest = total.Hits+r.Hits, total.Preemptions+r.Preemptions, max(longest, r.longest)
	}
	if total.Hits == 0 || total.Preemptions == 0 || longest < 5 {
		t.Errorf("the runs missed a case: %+v, at most %d tokens in a step", total, longest)
	}
}

// randomSeq continues a part of an earlier sequence, within limit tokens in all.
func randomSeq(rng *rand.Rand, earlier []*Seq, limit int) *Seq {
	q := &Seq{Score: rng.IntN(6) == 0, Sampling: sample.Params{Ends: []int32{0}[:rng.IntN(4)/3]}}
	if len(earlier) > 0 {
		base := earlier[rng.IntN(len(earlier))].Tokens
		q.Tokens = slices.Clone(base[:rng.IntN(len(base)+1)])
	}
	for more := rng.IntN(30); more > 0 || len(q.Tokens) == 0; more-- {
		q.Tokens = append(q.Tokens, rng.Int32N(vocab))
	}
	q.Tokens = q.Tokens[:min(len(q.Tokens), limit-1)]
	if !q.Score || len(q.Tokens) == 1 || rng.IntN(2) == 0 {
		q.MaxNew = 1 + rng.IntN(min(70, limit-len(q.Tokens)))
	}
	return q
}

var roomy = Config{Reuse: true, Limits: backend.Limits{Rows: 32, Outputs: 4, Slots: 4, Pages: 100}}

func TestStreamsKeepFlowingDuringALongPrefill(t *testing.T) {
	r := newRig(t, roomy, 1)
	stream, long := &Seq{Tokens: []int32{1}, MaxNew: 100}, &Seq{Tokens: make([]int32, 310), MaxNew: 1}
	r.Add(stream)
	r.tick()
	r.Add(long)
	for range 10 {
		r.tick()
	}
	if len(r.results[stream]) != 11 || long.End != Full {
		t.Errorf("after ten full steps the stream has %d tokens and the prompt's state is %d", len(r.results[stream]), long.End)
	}
}

func TestANewTurnComputesOnlyItsOwnTokens(t *testing.T) {
	r := newRig(t, roomy, 1)
	first := &Seq{Tokens: make([]int32, 37), MaxNew: 21}
	r.Add(first)
	r.drain()
	second, before := &Seq{Tokens: append(slices.Clone(first.Tokens), 1, 2, 3), MaxNew: 1}, r.device.rows
	r.Add(second)
	r.drain()
	// The first reply's last token was sampled but never computed.
	if rows := r.device.rows - before; second.Cached != 57 || rows != 4 {
		t.Errorf("reused %d tokens and computed %d", second.Cached, rows)
	}
}

func TestRightDraftsWasteNoRowAtAnyDepth(t *testing.T) {
	c := roomy
	c.Draft = foresee
	for depth := 1; depth <= 3; depth++ {
		r := newRig(t, c, depth)
		r.Add(&Seq{Tokens: []int32{1}, MaxNew: 200})
		if r.drain(); r.device.rows != 200 || r.longest != c.Limits.Outputs {
			t.Errorf("at depth %d: %d rows, and at most %d tokens a step", depth, r.device.rows, r.longest)
		}
	}
}

func TestARunningSequenceSharesItsPagesWithinItsSalt(t *testing.T) {
	r := newRig(t, roomy, 1)
	r.Add(&Seq{Tokens: make([]int32, 32), MaxNew: 100, Salt: "a"})
	r.tick()
	for salt, want := range map[string]int{"a": 32, "b": 0, "": 0} {
		q := &Seq{Tokens: make([]int32, 33), MaxNew: 1, Salt: salt}
		r.Add(q)
		if r.tick(); !q.started || q.Cached != want {
			t.Errorf("salt %q reused %d tokens, want %d", salt, q.Cached, want)
		}
		r.tick()
	}
}

func TestUnderPressureSequencesEndInOrder(t *testing.T) {
	c := roomy
	c.Limits.Pages = 3
	r := newRig(t, c, 1)
	var all []*Seq
	for token := range int32(4) {
		all = append(all, &Seq{Tokens: []int32{token}, MaxNew: 40})
		r.Add(all[token])
	}
	// A third would fit, but would leave the first two no page to grow into.
	if r.tick(); len(r.running) != 2 {
		t.Errorf("%d were admitted", len(r.running))
	}
	for r.tick() {
		if !slices.IsSortedFunc(all, func(a, b *Seq) int { return int(b.End) - int(a.End) }) {
			t.Fatal("a later sequence ended first")
		}
	}
	if r.Preemptions == 0 {
		t.Error("nothing was preempted")
	}
}

func TestPromptsTakeSmallChunksOnlyBesideStreams(t *testing.T) {
	for streams, want := range []int{32, 1 + 6, 2 + 8, 3 + 12} {
		c := roomy
		c.BusyRows = 6
		r := newRig(t, c, 1)
		for range streams {
			r.Add(&Seq{Tokens: []int32{1}, MaxNew: 100})
		}
		r.tick()
		before := r.device.rows
		r.Add(&Seq{Tokens: make([]int32, 300), MaxNew: 1})
		if r.tick(); r.device.rows-before != want {
			t.Errorf("beside %d streams, a step had %d rows, want %d", streams, r.device.rows-before, want)
		}
	}
}
