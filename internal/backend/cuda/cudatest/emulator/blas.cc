// Emulates cuBLASLt: plain, biased, strided batched and grouped matmuls. The sizes of attributes, and the rules of the
// grouped GEMM, are those of the real library and its release notes.
//
// EMULATOR_BLAS_VERSION sets the version. EMULATOR_BLAS_REFUSES fails every matmul, and EMULATOR_BLAS_PARTS leaves
// only the algorithms with that many parts.
#include "emulator.h"

namespace {

// The heuristic's answers, in order. An algorithm adds up `parts` separate chains, so only the last has Lathe's bits.
constexpr struct Algorithm {
  cublasLtReductionScheme_t reduction;
  int32_t declared_splits;
  size_t parts;
} ALGORITHMS[] = {
    {CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 1, 2},  // only the mask of reduction schemes excludes this one
    {CUBLASLT_REDUCTION_SCHEME_NONE, 2, 2},          // only its number of splits does
    {CUBLASLT_REDUCTION_SCHEME_NONE, 1, 2},          // only a comparison of bits does
    {CUBLASLT_REDUCTION_SCHEME_NONE, 1, 1},
};

struct Description {
  int32_t transpose_a = CUBLAS_OP_N, pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const float* bias = nullptr;
};

struct Preference {
  uint64_t workspace = 0, average = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

// A column-major matrix.
struct Matrix {
  cudaDataType type;
  size_t rows, columns, stride;
  const char* data;

  size_t number_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  bool is_valid() const {
    return stride >= rows && uintptr_t(data) % 16 == 0 && stride * number_bytes() % 16 == 0 &&
           (columns == 0 || holds(data, ((columns - 1) * stride + rows) * number_bytes(), false));
  }
  uint16_t get(size_t row, size_t column) const {
    return row < rows && column < columns ? reinterpret_cast<const uint16_t*>(data)[column * stride + row] : 0;
  }
  void set(size_t row, size_t column, float v) const {
    void* p = const_cast<char*>(data);
    if (type == CUDA_R_32F) static_cast<float*>(p)[column * stride + row] = v;
    else if (type == CUDA_R_16F) static_cast<_Float16*>(p)[column * stride + row] = v;
    else static_cast<uint16_t*>(p)[column * stride + row] = round_bf16(v);
  }
};

struct Layout {
  Matrix shape;
  int32_t count = 1;
  int64_t batch_stride = 0;
  const int32_t *rows = nullptr, *columns = nullptr, *strides = nullptr;  // device arrays, if it is grouped

