package parallel

import (
	"io"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/quant"
	"lathe/internal/spec/selfdraft"
)

// A part is range number `number` of a dimension that is split into `of` ranges. The ranges' lengths differ by at most
// one, and the longer ranges come first.
type part struct{ number, of int }

var all = part{0, 1}

func (p part) start(n int) int { return p.number*(n/p.of) + min(p.number, n%p.of) }

func (p part) length(n int) int { return part{p.number + 1, p.of}.start(n) - p.start(n) }

// The axes of a weight. A vector has only outputs.
const (
	groups = iota
	outputs
	inputs
)

// A share is a key of builder.weights. It identifies a part of a weight along an axis. If own is set, it identifies a
// weight that already belongs to the rank.
type share struct {
	*graph.Weight
	axis int
	part
	own bool
}

// slice returns the rank's shard of a weight, and adds the shard to the rank's program. It returns nil if w is nil.
func (b *builder) slice(w *graph.Weight, axis int, p part) *graph.Weight {
	if p == all {
		axis = outputs
	}
	key := share{Weight: w, axis: axis, part: p}
	if w == nil || b.weights[key] != nil {
		return b.weights[key]
	}
	source := selfdraft.Source(w)
	own := cut(source, axis, p)
	if source != w {
		// The drafter's quantized copy cannot be sliced, so the rank quantizes its own shard of the source.
		own = selfdraft.QuantizedCopy(*own)
		// The target pass is sharded first, so the rank already has the matching shard of a target model's matrix.
		own.QuantizedFrom = b.weights[share{Weight: w.QuantizedFrom, axis: axis, part: p}]
	}
	b.weights[key] = own
	b.weights[share{Weight: own, own: true}] = own
	b.own.Weights = append(b.own.Weights, own)
	return own
}

// A box is the position and size of a shard within the whole weight, along each axis.
type box struct{ whole, first, size [3]int }

// cut returns a weight that reads one part of w along an axis.
func cut(w *graph.Weight, axis int, p part) *graph.Weight {
	own := *w
	if p == all {
		for _, companion := range []**graph.Weight{&own.Scales, &own.ZeroPoints, &own.GlobalScales} {
			if *companion != nil {
				*companion = new(**companion)
			}
		}
		return &own
	}
	b := box{whole: [3]int{1, w.Len(), 1}}
	dimension := 0
	if len(w.Shape) > 1 {
		b.whole[groups], b.whole[outputs], b.whole[inputs] = w.Matrices()
		dimension = len(w.Shape) - 3 + axis
	} else if w.Groups > 0 {
		b.whole = [3]int{w.Groups, w.Len() / w.Groups, 1}
	}
	b.size = b.whole
	b.first[axis] = p.start(b.whole[axis])
	b.size[axis] = p.length(b.whole[axis])
	own.Layouts = nil
	own.Random = nil
	own.Data = boxReader{b, w.Data, w.DType.Size()}
	own.Shape = slices.Clone(w.Shape)
	own.Shape[dimension] = b.size[axis]
	switch {
	case w.Groups > 0:
		own.Groups = b.size[groups]
		own.Shape[0] = b.size[groups] * b.size[outputs]
	case !w.Scheme.Quantized():
	case w.Host:
		own.Scales = new(*w.Scales)
		own.Scheme.Block = quant.Block{Outputs: own.Shape[0], Inputs: own.Shape[1]} // a table has a single scale
	default:
		cutQuantized(&own, w, b)
	}
	return &own
}

// A boxReader reads a shard's elements in row-major order. It reads nothing of the source outside the box.
type boxReader struct {
	box
	source       io.ReaderAt
	elementBytes int
}

func (r boxReader) ReadAt(dst []byte, offset int64) (n int, err error) {
	// A run is a range of the shard's bytes that is also contiguous in the source.
	rowBytes := r.size[inputs] * r.elementBytes
	runBytes := rowBytes
	if r.size[inputs] == r.whole[inputs] {
		runBytes *= r.size[outputs]
	}
	for n < len(dst) {
		at := int(offset) + n
		group := at / rowBytes / r.size[outputs]
		output := at / rowBytes % r.size[outputs]
		if group >= r.size[groups] {
			return n, io.EOF
		}
		sourceRow := (r.first[groups]+group)*r.whole[outputs] + r.first[outputs] + output
		from := (sourceRow*r.whole[inputs]+r.first[inputs])*r.elementBytes + at%rowBytes
		want := min(len(dst)-n, runBytes-at%runBytes)
		got, err := r.source.ReadAt(dst[n:n+want], int64(from))
		n += got
		if got < want {
			return n, err
		}
	}
	return n, nil
}
