// Paged flash attention for prefill on Hopper. Its twins are paged_attention.cu and paged_attention_wide.cu, which
// explain the tiles, spans and macros. The steps of 64 keys and their arithmetic are the same, with wgmma for mma.
//
// A block stays on its SM, and takes one tile after another. The producers load queries, keys and values with cp.async.
// TMA could not gather a sparse selection, widen an FP8 cache, or zero the stale end of a page.
//
// Normally each consumer warpgroup has 64 queries of its own, and one has the tensor cores while the other computes its
// softmax. MLA's values are too wide for that. Both warpgroups then have the same 64 queries and half of the values'
// columns, and the first computes the softmax for both.
#include "attention_job.cuh"
#include "pipeline.cuh"
#include "reduce.cuh"
#include "swizzle.cuh"

constexpr int KEYS = 64;
constexpr int QUERIES = LATENT ? 64 : 128;
constexpr int COLUMNS = LATENT ? DIM / 2 : DIM;  // of the values, for each warpgroup
constexpr int PANELS = KEY_DIM / PANEL_COLUMNS;
static_assert(KEY_DIM % PANEL_COLUMNS == 0 && COLUMNS % PANEL_COLUMNS == 0 && DIM == HEAD_DIM);

using Job = TileJob<QUERIES, KEYS>;
using QueryTile = SwizzledTile<QUERIES, PANELS>;
using KeyTile = SwizzledTile<KEYS, PANELS>;

// A step's keys take one buffer, and its values the next. In MLA the keys are the values.
using BufferCursor = Cursor<BUFFERS>;

// What the first warpgroup passes to the second in each step of MLA: each thread's registers.
struct Handover {
  Chunk weights[KEYS / 16][LATENT ? WARPGROUP : 1];
  float max_scores[LATENT ? 64 : 1];
};

struct Shared {
  QueryTile queries;
  KeyTile buffers[BUFFERS];
  SwizzledTile<8> ones;
  Handover handover;
  int job_numbers[2];
  Pipeline<2> job_pipeline;
  Pipeline<1> query_pipeline, handover_pipeline;
  Pipeline<BUFFERS> buffer_pipeline;
};

struct Arguments {
  const Step* step;
  const AttentionWork* work;
  Rows<const bf16> queries;
  Rows<const float> rope_queries, angles;
  KVCache<const CACHED, KEY_DIM, LATENT, SHARDS> cache;
  Rows<const float> token_lists;
  float scale;
  Partial* partials;
  Rows<OUT> out;
  int table_at;
  float* scratch;
  const float* sinks;

  DEVICE int jobs() const { return work->tiles[LIST] * KV_HEADS; }
  DEVICE Job job(int number) const { return Job(step, work, token_lists, number); }
};

// Every warp calls this to learn the block's next job. There is none left if the number is not below Arguments::jobs.
DEVICE int receive_job_number(Cursor<2>& at) {
  Shared& shared = shared_memory<Shared>();
  shared.job_pipeline.wait_until_full(at);
  const int number = warp_uniform(shared.job_numbers[at.stage]);
  shared.job_pipeline.release(at);
  at.advance();
  return number;
}

struct Producer {
  static constexpr int DOWN = WARPGROUP / 8;  // eight threads copy a row of a panel
  static constexpr int PASSES = KEYS / DOWN;
  using Walk = KeyWalk<PASSES, DOWN>;

  const Arguments& args;
  Shared& shared = shared_memory<Shared>();
  const int own_row = threadIdx.x / 8;
  const int own_chunk = threadIdx.x % 8;
  Cursor<1> query_cursor;
  BufferCursor buffer;

  DEVICE void run() {
    if (threadIdx.x < sizeof shared.ones / sizeof(Chunk)) {  // the first keys' barrier hands these over
      const u64 four = u64(ONES) << 32 | ONES;
      reinterpret_cast<Chunk*>(shared.ones.bytes)[threadIdx.x] = {four, four};
    }
    Cursor<2> at;
#pragma unroll 1
    for (bool first = true;; first = false) {
      if (threadIdx.x == 0) {
        shared.job_pipeline.wait_until_empty(at);
        shared.job_numbers[at.stage] = first ? blockIdx.x : take_job(args.work->counters + LIST, args.jobs());
        shared.job_pipeline.publish(at);
      }
      __syncwarp();  // so that thread 0 does not compete with its own warp's waiting
      const int number = receive_job_number(at);
      if (number >= args.jobs()) return;
      load_job(args.job(number));
    }
  }

