package sched

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/host"
	"lathe/internal/cache"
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
	host   [][graph.PageTokens]cell
	rows   int // computed so far
}

type cell struct {
	token int32
	state uint64
}

func newFake(t *testing.T, limits backend.Limits) *fake {
	return &fake{t: t, limits: limits, slots: host.NewSlots(limits), pages: make([][graph.PageTokens]cell, limits.Pages),
		host: make([][graph.PageTokens]cell, limits.HostPages)}
}

func (f *fake) run(b *graph.Batch) {
	for _, c := range b.Evictions {
		f.host[c.To] = f.pages[c.From]
	}
	for _, c := range b.Copies {
		f.pages[c.To] = f.pages[c.From]
	}
	// Copies beside the rows may happen at any time: these spoil their targets now, and end last.
	for _, c := range b.Saves {
		f.host[c.To] = [graph.PageTokens]cell{}
	}
	for _, c := range b.Loads {
		f.pages[c.To] = [graph.PageTokens]cell{}
	}
	defer func() {
		for _, c := range b.Loads {
			f.pages[c.To] = f.host[c.From]
		}
		for _, c := range b.Saves {
			f.host[c.To] = f.pages[c.From]
		}
	}()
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
		for i, page := range row.State {
			if row.Index > 0 && f.pages[page][0] != (cell{int32(-1 - i), state}) {
				f.t.Fatalf("token %d has the wrong recurrent state in its page %d", row.Index, i)
			}
			f.pages[page] = [graph.PageTokens]cell{{int32(-1 - i), extend(state, row.Token)}}
		}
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
	clock    float64
	longest  int // the most tokens sampled for one sequence in one step
}

func newRig(t *testing.T, c Config, depth int) *rig {
	return &rig{Scheduler: New(c), device: newFake(t, c.Limits), depth: depth, results: map[*Seq][]int32{}}
}

// A step takes this long, and so much more for each row.
const stepSeconds, rowSeconds = 0.01, 0.002

func (r *rig) add(q *Seq) *Seq {
	r.Add(q, r.clock)
	return q
}

func (r *rig) tick() bool {
	for step := r.NewStep(); len(r.inFlight) < r.depth && r.Plan(step, r.clock); step = r.NewStep() {
		r.inFlight = append(r.inFlight, step)
	}
	if len(r.inFlight) == 0 {
		return false
	}
	step := r.inFlight[0]
	r.inFlight = r.inFlight[1:]
	before := r.device.rows
	r.device.run(&step.Batch)
	r.clock += stepSeconds + rowSeconds*float64(r.device.rows-before)
	r.Commit(step, r.clock)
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

// drain sleeps as the engine does: only until the scheduler or the disk says that there may be work.
func (r *rig) drain() { r.until(math.Inf(1)) }

// until stops at a time, or when nothing is left to do. The clock then shows that time, if it is finite.
func (r *rig) until(end float64) {
	for steps := 0; r.clock < end; steps++ {
		switch {
		case steps > 100_000:
			r.device.t.Fatal("no end in sight")
		case r.tick() || r.Copying():
		case math.IsInf(min(r.Wake(), end), 1):
			return
		default:
			r.clock = max(r.clock, min(r.Wake(), end))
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

// A fakeDisk does its work in any order, when it is asked for outcomes, and loses some of it.
type fakeDisk struct {
	rng     *rand.Rand
	device  *fake
	pages   map[cache.Key][graph.PageTokens]cell
	pending []func() cache.Outcome
	stalled bool
	sound   bool // it loses nothing
	writes  int
	touched []cache.Key
}

func (d *fakeDisk) ReadSeconds() float64 { return 0 }

func (d *fakeDisk) Touch(key cache.Key) bool {
	d.touched = append(d.touched, key)
	return d.Has(key)
}

func (d *fakeDisk) Has(key cache.Key) bool {
	_, ok := d.pages[key]
	return ok
}

func (d *fakeDisk) Read(key cache.Key, page int32) {
	d.device.host[page] = [graph.PageTokens]cell{}
	d.pending = append(d.pending, func() cache.Outcome {
		if d.rng.IntN(10) == 0 && !d.sound {
			delete(d.pages, key)
		}
		d.device.host[page] = d.pages[key]
		return cache.Outcome{HostPage: page, Lost: !d.Has(key)}
	})
}

func (d *fakeDisk) Write(key cache.Key, page int32) {
	d.writes++
	d.pending = append(d.pending, func() cache.Outcome {
		if d.rng.IntN(10) > 0 || d.sound {
			d.pages[key] = d.device.host[page]
		}
		return cache.Outcome{HostPage: page}
	})
}

func (d *fakeDisk) Outcomes(to []cache.Outcome) []cache.Outcome {
	d.pending = slices.DeleteFunc(d.pending, func(do func() cache.Outcome) bool {
		done := !d.stalled && d.rng.IntN(2) == 0
		if done {
			to = append(to, do())
		}
		return done
	})
	return to
}
