package conformance

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/sample"
)

// FarCase is one row at index 1,048,575, compared with a reference in float64. Only the first and the last page of its
// context are computed. Every entry of the page table between them is the same page of zeros.
type FarCase struct {
	Sparse bool
	Cache  arith.DType
	// Pages is the size of the KV cache. The case uses its last three pages.
	Pages int
}

const (
	farTokens   = 1 << 20
	farDim      = 16
	farSelected = 8
	// farScale lets the best few tokens outweigh a million zeros.
	farScale = 2
)

// A farModel is one attention head whose keys and values are the embeddings.
type farModel struct {
	FarCase
	freqs   []float64
	query   []float32 // the query projection
	logits  []float32 // the LM head
	rows    [2 * graph.PageTokens][]float32
	program *graph.Program
}

func newFarModel(c FarCase) *farModel {
	m := &farModel{FarCase: c}
	s := nn.Root()
	rng := newRand(2)
	for j := range farDim / 2 {
		m.freqs = append(m.freqs, math.Pow(0.61, float64(j)+0.5))
	}
	table := s.Param("table", graph.Replicated, sample.UsualTopLogprobs, farDim)
	matrix := s.Param("query", graph.Replicated, farDim, farDim)
	x := s.Embed(table, false)
	rope := &graph.Rope{HeadDim: farDim, Freqs: m.freqs}
	q := s.Linear(x, matrix, nil)
	var indexer *graph.SparseIndexer
	if c.Sparse {
		indexer = s.SparseIndexer(s.Rotary(q, rope), s.Rotary(x, rope), nil, farSelected, 1)
	}
	spec := graph.AttentionSpec{Heads: 1, KVHeads: 1, HeadDim: farDim, ValueDim: farDim, Scale: farScale,
		Sparse: c.Sparse}
	mixed := s.Attention(spec, s.Rotary(q, rope), s.Rotary(x, rope), x, indexer)
	s.Sample(s.Linear(s.GatherOutputRows(mixed), table, nil))
	s.Randomize(arith.F32)
	m.query, _ = matrix.Floats() // random weights cannot fail
	m.logits, _ = table.Floats()
	for i := range m.rows {
		for range farDim {
			m.rows[i] = append(m.rows[i], float32(4*rng.NormFloat64()))
		}
	}
	m.program = s.Program
	return m
}

// want returns the row's log-probabilities, largest first. angle computes a RoPE angle.
func (m *farModel) want(angle func(position int, freq float64) float64) []float64 {
	rotate := func(x []float64, position int) []float64 {
		out := make([]float64, farDim)
		for j, freq := range m.freqs {
			sin, cos := math.Sincos(angle(position, freq))
			out[j], out[j+farDim/2] = x[j]*cos-x[j+farDim/2]*sin, x[j+farDim/2]*cos+x[j]*sin
		}
		return out
	}
	type token struct {
		score float64
		value []float64
	}
	var tokens []token
	query := rotate(matVec(m.query, widened(m.rows[len(m.rows)-1])), farTokens-1)
	for i, row := range m.rows {
		key := rotate(widened(row), i+i/graph.PageTokens*(farTokens-len(m.rows)))
		score := 0.
		for d := range key {
			score += key[d] * query[d]
		}
		tokens = append(tokens, token{score, widened(row)})
	}
	total := float64(farTokens - len(tokens))
	mixed := make([]float64, farDim)
	slices.SortFunc(tokens, func(a, b token) int { return cmp.Compare(b.score, a.score) })
	if m.Sparse {
		total = 0
		tokens = tokens[:farSelected]
	}
	for _, t := range tokens {
		total += math.Exp(farScale * t.score)
	}
	for _, t := range tokens {
		for d, v := range t.value {
			mixed[d] += v * math.Exp(farScale*t.score) / total
		}
	}

	logits := matVec(m.logits, mixed)
	sum := 0.
	for _, logit := range logits {
		sum += math.Exp(logit)
	}
	for i := range logits {
		logits[i] -= math.Log(sum)
	}
	slices.SortFunc(logits, func(a, b float64) int { return cmp.Compare(b, a) })
	return logits
}

func widened(x []float32) (out []float64) {
	for _, v := range x {
		out = append(out, float64(v))
	}
	return out
}

func matVec(matrix []float32, x []float64) []float64 {
	out := make([]float64, len(matrix)/len(x))
	for i, w := range matrix {
		out[i/len(x)] += float64(w) * x[i%len(x)]
	}
	return out
}

// CheckFar runs a FarCase, and returns the largest error in the row's log-probabilities.
func (t Target) CheckFar(c FarCase) (off float64, err error) {
	s := &suite{}
	err = s.part(fmt.Sprintf("%+v", c), func() {
		const page = graph.PageTokens
		m := newFarModel(c)
		first := int32(c.Pages - 3)
		e, err := t.Compile(m.program, backend.Limits{Rows: 3 * page, Outputs: 1, Slots: 2, Pages: c.Pages,
			Context: farTokens + 1, Cache: c.Cache})
		must(err)
		s.open = append(s.open, e)

		// An image span moves the third page's rows to the last positions, without the context in between.
		near := graph.Seq{Rows: 3*page - 1, Pages: []int32{first, first + 1, first + 2},
			Embeddings: slices.Concat(m.rows[:page], slices.Repeat([][]float32{make([]float32, farDim)}, page),
				m.rows[page:2*page-1]),
			Open: graph.Open{Tokens: make([]int32, 3*page), Limit: 3 * page,
				Images: graph.ImageSpans{{At: 2 * page, Start: farTokens - page, Height: 1, Width: 1, Side: 1}}}}
		far := graph.Seq{Slot: 1, Rows: 1, Outputs: 1, Embeddings: m.rows[2*page-1:],
			Pages: slices.Repeat([]int32{first + 1}, farTokens/page),
			Open: graph.Open{Tokens: make([]int32, farTokens), Computed: farTokens - 1, Limit: farTokens + 1,
				Logprobs: true, TopLogprobs: sample.UsualTopLogprobs}}
		far.Pages[0], far.Pages[len(far.Pages)-1] = first, first+2
		last := &graph.Batch{Seqs: []graph.Seq{far}}
		results := (&device{Executor: e}).run([]*graph.Batch{{Seqs: []graph.Seq{near}}, last})

		exact := m.want(func(position int, freq float64) float64 { return float64(position) * freq })
		inFloat32 := m.want(func(position int,
			freq float64) float64 {
			return float64(float32(position) * float32(freq))
		})
		missed := 0.
		for i, got := range results[1].Seqs[0].Accepted[0].Top {
			off = max(off, math.Abs(float64(got.Logprob)-exact[i]))
			missed = max(missed, math.Abs(inFloat32[i]-exact[i]))
		}
		allowed := 1e-4
		if c.Cache != arith.F32 {
			allowed = 0.01
		} else if missed < 10*allowed {
			fail("angles in float32 would pass, being off by %.1e", missed)
		}
		if !(off <= allowed) {
			fail("log-probabilities are off by %.1e", off)
		}
	})
	return off, err
}
