// Samples a token from a row of logits by the Gumbel-max trick, with temperature, top-k, top-p and min-p. The bits are
// those of the Go package sample.
#pragma once
#include "last_block.cuh"
#include "logits_processors.cuh"
#include "step.cuh"

DEVICE float gumbel(u64 uniform) { return float(-exact_log(-exact_log(double(uniform >> 11 | 1) * 0x1p-53))); }

// The token with the largest score plus noise so far. The likelier token wins a tie.
struct alignas(16) Lead {
  SortKey key;
  float noisy_score;

  DEVICE void consider(SortKey other, float other_score) {
    if (other_score > noisy_score || (other_score == noisy_score && other < key)) *this = {other, other_score};
  }

  DEVICE Lead of_block(Block<THREADS>& block) const {
    const float best = block.reduce(noisy_score, Max());
    return {block.reduce(noisy_score == best ? key : NO_KEY, Min()), best};
  }
};

struct Draw {
  SortKey best;
  float scale;
  u64 noise;

  DEVICE float score(float logit) const { return (logit - logit_of(best)) * scale; }
  // Probabilities are not normalised, and are in fixed point so that the order of their sum does not matter.
  DEVICE i64 mass(float logit) const { return i64(exact_exp(score(logit)) * 0x1p40f); }
  DEVICE Lead first_lead() const { return {best, gumbel(split_mix(noise, token_of(best)))}; }

  DEVICE void challenge(Lead& lead, SortKey key) const {
    const float base = score(logit_of(key));
    const u64 uniform = split_mix(noise, token_of(key));
    if (uniform < RARE_BITS && base + COMMON_NOISE < lead.noisy_score) return;
    lead.consider(key, base + gumbel(uniform));
  }

  // These cover the shortlisted tokens within a limit, which must admit the best token.
  DEVICE SortKey winner(const TopTokens& likeliest, SortKey limit) const {
    Lead lead = first_lead();
    likeliest.each(limit, [&](SortKey key) { challenge(lead, key); });
    return lead.of_block(likeliest.block).key;
  }

  DEVICE i64 mass(const TopTokens& likeliest, SortKey limit) const {
    i64 sum = 0;
    likeliest.each(limit, [&](SortKey key) { sum += mass(logit_of(key)); });
    return likeliest.block.reduce(sum, Sum());
  }
};

// What a block finds in its part of a row, if there is no top-k.
struct PartDraw {
  Lead lead;
  i64 mass;
};

// The sampler's grid is [rows][parts]. One SM would take 30 us just to read a large vocabulary, so several blocks may
// divide a row's segments. Such a grid has blocks for every row, and is launched twice: once to PREPARE, which finds
// the segments' best tokens, and once to DRAW. A grid of one part does both in one launch.
constexpr int PREPARE = 1, DRAW = 2;

struct RowSampler {
  Block<THREADS>& block;
  int vocab, phases;
  float* adjusted;
  SortKey *bests, *shortlist;
  PartDraw* parts;
  u32* arrivals;
  const int segments = THREADS / gridDim.y;
  const int first_segment = blockIdx.y * segments;
  const float* logits = nullptr;  // to sample from

  DEVICE RowSampler(Block<THREADS>& block, int vocab, int phases, Rows<float> all_adjusted, Rows<SortKey> keys,
                    u32* all_arrivals)
      : block(block),
        vocab(vocab),
        phases(phases),
        adjusted(all_adjusted[blockIdx.x]),
        bests(keys[blockIdx.x]),
        shortlist(bests + THREADS + PART_KEYS),
        parts(reinterpret_cast<PartDraw*>(bests + THREADS)),
        arrivals(all_arrivals + blockIdx.x) {}

  DEVICE TokenRange own_tokens() const { return segments_of(vocab, first_segment, segments); }
  DEVICE TopTokens likeliest(const float* of) const { return TopTokens(block, of, vocab, bests, shortlist); }

  // Does this block's share of sampling the token after the first n. It returns true in the one block that has the
  // token. Tokens whose score is below the floor are left out.
  DEVICE bool sample(const float* raw, const Slot& slot, const Output& output, const int* tokens, int n, float floor,
                     int& token) {
    const Processors processors(slot, output, n);
    logits = processors.any() ? adjusted : raw;
    if (phases & PREPARE) {
      if (processors.any()) processors.apply(raw, own_tokens(), tokens, adjusted, reinterpret_cast<int*>(shortlist));
      find_segment_bests(logits, vocab, first_segment, segments, bests);
      __syncthreads();
    }
    if (!(phases & DRAW)) return false;

    TopTokens top = likeliest(logits);
    const bool finite = fabsf(logit_of(top.best)) <= FLOAT_MAX;
    token = finite ? token_of(top.best) : NO_TOKEN;
    if (!finite || slot.scale == 0) return has_last_word();

    const Draw draw = {top.best, slot.scale, split_mix(split_mix(slot.seed, slot.choice), n)};
    const auto passes = [&](float logit) { return draw.score(logit) >= floor; };
    const bool has_top_p = slot.top_p != 0 && slot.top_p < 1;
    PartDraw whole;
    if (slot.top_k < vocab) {
      if (!has_last_word()) return false;
      top.gather(slot.top_k, passes);
      const SortKey limit = top.top(slot.top_k);
      whole.lead.key = draw.winner(top, limit);
      whole.mass = has_top_p ? draw.mass(top, limit) : 0;
    } else {
      draw_part(draw, floor, has_top_p);
      if (!has_last_word()) return false;
      const bool has_part = threadIdx.x < gridDim.y;
      whole.lead = parts[has_part ? threadIdx.x : 0].lead.of_block(block);
      whole.mass = block.reduce(has_part ? parts[threadIdx.x].mass : 0, Sum());
      top.bound = whole.lead.key - 1;
      if (has_top_p) top.gather(vocab, passes);
    }

    // If the winner is outside the top-p nucleus, the nucleus lies among the likelier tokens, so the draw repeats on
    // those.
    SortKey winner = whole.lead.key;
    const i64 nucleus = max(1ll, i64(double(whole.mass) * slot.top_p));
    while (has_top_p && draw.mass(top, winner - 1) >= nucleus) winner = draw.winner(top, winner - 1);
    token = token_of(winner);
    return true;
  }

  // Reports whether the row's other blocks have finished, so that this one may write what they read.
  DEVICE bool has_last_word() const { return is_last_block(arrivals, gridDim.y); }

  DEVICE void draw_part(const Draw& draw, float floor, bool has_top_p) const {
    Lead lead = draw.first_lead();
    i64 mass = 0;
    const TokenRange own = own_tokens();
    const auto load = [&](int token) { return token < own.end ? logits[token] : NEG_INF; };
    float ahead[2] = {load(own.first + threadIdx.x), load(own.first + threadIdx.x + THREADS)};
#pragma unroll 1
    for (int token = own.first + threadIdx.x; token < own.end; token += THREADS) {
      const float logit = ahead[0];
      ahead[0] = ahead[1];
      ahead[1] = load(token + 2 * THREADS);
      if (!(logit > NEG_INF && draw.score(logit) >= floor)) continue;
      draw.challenge(lead, key_of(token, logit));
      if (has_top_p) mass += draw.mass(logit);
    }
    const PartDraw part = {lead.of_block(block), block.reduce(mass, Sum())};
    if (threadIdx.x == 0) parts[blockIdx.y] = part;
  }
};
static_assert(sizeof(PartDraw[32]) <= sizeof(SortKey[PART_KEYS]));
