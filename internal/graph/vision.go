package graph

import "lathe/internal/arith"

// A Tower is a program that turns an image's patches into embeddings. Every patch attends to every other patch, so a
// tower cannot run chunk by chunk as a prefill does. It is cut into segments instead. Each segment must process all
// rows before the next one begins, but may take them in slices of any size. The slicing never changes the result.
//
// The last segment has a row for each token, and the other segments have a row for each patch.
type Tower struct {
	// Ends has, for each segment, the index in Program.Ops after its last operation.
	Ends []int
	// A token is a square of Side by Side patches.
	Side int
	// In is the width of a patch, and Out that of an embedding. SavedWidth is the width of the hidden state that a
	// patch keeps between segments.
	In, Out, SavedWidth int
	// SavedSlots is how many such hidden states a patch keeps. Slot 0 has the residual stream.
	SavedSlots int
}

// A Slice is some consecutive rows of one segment.
type Slice struct {
	Image                ImageSpan // At and Start are zero, and Side is the tower's
	Segment, First, Rows int
	// Data holds the rows' patches in the first segment, and receives their embeddings in the last.
	Data []float32
}

// Segment returns the operations of segment n.
func (p *Program) Segment(n int) []Op {
	first := 0
	if n > 0 {
		first = p.Tower.Ends[n-1]
	}
	return p.Ops[first:p.Tower.Ends[n]]
}

// Segments returns the operations of each segment of a tower. In any other program, each Pass is a segment.
func (p *Program) Segments() (all [][]Op) {
	if p.Tower == nil {
		for pass := range Passes {
			all = append(all, p.Pass(pass))
		}
		return all
	}
	for n := range p.Tower.Ends {
		all = append(all, p.Segment(n))
	}
	return all
}

// SegmentWork returns the cost of segment n.
func (p *Program) SegmentWork(n int) Work { return totalWork(p.Segment(n)) }

// Rows returns how many rows a segment has for an image.
func (t *Tower) Rows(segment int, image ImageSpan) int {
	if segment == len(t.Ends)-1 {
		return int(image.Height * image.Width)
	}
	return image.Len()
}

// PatchInput gives each row the pixels of its patch.
type PatchInput struct{ Out *Value }

// PatchInput begins a tower whose patches have the given width, and whose tokens are side by side patches.
func (p *Program) PatchInput(width, side int) *Value {
	p.Tower = &Tower{Side: side, In: width}
	return p.record(&PatchInput{Out: p.value(width, false)}, len(p.Ops) == 0)
}

// Operands implements Op.
func (op *PatchInput) Operands() ([]*Value, *Value) { return nil, op.Out }

// Traits implements Op.
func (op *PatchInput) Traits() Traits { return Traits{Rowwise: true} }

// SaveHidden saves each row in a slot, for later segments.
type SaveHidden struct {
	In   *Value
	Slot int
}

// SaveHidden records a SaveHidden.
func (p *Program) SaveHidden(x *Value, slot int) {
	p.record(&SaveHidden{In: x, Slot: slot}, p.Tower.SavedWidth == 0 || p.Tower.SavedWidth == x.Width)
	p.Tower.SavedWidth = x.Width
	p.Tower.SavedSlots = max(p.Tower.SavedSlots, slot+1)
}

// Operands implements Op.
func (op *SaveHidden) Operands() ([]*Value, *Value) { return present(op.In), nil }

// Traits implements Op.
func (op *SaveHidden) Traits() Traits { return Traits{Rowwise: true} }

// LoadHidden gives each row what SaveHidden saved in a slot. If Out is wider than that, a row gets several consecutive
// patches.
type LoadHidden struct {
	Slot int
	Out  *Value
}

// LoadHidden records a LoadHidden.
func (p *Program) LoadHidden(patchesPerRow, slot int) *Value {
	op := &LoadHidden{Slot: slot, Out: p.value(patchesPerRow*p.Tower.SavedWidth, false)}
	return p.record(op, slot < p.Tower.SavedSlots)
}

// NextSegment ends a segment, and begins the next one by loading the residual stream.
func (p *Program) NextSegment(patchesPerRow int) *Value {
	p.Tower.Ends = append(p.Tower.Ends, len(p.Ops))
	return p.LoadHidden(patchesPerRow, 0)
}

// Operands implements Op.
func (op *LoadHidden) Operands() ([]*Value, *Value) { return nil, op.Out }

// Traits implements Op.
func (op *LoadHidden) Traits() Traits { return Traits{Rowwise: true} }

