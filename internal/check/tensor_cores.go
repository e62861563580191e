package check

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
)

// The tensor-cores checks run one kernel alone, at a released model's widths, and compare its output with float64
// arithmetic on the same rounded inputs. The allowed error is then only that of the kernel's own sums, so a mistake
// exceeds it many times over.

// A probe is a program whose kernel takes its operands straight from embedding tables.
type probe struct {
	nn.Scope
	rng *rand.Rand
	// tables has each input's numbers, [token][column].
	tables map[*graph.Value][][]float64
	// Once the probe has run, these have the inspected values, and each row's context up to and including that row.
	results  map[*graph.Value][][]float32
	contexts [][]int32
}

// A probe has this many distinct tokens. Keys depend only on the token, so their pages can stand anywhere in a context.
const (
	probePages  = 6
	probeTokens = probePages * graph.PageTokens
)

func newProbe() *probe {
	return &probe{Scope: nn.Root(), rng: rand.New(rand.NewPCG(1, 1)), tables: map[*graph.Value][][]float64{},
		results: map[*graph.Value][][]float32{}}
}

// input returns a value of normally distributed BF16 numbers.
func (p *probe) input(width int, deviation float64) *graph.Value {
	table := p.Param(fmt.Sprint("input", len(p.tables)), graph.Replicated, probeTokens, width)
	numbers := make([]float32, table.Len())
	rows := make([][]float64, probeTokens)
	for i := range numbers {
		numbers[i] = arith.NearestBF16(float32(deviation * p.rng.NormFloat64()))
		rows[i/width] = append(rows[i/width], float64(numbers[i]))
	}
	table.SetFloats(numbers)
	v := p.Embed(table, false)
	p.tables[v] = rows
	return v
}

// vector returns a weight of normally distributed numbers, and those numbers.
func (p *probe) vector(length int, mean, deviation float64) (*graph.Weight, []float32) {
	w := p.Param("vector", graph.Replicated, length)
	numbers := make([]float32, length)
	for i := range numbers {
		numbers[i] = float32(mean + deviation*p.rng.NormFloat64())
	}
	w.SetFloats(numbers)
	return w, numbers
}

// operand returns an input for one of the rows that ran.
func (p *probe) operand(v *graph.Value, row int) []float64 {
	context := p.contexts[row]
	return p.tables[v][context[len(context)-1]]
}

// A probeSeq has some new rows after a cached history. The first `shared` tokens of that history are those of the
// step's first sequence. Both lengths are whole pages.
type probeSeq struct{ history, shared, rows int }

// plan ends the program, and returns a step of some sequences.
func (p *probe) plan(seqs []probeSeq) (*graph.Batch, backend.Limits) {
	p.Sample(p.GatherOutputRows(p.input(probeTokens, 1)))
	batch := &graph.Batch{}
	limits := backend.Limits{Rows: probeTokens, Outputs: 1, SpecRows: 8, Slots: len(seqs), Pages: probePages,
		Context: probeTokens + 1}
	for slot, s := range seqs {
		seq := graph.Seq{Slot: slot, Rows: s.rows}
		if s.shared > 0 {
			seq.Pages = append(seq.Pages, batch.Seqs[0].Pages[:s.shared/graph.PageTokens]...)
		}
		// Long runs of one page make the spans differ, so that a span that is lost or repeated shows.
		for page := p.rng.Int32N(probePages); len(seq.Pages)*graph.PageTokens < s.history; {
			seq.Pages = append(seq.Pages, page)
			if p.rng.IntN(8) == 0 {
				page = p.rng.Int32N(probePages)
			}
		}
		var tokens []int32
		for i := range s.history {
			tokens = append(tokens, seq.Pages[i/graph.PageTokens]*graph.PageTokens+int32(i%graph.PageTokens))
		}
		for r := range s.rows {
			if r%graph.PageTokens == 0 {
				seq.Pages = append(seq.Pages, int32(limits.Pages))
				limits.Pages++
			}
			tokens = append(tokens, p.rng.Int32N(probeTokens))
			p.contexts = append(p.contexts, tokens)
		}
		seq.Open = graph.Open{Tokens: tokens, Computed: s.history, Limit: len(tokens)}
		limits.Context = max(limits.Context, len(tokens)+1)
		batch.Seqs = append(batch.Seqs, seq)
	}
	return batch, limits
}

