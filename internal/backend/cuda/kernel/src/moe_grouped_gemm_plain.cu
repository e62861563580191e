// The MoE grouped GEMM in FP32, with the CPU's bits. A thread computes one output of one assignment.
#include "gemm_epilogue.cuh"
#include "weight_formats.cuh"

constexpr int THREADS = 32;

DEVICE float draft_dot(const GroupedGEMM& gemm, int set, int matrix, int output, const float* x) {
  const u32* codes = gemm.weights[set] + (i64(matrix) * gemm.outputs + output) * (gemm.pitch / 4);
  const bf16* scales = reinterpret_cast<const bf16*>(codes + gemm.stride / 8);
  float total = 0;
  for (int first = 0; first < gemm.inputs; first += INT4_GROUP) {
    const int end = min(first + INT4_GROUP, gemm.inputs);
    float max_abs = INT8_FLOOR;
    float sum = 0;  // the sum is of integers, and is exact
    for (int i = first; i < end; i++) max_abs = fmaxf(max_abs, fabsf(x[i]));
    for (int i = first; i < end; i++)
      sum += (x[i] * (127 / max_abs) + 0x1.8p23f - 0x1.8p23f) *
             (int(codes[i / 8] >> 4 * (i % 8 / 2 + i % 2 * 4) & 15) - 8);
    total = fmaf(sum, widen(scales[first / INT4_GROUP]) * (max_abs / 127), total);
  }
  return total;
}

template <class T>
DEVICE float weight_at(const T* row, int input) {
  if constexpr (DRAFT) {
    return 0;  // draft_dot reads these
  } else if constexpr (REPACKED) {
    const u32 word = reinterpret_cast<const u32*>(row)[input / CHUNK_INPUTS * 4 + input % 8 / 2];
    const u32 code = word >> (input % CHUNK_INPUTS / 8 * WEIGHT_BITS + input % 2 * 16) & ((1 << WEIGHT_BITS) - 1);
    return FP4 ? widen_f16(u16((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f : code;
  } else {
    return widen(row[input]);
  }
}

// Is quant.Scheme.Dot.
DEVICE float dot(const GroupedGEMM& gemm, int set, int matrix, int output, const float* x) {
  if (DRAFT) return draft_dot(gemm, set, matrix, output, x);
  const WEIGHT* weights =
      reinterpret_cast<const WEIGHT*>(gemm.weights[set]) + (i64(matrix) * gemm.outputs + output) * gemm.pitch;
  const ScaleRow row{gemm, set, matrix, output};
  const int length = gemm.inputs;
  const int block = QUANTIZED ? gemm.block_inputs : length;
  float total = 0;
  for (int first = 0; first < length; first += block) {
    const int end = min(first + block, length);
    const float scale = QUANTIZED ? widen_scale(row.scales()[first / block]) : 1;
    if (FP4 || !QUANTIZED) {
      for (int i = first; i < end; i++) total = fmaf(x[i], weight_at(weights, i) * scale, total);
      continue;
    }
    const float zero_point = row.zero_point(first / block);
    float sum = 0;
    for (int i = first; i < end; i++) sum = fmaf(x[i], weight_at(weights, i) - zero_point, sum);
    total = fmaf(sum, INTEGERS ? scale : scale * FP8_UNIT, total);
  }
  return apply_global_scale(total, row.global_scale());
}

KERNEL(moe_grouped_gemm_plain, THREADS, Nothing)(const int* live_rows, const GroupedGEMM* args,
                                                 Rows<const float> routing) {
  release_next();
  await_inputs();
  const GroupedGEMM& gemm = *args;
  const int row = blockIdx.x / gemm.assignments;
  const int assignment = blockIdx.x % gemm.assignments;
  const int output = blockIdx.y * THREADS + threadIdx.x;
  if (row >= *live_rows || output >= gemm.outputs || (gemm.skip_vocab && *gemm.skip_vocab >> output / gemm.band & 1))
    return;
  const int matrix = routing.data ? int(routing[row][gemm.assignments + assignment]) : assignment;
  if (matrix < 0) return;
  const float* in = gemm.x.data + i64(row) * gemm.x.stride + assignment * gemm.input_stride;
  float result = dot(gemm, 0, matrix, output, in);
  if (gemm.weights[1]) {
    GateBiases biases;
    biases.read(gemm, matrix, output);
    result = biases.activate(result, dot(gemm, 1, matrix, output, in), gemm.limit);
  } else if (gemm.bias) {
    result += gemm.bias[first_bias(gemm, 0, matrix) + output];
  }
  store_as(gemm.out_format, gemm.out.data, i64(row) * gemm.out.stride + assignment * gemm.outputs + output, result);
}
