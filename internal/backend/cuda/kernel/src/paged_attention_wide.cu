// Paged flash attention on the tensor cores, for MLA, for sparse attention, and for heads too wide for one warp's
// registers. Tiles, spans, partials and WINDOW are as in paged_attention.cu, and tiling changes no bit here either.
//
// A block takes TILES times 16 queries, and streams the keys through a ring of STAGES stages of KEYS keys. For each
// stage, all its warps first divide the scores among them, and then the columns of the values. Scores stay in
// registers: the warps exchange only their maxima, and the weights in BF16. Keys have KEY_DIM columns. Values have
// HEAD_DIM, padded to DIM.
//
// A query is QUERY_DIM columns of `queries`, and then ROPE_DIM columns of `rope_queries`, which this kernel rotates.
//
// If TOP_K is not zero, attention is sparse: a tile belongs to one row, and its context is that row's list of tokens.
// That context is short, so the last block to finish a row merges it. If the KV cache has several SHARDS, this rank may
// hold none of a row's context, and the result is left unmerged.
#include "attention_job.cuh"
#include "last_block.cuh"
#include "reduce.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = 32 * WARPS;
constexpr int QUERIES = 16 * TILES;
// This many warps score the same 16 queries, and each takes OWN_TILES times 8 keys.
constexpr int KEY_WARPS = WARPS / TILES < KEYS / 8 ? WARPS / TILES : KEYS / 8;
constexpr int OWN_TILES = KEYS / KEY_WARPS / 8;
constexpr int UNITS = (DIM / 16 + WARPS - 1) / WARPS;  // runs of 16 value columns for each warp
constexpr int LOADERS = KEYS < 32 ? 16 : 8;            // threads for each key
constexpr int PASSES = KEYS * LOADERS / THREADS;
// Padding or a swizzle puts the eight rows that ldmatrix reads in different banks. cp.async fills aligned rows over
// twice as fast, so keys and values have the swizzle if they can.
constexpr bool SWIZZLED = KEY_DIM % 64 == 0;
constexpr int QUERY_BYTES = 2 * KEY_DIM + 16;
constexpr int ROW_BYTES = SWIZZLED ? 2 * KEY_DIM : QUERY_BYTES;
constexpr int VALUES_AT = LATENT ? 0 : KEYS * ROW_BYTES;
constexpr int STAGE_BYTES = KEYS * ROW_BYTES + VALUES_AT;

struct Shared {
  char stages[STAGES][STAGE_BYTES];
  bf16 queries[QUERIES][QUERY_BYTES / 2];
  u32 weights[QUERIES][KEYS / 2 + 4];
  float maxima[QUERIES][KEY_WARPS];
  int job;
};

// Returns where a byte of a key or a value lies in its stage.
DEVICE u32 byte_at(u32 row, u32 byte) { return row * ROW_BYTES + (SWIZZLED ? byte ^ row % 8 * 16 : byte); }

using Walk = KeyWalk<PASSES, THREADS / LOADERS>;

// Starts this thread's copies into a stage. A key that is not seen becomes zeros, because stale data may not be finite.
template <class Cache>
DEVICE void load_stage(u32 stage, const Walk& walk, const Cache& cache, int kv_head) {
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const bool seen = walk.sees(pass);
    const CACHED* from = walk.key(cache, pass, kv_head) + threadIdx.x % LOADERS * 8;
    const u32 to = stage + byte_at((pass * THREADS + threadIdx.x) / LOADERS, threadIdx.x % LOADERS * 16);
#pragma unroll
    for (int chunk = 0; chunk < KEY_DIM / 8; chunk += LOADERS) {
      if (KEY_DIM / 8 % LOADERS && chunk + threadIdx.x % LOADERS >= KEY_DIM / 8) break;
      stage_eight(seen, to + 16 * chunk, from + 8 * chunk);
      if (!LATENT) stage_eight(seen, to + VALUES_AT + 16 * chunk, from + PAGE_TOKENS * KEY_DIM + 8 * chunk);
    }
  }
}

