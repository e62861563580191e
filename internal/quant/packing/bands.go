package packing

import (
	"slices"
	"sync"

	"lathe/internal/checkpoint"
)

// A band is a range of columns of a stored tensor, from all its rows. One output of a transposed tensor needs a little
// of every row, so neighbouring outputs are read together and cached.
type band struct {
	data         []byte
	rows, stride int
}

const (
	// A band has about bandBytes, but takes at least minRunBytes from each row, because each run is a system call.
	bandBytes   = 1 << 20
	minRunBytes = 512
	cachedBands = 16
)

type bandKey struct {
	tensor *checkpoint.Tensor
	// offset is the position of the band's first byte in a row.
	offset int
}

// A bandCache keeps the bands that were used last. It reuses their buffers, so loading makes no garbage.
type bandCache struct {
	mu sync.Mutex
	// recent has the slots in order of use, the latest last.
	recent []*bandSlot
}

type bandSlot struct {
	// assigned is guarded by the cache's mutex. It runs ahead of loaded while a band is being read.
	assigned bandKey

	mu     sync.RWMutex
	loaded bandKey
	band   band
}

func (c *bandCache) slot(key bandKey) *bandSlot {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.recent, func(s *bandSlot) bool { return s.assigned == key })
	if i < 0 && len(c.recent) < cachedBands {
		c.recent = slices.Insert(c.recent, 0, &bandSlot{})
	}
	i = max(i, 0)
	slot := c.recent[i]
	slot.assigned = key
	c.recent = append(slices.Delete(c.recent, i, i+1), slot)
	return slot
}

// use calls f with the band that has runBytes from each of the tensor's rows. f must not keep the band.
func (c *bandCache) use(key bandKey, rows, runBytes int, f func(band)) error {
	slot := c.slot(key)
	slot.mu.RLock()
	if slot.loaded == key {
		defer slot.mu.RUnlock()
		f(slot.band)
		return nil
	}
	slot.mu.RUnlock()

	slot.mu.Lock()
	defer slot.mu.Unlock()
	if slot.loaded != key {
		slot.loaded = bandKey{}
		if err := slot.band.read(key, rows, runBytes); err != nil {
			return err
		}
		slot.loaded = key
	}
	f(slot.band)
	return nil
}

func (b *band) read(key bandKey, rows, runBytes int) error {
	storedRowBytes := int(key.tensor.Size()) / rows
	b.rows = rows
	b.stride = storedRowBytes
	whole := runBytes >= storedRowBytes
	if !whole {
		const cacheLine = 64
		b.stride = runBytes + cacheLine // a power of two would put a whole column in one set of the CPU's cache
	}
	b.data = slices.Grow(b.data[:0], rows*b.stride)[:rows*b.stride]
	if whole {
		return readFull(key.tensor, b.data, 0)
	}
	runBytes = min(runBytes, storedRowBytes-key.offset)
	for row := range rows {
		if err := readFull(key.tensor, b.data[row*b.stride:][:runBytes], row*storedRowBytes+key.offset); err != nil {
			return err
		}
	}
	return nil
}

// An unpacker writes a row to dst for each of count outputs. first counts from the band's first output. The band may
// have only some of the tensor's rows.
type unpacker func(dst []byte, b band, first, count int)

// transposed returns a row of rowBytes for each output of a tensor. In each of the tensor's storedRows, an output has
// the given number of bits.
func (c *bandCache) transposed(t *checkpoint.Tensor, storedRows, bits, rowBytes int, unpack unpacker) Rows {
	runBytes := max(1, bandBytes/storedRows/minRunBytes) * minRunBytes
	bandOutputs := runBytes * 8 / bits
	useBandOf := func(output int, f func(band)) error {
		return c.use(bandKey{tensor: t, offset: output / bandOutputs * runBytes}, storedRows, runBytes, f)
	}
	read := func(dst []byte, first int) error {
		for len(dst) > 0 {
			within := first % bandOutputs
			count := min(len(dst)/rowBytes, bandOutputs-within)
			if err := useBandOf(first, func(b band) { unpack(dst, b, within, count) }); err != nil {
				return err
			}
			dst = dst[count*rowBytes:]
			first += count
		}
		return nil
	}
	readPart := func(dst []byte, output, offset int) error {
		return useBandOf(output, func(b band) {
			b.data = b.data[offset*storedRows/rowBytes*b.stride:]
			b.rows = len(dst) * storedRows / rowBytes
			unpack(dst, b, output%bandOutputs, 1)
		})
	}
	return Rows{RowBytes: rowBytes, Read: read, readPart: readPart}
}

// Columns returns a row for each of the columns first, first+step, first+2*step and so on, of an unquantized matrix.
// The matrix has storedRows rows, and its elements have the given size in bytes. first is less than step, and
// step*size is a power of two.
func (s *Source) Columns(t *checkpoint.Tensor, storedRows, size, first, step int) Rows {
	return s.bands.transposed(t, storedRows, 8*size*step, storedRows*size, func(dst []byte, b band, from, count int) {
		for i := range count {
			column := b.data[((from+i)*step+first)*size:]
			to := dst[i*b.rows*size:]
			for row := range b.rows {
				copy(to[row*size:][:size], column[row*b.stride:])
			}
		}
	})
}
