package cuda_test

import (
	"io"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/conformance"
	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/ref"
	"lathe/internal/engine"
	"lathe/internal/engine/enginetest"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/sample"
)

var small = conformance.Shape{Vocab: 101, Hidden: 67, MLP: 90, Heads: 6, KVHeads: 2, Dim: 16, Rotary: 8, Tied: true}

func generate(t testing.TB, e backend.Executor, p *graph.Program, limits backend.Limits,
	requests ...engine.Request) (tokens [][]engine.Token) {
	config := engine.Config{Program: p, Limits: limits, MaxLen: limits.Pages * graph.PageTokens}
	for _, reply := range enginetest.Generate(t, enginetest.Start(t, e, config), requests...) {
		tokens = append(tokens, reply.Tokens)
	}
	return tokens
}

func TestAStepOnlyUploadsAndReplays(t *testing.T) {
	count := cudatest.Counter(t)
	g := open(t)
	p := small.Program()
	limits := backend.Limits{Rows: 64, Outputs: 4, Slots: 4, Pages: 40}
	idle := count("device bytes")
	need, err := cuda.Footprint(g.Device, p, limits)
	must(t, err)
	e, err := g.Compile(p, limits, cuda.Options{})
	must(t, err)
	// Only the allowances for the driver's own memory and for the graphs separate the two.
	used := int(count("device bytes") - idle)
	planned := need.Weights + need.Working + limits.Pages*need.Page
	if planned-used < 128<<20 || planned-used > 130<<20 {
		t.Errorf("%d bytes were planned, and %d are used", planned, used)
	}

	before := map[string]int32{}
	for _, what := range []string{"compilations", "modules", "allocations", "graphs", "replays", "launches",
		"library matmuls"} {
		before[what] = count(what)
	}
	t.Run("serving", func(t *testing.T) {
		generate(t, e, p, limits, engine.Request{Prompt: make([]int32, 300), MaxTokens: 9},
			engine.Request{Prompt: []int32{3}, MaxTokens: 30, Logprobs: true})
	})
	if count("library matmuls") == before["library matmuls"] {
		t.Error("cuBLASLt, which is the faster when emulated, was not chosen")
	}
	delete(before, "library matmuls")
	steps := int32(e.Usage().Steps)
	for what, n := range before {
		if got, want := count(what)-n,
			map[string]int32{"replays": 2 * steps, "launches": steps}[what]; got != want || steps < 30 {
			t.Errorf("%d steps made %d %s", steps, got, what)
		}
	}
	if left := count("device bytes") - idle; left != 0 {
		t.Errorf("%d bytes were not freed", left)
	}
}

// Pinning in the middle of a step could wait for a collective that waits for this rank.
func TestAStepOfEmbeddingsPinsNothing(t *testing.T) {
	const rows, width = 1024, 2048
	count := cudatest.Counter(t)
	t.Setenv("EMULATOR_STUB", "1")
	shape := small
	shape.Hidden = width
	e, err := open(t).Compile(shape.Program(),
		backend.Limits{Rows: rows, Outputs: 1, Slots: 1, Pages: rows/graph.PageTokens + 1, Embedding: width},
		cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))})
	must(t, err)
	defer e.Close()
	before := count("allocations")
	e.Submit(&graph.Batch{Seqs: []graph.Seq{{Rows: rows, Pages: make([]int32, rows/graph.PageTokens),
		Open:       graph.Open{Tokens: make([]int32, rows+1)},
		Embeddings: slices.Repeat([][]float32{make([]float32, width)}, rows+1)}}}, nil)
	must(t, e.Wait(new(graph.BatchResult)))
	if count("allocations") != before {
		t.Errorf("%d allocations", count("allocations")-before)
	}
}

// Large vocabularies take whole blocks of warps, and their biases more than one chunk of pinned memory.
func TestALargeVocabularyIsSampledAsOnTheCPU(t *testing.T) {
	cudatest.Emulate(t)
	p := conformance.Shape{Vocab: 20000, Hidden: 4, MLP: 4, Heads: 1, KVHeads: 1, Dim: 2, Rotary: 1}.Program()
	limits, rng := backend.Limits{Rows: 8, Outputs: 8, Slots: 8, Pages: 8, Cache: arith.F32},
		rand.New(rand.NewPCG(1, 1))
	var bias []sample.Bias
	for range 300000 {
		bias = append(bias, sample.Bias{Token: rng.Int32N(20000), Value: float32(rng.NormFloat64() / 2)})
	}
	var requests []engine.Request
	for i, params := range []sample.Params{{}, {Temperature: 1}, {Temperature: 0.6, TopK: 20, TopP: 0.95, Bias: bias},
		{Temperature: 1, TopK: 3000, TopP: 0.5, RepetitionPenalty: 1.2, Bias: bias},
		{Temperature: 0.01, MinP: 0.2, PresencePenalty: 1}} {
		params.Seed = uint64(i)
		requests = append(requests, engine.Request{Prompt: []int32{int32(i), 19999}, MaxTokens: 2, Sampling: params,
			Logprobs: true, TopLogprobs: 5 * i})
	}
	for i, r := range requests {
		r.MaxTokens = 1
		r.LogprobsMode = sample.Processed | sample.Logits*sample.LogprobsMode(i%2)
		r.TopLogprobs += 25
		if i == 3 {
			r.LogprobTokens = []int32{19999, 0, 700}
		}
		requests = append(requests, r)
	}
	device, err := open(t).Compile(p, limits, cuda.Options{})
	must(t, err)
	reference, err := ref.Compile(p, limits)
	must(t, err)
	if got, want := generate(t, device, p, limits, requests...),
		generate(t, reference, p, limits, requests...); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestWeightsMadeOnTheDeviceAreThoseStreamedFromTheHost(t *testing.T) {
	cudatest.Emulate(t)
	g, limits := open(t), backend.Limits{Rows: 8, Outputs: 8, Slots: 1, Pages: 2}
	// The table is more than one piece.
	shape := conformance.Shape{Vocab: 70000, Hidden: 3, MLP: 5, Heads: 1, KVHeads: 1, Dim: 2, Rotary: 1, Tied: true}
	var replies [][][]engine.Token
	for _, streamed := range []bool{false, true} {
		p := shape.Program()
		for _, w := range p.Weights {
			if streamed {
				w.Random = nil
			}
		}
		e, err := g.Compile(p, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))})
		must(t, err)
		replies = append(replies, generate(t, e, p, limits,
			engine.Request{Prompt: []int32{1, 69999}, MaxTokens: 1, Logprobs: true, TopLogprobs: 20}))
	}
	if !reflect.DeepEqual(replies[0], replies[1]) {
		t.Errorf("got %v", replies)
	}
}