  DEVICE void load_job(const Job& job) {
    const KeyRange keys = job.keys();
    if (keys.begin >= keys.end) return;
    const int* pages = pages_of(args.step, job.tile.slot) + (WINDOW ? args.table_at : 0);
    const float* tokens = args.token_lists[job.row(0).row];
    load_queries(job);
    Walk walk(pages, tokens, keys, own_row);
#pragma unroll 1
    for (int first = keys.begin; first < keys.end; first += KEYS) {
      load_buffer(walk, job.kv_head, 0);
      if (!LATENT) load_buffer(walk, job.kv_head, args.cache.TO_VALUES);
      walk.advance();
    }
  }

  // Loads the columns from an offset on. A key that is not seen becomes zeros, because stale data may not be finite.
  DEVICE void load_buffer(const Walk& walk, int kv_head, int offset) {
    shared.buffer_pipeline.wait_until_empty(buffer);
    const u32 to = shared_address(&shared.buffers[buffer.stage]) + KeyTile::offset(own_row, own_chunk);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const CACHED* from = walk.key(args.cache, pass, kv_head) + offset + 8 * own_chunk;
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++)
        stage_eight(walk.sees(pass), to + KeyTile::offset(pass * DOWN, 8 * panel), from + panel * PANEL_COLUMNS);
    }
    shared.buffer_pipeline.publish_with_copies(buffer);
    buffer.advance();
  }

  DEVICE void load_queries(const Job& job) {
    static_assert(QUERY_DIM % PANEL_COLUMNS == 0);
    shared.query_pipeline.wait_until_empty(query_cursor);
#pragma unroll 4
    for (int query = own_row; query < QUERIES; query += DOWN) {
      const bf16* from = args.queries[job.row(query).row] + job.head(query) * QUERY_DIM + 8 * own_chunk;
      const u32 to = shared_address(&shared.queries) + QueryTile::offset(query, own_chunk);
#pragma unroll
      for (int panel = 0; panel < QUERY_DIM / PANEL_COLUMNS; panel++)
        copy_async_if(true, to + QueryTile::offset(0, 8 * panel), from + panel * PANEL_COLUMNS);
    }
#pragma unroll 2
    for (int query = threadIdx.x / 32; query < QUERIES && KEY_DIM > QUERY_DIM; query += WARPGROUP / 32) {
#pragma unroll
      for (int d = QUERY_DIM + threadIdx.x % 32; d < KEY_DIM; d += 32)
        store(reinterpret_cast<bf16*>(shared.queries.bytes + QueryTile::offset(query, d / 8))[d % 8],
              job.rotated_column(query, d - QUERY_DIM, args.rope_queries, args.angles));
    }
    shared.query_pipeline.publish_with_copies(query_cursor);
    query_cursor.advance();
  }
};

// A thread has two queries. In each array of results, element i belongs to query i/2%2.
constexpr int SUMS = COLUMNS / 2;

// A thread's results over the current span.
struct Span {
  float max_scores[2] = {-FLOAT_MAX, -FLOAT_MAX};
  float weight_sums[4] = {};  // elements 1 and 3 are not used
  float acc[SUMS] = {};

  DEVICE Softmax softmax(int r) const { return {max_scores[r], weight_sums[2 * r]}; }

  // Takes in a step's maxima, which include the earlier ones.
  DEVICE void rescale(const float (&new_max)[2]) {
    const float factors[2] = {fast_exp2(max_scores[0] - new_max[0]), fast_exp2(max_scores[1] - new_max[1])};
#pragma unroll
    for (int i = 0; i < SUMS; i++) acc[i] *= factors[i / 2 % 2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      weight_sums[2 * r] *= factors[r];
      max_scores[r] = new_max[r];
    }
  }
};

// A thread's merged results over the finished spans. Wide heads leave no registers for them, so they then wait in
// global memory, where the L2 cache holds them.
struct Total {
  static constexpr bool IN_REGISTERS = COLUMNS <= 128;
  struct alignas(16) Four {
    float at[4];
  };