// compile returns an executor whose first pages, if the probe has a KV cache, hold every token.
func (p *probe) compile(g *cuda.GPU, limits backend.Limits, inspected ...*graph.Value) (*cuda.Executor, error) {
	e, err := g.Compile(p.Program, limits, cuda.Options{Inspect: inspected, Shuffle: p.rng})
	if err != nil {
		return nil, err
	}
	if e.Plain() {
		err = errors.New("this GPU has too little shared memory to run the kernel")
	} else if len(p.States) > 0 {
		err = runStep(e, fillPages())
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func runStep(e *cuda.Executor, b *graph.Batch) error {
	e.Submit(b, nil)
	return e.Wait(new(graph.BatchResult))
}

// run computes one step, and reads the inspected values.
func (p *probe) run(g *cuda.GPU, seqs []probeSeq, inspected ...*graph.Value) error {
	batch, limits := p.plan(seqs)
	e, err := p.compile(g, limits, inspected...)
	if err != nil {
		return err
	}
	defer e.Close()
	if err := runStep(e, batch); err != nil {
		return err
	}
	for _, v := range inspected {
		if p.results[v], err = e.Inspect(v, len(p.contexts)); err != nil {
			return err
		}
	}
	return nil
}

// fillPages returns a step that puts every token's keys and values into the first pages.
func fillPages() *graph.Batch {
	seq := graph.Seq{Rows: probeTokens, Open: graph.Open{Limit: probeTokens}}
	for token := range int32(probeTokens) {
		seq.Open.Tokens = append(seq.Open.Tokens, token)
	}
	seq.Pages = seq.Open.Tokens[:probePages]
	return &graph.Batch{Seqs: []graph.Seq{seq}}
}

// An exact result comes with the error that a correct kernel may have.
type exact struct{ value, allowed float64 }

// A verdict keeps the worst error, as a multiple of the allowed one.
type verdict struct {
	worst float64
	where string
}

func (v *verdict) compare(got float64, want exact, row, column int) {
	ratio := math.Abs(got-want.value) / max(want.allowed, math.SmallestNonzeroFloat32)
	if math.IsNaN(ratio) {
		ratio = math.Inf(1)
	}
	if ratio > v.worst {
		v.worst = ratio
		v.where = fmt.Sprintf("row %d, column %d is %.6g, and should be %.6g", row, column, got, want.value)
	}
}

func (v *verdict) compareRow(got []float32, want []exact, row int) {
	for column := range want {
		v.compare(float64(got[column]), want[column], row, column)
	}
}

// A probeCase records a probe, runs it and judges the results.
type probeCase interface {
	judge(g *cuda.GPU, p *probe, v *verdict) error
}

var tensorCoreCases = []struct {
	name string
	probeCase
}{
	{"fp8-matmul", matmulCase{1, 2048, 6144, squareFP8(128)}},   // GLM-5.3's q_a_proj
	{"fp8-heads", matmulCase{8, 512, 192, squareFP8(64)}},       // its absorbed keys, at -tp 8
	{"int4-matmul", matmulCase{1, 1024, 5120, quant.DraftInt4}}, // a draft of Qwen3.8-27B's k_proj
	{"fp8-experts", expertsCase{6144, 256, squareFP8(128)}},     // GLM-5.3 at -tp 8
	{"experts", expertsCase{hidden: 2048, width: 512}},          // Qwen3.6-35B-A3B
	// Qwen3.6-35B-A3B's experts at -tp 4 and -tp 8, and its k_proj at -tp 2.
	{"nvfp4-experts", expertsCase{2048, 128, quant.NVFP4(quant.GlobalFactor)}},
	{"int4-experts", expertsCase{2048, 64, quant.Integers(quant.UInt4, 32, arith.BF16, false)}},
	{"nvfp4-divisor-matmul", matmulCase{1, 256, 2048, quant.NVFP4(quant.GlobalDivisor)}},
	{"awq-matmul", matmulCase{1, 256, 2048, quant.Integers(quant.UInt4, 128, arith.F16, true)}},
	{"int8-matmul", matmulCase{1, 256, 2048, quant.Integers(quant.UInt8, 2048, arith.BF16, true)}},
	{"fp8-row-matmul", matmulCase{1, 256, 2048, quant.BlockFP8(quant.Block{Outputs: 1, Inputs: 2048})}},
	{"mxfp4-matmul", matmulCase{1, 256, 2880, quant.MXFP4}},             // gpt-oss's width
	{"attention", attentionCase{heads: 32, kvHeads: 8, dim: 128}},       // Qwen3-8B
	{"wide-attention", attentionCase{heads: 24, kvHeads: 4, dim: 256}},  // Qwen3.8-27B
	{"geglu-experts", geGLUExpertsCase{hidden: 2816, width: 352}},       // Gemma 4 26B-A4B at -tp 2
	{"widest-attention", attentionCase{heads: 8, kvHeads: 1, dim: 512}}, // Gemma 4 26B-A4B at -tp 2
	{"mxfp4-biased-experts", biasedExpertsCase{2880, 192, quant.MXFP4}},
	{"attention-sinks", attentionCase{heads: 16, kvHeads: 2, dim: 64, sinks: true}}, // gpt-oss at -tp 4
	{"sparse-attention", attentionCase{heads: 24, kvHeads: 2, dim: 256, indexer: qwenIndexer}},
	{"sparse-mla", attentionCase{heads: 64, kvHeads: 1, dim: 576, latentDim: 512, indexer: glmIndexer}},
	{"indexer", glmIndexer},
	{"pooled-indexer", qwenIndexer},
}

func squareFP8(side int) quant.Scheme {
	return quant.BlockFP8(quant.Block{Outputs: side, Inputs: side})
}

// The indexers of GLM-5.3 and Qwen3.8-Flash-Next.
var (
	glmIndexer  = indexerCase{heads: 32, pool: 1, weighted: true}
	qwenIndexer = indexerCase{heads: 4, pool: 4}
)

func tensorCoreChecks() (checks []Check) {
	for _, c := range tensorCoreCases {
		checks = append(checks, judged("tensor-cores/"+c.name, c.probeCase))
	}
	return checks
}

func judged(name string, c probeCase) Check {
	return Check{name, func(g *cuda.GPU, r *Result) error {
		var v verdict
		if err := c.judge(g, newProbe(), &v); err != nil {
			return err
		}
		if v.worst > 1 {
			return fmt.Errorf("%s; that is %.1f times the allowed error", v.where, v.worst)
		}
		r.Note = fmt.Sprintf("the largest error is %.2f of the allowed one", v.worst)
		return nil
	}}
}

// sumError bounds a tensor core's error as a share of the sum of its terms' magnitudes. It truncates after every 16
// products, but terms of either sign keep the running sum far below that total.
const sumError = 4e-6

func dot(a, b []float64) (sum exact) {
	for i, x := range a {
		term := x * b[i]
		sum.value += term
		sum.allowed += math.Abs(term)
	}
	sum.allowed *= sumError
	return sum
}
