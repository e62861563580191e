package check

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/parallel"
	"lathe/internal/quant"
)

// The kernels/prefill checks time single layers at the sizes for which prefill has targets. tools/torch_prefill.py
// reads their shapes from the report, and times cuBLAS and PyTorch's attention on the same ones.

// Layer is the shape of a timed layer. It is an MLP if it has a Width, and otherwise attention.
type Layer struct {
	Rows   int `json:"rows"`
	Hidden int `json:"hidden"`
	// An MLP with Experts is an MoE layer.
	Width   int  `json:"width,omitempty"`
	Experts int  `json:"experts,omitempty"`
	TopK    int  `json:"top_k,omitempty"`
	FP8     bool `json:"fp8,omitempty"`
	// Context includes the rows. Attention with a LatentDim is MLA, in which a row attends to Selected tokens.
	Context   int `json:"context,omitempty"`
	Heads     int `json:"heads,omitempty"`
	KVHeads   int `json:"kv_heads,omitempty"`
	HeadDim   int `json:"head_dim,omitempty"`
	LatentDim int `json:"latent_dim,omitempty"`
	Selected  int `json:"selected,omitempty"`
}

var glmAttention = Layer{Rows: 4096, Hidden: 1024, Context: 32768, Heads: 64, HeadDim: 576, LatentDim: 512,
	Selected: 2048}

var prefillLayers = []struct {
	name string
	Layer
}{
	{"dense BF16", Layer{Rows: 4096, Hidden: 5120, Width: 17408}}, // Qwen3.8-27B
	{"dense FP8", Layer{Rows: 4096, Hidden: 5120, Width: 17408, FP8: true}},
	{"BF16 experts", Layer{Rows: 4096, Hidden: 2048, Width: 512, Experts: 256, TopK: 8}},           // Qwen3.6-35B-A3B
	{"FP8 experts", Layer{Rows: 4096, Hidden: 6144, Width: 256, Experts: 256, TopK: 8, FP8: true}}, // GLM-5.3 at -tp 8
	{"heads of 128", Layer{Rows: 4096, Hidden: 1024, Context: 32768, Heads: 32, KVHeads: 8, HeadDim: 128}},
	{"heads of 256", Layer{Rows: 4096, Hidden: 1024, Context: 32768, Heads: 24, KVHeads: 4, HeadDim: 256}},
	{"sparse MLA", glmAttention},
}

// tiny returns a layer of the same kind that the emulator runs in a moment.
func (l Layer) tiny() Layer {
	for size, limit := range map[*int]int{&l.Rows: 8, &l.Hidden: 16, &l.Width: 16, &l.Experts: 3, &l.TopK: 2,
		&l.Context: 16, &l.Heads: 2, &l.KVHeads: 1, &l.HeadDim: 32, &l.LatentDim: 16, &l.Selected: 8} {
		*size = min(*size, limit)
	}
	return l
}

func (l Layer) block() nn.Block {
	switch {
	case l.Experts > 0:
		return nn.MoE{Experts: l.Experts, TopK: l.TopK, Width: l.Width, RoutedScale: 1}
	case l.Width > 0:
		return nn.MLP{Width: l.Width}
	case l.LatentDim == 0:
		return nn.Attention{Heads: l.Heads, KVHeads: l.KVHeads, HeadDim: l.HeadDim}
	}
	rope := &graph.Rope{HeadDim: l.HeadDim - l.LatentDim, Interleaved: true}
	rope.Freqs = slices.Repeat([]float64{0.01}, rope.HeadDim/2)
	return &nn.MLA{Heads: l.Heads, QLoRARank: 16, KVLoRARank: l.LatentDim, NopeDim: 16, ValueDim: 16, Rope: rope,
		Norm: nn.Norm{Eps: 1e-6}, Indexer: &nn.TokenIndexer{Heads: 8, Dim: 16, Tokens: l.Selected}}
}

// program has enough tokens that a step's rows differ, so that the router spreads them evenly.
func (l Layer) program() *graph.Program {
	s := nn.Root()
	vocabulary := nn.Vocabulary{Size: 4 * l.Rows, Hidden: l.Hidden, Tied: true}
	x := nn.Norm{Eps: 1e-12}.Of(s, vocabulary.Embed(s))
	before := len(s.Weights)
	x = l.block().Forward(s, x)
	own := s.Weights[before:]
	vocabulary.Sample(s, s.GatherOutputRows(x))
	s.Randomize(arith.BF16)
	for _, w := range own {
		isRouter := l.Experts > 0 && len(w.Shape) == 2
		if l.FP8 && !isRouter {
			w.RandomizeQuantized(quant.BlockFP8(quant.Block{Outputs: 128, Inputs: 128}))
		}
	}
	return s.Program
}

