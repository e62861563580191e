package cuda

import (
	"fmt"
	"math"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// An attentionShape is everything that a layer's tiles and the choice of its kernels depend on.
type attentionShape struct {
	graph.AttentionSpec
	// A sparse layer sees only the best topK pools, of poolTokens tokens each. topK is zero in a dense layer.
	topK, poolTokens int
	// shards is the number of ranks that share the cache's tokens.
	shards int
	// On the tensor cores, a query head is queryDim columns of BF16, and then any columns that the kernel rotates.
	queryDim int
	rope     fusedRope
	out      arith.DType
}

// shapeOf leaves the form of the queries and the output's type unset.
func shapeOf(op *graph.Attention) attentionShape {
	s := attentionShape{AttentionSpec: op.AttentionSpec, poolTokens: 1, shards: op.Cache.Shards}
	if op.Sparse {
		s.topK = op.Indexer.TopK
		s.poolTokens = op.Indexer.Cache.TokensPerEntry
	}
	return s
}

func (s attentionShape) String() string {
	name := fmt.Sprintf("attention %d/%d×%d", s.Heads, s.KVHeads, s.HeadDim)
	if s.Window > 0 {
		name += fmt.Sprintf(", window %d", s.Window)
	}
	return name
}

// maxContext bounds the tokens that a row attends to, given the length of its sequence up to that row.
func (s attentionShape) maxContext(tokens int) int {
	if s.Window > 0 {
		return min(tokens, s.Window)
	}
	if !s.Sparse {
		return s.maxHeld(tokens)
	}
	return min(s.maxHeld(tokens), (s.topK+1)*s.poolTokens-1)
}

// maxHeld bounds how many of a sequence's first tokens one rank holds. Spans count only those tokens.
func (s attentionShape) maxHeld(tokens int) int { return ceilDiv(tokens, s.shards) }

// spanStartPage returns the page in which a span of a dense layer starts.
func (s attentionShape) spanStartPage(span int) int {
	return s.spanStart(span) * s.shards / graph.PageTokens
}

// maxSpans bounds the spans that some consecutive rows attend to, if the last of them has a context of some length.
func (s attentionShape) maxSpans(rows, context int) int {
	spans := s.spanOf(context-1) + 1
	if s.Window == 0 {
		return spans
	}
	// Only the device knows where the window starts, so it may start at the last token of a span.
	keys := s.Window + rows - 1
	return min(spans, 1+ceilDiv(keys-1, graph.SpanTokens))
}

// shortSpans returns the length and the number of the spans ahead of kernel.LongSpansFrom.
func (s attentionShape) shortSpans() (tokens, count int) {
	tokens = graph.SpanTokens
	if s.shards > 1 {
		tokens = kernel.ShardSpanTokens
	}
	return tokens, kernel.LongSpansFrom / tokens
}

// spanOf returns the span that has a token, as in softmax.cuh.
func (s attentionShape) spanOf(token int) int {
	tokens, count := s.shortSpans()
	if s.Window > 0 || token < kernel.LongSpansFrom {
		return token / tokens
	}
	return count + (token-kernel.LongSpansFrom)/kernel.LongSpanTokens
}

func (s attentionShape) spanStart(span int) int {
	tokens, count := s.shortSpans()
	if s.Window > 0 || span < count {
		return span * tokens
	}
	return kernel.LongSpansFrom + (span-count)*kernel.LongSpanTokens
}

// tokenColumns returns the numbers that a KV head stores for each token.
func (s attentionShape) tokenColumns() int {
	if s.Latent {
		return padded(s.HeadDim)
	}
	return 2 * padded(s.HeadDim)
}

// partialFloats returns the size of one row's result over one span: a Partial of softmax.cuh for each head.
func (s attentionShape) partialFloats() int { return s.Heads * (2 + padded(s.ValueDim)) }

// macros returns those that every attention kernel takes.
func (s attentionShape) macros() string {
	nonCausal := fmt.Sprint(s.NonCausal)
	if s.Bidirectional {
		nonCausal = "WITHIN_BLOCK"
	}
	return fmt.Sprintf("HEAD_DIM=%d DIM=%d TOP_K=%d POOL=%d SHARDS=%d NON_CAUSAL=%s WINDOW=%d SINKS=%t OUT=%s",
		s.ValueDim, padded(s.ValueDim), s.topK, s.poolTokens, s.shards, nonCausal, s.Window, s.HasSinks, cType(s.out))
}

// padded rounds a head's width up to the depth of an mma instruction.
func padded(dim int) int { return ceilDiv(dim, 16) * 16 }

// maxPartialBytes bounds the memory for spans that separate blocks compute. For Qwen3.8-27B it covers 177 rows
// on a context of 100,000 tokens. A step with more has enough tiles to fill the GPU, and splits only their ends.
const maxPartialBytes = 512 << 20

// An attentionPlanner plans paged attention.
type attentionPlanner struct {
	// groups has one entry for each shape that runs on the tensor cores.
	groups []*attentionGroup
	// These are shared by all groups, because layers run one after another.
	partials, wgmmaScratch *buffer
}

// An attentionLayer is one layer's operands.
type attentionLayer struct {
	attentionShape
	card                *driver.Device
	step, sinks         *buffer
	ropeQueries, angles view // if the shape has a fusedRope
	queries, cache, out view
	tokenLists          view // the tokens that each row attends to, if the layer is sparse
	tableAt             int  // where the layer's page table starts among a slot's page numbers
	shard               int  // which of the shards this rank holds
}

// typicalRows is a decoding sequence's rows, for which the decode tiles are sized.
func (p *plan) typicalRows() int {
	const drafts = 3
	return 1 + min(drafts, p.limits.SpecRows)
}

func (p *plan) attentionUsesTensorCores(op *graph.Attention) bool {
	_, fits := attentionBaselines(p.card, shapeOf(op), p.typicalRows())
	return fits && p.rounds()
}

func (ap *attentionPlanner) addStage(p *plan, s *attentionOp) {
	a := attentionLayer{attentionShape: shapeOf(s.Attention), card: p.card, step: p.step, cache: p.cache.views[s.Cache],
		tokenLists: p.views[s.Tokens], tableAt: p.cache.tableOf[s.Cache.ID] * p.tablePages}
	a.sinks = p.vector(s.Sinks)
	a.shard = s.Cache.ShardIndex
	tensorCores := p.attentionUsesTensorCores(s.Attention)
	queryType := arith.F32
	if tensorCores {
		queryType = arith.BF16
	}
	if a.Latent {
		a.queries = p.as(s.q, queryType)
		a.rope, a.angles = p.fusedRope(s.qRope)
		if s.qRope != nil {
			a.ropeQueries = p.views[s.qRope.In]
		}
	} else {
		a.queries = p.activation(p.limits.Rows, a.Heads*padded(a.HeadDim), queryType, p.stage, p.stage)
		addRopeAndCache(p, s, a)
	}
	a.queryDim = a.queries.width / a.Heads
	a.out = p.value(s.Out)
	a.attentionShape.out = a.out.format

	t := &task{name: a.String(), kind: backend.KernelKindOf(s.Attention), cost: a.cost}
	p.add(s.Out, t)
	if !tensorCores {
		p.plain = true
		t.issue = a.plain(p)
		return
	}

	g := ap.group(p, a.attentionShape)
	g.shard = a.shard
	var launches [tileLists]*attentionLaunch
	for list := range launches {
		launches[list] = &attentionLaunch{attentionLayer: a, group: g, list: list}
		g.choices[list].add(p, launches[list])
	}
	p.need(randomKernel(a.cache.format)) // for the tuner's probe
	t.servedBy = func(int) string { return fmt.Sprintf("%v, %v", g.kernel(decodeTiles), g.kernel(prefillTiles)) }
	run := func(q *queue, list, rows int) { launches[list].run(q, g.kernel(list), rows) }
	if a.Sparse {
		t.issue = func(q *queue, rows int) { run(q, sparseList(rows), rows) }
		if a.ContextParallel && p.gathersKeys() {
			t.gathering = p.gather.attention(p, a, g)
		}
		return
	}
	merge := p.need(a.mergeKernel())
	t.issue = func(q *queue, rows int) {
		run(q, decodeTiles, rows)
		if rows*a.GroupSize() > g.kernel(decodeTiles).tileHeight() {
			run(q, prefillTiles, rows)
		}
		q.launch(merge, driver.Grid{min(rows*a.Heads, 8*p.card.SMs), 1},
			p.step, g.work, g.partials, a.Heads, a.out, a.sinks)
	}
}

// group returns the group of a shape, and plans its buffers on first use.
func (ap *attentionPlanner) group(p *plan, s attentionShape) *attentionGroup {
	if i := slices.IndexFunc(ap.groups, func(g *attentionGroup) bool { return g.attentionShape == s }); i >= 0 {
		return ap.groups[i]
	}
	m := &p.memory
	rows := p.limits.Rows
	tilesPerRow := ceilDiv(s.GroupSize(), minQueryTile)
	g := &attentionGroup{attentionShape: s, work: reserve[kernel.AttentionWork](m, 1),
		rowTable: reserve[kernel.QueryRow](m, rows), mergeTable: reserve[kernel.QueryRow](m, rows),
		counters: m.counters(tileLists + rows*s.KVHeads*tilesPerRow)}
	maxSpans := s.maxSpans(maxDecodeRows, s.maxHeld(p.limits.Context))
	if s.Sparse {
		maxSpans = s.maxSpans(1, s.maxContext(p.limits.Context))
	}
	g.tokenBytes = s.KVHeads * s.tokenColumns() * p.limits.Cache.Size()
	g.maxPartials = min(maxPartialBytes/(4*s.partialFloats()), rows*maxSpans)
	g.partials = m.grow(&ap.partials, 4*g.maxPartials*s.partialFloats())
	if bytes := s.wgmmaScratchBytes(p.card); bytes > 0 {
		g.wgmmaScratch = m.grow(&ap.wgmmaScratch, bytes)
	}
	baselines, _ := attentionBaselines(p.card, s, p.typicalRows())
	for list, baseline := range baselines {
		g.tileTables[list] = reserve[kernel.Tile](m, (rows+g.maxPartials)*tilesPerRow)
		g.probes[list] = newAttentionProbe(p, s, list)
		g.choices[list] = &attentionChoice{baseline: baseline, candidates: attentionKernels,
			buckets: []int{g.probes[list].rows}, shape: [...]any{s, g.probes[list].context}}
	}
	ap.groups = append(ap.groups, g)
	return g
}

// withOwnTables returns a group that runs the same kernels on other tiles. It must be called before the first step.
func (g *attentionGroup) withOwnTables(p *plan) *attentionGroup {
	own := *g
	for _, table := range []**buffer{&own.work, &own.rowTable, &own.mergeTable,
		&own.tileTables[decodeTiles], &own.tileTables[prefillTiles]} {
		*table = reserve[byte](&p.memory, (*table).size)
	}
	return &own
}

// plain returns the launch of the FP32 kernel, which gives the CPU's bits and needs no tiles.
func (a attentionLayer) plain(p *plan) func(*queue, int) {
	spec := p.kernel("paged_attention_plain", "%s KEY_COLUMNS=%d KEY_DIM=%d LATENT=%t CACHED=%s",
		a.macros(), a.HeadDim, padded(a.HeadDim), a.Latent, a.cache.cached())
	return func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, a.Heads},
			a.step, a.queries, a.cache, a.tokenLists, a.GroupSize(), a.Scale, a.out, a.tableAt, a.sinks, a.shard)
	}
}

func (a attentionLayer) cost(size stepSize) (bytes, flops int) {
	pairs, keys := size.pairs, size.keys
	if !a.Sparse {
		pairs, keys = a.maxHeld(pairs), a.maxHeld(keys)
	}
	pairs = min(pairs, size.rows*a.maxContext(size.pairs))
	cacheBytes := min(keys, pairs) * a.cache.width * a.cache.format.Size()
	return cacheBytes + size.rows*(a.queries.rowBytes()+a.out.rowBytes()),
		2 * pairs * a.Heads * (a.HeadDim + a.ValueDim)
}

// An attentionLaunch is one layer's work on one list of tiles. The tuner chooses a kernel for each list.
type attentionLaunch struct {
	attentionLayer
	group *attentionGroup
	list  int
}

type attentionChoice = choice[*attentionLaunch, attentionKernel]

func (a *attentionLaunch) run(q *queue, k attentionKernel, rows int) {
	k.launch(q, k.kernel(a), a, rows)
}

// log2Scale is the scale for kernels whose softmax is in base 2.
func (a *attentionLaunch) log2Scale() float32 { return a.Scale * math.Log2E }
