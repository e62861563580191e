package packing

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/checkpoint"
	"lathe/internal/quant"
)

var floatDTypes = []arith.DType{arith.BF16, arith.F16, arith.F32}

const (
	// maxE8M0 is the largest scale whose product with 6, the largest FP4 number, is finite in BF16.
	maxE8M0 = 252
	// maxE4M3 is the largest number. The codes above it are NaN or negative.
	maxE4M3 = 0x7e
	// maxScale leaves room for the factor by which a matmul multiplies the scales of FP8 codes.
	maxScale = math.MaxFloat32 / arith.FP8Unit
)

func invalidScale(t *checkpoint.Tensor, problem string) error {
	return fmt.Errorf("tensor %s in %s holds a scale that is %s; download it again, or use another release",
		t.Name, t.File, problem)
}

// checkScales returns a function that checks scales of a tensor. Negative floats are valid, and AutoRound writes them.
func checkScales(t *checkpoint.Tensor, dtype arith.DType) func(scales []byte) error {
	return func(scales []byte) error {
		switch {
		case dtype == arith.E8M0 && slices.Max(scales) > maxE8M0:
			return invalidScale(t, "NaN or too large")
		case dtype == arith.FP8 && slices.Max(scales) > maxE4M3:
			return invalidScale(t, "NaN or negative")
		case dtype == arith.E8M0 || dtype == arith.FP8:
			return nil
		}
		for i := range len(scales) / dtype.Size() {
			if scale := dtype.Load(scales, i); !(-maxScale <= scale && scale <= maxScale) {
				return invalidScale(t, "NaN, infinite or too large")
			}
		}
		return nil
	}
}

// widened returns a table of numbers in F32.
func widened(r Rows, dtype arith.DType) Rows {
	if dtype == arith.F32 {
		return r
	}
	columns := r.RowBytes / dtype.Size()
	return r.gather(4*columns, sameRow, func(dst, src []byte, _ int) {
		for i := range columns {
			arith.F32.Store(dst, i, dtype.Load(src, i))
		}
	})
}

// grid takes a row-major tensor that has an element of the given size for each block. A block of no outputs is a whole
// matrix, and then a single element may serve all the matrices.
func (o *opener) grid(t *checkpoint.Tensor, size int, block quant.Block) (Grid, error) {
	if block.Outputs > 0 {
		columns := o.gridColumns()
		err := o.take(t, ceilDiv(o.outputs, block.Outputs), columns)
		return Grid{storedRows(t, columns*size), block.Outputs, o.outputs}, err
	}
	if SameShape(t.Shape, nil) {
		o.Tensors = append(o.Tensors, t.Name)
		return Grid{storedRows(t, size), math.MaxInt32, math.MaxInt32}, nil
	}
	return Grid{storedRows(t, size), o.outputs, o.outputs}, o.take(t)
}

func (o *opener) openScales() error {
	names := []string{o.weight + "_scale", o.weight + "_scale_inv"} // despite its name, the second is a factor too
	allowed := floatDTypes
	switch {
	case o.Format.Packing == quant.ExpertBlocks:
		names = []string{o.weight + "_scales"}
		allowed = []arith.DType{arith.E8M0}
	case o.Format.Element == quant.E2M1:
		names = names[:1]
		allowed = []arith.DType{o.Format.ScaleType}
	case o.Format.Element == quant.E4M3:
		allowed = slices.Concat(floatDTypes, []arith.DType{arith.E8M0})
		if o.Format.Block.Outputs > 1 {
			slices.Reverse(names) // so that an error has the usual name
		}
	}
	t, err := o.need("scales", names...)
	if err != nil {
		return err
	}
	dtype, err := scaleDType(t, allowed...)
	if err != nil {
		return err
	}
	o.Scales, err = o.grid(t, dtype.Size(), o.Format.Block)
	if o.Format.Element == quant.E4M3 {
		o.Scales.Rows = widened(o.Scales.Rows, dtype)
		dtype = arith.F32
	}
	o.Format.ScaleType = dtype
	o.Scales.Rows = o.Scales.then(checkScales(t, dtype))
	return err
}

func (o *opener) openGlobalScales() error {
	if o.Format.Global == quant.NoGlobalScale {
		return nil
	}
	isDivisor := o.Format.Global == quant.GlobalDivisor
	name := o.weight + "_scale_2"
	if isDivisor {
		name = o.weight + "_global_scale"
	}
	t, err := o.need("global scale", name)
	if err != nil {
		return err
	}
	dtype, err := scaleDType(t, floatDTypes...)
	if err != nil {
		return err
	}
	o.GlobalScales, err = o.grid(t, dtype.Size(), quant.Block{})
	o.GlobalScales.Rows = widened(o.GlobalScales.Rows, dtype).then(func(scales []byte) error {
		for i := range len(scales) / 4 {
			scale := arith.F32.Load(scales, i)
			switch {
			case !(0 <= scale && scale <= math.MaxFloat32):
				return invalidScale(t, "NaN, infinite or negative")
			case isDivisor && scale < 0x1p-126:
				return invalidScale(t, "a divisor of zero, or nearly")
			}
		}
		return nil
	})
	return err
}

// checkGroupIndex takes the tensor that gives each input's group, if there is one. The groups must be in order.
func (o *opener) checkGroupIndex(name string) error {
	t, ok := o.Weights.Tensor(name)
	if !ok {
		return nil
	}
	if t.DType != "I32" {
		return WrongType(t)
	}
	group := o.Format.SchemeFor(o.inputs).Block.Inputs
	const problem = "puts the inputs in activation order, which is not supported; use a release without act-order"
	o.checks = append(o.checks, checkAll(t, problem, func(chunk []byte, offset int) bool {
		for at := 0; at < len(chunk); at += 4 {
			if int(binary.LittleEndian.Uint32(chunk[at:])) != (offset+at)/4%o.inputs/group {
				return false
			}
		}
		return true
	}))
	return o.take(t, o.inputs)
}

// Scalar returns a tensor that holds a single scale, which is checked when it is read.
func Scalar(t *checkpoint.Tensor, dtype arith.DType) io.ReaderAt {
	return storedRows(t, dtype.Size()).then(checkScales(t, dtype)).Section(0, 1)
}

// AllZero reports whether a tensor can be read and has only zero bytes.
func AllZero(t *checkpoint.Tensor) bool { return checkAll(t, "", allZero)() == nil }

func allZero(chunk []byte, _ int) bool { return slices.Max(chunk) == 0 }
