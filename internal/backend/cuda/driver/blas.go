package driver

import (
	"cmp"
	"fmt"
	"runtime"
	"unsafe"

	"lathe/internal/arith"
)

// BLASWorkspace is the size that NVIDIA recommends for Hopper and later.
const BLASWorkspace = 32 << 20

// BLAS is cuBLASLt. Matmuls that share a workspace must not run at the same time. They all share one, unless the stream
// that owns their algorithms has called UseOwnBLASWorkspace.
type BLAS struct {
	Path string
	// Version is a number such as 130100.
	Version int

	lib       *library
	handle    uintptr
	workspace Address
	// grouped has the symbols of the grouped GEMM, and scalars its alpha and beta. Both are unset unless
	// Device.GroupedBLAS is true.
	grouped *library
	scalars Address
}

// OpenBLAS loads cuBLASLt, and sets the device's GroupedBLAS. The library is released when the stream closes.
func (s *Stream) OpenBLAS() (*BLAS, error) {
	lib, err := findLibrary("cublasLt", "cublas", s.device.Version/1000, blasAPI)
	if err != nil {
		return nil, fmt.Errorf("looking for libcublasLt: %w", err)
	}
	b := &BLAS{Path: lib.path, Version: int(lib.call("cublasLtGetVersion")), lib: lib,
		workspace: s.Alloc(BLASWorkspace)}
	if err := b.call(s, "cublasLtCreate", uintptr(unsafe.Pointer(&b.handle))); err != nil {
		return nil, err
	}
	b.own(s, "cublasLtDestroy", b.handle)
	b.openGrouped(s)
	return b, s.err
}

// UseOwnBLASWorkspace gives a new workspace to the algorithms that the stream owns from now on.
func (s *Stream) UseOwnBLASWorkspace() { s.blasWorkspace = s.Alloc(BLASWorkspace) }

//go:uintptrescapes
func (b *BLAS) call(s *Stream, name string, args ...uintptr) error {
	s.device.enter()
	defer runtime.UnlockOSThread()
	lib := b.lib
	if _, optional := groupedBLASAPI[name]; optional {
		lib = b.grouped
	}
	if status := int32(lib.call(name, args...)); status != 0 {
		return fmt.Errorf("%s: %s", name, text(b.lib.call("cublasLtGetStatusString", uintptr(status))))
	}
	return nil
}

func (b *BLAS) own(s *Stream, release string, handle uintptr) {
	s.releases = append(s.releases, func() { _ = b.call(s, release, handle) })
}

// MatmulShape is the shape of out = x * weightsᵀ + bias. The matrices are row-major and aligned to 256 bytes.
type MatmulShape struct {
	Rows, Outputs, Inputs int
	// The strides are the numbers from one row to the next.
	WeightStride, XStride, OutStride int
	Operands, Out                    arith.DType
	// Bias is null, or any of the vectors that will be added. Their type is Out.
	Bias Address
	// Batch, if it is above one, counts matrices of weights that follow each other. Their inputs lie side by side in
	// the rows of x, and their outputs in those of out.
	Batch int
	// SplitK also admits algorithms that divide a sum among blocks. Those never give the bits of Lathe's kernels.
	SplitK bool
}

// MatmulArgs are the matrices of one matmul. For a grouped GEMM, each is a device array with a pointer for each group.
type MatmulArgs struct{ Out, X, Weights, Bias Address }

// Algorithm is one of cuBLASLt's ways to compute a matmul of some shape, with sums in FP32.
type Algorithm struct {
	// Workspace is the scratch memory that the library may use while the matmul runs.
	Workspace Address

	blas                        *BLAS
	description, weights, x, to uintptr
	grouped                     bool
	choice                      [8]uint64
}

// ID identifies the algorithm, for one shape, card and version of the library.
func (a *Algorithm) ID() string { return fmt.Sprintf("%x", a.choice) }

var blasTypes = [...]uintptr{arith.BF16: typeBF16, arith.F16: typeF16, arith.F32: typeF32}

// A query describes a matmul to the library's heuristic. After a call fails, later calls do nothing.
type query struct {
	Algorithm
	owner      *Stream
	preference uintptr
	err        error
}

// newQuery starts to describe a matmul. The library's matrices are column-major, so it sees each of ours transposed.
func (b *BLAS) newQuery(owner *Stream) *query {
	q := &query{Algorithm: Algorithm{blas: b, Workspace: cmp.Or(owner.blasWorkspace, b.workspace)}, owner: owner}
	q.description = q.create("cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy", blasSumF32, typeF32)
	q.preference = q.create("cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy")
	describe(q, blasOperandA, int32(blasTranspose))
	prefer(q, blasWorkspace, uint64(BLASWorkspace))
	return q
}

func (q *query) create(create, destroy string, args ...uintptr) uintptr {
	handle := new(uintptr)
	var pinner runtime.Pinner
	pinner.Pin(handle)
	defer pinner.Unpin()
	if q.err == nil {
		q.err = q.blas.call(q.owner, create, append([]uintptr{uintptr(unsafe.Pointer(handle))}, args...)...)
	}
	if q.err == nil {
		q.blas.own(q.owner, destroy, *handle)
	}
	return *handle
}

// setAttribute needs a value of exactly the attribute's size.
func setAttribute[T any](q *query, setter string, handle, attribute uintptr, value T) {
	if q.err == nil {
		q.err = q.blas.call(q.owner, setter, handle, attribute, uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value))
	}
}

