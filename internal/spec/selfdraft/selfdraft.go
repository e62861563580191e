// Package selfdraft gives a drafter 4-bit copies of its matrices, in the scheme quant.DraftInt4. These copies are the
// only weights that Lathe ever quantizes, and they affect only which tokens are drafted.
//
// A copy is quantized on the host, a few rows at a time, as a back end reads it, so the host never holds a whole
// matrix. The CPU back end can instead compute the same copy later, from the weights that it has already loaded.
package selfdraft

import (
	"errors"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/backend/cpu/kernel"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// QuantizeDrafter replaces the matrices in a program's draft passes by quantized copies. The weights must be bound.
// A matrix that already has 4 bits is used as it is.
func QuantizeDrafter(p *graph.Program) {
	copies := map[*graph.Weight]*graph.Weight{}
	copyOf := func(matrix *graph.Weight) *graph.Weight {
		if hasFourBits(matrix) {
			return matrix
		}
		if copies[matrix] == nil {
			copies[matrix] = QuantizedCopy(*matrix)
			p.Weights = append(p.Weights, copies[matrix])
		}
		if !matrix.Draft {
			copies[matrix].QuantizedFrom = matrix
		}
		return copies[matrix]
	}
	embeddings := map[*graph.Weight]bool{} // a draft model's may be tied to its LM head
	for _, op := range p.AllOps()[len(p.Ops):] {
		switch op := op.(type) {
		case *graph.Embed:
			embeddings[op.Table] = true
		case *graph.Linear:
			// Matrices with few outputs are routers and gates. They are cheap to read and sensitive to error, so they
			// stay exact.
			if 8*op.Out.Width > op.In.Width {
				op.Matrix = copyOf(op.Matrix)
			}
		case *graph.GroupedLinear:
			op.Matrix = copyOf(op.Matrix)
		}
	}
	// The target model does not use a drafter's own matrices, so only their copies are loaded.
	replaced := func(w *graph.Weight) bool { return w.Draft && copies[w] != nil && !embeddings[w] }
	p.Weights = slices.DeleteFunc(slices.Clone(p.Weights), replaced)
}

func hasFourBits(w *graph.Weight) bool { return w.Scheme.Quantized() && w.Scheme.Element.Bits() <= 4 }

// Shrinks reports whether a self-drafter would read far fewer bytes than its target model. It does not once a third of
// the model's bytes already have 4 bits.
func Shrinks(p *graph.Program) bool {
	fourBit := 0
	for _, w := range p.Weights {
		if hasFourBits(w) && !w.Draft {
			fourBit += w.TotalBytes()
		}
	}
	return 3*fourBit < p.WeightBytes()
}

// Source returns the matrix that a QuantizedCopy is made from. It returns any other weight unchanged.
func Source(w *graph.Weight) *graph.Weight {
	if q, ok := w.Data.(*quantizer); ok {
		return &q.source
	}
	return w
}

// QuantizedCopy returns a copy of a matrix in quant.DraftInt4. The copy's Data can be read only in whole rows.
func QuantizedCopy(source graph.Weight) *graph.Weight {
	w := &graph.Weight{Name: source.Name, Shape: source.Shape, Shard: source.Shard, Draft: true}
	w.SetScheme(quant.DraftInt4)
	w.Data = &quantizer{isa: kernel.Available()[0], source: source}
	return w
}

// A quantizer is an io.ReaderAt that quantizes the rows of a matrix as they are read.
type quantizer struct {
	isa    kernel.ISA
	source graph.Weight
}

// chunkBytes is how much of the source is read at once.
const chunkBytes = 128 << 10

func (q *quantizer) ReadAt(dst []byte, offset int64) (int, error) {
	w := &q.source
	_, _, inputs := w.Matrices()
	rowBytes := quant.DraftInt4.RowBytes(inputs)
	if int(offset)%rowBytes != 0 || len(dst)%rowBytes != 0 {
		return 0, errors.New("selfdraft: a quantized copy can be read only in whole rows")
	}

	firstRow := int(offset) / rowBytes
	rows := len(dst) / rowBytes
	sourceRowBytes := w.RowBytes()
	chunkRows := max(1, chunkBytes/sourceRowBytes)
	chunk := make([]byte, min(chunkRows, rows)*sourceRowBytes)
	padded := make([]float32, (inputs+quant.Int4Group-1)/quant.Int4Group*quant.Int4Group)
	var scales []quant.RowScales
	clear(dst)
	for i := range rows {
		if i%chunkRows == 0 {
			var err error
			scales, err = q.readChunk(chunk, firstRow+i, min(chunkRows, rows-i))
			if err != nil {
				return 0, err
			}
		}
		row := chunk[i%chunkRows*sourceRowBytes:]
		switch {
		case w.DType == arith.U8:
			w.Scheme.Dequantize(padded[:inputs], row, scales[i%chunkRows])
		case w.Scheme.Quantized(): // this is Dequantize, with the conversion to float32 done by a vector kernel
			q.isa.Widen(padded[:inputs], kernel.Width, row, w.DType, inputs)
			w.Scheme.ApplyScales(padded[:inputs], scales[i%chunkRows])
		default:
			q.isa.Widen(padded[:inputs], kernel.Width, row, w.DType, inputs)
		}
		q.isa.QuantizeInt4(dst[i*rowBytes:], padded, inputs)
	}
	return len(dst), nil
}

// readChunk reads some rows of the source, and returns their scales if it is quantized.
func (q *quantizer) readChunk(chunk []byte, first, rows int) ([]quant.RowScales, error) {
	w := &q.source
	if err := w.Read(chunk[:rows*w.RowBytes()], first*w.RowBytes()); err != nil || !w.Scheme.Quantized() {
		return nil, err
	}
	return w.ReadScales(first, rows)
}
