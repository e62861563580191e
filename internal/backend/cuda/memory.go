package cuda

import (
	"slices"
	"strings"
	"unsafe"

	"lathe/internal/arith"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/quant"
)

// A buffer is device memory that is planned first and allocated later. A nil buffer is a null pointer.
type buffer struct {
	size int
	// A padded buffer starts as zeros. No kernel writes the padding, and matmuls read it.
	padded bool
	at     driver.Address
}

func (b *buffer) address() driver.Address {
	if b == nil {
		return 0
	}
	return b.at
}

func pointer[T any](b *buffer) kernel.Pointer[T] { return kernel.Pointer[T](b.address()) }

// A view is a matrix within a buffer. The zero view is a null pointer.
type view struct {
	*buffer
	offset        int // in bytes
	width, stride int
	format        arith.DType
	// part says that the view is some columns of a wider matrix, so that no zero padding follows its rows.
	part bool
}

func (v view) address() driver.Address { return v.buffer.address() + driver.Address(v.offset) }

func (v view) rowBytes() int { return v.stride * v.format.Size() }

func (v view) operand() kernel.Operand {
	return kernel.Operand{Data: kernel.Pointer[float32](v.address()), Width: int32(v.width), Stride: int32(v.stride)}
}

func (v view) from(row int) view {
	v.offset += row * v.rowBytes()
	return v
}

func (v view) columns(first, n int) view {
	v.offset += first * v.format.Size()
	v.part = v.part || n < v.width
	v.width = n
	return v
}

// words returns the same rows as 32-bit numbers, for a kernel that only copies them.
func (v view) words() view {
	v.width = v.width * v.format.Size() / 4
	v.stride = v.rowBytes() / 4
	v.format = arith.F32
	return v
}

// cType returns the kernels' name for the view's number type.
func (v view) cType() string { return cType(v.format) }

// cached is cType for a view of the KV cache, where FP8 has no scale.
func (v view) cached() string {
	if v.format == arith.FP8 {
		return "cached8"
	}
	return v.cType()
}

func cType(f arith.DType) string { return strings.ToLower(f.String()) }

// Rows are padded to a multiple of strideUnit numbers. That is the smallest slice that a matmul loads, and it aligns
// rows to 128 bytes.
const strideUnit = 64

func strideOf(width int) int { return ceilDiv(width, strideUnit) * strideUnit }

func newMatrix(rows, width int, format arith.DType) view {
	v := view{width: width, stride: strideOf(width), format: format}
	v.buffer = &buffer{size: rows * v.rowBytes(), padded: v.stride > width}
	return v
}

// memory lists all that a program needs on the device, except the KV cache.
type memory struct {
	weights, working []*buffer
	placements       []placement
	pinned           []placement // embedding tables that stay in pinned host memory
	activations      []activation
	constants        []func(*queue)            // fill in tables once they are allocated
	fastConstants    map[string][]func(*queue) // by family; see fastConstant
}

// A placement says where a weight's rows go.
type placement struct {
	*graph.Weight
	to view
	// repacked says that the rows' codes are reordered. If table is set, the rows are those of the weight's scales.
	repacked bool
	table    *scaleTable
}

func (p placement) rowCount() int {
	if p.table != nil {
		matrices, _, _ := p.Matrices()
		return matrices * p.table.grid.Rows
	}
	return rowsOf(p.Weight)
}

// An activation is a buffer that several values use in turn. They all have one shape and type, so its padding stays
// zero.
type activation struct {
	view
	rows, busyUntil int
	// indices says that the buffer holds only expert or token numbers. They then stay valid even when Profile runs
	// tasks out of order.
	indices bool
}

// matrix plans one matrix that has the rows of several weights of one type and width.
func (m *memory) matrix(weights ...*graph.Weight) view {
	rows := 0
	for _, w := range weights {
		rows += rowsOf(w)
	}
	_, _, inputs := weights[0].Matrices()
	whole := newMatrix(rows, inputs, weights[0].DType)
	if weights[0].Scheme.Layout == quant.Int4Rows {
		// These rows are already padded, and are uploaded as they are. Their stride counts bytes.
		whole.stride = weights[0].RowBytes()
		whole.buffer = &buffer{size: rows * whole.stride, padded: whole.stride > inputs}
	}
	m.weights = append(m.weights, whole.buffer)
	rows = 0
	for _, w := range weights {
		m.placements = append(m.placements, placement{Weight: w, to: whole.from(rows)})
		rows += rowsOf(w)
	}
	return whole
}

func rowsOf(w *graph.Weight) int { return w.Len() / w.Shape[len(w.Shape)-1] }

// vector plans the concatenation of some vectors, widened to FP32. It returns nil if the first is nil.
func (m *memory) vector(weights ...*graph.Weight) *buffer {
	if weights[0] == nil {
		return nil
	}
	b := &buffer{}
	for _, w := range weights {
		to := view{buffer: b, offset: b.size, format: arith.F32}
		m.placements = append(m.placements, placement{Weight: w, to: to})
		b.size += 4 * w.Len()
	}
	m.weights = append(m.weights, b)
	return b
}

// reserve plans working memory for n values of a type.
func reserve[T any](m *memory, n int) *buffer {
	b := &buffer{size: n * sizeOf[T]()}
	m.working = append(m.working, b)
	return b
}

// counters plans n counters for last_block.cuh. They start as zeros, and every launch leaves them so.
func (m *memory) counters(n int) *buffer {
	b := reserve[uint32](m, n)
	b.padded = true
	return b
}

// grow plans a buffer that several stages share, and makes it at least the given size.
func (m *memory) grow(b **buffer, bytes int) *buffer {
	if *b == nil {
		*b = reserve[byte](m, 0)
	}
	(*b).size = max((*b).size, bytes)
	return *b
}

// constant plans a table whose values can be worked out once all buffers have their addresses.
func constant[T any](m *memory, n int, values func() []T) *buffer {
	b := reserve[T](m, n)
	m.constants = append(m.constants, func(q *queue) { write(q, b.at, values()...) })
	return b
}

// activation returns a matrix that nothing else uses between two stages, both included.
func (m *memory) activation(rows, width int, format arith.DType, from, until int) view {
	return m.share(activation{view: view{width: width, format: format}, rows: rows, busyUntil: until}, from)
}

func (m *memory) share(want activation, from int) view {
	i := slices.IndexFunc(m.activations, func(a activation) bool {
		return a.rows == want.rows && a.width == want.width && a.format == want.format && a.indices == want.indices &&
			a.busyUntil < from
	})
	if i < 0 {
		want.view = newMatrix(want.rows, want.width, want.format)
		i = len(m.activations)
		m.activations = append(m.activations, want)
		m.working = append(m.working, want.buffer)
	}
	m.activations[i].busyUntil = want.busyUntil
	return m.activations[i].view
}

func allocate(q *queue, buffers ...*buffer) {
	for _, b := range buffers {
		b.at = q.Alloc(b.size)
		if b.padded {
			q.Zero(b.at, b.size)
		}
	}
}

// footprint adds up buffers as the driver allocates them, with large ones in multiples of 2 MiB.
func footprint(buffers []*buffer) (total int) {
	const block = 2 << 20
	for _, b := range buffers {
		total += b.size
		if b.size > block/2 {
			total += -b.size & (block - 1)
		}
	}
	return total
}

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }

func ceilDiv(a, b int) int { return (a + b - 1) / b }
