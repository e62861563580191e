package cuda

import (
	"fmt"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// This file describes a planned layer as plain data, and plans that one layer again from its description. A
// description has all that decides which kernels run the layer and what they do, but no weight and no address.

// A layerDescription has one of the three kinds of layer.
type layerDescription struct {
	Limits      backend.Limits
	Matmul      *gemmDescription        `json:",omitempty"`
	GroupedGEMM *groupedGEMMDescription `json:",omitempty"`
	Attention   *attentionDescription   `json:",omitempty"`
}

type groupedGEMMDescription struct {
	GEMMs []gemmDescription
	// These describe the first GEMM's router. They are zero if it has none.
	Experts, TopK int
}

type gemmDescription struct {
	Shape                          []int // of the matrix, or of the gate's
	DType, Out                     arith.DType
	Scheme                         quant.Scheme
	InputWidth, OutputWidth        int // before any SwiGLU
	Linear, Gated, Biased, Trimmed bool
	GELU                           bool
	Limit, Alpha                   float32
}

type attentionDescription struct {
	graph.AttentionSpec
	TopK, PoolTokens, Shards, QueryDim int
	RopeDim, RopePairs                 int
	RopeInterleaved                    bool
	Out                                arith.DType
	// PageStride counts the numbers from one page of the layer's KV cache to the next.
	OutputWidth, ListWidth, PageStride int
	WindowTable                        bool
	List                               int
}

func gemmLimits(rows int) backend.Limits {
	return backend.Limits{Rows: rows, Outputs: 1, Slots: 1, Pages: 1}
}

func (*matmul) kind() string      { return "matmul" }
func (*groupedGEMM) kind() string { return "grouped_gemm" }

func (a *attentionLaunch) kind() string {
	if a.list == prefillTiles {
		return "prefill_attention"
	}
	return "decode_attention"
}

func (m *matmul) describe(*plan) layerDescription {
	outputs := m.outputs
	if m.gated {
		outputs /= 2
	}
	return layerDescription{Limits: gemmLimits(m.maxRows), Matmul: &gemmDescription{Shape: []int{outputs, m.inputs},
		DType: m.operands, Out: m.result, InputWidth: m.inputs, OutputWidth: outputs,
		Linear: true, Gated: m.gated, Biased: m.biased}}
}

func (g *groupedGEMM) describe(*plan) layerDescription {
	d := &groupedGEMMDescription{}
	if g.routed {
		d.Experts = g.experts
		d.TopK = g.assignments
	}
	for _, op := range g.gemms {
		own := gemmDescription{Shape: op.Matrix.Shape, DType: op.Matrix.DType, Out: op.out.format,
			Scheme: op.Matrix.Scheme, InputWidth: op.In.Width, OutputWidth: op.Out.Width,
			Linear: op.linear, Gated: op.swiGLU != nil, Biased: op.biases[0] != nil, Trimmed: op.trimmed}
		if own.Gated {
			own.Limit = op.swiGLU.Limit
			own.Alpha = op.swiGLU.Alpha
			own.GELU = op.gelu
		}
		d.GEMMs = append(d.GEMMs, own)
	}
	return layerDescription{Limits: gemmLimits(g.maxRows), GroupedGEMM: d}
}

// describe cuts the limits down to what the trials use. On a real card, their longest context has some long spans. The
// verdict then also holds for a start with a little more or less free memory.
func (a *attentionLaunch) describe(p *plan) layerDescription {
	const minRows = 150
	context := min(graph.SpanTokens+p.card.SMs*graph.SpanTokens/2, kernel.LongSpansFrom+3*kernel.LongSpanTokens)
	limits := backend.Limits{Rows: min(p.limits.Rows, max(8*p.card.SMs+6, minRows)), Outputs: 1,
		SpecRows: p.typicalRows() - 1, Slots: trialSeqs, Context: min(p.limits.Context, context), Cache: p.limits.Cache}
	limits.Pages = 1 + trialSeqs*ceilDiv(limits.Context, graph.PageTokens)
	return layerDescription{Limits: limits, Attention: &attentionDescription{AttentionSpec: a.AttentionSpec,
		TopK: a.topK, PoolTokens: a.poolTokens, Shards: a.shards, QueryDim: a.queryDim,
		RopeDim: a.rope.dim, RopePairs: a.rope.pairs, RopeInterleaved: a.rope.interleaved, Out: a.out.format,
		OutputWidth: a.out.width, ListWidth: a.tokenLists.width, PageStride: a.cache.stride,
		WindowTable: a.tableAt > 0, List: a.list}}
}

// rebuild returns a plan whose only choice has the one layer.
func (d layerDescription) rebuild(card *driver.Device) (*plan, error) {
	p, err := newPlan(card, &graph.Program{}, d.Limits, Options{})
	if err != nil {
		return nil, err
	}
	switch {
	case d.Matmul != nil:
		p.matmuls.addStage(p, matmulStage{d.Matmul.rebuild(p)})
	case d.GroupedGEMM != nil:
		d.GroupedGEMM.rebuild(p)
	case d.Attention != nil:
		d.Attention.rebuild(p)
	}
	if len(p.choices) != 1 {
		return nil, fmt.Errorf("a layer's description gave %d choices of kernels", len(p.choices))
	}
	return p, nil
}

func (d *groupedGEMMDescription) rebuild(p *plan) {
	var stage groupedGEMMStage
	for _, own := range d.GEMMs {
		stage.gemms = append(stage.gemms, own.rebuild(p))
	}
	if d.Experts > 0 {
		router := &graph.TopKRouter{In: &graph.Value{Width: d.Experts}, TopK: d.TopK,
			LocalExperts: d.GEMMs[0].Shape[0], Out: &graph.Value{Width: 2 * d.TopK}}
		p.indices(router.Out)
		p.moe.addSort(p, router)
		stage.gemms[0].Router = router
	}
	p.moe.addStage(p, stage)
}

func (d *gemmDescription) rebuild(p *plan) *gemm {
	matrix := func() *graph.Weight {
		w := &graph.Weight{Shape: d.Shape, DType: d.DType}
		if d.Scheme.Quantized() {
			w.SetScheme(d.Scheme)
		} else if d.Scheme.Global != quant.NoGlobalScale { // see widenedCopy
			w.Scheme = d.Scheme
			w.GlobalScales = &graph.Weight{Shape: []int{rowsOf(w)}, DType: arith.F32}
		}
		return w
	}
	g := &gemm{linear: d.Linear, trimmed: d.Trimmed, GroupedLinear: &graph.GroupedLinear{Matrix: matrix(),
		In: &graph.Value{Width: d.InputWidth}, Out: &graph.Value{Width: d.OutputWidth}}}
	if d.Gated {
		g.up = matrix()
		g.gelu = d.GELU
		g.swiGLU = &graph.SwiGLU{Limit: d.Limit, Alpha: d.Alpha, Out: &graph.Value{Width: d.OutputWidth}}
	}
	for i := 0; d.Biased && i < len(g.matrices()); i++ {
		g.biases[i] = &graph.Weight{Shape: []int{rowsOf(g.Matrix)}}
	}
	p.views[g.In] = p.activation(p.limits.Rows, d.InputWidth, p.operandType(g.Matrix), p.stage, p.stage)
	// A value is stored in the type that its readers want.
	reader := &gemm{GroupedLinear: &graph.GroupedLinear{Matrix: &graph.Weight{Shape: []int{1, 1}, DType: d.Out}}}
	_, out := g.Operands()
	p.stages.readers[out] = []graph.Op{reader}
	return g
}

func (d *attentionDescription) rebuild(p *plan) {
	shape := attentionShape{AttentionSpec: d.AttentionSpec, topK: d.TopK, poolTokens: d.PoolTokens, shards: d.Shards,
		queryDim: d.QueryDim, rope: fusedRope{d.RopeDim, d.RopePairs, d.RopeInterleaved}, out: d.Out}
	matrix := func(width int, format arith.DType) view {
		if width == 0 {
			return view{}
		}
		return p.activation(p.limits.Rows, width, format, p.stage, p.stage)
	}
	pages := reserve[byte](&p.memory, p.limits.Pages*d.PageStride*p.limits.Cache.Size())
	a := attentionLayer{attentionShape: shape, card: p.card, step: p.step,
		queries: matrix(d.Heads*d.QueryDim, arith.BF16), ropeQueries: matrix(d.Heads*d.RopeDim, arith.F32),
		angles: matrix(2*d.RopePairs, arith.F32), tokenLists: matrix(d.ListWidth, arith.F32),
		out: matrix(d.OutputWidth, d.Out),
		cache: view{buffer: pages, width: d.KVHeads * shape.tokenColumns(), stride: d.PageStride,
			format: p.limits.Cache}}
	if d.HasSinks {
		a.sinks = p.vector(&graph.Weight{Shape: []int{d.Heads}})
	}
	if d.WindowTable {
		a.tableAt = p.tablePages
		p.slotPages = 2 * p.tablePages
		p.pages = reserve[int32](&p.memory, p.limits.Slots*p.slotPages)
	}
	g := p.attention.group(p, shape)
	g.choices[d.List].add(p, &attentionLaunch{attentionLayer: a, group: g, list: d.List})
	p.need(randomKernel(a.cache.format))
	if !a.Sparse {
		p.need(a.mergeKernel())
	}
}

// trialSpecs returns the plain kernels that a rebuilt plan's trials run. Of the candidates, that is only the baseline.
func (p *plan) trialSpecs() []kernel.Spec {
	others := p.choices[0].rivalSpecs(p.card)
	specs := slices.DeleteFunc(slices.Clone(p.specs), func(s kernel.Spec) bool { return slices.Contains(others, s) })
	for _, at := range p.placements {
		specs = append(specs, randomKernel(at.to.format))
	}
	return specs
}

// rivalSpecs returns the kernels of the candidates other than the baseline.
func (c *choice[S, C]) rivalSpecs(card *driver.Device) (specs []kernel.Spec) {
	layer := c.layers[0]
	for _, k := range c.offered(card, layer, c.buckets...) {
		if spec := k.kernel(layer); spec != c.baseline.kernel(layer) {
			specs = append(specs, spec)
		}
	}
	return specs
}
