package packing

import (
	"fmt"
	"io"

	"lathe/internal/checkpoint"
)

// Rows is a table whose rows have the same size.
type Rows struct {
	RowBytes int
	// Read fills dst, which is a whole number of rows, starting with row first.
	Read func(dst []byte, first int) error
	// readPart, if set, fills dst from within one row. Both dst's length and the offset are multiples of partBytes.
	// Ranks read such parts, and would otherwise each unpack every row in full.
	readPart func(dst []byte, row, offset int) error
}

// Section returns count rows, starting with row first, as bytes that can be read at any offset.
func (r Rows) Section(first, count int) *io.SectionReader {
	return io.NewSectionReader(rowReader(r), int64(first*r.RowBytes), int64(count*r.RowBytes))
}

const partBytes = 4

type rowReader Rows

func (r rowReader) ReadAt(dst []byte, offset int64) (n int, err error) {
	for n < len(dst) {
		at := int(offset) + n
		whole := (len(dst) - n) / r.RowBytes * r.RowBytes
		if at%r.RowBytes == 0 && whole > 0 {
			if err := r.Read(dst[n:n+whole], at/r.RowBytes); err != nil {
				return n, err
			}
			n += whole
			continue
		}
		part := dst[n:min(len(dst), n+r.RowBytes-at%r.RowBytes)]
		if r.readPart != nil && len(part)%partBytes == 0 && at%r.RowBytes%partBytes == 0 {
			if err := r.readPart(part, at/r.RowBytes, at%r.RowBytes); err != nil {
				return n, err
			}
			n += len(part)
			continue
		}
		row := make([]byte, r.RowBytes)
		if err := r.Read(row, at/r.RowBytes); err != nil {
			return n, err
		}
		n += copy(part, row[at%r.RowBytes:])
	}
	return n, nil
}

func readFull(t io.ReaderAt, dst []byte, offset int) error {
	if n, err := t.ReadAt(dst, int64(offset)); n < len(dst) {
		return err
	}
	return nil
}

func storedRows(t io.ReaderAt, rowBytes int) Rows {
	return Rows{
		RowBytes: rowBytes,
		Read:     func(dst []byte, first int) error { return readFull(t, dst, first*rowBytes) },
		readPart: func(dst []byte, row, offset int) error { return readFull(t, dst, row*rowBytes+offset) },
	}
}

// after returns rows that can be read only if check succeeds.
func (r Rows) after(check func() error) Rows {
	return Rows{RowBytes: r.RowBytes, Read: func(dst []byte, first int) error {
		if err := check(); err != nil {
			return err
		}
		return r.Read(dst, first)
	}}
}

// then returns rows that are passed to f, which may change them, after each read.
func (r Rows) then(f func(rows []byte) error) Rows {
	return Rows{RowBytes: r.RowBytes, Read: func(dst []byte, first int) error {
		if err := r.Read(dst, first); err != nil {
			return err
		}
		return f(dst)
	}}
}

// maxGatherBytes bounds the buffer of a gather.
const maxGatherBytes = 1 << 18

// gather returns the table whose row i is made by convert from row index(i) of r. Nearby rows are read together.
func (r Rows) gather(rowBytes int, index func(i int) int, convert func(dst, src []byte, i int)) Rows {
	return Rows{RowBytes: rowBytes, Read: func(dst []byte, first int) error {
		end := first + len(dst)/rowBytes
		var buffer []byte
		for i := first; i < end; {
			from := index(i)
			last := i
			for last+1 < end && index(last+1) >= index(last) && (index(last+1)-from)*r.RowBytes < maxGatherBytes {
				last++
			}
			size := (index(last) - from + 1) * r.RowBytes
			if size > len(buffer) {
				buffer = make([]byte, size)
			}
			if err := r.Read(buffer[:size], from); err != nil {
				return err
			}
			for ; i <= last; i++ {
				convert(dst[(i-first)*rowBytes:][:rowBytes], buffer[(index(i)-from)*r.RowBytes:][:r.RowBytes], i)
			}
		}
		return nil
	}}
}

func sameRow(i int) int { return i }

func copyRow(dst, src []byte, _ int) { copy(dst, src) }

// A Grid has a row of scales or zero points for each block of a Matrix's outputs.
type Grid struct {
	Rows
	// blockOutputs is the number of outputs that share a row. Each matrix, of matrixOutputs, starts a new row.
	blockOutputs, matrixOutputs int
}

// Sample returns the table that has the grid's rows for the outputs first, first+step, first+2*step, and so on.
func (g Grid) Sample(first, step int) Rows {
	if g.blockOutputs == 1 && step == 1 {
		return Rows{RowBytes: g.RowBytes, Read: func(dst []byte, i int) error { return g.Read(dst, first+i) }}
	}
	rowsPerMatrix := ceilDiv(g.matrixOutputs, g.blockOutputs)
	return g.gather(g.RowBytes, func(i int) int {
		output := first + i*step
		return output/g.matrixOutputs*rowsPerMatrix + output%g.matrixOutputs/g.blockOutputs
	}, copyRow)
}

// checkAll returns a check that reads a tensor in chunks, and fails if one of them is not valid. offset is in bytes.
func checkAll(t *checkpoint.Tensor, problem string, valid func(chunk []byte, offset int) bool) func() error {
	return func() error {
		size := int(t.Size())
		buffer := make([]byte, min(size, maxGatherBytes))
		for offset := 0; offset < size; offset += len(buffer) {
			chunk := buffer[:min(len(buffer), size-offset)]
			if err := readFull(t, chunk, offset); err != nil {
				return err
			}
			if !valid(chunk, offset) {
				return fmt.Errorf("tensor %s in %s %s", t.Name, t.File, problem)
			}
		}
		return nil
	}
}
