package cuda

import (
	"errors"
	"math"

	"lathe/internal/arith"
	"lathe/internal/graph"
)

// This file puts quantized per-head matrices on the tensor cores, if their blocks are too narrow for a chain each.
// MLA's key matrices are such, because transposing them gives every input a scale of its own.
//
// These matrices are a small share of a model, so the device holds them in BF16. A code times its scale has up to 32
// significant bits, so each weight becomes the exact sum of up to four BF16 terms. A row has all its smallest terms
// first, and the GEMM reads a head's inputs once for each term. A global scale is still applied to the sum.

// needsWidening reports whether only narrow blocks keep a GEMM's per-head matrices off the tensor cores.
func (p *plan) needsWidening(g *gemm) bool {
	_, _, inputs := g.Matrix.Matrices()
	perHead := !g.linear && g.Router == nil && g.up == nil && !g.In.OutputRowsOnly
	return perHead && p.rounds() && inputs%16 == 0 && g.Matrix.Scales != nil && scaleBlock(g.Matrix) == 0
}

// widenHeads gives a GEMM the BF16 terms of its matrices, and lists the operations that repeat its inputs.
func (f *fuser) widenHeads(g *gemm) {
	if f.widened[g.Matrix] == nil {
		f.widened[g.Matrix] = widenedCopy(g.Matrix)
	}
	op := *g.GroupedLinear
	op.Matrix = f.widened[g.Matrix]
	heads := 1
	if g.InputStride() > 0 {
		heads = g.Assignments()
	}
	for range termsOf(g.Matrix) - 1 {
		longer := &graph.Value{Width: op.In.Width + g.In.Width}
		f.add(&graph.Concat{A: op.In, B: g.In, Heads: heads, Out: longer})
		op.In = longer
	}
	g.GroupedLinear = &op
}

// significantBits counts the implicit bit too.
var significantBits = map[arith.DType]int{arith.F32: 24, arith.F16: 11, arith.BF16: 8, arith.FP8: 4, arith.E8M0: 1}

// termsOf returns how many BF16 numbers hold any code of a weight times any scale.
func termsOf(w *graph.Weight) int {
	codeBits := w.Scheme.Element.Bits()
	switch {
	case w.DType == arith.FP8:
		codeBits = significantBits[arith.FP8]
	case w.Scheme.ScalesWeights():
		codeBits = 2
	}
	return ceilDiv(codeBits+significantBits[w.Scheme.ScaleType], significantBits[arith.BF16])
}

func widenedCopy(source *graph.Weight) *graph.Weight {
	matrices, outputs, inputs := source.Matrices()
	w := &graph.Weight{Name: source.Name, Shape: []int{matrices, outputs, termsOf(source) * inputs}, DType: arith.BF16,
		Data: termReader{source}, GlobalScales: source.GlobalScales}
	w.Scheme.Global = source.Scheme.Global
	return w
}

// A termReader is an io.ReaderAt that widens whole rows of a weight as they are read.
type termReader struct{ source *graph.Weight }

func (r termReader) ReadAt(dst []byte, offset int64) (int, error) {
	w := r.source
	_, _, inputs := w.Matrices()
	terms := termsOf(w)
	rowBytes := terms * inputs * arith.BF16.Size()
	if int(offset)%rowBytes != 0 || len(dst)%rowBytes != 0 {
		return 0, errors.New("a widened weight can be read only in whole rows")
	}
	first, rows := int(offset)/rowBytes, len(dst)/rowBytes
	stored := make([]byte, rows*w.RowBytes())
	if err := w.Read(stored, first*w.RowBytes()); err != nil {
		return 0, err
	}
	scales, err := w.ReadScales(first, rows)
	if err != nil {
		return 0, err
	}
	for row, own := range scales {
		for input := range inputs {
			block := input / w.Scheme.Block.Inputs
			code := w.Scheme.Code(stored[row*w.RowBytes():], input)
			if own.ZeroPoints != nil {
				code -= own.ZeroPoints[block]
			}
			rest := float64(code) * float64(own.Blocks[block])
			for term := terms - 1; term >= 0; term-- {
				leading := leadingBF16(rest)
				arith.BF16.Store(dst[row*rowBytes:], term*inputs+input, float32(leading))
				rest -= leading
			}
		}
	}
	return len(dst), nil
}

// leadingBF16 keeps a number's first eight significant bits.
func leadingBF16(v float64) float64 {
	const droppedBits = 53 - 8
	return math.Float64frombits(math.Float64bits(v) >> droppedBits << droppedBits)
}
