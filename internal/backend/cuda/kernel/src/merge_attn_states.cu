// Merges, in order, the unmerged attention results of the SHARDS parts of a KV cache, with the CPU's bits. The parts'
// results are shard_stride apart. A head has DIM columns.
//
// A block takes one head of one row, and the grid is [rows][heads]. The heads are written in ranges of RANGE_HEADS,
// which are to_range_stride apart. live_rows and to_rows may be null, as in collective_pack.cu.
#include "arith.cuh"

constexpr int EACH = (DIM + THREADS - 1) / THREADS;

KERNEL(merge_attn_states, THREADS, Nothing)(const int* live_rows, Rows<const float> from, i64 shard_stride,
                                            Rows<OUT> to, i64 to_range_stride, const int* to_rows) {
  release_next();
  await_inputs();
  if (live_rows && blockIdx.x >= *live_rows) return;
  float max_score = -FLOAT_MAX, total = 0, sums[EACH] = {};
#pragma unroll
  for (int shard = 0; shard < SHARDS; shard++) {
    const float* part = from[blockIdx.x] + shard * shard_stride + blockIdx.y * (DIM + UNMERGED);
    const float new_max = fmaxf(max_score, part[DIM]);
    const float old_weight = exact_exp(max_score - new_max);
    const float new_weight = exact_exp(part[DIM] - new_max);
    max_score = new_max;
    total = fmaf(part[DIM + 1], new_weight, total * old_weight);
#pragma unroll
    for (int i = 0; i < EACH; i++)
      sums[i] = fmaf(part[min(i * THREADS + int(threadIdx.x), DIM - 1)], new_weight, sums[i] * old_weight);
  }
  OUT* head = to[to_rows ? to_rows[blockIdx.x] : blockIdx.x] + blockIdx.y / RANGE_HEADS * to_range_stride +
              blockIdx.y % RANGE_HEADS * DIM;
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (i * THREADS + threadIdx.x < DIM) store(head[i * THREADS + threadIdx.x], sums[i] * (1 / total));
}
