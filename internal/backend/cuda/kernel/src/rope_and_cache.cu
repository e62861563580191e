// Everything between the QKV projections and attention: the QK norm if it has weights, RoPE if `pairs` is not zero, and
// the rounding of the results into the queries and the KV cache. A warp takes one head of one row. With VALUE_NORM, the
// values get a norm too, which has no weight.
//
// Heads have HEAD_DIM columns, padded to DIM. Queries are [row][head][DIM], of type QUERY. MLA does not use this
// kernel.
#include "reduce.cuh"
#include "step.cuh"

constexpr int THREADS = 32 * WARPS, EACH = (DIM + 31) / 32;

struct Shared {
  float heads[WARPS][32 * EACH];
};

KERNEL(rope_and_cache, THREADS, Shared)(const Step* step, Rows<const float> q, Rows<const float> k, Rows<const float> v,
                                        const float* q_weight, const float* k_weight, float eps,
                                        Rows<const float> angles, int pairs, int heads, int kv_heads,
                                        Rows<QUERY> queries, KVCache<CACHED, DIM> cache, int table_at) {
  release_next();
  const int row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const bool is_key = blockIdx.y * WARPS + warp >= heads;
  const int head = blockIdx.y * WARPS + warp - (is_key ? heads : 0);
  if (row >= step->rows || (is_key && head >= kv_heads)) return;
  const Row& entry = step->row[row];
  CACHED* key = is_key ? cache.key(pages_of(step, entry.slot) + table_at, index_of(step, entry), head) : nullptr;
  const float* norm_weight = is_key ? k_weight : q_weight;
  float x[EACH], value[EACH], factors[EACH], cosine[EACH], sine[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) factors[i] = norm_weight && 32 * i + lane < HEAD_DIM ? norm_weight[32 * i + lane] : 1;

  await_inputs();
  const float* in = (is_key ? k[row] : q[row]) + head * HEAD_DIM;
  const float* values = v[row] + head * HEAD_DIM;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int d = 32 * i + lane;
    const int pair = d < pairs ? d : d - pairs;
    x[i] = d < HEAD_DIM ? in[d] : 0;
    value[i] = is_key && d < HEAD_DIM ? values[d] : 0;
    cosine[i] = pair < pairs ? angles[row][pair] : 1;
    sine[i] = pair < pairs ? angles[row][pairs + pair] : 0;
  }

  float* own = shared_memory<Shared>().heads[warp];
  const auto publish = [&](const float(&columns)[EACH]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < EACH; i++) own[32 * i + lane] = columns[i];
    __syncwarp();
  };
  const auto norm_factor = [&](const float(&columns)[EACH]) {
    publish(columns);
    float squares = 0;
    for (int d = lane % 16; d < HEAD_DIM; d += 16) squares = fmaf(own[d], own[d], squares);
    return inverse_rms(warp_reduce<16>(squares, Sum()), HEAD_DIM, eps);
  };
  if (VALUE_NORM && is_key) {
    const float factor = norm_factor(value);
#pragma unroll
    for (int i = 0; i < EACH; i++) value[i] = 32 * i + lane < HEAD_DIM ? value[i] * factor : 0;
  }
  if (norm_weight) {
    const float factor = norm_factor(x);
#pragma unroll
    for (int i = 0; i < EACH; i++) x[i] = 32 * i + lane < HEAD_DIM ? x[i] * factor * factors[i] : 0;
  }
  publish(x);
  int non_finite = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int d = 32 * i + lane;
    if (d < 2 * pairs) x[i] = fmaf(x[i], cosine[i], d < pairs ? -(own[d + pairs] * sine[i]) : own[d - pairs] * sine[i]);
    non_finite += !stays_finite<CACHED>(value[i]);
  }

  // Attention masks a later token by a weight of zero, which would not hide a NaN among that token's values. So the NaN
  // is moved to the key, where it reaches exactly the rows that see the token.
  non_finite = warp_reduce(non_finite, Sum());
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int d = 32 * i + lane;
    if (d >= DIM) break;
    if (is_key) {
      store(key[d], non_finite ? NOT_A_NUMBER : x[i]);
      store(key[cache.TO_VALUES + d], non_finite ? 0 : value[i]);
    } else {
      store(queries[row][head * DIM + d], x[i]);
    }
  }
}