  Four* const scratch;
  Softmax softmax[2];
  Four kept[IN_REGISTERS ? SUMS / 4 : 1] = {};
  bool empty = true;

  DEVICE Four& piece(int i) {
    if (IN_REGISTERS) return kept[i];
    return (scratch + (blockIdx.x * (SUMS / 4 * CONSUMERS) + threadIdx.x - WARPGROUP))[i * CONSUMERS];
  }

  // Merges a finished span, and leaves the result in span.acc.
  DEVICE void merge_into(Span& span) {
    const Softmax::Blend blends[2] = {softmax[0].merge(span.softmax(0)), softmax[1].merge(span.softmax(1))};
    if (!IN_REGISTERS && empty) blend(span, blends, [](int) { return Four(); });
    else blend(span, blends, [&](int i) { return piece(i); });
  }

  // piece_of(i) returns the total so far. A test of `empty` for each piece would make the kernel spill registers.
  template <class Earlier>
  static DEVICE void blend(Span& span, const Softmax::Blend (&blends)[2], Earlier piece_of) {
#pragma unroll
    for (int i = 0; i < SUMS / 4; i++) {
      const Four earlier = piece_of(i);
#pragma unroll
      for (int e = 0; e < 4; e++) span.acc[4 * i + e] = blends[e / 2](earlier.at[e], span.acc[4 * i + e]);
    }
  }

  // Merges a finished span, and empties it.
  DEVICE void absorb(Span& span) {
    merge_into(span);
#pragma unroll
    for (int i = 0; i < SUMS / 4; i++)
      piece(i) = {{span.acc[4 * i], span.acc[4 * i + 1], span.acc[4 * i + 2], span.acc[4 * i + 3]}};
    empty = false;
    span = Span();
  }
};

// SCORES is false for the warpgroup that is given its softmax.
template <bool SCORES>
struct Consumer {
  using Scores = float[KEYS / 2];
  using Weights = u32[KEYS / 16][4];

  const Arguments& args;
  const int warpgroup;
  Shared& shared = shared_memory<Shared>();
  const int first_query = LATENT ? 0 : 64 * warpgroup;
  const int first_column = LATENT && !SCORES ? COLUMNS : 0;
  Cursor<1> query_cursor, handover_cursor;
  BufferCursor buffer;

  DEVICE int query(int r) const {
    return first_query + threadIdx.x % WARPGROUP / 32 * 16 + 8 * r + threadIdx.x % 32 / 4;
  }

  DEVICE void run() {
    Cursor<2> at;
#pragma unroll 1
    for (;;) {
      const int number = receive_job_number(at);
      if (number >= warp_uniform(args.jobs())) return;
      Span span;
      Total total = {reinterpret_cast<Total::Four*>(args.scratch)};
      const bool has_keys = attend(args.job(number), span, total);
      // The job is looked up again, because no register is free to keep it.
      const Job job = args.job(number);
      if (has_keys || job.tile.part < 0) store_result(job, total.softmax, span.acc);
    }
  }

  // Leaves the merged results in total.softmax and span.acc. It reports whether the job has any keys.
  DEVICE bool attend(const Job& job, Span& span, Total& total) {
    const KeyRange keys = job.keys();
    const int begin = warp_uniform(keys.begin);
    const int end = warp_uniform(keys.end);
    if (begin >= end) return false;
    // These count from this thread's first key of a step, so that the mask compares with constants.
    const int own_key = threadIdx.x % 4 * 2;
    const int ends[2] = {job.end_key(query(0)) - own_key, job.end_key(query(1)) - own_key};
    if constexpr (LATENT) attend_in_turn(begin, end, ends, span, total);
    else attend_overlapped(begin, end, ends, span, total);
    total.merge_into(span);
    return true;
  }

