// Merges, in order, the spans that attention.cu or attention_wide.cu computed apart. A thread has one column of a head.
#include "softmax.cuh"

constexpr int THREADS = (HEAD_DIM + 31) / 32 * 32;

KERNEL(attention_merge, THREADS, Nothing)(const Step* step, const Partial* partials, int heads, Rows<OUT> out) {
  release_next();
  const int jobs = step->merges * heads, d = threadIdx.x;
  for (int job = blockIdx.x; job < jobs && d < HEAD_DIM; job += gridDim.x) {
    const Merge merge = step->merge[job / heads];
    const int head = job % heads, spans = (chosen_count(index_of(step, step->row[merge.row]), TOP, POOL) - 1) / SPAN_TOKENS + 1;
    await_inputs();
    Softmax total;
    float mixed = 0;
#pragma unroll 8
    for (int span = 0; span < spans; span++) {
      const Partial& partial = partials[i64(merge.partial + span) * heads + head];
      mixed = total.merge(partial.softmax)(mixed, partial.mixed[d]);
    }
    store(out[merge.row][head * HEAD_DIM + d], mixed * (1 / total.sum));
  }
  await_inputs();  // even with no job
}
