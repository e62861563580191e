package cuda

import (
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file plans the all-gathers and all-to-alls. Each rank gives or gets one range of a value's columns. NCCL sends
// contiguous bytes, so messages are packed as [range][row][column].

// message returns the layout of one range, without its memory.
func message(width int, format arith.DType) view {
	return view{width: width, stride: ceilDiv(width, 8) * 8, format: format}
}

// in returns a layout in a buffer, from a byte on.
func (v view) in(b *buffer, offset int) view {
	v.buffer = b
	v.offset = offset
	return v
}

// A packer is collective_pack.cu, for ranges of some width in two matrices.
type packer struct {
	spec     kernel.Spec
	from, to view
	width    int
}

func newPacker(p *plan, from, to view, width int) packer {
	return packer{p.kernel("collective_pack", "THREADS=256 FROM=%s TO=%s", from.cType(), to.cType()), from, to, width}
}

// A packing is one launch of a packer. The fields are as in collective_pack.cu.
type packing struct {
	live                 driver.Address
	rows, ranges         int
	fromStride, toStride int
	// At most one of these is set.
	fromRows, toRows rowLists
}

// rowLists are lists of row numbers on the device, which lie stride numbers apart.
type rowLists struct {
	at     driver.Address
	stride int
}

func (k packer) launch(q *queue, how packing) {
	q.launch(k.spec, driver.Grid{how.rows, how.ranges}, how.live, k.width, k.from, int64(how.fromStride),
		k.to, int64(how.toStride), how.fromRows.at, how.toRows.at, max(how.fromRows.stride, how.toRows.stride))
}

func (cp *collectivePlanner) addAllGather(p *plan, op *graph.AllGather) {
	wire := arith.F32
	if op.Queries && p.rounds() {
		wire = arith.BF16 // attention would round the queries anyway
	}
	width := op.In.Width
	packed := message(width, wire)
	rangeBytes := p.maxRows(op.In) * packed.rowBytes()
	outbox := p.grow(&cp.outbox, rangeBytes)
	inbox := p.grow(&cp.inbox, op.Ranks*rangeBytes)
	pack := newPacker(p, p.views[op.In], packed.in(outbox, 0), width)
	unpack := newPacker(p, packed.in(inbox, 0), p.value(op.Out), width)
	t := &task{name: "all-gather", kind: backend.ExchangeKernel, issue: func(q *queue, rows int) {
		live := p.live(op.In)
		pack.launch(q, packing{live: live, rows: rows, ranges: 1})
		q.allGather(op.Ranks, inbox.at, outbox.at, rows*packed.rowBytes())
		unpack.launch(q, packing{live: live, rows: rows, ranges: op.Ranks,
			fromStride: rows * packed.stride, toStride: width})
	}}
	p.add(op.In, t)

	candidates := slices.ContainsFunc(p.stages.readers[op.Out], func(reader graph.Op) bool {
		_, ok := reader.(*graph.GlobalTopK)
		return ok
	})
	if !p.gathersKeys() || !op.Queries && !candidates {
		return
	}
	// Each rank gets only its own rows. An indexer's group of ranks may be smaller than the one that shares the rows.
	k := &p.gather
	firstRank := k.rank - k.rank%op.Ranks
	p.grow(&cp.outbox, op.Ranks*rangeBytes)
	t.gathering = func(q *queue) {
		common, share := k.counts()
		rows := common + share
		pack.launch(q, packing{rows: rows, ranges: op.Ranks, toStride: rows * packed.stride,
			fromRows: k.sentRows(firstRank, 0)})
		q.allToAll(op.Ranks, inbox.at, outbox.at, rows*packed.rowBytes())
		unpack.launch(q, packing{rows: rows, ranges: op.Ranks, fromStride: rows * packed.stride, toStride: width})
	}
}

// addMerge sends each rank the unmerged results for its heads, which it merges straight from the inbox.
func (cp *collectivePlanner) addMerge(p *plan, op *mergeOp) {
	const none = driver.Address(0)
	in := p.views[op.In]
	out := p.value(op.merge.Out)
	heads := out.width / op.merge.Dim
	unmerged := message(op.PartWidth(), arith.F32)
	boxBytes := op.Ranks * p.maxRows(op.In) * unmerged.rowBytes()
	outbox := p.grow(&cp.outbox, boxBytes)
	inbox := p.grow(&cp.inbox, boxBytes)
	received := unmerged.in(inbox, 0)
	pack := newPacker(p, in, unmerged.in(outbox, 0), unmerged.width)
	merge := p.kernel("merge_attn_states", "THREADS=%d SHARDS=%d DIM=%d RANGE_HEADS=%d OUT=%s",
		blockSize(op.merge.Dim, 4), op.Ranks, op.merge.Dim, heads, out.cType())

	sending := &task{name: "all-to-all", kind: backend.ExchangeKernel, issue: func(q *queue, rows int) {
		pack.launch(q, packing{live: p.live(op.In), rows: rows, ranges: op.Ranks,
			fromStride: unmerged.width, toStride: rows * unmerged.stride})
		q.allToAll(op.Ranks, inbox.at, outbox.at, rows*unmerged.rowBytes())
	}}
	merging := &task{name: "merge_attn_states", cost: bytesPerRow(in.rowBytes() + out.rowBytes())}
	merging.issue = func(q *queue, rows int) {
		q.launch(merge, driver.Grid{rows, heads},
			p.live(op.In), received, int64(rows*unmerged.stride), out, int64(0), none)
	}
	p.add(op.In, sending)
	p.add(op.In, merging)
	if !p.gathersKeys() {
		return
	}

	// A message has the common rows unmerged, and then the sender's share, which is merged and already in out's type.
	k := &p.gather
	merged := message(out.width, out.format)
	unpackShares := newPacker(p, merged, out, out.width)
	layOut := func() (shareAt, size int) {
		common, share := k.counts()
		shareAt = common * unmerged.rowBytes()
		return shareAt, shareAt + share*merged.rowBytes()
	}
	sending.gathering = func(q *queue) {
		common, share := k.counts()
		shareAt, size := layOut()
		if common > 0 {
			pack.launch(q, packing{rows: common, ranges: op.Ranks, fromStride: unmerged.width, toStride: size / 4})
		}
		q.launch(merge, driver.Grid{share, op.Ranks * heads}, none, in.from(common), int64(share*in.stride),
			merged.in(outbox, shareAt), int64(size/merged.format.Size()), none)
		q.allToAll(op.Ranks, inbox.at, outbox.at, size)
	}
	merging.gathering = func(q *queue) {
		common, share := k.counts()
		shareAt, size := layOut()
		if common > 0 {
			q.launch(merge, driver.Grid{common, heads}, none, received, int64(size/4), out, int64(0), k.sentTable)
		}
		unpack := unpackShares
		unpack.from = merged.in(inbox, shareAt)
		unpack.launch(q, packing{rows: share, ranges: op.Ranks, fromStride: size / merged.format.Size(),
			toRows: k.sentRows(0, common)})
	}
}