  // The tensor cores multiply a step's values while this warpgroup computes the next step's softmax.
  DEVICE void attend_overlapped(int begin, int end, const int (&ends)[2], Span& span, Total& total) {
    Scores scores;
    Weights weights;
    shared.query_pipeline.wait_until_full(query_cursor);
    const BufferCursor first_keys = take_buffer();
    fence_proxy_async();
    start_scores(scores, first_keys);
    wgmma_wait<0>();
    pin_registers(scores);
    shared.buffer_pipeline.release(first_keys);
    softmax(scores, span.max_scores, begin, ends);
    pack(weights, scores);
    BufferCursor values = take_buffer();
#pragma unroll 1
    for (int key = begin + KEYS; key < end; key += KEYS) {
      const BufferCursor keys = take_buffer();
      fence_proxy_async();
      start_scores(scores, keys);
      start_values(span, weights, values);
      wgmma_wait<1>();
      pin_registers(scores);
      shared.buffer_pipeline.release(keys);
      const bool new_span = starts_span(key);
      float max_scores[2] = {new_span ? -FLOAT_MAX : span.max_scores[0], new_span ? -FLOAT_MAX : span.max_scores[1]};
      softmax(scores, max_scores, key, ends);
      pin_registers(scores);
      // Without this wait's loop in between, the assembler would move finish_values ahead of the softmax.
      const BufferCursor next_values = take_buffer();
      finish_values(span, values);
      values = next_values;
      pack(weights, scores);
      if (new_span) total.absorb(span);
      span.rescale(max_scores);
    }
    release_queries();
    fence_proxy_async();
    start_values(span, weights, values);
    finish_values(span, values);
  }

  // MLA has room for only two steps' keys. Overlapping two steps would leave no buffer for the producers to fill.
  DEVICE void attend_in_turn(int begin, int end, const int (&ends)[2], Span& span, Total& total) {
    if (SCORES) shared.query_pipeline.wait_until_full(query_cursor);
#pragma unroll 1
    for (int key = begin; key < end; key += KEYS) {
      if (key > begin && starts_span(key)) total.absorb(span);
      const BufferCursor keys = take_buffer();
      fence_proxy_async();
      float max_scores[2] = {span.max_scores[0], span.max_scores[1]};
      Weights weights;
      if constexpr (SCORES) {
        Scores scores;
        start_scores(scores, keys);
        wgmma_wait<0>();
        pin_registers(scores);
        if (key + KEYS >= end) release_queries();
        softmax(scores, max_scores, key, ends);
        pack(weights, scores);
        send(weights, max_scores);
      } else {
        receive(weights, max_scores);
      }
      span.rescale(max_scores);
      start_values(span, weights, keys);
      finish_values(span, keys);
    }
  }

  // A fence must follow before wgmma reads the buffer. It is slow enough that one should serve several waits.
  DEVICE BufferCursor take_buffer() {
    const BufferCursor taken = buffer;
    shared.buffer_pipeline.wait_until_full(taken);
    buffer.advance();
    return taken;
  }

  DEVICE void release_queries() {
    shared.query_pipeline.release(query_cursor);
    query_cursor.advance();
  }

