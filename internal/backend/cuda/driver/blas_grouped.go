package driver

import (
	"unsafe"

	"lathe/internal/arith"
)

// groupedGEMMWorks follows NVIDIA's release notes, which call the grouped GEMM experimental. They list it only for
// Hopper and the data-centre Blackwell cards. The faults below need not show at start-up, so those versions are not
// tried at all.
func groupedGEMMWorks(capability, version int) bool {
	switch capability / 10 {
	case 9:
		// The versions from 13.4 until 13.7 may hang when calls share a workspace.
		return version >= 130700
	case 10, 11:
		// Version 13.2 mishandles some empty groups. From 13.7 on results may be wrong, and no fix is announced.
		return version >= 130300 && version < 130700
	}
	return false
}

func (b *BLAS) openGrouped(s *Stream) {
	if !groupedGEMMWorks(s.device.Capability, b.Version) {
		return
	}
	lib, err := openLibrary(b.Path, groupedBLASAPI)
	if err != nil || lib.complete() != nil {
		return
	}
	b.grouped = lib
	pinned := s.Pin(int(unsafe.Sizeof(plainScalars)))
	View[scalars](pinned)[0] = plainScalars
	b.scalars = s.Alloc(len(pinned))
	s.Upload(b.scalars, pinned)
	s.device.GroupedBLAS = s.Finish() == nil
}

// GroupedShape describes independent matmuls, out = x * weightsᵀ, whose sizes only the device knows. The matrices are
// row-major, their rows are aligned to 16 bytes, and out is FP32.
type GroupedShape struct {
	Groups   int
	Operands arith.DType
	// Each of these is a device array with an int32 for each group, which is read when the matmul runs. The fields are
	// as in MatmulShape. A group may have no rows.
	Rows, Outputs, Inputs, WeightStride, XStride, OutStride Address
	// The averages only guide the heuristic.
	AverageRows, AverageOutputs, AverageInputs int
}

// GroupedAlgorithms is Algorithms for a grouped GEMM, without split-K. The device must have GroupedBLAS.
func (b *BLAS) GroupedAlgorithms(s *Stream, p GroupedShape, n int) []*Algorithm {
	q := b.newQuery(s)
	q.grouped = true
	layout := func(f arith.DType, rows, columns, stride Address) uintptr {
		return q.create("cublasLtGroupedMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy",
			blasTypes[f], uintptr(p.Groups), uintptr(columns), uintptr(rows), uintptr(stride))
	}
	q.weights = layout(p.Operands, p.Outputs, p.Inputs, p.WeightStride)
	q.x = layout(p.Operands, p.Rows, p.Inputs, p.XStride)
	q.to = layout(arith.F32, p.Rows, p.Outputs, p.OutStride)
	// With alpha and beta on the host, version 13.7 gives wrong results on Hopper.
	describe(q, blasPointerMode, int32(blasDevicePointers))
	// The header of version 13.3 gives these 32 bits, but the library accepts only 64.
	prefer(q, blasAverageRows, int64(p.AverageRows))
	prefer(q, blasAverageOutputs, int64(p.AverageOutputs))
	prefer(q, blasAverageInputs, int64(p.AverageInputs))
	return q.algorithms(n, false)
}
