// Finishes a sparse indexer whose keys are sharded among SHARDS ranks. From the local top-k lists of all shards it
// selects the best TOP_K pools, of POOL tokens each. The KV cache is sharded among CACHE_SHARDS ranks. For each of
// `shards` of those, from first_shard on, it then lists the selected tokens that the shard holds. All rows' lists for
// one shard come before those for the next. A block takes one row.
#include "radix_select.cuh"
#include "step.cuh"

constexpr int ENTRIES = SHARDS * TOP_K;
constexpr int EACH = (ENTRIES + THREADS - 1) / THREADS;
constexpr u64 ABSENT = ~0ull;

KERNEL(global_top_k, THREADS, RadixSelect)(const Step* step, Rows<const float> local_best, int first_shard,
                                           int shards, Rows<float> lists) {
  release_next();
  await_inputs();
  if (blockIdx.x >= step->rows) return;
  RadixSelect& select = shared_memory<RadixSelect>();
  const int tokens = index_of(step, step->row[blockIdx.x]) + 1;
  const int pools = tokens / POOL;
  // Sort keys are unique, and a better pool has a smaller key.
  const auto key_of = [&](int entry) {
    const float* own = local_best[blockIdx.x] + entry / TOP_K * 2 * TOP_K + entry % TOP_K;
    return entry < ENTRIES && entry % TOP_K < shard_entries(pools, SHARDS, entry / TOP_K)
               ? u64(descending_key(own[TOP_K])) << 32 | u32(own[0])
               : ABSENT;
  };

  int wanted = TOP_K;
  const u64 limit = pools > TOP_K ? select.threshold<u64>(ENTRIES, key_of, wanted) : ABSENT - 1;

  for (int i = 0; i < shards; i++) {
    // Counts this thread's tokens, and writes them to any list. The last thread adds those of the incomplete pool.
    int count = 0;
    const auto each = [&](float* list) {
      const auto range = [&](int from, int to) {
        for (int token = from; token < to; token++) {
          if (token % CACHE_SHARDS != first_shard + i) continue;
          if (list) list[count] = token;
          count++;
        }
      };
      for (int entry = threadIdx.x * EACH; entry < (threadIdx.x + 1) * EACH; entry++)
        if (const u64 key = key_of(entry); key <= limit) range(u32(key) * POOL, (u32(key) + 1) * POOL);
      if (threadIdx.x == THREADS - 1) range(pools * POOL, tokens);
    };
    each(nullptr);
    count = select.block.exclusive_sum(count);
    float* list = lists[i * step->rows + blockIdx.x];
    each(list);
    if (threadIdx.x == THREADS - 1) list[(TOP_K + 1) * POOL - 1] = count;
  }
}
