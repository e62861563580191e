package cuda

import (
	"fmt"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// ropeWarps is the number of heads that a block of rope_and_cache.cu takes.
const ropeWarps = 4

func ropeAndCacheKernel(p *plan, headDim int, cache view, queries arith.DType, valueNorm bool) kernel.Spec {
	return p.kernel("rope_and_cache", "HEAD_DIM=%d DIM=%d WARPS=%d CACHED=%s QUERY=%s VALUE_NORM=%t",
		headDim, padded(headDim), ropeWarps, cache.cached(), cType(queries), valueNorm)
}

// addRopeAndCache plans the kernel ahead of attention, except in MLA. It applies the norms and RoPE if the stage has
// them, and writes the queries and the KV cache.
func addRopeAndCache(p *plan, s *attentionOp, a attentionLayer) {
	qs, ks, vs := p.views[s.q], p.views[s.k], p.views[s.v]
	_, angles := p.fusedRope(s.qRope)
	var qWeight, kWeight *buffer
	var eps float32
	if s.qNorm != nil {
		qWeight, kWeight = p.vector(s.qNorm.Weight), p.vector(s.kNorm.Weight)
		eps = s.qNorm.Eps
	}
	kvHeads := a.KVHeads
	if a.NonCausal {
		kvHeads = 0 // a WriteKV has filled the cache
	}
	spec := ropeAndCacheKernel(p, a.HeadDim, a.cache, a.queries.format, s.vNorm != nil)
	rowBytes := 4*(qs.width+ks.width+vs.width) + a.queries.rowBytes() + a.cache.width*a.cache.format.Size()
	p.add(s.Out, &task{name: "RoPE and cache", cost: bytesPerRow(rowBytes), issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, ceilDiv(a.Heads+kvHeads, ropeWarps)}, p.step, qs, ks, vs, qWeight, kWeight,
			eps, angles, angles.width/2, a.Heads, kvHeads, a.queries, a.cache, a.tableAt)
	}})
}

// addWriteKV runs the same kernel without queries, norms or RoPE.
func addWriteKV(p *plan, op *graph.WriteKV) {
	ks, vs := p.views[op.K], p.views[op.V]
	cache := p.cache.views[op.Cache]
	heads := op.Cache.Heads
	spec := ropeAndCacheKernel(p, op.K.Width/heads, cache, cache.format, false)
	p.add(op.K, &task{name: "write KV", issue: func(q *queue, rows int) {
		var none view
		q.launch(spec, driver.Grid{rows, ceilDiv(heads, ropeWarps)}, p.step, none, ks, vs, none.buffer, none.buffer,
			float32(0), none, 0, 0, heads, none, cache, 0)
	}})
}

// A fusedRope is a RoPE that a kernel applies as it reads its queries. The zero value is none.
type fusedRope struct {
	dim, pairs  int
	interleaved bool
}

func (r fusedRope) macros() string {
	return fmt.Sprintf("ROPE_PAIRS=%d ROPE_INTERLEAVED=%t", r.pairs, r.interleaved)
}

// fusedRope describes an operation, which may be nil, and returns its angles.
func (p *plan) fusedRope(op *graph.Rotary) (fusedRope, view) {
	if op == nil {
		return fusedRope{}, view{}
	}
	return fusedRope{op.Rope.HeadDim, len(op.Rope.Freqs), op.Rope.Interleaved}, p.ropeAngles(op.Rope, op.Out)
}

// ropeAngles returns the cosines and sines of each row's angles. The first caller in a pass plans the kernel that
// computes them, and later layers share the result.
func (p *plan) ropeAngles(rope *graph.Rope, like *graph.Value) view {
	if angles, planned := p.angles[rope]; planned {
		return angles
	}
	frequencies := make([]kernel.Frequency, len(rope.Freqs))
	for j, radians := range rope.Freqs {
		frequencies[j].Radians = radians
		if rope.Axes != nil {
			frequencies[j].Axis = int32(rope.Axes[j])
		}
	}
	table := constant(&p.memory, len(frequencies), func() []kernel.Frequency { return frequencies })
	width := 2 * len(frequencies)
	out := view{buffer: reserve[float32](&p.memory, p.limits.Rows*width), width: width, stride: width,
		format: arith.F32}
	p.angles[rope] = out
	spec := p.kernel("rope_angles", "")
	p.add(like, &task{name: "RoPE angles", issue: func(q *queue, rows int) {
		q.launch(spec, driver.Grid{rows, 1}, p.step, table, len(frequencies), rope.Lag, 1+rope.ExtraScale, out)
	}})
	return out
}
