// Package packing reads a checkpoint's quantized matrices as row-major codes, scales and zero points, whichever
// quant.Packing they have. It moves bits and never rounds them.
//
// Opening a matrix checks only names, dtypes and shapes. Values are repacked and checked as a back end reads them, in
// bounded memory. Reads may be concurrent.
package packing

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/quant"
)

// A Source opens the matrices of one checkpoint.
type Source struct {
	Weights *checkpoint.Weights
	bands   bandCache
}

// Matrix is a quantized tensor: a matrix, or a group of them whose rows are numbered through.
type Matrix struct {
	// Format has the ScaleType in which Scales are read.
	Format quant.Format
	Codes  Rows
	// ZeroPoints and GlobalScales are zero unless the format has them. A global scale is one F32 number.
	Scales, ZeroPoints, GlobalScales Grid
	// Tensors names all that the checkpoint stores for the matrix.
	Tensors []string
}

// codeNames returns the names that the codes of a weight have in each packing.
func codeNames(weight string) [quant.GPTQv2 + 1]string {
	qweight := strings.TrimSuffix(weight, "weight") + "qweight"
	return [...]string{
		quant.RowMajor: weight, quant.PackedRows: weight + "_packed", quant.ExpertBlocks: weight + "_blocks",
		quant.AWQ: qweight, quant.GPTQ: qweight, quant.GPTQv2: qweight,
	}
}

// Find returns the tensor that holds a weight or its codes. weight is the name that it would have unquantized.
func (s *Source) Find(weight string) (*checkpoint.Tensor, bool) {
	for _, name := range codeNames(weight) {
		if t, ok := s.Weights.Tensor(name); ok {
			return t, true
		}
	}
	return nil, false
}

// HoldsCodes reports whether a tensor has the dtype of codes, rather than that of unquantized weights.
func HoldsCodes(t *checkpoint.Tensor) bool {
	return slices.Contains([]string{"F8_E4M3", "U8", "I8", "I32"}, t.DType)
}

// ErrOtherFormat says that a weight's codes do not have the name and the dtype that a format gives them.
var ErrOtherFormat = errors.New("the codes are in another format")

// Open returns a weight that has the given format. Its name and its shape are those that it would have unquantized.
func (s *Source) Open(weight string, shape []int, format quant.Format) (*Matrix, error) {
	codes, ok := s.Weights.Tensor(codeNames(weight)[format.Packing])
	if !ok || codes.DType != codeDType(format) {
		return nil, ErrOtherFormat
	}
	n := len(shape)
	o := &opener{
		Source: s, Matrix: &Matrix{Format: format}, weight: weight, codes: codes,
		groups: shape[:n-2], outputs: shape[n-2], inputs: shape[n-1],
	}
	open := o.openRows
	if format.Packing >= quant.AWQ {
		open = o.openColumns
	}
	if err := open(); err != nil {
		return nil, err
	}
	o.Scales.Rows = o.Scales.after(sync.OnceValue(o.runChecks))
	return o.Matrix, nil
}

func codeDType(f quant.Format) string {
	switch {
	case f.Element == quant.E4M3:
		return "F8_E4M3"
	case f.Element == quant.E2M1:
		return "U8"
	case f.Packing == quant.RowMajor:
		return "I8"
	}
	return "I32"
}

// An opener finds the tensors of one Matrix.
type opener struct {
	*Source
	*Matrix
	weight string
	codes  *checkpoint.Tensor
	// groups has the dimensions before the last two.
	groups          []int
	outputs, inputs int
	// checks verify the tensors that are not read otherwise. They run before the first scale is read.
	checks []func() error
}

func (o *opener) runChecks() error {
	for _, check := range o.checks {
		if err := check(); err != nil {
			return err
		}
	}
	return nil
}

// MismatchRemedy ends the errors for tensors that do not fit the config.
const MismatchRemedy = "config.json and the weights must come from the same model; download it again"

// SameShape compares shapes without their dimensions of size one. Those do not affect the layout, and releases differ
// in whether they have them.
func SameShape(a, b []int) bool {
	isOne := func(n int) bool { return n == 1 }
	return slices.Equal(slices.DeleteFunc(slices.Clone(a), isOne), slices.DeleteFunc(slices.Clone(b), isOne))
}

// WrongType returns the error for a tensor whose dtype does not suit its role.
func WrongType(t *checkpoint.Tensor) error {
	return fmt.Errorf("tensor %s in %s has type %s, which is not supported there; "+
		"use a release in BF16, F16 or F32, or in a format that its config.json declares", t.Name, t.File, t.DType)
}

// take checks that a tensor has the given shape for each of the matrices, and adds it to Tensors.
func (o *opener) take(t *checkpoint.Tensor, shape ...int) error {
	shape = slices.Concat(o.groups, shape)
	if !SameShape(t.Shape, shape) {
		return fmt.Errorf("tensor %s in %s has shape %v, but config.json implies %v for %v; %s",
			t.Name, t.File, t.Shape, shape, o.Format, MismatchRemedy)
	}
	o.Tensors = append(o.Tensors, t.Name)
	return nil
}

// need returns the first of the named tensors that exists. role says what they hold.
func (o *opener) need(role string, names ...string) (*checkpoint.Tensor, error) {
	for _, name := range names {
		if t, ok := o.Weights.Tensor(name); ok {
			return t, nil
		}
	}
	return nil, fmt.Errorf("tensor %s is %v, and the checkpoint lacks its %s, %s; %s",
		o.codes.Name, o.Format, role, names[0], MismatchRemedy)
}

// gridColumns returns the number of blocks along the inputs.
func (o *opener) gridColumns() int { return o.Format.SchemeFor(o.inputs).Grid(1, o.inputs).Columns }

// words returns the number of 32-bit words that some codes take.
func (o *opener) words(codes int) int { return ceilDiv(codes*o.Format.Element.Bits(), 32) }

// scaleDType returns the dtype of a tensor of scales, which must be one of those allowed. E8M0 is usually saved as U8.
func scaleDType(t *checkpoint.Tensor, allowed ...arith.DType) (arith.DType, error) {
	for _, dtype := range allowed {
		if t.DType == dtype.String() || t.DType == "U8" && dtype == arith.E8M0 {
			return dtype, nil
		}
	}
	return 0, WrongType(t)
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
