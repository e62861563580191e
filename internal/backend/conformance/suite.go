// Package conformance is the suite that every back end must pass, both in tests and under lathe check.
//
// The oracle is the plain run: one sequence, one token in each step. A back end's plain run must match that of the
// reference back end. Every other way of running it (batched, chunked, from shared or offloaded pages, or with drafts)
// must reproduce the plain run bit for bit.
package conformance

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/spec/selfdraft"
)

// Compile is a back end's constructor.
type Compile func(*graph.Program, backend.Limits) (backend.Executor, error)

// Target is a back end under test.
type Target struct {
	Compile Compile
	// Reference is the reference back end, or a faster back end that is known to give the same bits.
	Reference Compile
	// Unsharded is set only if the other two shard their programs. It is the reference on one rank.
	Unsharded Compile
	// Only CheckTower needs these.
	CompileTower, ReferenceTower CompileTower
	// TensorCores says that the back end sums its matmuls in its own order, unless the KV cache is F32. Its plain run
	// then only needs to be close to the reference's.
	TensorCores bool
}

// Case is one program, and the seed of the sequences that it runs.
type Case struct {
	Shape Shape
	Cache arith.DType
	Seed  uint64
	// MTP makes the drafter an MTP head instead of a copy of the target model.
	MTP bool
	// DraftModel adds a second drafter: a separate model of the same shape. Each step uses either one.
	DraftModel bool
	// Block adds a block drafter in that place instead.
	Block BlockDesign
}

// withDrafters returns the case's program with its drafters.
func (c Case) withDrafters() *graph.Program {
	if !c.DraftModel && c.Block == 0 {
		return c.Shape.WithDrafter(c.MTP)
	}
	p := c.Shape.record(c.MTP)
	if !c.MTP {
		p.RecordSelfDrafter()
	}
	if c.DraftModel {
		p.RecordDraftModel(c.Shape.Program())
	} else {
		c.Shape.RecordBlockDrafter(p, c.Block)
	}
	selfdraft.QuantizeDrafter(p)
	return p
}

// RandomCase returns a small case. Neighbouring seeds differ in the cache's type, and pairs of seeds differ in their
// family. The first 4*Families seeds have every combination of family, cache type and kind of drafter.
func RandomCase(seed uint64) Case {
	family := seed / 2 % uint64(Families)
	round := seed / 2 / uint64(Families)
	return Case{
		Shape:      RandomShape(rand.New(rand.NewPCG(seed, 0)), Family(family)),
		Cache:      []arith.DType{arith.BF16, arith.F32}[seed%2],
		Seed:       seed,
		MTP:        (seed+family+round)%2 == 0,
		DraftModel: seed%5 == 2,
	}
}

const maxChunk = 150

type suite struct {
	Target
	Case
	rng    *rand.Rand
	limits backend.Limits
	tasks  []*task
	plain  [][]graph.Result // by task
	open   []backend.Executor
}

// Check runs every part of the suite on one case, and returns the errors of all parts that fail.
func (t Target) Check(c Case) error {
	s := &suite{Target: t, Case: c, rng: newRand(c.Seed),
		limits: backend.Limits{Rows: 4 * maxChunk, Outputs: 4 * maxChunk, SpecRows: 4 * (1 + maxDrafts), Slots: 4,
			Pages: 100, HostPages: 40, Cache: c.Cache}}
	cells := c.withDrafters().Cells().Count // a page holds at least one cell
	s.limits.Pages += s.limits.Slots * cells
	s.limits.HostPages += 2 * cells
	if c.Shape.Window > 0 {
		s.limits.Pages *= 4 // for up to three window tables
		s.limits.HostPages *= 3
	}
	s.limits.Context = 100 * graph.PageTokens
	// One reply crosses into the second attention span, and one prompt into the third.
	for _, prompt := range []int{2*graph.SpanTokens + 9, graph.SpanTokens - 7, 1, 17} {
		s.tasks = append(s.tasks, newTask(s.rng, c.Shape, prompt, 20))
	}
	err := s.part("plain run", s.plainRun)
	if err == nil {
		err = errors.Join(
			s.part("reference", s.matchesReference),
			s.part("inputs", s.usesEveryInput),
			s.part("window", s.windowEdge),
			s.part("batching", s.batching),
			s.part("sharing", s.sharing),
			s.part("tiers", s.tiers),
			s.part("host drafts", s.hostDrafts),
			s.part("device drafts", s.deviceDrafts),
			s.part("drafter", s.drafter),
			s.part("sampling", s.sampling),
		)
	}
	if err != nil {
		return fmt.Errorf("%+v:\n%w", c, err)
	}
	return nil
}

// A partError is the panic that ends one part of the suite.
type partError struct{ error }

func fail(format string, args ...any) { panic(partError{fmt.Errorf(format, args...)}) }

func must(err error) {
	if err != nil {
		panic(partError{err})
	}
}

// part runs one part of the suite, turns its failure into an error, and closes the executors that it opened.
func (s *suite) part(name string, run func()) (err error) {
	defer func() {
		for _, executor := range s.open {
			executor.Close()
		}
		s.open = nil
		switch cause := recover().(type) {
		case nil:
		case partError:
			err = fmt.Errorf("%s: %w", name, cause.error)
		default:
			panic(cause)
		}
	}()
	run()
	return nil
}

func newRand(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 1)) }

func (s *suite) device(compile Compile) *device { return s.deviceFor(compile, s.Shape.Program()) }

func (s *suite) deviceFor(compile Compile, p *graph.Program) *device {
	executor, err := compile(p, s.limits)
	must(err)
	s.open = append(s.open, executor)
	d := &device{Executor: executor}
	d.groups, _ = p.CacheGroups()
	if d.groups.Window > 0 {
		d.fillNaNPage(int32(s.limits.HostPages - 1))
	}
	for _, page := range s.rng.Perm(s.limits.Pages) {
		d.free = append(d.free, int32(page))
	}
	statePages := s.limits.Slots * d.StatePages()
	d.states = d.free[:statePages]
	d.free = d.free[statePages:]
	return d
}

func (s *suite) plainRun() {
	d := s.device(s.Compile)
	for _, k := range s.tasks {
		s.plain = append(s.plain, d.finish(d.start(k), 1))
	}
}

func equal(a, b []graph.Result) bool { return slices.EqualFunc(a, b, graph.Result.Equal) }

func same(got, want []graph.Result) {
	if len(got) != len(want) {
		fail("got %d results, want %d", len(got), len(want))
	}
	for i := range got {
		if !got[i].Equal(want[i]) {
			fail("result %d differs:\n got %v\nwant %v", i, got[i], want[i])
		}
	}
}
