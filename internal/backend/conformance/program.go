package conformance

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/nn"
	"lathe/internal/quant"
	"lathe/internal/spec/selfdraft"
)

// Shape has the sizes of a small transformer. Dim is the width of an attention head, and Rotary the number of RoPE
// frequencies. Together, the families use every operation.
type Shape struct {
	Vocab, Hidden, MLP, Heads, KVHeads, Dim, Rotary int
	Tied                                            bool
	DType                                           arith.DType
	// Block is the shape of the weights that share a scale, if DType is FP8.
	Block [2]int
	// Scheme, if it is set, quantizes the layers' matrices instead of DType and Block.
	Scheme quant.Scheme
	// Schemes, if it is set, replaces Scheme. The matrices take its entries in turn, and so does an untied LM head.
	Schemes []quant.Scheme

	Family Family
	// Window gives some layers of the Dense family a sliding window, or all of them if WindowOnly is set.
	Window     int
	WindowOnly bool
	// Sinks gives a Dense shape gpt-oss's blocks: attention with sinks and biases, with and without the window, and
	// experts with biases.
	Sinks bool
	// These size the blocks that the Dense family lacks. An indexer selects SelectedTokens tokens, in pools of
	// PoolSize.
	KeyDim, ValueDim, Experts, SelectedTokens, PoolSize int
	// ExpertGroups, unless it is zero, makes the routers select within groups.
	ExpertGroups graph.ExpertGroups
}

// Family says which blocks a transformer has.
type Family uint8

// The families.
const (
	Dense Family = iota
	// Gated has Gated DeltaNet, gated attention, and experts.
	Gated
	// Streams has Gated DeltaNet and sparse attention in gated residual streams, and an n-gram embedding.
	Streams
	// Latent has KDA, sparse MLA and an MoE with a sigmoid router, between hyper-connections.
	Latent
	// Mixed has a different attention spec in each layer: GQA with RoPE, another shape without RoPE and with norms
	// across heads, and MLA without an indexer. It also scales its logits, and adds image features after a layer.
	Mixed
	// Sandwich has Gemma's blocks: attention with value norms, heads twice as wide whose keys are their values, and
	// GeGLU in an MLP and in experts. Each has a norm after it. It also soft-caps its logits.
	Sandwich
	Families
)

// RandomShape returns a shape whose sizes seldom fill a panel.
func RandomShape(rng *rand.Rand, family Family) Shape {
	s := Shape{Vocab: 21 + rng.IntN(300), Hidden: 8 + rng.IntN(60), MLP: 1 + rng.IntN(90), KVHeads: 1 + rng.IntN(2),
		Dim: []int{2, 16, 22, 40, 64}[rng.IntN(5)], Tied: rng.IntN(2) == 0,
		DType: arith.FloatDTypes[rng.IntN(len(arith.FloatDTypes))],
		Block: [2]int{1 << rng.IntN(6), 1 << rng.IntN(8)}, Family: family,
		KeyDim: graph.DeltaChains * (1 + rng.IntN(4)), ValueDim: 1 + rng.IntN(36), Experts: 3 + rng.IntN(20),
		PoolSize: 1 << rng.IntN(3)}
	s.Heads = s.KVHeads * []int{1, 2, 3, 7}[rng.IntN(4)]
	s.Rotary = max(1, s.Dim/2-rng.IntN(3))
	s.SelectedTokens = []int{24, 40, graph.SpanTokens + 12}[rng.IntN(3)]
	return s
}

var norm = nn.Norm{Eps: 1e-6}

// embeddingWidth returns the width of a row's own embedding.
func (s Shape) embeddingWidth() int {
	if s.Family == Mixed {
		return 2 * s.Hidden
	}
	return s.Hidden
}

// Program records the transformer, with random weights.
func (s Shape) Program() *graph.Program { return s.record(false) }

// WithDrafter is Program with a 4-bit drafter: an MTP head if mtp is set, and otherwise a copy of the target model.
func (s Shape) WithDrafter(mtp bool) *graph.Program {
	p := s.record(mtp)
	if !mtp {
		p.RecordSelfDrafter()
	}
	selfdraft.QuantizeDrafter(p)
	return p
}

