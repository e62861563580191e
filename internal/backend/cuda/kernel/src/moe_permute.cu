// Prepares a call of cuBLASLt's grouped GEMM. It gathers the 16-bit inputs of a chunk of assignments, and writes each
// group's sizes and addresses. A group is one matrix of weights. If GATED, an expert has two groups, and a row of
// `sums` gets the gate's outputs and then up's.
#include "moe_permute.cuh"

constexpr int SETS = GATED ? 2 : 1;

DEVICE void describe_groups(const GroupedGEMM* gemms, int count, int rows, int first, int size, Rows<u16> x,
                            Rows<float> sums, const GEMMGroups groups) {
  int start = -first;  // of the current GEMM, counted from the chunk's first assignment
  int first_group = 0;
  for (const GroupedGEMM* gemm = gemms; gemm < gemms + count; gemm++) {
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < SETS * gemm->matrices; i += gridDim.x * THREADS) {
      const ExpertTile tile = matrix_tile(*gemm, rows, i / SETS);
      const int begin = max(start + tile.first, 0);
      const int taken = max(min(start + tile.first + tile.count, size) - begin, 0);
      const int place = taken > 0 ? begin : 0;
      const int group = first_group + i;
      const u16* weights = reinterpret_cast<const u16*>(gemm->weights[i % SETS]);
      // NVIDIA does not say that a call may have no work at all, so an empty chunk gets one row that nothing reads.
      const bool is_filler = group == 0 && !assignment_at(gemms, count, rows, first).gemm;
      groups.rows[group] = is_filler ? 1 : taken;
      groups.outputs[group] = gemm->outputs;
      groups.inputs[group] = gemm->inputs;
      groups.weight_stride[group] = gemm->pitch;
      groups.xstride[group] = int(x.stride);
      groups.sum_stride[group] = int(sums.stride);
      groups.weights[group] = u64(weights + i64(tile.matrix) * gemm->outputs * gemm->pitch);
      groups.x[group] = u64(x[place]);
      groups.sums[group] = u64(sums[place] + i % SETS * gemm->outputs);
    }
    start += count_assignments(*gemm, rows);
    first_group += SETS * gemm->matrices;
  }
}

// This kernel never calls release_next. The library's kernel then cannot start, and read the groups, before it ends.
KERNEL(moe_permute, THREADS, Nothing)(const int* live_rows, const GroupedGEMM* gemms, int count, int first, int size,
                                      Rows<u16> x, Rows<float> sums, const GEMMGroups* groups) {
  await_inputs();
  const int rows = *live_rows;
  describe_groups(gemms, count, rows, first, size, x, sums, *groups);
  if (own_place() >= size) return;
  const auto [gemm, row, slot] = assignment_at(gemms, count, rows, first + own_place());
  if (!gemm) return;

  const u16* input = reinterpret_cast<const u16*>(gemm->x.data) + i64(row) * gemm->x.stride + slot * gemm->input_stride;
  const Chunk* from = reinterpret_cast<const Chunk*>(input);
  Chunk* to = reinterpret_cast<Chunk*>(x[own_place()]);
  const int pieces = gemm->inputs / 8;
  constexpr int BATCH = 4;
  for (int base = threadIdx.x % 32; base < pieces; base += 32 * BATCH) {
    Chunk loaded[BATCH];  // all loads come first, since a store would hold back later loads
#pragma unroll
    for (int i = 0; i < BATCH; i++) loaded[i] = from[min(base + 32 * i, pieces - 1)];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (base + 32 * i < pieces) to[base + 32 * i] = loaded[i];
  }
}
