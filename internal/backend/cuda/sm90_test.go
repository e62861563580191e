package cuda

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
	"lathe/internal/testenv"
)

// A layerCase is one layer, whose inputs are embeddings, and the steps to run on it.
type layerCase struct {
	name   string
	record func(s nn.Scope, input func(width int) *graph.Value) *graph.Value
	cache  arith.DType
	// Each sequence has the given history, and then the given rows in the step that is compared.
	histories, rows []int
	long            bool
	// step, if set, runs the batch in place of Submit and Wait.
	step func(*Executor, *graph.Batch)
	// oneStep saves time by trying only one layout of the tiles.
	oneStep bool
}

const layerVocab = 211

func (c layerCase) program() (*graph.Program, *graph.Value) {
	s := nn.Root()
	var tables []*graph.Weight
	input := func(width int) *graph.Value {
		tables = append(tables, s.Param(fmt.Sprint("input", len(tables)), graph.Replicated, layerVocab, width))
		return s.Embed(tables[len(tables)-1], false)
	}
	out := c.record(s, input)
	s.Sample(s.GatherOutputRows(input(layerVocab)))
	s.Randomize(arith.BF16)
	rng := rand.New(rand.NewPCG(1, 1))
	for _, table := range tables { // random weights are so small that every softmax would be flat
		numbers := make([]float32, table.Len())
		for i := range numbers {
			numbers[i] = float32(rng.NormFloat64())
		}
		table.SetFloats(numbers)
	}
	for _, w := range s.Weights {
		if _, described, ok := strings.Cut(w.Name, schemeMark); ok {
			var scheme quant.Scheme
			_ = json.Unmarshal([]byte(described), &scheme) // schemeName wrote it
			w.RandomizeQuantized(scheme)
		}
	}
	return s.Program, out
}

// run returns the bits of the layer's output, and the source files that the tuner chose.
func (c layerCase) run(t *testing.T) (bits []uint32, files []string) {
	program, out := c.program()
	limits := backend.Limits{Outputs: 1, Slots: len(c.rows), Cache: c.cache}
	var seqs []graph.Seq
	rng := rand.New(rand.NewPCG(1, 1))
	for slot, rows := range c.rows {
		seq := graph.Seq{Slot: slot, Rows: rows}
		if c.histories != nil {
			seq.Open.Computed = c.histories[slot]
		}
		seq.Open.Limit = seq.Open.Computed + rows
		for i := range seq.Open.Limit {
			seq.Open.Tokens = append(seq.Open.Tokens, rng.Int32N(layerVocab))
			if i%graph.PageTokens == 0 {
				seq.Pages = append(seq.Pages, int32(limits.Pages))
				limits.Pages++
			}
		}
		slices.Reverse(seq.Pages)
		limits.Rows += rows
		limits.Context = max(limits.Context, seq.Open.Limit)
		seqs = append(seqs, seq)
	}
	rows := limits.Rows
	limits.Rows += 3 // the bucket has spare rows

	g, err := Open()
	must(t, err)
	defer g.Close()
	e, err := g.Compile(program, limits, Options{Inspect: []*graph.Value{out}, Shuffle: rng})
	must(t, err)
	defer e.Close()
	for _, layer := range e.cache.views {
		// The histories are random, and the rest of the cache stays poisoned.
		must(t, g.load(randomKernel(layer.format)))
		for _, seq := range seqs {
			for i := 0; i < seq.Open.Computed; i += graph.PageTokens {
				page := layer.from(int(seq.Pages[i/graph.PageTokens]))
				page.width *= graph.PageTokens
				random := probeInputs[layer.format]
				random.Seed = uint64(page.offset)
				randomize(e.queue, page, 1, random)
			}
		}
	}
	for i := range seqs {
		if e.windowTables > 0 {
			seqs[i].WindowPages = seqs[i].Pages
		}
	}
	steps := 1
	if len(c.rows) > 2 && !c.oneStep {
		steps = 3 // each deals the sequences' spans out to the kernels in another way
	}
	for range steps {
		if c.step != nil {
			c.step(e, &graph.Batch{Seqs: seqs})
		} else {
			e.Submit(&graph.Batch{Seqs: seqs}, nil)
			must(t, e.Wait(new(graph.BatchResult)))
		}
		results, err := e.Inspect(out, rows)
		must(t, err)
		for _, number := range slices.Concat(results...) {
			if c.step == nil && math.IsNaN(float64(number)) { // a planted bug may give NaN
				t.Fatal("a result is NaN")
			}
			bits = append(bits, math.Float32bits(number))
		}
	}
	return bits, chosenFiles(e)
}

