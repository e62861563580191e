// Samples a token from a row of logits by the Gumbel-max trick, with temperature, top-k, top-p and min-p. The bits are
// those of the Go package sample.
#pragma once
#include "last_block.cuh"
#include "logits_processors.cuh"
#include "step.cuh"

// The sampler's grid is [rows][parts]. One SM would take 30 us to read a large vocabulary, so the blocks of a row first
// divide its segments among them. The last to finish then samples. A grid of several parts has blocks for every row.
struct RowScratch {
  float* adjusted;
  SortKey *bests, *shortlist;
  u32* arrivals;
  const int segments = THREADS / gridDim.y;
  const int first_segment = blockIdx.y * segments;

  DEVICE RowScratch(Rows<float> all_adjusted, Rows<SortKey> keys, u32* all_arrivals)
      : adjusted(all_adjusted[blockIdx.x]),
        bests(keys[blockIdx.x]),
        shortlist(bests + THREADS),
        arrivals(all_arrivals + blockIdx.x) {}

  DEVICE TokenRange own_tokens(int vocab) const { return segments_of(vocab, first_segment, segments); }

  // Does this block's part of a row. It returns the logits to sample from, or null unless the block is the last.
  DEVICE const float* prepare(const float* logits, int vocab, const Slot& slot, const Output& output,
                              const int* tokens, int n) const {
    const float* x =
        adjust(logits, own_tokens(vocab), slot, output, tokens, n, adjusted, reinterpret_cast<int*>(shortlist));
    find_segment_bests(x, vocab, first_segment, segments, bests);
    return is_last_block(arrivals, gridDim.y) ? x : nullptr;
  }
};

DEVICE float gumbel(u64 uniform) { return float(-exact_log(-exact_log(double(uniform >> 11 | 1) * 0x1p-53))); }

struct Draw {
  const TopTokens& likeliest;
  float scale;
  u64 noise;

  DEVICE float score(float logit) const { return (logit - logit_of(likeliest.best)) * scale; }

  // Returns the token, among those within the limit, that has the largest score plus noise. The likelier token wins a
  // tie.
  DEVICE SortKey winner(SortKey limit) const {
    SortKey lead = likeliest.best;  // every limit admits the best token
    float best_score = gumbel(split_mix(noise, token_of(lead)));
    likeliest.each(limit, [&](SortKey key) {
      const float base = score(logit_of(key));
      const u64 uniform = split_mix(noise, token_of(key));
      if (uniform < RARE_BITS && base + COMMON_NOISE < best_score) return;
      const float v = base + gumbel(uniform);
      if (v > best_score || (v == best_score && key < lead)) {
        lead = key;
        best_score = v;
      }
    });
    const float block_best = likeliest.block.reduce(best_score, Max());
    return likeliest.block.reduce(best_score == block_best ? lead : NO_KEY, Min());
  }

  // Returns the probability mass within the limit, not normalised. The sum is in fixed point, so its order does not
  // matter.
  DEVICE i64 mass(SortKey limit) const {
    i64 sum = 0;
    likeliest.each(limit, [&](SortKey key) { sum += i64(exact_exp(score(logit_of(key))) * 0x1p40f); });
    return likeliest.block.reduce(sum, Sum());
  }
};

DEVICE int sample_token(TopTokens likeliest, const Slot& slot, int position, float floor) {
  if (!(fabsf(logit_of(likeliest.best)) <= FLOAT_MAX)) return NO_TOKEN;
  if (slot.scale == 0) return token_of(likeliest.best);

  const Draw draw = {likeliest, slot.scale, split_mix(split_mix(slot.seed, slot.choice), position)};
  likeliest.gather(slot.top_k, [&](float logit) { return draw.score(logit) >= floor; });
  SortKey limit = slot.top_k < likeliest.vocab ? likeliest.top(slot.top_k) : ANY_KEY;
  const bool no_top_p = slot.top_p == 0 || slot.top_p >= 1;
  const i64 nucleus = no_top_p ? 0 : max(1ll, i64(double(draw.mass(limit)) * slot.top_p));
  // If the winner is outside the top-p nucleus, the nucleus lies among the likelier tokens, so the draw repeats on
  // those.
  for (;;) {
    const SortKey winner = draw.winner(limit);
    limit = winner - 1;
    if (no_top_p || draw.mass(limit) < nucleus) return token_of(winner);
  }
}
