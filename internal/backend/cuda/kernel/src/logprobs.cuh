// Computes log-probabilities in every graph.Open.LogprobsMode, with the bits of Score and Process in the Go package
// sample. One block does a whole row.
#pragma once
#include "sampling.cuh"

constexpr int WINDOW = 4 * THREADS;  // the size of `weights` below

// Returns the log of the sum of exp(logit - best). Only 16 threads add, because the order of the sum is fixed.
DEVICE float log_sum_exp(const TopTokens& likeliest, float* weights) {
  const float best = logit_of(likeliest.best);
  float sum = 0;
  for (int first = 0; first < likeliest.vocab; first += WINDOW) {
    const int count = min(WINDOW, likeliest.vocab - first);
    __syncthreads();
    each_logit<THREADS>(likeliest.logits + first, {0, count}, threadIdx.x,
                        [&](int i, float logit) { weights[i] = exact_exp(logit - best); });
    __syncthreads();
    if (threadIdx.x < 16)
      for (int i = threadIdx.x; i < count; i += 16) sum += weights[i];
  }
  return float(exact_log(likeliest.block.reduce(sum, Sum())));
}

// Writes the token's log-probability to result. output.top gets those of the first `given` of output.logprob_tokens or,
// if given is zero, those of the likeliest tokens.
DEVICE void write_logprobs(TopTokens likeliest, const Slot& slot, const Output& output, int token, int given,
                           float* weights, Scored& result) {
  const bool normalize = !(slot.logprobs & REPORT_LOGITS);
  const float best = normalize ? logit_of(likeliest.best) : 0;
  const float total = normalize ? log_sum_exp(likeliest, weights) : 0;
  const float* logits = likeliest.logits;
  const int alternatives = slot.top_logprobs;
  if (threadIdx.x == 0) result.logprob = logits[token] - best - total;
  if (alternatives == 0) return;

  if (given > 0) {
    for (int i = threadIdx.x; i < alternatives; i += THREADS) {
      const int id = i < given ? output.logprob_tokens[i] : NO_TOKEN;
      output.top[i] = {id, id == NO_TOKEN ? 0 : logits[id] - best - total};
    }
    return;
  }
  likeliest.gather(alternatives, [](float) { return true; });
  SortKey key = likeliest.best;
  for (int i = 0; i < alternatives; i++, key = likeliest.after(key))
    if (threadIdx.x == 0) output.top[i] = {token_of(key), key == NO_KEY ? 0 : logit_of(key) - best - total};
}

// Returns a limit that admits the tokens which top-k and top-p keep.
DEVICE SortKey filter_limit(TopTokens top, const Slot& slot, const Draw& draw) {
  const bool has_top_k = slot.top_k < top.vocab;
  const bool has_top_p = slot.top_p != 0 && slot.top_p < 1;
  if (!has_top_k && !has_top_p) return ANY_KEY;
  top.gather(slot.top_k, [&](float logit) { return !has_top_p || draw.score(logit) >= slot.floor; });
  SortKey high = has_top_k ? top.top(slot.top_k) : top.bound;
  if (!has_top_p) return high;

  const i64 nucleus = max(1ll, i64(double(draw.mass(top, high)) * slot.top_p));
  SortKey low = top.best;
  while (low < high) {
    const SortKey middle = low + (high - low) / 2;
    if (draw.mass(top, middle) >= nucleus) high = middle;
    else low = middle + 1;
  }
  return high;
}

// Returns the logits of the distribution from which the sampler has just drawn. They may overwrite sampler.adjusted.
DEVICE const float* process_logits(const RowSampler& sampler, const Slot& slot) {
  if (slot.scale == 0) return sampler.logits;
  const TopTokens top = sampler.likeliest(sampler.logits);
  const Draw draw = {top.best, slot.scale, 0};
  const SortKey limit = filter_limit(top, slot, draw);
  const float floor = slot.floor == MIN_WINNING_SCORE ? NEG_INF : slot.floor;
  __syncthreads();
  each_logit<THREADS>(sampler.logits, {0, sampler.vocab}, threadIdx.x, [&](int token, float logit) {
    const bool kept = draw.score(logit) >= floor && key_of(token, logit) <= limit;
    sampler.adjusted[token] = kept ? logit * slot.scale : NEG_INF;
  });
  __syncthreads();
  return sampler.adjusted;
}