// compareWithTwin runs the layer with only the twins, and then with each of some kernels as the only candidate.
func compareWithTwin[C any](t *testing.T, c layerCase, list *[]C) {
	if c.long && !testenv.Long() {
		t.Skip("this is a long test")
	}
	cudatest.Emulate(t)
	all := *list
	setList(t, list)
	want, _ := c.run(t)
	compared := 0
	for _, k := range all {
		if !strings.HasPrefix(fmt.Sprint(k), "wgmma") {
			continue
		}
		*list = []C{k}
		if !c.offersWGMMA(t) {
			continue
		}
		got, files := c.run(t)
		if !slices.ContainsFunc(files, func(file string) bool { return strings.HasSuffix(file, "_sm90") }) {
			t.Fatalf("%v was not chosen", k)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%v does not give its twin's bits", k)
		}
		compared++
	}
	if compared == 0 {
		t.Error("no wgmma kernel takes this layer")
	}
}

func (c layerCase) offersWGMMA(t *testing.T) bool {
	program, _ := c.program()
	limits := backend.Limits{Rows: 3, Outputs: 1, Slots: 1, Pages: 1, Cache: c.cache}
	for _, rows := range c.rows {
		limits.Rows += rows
	}
	p, err := newPlan(h200, program, limits, Options{})
	must(t, err)
	return strings.Contains(fmt.Sprint(p.specs), "_sm90")
}

const schemeMark = " in the scheme "

// schemeName tells layerCase.program to store a weight in a scheme, unless that is zero.
func schemeName(scheme quant.Scheme, role string) string {
	if !scheme.Quantized() {
		return role
	}
	described, _ := json.Marshal(scheme)
	return role + schemeMark + string(described)
}

// weightName is schemeName for FP8 with a block of scales, unless the block is zero.
func weightName(block quant.Block, role string) string {
	if block == (quant.Block{}) {
		return role
	}
	return schemeName(quant.BlockFP8(block), role)
}

// expertsCase has tiles that are full, partly full and several to an expert, and outputs that fill no tile.
func expertsCase(name string, scheme quant.Scheme, long bool) layerCase {
	return layerCase{name: name, rows: []int{250}, long: long,
		record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
			const experts, hidden, width = 3, 320, 192
			x := s.Scale(input(hidden), 1000) // so that some gates pass the limit, and some do not
			router := s.TopKRouter(graph.TopKRouter{In: input(experts), TopK: 2, Scale: 1})
			multiply := func(role string, x *graph.Value, outputs, inputs int) *graph.Value {
				w := s.Param(schemeName(scheme, role), graph.Replicated, experts, outputs, inputs)
				return s.GroupedLinear(x, w, router)
			}
			activated := s.SwiGLU(multiply("gate", x, width, hidden), multiply("up", x, width, hidden), 5)
			return multiply("down", activated, hidden-7, width)
		}}
}

// biasedExpertsCase is expertsCase with gpt-oss's biases and SwiGLU.
func biasedExpertsCase(name string, scheme quant.Scheme, hidden, width int) layerCase {
	return layerCase{name: name, rows: []int{250}, long: true,
		record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
			const experts = 3
			x := s.Scale(input(hidden), 1000)
			router := s.TopKRouter(graph.TopKRouter{In: input(experts), TopK: 2, Scale: 1})
			multiply := func(role string, x *graph.Value, outputs, inputs int) *graph.Value {
				w := s.Param(schemeName(scheme, role), graph.Replicated, experts, outputs, inputs)
				bias := s.Param(role+" bias", graph.Replicated, experts*outputs)
				bias.Groups = experts
				return s.GroupedLinearWithBias(x, w, bias, router)
			}
			gate, up := multiply("gate", x, width, hidden), multiply("up", x, width, hidden)
			return multiply("down", s.SwiGLUWithAlpha(gate, up, 5, 1.702), hidden-7, width)
		}}
}

