package cuda

import (
	"lathe/internal/arith"
	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// A collectivePlanner plans the all-reduce among tensor-parallel ranks, and the exchanges in exchange.go.
//
// NCCL only moves bytes here. Its own all-reduce adds in an order that depends on the size of the message, so a
// row's bits would depend on its batch.
type collectivePlanner struct {
	// All collectives send from outbox and receive into inbox.
	outbox, inbox *buffer
	custom        bool // as in Options.CustomAllReduce
}

// maxOneShotRows is the largest bucket with a one-shot all-reduce, in which every rank gets and adds all the partial
// sums. A larger bucket uses two shots, which send less: each rank adds up its own share of the numbers, and the shares
// are then all-gathered. Both add in the order of the ranks, so they give the same bits.
const maxOneShotRows = kernel.PeerRows

// addAllReduce plans NCCL's part of an all-reduce, and returns the call that finishes it in the next row kernel. NCCL
// sends a bucket's spare rows and padding too, since a CUDA graph fixes the sizes of its messages.
func (cp *collectivePlanner) addAllReduce(p *plan, op *graph.AllReduce) rowCall {
	const threads = 256
	in := p.as(op.In, arith.F32)
	maxRows := p.maxRows(op.In)
	inbox, total := in, in
	inbox.buffer = p.grow(&cp.inbox, max(maxRows, op.Ranks*min(maxRows, maxOneShotRows))*in.rowBytes())
	total.buffer = p.grow(&cp.outbox, maxRows*in.rowBytes())
	custom := cp.custom && in.width <= kernel.PeerWidth
	spec := p.kernel("all_reduce", "THREADS=%d", threads)
	p.add(op.In, &task{name: "all-reduce", kind: backend.AllReduceKernel, issue: func(q *queue, rows int) {
		numbers := rows * in.stride
		if rows > maxOneShotRows {
			share := numbers / op.Ranks
			ownShare := total.at + driver.Address(4*share*q.gpu.link.Rank)
			q.allToAll(op.Ranks, inbox.at, in.address(), 4*share)
			q.launch(spec, driver.Grid{min(ceilDiv(share, threads), 8*p.card.SMs), 1},
				inbox.buffer, op.Ranks, int64(share), ownShare)
			q.allGather(op.Ranks, total.at, ownShare, 4*share)
		} else if !custom {
			q.allGather(op.Ranks, inbox.at, in.address(), 4*numbers)
		}
	}})

	byShots := func(cType string, oneShot, twoShots any) parameter {
		return parameter{cType, func(_ *queue, rows int) any {
			if rows > maxOneShotRows {
				return twoShots
			}
			return oneShot
		}}
	}
	bucket := parameter{"int", func(_ *queue, rows int) any { return rows }}
	peers := parameter{"Peers*", func(q *queue, rows int) any {
		if rows > maxOneShotRows {
			return driver.Address(0)
		}
		return q.gpu.mailbox.table
	}}
	return call("all_reduce", workArg, op.In, byShots("Rows<f32>", inbox, total), bucket, byShots("int", op.Ranks, 1),
		peers).with(op.Ranks, custom)
}