func describe[T any](q *query, attribute uintptr, value T) {
	setAttribute(q, "cublasLtMatmulDescSetAttribute", q.description, attribute, value)
}

func prefer[T any](q *query, attribute uintptr, value T) {
	setAttribute(q, "cublasLtMatmulPreferenceSetAttribute", q.preference, attribute, value)
}

// algorithms returns up to n of the heuristic's answers. Unless splitK is set, it asks for no reduction scheme, as
// vLLM's batch-invariant mode does. The header does not say that this rules out every split, so each answer is also
// asked for its number of splits.
func (q *query) algorithms(n int, splitK bool) (found []*Algorithm) {
	if !splitK {
		prefer(q, blasReductions, uint32(blasNoReduction))
	}
	results := make([]heuristic, n)
	count := int32(0)
	b := q.blas
	if q.err != nil || b.call(q.owner, "cublasLtMatmulAlgoGetHeuristic", b.handle, q.description, q.weights, q.x, q.to,
		q.to, q.preference, uintptr(n), uintptr(unsafe.Pointer(&results[0])), uintptr(unsafe.Pointer(&count))) != nil {
		return nil
	}
	for _, result := range results[:count] {
		a := q.Algorithm
		a.choice = result.algorithm
		if result.status == 0 && (splitK || !a.splits(q.owner)) {
			found = append(found, &a)
		}
	}
	return found
}

// splits reports whether the algorithm says that it uses split-K.
func (a *Algorithm) splits(s *Stream) bool {
	var parts int32
	var written uintptr
	err := a.blas.call(s, "cublasLtMatmulAlgoConfigGetAttribute", uintptr(unsafe.Pointer(&a.choice)), blasSplits,
		uintptr(unsafe.Pointer(&parts)), unsafe.Sizeof(parts), uintptr(unsafe.Pointer(&written)))
	return err == nil && parts > 1
}

// Algorithms returns up to n algorithms, the most promising first. They are released when the stream closes.
func (b *BLAS) Algorithms(s *Stream, p MatmulShape, n int) []*Algorithm {
	if p.Batch > 1 && !b.batchesSafely(s.device.Capability) {
		return nil
	}
	q := b.newQuery(s)
	layout := func(f arith.DType, rows, columns, stride, batchStride int) uintptr {
		handle := q.create("cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy",
			blasTypes[f], uintptr(columns), uintptr(rows), uintptr(stride))
		if p.Batch > 1 {
			setAttribute(q, "cublasLtMatrixLayoutSetAttribute", handle, blasBatchCount, int32(p.Batch))
			setAttribute(q, "cublasLtMatrixLayoutSetAttribute", handle, blasBatchStride, int64(batchStride))
		}
		return handle
	}
	q.weights = layout(p.Operands, p.Outputs, p.Inputs, p.WeightStride, p.Outputs*p.WeightStride)
	q.x = layout(p.Operands, p.Rows, p.Inputs, p.XStride, p.Inputs)
	q.to = layout(p.Out, p.Rows, p.Outputs, p.OutStride, p.Outputs)
	if p.Bias != 0 {
		describe(q, blasEpilogue, uint32(blasAddBias))
		describe(q, blasBias, p.Bias) // the heuristic reads its alignment
	}
	return q.algorithms(n, p.SplitK)
}

// batchesSafely follows NVIDIA's release notes. On compute capability 12, the versions from 13.1 until 13.7 may read
// out of bounds if the matrices of a batch have overlapping strides, as the inputs of a MatmulShape do.
func (b *BLAS) batchesSafely(capability int) bool {
	return capability/10 != 12 || b.Version < 130100 || b.Version >= 130700
}

// Matmul queues a matmul.
func (s *Stream) Matmul(a *Algorithm, args MatmulArgs) {
	if s.err == nil {
		s.err = s.TryMatmul(a, args)
	}
}

// TryMatmul is like Matmul, but leaves the stream usable if cuBLASLt refuses.
func (s *Stream) TryMatmul(a *Algorithm, args MatmulArgs) error {
	b := a.blas
	if args.Bias != 0 {
		// Layers share the description. The library reads it during the call, and not when the matmul runs.
		if err := b.call(s, "cublasLtMatmulDescSetAttribute", a.description, blasBias,
			uintptr(unsafe.Pointer(&args.Bias)), unsafe.Sizeof(args.Bias)); err != nil {
			return err
		}
	}
	onHost := new(plainScalars)
	var pinner runtime.Pinner
	pinner.Pin(onHost)
	defer pinner.Unpin()
	at := uintptr(unsafe.Pointer(onHost))
	if a.grouped {
		at = uintptr(b.scalars)
	}
	alpha := at + unsafe.Offsetof(onHost.alpha)
	beta := at + unsafe.Offsetof(onHost.beta)
	return b.call(s, "cublasLtMatmul", b.handle, a.description, alpha, uintptr(args.Weights), a.weights,
		uintptr(args.X), a.x, beta, uintptr(args.Out), a.to, uintptr(args.Out), a.to,
		uintptr(unsafe.Pointer(&a.choice)), uintptr(a.Workspace), BLASWorkspace, s.handle)
}

// scalars are the factors in out = alpha * product + beta * out. They are 16 bytes apart, so that both are aligned.
type scalars struct {
	alpha float32
	_     [3]float32
	beta  float32
}

var plainScalars = scalars{alpha: 1, beta: 0}
