// Logit bias, penalties, min_tokens and the masks of structured output, as the Go package sample applies them.
#pragma once
#include "top_k.cuh"

// Calls f(token, times) once for each distinct token within a range. counts has room for the vocabulary.
template <class F>
DEVICE void each_distinct(const int* tokens, int n, TokenRange range, int* counts, F f) {
  for (int i = threadIdx.x; i < n; i += THREADS)
    if (range.has(tokens[i])) atomicExch(&counts[tokens[i]], 0);
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += THREADS)
    if (range.has(tokens[i])) atomicAdd(&counts[tokens[i]], 1);
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += THREADS)
    if (const int times = range.has(tokens[i]) ? atomicExch(&counts[tokens[i]], 0) : 0) f(tokens[i], times);
  __syncthreads();
}

// The mask is in pinned host memory, so a warp reads 32 of its words at once.
DEVICE void apply_mask(const u32* mask, TokenRange range, float* x) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = range.first + threadIdx.x / 32 * 1024; first < range.end; first += WARPS * 1024) {
    const u32 word = first + 32 * lane < range.end ? mask[first / 32 + lane] : ~0u;
#pragma unroll 8
    for (int i = 0; i < 32; i++) {
      const int token = first + 32 * i + lane;
      if (!(shuffle_from(word, i) >> lane & 1) && token < range.end) x[token] = NEG_INF;
    }
  }
  __syncthreads();
}

// What applies to the logits of the token after the first n.
struct Processors {
  const Slot& slot;
  const Output& output;
  const int n;
  const bool repetition = slot.repetition != 0 && slot.repetition != 1;
  const bool frequency = slot.frequency != 0 || slot.presence != 0;
  const bool too_short = n - slot.prompt < slot.min_tokens;

  DEVICE Processors(const Slot& slot, const Output& output, int n) : slot(slot), output(output), n(n) {}

  DEVICE bool any() const { return slot.biases || repetition || frequency || too_short || output.mask; }

  // Writes one range of the adjusted logits to x.
  DEVICE void apply(const float* logits, TokenRange range, const int* tokens, float* x, int* counts) const {
    each_logit<THREADS>(logits, range, threadIdx.x, [&](int token, float logit) { x[token] = logit; });
    __syncthreads();
    // Biases are sorted by token, and one thread adds all the biases of a token.
    for (int i = threadIdx.x; i < slot.biases; i += THREADS) {
      const int token = output.bias[i].token;
      if (!range.has(token) || (i > 0 && output.bias[i - 1].token == token)) continue;
      for (int j = i; j < slot.biases && output.bias[j].token == token; j++) x[token] += output.bias[j].value;
    }
    __syncthreads();
    if (repetition)
      each_distinct(tokens, n, range, counts, [&](int token, int) {
        const float v = x[token] > 0 ? x[token] / slot.repetition : x[token] * slot.repetition;
        x[token] = v > FLOAT_MAX ? FLOAT_MAX : v < -FLOAT_MAX ? -FLOAT_MAX : v;
      });
    if (frequency)
      each_distinct(tokens + slot.prompt, n - slot.prompt, range, counts,
                    [&](int token, int times) { x[token] -= fmaf(slot.frequency, float(times), slot.presence); });
    if (too_short)
      each_distinct(output.stop_tokens, slot.stop_tokens, range, counts, [&](int token, int) { x[token] = NEG_INF; });
    if (output.mask) apply_mask(output.mask, range, x);
  }
};
