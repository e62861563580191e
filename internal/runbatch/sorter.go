package runbatch

import (
	"bufio"
	"bytes"
	"container/heap"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
)

// sortBytes is the memory in which a sorter orders a run, and then the memory in which it merges all its runs.
const sortBytes = 4 << 20

// A sorter is an external merge sort of request numbers, by keys of one size. Equal keys keep their requests' order.
type sorter struct {
	file       *os.File
	keyBytes   int
	runRecords int // the length of every run but the last
	pending    [][]byte
	written    int64
}

const numberBytes = 8

func newSorter(scratch *scratchFiles, keyBytes int) (*sorter, error) {
	f, err := scratch.create()
	return &sorter{file: f, keyBytes: keyBytes, runRecords: sortBytes / (keyBytes + numberBytes)}, err
}

func (s *sorter) add(key []byte, request int64) error {
	record := append(make([]byte, 0, s.keyBytes+numberBytes), key...)
	s.pending = append(s.pending, binary.BigEndian.AppendUint64(record, uint64(request)))
	if len(s.pending) < s.runRecords {
		return nil
	}
	return s.writeRun()
}

func (s *sorter) writeRun() error {
	slices.SortFunc(s.pending, bytes.Compare)
	n, err := s.file.Write(bytes.Join(s.pending, nil))
	s.written += int64(n)
	s.pending = nil
	return err
}

// each calls visit in the order of the keys, until it fails. A key is valid only during its call.
func (s *sorter) each(visit func(key []byte, request int64) error) error {
	if err := s.writeRun(); err != nil {
		return err
	}
	recordBytes := s.keyBytes + numberBytes
	runBytes := int64(s.runRecords * recordBytes)
	bufferBytes := sortBytes / int(s.written/runBytes+1)
	var runs runHeap
	for start := int64(0); start < s.written; start += runBytes {
		section := io.NewSectionReader(s.file, start, runBytes)
		r := run{rest: bufio.NewReaderSize(section, bufferBytes), record: make([]byte, recordBytes)}
		if _, err := io.ReadFull(r.rest, r.record); err != nil {
			return err
		}
		heap.Push(&runs, r)
	}

	for len(runs) > 0 {
		r := runs[0]
		request := int64(binary.BigEndian.Uint64(r.record[s.keyBytes:]))
		if err := visit(r.record[:s.keyBytes], request); err != nil {
			return err
		}
		switch _, err := io.ReadFull(r.rest, r.record); {
		case errors.Is(err, io.EOF):
			heap.Pop(&runs)
		case err != nil:
			return err
		default:
			heap.Fix(&runs, 0)
		}
	}
	return nil
}

// A run is a sorted part of the file, and its least record that has not been visited.
type run struct {
	record []byte
	rest   *bufio.Reader
}

type runHeap []run

func (h runHeap) Len() int           { return len(h) }
func (h runHeap) Less(a, b int) bool { return bytes.Compare(h[a].record, h[b].record) < 0 }
func (h runHeap) Swap(a, b int)      { h[a], h[b] = h[b], h[a] }
func (h *runHeap) Push(r any)        { *h = append(*h, r.(run)) }

func (h *runHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
