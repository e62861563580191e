// Finds the likeliest tokens of a row without sorting it. A block of THREADS threads takes the row, which is
// cut into THREADS segments. The best token of each segment shows which segments are worth reading again.
#pragma once
#include "arith.cuh"
#include "reduce.cuh"

// A token and its logit as one number. A likelier token has a smaller key, and no two tokens tie. A key also serves as
// a limit, which admits the tokens whose keys are at most that key.
using SortKey = u64;
constexpr SortKey NO_KEY = ~0ull, ANY_KEY = NO_KEY - 1;

DEVICE SortKey key_of(int token, float logit) {
  return logit > NEG_INF ? SortKey(flip(__float_as_uint(logit + 0))) << 32 | token : NO_KEY;
}
DEVICE int token_of(SortKey key) { return int(u32(key)); }  // NO_KEY gives NO_TOKEN
DEVICE float logit_of(SortKey key) { return key == NO_KEY ? NEG_INF : __uint_as_float(flip(u32(key >> 32))); }

constexpr int WARPS = THREADS / 32;

// Consecutive tokens. The first is a multiple of 32.
struct TokenRange {
  int first, end;

  DEVICE bool has(int token) const { return token >= first && token < end; }
};

// Returns the tokens of some consecutive segments.
DEVICE TokenRange segments_of(int vocab, int first, int count) {
  const int size = (vocab + 32 * THREADS - 1) / (32 * THREADS) * 32;
  return {first * size, min((first + count) * size, vocab)};
}

// Calls f(token, logit) for every STRIDE-th token of a range, from its `own`-th on, with several loads in flight.
template <int STRIDE, class F>
DEVICE void each_logit(const float* logits, TokenRange tokens, int own, F f) {
  constexpr int AHEAD = 16;
#pragma unroll 1
  for (int first = tokens.first + own; first < tokens.end; first += AHEAD * STRIDE) {
    float x[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++) x[i] = first + i * STRIDE < tokens.end ? logits[first + i * STRIDE] : 0;
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (first + i * STRIDE < tokens.end) f(first + i * STRIDE, x[i]);
  }
}

// Writes the key of the best token of each of some segments. A warp takes one segment at a time.
DEVICE void find_segment_bests(const float* logits, int vocab, int first, int count, SortKey* bests) {
#pragma unroll 1
  for (int segment = first + threadIdx.x / 32; segment < first + count; segment += WARPS) {
    float best = NEG_INF;
    int best_token = 0;
    each_logit<32>(logits, segments_of(vocab, segment, 1), threadIdx.x % 32, [&](int token, float logit) {
      best_token = logit > best ? token : best_token;
      best = fmaxf(best, logit);
    });
    const SortKey key = warp_reduce(key_of(best_token, best), Min());
    if (threadIdx.x % 32 == 0) bests[segment] = key;
  }
}

// A row's best token, and a shortlist of other tokens. Each thread keeps a part of the shortlist.
struct TopTokens {
  Block<THREADS>& block;
  const float* logits;
  int vocab;
  SortKey* shortlist;
  int size = 0;
  // The shortlist has no key above `bound`.
  SortKey own_best, best, bound = ANY_KEY;

  // Likely tokens tend to have low numbers, so neighbouring segments belong to different warps.
  static DEVICE int segment_of(int lane) { return lane * WARPS + threadIdx.x / 32; }

  DEVICE TopTokens(Block<THREADS>& block, const float* logits, int vocab, const SortKey* bests, SortKey* scratch)
      : block(block), logits(logits), vocab(vocab), shortlist(scratch + threadIdx.x) {
    own_best = bests[segment_of(threadIdx.x % 32)];
    best = block.reduce(own_best, Min());
  }

  template <class F>
  DEVICE void each(SortKey limit, F f) const {
#pragma unroll 4
    for (int i = 0; i < size; i++) {
      const SortKey key = shortlist[i * THREADS];
      if (key <= limit) f(key);
    }
  }

  // Returns a limit that admits from `fewest` to `most` keys, or all keys if there are fewer.
  template <class Count>
  DEVICE SortKey bisect(int fewest, int most, Count own_count) const {
    SortKey low = best;
    SortKey high = bound;
    SortKey limit = high;
    for (;;) {
      const int count = block.reduce(own_count(limit), Sum());
      if (count <= most && (count >= fewest || limit == bound)) return limit;
      if (count < fewest) low = limit + 1;
      else high = limit;
      limit = low + (high - low) / 2;
    }
  }

  // Fills the shortlist with the tokens that pass a test, which no worse logit may pass if a better one fails. Most
  // tokens outside the top k are left out, because the k-th best of the segments' best tokens already bounds them.
  template <class Test>
  DEVICE void gather(int k, Test passes) {
    if (k < THREADS) bound = bisect(k, k + k / 2, [&](SortKey limit) { return int(own_best <= limit); });
    const auto wanted = [&](SortKey key, float logit) { return key <= bound && passes(logit); };
#pragma unroll 1
    for (u32 lanes = ballot(wanted(own_best, logit_of(own_best))); lanes; lanes &= lanes - 1) {
      const int segment = segment_of(__popc(~lanes & (lanes - 1)));
      each_logit<32>(logits, segments_of(vocab, segment, 1), threadIdx.x % 32, [&](int token, float logit) {
        if (wanted(key_of(token, logit), logit)) shortlist[size++ * THREADS] = key_of(token, logit);
      });
    }
  }

  DEVICE SortKey top(int k) const {
    return bisect(k, k, [&](SortKey limit) {
      int count = 0;
      each(limit, [&](SortKey) { count++; });
      return count;
    });
  }

  DEVICE SortKey after(SortKey previous) const {
    SortKey next = NO_KEY;
    each(ANY_KEY, [&](SortKey key) { next = key > previous ? Min()(next, key) : next; });
    return block.reduce(next, Min());
  }
};
