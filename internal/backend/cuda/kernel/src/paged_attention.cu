// Paged flash attention on the tensor cores, for prefill, decode and the verification of drafts alike. A warp holds
// whole heads in its registers.
//
// Queries for one KV head are numbered row by row, so the GROUP query heads of GQA share each load of the KV cache. So
// do the rows of several sequences, within a prefix that they share. A tile has 16 queries for each of WARPS warps. The
// launch takes its tiles from list number LIST.
//
// The online softmax takes KEYS keys at a time within a span, and spans are merged in order. Both kinds of boundary are
// at absolute positions, and masked keys change nothing. A query's bits therefore depend neither on its tile, nor on
// whether one block walks its whole context or several leave a Partial each for paged_attention_merge.cu.
//
// If WINDOW is not zero, it is a sliding window. A tile then starts at the first key of its first query, and its span
// is numbered from the span of that key.
#include "reduce.cuh"
#include "softmax.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int KEYS = 64;
constexpr int LOADERS = THREADS / (KEYS / PAGE_TOKENS);  // threads for each page

// A stage holds KEYS keys and then their values. The padding puts the eight rows that ldmatrix reads in different
// banks.
constexpr int ROW_BYTES = 2 * DIM + 16;
constexpr int VALUES_AT = KEYS * ROW_BYTES;
constexpr int STAGE_BYTES = 2 * VALUES_AT;

struct Shared {
  char stages[2][STAGE_BYTES];
  Softmax totals[THREADS][2];  // the registers have no room for these
  int job;
};

// Copies this thread's share of its page. Tokens from `valid` on become zeros, because the stale data there may not be
// finite.
DEVICE void load_stage(u32 stage, const CACHED* page, int valid) {
  constexpr u32 CHUNKS = DIM / 8;
  const u32 first = threadIdx.x / LOADERS * PAGE_TOKENS;
  const u32 own = threadIdx.x % LOADERS;
  page += 8 * own;
#pragma unroll
  for (u32 base = 0; base < PAGE_TOKENS * CHUNKS; base += LOADERS) {
    if (PAGE_TOKENS * CHUNKS % LOADERS && base + own >= PAGE_TOKENS * CHUNKS) break;
    // For the usual head sizes, this form reduces to a constant plus an offset that depends only on the thread.
    const u32 rest = base % CHUNKS + own;
    const u32 token = first + rest / CHUNKS + base / CHUNKS;
    const u32 to = stage + token * ROW_BYTES + rest % CHUNKS * 16;
    stage_eight(int(token) < valid, to, page + 8 * base);
    stage_eight(int(token) < valid, to + VALUES_AT, page + 8 * base + PAGE_TOKENS * DIM);
  }
}

// A thread's share of its warp's results over one span. The thread has two queries, and element e of a fragment belongs
// to query e/2.
struct SpanResult {
  Softmax softmax[2];
  float acc[DIM / 8][4] = {};

  // Attends to one more stage. Each query sees the keys up to `last`, which is counted from this thread's first key so
  // that the mask compares with constants.
  DEVICE void attend(const u32 (&q)[DIM / 16][4], u32 stage, const int (&last)[2], float scale) {
    const int lane = threadIdx.x % 32;
    const u32 keys = stage + (lane / 16 * 8 + lane % 8) * ROW_BYTES + lane / 8 % 2 * 16;
    float s[KEYS / 8][4] = {};
#pragma unroll
    for (int d = 0; d < DIM / 16; d++)
#pragma unroll
      for (int j = 0; j < KEYS / 16; j++) {
        u32 k[4];
        load_matrices(k, keys + 16 * j * ROW_BYTES + 32 * d);
        mma(bf16(), s[2 * j], q[d], k[0], k[1]);
        mma(bf16(), s[2 * j + 1], q[d], k[2], k[3]);
      }
    if (last[0] < KEYS - 7) {
#pragma unroll
      for (int j = 0; j < KEYS / 8; j++)
#pragma unroll
        for (int e = 0; e < 4; e++)
          if (8 * j + e % 2 > last[e / 2]) s[j][e] = NEG_INF;
    }
    if (WINDOW && last[1] >= WINDOW) {
#pragma unroll
      for (int j = 0; j < KEYS / 8; j++)
#pragma unroll
        for (int e = 0; e < 4; e++)
          if (8 * j + e % 2 + WINDOW <= last[e / 2]) s[j][e] = NEG_INF;
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
      float stage_max = NEG_INF;
#pragma unroll
      for (int j = 0; j < KEYS / 8; j++) stage_max = fmaxf(stage_max, fmaxf(s[j][2 * r], s[j][2 * r + 1]));
      const float max_score = fmaxf(softmax[r].max_score, warp_reduce<4>(stage_max, Max()) * scale);
      const float rescale = fast_exp2(softmax[r].max_score - max_score);
      softmax[r].max_score = max_score;
      softmax[r].sum *= rescale;
#pragma unroll
      for (int e = 2 * r; e < 2 * r + 2; e++) {
#pragma unroll
        for (int j = 0; j < KEYS / 8; j++) s[j][e] = fast_exp2(fmaf(s[j][e], scale, -max_score));
#pragma unroll
        for (int d = 0; d < DIM / 8; d++) acc[d][e] *= rescale;
      }
    }

    u32 weights[KEYS / 16][4];
    float sums[4] = {softmax[0].sum, 0, softmax[1].sum, 0};
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        weights[j][i] = pack_bf16(s[2 * j + i / 2][i % 2 * 2], s[2 * j + i / 2][i % 2 * 2 + 1]);
      mma(bf16(), sums, weights[j], ONES, ONES);
    }
    softmax[0].sum = sums[0];
    softmax[1].sum = sums[2];