func (s Shape) record(mtp bool) *graph.Program {
	rope := &graph.Rope{HeadDim: s.Dim, ExtraScale: 0.1}
	for j := range s.Rotary {
		rope.Freqs = append(rope.Freqs, math.Pow(0.8, float64(j)))
		rope.Axes = append(rope.Axes, uint8(j%3))
	}
	root := nn.Root()
	vocabulary := nn.Vocabulary{Size: s.Vocab, Hidden: s.Hidden, Tied: s.Tied}
	if s.Family == Mixed {
		vocabulary.LogitScale = 0.75
	}
	if s.Family == Sandwich {
		vocabulary.LogitCap = 0.3
	}
	layers := [Families]func(nn.Scope, *graph.Value, *graph.Rope) (*graph.Value, nn.Block){s.dense, s.gated, s.streams,
		s.latent, s.mixed, s.sandwich}[s.Family]
	last, attention := layers(root, vocabulary.Embed(root), rope)
	vocabulary.Sample(root, last)
	if mtp {
		gather := slices.IndexFunc(root.Ops, func(op graph.Op) bool {
			_, ok := op.(*graph.GatherOutputRows)
			return ok
		})
		x := root.Ops[gather].(*graph.GatherOutputRows).In
		root.RecordMTP(func() *graph.Value { return norm.Of(root, x) },
			func(hidden *graph.Value) (logits, next *graph.Value) {
				both := root.Concat(norm.Of(root, vocabulary.EmbedNext(root, s.Family == Latent)), hidden, 1)
				y := residual(root, nn.Linear(root, both, s.Hidden, graph.Replicated, false), attention,
					nn.MLP{Width: s.MLP})
				next = norm.Of(root, nn.Linear(root, y, x.Width, graph.Replicated, false))
				if s.Family == Gated {
					return s.reducedLogits(root, y), next
				}
				return vocabulary.Logits(root, y), next
			})
		if s.Family == Latent {
			root.ReuseFirstSelection()
		}
	}
	if s.DType != arith.FP8 && !s.Scheme.Quantized() && s.Schemes == nil {
		root.Randomize(s.DType)
		return root.Program
	}
	root.Randomize(arith.BF16)
	scheme := cmp.Or(s.Scheme, quant.BlockFP8(quant.Block{Outputs: s.Block[0], Inputs: s.Block[1]}))
	quantized := 0
	quantize := func(matrix *graph.Weight) {
		if s.Schemes != nil {
			scheme = s.Schemes[quantized%len(s.Schemes)]
		}
		matrix.RandomizeQuantized(scheme)
		quantized++
	}
	for _, op := range root.Ops {
		switch op := op.(type) {
		case *graph.Linear:
			if !op.Out.OutputRowsOnly || s.Schemes != nil && !s.Tied {
				quantize(op.Matrix)
			}
		case *graph.GroupedLinear:
			quantize(op.Matrix)
		case *graph.NGram:
			whole := quant.Block{Outputs: op.Table.Shape[0], Inputs: op.Table.Shape[1]}
			op.Table.RandomizeQuantized(quant.BlockFP8(whole))
		}
	}
	return root.Program
}

// reducedLogits applies an LM head that lacks every fifth token, and has the others in reverse order.
func (s Shape) reducedLogits(root nn.Scope, x *graph.Value) *graph.Value {
	columns := slices.Repeat([]int32{-1}, s.Vocab)
	size := 0
	for token := range slices.Backward(columns) {
		if token%5 != 0 {
			columns[token] = int32(size)
			size++
		}
	}
	return root.ExpandVocab(nn.Linear(root, x, size, graph.ColumnParallel, false), columns)
}

// residual applies blocks in turn, and returns the output rows.
func residual(s nn.Scope, x *graph.Value, blocks ...nn.Block) *graph.Value {
	for _, block := range blocks {
		x = s.Add(x, block.Forward(s, norm.Of(s, x)))
	}
	return norm.Of(s, s.GatherOutputRows(x))
}

func (s Shape) attention(rope *graph.Rope) nn.Attention {
	return nn.Attention{Heads: s.Heads, KVHeads: s.KVHeads, HeadDim: s.Dim, Rope: rope, QKNorm: &norm,
		Gated: s.Family != Dense && s.Family != Mixed}
}

func (s Shape) deltaNet() nn.DeltaNet {
	return nn.DeltaNet{KeyHeads: s.KVHeads, KeyDim: s.KeyDim, Heads: 2 * s.KVHeads, ValueDim: s.ValueDim, Taps: 4,
		Eps: norm.Eps, SigmoidGate: s.Family == Streams}
}

