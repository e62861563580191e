package parallel

import (
	"io"

	"lathe/internal/graph"
	"lathe/internal/quant"
)

// cutQuantized binds the shard of a quantized weight that a box describes. Where the box divides a block, the shard
// gets smaller blocks that repeat the block's scale and zero point.
func cutQuantized(own, whole *graph.Weight, b box) {
	scheme := whole.Scheme
	if b.size[outputs] < b.whole[outputs] {
		scheme = scheme.SliceOutputs(b.first[outputs], b.size[outputs])
	}
	if b.size[inputs] < b.whole[inputs] {
		scheme = scheme.SliceInputs(b.first[inputs], b.size[inputs])
	}
	own.SetScheme(scheme)
	if scheme.Element.Bits() == 4 {
		own.Data = cutNibbles(whole.Data, b)
	}
	own.Scales.Data = cutGrid(whole.Scales, b, whole.ScaleGrid(), own.ScaleGrid())
	if own.ZeroPoints != nil {
		own.ZeroPoints.Data = cutGrid(whole.ZeroPoints, b, whole.ScaleGrid(), own.ScaleGrid())
	}
	if own.GlobalScales != nil {
		b.whole[inputs], b.first[inputs], b.size[inputs] = 1, 0, 1
		own.GlobalScales.Data = boxReader{b, whole.GlobalScales.Data, whole.GlobalScales.DType.Size()}
	}
}

// cutNibbles reads a box of 4-bit codes.
func cutNibbles(source io.ReaderAt, b box) io.ReaderAt {
	first, size := b.first[inputs], b.size[inputs]
	b.whole[inputs] = (b.whole[inputs] + 1) / 2
	b.first[inputs] = first / 2
	b.size[inputs] = (first+size+1)/2 - first/2
	covering := boxReader{b, source, 1}
	if first%2 == 0 {
		return covering
	}
	// The shard starts within a byte, so every code moves by four bits.
	return rowReader{rowBytes: (size + 1) / 2, read: func(row int, dst []byte) error {
		bytes := make([]byte, b.size[inputs]+1)
		_, err := covering.ReadAt(bytes[:b.size[inputs]], int64(row*b.size[inputs]))
		for i := range dst {
			dst[i] = bytes[i]>>4 | bytes[i+1]<<4
		}
		return err
	}}
}

// cutGrid reads a shard's scales or zero points from those of the whole weight.
func cutGrid(source *graph.Weight, b box, whole, own quant.Grid) io.ReaderAt {
	size := source.DType.Size()
	if own.Block == whole.Block {
		return boxReader{box{
			whole: [3]int{b.whole[groups], whole.Rows, whole.Columns},
			first: [3]int{b.first[groups], b.first[outputs] / own.Block.Outputs, b.first[inputs] / own.Block.Inputs},
			size:  [3]int{b.size[groups], own.Rows, own.Columns},
		}, source.Data, size}
	}
	return rowReader{rowBytes: own.Columns * size, read: func(row int, dst []byte) error {
		output := b.first[outputs] + row%own.Rows*own.Block.Outputs
		stored := make([]byte, whole.Columns*size)
		err := source.Read(stored, whole.Index(b.first[groups]+row/own.Rows, output, 0)*size)
		for column := range own.Columns {
			input := b.first[inputs] + column*own.Block.Inputs
			copy(dst[column*size:][:size], stored[input/whole.Block.Inputs*size:])
		}
		return err
	}}
}

// A rowReader is an io.ReaderAt whose rows a function produces.
type rowReader struct {
	rowBytes int
	read     func(row int, dst []byte) error
}

func (r rowReader) ReadAt(dst []byte, offset int64) (n int, _ error) {
	row := make([]byte, r.rowBytes)
	for n < len(dst) {
		at := int(offset) + n
		if err := r.read(at/r.rowBytes, row); err != nil {
			return n, err
		}
		n += copy(dst[n:], row[at%r.rowBytes:])
	}
	return n, nil
}