// A thread's share of a tile's results. It has two queries of every 16, and element e of a fragment belongs to query
// e/2. Every thread tracks the softmax of its own queries.
struct Sums {
  Softmax softmax[TILES][2];
  float acc[TILES][2 * UNITS][4] = {};

  static DEVICE int query(int t, int r) { return 16 * t + 8 * r + threadIdx.x % 32 / 4; }
  static DEVICE int column(int j) { return threadIdx.x / 32 * 16 * UNITS + 8 * j + threadIdx.x % 4 * 2; }

  // Attends to one more stage. Each of the two queries that this thread scores sees the first `seen` keys of the stage,
  // or only the last WINDOW of those.
  DEVICE void attend(Shared& shared, u32 stage, const int (&seen)[2], float scale) {
    const int warp = threadIdx.x / 32;
    const int own_tile = warp / KEY_WARPS;
    const int own_key = warp % KEY_WARPS * 8 * OWN_TILES;
    const bool scores = TILES * KEY_WARPS == WARPS || own_tile < TILES;
    float s[OWN_TILES][4] = {};
    if (scores) {
      score(s, shared_address(shared.queries[16 * own_tile]), stage + own_key * ROW_BYTES);
#pragma unroll
      for (int r = 0; r < 2; r++) {
        float own_max = NEG_INF;
#pragma unroll
        for (int i = 0; i < 2 * OWN_TILES; i++) {
          const int key = own_key + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
          float& element = s[i / 2][2 * r + i % 2];
          if (key >= seen[r] || (WINDOW && key + WINDOW < seen[r])) element = NEG_INF;
          own_max = fmaxf(own_max, element);
        }
        own_max = warp_reduce<4>(own_max, Max());
        if (threadIdx.x % 4 == 0) shared.maxima[query(own_tile, r)][warp % KEY_WARPS] = own_max;
      }
    }
    __syncthreads();

    float max_scores[2] = {};
#pragma unroll
    for (int n = 0; n < 2 * TILES; n++) {
      const float max_score = raise_max(shared, n / 2, n % 2, scale);
      if (n / 2 == own_tile) max_scores[n % 2] = max_score;
    }
#pragma unroll
    for (int n = 0; n < 2 * OWN_TILES && scores; n++) {
      const int r = n % 2;
      const auto weight = [&](int i) { return fast_exp2(fmaf(s[n / 2][2 * r + i], scale, -max_scores[r])); };
      shared.weights[query(own_tile, r)][own_key / 2 + n / 2 * 4 + threadIdx.x % 4] = pack_bf16(weight(0), weight(1));
    }
    __syncthreads();
    if (warp * UNITS < DIM / 16) add_values(shared, stage + VALUES_AT);
  }

  // Multiplies 16 queries by the warp's keys, 32 columns at a time.
  static DEVICE void score(float (&s)[OWN_TILES][4], u32 queries, u32 keys) {
    const int lane = threadIdx.x % 32;
    queries += lane % 16 * QUERY_BYTES + lane / 16 * 16;
#pragma unroll 2
    for (int d = 0; d < KEY_DIM; d += 32) {
      const int steps = KEY_DIM % 32 && d + 32 > KEY_DIM ? 1 : 2;
      u32 q[2][4];
#pragma unroll
      for (int step = 0; step < 2; step++)
        if (step < steps) load_matrices(q[step], queries + 2 * d + 32 * step);
#pragma unroll
      for (int j = 0; j < OWN_TILES; j++) {
        u32 k[4];
        load_matrices(k, keys + 8 * j * ROW_BYTES + byte_at(lane % 8, 2 * d + lane / 8 % (2 * steps) * 16));
#pragma unroll
        for (int step = 0; step < 2; step++)
          if (step < steps) mma(bf16(), s[j], q[step], k[2 * step], k[2 * step + 1]);
      }
    }
  }