func TestALibraryThatRefusesIsDoneWithout(t *testing.T) {
	count := cudatest.Counter(t)
	t.Setenv("EMULATOR_BLAS_REFUSES", "1")
	p := small.Program()
	limits := backend.Limits{Rows: 64, Outputs: 4, Slots: 4, Pages: 40}
	before := count("library matmuls")
	e, err := open(t).Compile(p, limits, cuda.Options{})
	must(t, err)
	if got := generate(t, e, p, limits, engine.Request{Prompt: make([]int32, 64), MaxTokens: 1}); len(got[0]) != 1 ||
		count("library matmuls") != before {
		t.Errorf("got %v", got)
	}
}

func TestCompileFailsCleanly(t *testing.T) {
	count := cudatest.Counter(t)
	g, limits := open(t), backend.Limits{Rows: 8, Outputs: 8, Slots: 1, Pages: 2}
	idle := count("device bytes")
	refused := func(p *graph.Program, limits backend.Limits, cause string) {
		t.Helper()
		if _, err := g.Compile(p, limits, cuda.Options{}); err == nil || !strings.Contains(err.Error(), cause) ||
			count("device bytes") != idle {
			t.Errorf("got error %v, want %q; %d bytes are left", err, cause, count("device bytes")-idle)
		}
	}
	truncated := small.Program()
	truncated.Weights[2].Random, truncated.Weights[2].Data = nil, strings.NewReader("")
	refused(truncated, limits, truncated.Weights[2].Name+": "+io.EOF.Error())
	refused(small.Program(), backend.Limits{Rows: 8, Outputs: 8, Slots: 1, Pages: 1 << 24, Context: 16},
		"lower --gpu-memory-utilization")

	s := nn.Root()
	table := s.Param("table", graph.Replicated, 8, 8)
	x := s.Embed(table, false)
	selected := s.GatherOutputRows(x)
	s.Add(x, x)
	s.Sample(s.Linear(selected, table, nil))
	refused(s.Program, limits, "work on every row after GatherOutputRows")
}

// With no kernel running, a step's time is the host's: scheduling, tables, driver calls and results.
func BenchmarkHostStep(b *testing.B) {
	const requests, prompt = 256, 1024
	cudatest.Emulate(b)
	b.Setenv("EMULATOR_STUB", "1")
	p := conformance.Shape{Vocab: 1000, Hidden: 64, MLP: 64, Heads: 32, KVHeads: 8, Dim: 16, Rotary: 8}.Program()
	limits := backend.Limits{Rows: 4096, Outputs: requests, Slots: requests,
		Pages: requests * 2 * prompt / graph.PageTokens, Context: 2 * prompt}
	e, err := open(b).Compile(p, limits, cuda.Options{Shuffle: rand.New(rand.NewPCG(1, 1))})
	must(b, err)
	timed := &stepTimer{Executor: e, full: requests}
	running := enginetest.Start(b, timed,
		engine.Config{Program: p, Limits: limits, MaxLen: limits.Context, PrefixCaching: true})
	rng := rand.New(rand.NewPCG(1, 1))
	for b.Loop() {
		all := make([]engine.Request, requests)
		for i := range all {
			all[i] = engine.Request{MaxTokens: prompt, Sampling: sample.Params{Temperature: 0.6}}
			for range prompt {
				all[i].Prompt = append(all[i].Prompt, rng.Int32N(1000))
			}
		}
		enginetest.Generate(b, running, all...)
	}
	slices.Sort(timed.gaps)
	b.ReportMetric(timed.gaps[len(timed.gaps)/2], "median-µs/step")
	b.ReportMetric(timed.gaps[len(timed.gaps)*99/100], "p99-µs/step")
}

// A stepTimer notes the time from one step that decodes every request to the next.
type stepTimer struct {
	backend.Executor
	full int
	last time.Time
	gaps []float64
}

func (s *stepTimer) Submit(b *graph.Batch, masks backend.MaskSource) {
	now := time.Now()
	if len(b.Seqs) < s.full {
		now = time.Time{}
	} else if !s.last.IsZero() {
		s.gaps = append(s.gaps, now.Sub(s.last).Seconds()*1e6)
	}
	s.last = now
	s.Executor.Submit(b, masks)
}

// Wait supplies the tokens that no kernel has.
func (s *stepTimer) Wait(result *graph.BatchResult) error {
	err := s.Executor.Wait(result)
	for _, seq := range result.Seqs {
		for i := range seq.Accepted {
			seq.Accepted[i].Token = 1
		}
	}
	return err
}
