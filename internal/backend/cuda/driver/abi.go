package driver

import "unsafe"

// Versions are numbered as the driver numbers them.
const (
	// oldestVersion is the first with programmatic dependent launch in CUDA graphs.
	oldestVersion = 12040
	newestMajor   = 13
	// oldestCapability is the first with BF16 tensor cores and asynchronous copies.
	oldestCapability = 80
)

// The _v2 suffixes matter. A plain name such as cuMemAlloc also resolves, but to an interface with 32-bit sizes.
var driverAPI = api{
	"cuInit": 1, "cuDriverGetVersion": 1, "cuGetErrorName": 2, "cuGetErrorString": 2,
	"cuDeviceGetCount": 1, "cuDeviceGet": 2, "cuDeviceGetName": 3, "cuDeviceGetAttribute": 3,
	"cuDevicePrimaryCtxRetain": 2, "cuDevicePrimaryCtxRelease_v2": 1, "cuCtxSetCurrent": 1,
	"cuDeviceCanAccessPeer": 3, "cuCtxEnablePeerAccess": 2,
	"cuMemGetInfo_v2": 2, "cuMemAlloc_v2": 2, "cuMemFree_v2": 1, "cuMemHostAlloc": 3, "cuMemFreeHost": 1,
	"cuMemHostRegister_v2": 3, "cuMemHostGetDevicePointer_v2": 3, "cuMemHostUnregister": 1,
	"cuMemcpyHtoDAsync_v2": 4, "cuMemcpyDtoHAsync_v2": 4, "cuMemsetD8Async": 4,
	"cuStreamCreate": 2, "cuStreamWaitEvent": 3, "cuStreamSynchronize": 1, "cuStreamDestroy_v2": 1,
	"cuEventCreate": 2, "cuEventRecord": 2, "cuEventSynchronize": 1, "cuEventDestroy_v2": 1,
	"cuEventElapsedTime": 3, // its second version has the same type, and needs CUDA 12.8
	"cuModuleLoadData":   2, "cuModuleGetFunction": 3, "cuModuleGetGlobal_v2": 4, "cuModuleUnload": 1,
	"cuFuncSetAttribute": 3, "cuLaunchKernelEx": 4, "cuTensorMapEncodeTiled": 12,
	"cuStreamBeginCapture_v2": 2, "cuStreamEndCapture": 2, "cuGraphDestroy": 1,
	"cuGraphInstantiateWithFlags": 3, "cuGraphUpload": 2, "cuGraphLaunch": 2, "cuGraphExecDestroy": 1,
}

var compilerAPI = api{
	"nvrtcVersion": 2, "nvrtcGetErrorString": 1, "nvrtcGetNumSupportedArchs": 1, "nvrtcGetSupportedArchs": 1,
	"nvrtcCreateProgram": 6, "nvrtcCompileProgram": 3, "nvrtcDestroyProgram": 1,
	"nvrtcGetProgramLogSize": 2, "nvrtcGetProgramLog": 2, "nvrtcGetCUBINSize": 2, "nvrtcGetCUBIN": 2,
}

var blasAPI = api{
	"cublasLtCreate": 1, "cublasLtDestroy": 1, "cublasLtGetVersion": 0, "cublasLtGetStatusString": 1,
	"cublasLtMatmulDescCreate": 3, "cublasLtMatmulDescSetAttribute": 4, "cublasLtMatmulDescDestroy": 1,
	"cublasLtMatrixLayoutCreate": 5, "cublasLtMatrixLayoutSetAttribute": 4, "cublasLtMatrixLayoutDestroy": 1,
	"cublasLtMatmulPreferenceCreate": 1, "cublasLtMatmulPreferenceSetAttribute": 4,
	"cublasLtMatmulPreferenceDestroy": 1,
	"cublasLtMatmulAlgoGetHeuristic":  10, "cublasLtMatmulAlgoConfigGetAttribute": 5, "cublasLtMatmul": 16,
}

// groupedBLASAPI is optional, since cuBLAS has it only from version 13.2 on.
var groupedBLASAPI = api{"cublasLtGroupedMatrixLayoutCreate": 6}

var meshAPI = api{
	"ncclGetVersion": 1, "ncclGetErrorString": 1, "ncclCommDestroy": 1, "ncclCommAbort": 1,
	"ncclGroupStart": 0, "ncclGroupEnd": 0, "ncclSend": 6, "ncclRecv": 6, "ncclAllGather": 6,
	"ncclGetUniqueId": 1, "ncclCommInitRankConfig": takesStruct, "ncclCommGetAsyncError": 2,
}