  // Takes in the maximum of a query's new scores, rescales its results so far, and returns its new maximum.
  DEVICE float raise_max(const Shared& shared, int t, int r, float scale) {
    float stage_max = NEG_INF;
#pragma unroll
    for (int w = 0; w < KEY_WARPS; w++) stage_max = fmaxf(stage_max, shared.maxima[query(t, r)][w]);
    Softmax& own = softmax[t][r];
    const float max_score = fmaxf(own.max_score, stage_max * scale);
    const float rescale = fast_exp2(own.max_score - max_score);
    own.max_score = max_score;
    own.sum *= rescale;
#pragma unroll
    for (int i = 0; i < 4 * UNITS; i++) acc[t][i / 2][2 * r + i % 2] *= rescale;
    return max_score;
  }

  DEVICE void add_values(const Shared& shared, u32 values) {
    const int lane = threadIdx.x % 32;
    const int first = threadIdx.x / 32 * UNITS;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      u32 weights[TILES][4];
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        load_matrices(weights[t], shared_address(shared.weights[16 * t + lane % 16]) + 2 * key + lane / 16 * 16);
        float sums[4] = {softmax[t][0].sum, 0, softmax[t][1].sum, 0};
        mma(bf16(), sums, weights[t], ONES, ONES);
        softmax[t][0].sum = sums[0];
        softmax[t][1].sum = sums[2];
      }
#pragma unroll
      for (int u = 0; u < UNITS; u++) {
        if (DIM / 16 % UNITS && first + u >= DIM / 16) break;
        u32 v[4];
        load_matrices_transposed(v, values + key * ROW_BYTES + byte_at(lane % 16, 32 * (first + u) + lane / 16 * 16));
#pragma unroll
        for (int t = 0; t < TILES; t++) {
          mma(bf16(), acc[t][2 * u], weights[t], v[0], v[1]);
          mma(bf16(), acc[t][2 * u + 1], weights[t], v[2], v[3]);
        }
      }
    }
  }

  // Merges a finished span, and empties it.
  DEVICE void absorb(Sums& span) {
#pragma unroll
    for (int n = 0; n < 2 * TILES; n++) {
      const int t = n / 2, r = n % 2;
      const Softmax::Blend blend = softmax[t][r].merge(span.softmax[t][r]);
#pragma unroll
      for (int i = 0; i < 4 * UNITS; i++) {
        float& total = acc[t][i / 2][2 * r + i % 2];
        total = blend(total, span.acc[t][i / 2][2 * r + i % 2]);
      }
    }
    span = Sums();
  }
};

struct Job : TileJob<QUERIES, KEYS> {
  using TileJob::TileJob;

  DEVICE void load_queries(Rows<const bf16> queries, Rows<const float> rope_queries, Rows<const float> angles) const {
    Shared& shared = shared_memory<Shared>();
    for (int i = threadIdx.x; i < QUERIES * (QUERY_DIM / 8); i += THREADS) {
      const int query = i / (QUERY_DIM / 8);
      const int d = i % (QUERY_DIM / 8) * 8;
      copy_async_if(true, shared_address(&shared.queries[query][d]),
                    queries[row(query).row] + head(query) * QUERY_DIM + d);
    }
    if constexpr (constexpr int REST = KEY_DIM - QUERY_DIM; REST > 0) {
#pragma unroll 4
      for (int i = threadIdx.x; i < QUERIES * REST; i += THREADS)
        store(shared.queries[i / REST][QUERY_DIM + i % REST], rotated_column(i / REST, i % REST, rope_queries, angles));
    }
  }

  DEVICE void store_result(const Sums& total, Partial* partials, Rows<OUT> out, const float* sinks) const {
#pragma unroll
    for (int n = 0; n < 2 * TILES; n++) {
      const int t = n / 2, r = n % 2;
      const int query = Sums::query(t, r);
      if (!stores(query)) continue;
      Partial* own = tile.part >= 0 ? &partial(query, partials) : nullptr;
      OUT* to = output(query, out);
      if (tile.part >= 0 && Sums::column(0) == 0) own->softmax = total.softmax[t][r];
      const Softmax finished = total.softmax[t][r].with_sink(sinks, head(query));
#pragma unroll
      for (int i = 0; i < 4 * UNITS; i++) {
        const int d = Sums::column(i / 2) + i % 2;
        const float acc = total.acc[t][i / 2][2 * r + i % 2];
        if (d >= HEAD_DIM) continue;
        if (tile.part >= 0) own->acc[d] = acc;
        else finished.finish(to, d, acc);
      }
    }
  }