  bool is_grouped() const { return rows; }
  bool is_addressable(const void* p) const {
    if (!is_grouped()) return uintptr_t(p) % 256 == 0;
    return holds(p, 8 * count, false) && holds(rows, 4 * count, false) && holds(columns, 4 * count, false) &&
           holds(strides, 4 * count, false);
  }
  Matrix matrix(const void* p, int i) const {
    if (is_grouped())
      return {shape.type, size_t(rows[i]), size_t(columns[i]), size_t(strides[i]),
              static_cast<const char* const*>(p)[i]};
    Matrix m = shape;
    m.data = static_cast<const char*>(p) + i * batch_stride * m.number_bytes();
    return m;
  }
};

cublasStatus_t status(bool fine) { return fine ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE; }

template <class T>
T& object(void* handle) {
  return *static_cast<T*>(handle);
}

template <class Handle, class T>
cublasStatus_t make(Handle* handle, T value) {
  return status(*handle = static_cast<Handle>(memcpy(malloc(sizeof value), &value, sizeof value)));
}

cublasStatus_t destroy(void* handle) {
  free(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t set(T& attribute, const void* value, size_t size) {
  return status(size == sizeof attribute && memcpy(&attribute, value, size));
}

bool has_grouped_gemm() {
  const int major = capability() / 10;
  return major == 9 ? cublasLtGetVersion() >= 130400 : (major == 10 || major == 11) && cublasLtGetVersion() >= 130200;
}

// Computes d = transpose(a) * b + bias.
void multiply(const Matrix& a, const Matrix& b, const Matrix& d, const float* bias, size_t parts) {
  const int card = capability();
  for (size_t top = 0; top < d.rows; top += 16)
    for (size_t left = 0; left < d.columns; left += 8) {
      MMA chains[2] = {};
      for (size_t first = 0; first < a.rows; first += 16) {
        MMA& mma = chains[first * parts / a.rows];
        for (int m = 0; m < 16; m++)
          for (int k = 0; k < 16; k++) mma.a[k][m] = a.get(first + k, top + m);
        for (int n = 0; n < 8; n++)
          for (int k = 0; k < 16; k++) mma.b[n][k] = b.get(first + k, left + n);
        emulator_tensor_core(mma, a.type == CUDA_R_16F, card);
      }
      for (size_t n = 0; n < 8 && left + n < d.columns; n++)
        for (size_t m = 0; m < 16 && top + m < d.rows; m++)
          d.set(top + m, left + n, chains[0].c[n][m] + chains[1].c[n][m] + (bias ? bias[top + m] : 0));
    }
}

}  // namespace

size_t cublasLtGetVersion() { return setting("EMULATOR_BLAS_VERSION", CUBLAS_VERSION); }
const char* cublasLtGetStatusString(cublasStatus_t) { return "emulated cuBLASLt error"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* h) { return make(h, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t h) { return destroy(h); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t d) { return destroy(d); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t l) { return destroy(l); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* p) { return make(p, Preference{}); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t p) { return destroy(p); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* l, cudaDataType type, uint64_t rows, uint64_t columns,
                                          int64_t stride) {
  return make(l, Layout{{type, rows, columns, size_t(stride), nullptr}});
}

cublasStatus_t cublasLtGroupedMatrixLayoutCreate(cublasLtMatrixLayout_t* l, cudaDataType type, int groups,
                                                 const void* rows, const void* columns, const void* strides) {
  const auto sizes = [](const void* array) { return static_cast<const int32_t*>(array); };
  return make(l, Layout{{type, 0, 0, 0, nullptr}, groups, 0, sizes(rows), sizes(columns), sizes(strides)});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t l, cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t size) {
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set(object<Layout>(l).count, value, size);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return set(object<Layout>(l).batch_stride, value, size);
    default: return status(false);
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* d, cublasComputeType_t sums, cudaDataType_t scale) {
  return sums == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F ? make(d, Description{}) : status(false);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t d, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  Description& description = object<Description>(d);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return set(description.transpose_a, value, size);
    case CUBLASLT_MATMUL_DESC_POINTER_MODE: return set(description.pointer_mode, value, size);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(description.epilogue, value, size);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(description.bias, value, size);
    default: return status(false);
  }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t p,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t size) {
  Preference& preference = object<Preference>(p);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(preference.workspace, value, size);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(preference.reductions, value, size);
    case CUBLASLT_MATMUL_PREF_GROUPED_AVERAGE_REDUCTION_DIM:
    case CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS:
    case CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_COLS: return set(preference.average, value, size);
    default: return status(false);
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  *found = 0;
  if (object<Layout>(a).is_grouped() && !has_grouped_gemm()) return CUBLAS_STATUS_NOT_SUPPORTED;
  for (size_t i = 0; i < std::size(ALGORITHMS) && *found < wanted; i++) {
    if (ALGORITHMS[i].reduction & ~object<Preference>(preference).reductions) continue;
    if (ALGORITHMS[i].parts != size_t(setting("EMULATOR_BLAS_PARTS", ALGORITHMS[i].parts))) continue;
    results[(*found)++] = {{{i}}, 0, CUBLAS_STATUS_SUCCESS, 1, {}};
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void* value,
                                                    size_t size, size_t* written) {
  if (attribute != CUBLASLT_ALGO_CONFIG_SPLITK_NUM || size != sizeof(int32_t)) return status(false);
  *static_cast<int32_t*>(value) = ALGORITHMS[algorithm->data[0]].declared_splits;
  *written = size;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t desc, const void* alpha, const void* A,
                              cublasLtMatrixLayout_t a_layout, const void* B, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void*, cublasLtMatrixLayout_t, void* D,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t size, cudaStream_t s) {
  LOCK;
  const Description description = object<Description>(desc);
  const Layout as = object<Layout>(a_layout);
  const Layout bs = object<Layout>(b_layout);
  const Layout ds = object<Layout>(d_layout);
  const size_t parts = ALGORITHMS[algorithm->data[0]].parts;
  const bool on_device = description.pointer_mode == CUBLASLT_POINTER_MODE_DEVICE;
  const auto is_scalar = [&](const void* p, float value) {
    return holds(p, sizeof value, false) == on_device && *static_cast<const float*>(p) == value;
  };
  const bool biased = description.epilogue == CUBLASLT_EPILOGUE_BIAS;
  const float* bias = biased ? description.bias : nullptr;
  if (description.transpose_a != CUBLAS_OP_T || !is_scalar(alpha, 1) || !is_scalar(beta, 0) ||
      as.count != ds.count || bs.count != ds.count || !as.is_addressable(A) || !bs.is_addressable(B) ||
      !ds.is_addressable(D) || !holds(workspace, size, false) || (ds.is_grouped() && (biased || !on_device)) ||
      (biased && (ds.shape.type != CUDA_R_32F || !holds(bias, 4 * ds.shape.rows, false))))
    return status(false);
  if (setting("EMULATOR_BLAS_REFUSES", 0)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (setting("EMULATOR_STUB", 0)) return CUBLAS_STATUS_SUCCESS;
  // A group's sizes and addresses are read only now, after the work ahead has written them.
  return status(!enqueue(s, [=] {
    count("library matmuls");
    if (ds.is_grouped()) count("grouped library matmuls");
    else if (ds.count > 1) count("batched library matmuls");
    else if (biased) count("biased library matmuls");
    size_t columns = 0;
    for (int i = 0; i < ds.count; i++) {
      const Matrix a = as.matrix(A, i), b = bs.matrix(B, i), d = ds.matrix(D, i);
      if (a.rows != b.rows || a.columns != d.rows || b.columns != d.columns || !a.is_valid() || !b.is_valid() ||
          !d.is_valid())
        return "cuBLASLt was given a matrix that is misaligned, out of bounds or of the wrong shape";
      multiply(a, b, d, bias, parts);
      columns += d.columns;
    }
    return columns > 0 ? "" : "cuBLASLt was given no work";
  }));
}
