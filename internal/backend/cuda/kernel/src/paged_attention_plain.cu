// Paged attention in FP32, with the CPU's bits. A warp takes one head of one row. Keys have KEY_COLUMNS columns, padded
// to KEY_DIM, and values have HEAD_DIM. If TOP_K is not zero, attention is sparse, and a row attends only to the tokens
// in its list. If the KV cache has several SHARDS, the result is left unmerged. If WINDOW is not zero, it is a sliding
// window.
#include "reduce.cuh"
#include "step.cuh"

constexpr int EACH = (HEAD_DIM + 31) / 32;

struct Shared {
  float weights[SPAN_TOKENS];
};

KERNEL(paged_attention_plain, 32, Shared)(const Step* step, Rows<const float> queries,
                                          KVCache<const CACHED, KEY_DIM, LATENT, SHARDS> cache,
                                          Rows<const float> token_lists, int group, float scale, Rows<OUT> out,
                                          int table_at, const float* sinks, int shard) {
  release_next();
  await_inputs();
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int lane = threadIdx.x;
  if (row >= step->rows) return;
  const int* pages = pages_of(step, step->row[row].slot) + table_at;
  const int index = last_seen(step, step->row[row], NON_CAUSAL, TOP_K);
  const int end = listed_count<SHARDS>(token_lists[row], index, TOP_K, POOL, shard);
  const int first = first_seen(end - 1, WINDOW);
  const auto token_of = [&](int n) { return TOP_K ? int(token_lists[row][n]) : n * SHARDS + shard; };
  const auto key_of = [&](int n) { return cache.key(pages, token_of(n), head / group); };
  const float* query = queries[row] + head * KEY_DIM;
  float* weights = shared_memory<Shared>().weights;

  float max_score = NEG_INF;
  float total = 0;
  float result[EACH] = {};
  for (int begin = first / SPAN_TOKENS * SPAN_TOKENS; begin < end; begin += SPAN_TOKENS) {
    const int count = min(end - begin, SPAN_TOKENS);
    const int behind = max(first - begin, 0);  // tokens that the window has passed
    float span_max = NEG_INF;
    __syncwarp();
    for (int t = lane; t < count; t += 32) {
      if (t < behind) {
        weights[t] = NEG_INF;
        continue;
      }
      const CACHED* key = key_of(begin + t);
      float score = 0;
      for (int d = 0; d < KEY_COLUMNS; d++) score = fmaf(query[d], widen(key[d]), score);
      weights[t] = score;
      span_max = fmaxf(span_max, score);
    }
    span_max = warp_reduce(span_max, Max());
    for (int t = lane; t < count; t += 32) weights[t] = exact_exp((weights[t] - span_max) * scale);
    __syncwarp();

    float sum = 0, acc[EACH] = {};
    for (int t = lane % 16; t < count; t += 16) sum += weights[t];
    for (int t = behind; t < count && lane < HEAD_DIM; t++) {
      const CACHED* value = key_of(begin + t) + cache.TO_VALUES;
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (32 * i + lane < HEAD_DIM) acc[i] = fmaf(weights[t], widen(value[32 * i + lane]), acc[i]);
    }
    const float new_max = fmaxf(max_score, span_max);
    const float old_weight = exact_exp((max_score - new_max) * scale);
    const float new_weight = exact_exp((span_max - new_max) * scale);
    max_score = new_max;
    total = fmaf(warp_reduce<16>(sum, Sum()), new_weight, total * old_weight);
#pragma unroll
    for (int i = 0; i < EACH; i++) result[i] = fmaf(acc[i], new_weight, result[i] * old_weight);
  }
  if (SINKS) total += exact_exp(sinks[head] - max_score * scale);
  OUT* own = out[row] + head * (SHARDS > 1 ? HEAD_DIM + UNMERGED : HEAD_DIM);
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (32 * i + lane < HEAD_DIM) store(own[32 * i + lane], SHARDS > 1 ? result[i] : result[i] * (1 / total));
  if (SHARDS > 1 && lane == 0) {
    store(own[HEAD_DIM], fmaxf(max_score * scale, -FLOAT_MAX));
    store(own[HEAD_DIM + 1], total);
  }
}