    const u32 values = stage + VALUES_AT + lane % 16 * ROW_BYTES + lane / 16 * 16;
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
#pragma unroll
      for (int d = 0; d < DIM / 16; d++) {
        u32 v[4];
        load_matrices_transposed(v, values + 16 * j * ROW_BYTES + 32 * d);
        mma(bf16(), acc[2 * d], weights[j], v[0], v[1]);
        mma(bf16(), acc[2 * d + 1], weights[j], v[2], v[3]);
      }
    }
  }
};

// The same share of the merged result of all spans so far.
struct Total {
  Softmax (&softmax)[2];
  float acc[DIM / 8][4] = {};

  DEVICE Total() : softmax(shared_memory<Shared>().totals[threadIdx.x]) { softmax[0] = softmax[1] = Softmax(); }

  // Merges a finished span, and empties it. The first merge is an exact copy.
  DEVICE void absorb(SpanResult& span) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const Softmax::Blend blend = softmax[r].merge(span.softmax[r]);
#pragma unroll
      for (int d = 0; d < DIM / 8; d++)
#pragma unroll
        for (int e = 2 * r; e < 2 * r + 2; e++) acc[d][e] = blend(acc[d][e], span.acc[d][e]);
    }
    span = SpanResult();
  }
};

// One tile, for one KV head. Its keys run from begin to end. There are none if the host allowed for drafts that were
// then rejected.
struct Job {
  const Step* step;
  const Tile& tile;
  const QueryRow* rows;
  const int* pages;
  int kv_head, first_key, begin, end;

  // `number` is divided as an unsigned, because signed division makes the kernel spill registers on sm_80.
  DEVICE Job(const Step* step, const AttentionWork* work, int number, int table_at)
      : step(step),
        tile(work->tile[LIST][u32(number) / KV_HEADS]),
        rows(work->row + tile.first_row),
        pages(pages_of(step, tile.slot) + (WINDOW ? table_at : 0)),
        kv_head(u32(number) % KV_HEADS),
        first_key(WINDOW ? first_seen(index_of(tile.first), WINDOW) : 0),
        begin(max(span_start(span_of(first_key) + tile.span), first_key / KEYS * KEYS)),
        end(min(index_of(tile.first + 16 * WARPS - 1) + 1, span_start(span_of(first_key) + tile.end_span))) {}

  // Returns the index of the last key that a query sees. It rises with the query, or else lies past the tile's keys.
  DEVICE int index_of(int query) const {
    return last_seen(step, step->row[rows[min(query, tile.queries - 1) / GROUP].row], NON_CAUSAL);
  }

  // Returns the page that this thread helps to load, in the stage that starts at a key.
  DEVICE int page(int key) const {
    return pages[u32(min(key + int(threadIdx.x / LOADERS * PAGE_TOKENS), end - 1)) / PAGE_TOKENS];
  }

  // Reports whether that page lies before the window, and so may have been freed. Only a job's first stage has any.
  DEVICE bool behind_window(int key) const {
    return WINDOW && key + int(threadIdx.x / LOADERS + 1) * PAGE_TOKENS <= first_key;
  }

  // Like page, but gives a page that the sequence holds in place of one behind the window.
  DEVICE int held_page(int key) const { return behind_window(key) ? pages[first_key / PAGE_TOKENS] : page(key); }
};

