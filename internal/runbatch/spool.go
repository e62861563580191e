package runbatch

import (
	"context"
	"io"
	"os"
)

// spoolCount bounds the replies that are being encoded at once.
const spoolCount = 4

// A spoolPool lends the scratch files in which replies wait for their turn in the output. They cannot wait in memory,
// because a reply with logprobs is about ten times as large in JSON as the memory budget has counted it.
type spoolPool chan *os.File

func newSpoolPool(scratch *scratchFiles) (spoolPool, error) {
	pool := make(spoolPool, spoolCount)
	for range spoolCount {
		f, err := scratch.create()
		if err != nil {
			return nil, err
		}
		pool <- f
	}
	return pool, nil
}

// A spool holds one reply. It borrows a file from its first write until it is closed.
type spool struct {
	pool    spoolPool
	file    *os.File
	written int64
	object  objectScanner
	err     error // of a write to the file
}

func (s *spool) write(ctx context.Context, p []byte) (int, error) {
	if s.file == nil {
		select {
		case s.file = <-s.pool:
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
	}
	n, err := s.file.WriteAt(p, s.written)
	if err != nil {
		s.err = err
	}
	s.written += int64(n)
	_, _ = s.object.Write(p[:n]) // it never fails
	return n, err
}

// reply returns the reply without its newline, or nil unless it is a whole object on one line.
func (s *spool) reply() io.Reader {
	if !s.object.whole() {
		return nil
	}
	return io.NewSectionReader(s.file, 0, s.object.size)
}

func (s *spool) close() {
	if s.file != nil {
		_ = s.file.Truncate(0) // this only frees the disk, since the next reply overwrites the file
		s.pool <- s.file
	}
}
