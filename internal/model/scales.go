package model

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/quant"
	"lathe/internal/quant/packing"
)

// This file binds quantized weights. Package quant describes the formats, and package packing reads them.

// quantizable returns the weights that may be quantized: n-gram tables, and the matrices of matmuls. It excludes tied
// embeddings, and matrices that the checkpoint stores as convolutions.
func quantizable(p *graph.Program) map[*graph.Weight]bool {
	found := map[*graph.Weight]bool{}
	for _, op := range p.AllOps() {
		switch op := op.(type) {
		case *graph.Linear:
			found[op.Matrix] = op.Matrix.Alias == "" && len(layouts(op.Matrix)[0][0].Shape) == 2
		case *graph.GroupedLinear:
			found[op.Matrix] = true
		case *graph.NGram:
			found[op.Table] = true
		}
	}
	return found
}

// Randomize binds the weights to random numbers, with the dtype and the quantization that the config declares.
func (m *Model) Randomize() { m.randomize(m.declaredDType) }

// AssumeFormats gives each weight the smallest dtype or quantization that the checkpoint is likely to have, so that
// the model can be sized before its weights are downloaded.
func (m *Model) AssumeFormats() { m.randomize(arith.BF16) }

func (m *Model) randomize(dtype arith.DType) {
	m.Program.Randomize(dtype)
	if m.quantization == nil {
		return
	}
	var top struct {
		Text any `json:"text_config"`
	}
	_ = decode(m.config, &top) // cannot fail, since Build has read the config
	names := notNested
	if top.Text != nil {
		names = cmp.Or(m.nesting, insideModel)
	}
	for w, allowed := range quantizable(m.Program) {
		if !allowed {
			continue
		}
		format := m.quantization.Format(moduleOf(names.apply(w.Name)))
		if !format.Quantized() || w.Host && !m.quantization.QuantizedTables {
			continue
		}
		scheme := schemeFor(format, w, layouts(w)[0])
		if w.Host {
			scheme = tableScheme(w, arith.F32)
		}
		w.RandomizeQuantized(scheme)
		m.formats[format.String()] = true
	}
}

// Formats names the formats of the quantized weights that have been bound.
func (m *Model) Formats() []string { return slices.Sorted(maps.Keys(m.formats)) }

// moduleOf returns the name by which a config refers to a tensor.
func moduleOf(tensor string) string { return strings.TrimSuffix(tensor, ".weight") }

// matrixRows returns the number of rows of each matrix in a piece's tensor. Each matrix starts a new row of blocks.
func matrixRows(p graph.Piece) int { return p.Shape[len(p.Shape)-2] }

func pieceColumns(p graph.Piece) int { return p.Shape[len(p.Shape)-1] }

// schemeFor adapts the checkpoint's format to a weight that is assembled from pieces. The pieces' edges need not lie on
// the checkpoint's blocks, so the weight gets the largest blocks that each lie within one of the checkpoint's.
func schemeFor(format quant.Format, w *graph.Weight, pieces []graph.Piece) quant.Scheme {
	_, outputs, inputs := w.Matrices()
	if format.PerTensor() {
		return format.SchemeFor(inputs)
	}
	s := format.SchemeFor(pieceColumns(pieces[0]))
	blockRows := s.Block.Outputs
	start := 0 // the piece's first row in the weight's matrix
	for _, p := range pieces {
		// The piece's start and the first block edge within the piece must both be edges of the weight's blocks.
		toEdge := (blockRows - p.First%matrixRows(p)%blockRows) % blockRows
		if toEdge >= p.Rows {
			toEdge = 0
		}
		s = s.SliceOutputs(start, toEdge)
		if !w.Transposed {
			start = (start + p.Rows) % outputs
		}
	}
	if w.Transposed {
		s.Block = quant.Block{Outputs: s.Block.Inputs, Inputs: s.Block.Outputs}
	}
	return s
}

// tableScheme returns the scheme of an n-gram table, which has a single scale.
func tableScheme(w *graph.Weight, scaleType arith.DType) quant.Scheme {
	s := quant.BlockFP8(quant.Block{Outputs: w.Shape[0], Inputs: w.Shape[1]})
	s.ScaleType = scaleType
	return s
}

// bindTableScale completes an n-gram table whose Data has been bound to FP8 codes.
func (b *binder) bindTableScale(w *graph.Weight) error {
	name := layouts(w)[1][0].Tensor + "_scale"
	if _, ok := b.Tensor(b.onDisk(name)); !ok {
		return fmt.Errorf("tensor %s is FP8, and the checkpoint lacks its scales, %s; %s",
			b.onDisk(w.Name), b.onDisk(name), mismatchRemedy)
	}
	t, dtype, err := b.takeFloats(name, []int{1})
	if err != nil {
		return err
	}
	if dtype == arith.FP8 {
		return packing.WrongType(t)
	}
	w.SetScheme(tableScheme(w, dtype))
	w.Data = quant.E4M3.RejectNaN(w.Data)
	w.Scales.Name = t.Name
	w.Scales.Data = packing.Scalar(t, dtype)
	return nil
}