KERNEL(paged_attention, THREADS, Shared)(const Step* step, const AttentionWork* work, Rows<const bf16> queries,
                                         const CACHED* layer, float scale, Partial* partials, Rows<OUT> out,
                                         int table_at, const float* sinks) {
  release_next();
  const KVCache<const CACHED, DIM> cache = {layer, PAGE_STRIDE};
  const u32 stages = shared_address(&shared_memory<Shared>());
  const int lane = threadIdx.x % 32;

  // With few jobs, memory latency dominates, so the first span is prefetched. Many jobs would overfill the L2 cache.
  constexpr int FEW_JOBS = 128;
  if (const int jobs = work->tiles[LIST] * KV_HEADS; blockIdx.x < jobs && jobs <= FEW_JOBS) {
    const Job job(step, work, blockIdx.x, table_at);
#pragma unroll 1
    for (int key = job.begin; key < min(job.end, job.begin + SPAN_TOKENS); key += KEYS) {
      const CACHED* page = cache.keys(job.held_page(key), job.kv_head);
      for (int i = threadIdx.x % LOADERS * 64; i < 2 * PAGE_TOKENS * DIM; i += 64 * LOADERS) prefetch(page + i);
    }
  }
  await_inputs();

  for (int number = blockIdx.x; number < work->tiles[LIST] * KV_HEADS;
       number = next_job(work->counters + LIST, work->tiles[LIST] * KV_HEADS, shared_memory<Shared>().job)) {
    const Job job(step, work, number, table_at);
    const Tile& tile = job.tile;
    const int kv_head = u32(number) % KV_HEADS;
    const int begin = job.begin;
    const int end = job.end;
    const int first = tile.first + threadIdx.x / 32 * 16;
    if (begin >= end) continue;
    load_stage(stages + (WINDOW ? begin / KEYS % 2 * STAGE_BYTES : 0), cache.keys(job.held_page(begin), kv_head),
               job.behind_window(begin) ? 0 : end - begin);
    commit_copies();

    u32 q[DIM / 16][4];
    int last[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int query = min(first + 8 * r + lane / 4, tile.queries - 1);
      const u32* pairs = reinterpret_cast<const u32*>(queries[job.rows[query / GROUP].row] +
                                                      (kv_head * GROUP + query % GROUP) * DIM);
      last[r] = job.index_of(query) - lane % 4 * 2;
#pragma unroll
      for (int d = 0; d < DIM / 16; d++) {
        q[d][r] = pairs[8 * d + lane % 4];
        q[d][2 + r] = pairs[8 * d + 4 + lane % 4];
      }
    }

    const int warp_end = first < tile.queries ? min(end, job.index_of(first + 15) + 1) : 0;
    Total total;
    SpanResult span;
    for (int key = begin, page = job.page(key + KEYS); key < end; key += KEYS) {
      const u32 n = u32(key) / KEYS;
      await_copies<0>();
      __syncthreads();
      if (key + KEYS < end) load_stage(stages + (n + 1) % 2 * STAGE_BYTES, cache.keys(page, kv_head), end - key - KEYS);
      commit_copies();
      page = job.page(key + 2 * KEYS);
      if (key >= warp_end) continue;
      span.attend(q, stages + n % 2 * STAGE_BYTES, {last[0] - key, last[1] - key}, scale);
      if (starts_span(key + KEYS) || key + KEYS >= warp_end) total.absorb(span);
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int query = first + 8 * r + lane / 4;
      const int head = kv_head * GROUP + query % GROUP;
      if (query >= tile.queries) continue;
      const QueryRow& row = work->row[tile.first_row + query / GROUP];
      if (tile.part >= 0) {
        // This uses end and last because no register is free to keep anything else through the loop.
        const int first_span = first_seen(last[r] + lane % 4 * 2, WINDOW) / SPAN_TOKENS;
        const int part = WINDOW ? (end - 1) / SPAN_TOKENS - first_span : tile.part;
        if (WINDOW && part < 0) continue;
        Partial& partial = partials[i64(row.partial + part) * KV_HEADS * GROUP + head];
        if (lane % 4 == 0) partial.softmax = total.softmax[r];
#pragma unroll
        for (int i = 0; i < DIM / 4; i++)
          partial.acc[i / 2 * 8 + lane % 4 * 2 + i % 2] = total.acc[i / 2][2 * r + i % 2];
      } else {
        const float inverse = 1 / total.softmax[r].with_sink(sinks, head).sum;
        OUT* to = out[row.row] + head * HEAD_DIM;
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
          const int d = i / 2 * 8 + lane % 4 * 2 + i % 2;
          if (d < HEAD_DIM) store(to[d], total.acc[i / 2][2 * r + i % 2] * inverse);
        }
      }
    }
  }
}
