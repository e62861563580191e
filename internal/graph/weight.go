package graph

import (
	"bytes"
	"fmt"
	"io"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// Shard says how tensor parallelism splits a matrix among ranks. Package parallel derives the split of every other
// weight and value from these.
type Shard uint8

// The ways to shard a matrix.
const (
	Replicated     Shard = iota
	ColumnParallel       // by outputs
	RowParallel          // by inputs, so each rank computes a partial sum
	GroupParallel        // by whole matrices, such as experts
)

// Weight is a vector, a matrix [outputs, inputs], or a group of matrices [groups, outputs, inputs], such as the experts
// of an MoE layer. A model sets the fields that say where a checkpoint has the weight. Binding sets those from DType
// on.
type Weight struct {
	Name string
	// Alias is a second name under which a checkpoint may hold the same tensor.
	Alias string
	Shape []int
	Shard Shard
	// Layouts lists the ways in which a checkpoint may hold the weight. Each is a list of pieces to concatenate. If
	// Layouts is nil, the weight is the whole tensor Name.
	Layouts [][]Piece
	// Transposed says that each piece is the transpose of one of the group's matrices.
	Transposed bool
	// Groups, if not zero, says that a vector has an equal part for each of that many matrices, as experts' biases do.
	// Such a vector is split among ranks along the same axes as those matrices.
	Groups int
	// Offset is added to each element of a vector when it is converted to float32.
	Offset float32
	// Host keeps a lookup table in host memory, off the device.
	Host bool
	// Draft says that only the drafter uses the weight.
	Draft bool
	// QuantizedFrom is set on the drafter's quantized copy of one of the target model's matrices, and is that matrix.
	QuantizedFrom *Weight

	// DType is the dtype of Data. For a quantized weight it is Scheme.Element.DType().
	DType arith.DType
	// Scheme is zero unless the weight is quantized.
	Scheme quant.Scheme
	// Data is row-major. It is read only while a back end compiles.
	Data io.ReaderAt
	// Random, if set, is the same as Data. It lets a device generate the numbers without an upload.
	Random *Random
	// These vectors are set if Scheme keeps them apart from the codes. Scales and ZeroPoints are in the order of
	// ScaleGrid. GlobalScales has an F32 number for each output of each matrix.
	Scales, ZeroPoints, GlobalScales *Weight
}

// A Piece is a range of rows of a checkpoint's tensor. All dimensions but the last are flattened into rows.
type Piece struct {
	Tensor      string
	Shape       []int
	First, Rows int
	// Columns, if not zero, is the length of a row, in place of the last dimension of Shape.
	Columns int
	// ByInput says that the tensor has gpt-oss's arrangement. Shape is [experts, outputs, inputs], with the gate's
	// outputs before up's, and the piece is one projection of one expert. In the checkpoint, the outputs of gate and up
	// alternate. Unless the tensor is quantized, it is also stored as [experts, inputs, outputs].
	ByInput bool
}

// Whole returns the piece that covers a whole tensor.
func Whole(tensor string, shape ...int) Piece {
	return Piece{Tensor: tensor, Shape: shape, Rows: product(shape[:len(shape)-1])}
}

// Cut returns a range of the piece's rows.
func (p Piece) Cut(first, rows int) Piece {
	p.First += first
	p.Rows = rows
	return p
}

func product(sizes []int) int {
	n := 1
	for _, size := range sizes {
		n *= size
	}
	return n
}

// Len returns the number of elements.
func (w *Weight) Len() int { return product(w.Shape) }

// Matrices returns the number of matrices in the weight, and their shape. The weight must not be a vector.
func (w *Weight) Matrices() (groups, outputs, inputs int) {
	n := len(w.Shape)
	return product(w.Shape[:n-2]), w.Shape[n-2], w.Shape[n-1]
}

// Bytes returns the size of Data, which excludes Companions.
func (w *Weight) Bytes() int { return product(w.Shape[:len(w.Shape)-1]) * w.RowBytes() }

// RowBytes returns the stored size of one output's weights, or of a whole vector.
func (w *Weight) RowBytes() int {
	inputs := w.Shape[len(w.Shape)-1]
	if w.Scheme.Quantized() {
		return w.Scheme.RowBytes(inputs)
	}
	return inputs * w.DType.Size()
}

// SetFloats binds the weight to FP32 numbers.
func (w *Weight) SetFloats(numbers []float32) {
	stored := make([]byte, 4*len(numbers))
	for i, v := range numbers {
		arith.F32.Store(stored, i, v)
	}
	w.DType = arith.F32
	w.Data = bytes.NewReader(stored)
}

// Floats reads the whole weight as float32. For a quantized weight it returns the codes, as quant.Scheme.Code does,
// without applying the scales.
func (w *Weight) Floats() ([]float32, error) {
	stored := make([]byte, w.Bytes())
	if err := w.Read(stored, 0); err != nil {
		return nil, err
	}
	out := make([]float32, w.Len())
	if w.Scheme.Quantized() {
		_, _, inputs := w.Matrices()
		rowBytes := w.RowBytes()
		for i := range out {
			out[i] = w.Scheme.Code(stored[i/inputs*rowBytes:], i%inputs)
		}
		return out, nil
	}
	for i := range out {
		out[i] = w.DType.Load(stored, i)
		if w.Offset != 0 {
			out[i] += w.Offset
		}
	}
	return out, nil
}

// Read fills dst with the stored bytes that start at offset.
func (w *Weight) Read(dst []byte, offset int) error {
	if n, err := w.Data.ReadAt(dst, int64(offset)); n < len(dst) {
		return fmt.Errorf("reading tensor %s: %w", w.Name, err)
	}
	return nil
}

// Integers is a short tensor of 64-bit integers. Values holds defaults until the tensor is bound to a checkpoint.
type Integers struct {
	Name   string
	Values []int64
}

// Stored returns every tensor that a back end reads: the weights and their companions.
func (p *Program) Stored() (all []*Weight) {
	for _, w := range p.Weights {
		all = append(all, w)
		all = append(all, w.Companions()...)
	}
	return all
}

// WeightBytes returns the stored size of the target model's weights, scales included.
func (p *Program) WeightBytes() int { return p.bytes(false) }

// DraftBytes returns the stored size of the weights that only the drafter uses, scales included.
func (p *Program) DraftBytes() int { return p.bytes(true) }

func (p *Program) bytes(draft bool) (total int) {
	for _, w := range p.Weights {
		if w.Draft == draft {
			total += w.TotalBytes()
		}
	}
	return total
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
