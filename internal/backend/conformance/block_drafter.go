package conformance

import (
	"math"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/nn"
)

// BlockDesign says which block drafter a Case has.
type BlockDesign uint8

// The designs. Zero means no block drafter.
const (
	DFlash BlockDesign = iota + 1
	DFlash2
	DSpark
)

func (d BlockDesign) String() string { return [...]string{"none", "dflash", "dflash2", "dspark"}[d] }

// BlockCases has a small case for each design. Only the first uses a GPU's tensor cores, so that the others' drafts
// must have the reference's bits.
func BlockCases() []Case {
	dense := Shape{Vocab: 150, Hidden: 32, MLP: 16, Heads: 4, KVHeads: 2, Dim: 16, Rotary: 8, DType: arith.BF16}
	gated := dense
	gated.Family = Gated
	gated.KeyDim, gated.ValueDim, gated.Experts = 16, 16, 4
	return []Case{
		{Shape: dense, Cache: arith.BF16, Seed: 1, MTP: true, Block: DFlash},
		{Shape: gated, Cache: arith.F32, Seed: 2, MTP: true, Block: DFlash2},
		{Shape: dense, Cache: arith.F32, Seed: 3, MTP: true, Block: DSpark},
	}
}

// RecordBlockDrafter gives a program of the shape a block drafter with random weights. Its layers are bidirectional
// with and without a window, and causal with one.
func (s Shape) RecordBlockDrafter(p *graph.Program, design BlockDesign) {
	rope := &graph.Rope{HeadDim: s.Dim}
	for j := range s.Dim / 2 {
		rope.Freqs = append(rope.Freqs, math.Pow(0.7, float64(j)))
	}
	d := nn.BlockDrafter{
		Block:     graph.DraftBlock{Rows: 6, MaskToken: 9, FromAnchor: design == DSpark},
		Attention: nn.Attention{Heads: s.Heads, KVHeads: s.KVHeads, HeadDim: s.Dim, Rope: rope, QKNorm: &norm},
		Layers:    []nn.BlockLayer{{Window: 40, Bidirectional: true}, {Window: 25}, {Bidirectional: true}},
		MLP:       nn.MLP{Width: s.MLP},
		Norm:      norm,
	}
	switch design {
	case DFlash2:
		d.ConvTaps, d.ConvGroup = 3, 4
		d.Candidates, d.Rank = 20, 21
	case DSpark:
		d.Candidates, d.Rank = 70, 18
		d.Markov, d.Confidence, d.ConfidenceReadsMarkov = true, true, true
	}

	root := nn.Scope{Program: p}
	embed := p.Ops[0].(*graph.Embed)
	gather := p.Ops[slices.IndexFunc(p.Ops, func(op graph.Op) bool {
		_, ok := op.(*graph.GatherOutputRows)
		return ok
	})].(*graph.GatherOutputRows)
	known := len(p.Weights)
	d.Record(root, nn.BlockEnds{
		Embed: func() *graph.Value { return root.Embed(embed.Table, false) },
		Logits: func(x *graph.Value) *graph.Value {
			return nn.Linear(root, x, s.Vocab, graph.ColumnParallel, false)
		},
		TargetHidden: func() *graph.Value { return root.Concat(embed.Out, gather.In, 1) },
	})
	(&graph.Program{Weights: p.Weights[known:]}).Randomize(arith.BF16)
}

// fitBlock cuts a sequence's device drafts to those that a block has, and gives it a lookahead.
func fitBlock(seq *graph.Seq, block graph.DraftBlock, lookahead int) {
	seq.DeviceDrafts = max(0, min(seq.DeviceDrafts, block.Drafts()-len(seq.HostDrafts)))
	seq.Masks = seq.Masks[:seq.OutputRows()]
	seq.Lookahead = lookahead
}
