package cpu

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/backend/ref"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/testenv"
)

func TestConformance(t *testing.T) {
	for _, isa := range kernel.Available() {
		t.Run(fmt.Sprint(isa), func(t *testing.T) {
			compiled := 0
			target := conformance.Target{Reference: ref.Compile,
				Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
					compiled++ // runs that must agree get different thread counts
					return Compile(p, limits, Options{Threads: 1 + compiled%4, ISA: isa})
				}}
			for seed := range 4 * uint64(conformance.Families) {
				if isa != kernel.Available()[0] && seed != 4 && !testenv.Long() {
					continue // the kernels' own tests hold them to one another
				}
				if err := target.Check(conformance.RandomCase(seed)); err != nil {
					t.Error(err)
				}
			}
		})
	}
}

// The last case of sinks is slow, and differs from the others only on a GPU.
func TestSlidingWindowsAndSinks(t *testing.T) {
	for i, c := range append(conformance.WindowCases(), conformance.SinkCases()[:2]...) {
		isa := kernel.Available()[i%len(kernel.Available())]
		target := conformance.Target{Reference: ref.Compile,
			Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
				return Compile(p, limits, Options{Threads: 1 + i%2, ISA: isa})
			}}
		if err := target.Check(c); err != nil {
			t.Error(err)
		}
	}
}

func TestBlockDrafters(t *testing.T) {
	for i, c := range conformance.BlockCases() {
		if c.Block != conformance.DFlash2 && !testenv.Long() {
			continue
		}
		target := conformance.Target{Reference: ref.Compile,
			Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
				return Compile(p, limits, Options{Threads: 1 + i%2, ISA: kernel.Available()[0]})
			}}
		if err := target.Check(c); err != nil {
			t.Error(err)
		}
	}
}

// Random cases are too narrow for a matrix to be cut into several strips.
func TestWideMatricesOnManyThreads(t *testing.T) {
	onSevenThreads := func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
		return Compile(p, limits, Options{Threads: 7, ISA: kernel.Available()[0]})
	}
	root, vocabulary := nn.Root(), nn.Vocabulary{Size: 50, Hidden: 200}
	x := nn.Linear(root, vocabulary.Embed(root), 1500, graph.Replicated, true)
	x = nn.Linear(root, x, 200, graph.Replicated, true)
	vocabulary.Sample(root, root.GatherOutputRows(x))
	root.Randomize(arith.BF16)
	for _, rows := range []int{1, 2 * ownedRows * 7} {
		var logprobs [2]float32
		for i, compile := range []func(*graph.Program, backend.Limits) (backend.Executor, error){ref.Compile,
			onSevenThreads} {
			e, err := compile(root.Program, backend.Limits{Rows: rows, Outputs: 1, Slots: 1, Pages: rows})
			if err != nil {
				t.Fatal(err)
			}
			batch := stepAt(1, rows, 0, 0)
			tokens := batch.Seqs[0].Open.Tokens
			for r := range tokens {
				tokens[r] %= 50
			}
			batch.Seqs[0].Open.Logprobs = true
			logprobs[i] = runBatch(e, batch).Seqs[0].Accepted[0].Logprob
			e.Close()
		}
		if logprobs[0] != logprobs[1] || logprobs[0] == 0 {
			t.Errorf("with %d rows, the log-probability is %v, want %v", rows, logprobs[1], logprobs[0])
		}
	}
}

func TestAnFP8CacheHasTheReferencesBits(t *testing.T) {
	for _, seed := range []uint64{0, 6, 8} {
		c := conformance.RandomCase(seed)
		c.Cache = arith.FP8
		if err := fastest.Check(c); err != nil {
			t.Error(err)
		}
	}
}

