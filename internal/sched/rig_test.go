package sched

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/host"
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/sample"
	"lathe/internal/spec"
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

// An oracle drafts the right tokens, but for a share of wrong ones. Without a generator it is always right.
type oracle struct{ rng *rand.Rand }

func (o oracle) Propose(to []spec.Draft, s *spec.Sequence, n int) []spec.Draft {
	tokens := slices.Clone(s.Tokens)
	if o.rng == nil || o.rng.IntN(2) == 0 {
		for range n {
			tokens = append(tokens, o.spoil(successor(tokens)))
			to = append(to, spec.Draft{Token: tokens[len(tokens)-1], AcceptRate: 0.9})
		}
	}
	return to
}

func (oracle) Learn(*spec.Sequence, *graph.Seq, *graph.SeqResult) {}

func (o oracle) spoil(token int32) int32 {
	if o.rng != nil && o.rng.IntN(4) == 0 {
		return (token + 1) % vocab
	}
	return token
}

// drafting returns a program that is only there to be priced, with no drafter, a quantized copy or an MTP head.
func drafting(kind int) *graph.Program {
	shape := conformance.Shape{Vocab: vocab, Hidden: 64, MLP: 640, Heads: 1, KVHeads: 1, Dim: 2, Rotary: 1}
	if kind == 0 {
		return shape.Program()
	}
	return shape.WithDrafter(kind == 2)
}

// A fake device keeps that state in pages, and fails the test if a row sees a wrong one.
type fake struct {
	t      *testing.T
	limits backend.Limits
	slots  *host.Slots
	pages  [][graph.PageTokens]cell
	host   [][graph.PageTokens]cell
	rows   int // computed so far
	groups graph.CacheGroups

	drafter oracle
	lead    int
}

type cell struct {
	token int32
	state uint64
}

func newFake(t *testing.T, limits backend.Limits) *fake {
	return &fake{t: t, limits: limits, slots: host.NewSlots(limits, nil),
		pages: make([][graph.PageTokens]cell, limits.Pages),
		host:  make([][graph.PageTokens]cell, limits.HostPages)}
}

func (f *fake) run(step *Step) {
	b := &step.Batch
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
	f.slots.Step(host.Job{Batch: b, Masks: step, Budget: step.DraftBudget}, &step.Result, f)
}

func (f *fake) Compute(pass graph.Pass) {
	if pass != graph.TargetPass {
		f.draft()
		return
	}
	if len(f.slots.Rows) > f.limits.Rows || len(f.slots.Outputs) > f.limits.Outputs {
		f.t.Fatalf("%d rows and %d outputs under %+v", len(f.slots.Rows), len(f.slots.Outputs), f.limits)
	}
	for r, row := range f.slots.Rows {
		if row.Embedding != nil {
			row.Token = int32(row.Embedding[0])
		}
		if f.groups.Window > 0 {
			f.computeWindowed(r, row)
			continue
		}
		var state uint64
		for i := range row.Index {
			state = extend(state, f.at(row, i).token)
			if state != f.at(row, i).state {
				f.t.Fatalf("token %d has another prefix's state", i)
			}
		}
		*f.at(row, row.Index) = (cell{row.Token, extend(state, row.Token)})
		if row.Log < 0 {
			f.advance(row)
		} else if row.Log >= f.limits.SpecRows {
			f.t.Fatalf("speculative row %d under %+v", row.Log, f.limits)
		}
		if o := slices.Index(f.slots.Outputs, r); o >= 0 {
			f.slots.Sample(o, sample.New(vocab, arith.Vector{}), only(int32(extend(state, row.Token)>>40%vocab)))
		}
	}
	f.rows += len(f.slots.Rows)
}

func (f *fake) at(row host.Row, i int) *cell {
	return &f.pages[row.Pages[i/graph.PageTokens]][i%graph.PageTokens]
}

func only(token int32) []float32 {
	logits := make([]float32, vocab)
	logits[token] = 1
	return logits
}

