package cuda

import (
	"slices"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
)

// addEmbed plans the token embedding. The caller must call finish once the matmuls are planned, because a tied LM head
// may already hold the table.
func addEmbed(p *plan, op *graph.Embed) (finish func()) {
	const threads = 256
	var table view
	out := p.value(op.Out)
	lead := p.lead()
	extends := flag(p.pass.Extends())
	maskToken := int32(-1)
	if block, ok := p.block(); ok {
		maskToken = block.MaskToken
	}
	spec := p.kernel("embed", "THREADS=%d WEIGHT=%s OUT=%s", threads, cType(op.Table.DType), out.cType())
	p.add(op.Out, &task{name: "embed", issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, ceilDiv(out.width, threads)}, p.step, table, op.First, op.Table.Shape[0], lead,
			extends, flag(op.ZeroFirstToken), flag(op.TokensOnly), maskToken, out, out.width)
	}})
	return func() {
		if i := slices.IndexFunc(p.placements, func(at placement) bool { return at.Weight == op.Table }); i >= 0 {
			table = p.placements[i].to
		} else {
			table = p.matrix(op.Table)
		}
	}
}

// addNGram plans a lookup in an n-gram table, which is too large for the device and stays in pinned host memory.
func addNGram(p *plan, op *graph.NGram) {
	dim := op.Table.Shape[1]
	integers := slices.Concat(op.Multipliers.Values, op.Sizes.Values, op.Offsets.Values)
	table := view{buffer: &buffer{size: op.Table.Bytes()}, width: dim, stride: dim, format: op.Table.DType}
	p.pinned = append(p.pinned, placement{Weight: op.Table, to: table})
	out := p.value(op.Out)
	scale := p.vector(op.Table.Scales)
	hashes := constant(&p.memory, len(integers), func() []int64 { return integers })
	spec := p.kernel("ngram_embed", "WEIGHT=%s OUT=%s", table.cType(), out.cType())
	p.add(op.Out, &task{name: "n-grams", issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, len(op.Sizes.Values)}, p.step, table, scale, hashes,
			len(op.Multipliers.Values), op.End,
			int64(op.First), int64(op.Table.Shape[0]), out)
	}})
}
