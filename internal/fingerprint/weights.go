package fingerprint

import (
	"crypto/sha256"
	"io"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"lathe/internal/graph"
)

// Weights hashes weights while a back end reads them, when their bytes are in the processor's cache anyway. Each row is
// hashed alone, and the rows' hashes are added. So the order and the size of the reads do not change the result.
// Neither do repeated reads, or rows that were never read.
//
// The zero value is ready to use.
type Weights struct {
	watched map[*graph.Weight]*watchedWeight
}

// Watch hashes all later reads of a weight and its companions. Call it before any of those reads has begun.
func (h *Weights) Watch(w *graph.Weight) {
	h.watch(w, w.RowBytes())
	for _, companion := range w.Companions() {
		// A companion is one long vector, which is read together with the rows that it belongs to.
		columns := w.ScaleGrid().Columns
		if companion == w.GlobalScales {
			columns = 1
		}
		h.watch(companion, columns*companion.DType.Size())
	}
}

func (h *Weights) watch(w *graph.Weight, rowBytes int) {
	if h.watched == nil {
		h.watched = map[*graph.Weight]*watchedWeight{}
	}
	if h.watched[w] == nil && w.Bytes() > 0 {
		h.watched[w] = &watchedWeight{ReaderAt: w.Data, rowBytes: rowBytes, unread: []span{{0, w.Bytes() / rowBytes}}}
		w.Data = h.watched[w]
	}
}

// Hash returns a hash of some operations: their order, their settings, and the formats and the content of their
// weights, which must all be watched. No read of those weights may be in progress.
//
// A model's operations hold exactly those settings of config.json that have an effect. A rank's operations also hold
// the parallel layout.
func (h *Weights) Hash(ops []graph.Op) ([sha256.Size]byte, error) {
	e := newEncoder(h)
	return sha256.Sum256(e.encodeAll(ops)), e.err
}

// sum returns the hash of a weight's content. It first reads the rows that the back end has not read whole.
func (h *Weights) sum(w *graph.Weight) (uint64, error) {
	if w.Bytes() == 0 {
		return 0, nil
	}
	watched := h.watched[w]
	if watched == nil {
		panic("fingerprint: the weight " + w.Name + " is not watched")
	}
	const readBytes = 256 << 10
	step := max(1, readBytes/watched.rowBytes)
	var buffer []byte
	for _, rows := range slices.Clone(watched.unread) {
		for first := rows.from; first < rows.to; first += step {
			size := min(step, rows.to-first) * watched.rowBytes
			buffer = slices.Grow(buffer[:0], size)[:size]
			if n, err := watched.ReadAt(buffer, int64(first*watched.rowBytes)); n < size {
				return 0, err
			}
		}
	}
	return watched.sum.Load(), nil
}

// A span is the rows [from, to).
type span struct{ from, to int }

type watchedWeight struct {
	io.ReaderAt
	rowBytes int
	sum      atomic.Uint64

	mu     sync.Mutex
	unread []span // in order
}

func (w *watchedWeight) ReadAt(p []byte, offset int64) (int, error) {
	n, err := w.ReaderAt.ReadAt(p, offset)
	start := int(offset)
	whole := span{(start + w.rowBytes - 1) / w.rowBytes, (start + n) / w.rowBytes}
	var sum uint64
	for _, rows := range w.markRead(whole) {
		for row := rows.from; row < rows.to; row++ {
			sum += placed(xxh3.Hash(p[row*w.rowBytes-start:][:w.rowBytes]), row)
		}
	}
	w.sum.Add(sum)
	return n, err
}

// markRead records that some rows have been read, and returns those that had not been read before.
func (w *watchedWeight) markRead(rows span) (fresh []span) {
	if rows.from >= rows.to {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	first := sort.Search(len(w.unread), func(i int) bool { return w.unread[i].to > rows.from })
	var remaining []span
	for _, s := range w.unread[first:] {
		if s.from >= rows.to {
			break
		}
		fresh = append(fresh, span{max(s.from, rows.from), min(s.to, rows.to)})
		if s.from < rows.from {
			remaining = append(remaining, span{s.from, rows.from})
		}
		if s.to > rows.to {
			remaining = append(remaining, span{rows.to, s.to})
		}
	}
	w.unread = slices.Replace(w.unread, first, first+len(fresh), remaining...)
	return fresh
}

// placed mixes a row's hash with its number, so that swapping two rows changes the sum. It is SplitMix64's finalizer.
func placed(hash uint64, row int) uint64 {
	x := hash + uint64(row)*0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
