package runbatch

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"unicode"
)

// A line is a line of a file that is not blank.
type line struct {
	// text has no spaces or byte-order mark at its ends. It is valid until the next line is read.
	text   []byte
	offset int64 // of text in the file
	size   int64 // from offset to the next line
	number int64 // from 1, as an editor counts
	// tooLong says that text is only the line's start.
	tooLong bool
	// ended says that a newline follows, which only a file's last line can lack.
	ended bool
}

// isPadding includes the byte-order mark, which also starts a later line in files that were joined, and the zeros that
// a file system may leave at a file's end when the power fails.
func isPadding(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' || r == 0 }

// eachLine calls visit for each line that is not blank, until it fails. It keeps at most limit bytes of a line.
func eachLine(ctx context.Context, file io.ReaderAt, limit int, visit func(line) error) error {
	reader := bufio.NewReaderSize(io.NewSectionReader(file, 0, math.MaxInt64), 256<<10)
	var kept []byte
	var start int64
	for number := int64(1); ctx.Err() == nil; number++ {
		kept = kept[:0]
		var size int64
		err := bufio.ErrBufferFull
		for errors.Is(err, bufio.ErrBufferFull) {
			var piece []byte
			piece, err = reader.ReadSlice('\n')
			if size == 0 {
				text := bytes.TrimLeftFunc(piece, isPadding)
				start += int64(len(piece) - len(text))
				piece = text
			}
			size += int64(len(piece))
			kept = append(kept, piece[:min(len(piece), limit-len(kept))]...)
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}

		l := line{text: bytes.TrimRightFunc(kept, isPadding), offset: start, size: size, number: number,
			tooLong: size > int64(limit), ended: err == nil}
		if len(l.text) > 0 {
			if err := visit(l); err != nil {
				return err
			}
		}
		if !l.ended {
			return nil
		}
		start += size
	}
	return context.Cause(ctx)
}
