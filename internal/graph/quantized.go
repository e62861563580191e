package graph

import (
	"slices"

	"lathe/internal/arith"
	"lathe/internal/quant"
)

// This file has the methods of Weight that concern quantized matrices.

// ScaleGrid returns the arrangement of a quantized weight's scales.
func (w *Weight) ScaleGrid() quant.Grid {
	_, outputs, inputs := w.Matrices()
	return w.Scheme.Grid(outputs, inputs)
}

// SetScheme marks a matrix as quantized. The caller must then bind Data, and the Data of each of Companions.
func (w *Weight) SetScheme(s quant.Scheme) {
	w.SetDType(s.Element.DType())
	w.Scheme = s
	if s.Layout != quant.SeparateScales {
		return
	}
	groups, outputs, _ := w.Matrices()
	grid := w.ScaleGrid()
	blocks := groups * grid.Rows * grid.Columns
	w.Scales = &Weight{Name: w.Name + "_scale", Shape: []int{blocks}, DType: s.ScaleType}
	if s.BlockZeroPoints {
		w.ZeroPoints = &Weight{Name: w.Name + "_zero_point", Shape: []int{blocks}, DType: arith.U8}
	}
	if s.Global != quant.NoGlobalScale {
		w.GlobalScales = &Weight{Name: w.Name + "_global_scale", Shape: []int{groups * outputs}, DType: arith.F32}
	}
}

// SetDType marks a weight as not quantized. The caller must then bind Data.
func (w *Weight) SetDType(dtype arith.DType) {
	w.DType = dtype
	w.Scheme = quant.Scheme{}
	w.Scales, w.ZeroPoints, w.GlobalScales = nil, nil, nil
}

// Companions returns those of Scales, ZeroPoints and GlobalScales that the weight has.
func (w *Weight) Companions() []*Weight {
	all := []*Weight{w.Scales, w.ZeroPoints, w.GlobalScales}
	return slices.DeleteFunc(all, func(c *Weight) bool { return c == nil })
}

// TotalBytes returns the size of the weight together with its companions.
func (w *Weight) TotalBytes() int {
	total := w.Bytes()
	for _, companion := range w.Companions() {
		total += companion.Bytes()
	}
	return total
}

// ReadScales returns the scales of some rows of a quantized weight. Rows are numbered through all its matrices, and
// count is at least one. It reads only what those rows need.
func (w *Weight) ReadScales(first, count int) ([]quant.RowScales, error) {
	if w.Scales == nil {
		return w.readScalesInRows(first, count)
	}
	_, outputs, _ := w.Matrices()
	grid := w.ScaleGrid()
	startOf := func(row int) int { return grid.Index(row/outputs, row%outputs, 0) }
	from := startOf(first)
	blocks := startOf(first+count-1) + grid.Columns - from
	scales, err := w.Scales.floatRange(from, blocks)
	if err != nil {
		return nil, err
	}
	zeroPoints, err := w.ZeroPoints.floatRange(from, blocks)
	if err != nil {
		return nil, err
	}
	globals, err := w.GlobalScales.floatRange(first, count)
	if err != nil {
		return nil, err
	}
	rows := make([]quant.RowScales, count)
	for i := range rows {
		at := startOf(first+i) - from
		rows[i].Blocks = scales[at:][:grid.Columns]
		if zeroPoints != nil {
			rows[i].ZeroPoints = zeroPoints[at:][:grid.Columns]
		}
		if globals != nil {
			rows[i].Global = globals[i]
		}
	}
	return rows, nil
}

func (w *Weight) readScalesInRows(first, count int) (rows []quant.RowScales, _ error) {
	stored := make([]byte, count*w.RowBytes())
	if err := w.Read(stored, first*w.RowBytes()); err != nil {
		return nil, err
	}
	_, _, inputs := w.Matrices()
	for row := range slices.Chunk(stored, w.RowBytes()) {
		rows = append(rows, quant.RowScales{Blocks: w.Scheme.AppendRowScales(nil, row, inputs)})
	}
	return rows, nil
}

// floatRange reads some elements of a vector. It returns nil if the vector is nil.
func (w *Weight) floatRange(first, count int) ([]float32, error) {
	if w == nil {
		return nil, nil
	}
	stored := make([]byte, count*w.DType.Size())
	if err := w.Read(stored, first*w.DType.Size()); err != nil {
		return nil, err
	}
	numbers := make([]float32, count)
	for i := range numbers {
		numbers[i] = w.DType.Load(stored, i)
	}
	return numbers, nil
}