  // In sparse attention, the last of a row's tiles merges its partials. A warp takes a head at a time.
  DEVICE void merge_if_last(const Partial* partials, Rows<OUT> out) const {
    const QueryRow own = row(0);
    const int counter = (own.row * KV_HEADS + kv_head) * ((GROUP + 15) / 16) + tile.first / 16;
    if (!is_last_block(work->counters + 2 + counter, own.parts)) return;
    const int parts = written_parts(own, 0, end_key(0));
#pragma unroll 1
    for (int query = threadIdx.x / 32; query < QUERIES && has(query); query += WARPS)
      merge_parts<32>(partials + i64(own.partial) * HEADS + head(query), HEADS, parts, threadIdx.x % 32,
                      out[own.row] + head(query) * OUT_DIM);
  }
};

KERNEL(paged_attention_wide, THREADS, Shared)(const Step* step, const AttentionWork* work, Rows<const bf16> queries,
                                              Rows<const float> rope_queries, Rows<const float> angles,
                                              KVCache<const CACHED, KEY_DIM, LATENT, SHARDS> cache,
                                              Rows<const float> token_lists, float scale, Partial* partials,
                                              Rows<OUT> out, int table_at, const float* sinks) {
  release_next();
  Shared& shared = shared_memory<Shared>();
  const u32 stages = shared_address(shared.stages);
  const int jobs = work->tiles[LIST] * KV_HEADS;

  for (int number = blockIdx.x; number < jobs; number = next_job(work->counters + LIST, jobs, shared.job)) {
    const Job job(step, work, token_lists, number);
    const int* pages = pages_of(step, job.tile.slot) + (WINDOW ? table_at : 0);
    if (TOP_K && SHARDS > 1) await_inputs();  // the length of a list is then in the list
    const KeyRange keys = job.keys();
    const int begin = keys.begin;
    const int end = keys.end;
    const int own_tile = threadIdx.x / 32 / KEY_WARPS;
    const int own_ends[2] = {job.end_key(Sums::query(own_tile, 0)), job.end_key(Sums::query(own_tile, 1))};
    const float* tokens = token_lists[job.row(0).row];
    await_inputs();

    Sums span, total;
    if (begin < end) {
      Walk walk(pages, tokens, keys, threadIdx.x / LOADERS);
      const auto fill = [&](int stage, int first) {
        if (first < end) load_stage(stages + stage * STAGE_BYTES, walk, cache, job.kv_head);
        commit_copies();
        walk.advance();
      };
      job.load_queries(queries, rope_queries, angles);
#pragma unroll 1
      for (int stage = 0; stage < STAGES - 1; stage++) fill(stage, begin + stage * KEYS);

      int reading = 0, filling = STAGES - 1;
#pragma unroll 1
      for (int key = begin; key < end; key += KEYS) {
        await_copies<STAGES - 2>();
        __syncthreads();  // this stage has arrived, and every warp has finished with the one before
        fill(filling, key + (STAGES - 1) * KEYS);
        span.attend(shared, stages + reading * STAGE_BYTES, {own_ends[0] - key, own_ends[1] - key}, scale);
        if (starts_span(key + KEYS) || key + KEYS >= end) total.absorb(span);
        filling = reading;
        reading = reading == STAGES - 1 ? 0 : reading + 1;
      }
    }

    if (begin < end || job.tile.part < 0) job.store_result(total, partials, out, sinks);
    if (TOP_K && job.tile.part >= 0) job.merge_if_last(partials, out);
  }
  await_inputs();  // even with no job
}