func (l Layer) limits() backend.Limits {
	tokens := max(l.Context, l.Rows)
	return backend.Limits{Rows: l.Rows, Outputs: 1, Slots: 1, Pages: tokens/graph.PageTokens + 1, Context: tokens + 1}
}

// prefillHistory computes all of the context but the last rows, and returns the step for those.
func (l Layer) prefillHistory(e backend.Executor, program *graph.Program) (*graph.Batch, error) {
	limits := l.limits()
	tokens := randomTokens(rand.New(rand.NewPCG(1, 1)), program, limits.Context-1)
	pages := make([]int32, limits.Pages)
	for i := range pages {
		pages[i] = int32(i)
	}
	step := func(from, to int) *graph.Batch {
		return &graph.Batch{Seqs: []graph.Seq{{Rows: to - from, Pages: pages[:to/graph.PageTokens+1],
			Open: graph.Open{Tokens: tokens[:to], Computed: from, Prompt: to, Limit: to + 1}}}}
	}
	history := len(tokens) - l.Rows
	for from := 0; from < history; from += l.Rows {
		e.Submit(step(from, min(from+l.Rows, history)), nil)
		if err := e.Wait(new(graph.BatchResult)); err != nil {
			return nil, err
		}
	}
	return step(history, len(tokens)), nil
}

// timed reports whether a kernel is the layer's own, rather than a projection, router or norm around it.
func (l Layer) timed(t cuda.Timing) bool {
	if l.Width == 0 {
		return t.Kind == backend.AttentionKind(l.HeadDim, l.Selected > 0)
	}
	return t.Kind == backend.MatmulKind(l.FP8, l.Experts > 0) || l.Experts > 0 && t.Name == "weighted_sum"
}

func timePrefill(g *cuda.GPU, quick bool, r *Result) error {
	readBytes := heavy.readBytes
	if quick {
		readBytes = light.readBytes
	}
	bandwidth, err := g.ReadBandwidth(readBytes)
	if err != nil {
		return err
	}
	r.Model = "single layers"
	r.ReadGBPerSecond = bandwidth / 1e9
	for _, c := range prefillLayers {
		if quick {
			c.Layer = c.tiny()
		}
		timings, err := c.profile(g)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		step := newStep(c.name, c.Rows, timings, bandwidth)
		step.Layer = &c.Layer
		r.Steps = append(r.Steps, step)
	}
	return nil
}

func (l Layer) profile(g *cuda.GPU) ([]cuda.Timing, error) {
	program := l.program()
	e, err := g.Compile(program, l.limits(), cuda.Options{})
	if err != nil {
		return nil, err
	}
	defer e.Close()
	batch, err := l.prefillHistory(e, program)
	if err != nil {
		return nil, err
	}
	timings, err := e.Profile(batch)
	return slices.DeleteFunc(timings, func(t cuda.Timing) bool { return !l.timed(t) }), err
}

// timeKeyGather times the exchanges of one layer of GLM-5.3 whose cache is sharded, for a prefill on 100,000 tokens.
func timeKeyGather(first *cuda.GPU, quick bool, r *Result) error {
	layout := widestLayout(first)
	if layout.Ranks == 1 {
		r.Note = "nothing was timed: there is one GPU"
		return nil
	}
	l := glmAttention
	l.Context = 100_000
	var options cuda.Options
	if quick {
		l = l.tiny()
		l.Heads = layout.Ranks
		options.Shuffle = rand.New(rand.NewPCG(1, 1)) // so few rows would otherwise never gather keys
	}
	program := l.program()
	programs, err := parallel.Split(program, layout)
	if err != nil {
		return err
	}
	gpus, err := cuda.OpenRanks(0, layout.Ranks)
	if err != nil {
		return err
	}
	defer gpus.Close()
	e, err := gpus.Compile(programs, l.limits(), options, stepTimeout)
	if err != nil {
		return err
	}
	defer e.Close()
	batch, err := l.prefillHistory(e, program)
	if err != nil {
		return err
	}

	// A rank's time includes its waits for the others, so the shortest is the exchanges' own.
	const runs = 5
	var times []time.Duration
	for range runs {
		took, errs := make([]time.Duration, layout.Ranks), make([]error, layout.Ranks)
		var ranks sync.WaitGroup
		for n, rank := range gpus.Executors {
			ranks.Go(func() { took[n], errs[n] = rank.TimeKeyGather(batch) })
		}
		ranks.Wait()
		if err := errors.Join(errs...); err != nil {
			return err
		}
		times = append(times, slices.DeleteFunc(took, func(d time.Duration) bool { return d == 0 })...)
	}
	if len(times) == 0 {
		return errors.New("no step gathered keys")
	}
	r.Note = fmt.Sprintf("A layer's exchanges, with its indexer's, take %.2f ms for %d rows on %d tokens and %d GPUs",
		slices.Min(times).Seconds()*1e3, l.Rows, l.Context, layout.Ranks)
	return nil
}
