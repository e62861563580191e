package cuda

import (
	"unsafe"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// A frame is one step in flight, with the pinned memory that the device reads and writes for it.
type frame struct {
	stream *driver.Stream
	chunks []driver.Pinned
	chunk  int // the index of the chunk being filled
	used   int

	batch    *graph.Batch
	masks    backend.MaskSource // may be nil
	seqs     []stagedSeq        // parallel to batch.Seqs
	patches  []kernel.Patch
	results  []sample.Scored
	experts  []uint16           // the routed experts of each row of the target pass
	accepted []int32            // the accepted rows of each sequence
	drafts   []graph.DraftToken // the drafter's tokens, one sequence after another

	begin, copied, end driver.Event
	hasSideCopies      bool // the step has copies on the side stream
	// If hasDraftPass, the draft passes end at drafted. If hasSeeds, the MTP head starts at sampled.
	drafted, sampled       driver.Event
	hasDraftPass, hasSeeds bool
	// lacksMasks says that some masks are to come from the MaskSource. The drafts that they depend on are in pinned
	// memory at downloaded.
	lacksMasks bool
	downloaded driver.Event
	// queued says that the previous step was still in flight when this one was submitted.
	queued bool
}

// A stagedSeq is one sequence of a frame's batch, with what the host has decided for it.
type stagedSeq struct {
	*graph.Seq
	slot *slot
	// deviceDrafts is how many of the device's drafts the target pass computes.
	deviceDrafts int
	// usedOutputs is how many of the output rows may be accepted. The others have no mask.
	usedOutputs int
	// tail receives the slot's tokens from index tailStart on, if the masks depend on device drafts.
	tail      []int32
	tailStart int
	// top receives the alternatives of each output row of the target pass, one row after another.
	top []sample.Scored
}

// outputs returns the number of the sequence's output rows in the target pass.
func (s *stagedSeq) outputs() int { return s.Outputs + len(s.HostDrafts) + s.deviceDrafts }

// certainRows returns how many of the sequence's rows will be accepted, whatever is sampled and whatever the masks are.
func (s *stagedSeq) certainRows() int {
	if s.DefersMasks() {
		return 0
	}
	return s.Rows
}

// A chunk of chunkBytes holds any ordinary step. A step with millions of new tokens or hundreds of masks adds chunks,
// which the frame keeps. With several ranks, a frame starts with up to maxFrameBytes more.
const chunkBytes, maxFrameBytes = 4 << 20, 128 << 20

func newFrame(s *driver.Stream, room int) *frame {
	return &frame{stream: s, chunks: []driver.Pinned{s.Pin(room)}, begin: s.NewEvent(), copied: s.NewEvent(),
		end:     s.NewEvent(),
		drafted: s.NewEvent(), sampled: s.NewEvent(), downloaded: s.NewEvent()}
}

func (f *frame) reset(b *graph.Batch, masks backend.MaskSource) {
	f.batch = b
	f.masks = masks
	f.lacksMasks = false
	f.seqs = f.seqs[:0]
	f.hasDraftPass = false
	f.experts = nil
	f.rewind()
}

// rewind makes the pinned memory free for reuse. The device must have finished with it.
func (f *frame) rewind() {
	f.chunk = 0
	f.used = 0
	f.patches = f.patches[:0]
}

// place returns room for n values in pinned memory.
func place[T any](f *frame, n int) []T {
	size := ceilDiv(n*sizeOf[T](), 16) * 16
	for f.used+size > len(f.chunks[f.chunk]) {
		f.chunk++
		f.used = 0
		if f.chunk == len(f.chunks) {
			f.chunks = append(f.chunks, f.stream.Pin(max(size, chunkBytes)))
		}
	}
	f.used += size
	return driver.View[T](f.chunks[f.chunk][f.used-size : f.used])[:n]
}

func addressOf[T any](pinned []T) kernel.Pointer[T] {
	return kernel.Pointer[T](uintptr(unsafe.Pointer(unsafe.SliceData(pinned))))
}

// pin copies values into memory that kernels can read during the step. An empty slice gives a null pointer.
func pin[T any](f *frame, values []T) kernel.Pointer[T] {
	if len(values) == 0 {
		return 0
	}
	room := place[T](f, len(values))
	copy(room, values)
	return addressOf(room)
}

// patch schedules a write of values into a table on the device, from an index on. It returns the table's address.
func patch[T any](f *frame, table *buffer, index int, values ...T) kernel.Pointer[T] {
	from := kernel.Pointer[uint32](pin(f, values))
	to := pointer[uint32](table) + kernel.Pointer[uint32](index*sizeOf[T]())
	f.copyWords(to, from, len(values)*sizeOf[T]()/4)
	return pointer[T](table)
}

// copyWords schedules a copy as part of the next patches. Either side may be in pinned memory.
func (f *frame) copyWords(to, from kernel.Pointer[uint32], words int) {
	for ; words > 0; words -= kernel.PatchWords {
		f.patches = append(f.patches, kernel.Patch{To: to, From: from, Words: int32(min(words, kernel.PatchWords))})
		from += 4 * kernel.PatchWords
		to += 4 * kernel.PatchWords
	}
}

// applyPatches queues the kernel that carries out the patches so far.
func (f *frame) applyPatches(q *queue) {
	q.launch(uploadKernel, driver.Grid{len(f.patches), 1}, pin(f, f.patches))
	f.patches = f.patches[:0]
}
