package driver

import "unsafe"

// TensorMap is TMA's opaque description of a matrix. On the device it must be aligned to 64 bytes.
type TensorMap struct{ Opaque [16]uint64 }

// TiledMatrix is a matrix of bytes that TMA copies in boxes of BoxRows rows of 128 bytes, with the 128-byte swizzle.
type TiledMatrix struct {
	Data Address
	// Each row has RowBytes bytes, and rows are Pitch bytes apart. Data and Pitch are multiples of 16.
	Rows, RowBytes, Pitch int
	BoxRows               int
}

// EncodeTensorMap needs compute capability 9.0 or later.
func (s *Stream) EncodeTensorMap(m TiledMatrix) TensorMap {
	encoded := new([2]TensorMap) // it has room for a map at any alignment
	padding := -uintptr(unsafe.Pointer(encoded)) % 64
	aligned := (*TensorMap)(unsafe.Add(unsafe.Pointer(encoded), padding))
	sizes := [2]uint64{uint64(m.RowBytes), uint64(m.Rows)}
	pitch := uint64(m.Pitch)
	box := [2]uint32{128, uint32(m.BoxRows)}
	steps := [2]uint32{1, 1}
	s.call("cuTensorMapEncodeTiled", uintptr(unsafe.Pointer(aligned)), mapOfBytes, uintptr(len(sizes)), uintptr(m.Data),
		uintptr(unsafe.Pointer(&sizes)), uintptr(unsafe.Pointer(&pitch)), uintptr(unsafe.Pointer(&box)),
		uintptr(unsafe.Pointer(&steps)), mapNotInterleaved, mapSwizzle128, mapPromote256, mapFillZeros)
	return *aligned
}
