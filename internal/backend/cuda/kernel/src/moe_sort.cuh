// Sorts a step's MoE assignments by expert, and cuts each expert's assignments into tiles of at most `height`. One
// block of SIZE threads does it all. The order within an expert is arbitrary, and changes no bit of the results.
#pragma once
#include "arith.cuh"
#include "reduce.cuh"

// Calls visit(assignment, expert) for this thread's share of the assignments to local experts.
template <int SIZE, class Visit>
DEVICE void each_assignment(int rows, Rows<const float> routing, int top_k, Visit visit) {
  constexpr int BATCH = 16;
  for (int base = threadIdx.x; base < rows * top_k; base += BATCH * SIZE) {
    int experts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int assignment = base + i * SIZE;
      experts[i] = assignment < rows * top_k ? int(routing[assignment / top_k][top_k + assignment % top_k]) : -1;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (experts[i] >= 0) visit(base + i * SIZE, experts[i]);
  }
}

// `counts` is shared memory for one number per expert.
template <int EXPERT_COUNT, int SIZE>
DEVICE void sort_by_expert(Block<SIZE>& block, int* counts, int rows, Rows<const float> routing, int top_k,
                           Sorted sorted, int height) {
  for (int expert = threadIdx.x; expert < EXPERT_COUNT; expert += SIZE) counts[expert] = 0;
  __syncthreads();
  each_assignment<SIZE>(rows, routing, top_k, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
  __syncthreads();

  // Each thread lays out some consecutive experts. One scan counts the assignments and the tiles ahead of them.
  constexpr int EACH = (EXPERT_COUNT + SIZE - 1) / SIZE;
  const int begin = threadIdx.x * EACH;
  const int end = min(begin + EACH, EXPERT_COUNT);
  u64 own = 0;
  for (int expert = begin; expert < end; expert++)
    own += u64((counts[expert] + height - 1) / height) << 32 | counts[expert];
  const u64 ahead = block.exclusive_sum(own);
  int first = int(u32(ahead));
  int tile = int(ahead >> 32);
  for (int expert = begin; expert < end; expert++) {
    const int count = counts[expert];
    for (int done = 0; done < count; done += height)
      sorted.tiles[tile++] = {expert, first + done, min(height, count - done)};
    counts[expert] = first;
    first += count;
  }
  if (threadIdx.x == SIZE - 1) *sorted.count = tile;
  __syncthreads();
  each_assignment<SIZE>(rows, routing, top_k, [&](int assignment, int expert) {
    sorted.assignments[atomicAdd(&counts[expert], 1)] = assignment;
  });
}
