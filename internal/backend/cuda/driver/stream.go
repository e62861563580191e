package driver

import (
	"slices"
	"time"
	"unsafe"
)

// Address is a device pointer, or a pointer to pinned host memory.
type Address uint64

// Stream is a CUDA stream. It owns whatever is created through it, and one goroutine at a time may use it. After a call
// fails, later calls do nothing, so callers check Err only where they need a result. An error inside a kernel appears
// at some later call, and destroys the device's context.
type Stream struct {
	device   *Device
	handle   uintptr
	err      error
	releases []func()
	// blasWorkspace is null unless UseOwnBLASWorkspace has been called.
	blasWorkspace Address
}

// NewStream returns a stream that does not synchronize with any other.
func (d *Device) NewStream() *Stream {
	s := &Stream{device: d}
	s.call("cuStreamCreate", uintptr(unsafe.Pointer(&s.handle)), streamAlone)
	s.own("cuStreamDestroy_v2", s.handle)
	return s
}

//go:uintptrescapes
func (s *Stream) call(name string, args ...uintptr) {
	if s.err == nil {
		s.err = s.device.call(name, args...)
	}
}

// allocate is like call, but after a refusal it has the spare memory released, and tries again.
//
//go:uintptrescapes
func (s *Stream) allocate(name string, args ...uintptr) {
	if s.err != nil {
		return
	}
	s.err = s.device.call(name, args...)
	// Even if nothing is left to release, another goroutine may have released it since the refusal.
	for released := true; s.err != nil && released; {
		released = ReleaseSpareMemory()
		s.err = s.device.call(name, args...)
	}
}

// own makes Close release the handle that the last call created.
func (s *Stream) own(release string, handle uintptr) {
	if s.err == nil {
		// A release fails only if the context is lost.
		s.releases = append(s.releases, func() { _ = s.device.call(release, handle) })
	}
}

// Err returns the first error.
func (s *Stream) Err() error { return s.err }

// Finish waits for all the work so far.
func (s *Stream) Finish() error {
	s.call("cuStreamSynchronize", s.handle)
	return s.err
}

// Close waits, then frees everything.
func (s *Stream) Close() {
	if len(s.releases) > 0 {
		_ = s.device.call("cuStreamSynchronize", s.handle)
	}
	for _, release := range slices.Backward(s.releases) {
		release()
	}
	s.releases = nil
}

// Alloc returns device memory with undefined contents, aligned to 256 bytes.
func (s *Stream) Alloc(size int) (at Address) {
	s.allocate("cuMemAlloc_v2", uintptr(unsafe.Pointer(&at)), uintptr(size))
	s.own("cuMemFree_v2", uintptr(at))
	return at
}

// Pinned is host memory that the device can copy, read and write while the host does other things.
type Pinned []byte

// Address returns the memory's address in kernels. Under unified addressing, that is its host address.
func (p Pinned) Address() Address { return Address(uintptr(unsafe.Pointer(unsafe.SliceData(p)))) }

// View returns the memory as values of a type.
func View[T any](p Pinned) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p))/unsafe.Sizeof(*new(T)))
}

// Pin returns pinned memory with undefined contents. If the stream has failed it returns ordinary
// memory, which the caller may fill to no effect.
func (s *Stream) Pin(size int) Pinned {
	if pinned := s.TryPin(size); pinned != nil {
		return pinned
	}
	return make(Pinned, size)
}

// TryPin is like Pin, but returns nil after an error. It is for sizes that are too large to take from the heap instead.
func (s *Stream) TryPin(size int) Pinned {
	var at uintptr
	s.allocate("cuMemHostAlloc", uintptr(unsafe.Pointer(&at)), uintptr(size), pinForDevice)
	s.own("cuMemFreeHost", at)
	if s.err != nil {
		return nil
	}
	return unsafe.Slice(pointerTo[byte](at), size)
}

// Upload queues a copy to the device. The source must not change until it has run.
func (s *Stream) Upload(to Address, from Pinned) {
	s.call("cuMemcpyHtoDAsync_v2", uintptr(to), uintptr(from.Address()), uintptr(len(from)), s.handle)
}

// Download queues a copy from the device.
func (s *Stream) Download(to Pinned, from Address) {
	s.call("cuMemcpyDtoHAsync_v2", uintptr(to.Address()), uintptr(from), uintptr(len(to)), s.handle)
}

// Zero queues the clearing of device memory.
func (s *Stream) Zero(at Address, size int) { s.Fill(at, size, 0) }

// Fill queues the setting of every byte of some device memory.
func (s *Stream) Fill(at Address, size int, value byte) {
	s.call("cuMemsetD8Async", uintptr(at), uintptr(value), uintptr(size), s.handle)
}

// Event marks a point in a stream's work.
type Event uintptr

// NewEvent returns an event that records its time.
func (s *Stream) NewEvent() (e Event) {
	s.call("cuEventCreate", uintptr(unsafe.Pointer(&e)), 0)
	s.own("cuEventDestroy_v2", uintptr(e))
	return e
}

// Record moves an event to the end of the work so far.
func (s *Stream) Record(e Event) { s.call("cuEventRecord", uintptr(e), s.handle) }

// WaitEvent makes this stream's later work wait for an event, as last recorded on any stream.
func (s *Stream) WaitEvent(e Event) { s.call("cuStreamWaitEvent", s.handle, uintptr(e), 0) }

// Await waits until the device has reached an event.
func (s *Stream) Await(e Event) { s.call("cuEventSynchronize", uintptr(e)) }

// Elapsed returns the device's time between two events that it has reached.
func (s *Stream) Elapsed(from, to Event) time.Duration {
	var milliseconds float32
	s.call("cuEventElapsedTime", uintptr(unsafe.Pointer(&milliseconds)), uintptr(from), uintptr(to))
	return time.Duration(float64(milliseconds) * float64(time.Millisecond))
}
