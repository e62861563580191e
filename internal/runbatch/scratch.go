package runbatch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// scratchFiles makes the files that last only as long as a job.
type scratchFiles struct {
	dir   string
	files []*os.File
	// named lists the files that could not be removed while they were open, as on Windows.
	named []string
}

// create returns a file that has no name, so that it vanishes even if the process is killed.
func (s *scratchFiles) create() (*os.File, error) {
	f, err := os.CreateTemp(s.dir, ".lathe-scratch-")
	if err != nil {
		return nil, fmt.Errorf("%w; --output-tmp-dir chooses the folder for scratch files", err)
	}
	s.files = append(s.files, f)
	if os.Remove(f.Name()) != nil {
		s.named = append(s.named, f.Name())
	}
	return f, nil
}

func (s *scratchFiles) close() {
	for _, f := range s.files {
		f.Close()
	}
	for _, name := range s.named {
		os.Remove(name)
	}
}

// A table is an array in a scratch file. T must have a fixed size. An element that was never set is zero.
type table[T any] struct {
	file *os.File
	size int64 // of an element
}

func newTable[T any](scratch *scratchFiles) (table[T], error) {
	f, err := scratch.create()
	return table[T]{file: f, size: int64(binary.Size(new(T)))}, err
}

func (t table[T]) get(i int64) (element T, err error) {
	data := make([]byte, t.size)
	if _, err := t.file.ReadAt(data, i*t.size); err != nil && !errors.Is(err, io.EOF) {
		return element, err
	}
	_, err = binary.Decode(data, binary.LittleEndian, &element)
	return element, err
}

func (t table[T]) set(i int64, element T) error {
	return binary.Write(io.NewOffsetWriter(t.file, i*t.size), binary.LittleEndian, element)
}