// openMatrix opens a piece's tensor in the first of the formats that fits it.
func (b *binder) openMatrix(p graph.Piece, formats []quant.Format) (*packing.Matrix, error) {
	firstErr := packing.ErrOtherFormat
	for _, format := range formats {
		matrix, err := b.source.Open(b.onDisk(p.Tensor), p.Shape, format)
		if err == nil {
			for _, name := range matrix.Tensors {
				b.used[name] = true
			}
			return matrix, nil
		}
		if errors.Is(firstErr, packing.ErrOtherFormat) {
			firstErr = err
		}
	}
	return nil, firstErr
}

// openMatrices opens the tensor of each piece. They must all have the same format.
func (b *binder) openMatrices(pieces []graph.Piece) ([]*packing.Matrix, error) {
	formats := b.quantization.Candidates(moduleOf(b.onDisk(pieces[0].Tensor)))
	matrices := make([]*packing.Matrix, len(pieces))
	for i, p := range pieces {
		if i > 0 && p.Tensor == pieces[i-1].Tensor {
			matrices[i] = matrices[i-1]
			continue
		}
		codes, ok := b.source.Find(b.onDisk(p.Tensor))
		if !ok {
			return nil, b.lacks(p.Tensor)
		}
		matrix, err := b.openMatrix(p, formats)
		otherFormat := errors.Is(err, packing.ErrOtherFormat)
		switch {
		case otherFormat && i == 0:
			return nil, packing.WrongType(codes)
		case otherFormat, err == nil && i > 0 && matrix.Format != formats[0]:
			return nil, fmt.Errorf("tensor %s in %s is not stored like %s, in %v; they must have the same format",
				codes.Name, codes.File, matrices[0].Tensors[0], formats[0])
		case err != nil:
			return nil, err
		}
		matrices[i] = matrix
		formats = []quant.Format{matrix.Format}
	}
	return matrices, nil
}

// bindQuantized binds a matrix, or a group of them, whose pieces hold codes.
func (b *binder) bindQuantized(w *graph.Weight, pieces []graph.Piece) error {
	matrices, err := b.openMatrices(pieces)
	if err != nil {
		return err
	}
	format := matrices[0].Format
	b.formats[format.String()] = true
	w.Random = nil
	w.SetScheme(schemeFor(format, w, pieces))

	var codes, scales, zeroPoints, globalScales pieceReader
	for i, p := range pieces {
		matrix := matrices[i]
		codes.append(pieceCodes(w, p, matrix.Codes))
		scales.append(pieceGrid(w, p, matrix.Scales, w.Scales.DType.Size(), format.PerTensor()))
		if w.ZeroPoints != nil {
			zeroPoints.append(pieceGrid(w, p, matrix.ZeroPoints, 1, format.PerTensor()))
		}
		if w.GlobalScales != nil {
			globalScales.append(pieceGrid(w, p, matrix.GlobalScales, arith.F32.Size(), true))
		}
	}
	w.Data = &codes
	w.Scales.Data = &scales
	if w.ZeroPoints != nil {
		w.ZeroPoints.Data = &zeroPoints
	}
	if w.GlobalScales != nil {
		w.GlobalScales.Data = &globalScales
	}
	return nil
}

// pieceCodes returns a piece's part of a weight's codes.
func pieceCodes(w *graph.Weight, p graph.Piece, codes packing.Rows) *io.SectionReader {
	rows := codes.Section(p.First, p.Rows)
	if w.Transposed {
		return transpose(rows, p.Rows, pieceColumns(p), w.Scheme.Element.Bits())
	}
	return rows
}

// pieceGrid returns a piece's part of a weight's scales or zero points, whose elements have the given size in bytes.
// If the grid has one number for each tensor, that number is repeated for each output.
func pieceGrid(w *graph.Weight, p graph.Piece, grid packing.Grid, size int, perTensor bool) *io.SectionReader {
	outputs := p.Rows
	step := w.Scheme.Block.Outputs
	if w.Transposed {
		outputs = pieceColumns(p)
		step = w.Scheme.Block.Inputs
	}
	if perTensor {
		return grid.Sample(p.First, 0).Section(0, outputs)
	}
	blockRows := (p.Rows + step - 1) / step
	rows := grid.Sample(p.First, step).Section(0, blockRows)
	if w.Transposed {
		return transpose(rows, blockRows, grid.RowBytes/size, 8*size)
	}
	return rows
}

// lastComponentIs reports whether a tensor's name ends in one of the given names. Fused experts' tensors join such a
// name to their own with an underscore.
func lastComponentIs(tensor string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return strings.HasSuffix(tensor, "."+name) || strings.HasSuffix(tensor, "_proj_"+name)
	})
}

// isActivationScale reports whether a tensor serves only to quantize activations, which Lathe never does.
func isActivationScale(tensor string) bool {
	return lastComponentIs(tensor, "input_scale", "input_global_scale", "input_zero_point", "input_scale_ub",
		"activation_scale", "output_scale", "output_zero_point")
}

// isAttentionScale reports whether a tensor serves only to quantize the KV cache or the arithmetic of attention.
func isAttentionScale(tensor string) bool {
	return lastComponentIs(tensor, "k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale",
		"k_zero_point", "v_zero_point", "q_zero_point")
}

// isPlaceholderBias reports whether a tensor is the bias of zeros that AutoGPTQ gives a module that has none.
func (b *binder) isPlaceholderBias(tensor string) bool {
	module, isBias := strings.CutSuffix(tensor, ".bias")
	if !isBias || !b.used[module+".qweight"] {
		return false
	}
	t, _ := b.Tensor(tensor)
	return packing.AllZero(t)
}
