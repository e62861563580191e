// Finishes a call of cuBLASLt's grouped GEMM. It applies the SwiGLU or the bias to a chunk's FP32 sums, as
// moe_grouped_gemm.cu does, and scatters the results to their rows.
#include "moe_permute.cuh"

KERNEL(moe_unpermute, THREADS, Nothing)(const int* live_rows, const GroupedGEMM* gemms, int count, int first, int size,
                                        Rows<const float> sums) {
  release_next();
  await_inputs();
  if (own_place() >= size) return;
  const Assignment own = assignment_at(gemms, count, *live_rows, first + own_place());
  if (!own.gemm) return;

  const GroupedGEMM gemm = *own.gemm;
  const float* from = sums[own_place()];
  const float* operands = GATED ? from + gemm.outputs : gemm.bias;  // up's sums, or the bias
  const i64 at = i64(own.row) * gemm.out.stride + own.slot * gemm.outputs;
  constexpr int BATCH = 8;
  for (int base = threadIdx.x % 32; base < gemm.outputs; base += 32 * BATCH) {
    float sum[BATCH], operand[BATCH];  // all loads come first, since a store would hold back later loads
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int output = min(base + 32 * i, gemm.outputs - 1);
      sum[i] = from[output];
      operand[i] = operands ? operands[output] : 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (base + 32 * i >= gemm.outputs) break;
      const float result = GATED ? silu_and_mul(sum[i], operand[i], gemm.limit) : sum[i] + operand[i];
      store_as(gemm.out_format, gemm.out.data, at + base + 32 * i, result);
    }
  }
}