// advance takes a row through the recurrent state.
func (f *fake) advance(row host.Row) {
	for i, page := range row.State {
		if row.Index > 0 && f.pages[page][0] != (cell{int32(-1 - i), f.at(row, row.Index-1).state}) {
			f.t.Fatalf("token %d has the wrong recurrent state in its page %d", row.Index, i)
		}
		f.pages[page] = [graph.PageTokens]cell{{int32(-1 - i), f.at(row, row.Index).state}}
	}
}

func (f *fake) Replay() {
	for _, run := range f.slots.Runs {
		for _, row := range f.slots.Rows[run.First:][:run.Accepted] {
			if row.Log >= 0 {
				f.advance(row)
			}
		}
	}
}

func (f *fake) draft() {
	for o, r := range f.slots.Outputs {
		var tokens []int32
		for back := f.slots.Rows[r].Index; back >= -f.lead; back-- {
			tokens = append(tokens, f.slots.Token(r, back))
		}
		f.slots.DraftSample(o, sample.New(vocab, arith.Vector{}), only(f.drafter.spoil(successor(tokens))), nil)
	}
}

// A rig keeps up to depth steps in flight, and records each sequence's results.
type rig struct {
	*Scheduler
	device    *fake
	depth     int
	inFlight  []*Step
	results   map[*Seq][]int32
	clock     float64
	encodings int
	speed     float64 // of the device; one is usual
	longest   int     // the most tokens sampled for one sequence in one step
	// prompt makes the device run each step as soon as the one before is committed. ran is then the step that has run.
	prompt bool
	ran    *Step
	// maskPending says that a guide has reported a mask as not ready since the last tick.
	maskPending bool
	planning    bool
	withheld    int // rows, so far
}

func newRig(t *testing.T, c Config, depth int) *rig {
	device := newFake(t, c.Limits)
	device.groups = c.Groups
	device.slots.UseCacheGroups(c.Groups)
	return &rig{Scheduler: New(c), device: device, depth: depth, speed: 1, results: map[*Seq][]int32{}}
}

// newDraftingRig has the device draft as an oracle does.
func newDraftingRig(t *testing.T, c Config, depth int, drafts spec.Config, drafter oracle) *rig {
	c.Chooser = spec.NewChooser(drafts)
	r := newRig(t, c, depth)
	if d := drafts.Program.Drafters; len(d) > 0 {
		r.device.slots = host.NewSlots(c.Limits, d)
		r.device.slots.UseCacheGroups(c.Groups)
		r.device.drafter = drafter
		r.device.lead = d[0].Lead()
	}
	return r
}

// A step takes stepSeconds, and rowSeconds more for each row.
const stepSeconds, rowSeconds = 0.01, 0.002

func (r *rig) add(q *Seq) *Seq {
	if r.config.Chooser != nil {
		q.Speculation = r.config.Chooser.NewSequence(q.Tokens, len(q.Tokens)+q.MaxNew, q.Salt)
	}
	r.Add(q, r.clock)
	return q
}

// embedding is what stands for the token of an image's row.
func embedding(image Image, row int) int32 { return vocab + 1000*int32(image.Digest[0]) + int32(row) }

// encode supplies one image in every third call, and reports whether any is wanted.
func (r *rig) encode() bool {
	for q, i := range r.WantedImages {
		r.encodings++
		if r.encodings%3 == 0 {
			for row := range q.ImageSpans[i].Len() {
				q.Images[i].Embeddings = append(q.Images[i].Embeddings, float32(embedding(q.Images[i], row)))
			}
		}
		return true
	}
	return false
}

