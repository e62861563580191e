// Spans, and the merging of their results. The attention kernels and paged_attention_merge.cu share this code, so that
// a span gives the same bits whichever of them merges it.
#pragma once
#include "step.cuh"

constexpr int SHORT_SPAN_TOKENS = SHARDS > 1 ? SHARD_SPAN_TOKENS : SPAN_TOKENS;
constexpr int SHORT_SPANS = LONG_SPANS_FROM / SHORT_SPAN_TOKENS;

// A pair of BF16 ones. The tensor cores add up the softmax's weights by multiplying them by ones, so that the sum does
// not depend on which thread has which keys.
constexpr u32 ONES = 0x3f803f80;

DEVICE int span_of(u32 key) {
  if (WINDOW || key < LONG_SPANS_FROM) return key / SHORT_SPAN_TOKENS;
  return SHORT_SPANS + (key - LONG_SPANS_FROM) / LONG_SPAN_TOKENS;
}

DEVICE int span_start(int span) {
  if (WINDOW || span < SHORT_SPANS) return span * SHORT_SPAN_TOKENS;
  return LONG_SPANS_FROM + (span - SHORT_SPANS) * LONG_SPAN_TOKENS;
}

DEVICE bool starts_span(u32 key) {
  return key % (WINDOW || key < LONG_SPANS_FROM ? SHORT_SPAN_TOKENS : LONG_SPAN_TOKENS) == 0;
}

// The softmax's maximum and sum over part of a context. Scores are scaled, and in base 2.
struct Softmax {
  // The maximum starts finite, so that a part in which every key is masked has weights of zero and not NaN.
  float max_score = -FLOAT_MAX, sum = 0;

  struct Blend {
    float old_weight, new_weight;
    DEVICE float operator()(float total, float part) const { return fmaf(part, new_weight, total * old_weight); }
  };

  // The first merge is an exact copy. So a partial that covers several leading spans stands for their own merges.
  DEVICE Blend merge(const Softmax& next) {
    const float new_max = fmaxf(max_score, next.max_score);
    const Blend blend = {fast_exp2(max_score - new_max), fast_exp2(next.max_score - new_max)};
    max_score = new_max;
    sum = blend(sum, next.sum);
    return blend;
  }

  // If SINKS, each head has an attention sink. It joins the sum only once all the spans are merged, so it does not
  // matter which kernel merged them.
  DEVICE Softmax with_sink(const float* sinks, int head) const {
    if (!SINKS) return *this;
    return {max_score, sum + fast_exp2(fmaf(sinks[head], LOG2_E, -max_score))};
  }

  // A head that will be merged with other ranks' results is not yet divided by the sum, and has the maximum and the sum
  // appended. That merge works in base e.
  DEVICE float result(float acc) const { return SHARDS > 1 ? acc : acc * (1 / sum); }
  DEVICE void append_if_unmerged(OUT* head) const {
    if (SHARDS == 1) return;
    store(head[HEAD_DIM], max_score * 0.69314718f);
    store(head[HEAD_DIM + 1], sum);
  }

  // Stores one column of a finished head.
  DEVICE void finish(OUT* head, int d, float acc) const {
    store(head[d], result(acc));
    if (d == 0) append_if_unmerged(head);
  }
};

constexpr int OUT_DIM = SHARDS > 1 ? HEAD_DIM + UNMERGED : HEAD_DIM;

// One head's result over one part of a context. They are stored [row and part][head]. A row's parts start at the first
// span that its sliding window reaches.
struct alignas(8) Partial {
  Softmax softmax;
  float acc[DIM];
};

// Returns how many of a row's partials have been written. It attends to the keys from `first` up to `end`.
DEVICE int written_parts(const QueryRow& row, int first, int end) {
  return end == 0 ? 0 : max(1, span_of(end - 1) - span_of(first) + 2 - row.lead);
}

// Merges a head's partials in order, which lie `stride` apart. LANES threads divide the columns. If SINKS, `sink`
// points to the head's.
template <int LANES>
DEVICE void merge_parts(const Partial* first, int stride, int parts, int lane, OUT* head,
                        const float* sink = nullptr) {
  constexpr int EACH = (HEAD_DIM + LANES - 1) / LANES;
  constexpr int AHEAD = EACH == 1 ? 16 : EACH <= 16 ? 4 : 1;
  Softmax total;
  float acc[EACH] = {};
#pragma unroll AHEAD
  for (int part = 0; part < parts; part++) {
    const Partial& partial = first[i64(part) * stride];
    const Softmax::Blend blend = total.merge(partial.softmax);
#pragma unroll
    for (int i = 0; i < EACH; i++) acc[i] = blend(acc[i], partial.acc[min(i * LANES + lane, HEAD_DIM - 1)]);
  }
  total = total.with_sink(sink, 0);
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (i * LANES + lane < HEAD_DIM) total.finish(head, i * LANES + lane, acc[i]);
}

// Returns a block's next job, after its first, which is blockIdx.x. Tiles differ in length, so they are handed out as
// blocks become free. Every job ends with one call by one thread, and the last call makes the counter zero again.
DEVICE int take_job(u32* counter, int jobs) {
  return jobs <= gridDim.x ? jobs : gridDim.x + atomicInc(counter, jobs - 1);
}

// Is take_job for a whole block. If there may be another job, it also waits until the block has finished with its
// shared memory, of which `broadcast` is a word.
DEVICE int next_job(u32* counter, int jobs, int& broadcast) {
  if (jobs <= gridDim.x) return jobs;
  __syncthreads();
  if (threadIdx.x == 0) broadcast = take_job(counter, jobs);
  __syncthreads();
  return broadcast;
}
