package packing

import (
	"io"
	"slices"

	"lathe/internal/checkpoint"
)

// Transpose returns weights in which each matrix of the named tensors is transposed as it is read. Those tensors must
// have three dimensions, and elements of whole bytes.
func Transpose(weights *checkpoint.Weights, names []string) *checkpoint.Weights {
	bands := &bandCache{}
	var transposed []*checkpoint.Tensor
	for _, name := range names {
		if t, _ := weights.Tensor(name); !slices.Contains(t.Shape, 0) {
			transposed = append(transposed, bands.transposeGroup(t))
		}
	}
	return weights.Replacing(transposed)
}

func (c *bandCache) transposeGroup(t *checkpoint.Tensor) *checkpoint.Tensor {
	groups, rows, columns := t.Shape[0], t.Shape[1], t.Shape[2]
	matrixBytes := t.Size() / int64(groups)
	size := int(matrixBytes) / (rows * columns)
	matrices := make([]Rows, groups)
	for i := range matrices {
		stored := t.View(t.Shape[1:], io.NewSectionReader(t, int64(i)*matrixBytes, matrixBytes))
		matrices[i] = c.transposed(stored, rows, 8*size, rows*size, copyColumns(size))
	}
	all := Rows{RowBytes: rows * size}
	all.Read = func(dst []byte, first int) error {
		for len(dst) > 0 {
			count := min(len(dst)/all.RowBytes, columns-first%columns)
			if err := matrices[first/columns].Read(dst[:count*all.RowBytes], first%columns); err != nil {
				return err
			}
			dst = dst[count*all.RowBytes:]
			first += count
		}
		return nil
	}
	if partBytes%size == 0 {
		all.readPart = func(dst []byte, row, offset int) error {
			return matrices[row/columns].readPart(dst, row%columns, offset)
		}
	}
	return t.View([]int{groups, columns, rows}, all.Section(0, groups*columns))
}

// copyColumns returns the unpacker for elements of the given size in bytes, which only moves them.
func copyColumns(size int) unpacker {
	return func(dst []byte, b band, first, count int) {
		for column := range count {
			to := dst[column*b.rows*size:][:b.rows*size]
			from := b.data[(first+column)*size:]
			switch size { // a call of copy for each element would take several times as long
			case 1:
				for row := range to {
					to[row] = from[row*b.stride]
				}
			case 2:
				for row := range b.rows {
					*(*[2]byte)(to[2*row:]) = [2]byte(from[row*b.stride:])
				}
			default:
				for row := range b.rows {
					copy(to[row*size:][:size], from[row*b.stride:])
				}
			}
		}
	}
}
