// What a block must know about its tile, for the kernels that keep their queries in shared memory.
#pragma once
#include "rope.cuh"
#include "softmax.cuh"

constexpr int HEADS = KV_HEADS * GROUP;

// A tile's steps cover the keys from begin up to end. Keys ahead of first_seen are behind the sliding window, and their
// pages may have been freed. There are no keys if the host allowed for drafts that were then rejected, or if this
// rank's list is short.
struct KeyRange {
  int first_seen, begin, end;
};

// Walks through a range, a step at a time, and finds the keys that a thread loads: PASSES in each step, DOWN apart.
//
// A key's address needs its page, and in sparse attention its token before that. Each of those reads is issued a step
// before its result is used, and without a branch. Waiting for them in turn took a quarter of decoding's time.
// In dense attention, key n of every shard has the page and the place of token n * SHARDS.
template <int PASSES, int DOWN>
struct KeyWalk {
  const int* pages;
  const float* token_list;
  int first_seen, end;
  int own;  // this thread's first key in the current step
  int page[PASSES], token[PASSES];
  float next_token[PASSES];

  // The range must not be empty.
  DEVICE KeyWalk(const int* pages, const float* token_list, KeyRange keys, int own_row)
      : pages(pages), token_list(token_list), first_seen(keys.first_seen), end(keys.end), own(keys.begin + own_row) {
    read_tokens(own);
    look_ahead();
  }

  DEVICE bool sees(int pass) const { return own + pass * DOWN < end && (!WINDOW || own + pass * DOWN >= first_seen); }

  // Returns a valid address, even for a key that is not seen.
  template <class Cache>
  DEVICE auto key(const Cache& cache, int pass, int head) const {
    return cache.key_in(page[pass], TOP_K ? token[pass] : (own + pass * DOWN) * SHARDS, head);
  }

  DEVICE void advance() {
    own += PASSES * DOWN;
    look_ahead();
  }

  DEVICE int clamped(int key) const { return min(WINDOW ? max(key, first_seen) : key, end - 1); }

  DEVICE void read_tokens(int first) {
#pragma unroll
    for (int pass = 0; TOP_K && pass < PASSES; pass++) next_token[pass] = token_list[clamped(first + pass * DOWN)];
  }

  DEVICE void look_ahead() {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      token[pass] = TOP_K ? int(next_token[pass]) : clamped(own + pass * DOWN) * SHARDS;
      page[pass] = pages[u32(token[pass]) / PAGE_TOKENS];
    }
    read_tokens(own + PASSES * DOWN);
  }
};

// One tile of HEIGHT queries, for one KV head, in steps of STEP_KEYS keys. Queries are numbered within the tile, and
// those past its end repeat the last.
template <int HEIGHT, int STEP_KEYS>
struct TileJob {
  const Step* step;
  const AttentionWork* work;
  Rows<const float> token_lists;
  Tile tile;
  int kv_head;

  DEVICE TileJob(const Step* step, const AttentionWork* work, Rows<const float> token_lists, u32 number)
      : step(step),
        work(work),
        token_lists(token_lists),
        tile(work->tile[LIST][number / KV_HEADS]),
        kv_head(number % KV_HEADS) {}

  DEVICE bool has(int query) const { return tile.first + query < tile.queries; }
  DEVICE int clamped(int query) const { return min(tile.first + query, tile.queries - 1); }
  DEVICE const QueryRow& row(int query) const { return work->row[tile.first_row + clamped(query) / GROUP]; }
  DEVICE int head(int query) const { return kv_head * GROUP + clamped(query) % GROUP; }
  DEVICE int index(int query) const { return last_seen(step, step->row[row(query).row], NON_CAUSAL, TOP_K); }
  // A query attends to the keys from first_key up to end_key.
  DEVICE int first_key(int query) const { return WINDOW ? first_seen(index(query), WINDOW) : 0; }
  DEVICE int end_key(int query) const {
    return listed_count<SHARDS>(token_lists[row(query).row], index(query), TOP_K, POOL, work->shard);
  }

  DEVICE KeyRange keys() const {
    const int first = first_key(0);
    return {first, max(span_start(span_of(first) + tile.span), first / STEP_KEYS * STEP_KEYS),
            min(end_key(HEIGHT - 1), span_start(span_of(first) + tile.end_span))};
  }

  // Returns column d of the part of a query that follows its QUERY_DIM columns: a rotated column, or padding.
  DEVICE float rotated_column(int query, int d, Rows<const float> rope_queries, Rows<const float> angles) const {
    const int own_row = row(query).row;
    const auto unrotated = [&](int c) { return rope_queries[own_row][head(query) * ROPE_DIM + c]; };
    return d < ROPE_DIM ? rotated<ROPE_PAIRS, ROPE_INTERLEAVED>(unrotated, d, angles[own_row]) : 0;
  }

  // Returns which of a query's partials the tile writes, if it is split. That is negative if the tile's span lies
  // behind the query's window.
  DEVICE int part(int query) const {
    return WINDOW ? span_of(first_key(0)) + tile.span - span_of(first_key(query)) : tile.part;
  }
  DEVICE bool stores(int query) const { return has(query) && (tile.part < 0 || part(query) >= 0); }
  DEVICE Partial& partial(int query, Partial* partials) const {
    return partials[i64(row(query).partial + part(query)) * HEADS + head(query)];
  }
  DEVICE OUT* output(int query, Rows<OUT> out) const { return out[row(query).row] + head(query) * OUT_DIM; }
};
