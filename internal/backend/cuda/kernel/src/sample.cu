// Samples the token after each output row, or takes it from the prompt, and computes its log-probabilities. The bits
// are those of the Go package sample. Rows do not wait for each other: a row after a draft assumes that the draft is
// right, and accept_tokens.cu decides later. Results go straight to pinned host memory.
#include "sampling.cuh"

constexpr int WINDOW = 4 * THREADS;

struct Shared {
  Block<THREADS> block;
  float weights[WINDOW];
};

DEVICE void write_logprobs(TopTokens likeliest, int token, int alternatives, float* weights, Result& result) {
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
  const float total = float(exact_log(likeliest.block.reduce(sum, Sum())));
  if (threadIdx.x == 0) result.scored.logprob = likeliest.logits[token] - best - total;
  if (alternatives == 0) return;

  likeliest.gather(alternatives, [](float) { return true; });
  SortKey key = likeliest.best;
  for (int i = 0; i < alternatives; i++, key = likeliest.after(key))
    if (threadIdx.x == 0) result.top[i] = {token_of(key), key == NO_KEY ? 0 : logit_of(key) - best - total};
}

KERNEL(sample, THREADS, Shared)(const Step* step, Rows<const float> all_logits, int vocab, Rows<float> adjusted,
                                Rows<SortKey> keys, u32* arrivals, int phases) {
  release_next();
  await_inputs();
  Shared& shared = shared_memory<Shared>();
  RowSampler sampler(shared.block, vocab, phases, adjusted, keys, arrivals);
  for (int o = blockIdx.x; o < step->outputs; o += gridDim.x) {
    const Output& output = step->output[o];
    const Row& row = step->row[output.row];
    const Slot& slot = step->slot[row.slot];
    const int* tokens = tokens_of(step, row.slot);
    const int next = index_of(step, row) + 1;
    const float* logits = all_logits[o];

    __syncthreads();  // waits until the previous row has finished with the scratch memory
    int token;
    if (next < slot.length) {
      if (blockIdx.y > 0 || !(phases & DRAW)) continue;
      token = tokens[next];
    } else if (!sampler.sample(logits, slot, output, tokens, next, slot.floor, token)) {
      continue;
    }
    if (threadIdx.x == 0) {
      step->sampled[o] = token;
      step->results[o].scored = {token, 0};
    }
    if (!slot.logprobs || token == NO_TOKEN) continue;
    __syncthreads();
    find_segment_bests(logits, vocab, 0, THREADS, sampler.bests);
    __syncthreads();
    write_logprobs(sampler.likeliest(logits), token, slot.top_logprobs, shared.weights, step->results[o]);
  }
}