func (s Shape) moe() nn.MoE {
	return nn.MoE{Experts: s.Experts, TopK: 3, Width: s.MLP, Normalize: s.Family != Gated, RoutedScale: 1.5,
		Shared: s.MLP, SharedGate: true, Groups: s.ExpertGroups}
}

// The functions below record the layers of each family. Each returns the output rows, and the attention block for an
// MTP head.

func (s Shape) dense(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	if s.Sinks {
		return s.withSinks(root, x, rope)
	}
	if s.Window > 0 {
		return s.windowed(root, x, rope)
	}
	biased := s.attention(rope)
	mlp := nn.MLP{Width: s.MLP}
	biased.QKVBias = true
	return residual(root, x, s.attention(rope), mlp, biased, mlp), biased
}

func (s Shape) gated(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	return residual(root, root.Scale(x, 1.5), s.deltaNet(), s.moe(), s.attention(rope)), s.attention(rope)
}

func (s Shape) streams(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	r := nn.GatedResidual{Streams: nn.Streams{Count: 3, Hidden: s.Hidden}, Rank: s.KeyDim, Norm: norm}
	attention := s.attention(rope)
	attention.Indexer = nn.NewBlockIndexer(3, s.Dim, s.SelectedTokens, s.PoolSize, norm, *rope)
	ngrams := nn.NGrams{Streams: r.Streams, MaxN: 3, Dim: 4, Sizes: []int64{11, 13, 17, 19}, Multiple: 8, Shards: 2,
		End: 1, Taps: 3, Norm: norm}
	x = ngrams.Forward(root, r.Spread(root, x))
	for _, block := range []nn.Block{s.deltaNet(), attention} {
		x = r.Around(root, x, func(x *graph.Value) *graph.Value { return block.Forward(root, x) })
	}
	return norm.Of(root, r.Read(root, root.GatherOutputRows(x))), attention
}

func (s Shape) latent(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	h := nn.HyperConnection{Streams: nn.Streams{Count: 2, Hidden: s.Hidden}, Rounds: 3, Eps: 1e-6, NormEps: norm.Eps}
	rope.Interleaved = true
	rope.HeadDim = min(s.Dim, 128)
	own := *rope
	own.HeadDim = 2 * s.Rotary
	attention := &nn.MLA{Heads: s.Heads, QLoRARank: s.MLP, KVLoRARank: s.Dim, NopeDim: s.KeyDim, ValueDim: s.ValueDim,
		Rope: &own, Norm: norm,
		Indexer: &nn.TokenIndexer{Heads: 5, Dim: rope.HeadDim, Tokens: s.SelectedTokens, Rope: rope, Pool: s.PoolSize}}
	moe := s.moe()
	moe.Sigmoid = true
	moe.SharedGate = false
	moe.Limit = 0.05
	x = h.Spread(root, x)
	for _, block := range []nn.Block{nn.KDA{Heads: 2 * s.KVHeads, Dim: s.KeyDim, Taps: 2, Eps: norm.Eps, Floor: -1},
		attention, moe, attention} {
		x = h.Around(root, "", x, func(x *graph.Value) *graph.Value { return block.Forward(root, norm.Of(root, x)) })
		attention.SharesIndexer = block == moe
	}
	return norm.Of(root, h.Mean(root, root.GatherOutputRows(x))), attention
}

func (s Shape) mixed(root nn.Scope, x *graph.Value, rope *graph.Rope) (*graph.Value, nn.Block) {
	noRope := nn.Attention{Heads: 2 * s.Heads, KVHeads: s.Heads, HeadDim: s.Dim + s.KeyDim, Scale: 0.7, QKNorm: &norm,
		NormAcrossHeads: true}
	latentRope := *rope
	latentRope.HeadDim = 2 * s.Rotary
	mla := &nn.MLA{
		Heads: s.Heads, QLoRARank: s.MLP, KVLoRARank: s.Dim, NopeDim: s.KeyDim, ValueDim: s.ValueDim,
		Rope: &latentRope, Norm: norm,
	}
	x = root.AddImageFeatures(root.Add(x, noRope.Forward(root, norm.Of(root, x))), s.Hidden)
	return residual(root, x, s.attention(rope), nn.MLP{Width: s.MLP}, mla), mla
}