// EmbeddingOutput returns each row to the caller as the embedding of one image token.
type EmbeddingOutput struct{ In *Value }

// EmbeddingOutput ends the tower.
func (p *Program) EmbeddingOutput(x *Value) {
	p.record(&EmbeddingOutput{In: x}, true)
	p.Tower.Ends = append(p.Tower.Ends, len(p.Ops))
	p.Tower.Out = x.Width
}

// Operands implements Op.
func (op *EmbeddingOutput) Operands() ([]*Value, *Value) { return present(op.In), nil }

// Traits implements Op.
func (op *EmbeddingOutput) Traits() Traits { return Traits{Rowwise: true} }

// WriteKV rounds K and V into Cache, for the NonCausal attention of a later segment, or for a block drafter.
type WriteKV struct {
	K, V  *Value
	Cache *State
}

// WriteKV records a WriteKV. All layers of a tower reuse one cache.
func (p *Program) WriteKV(k, v *Value, headDim int) *WriteKV {
	if len(p.States) == 0 {
		p.state(PerToken, k.Width/headDim, 2*headDim)
	}
	op := &WriteKV{K: k, V: v, Cache: p.States[0]}
	p.record(op, sameShape(k, v) && op.Cache.Width == 2*headDim && op.Cache.Heads*headDim == k.Width)
	return op
}

// Operands implements Op.
func (op *WriteKV) Operands() ([]*Value, *Value) { return present(op.K, op.V), nil }

// Traits implements Op.
func (op *WriteKV) Traits() Traits { return Traits{Rowwise: true, State: op.Cache} }

// PlanShards splits K and V as the Attention that reads the cache does.
func (op *WriteKV) PlanShards(plan ShardPlan) {
	splitSharedHeads(plan, op.Cache.Heads, "KV heads", op.K, op.V)
}

// NonCausalAttention records an Attention over all the keys and values that kv wrote.
func (p *Program) NonCausalAttention(q *Value, kv *WriteKV, scale float32) *Value {
	dim := kv.K.Width / kv.Cache.Heads
	spec := AttentionSpec{
		Heads: q.Width / dim, KVHeads: kv.Cache.Heads, HeadDim: dim, ValueDim: dim, Scale: scale, NonCausal: true,
	}
	op := &Attention{AttentionSpec: spec, Q: q, K: kv.K, V: kv.V, Cache: kv.Cache, Out: p.like(q)}
	return p.record(op, spec.fits(q, kv.K, kv.V))
}

// AddPosEmbed adds a learned position embedding to each patch. Table is a flattened grid of Side by Side embeddings.
// The grid is stretched over the image with aligned corners, and interpolated bilinearly.
type AddPosEmbed struct {
	In    *Value
	Table *Weight
	Side  int
	Out   *Value
}

// AddPosEmbed records an AddPosEmbed.
func (p *Program) AddPosEmbed(x *Value, table *Weight, side int) *Value {
	return p.record(&AddPosEmbed{In: x, Table: table, Side: side, Out: p.like(x)}, table.Len() == side*side*x.Width)
}

// Operands implements Op.
func (op *AddPosEmbed) Operands() ([]*Value, *Value) { return present(op.In), op.Out }

// Traits implements Op.
func (op *AddPosEmbed) Traits() Traits { return Traits{Rowwise: true} }

// RowFunc implements RowOp.
func (op *AddPosEmbed) RowFunc(env RowEnv) func(r int) {
	table := env.Vector(op.Table)
	return func(r int) { op.computeRow(env.Row(op.Out, r), env.Row(op.In, r), table, env.Images(r), env.Index(r)) }
}

func (op *AddPosEmbed) computeRow(out, in, table []float32, images ImageSpans, index int) {
	image := images[0]
	at := images.Position(index)
	// neighbours returns the two grid lines between which a coordinate lies, and the weight of the second.
	neighbours := func(at, size int32) (int, int, float32) {
		exact := float32(at*int32(op.Side-1)) / float32(max(size*image.Side-1, 1))
		return int(exact), min(int(exact)+1, op.Side-1), exact - float32(int(exact))
	}
	top, bottom, down := neighbours(at[1], image.Height)
	left, right, across := neighbours(at[2], image.Width)
	line := func(y, c int) float32 {
		return arith.Blend(table[(y*op.Side+left)*len(out)+c], 1-across, table[(y*op.Side+right)*len(out)+c], across)
	}
	for c := range out {
		out[c] = in[c] + arith.Blend(line(top, c), 1-down, line(bottom, c), down)
	}
}