var fastest = conformance.Target{Reference: ref.Compile, ReferenceTower: ref.CompileTower,
	Compile: func(p *graph.Program, limits backend.Limits) (backend.Executor, error) {
		return Compile(p, limits, Options{Threads: 2, ISA: kernel.Available()[0]})
	},
	CompileTower: func(p *graph.Program, limits backend.Limits) (backend.Encoder, error) {
		return CompileTower(p, limits, Options{Threads: 3, ISA: kernel.Available()[0]})
	}}

func TestTowersHaveTheReferencesBits(t *testing.T) {
	for _, c := range []conformance.TowerCase{{Heads: 2, Dim: 20, MLP: 37, Height: 7, Width: 10},
		{Heads: 3, Dim: 4, MLP: 16, Height: 4, Width: 1, DType: arith.F32, Cache: arith.F32}} {
		if err := fastest.CheckTower(c); err != nil {
			t.Error(err)
		}
	}
}

func TestTheLastOfAMillionPositionsMatchesFloat64(t *testing.T) {
	for _, sparse := range []bool{false, true} {
		// The pages reach past 4 GiB.
		off, err := fastest.CheckFar(conformance.FarCase{Sparse: sparse, Cache: arith.F32, Pages: 3 << 20})
		t.Logf("sparse %t: off by %.1e", sparse, off)
		if err != nil {
			t.Error(err)
		}
	}
}

type countingJob []atomic.Int32

func (j countingJob) run(_ *worker, task int) {
	j[task].Add(1)
	if task == 40 {
		time.Sleep(2 * spinTime) // the other threads fall asleep
	}
}

// An ownedJob gives its threads ranges of any size, even empty ones.
type ownedJob struct {
	countingJob
	firstTasks []int
}

func (ownedJob) hasOwners() bool { return true }

func (j ownedJob) firstTask(thread int) int { return j.firstTasks[thread] }

func TestPoolRunsEveryTaskOnce(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	p := newPool([]*worker{{}, {}, {}})
	defer p.close()
	for range 3000 {
		job := make(countingJob, 1+rng.IntN(42))
		firstTasks := []int{0, rng.IntN(len(job) + 1), rng.IntN(len(job) + 1)}
		slices.Sort(firstTasks)
		if rng.IntN(2) == 0 {
			p.run(job, len(job))
		} else {
			p.run(ownedJob{job, firstTasks}, len(job))
		}
		for task := range job {
			if n := job[task].Load(); n != 1 {
				t.Fatalf("task %d of %d ran %d times", task, len(job), n)
			}
		}
	}
}

// A barrierJob's tasks end only if each task has a thread of its own.
type barrierJob struct{ sync.WaitGroup }

func (m *barrierJob) run(*worker, int) {
	m.Done()
	m.Wait()
}

func TestPoolWakesItsSleepers(t *testing.T) {
	p := newPool([]*worker{{}, {}, {}})
	for range 5 {
		for !p.workers[1].asleep.Load() || !p.workers[2].asleep.Load() {
			time.Sleep(spinTime)
		}
		m, done := &barrierJob{}, make(chan bool)
		m.Add(3)
		go func() { p.run(m, 3); close(done) }()
		select {
		case <-done:
		case <-time.After(time.Minute):
			t.Fatal("a thread slept through a job")
		}
	}
	p.close()
}

func TestAStepOfAnyFamilyAllocatesNothing(t *testing.T) {
	for family := range conformance.Families {
		p := conformance.RandomShape(rand.New(rand.NewPCG(3, 3)), family).Program()
		e, err := Compile(p, backend.Limits{Rows: 8, Outputs: 2, Slots: 2, Pages: 400},
			Options{Threads: 2, ISA: kernel.Available()[0]})
		if err != nil {
			t.Fatal(err)
		}
		batch := stepAt(2, 4, 300, e.StatePages())
		var result graph.BatchResult
		if n := testing.AllocsPerRun(10, func() { e.Submit(batch, nil); _ = e.Wait(&result) }); n > 0 {
			t.Errorf("family %d: %v allocations", family, n)
		}
		e.Close()
	}
}