func (r *rig) tick() bool {
	r.planning = true
	for step := r.NewStep(); len(r.inFlight) < r.depth && r.Plan(step, r.clock); step = r.NewStep() {
		r.inFlight = append(r.inFlight, step)
	}
	r.planning = false
	wanted := r.encode()
	if len(r.inFlight) == 0 {
		wanted = wanted || r.maskPending
		r.maskPending = false
		return wanted
	}
	step := r.inFlight[0]
	r.inFlight = r.inFlight[1:]
	r.run(step)
	r.Commit(step, r.clock)
	if r.prompt && len(r.inFlight) > 0 {
		r.run(r.inFlight[0])
	}
	for _, p := range step.Progress {
		for _, result := range p.Results {
			r.results[p.Seq] = append(r.results[p.Seq], result.Token)
		}
		if !p.Seq.ScorePrompt {
			r.longest = max(r.longest, len(p.Results))
		}
	}
	return true
}

// run has the device compute a step, unless it has already.
func (r *rig) run(step *Step) {
	if step == r.ran {
		return
	}
	r.ran = step
	before := r.device.rows
	r.device.run(step)
	r.clock += (stepSeconds + rowSeconds*float64(r.device.rows-before)) / r.speed
	for i, seq := range step.Batch.Seqs {
		if seq.Outputs > 0 && len(step.Result.Seqs[i].Accepted) == 0 {
			r.withheld++
		}
	}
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
		case math.IsInf(min(r.NextWake(), end), 1):
			return
		default:
			r.clock = max(r.clock, min(r.NextWake(), end))
		}
	}
}

// plain returns the results that a sequence must get, and how it must end.
func plain(q *Seq) ([]int32, End) {
	tokens, end := slices.Clone(q.Tokens[:q.PromptLen]), ReachedLimit
	for i, p := range q.ImageSpans {
		for row := range p.Len() {
			tokens[int(p.At)+row] = embedding(q.Images[i], row)
		}
	}
	for len(tokens) < q.limit() && end == ReachedLimit {
		token := successor(tokens)
		if forced, ok := forcedAfter(tokens[q.PromptLen:]); ok && q.Guide != nil {
			token = forced
		}
		tokens = append(tokens, token)
		if slices.Contains(q.Sampling.StopTokens, tokens[len(tokens)-1]) {
			end = Stopped
		}
	}
	if q.ScorePrompt {
		return append(slices.Clone(q.Tokens[1+q.ScoreStart:q.PromptLen]), tokens[q.PromptLen:]...), end
	}
	return tokens[q.PromptLen:], end
}

// A fakeDisk does its work in any order, when it is asked for outcomes, and loses some of it.
type fakeDisk struct {
	rng     *rand.Rand
	device  *fake
	pages   map[kvcache.Key][graph.PageTokens]cell
	pending []func() kvcache.Outcome
	stalled bool
	sound   bool // it loses nothing
	writes  int
	touched []kvcache.Key
}

func (d *fakeDisk) ReadSeconds() float64 { return 0 }

func (d *fakeDisk) Pages() int { return math.MaxInt }

func (d *fakeDisk) Touch(key kvcache.Key) bool {
	d.touched = append(d.touched, key)
	return d.Has(key)
}

func (d *fakeDisk) Has(key kvcache.Key) bool {
	_, ok := d.pages[key]
	return ok
}

func (d *fakeDisk) Read(key kvcache.Key, page int32) {
	d.device.host[page] = [graph.PageTokens]cell{}
	d.pending = append(d.pending, func() kvcache.Outcome {
		if d.rng.IntN(10) == 0 && !d.sound {
			delete(d.pages, key)
		}
		d.device.host[page] = d.pages[key]
		return kvcache.Outcome{HostPage: page, Lost: !d.Has(key)}
	})
}

func (d *fakeDisk) Write(key kvcache.Key, page int32) {
	d.writes++
	d.pending = append(d.pending, func() kvcache.Outcome {
		if d.rng.IntN(10) > 0 || d.sound {
			d.pages[key] = d.device.host[page]
		}
		return kvcache.Outcome{HostPage: page}
	})
}

func (d *fakeDisk) Outcomes(to []kvcache.Outcome) []kvcache.Outcome {
	d.pending = slices.DeleteFunc(d.pending, func(do func() kvcache.Outcome) bool {
		done := !d.stalled && d.rng.IntN(2) == 0
		if done {
			to = append(to, do())
		}
		return done
	})
	return to
}
