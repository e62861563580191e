// Merges, in order, the parts of a context that separate blocks of dense attention computed. A thread takes one column
// of a head.
#include "softmax.cuh"

constexpr int THREADS = (HEAD_DIM + 31) / 32 * 32;

KERNEL(paged_attention_merge, THREADS, Nothing)(const Step* step, const AttentionWork* work, const Partial* partials,
                                                int heads, Rows<OUT> out, const float* sinks) {
  release_next();
  for (int job = blockIdx.x; job < work->merges * heads; job += gridDim.x) {
    const QueryRow row = work->merge[job / heads];
    const int head = job % heads;
    const int index = last_seen(step, step->row[row.row], NON_CAUSAL);
    const int parts = written_parts(row, first_seen(index, WINDOW), shard_entries(index + 1, SHARDS, work->shard));
    await_inputs();
    merge_parts<THREADS>(partials + i64(row.partial) * heads + head, heads, parts, threadIdx.x,
                         out[row.row] + head * OUT_DIM, sinks + head);
  }
  await_inputs();  // even with no job
}