func TestTheWGMMAGroupedGEMMGivesItsTwinsBits(t *testing.T) {
	for _, c := range []layerCase{
		expertsCase("FP8 experts", quant.BlockFP8(quant.Block{Outputs: 128, Inputs: 128}), false),
		expertsCase("BF16 experts", quant.Scheme{}, false),
		expertsCase("FP8 experts with a scale for each row", quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 64}), true),
		biasedExpertsCase("MXFP4 experts with biases", quant.MXFP4, 320, 192),
		biasedExpertsCase("MXFP4 experts with biases and odd numbers of blocks", quant.MXFP4, 288, 224),
		biasedExpertsCase("BF16 experts with biases", quant.Scheme{}, 320, 192),
		{name: "experts with GeGLU", rows: []int{250}, long: true,
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				const experts, hidden, width = 3, 320, 192
				x := s.Scale(input(hidden), 100)
				router := s.TopKRouter(graph.TopKRouter{In: input(experts), TopK: 2, Scale: 1})
				gate := s.Param(schemeName(quant.Scheme{}, "gate"), graph.Replicated, experts, width, hidden)
				up := s.Param(schemeName(quant.Scheme{}, "up"), graph.Replicated, experts, width, hidden)
				return s.GeGLU(s.GroupedLinear(x, gate, router), s.GroupedLinear(x, up, router))
			}},
		{name: "a matrix for each head", rows: []int{170},
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				w := s.Param(weightName(quant.Block{Outputs: 64, Inputs: 64}, "keys"), graph.Replicated, 2, 72, 192)
				return s.GroupedLinear(input(2*192), w, nil)
			}},
		{name: "two Linears in one launch, with a bias", rows: []int{170}, long: true,
			record: func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
				x := input(128)
				linear := func(role string, outputs int) *graph.Value {
					name := weightName(quant.Block{Outputs: 128, Inputs: 128}, role)
					w := s.Param(name, graph.Replicated, outputs, 128)
					return s.Linear(x, w, s.Param(role+" bias", graph.Replicated, outputs))
				}
				return s.Concat(linear("q", 300), linear("k", 20), 1)
			}},
	} {
		t.Run(c.name, func(t *testing.T) { compareWithTwin(t, c, &groupedGEMMKernels) })
	}
}

func attentionLayerOf(spec graph.AttentionSpec) func(nn.Scope, func(int) *graph.Value) *graph.Value {
	return func(s nn.Scope, input func(int) *graph.Value) *graph.Value {
		spec := spec
		spec.Scale = 0.3
		if !spec.Latent {
			spec.ValueDim = spec.HeadDim
			width := spec.KVHeads * spec.HeadDim
			var sinks *graph.Weight
			if spec.HasSinks {
				sinks = s.Param("sinks", graph.Replicated, spec.Heads)
			}
			return s.AttentionWithSinks(spec, input(spec.Heads*spec.HeadDim), input(width), input(width), nil, sinks)
		}
		var indexer *graph.SparseIndexer
		if spec.Sparse {
			indexer = s.SparseIndexer(input(16), input(16), nil, graph.SpanTokens+40, 1)
		}
		rope := &graph.Rope{HeadDim: spec.HeadDim - spec.ValueDim, Freqs: []float64{1, 0.3, 0.1}, Interleaved: true}
		q := s.Concat(input(spec.Heads*spec.ValueDim), s.Rotary(input(spec.Heads*rope.HeadDim), rope), spec.Heads)
		return s.Attention(spec, q, input(spec.HeadDim), nil, indexer)
	}
}

func TestWGMMAAttentionGivesItsTwinsBits(t *testing.T) {
	type spec = graph.AttentionSpec
	// The histories are whole pages. The options' Shuffle splits some contexts into partials.
	// Two sequences start a span after their first tile, which therefore has no keys in that span.
	histories, rows := []int{0, 464, 528, 464}, []int{45, 53, 31, 50}
	for _, c := range []layerCase{
		{name: "heads of 128", record: attentionLayerOf(spec{Heads: 6, KVHeads: 2, HeadDim: 128}),
			histories: histories, rows: rows},
		{name: "heads of 256", record: attentionLayerOf(spec{Heads: 3, KVHeads: 1, HeadDim: 256}),
			histories: histories, rows: rows},
		{name: "a window and an FP8 cache", cache: arith.FP8, histories: histories, rows: rows,
			record: attentionLayerOf(spec{Heads: 3, KVHeads: 1, HeadDim: 64, Window: 300})},
		{name: "sinks", histories: histories, rows: rows, long: true,
			record: attentionLayerOf(spec{Heads: 6, KVHeads: 2, HeadDim: 64, Window: 128, HasSinks: true})},
		{name: "long spans", record: attentionLayerOf(spec{Heads: 3, KVHeads: 1, HeadDim: 192}),
			histories: []int{9200, 9200}, rows: []int{40, 30}, long: true},
		{name: "sparse MLA", histories: []int{0, 400}, rows: []int{59, 7},
			record: attentionLayerOf(spec{Heads: 40, KVHeads: 1, HeadDim: 576, ValueDim: 512, Latent: true,
				Sparse: true})},
		{name: "dense MLA", histories: histories, rows: rows, long: true,
			record: attentionLayerOf(spec{Heads: 5, KVHeads: 1, HeadDim: 192, ValueDim: 128, Latent: true})},
	} {
		t.Run(c.name, func(t *testing.T) { compareWithTwin(t, c, &attentionKernels) })
	}
}
