// Part of rows.cu: the operations that read or write a sequence's state.
#pragma once
#include "rows_value.cuh"

// The input of an operation with a graph.ConvState, for this row and the PAST tokens before it. `back` counts tokens
// before this row.
template <int WIDTH, int PAST>
struct History {
  const Step* step;
  const Row* row;
  int index, first_cell;
  Rows<float> log;

  // Returns where the state keeps a column of an earlier token.
  DEVICE float* past(int back, int c) const {
    return cell_of(step->cells, row->slot, first_cell, WIDTH, (index - back) % (PAST ? PAST : 1), c);
  }
  // Returns a row of the log of speculative rows.
  DEVICE float* logged(int back) const { return log[row->log - back]; }
  // Returns where a column of an earlier token is: in this pass's input, in the log or in the state. It is null ahead
  // of the sequence's first token.
  DEVICE const float* find(Rows<float> in, int back, int c) const {
    if (back <= row->offset) return (back <= row->offset - row->logged ? in[blockIdx.x - back] : logged(back)) + c;
    return back <= index ? past(back, c) : nullptr;
  }
  DEVICE float earlier(Rows<float> in, int back, int c) const {
    const float* at = find(in, back, c);
    return at ? *at : 0;
  }
};

template <int WIDTH, int PAST, class W>
DEVICE History<WIDTH, PAST> history(const W& work, int first_cell, Rows<float> log) {
  return {work.step, work.row, work.index, first_cell, log};
}

// The tokens under a convolution's taps. For each tap, a table in shared memory says where every CELL columns start.
// Reading them then takes no branch, so a thread's loads overlap.
template <int WIDTH, int TAPS, int CELL>
struct ConvWindow {
  static constexpr int CELLS = (WIDTH + CELL - 1) / CELL;
  const float** starts;

  DEVICE float operator()(int tap, u32 c) const {
    const float* start = starts[tap * CELLS + (CELLS > 1 ? c / CELL : 0)];
    return start ? start[CELLS > 1 ? c % CELL : c] : 0;
  }
};

// Fills the table, while earlier kernels still run. CELL is the size of a cell of the state.
template <int DILATION, int CELL, int WIDTH, int PAST>
DEVICE auto conv_window(float* scratch, History<WIDTH, PAST> tokens, Rows<float> in) {
  constexpr int TAPS = PAST / DILATION + 1;
  const ConvWindow<WIDTH, TAPS, CELL> window = {reinterpret_cast<const float**>(scratch)};
#pragma unroll 1
  for (int i = threadIdx.x; i < TAPS * window.CELLS; i += THREADS)
    window.starts[i] = tokens.find(in, (TAPS - 1 - i / window.CELLS) * DILATION, i % window.CELLS * CELL);
  __syncthreads();
  return window;
}

template <int WIDTH, int TAPS, int CELL, class Taps>
DEVICE auto conv(ConvWindow<WIDTH, TAPS, CELL> window, Taps taps) {
  // A column's taps are contiguous, and four take a single load.
  struct alignas(TAPS == 4 ? 16 : 4) ColumnTaps {
    float of[TAPS];
  };
  const auto convolve = [=](int c) {
    const ColumnTaps own = reinterpret_cast<const ColumnTaps*>(taps.load.data)[c];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < TAPS; i++) sum = fmaf(window(i, c), own.of[i], sum);
    return sum;
  };
  return value<WIDTH>(convolve, [](float sum) { return silu_and_mul(sum, 1); });
}

template <int IN_WIDTH, int PAST, class Bias>
DEVICE auto key_pool(History<IN_WIDTH, PAST> tokens, Rows<float> in, Bias bias) {
  constexpr int SIZE = PAST + 1;
  constexpr int WIDTH = Bias::WIDTH ? IN_WIDTH / 2 : IN_WIDTH;
  return value<WIDTH>([=](int c) {
    if ((tokens.index + 1) % SIZE) return 0.0f;
    const auto logit = [&](int i) { return tokens.earlier(in, SIZE - 1 - i, WIDTH + c) + bias(i * WIDTH + c); };
    float max_logit = NEG_INF, sum = 0, total = 0;
#pragma unroll 1
    for (int i = 0; Bias::WIDTH && i < SIZE; i++) max_logit = fmaxf(max_logit, logit(i));
#pragma unroll 1
    for (int i = 0; i < SIZE; i++) {
      const float weight = Bias::WIDTH ? exact_exp(logit(i) - max_logit) : 1;
      sum = fmaf(weight, tokens.earlier(in, SIZE - 1 - i, c), sum);
      total += weight;
    }
    return sum / total;
  });
}

// A speculative row goes to the log. Any other row goes to the state, unless a later row would overwrite it there.
template <class W, int WIDTH, int PAST, class X>
DEVICE void update_conv_state(const W& work, History<WIDTH, PAST> tokens, X x) {
  if (work.row->log >= 0) store_columns(work, x, tokens.logged(0));
  else if (work.row->after < PAST) each_column(work, x, [=](int c, float number) { *tokens.past(0, c) = number; });
}

// An indexer's cache has an entry for every POOL tokens. It has SHARDS shards, of which this rank holds one.
template <int POOL, int SHARDS, class W, class Key, class Cached>
DEVICE void write_indexer_key(const W& work, Key key, Rows<Cached> cache, int shard) {
  if ((work.index + 1) % POOL || work.index / POOL % SHARDS != shard) return;
  const int page = pages_of(work.step, work.row->slot)[work.index / PAGE_TOKENS];
  store_columns(work, key, cache[page] + work.index % PAGE_TOKENS / POOL / SHARDS * Key::WIDTH);
}

// Writes MLA's latent key, which is padded to DIM columns. The block has the whole key.
//
// Attention masks a later token by a weight of zero, which would not hide a NaN among that token's values. A latent
// key's first columns are its value, so such a key becomes zeros with a NaN in its last column. The NaN then reaches
// exactly the rows that see the token.
template <int DIM, int SHARDS, class W, class Key, class Cached>
DEVICE void write_latent_key(const W& work, Key key, Rows<Cached> pages, int shard) {
  if (work.index % SHARDS != shard) return;
  const KVCache<Cached, DIM, true, SHARDS> cache = {pages.data, pages.stride};
  Cached* to = cache.key(pages_of(work.step, work.row->slot), work.index, 0);
  constexpr int EACH = (DIM + THREADS - 1) / THREADS;
  float x[EACH];
  bool non_finite = false;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int d = i * THREADS + threadIdx.x;
    x[i] = d < Key::WIDTH ? key(d) : 0;
    non_finite |= !stays_finite<Cached>(x[i]);
  }
  non_finite = __syncthreads_or(non_finite);
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int d = i * THREADS + threadIdx.x;
    if (d < DIM) store(to[d], !non_finite ? x[i] : d == DIM - 1 ? NOT_A_NUMBER : 0);
  }
}