  DEVICE void start_scores(Scores& scores, BufferCursor keys) const {
    u32 row = first_query;
    pin_register(row);  // or the compiler would keep every descriptor of the queries in registers
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < KEY_DIM; d += 16)
      wgmma(scores, shared.queries.k_major(row, d), shared.buffers[keys.stage].k_major(0, d), d > 0);
    wgmma_commit();
  }

  // Masks the scores of the step that starts at a key, raises the maxima, and turns the scores into weights.
  DEVICE void softmax(Scores& scores, float (&max_scores)[2], int key, const int (&ends)[2]) const {
    const int seen[2] = {ends[0] - key, ends[1] - key};
    if (min(seen[0], seen[1]) < KEYS || (WINDOW && max(seen[0], seen[1]) > WINDOW)) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        const int n = i / 4 * 8 + i % 2;
        if (n >= seen[i / 2 % 2] || (WINDOW && n + WINDOW < seen[i / 2 % 2])) scores[i] = NEG_INF;
      }
    }
    float step_max[2] = {NEG_INF, NEG_INF};
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) step_max[i / 2 % 2] = fmaxf(step_max[i / 2 % 2], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; r++) max_scores[r] = fmaxf(max_scores[r], warp_reduce<4>(step_max[r], Max()) * args.scale);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) scores[i] = fast_exp2(fmaf(scores[i], args.scale, -max_scores[i / 2 % 2]));
  }

  // Two fragments of mma's c make one of its a.
  static DEVICE void pack(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE void send(const Weights& weights, const float (&max_scores)[2]) {
    shared.handover_pipeline.wait_until_empty(handover_cursor);
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++)
      shared.handover.weights[j][threadIdx.x % WARPGROUP] = {u64(weights[j][1]) << 32 | weights[j][0],
                                                             u64(weights[j][3]) << 32 | weights[j][2]};
    if (threadIdx.x % 4 == 0) {
      shared.handover.max_scores[query(0)] = max_scores[0];
      shared.handover.max_scores[query(1)] = max_scores[1];
    }
    shared.handover_pipeline.publish(handover_cursor);
    handover_cursor.advance();
  }

  DEVICE void receive(Weights& weights, float (&max_scores)[2]) {
    shared.handover_pipeline.wait_until_full(handover_cursor);
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
      const Chunk four = shared.handover.weights[j][threadIdx.x % WARPGROUP];
      weights[j][0] = u32(four.low);
      weights[j][1] = u32(four.low >> 32);
      weights[j][2] = u32(four.high);
      weights[j][3] = u32(four.high >> 32);
    }
    max_scores[0] = shared.handover.max_scores[query(0)];
    max_scores[1] = shared.handover.max_scores[query(1)];
    shared.handover_pipeline.release(handover_cursor);
    handover_cursor.advance();
  }

  DEVICE void start_values(Span& span, Weights& weights, BufferCursor values) const {
    pin_registers(weights);
    pin_registers(span.weight_sums);
    pin_registers(span.acc);
    wgmma_fence();
#pragma unroll
    for (int j = 0; j < KEYS / 16; j++) {
      wgmma<true>(span.acc, weights[j], shared.buffers[values.stage].mn_major(16 * j, first_column), true);
      wgmma(span.weight_sums, weights[j], shared.ones.k_major(0, 0), true);
    }
    wgmma_commit();
  }

  DEVICE void finish_values(Span& span, BufferCursor values) const {
    wgmma_wait<0>();
    pin_registers(span.weight_sums);
    pin_registers(span.acc);
    shared.buffer_pipeline.release(values);
  }

  DEVICE void store_result(const Job& job, const Softmax (&softmax)[2], const float (&acc)[SUMS]) const {
    const int own_column = first_column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (!job.stores(query(r))) continue;
      if (job.tile.part >= 0) {
        Partial& partial = job.partial(query(r), args.partials);
        if (own_column == 0) partial.softmax = softmax[r];
#pragma unroll
        for (int j = 0; j < COLUMNS / 8; j++)
          store_pair(partial.acc + own_column + 8 * j, acc[4 * j + 2 * r], acc[4 * j + 2 * r + 1]);
      } else {
        OUT* head = job.output(query(r), args.out);
        if (own_column == 0) softmax[r].append_if_unmerged(head);
        const Softmax finished = softmax[r].with_sink(args.sinks, job.head(query(r)));
#pragma unroll
        for (int j = 0; j < COLUMNS / 8; j++)
          store_pair(head + own_column + 8 * j, finished.result(acc[4 * j + 2 * r]),
                     finished.result(acc[4 * j + 2 * r + 1]));
      }
    }
  }
};

KERNEL(paged_attention_sm90, THREADS, Shared)(const Step* step, const AttentionWork* work, Rows<const bf16> queries,
                                              Rows<const float> rope_queries, Rows<const float> angles,
                                              KVCache<const CACHED, KEY_DIM, LATENT, SHARDS> cache,
                                              Rows<const float> token_lists, float scale, Partial* partials,
                                              Rows<OUT> out, int table_at, float* scratch, const float* sinks) {
  release_next();
  const Arguments args = {step,        work,  queries,  rope_queries, angles,   cache,
                          token_lists, scale, partials, out,          table_at, scratch, sinks};
  specialize_warps<56>(
      [] {
        Shared& shared = shared_memory<Shared>();
        shared.job_pipeline.init(1, THREADS / 32);
        shared.query_pipeline.init(WARPGROUP, (LATENT ? WARPGROUP : CONSUMERS) / 32);
        shared.handover_pipeline.init(WARPGROUP, WARPGROUP / 32);
        shared.buffer_pipeline.init(WARPGROUP, CONSUMERS / 32);
      },
      [&] { Producer{args}.run(); },
      [&](int warpgroup) {
        if (LATENT && warpgroup == 1) Consumer<!LATENT>{args, warpgroup}.run();
        else Consumer<true>{args, warpgroup}.run();
      });
}
