package check

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// An attentionCase is one attention layer. It is MLA if it has a latentDim, and sparse if it has an indexer.
type attentionCase struct {
	heads, kvHeads, dim, latentDim int
	indexer                        indexerCase
	sinks                          bool
}

var (
	// A sequence with drafts reaches the long spans, a second shares its first spans, and a third is a short prefill.
	denseSeqs = []probeSeq{{history: kernel.LongSpansFrom + kernel.LongSpanTokens + 48, rows: 4},
		{history: 720, shared: 592, rows: 1}, {history: 240, rows: 35}}
	// One sequence has more tokens than an indexer selects, and the other has fewer.
	sparseSeqs = []probeSeq{{history: 3008, rows: 2}, {history: 304, rows: 1}}
)

func (c attentionCase) judge(g *cuda.GPU, p *probe, v *verdict) error {
	spec := graph.AttentionSpec{Heads: c.heads, KVHeads: c.kvHeads, HeadDim: c.dim,
		ValueDim: cmp.Or(c.latentDim, c.dim), Scale: float32(1 / math.Sqrt(float64(c.dim))),
		Latent: c.latentDim > 0, Sparse: c.indexer.heads > 0, HasSinks: c.sinks}
	q := p.input(c.heads*c.dim, 3) // as in a trained model, a few keys get most of the weight
	k := p.input(c.kvHeads*c.dim, 1)
	var values *graph.Value
	if !spec.Latent {
		values = p.input(k.Width, 1)
	}
	seqs := denseSeqs
	var indexer *graph.SparseIndexer
	var inspected []*graph.Value
	if spec.Sparse {
		seqs = sparseSeqs
		indexer = c.indexer.record(p)
		inspected = append(inspected, indexer.Out)
	}
	var sinkWeight *graph.Weight
	sinks := slices.Repeat([]float32{float32(math.Inf(-1))}, c.heads)
	if c.sinks { // these take from a little of the softmax to nearly all of it
		sinkWeight, sinks = p.vector(c.heads, 10, 3)
	}
	out := p.AttentionWithSinks(spec, q, k, values, indexer, sinkWeight)
	if err := p.run(g, seqs, append(inspected, out)...); err != nil {
		return err
	}

	for row, context := range p.contexts {
		var counts [probeTokens]float64
		if spec.Sparse { // the GPU's own selection, so that only attention is judged
			for _, index := range p.results[indexer.Out][row][:indexer.Count(len(context)-1)] {
				counts[context[int(index)]]++
			}
		} else {
			for _, token := range context {
				counts[token]++
			}
		}
		var want []exact
		for head := range c.heads {
			query := p.operand(q, row)[head*c.dim:][:c.dim]
			result := attend(spec, query, p.tables[k], p.tables[cmp.Or(values, k)], head, counts[:], sinks[head])
			want = append(want, result...)
		}
		v.compareRow(p.results[out][row], want, row)
	}
	return nil
}

// attend returns one head of attention, over a context that has each token some number of times.
//
// The kernels round each softmax weight to BF16, which changes it by at most 2^-8 of itself.
func attend(spec graph.AttentionSpec, query []float64, keys, values [][]float64, head int, counts []float64,
	sink float32) []exact {
	at := head / spec.GroupSize() * spec.HeadDim
	weights := make([]float64, len(counts))
	total := math.Exp(float64(sink))
	for token, count := range counts {
		weights[token] = count * math.Exp(dot(query, keys[token][at:]).value*float64(spec.Scale))
		total += weights[token]
	}
	out := make([]exact, spec.ValueDim)
	for token, weight := range weights {
		for d := range out {
			term := weight / total * values[token][at+d]
			out[d].value += term
			out[d].allowed += math.Abs(term) * 0x1p-8
		}
	}
	for d := range out { // a kernel may also divide by the sum of the rounded weights
		out[d].allowed += math.Abs(out[d].value) * 0x1p-8
	}
	return out
}

// An indexerCase is a sparse indexer with heads of 128, which selects 2,048 tokens.
type indexerCase struct {
	heads, pool int
	weighted    bool
}

func (c indexerCase) record(p *probe) *graph.SparseIndexer {
	const dim, tokens = 128, 2048
	var weights *graph.Value
	if c.weighted {
		weights = p.input(c.heads, 1)
	}
	return p.SparseIndexer(p.input(c.heads*dim, 1), p.input(dim, 1), weights, tokens, c.pool)
}

// judge requires that no pool that was left out scores above one that was selected, beyond the scores' errors.
func (c indexerCase) judge(g *cuda.GPU, p *probe, v *verdict) error {
	op := c.record(p)
	// The first sequence is long enough for several blocks to select from it, and has two tiles of rows.
	if err := p.run(g, []probeSeq{{history: 9008, rows: 7}, {history: 2048, rows: 5}}, op.Out); err != nil {
		return err
	}
	for row, context := range p.contexts {
		selected, err := selectedPools(op, p.results[op.Out][row], len(context))
		if err != nil {
			return fmt.Errorf("row %d: %w", row, err)
		}
		scores := c.scores(p, op, row)
		score := func(pool int) exact { return scores[context[(pool+1)*c.pool-1]] }
		lowest := slices.MinFunc(selected, func(a, b int) int { return cmp.Compare(score(a).value, score(b).value) })
		for pool := range len(context) / c.pool {
			if _, found := slices.BinarySearch(selected, pool); !found && score(pool).value > score(lowest).value {
				want := exact{score(pool).value, score(pool).allowed + score(lowest).allowed}
				v.compare(score(lowest).value, want, row, lowest)
			}
		}
	}
	return nil
}

// scores returns a row's score for each token's key.
func (c indexerCase) scores(p *probe, op *graph.SparseIndexer, row int) []exact {
	scores := make([]exact, probeTokens)
	for token, key := range p.tables[op.K] {
		for head := range c.heads {
			weight := 1.
			if c.weighted {
				weight = p.operand(op.Weights, row)[head]
			}
			product := dot(key, p.operand(op.Q, row)[head*len(key):])
			scores[token].value += weight * max(product.value, 0)
			scores[token].allowed += math.Abs(weight) * product.allowed
		}
	}
	return scores
}

// selectedPools checks the form of an indexer's list for a context of some length, and returns its complete pools.
func selectedPools(op *graph.SparseIndexer, list []float32, length int) (pools []int, _ error) {
	size := op.Cache.TokensPerEntry
	list = list[:op.Count(length-1)]
	for i, token := range list {
		want := int(list[i-i%size])/size*size + i%size
		if i >= len(list)-length%size {
			want = length - (len(list) - i)
		} else if i%size == 0 {
			pools = append(pools, want/size)
		}
		if token != float32(want) || want < 0 || want >= length || i > 0 && token <= list[i-1] {
			return nil, fmt.Errorf("entry %d of the selected tokens is %v, which is out of place", i, token)
		}
	}
	return pools, nil
}
