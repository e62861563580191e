package model

import (
	"cmp"
	"io"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/quant/packing"
)

// A pieceReader reads the concatenation of a weight's pieces.
type pieceReader struct {
	parts []io.ReaderAt
	ends  []int64 // the offset at which each part ends
}

// add appends a piece of a tensor whose elements have the given size in bytes.
func (r *pieceReader) add(tensor io.ReaderAt, p graph.Piece, size int, transposed bool) {
	columns := cmp.Or(p.Columns, pieceColumns(p))
	part := io.NewSectionReader(tensor, int64(p.First*columns*size), int64(p.Rows*columns*size))
	if transposed {
		part = transpose(part, p.Rows, columns, 8*size)
	}
	r.append(part)
}

func (r *pieceReader) append(part *io.SectionReader) {
	r.parts = append(r.parts, part)
	r.ends = append(r.ends, r.start(len(r.ends))+part.Size())
}

func (r *pieceReader) start(part int) int64 {
	if part == 0 {
		return 0
	}
	return r.ends[part-1]
}

func (r *pieceReader) ReadAt(dst []byte, offset int64) (n int, err error) {
	for i, _ := slices.BinarySearch(r.ends, offset+1); n < len(dst); i++ {
		if i == len(r.parts) {
			return n, io.EOF
		}
		at := offset + int64(n)
		want := int(min(int64(len(dst)-n), r.ends[i]-at))
		got, err := r.parts[i].ReadAt(dst[n:n+want], at-r.start(i))
		n += got
		if got < want {
			return n, err
		}
	}
	return n, nil
}

// transpose returns the transpose of a small matrix whose elements have 4 bits or whole bytes. Each row starts a byte.
// Every read of the result reads the whole matrix.
func transpose(matrix io.ReaderAt, rows, columns, bits int) *io.SectionReader {
	storedRowBytes := (columns*bits + 7) / 8
	rowBytes := (rows*bits + 7) / 8
	size := bits / 8
	read := func(dst []byte, first int) error {
		stored := make([]byte, rows*storedRowBytes)
		if n, err := matrix.ReadAt(stored, 0); n < len(stored) {
			return err
		}
		clear(dst)
		for i := range len(dst) / rowBytes {
			column := first + i
			to := dst[i*rowBytes:]
			for row := range rows {
				from := stored[row*storedRowBytes:]
				if bits == 4 {
					to[row/2] |= from[column/2] >> (column % 2 * 4) & 15 << (row % 2 * 4)
				} else {
					copy(to[row*size:], from[column*size:][:size])
				}
			}
		}
		return nil
	}
	return packing.Rows{RowBytes: rowBytes, Read: read}.Section(0, columns)
}