// Each comment is the constant's name in C, which the test reads.
const (
	errOutOfMemory = 2   // CUDA_ERROR_OUT_OF_MEMORY
	errStub        = 34  // CUDA_ERROR_STUB_LIBRARY
	errNoDevice    = 100 // CUDA_ERROR_NO_DEVICE
	errPeerEnabled = 704 // CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED

	attrSMs         = 16 // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
	attrMemoryClock = 36 // CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE
	attrMemoryBus   = 37 // CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH
	attrMajor       = 75 // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
	attrMinor       = 76 // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
	attrShared      = 97 // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN

	functionShared  = 8 // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
	launchOverlap   = 6 // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
	streamAlone     = 1 // CU_STREAM_NON_BLOCKING
	captureOnThread = 1 // CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
	pinForDevice    = 2 // CU_MEMHOSTALLOC_DEVICEMAP
	mapForDevice    = 2 // CU_MEMHOSTREGISTER_DEVICEMAP

	mapOfBytes        = 0 // CU_TENSOR_MAP_DATA_TYPE_UINT8
	mapNotInterleaved = 0 // CU_TENSOR_MAP_INTERLEAVE_NONE
	mapSwizzle128     = 3 // CU_TENSOR_MAP_SWIZZLE_128B
	mapPromote256     = 3 // CU_TENSOR_MAP_L2_PROMOTION_L2_256B
	mapFillZeros      = 0 // CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE

	typeF32       = 0  // CUDA_R_32F
	typeF16       = 2  // CUDA_R_16F
	typeBF16      = 14 // CUDA_R_16BF
	blasSumF32    = 68 // CUBLAS_COMPUTE_32F
	blasOperandA  = 3  // CUBLASLT_MATMUL_DESC_TRANSA
	blasTranspose = 1  // CUBLAS_OP_T
	blasWorkspace = 1  // CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES

	blasReductions     = 3  // CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK
	blasNoReduction    = 0  // CUBLASLT_REDUCTION_SCHEME_NONE
	blasSplits         = 2  // CUBLASLT_ALGO_CONFIG_SPLITK_NUM
	blasEpilogue       = 7  // CUBLASLT_MATMUL_DESC_EPILOGUE
	blasAddBias        = 4  // CUBLASLT_EPILOGUE_BIAS
	blasBias           = 8  // CUBLASLT_MATMUL_DESC_BIAS_POINTER
	blasBatchCount     = 5  // CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT
	blasBatchStride    = 6  // CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
	blasPointerMode    = 2  // CUBLASLT_MATMUL_DESC_POINTER_MODE
	blasDevicePointers = 1  // CUBLASLT_POINTER_MODE_DEVICE
	blasAverageInputs  = 13 // CUBLASLT_MATMUL_PREF_GROUPED_AVERAGE_REDUCTION_DIM
	blasAverageOutputs = 14 // CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS
	blasAverageRows    = 15 // CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_COLS

	meshSuccess    = 0   // ncclSuccess
	meshInProgress = 7   // ncclInProgress
	meshBytes      = 1   // ncclUint8
	meshIDBytes    = 128 // NCCL_UNIQUE_ID_BYTES
)

// Each tag is the field's name in C.
type (
	launchConfig struct {
		grid       [3]uint32        `c:"gridDimX"`
		block      [3]uint32        `c:"blockDimX"`
		shared     uint32           `c:"sharedMemBytes"`
		stream     uintptr          `c:"hStream"`
		attributes *launchAttribute `c:"attrs"`
		count      uint32           `c:"numAttrs"`
	}
	launchAttribute struct {
		id    uint32    `c:"id"`
		value [8]uint64 `c:"value.programmaticStreamSerializationAllowed"`
	}
	heuristic struct {
		algorithm [8]uint64 `c:"algo"`
		_         uintptr   `c:"workspaceSize"`
		status    int32     `c:"state"`
		_         [5]int32  `c:"wavesCount"`
	}
)

// meshConfig is ncclConfig_t as it was in NCCL 2.14, the first version with non-blocking communicators. Later versions
// read its size and version, and use defaults for the fields that they have added.
type meshConfig struct {
	size     uintptr `c:"size"`
	magic    uint32  `c:"magic"`
	version  uint32  `c:"version"`
	blocking int32   `c:"blocking"`
}

var nonBlocking = meshConfig{size: unsafe.Sizeof(meshConfig{}), magic: 0xcafebeef, version: 21400, blocking: 0}

// pointerTo converts an address outside Go's heap.
func pointerTo[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }
