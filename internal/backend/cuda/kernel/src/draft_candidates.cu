// Lists the `count` likeliest tokens of each output row of a block drafter, for draft_transition.cu, and sets the other
// logits to minus infinity. The list is in no order. If there are too few tokens, NO_TOKEN fills it.
#include "step.cuh"
#include "top_k.cuh"

KERNEL(draft_candidates, THREADS, Block<THREADS>)(const Step* step, Rows<float> all_logits, int vocab, int band,
                                                  Rows<SortKey> keys, int* all_candidates, int count) {
  release_next();
  await_inputs();
  Block<THREADS>& block = shared_memory<Block<THREADS>>();
  SortKey* bests = keys[blockIdx.x];
  const TokenRange all = {0, vocab};
  for (int o = blockIdx.x; o < step->outputs; o += gridDim.x) {
    float* logits = all_logits[o];
    const u64 skip_vocab = step->skip_vocab;
    for (int token = threadIdx.x; skip_vocab && token < vocab; token += THREADS)
      if (skip_vocab >> token / band & 1) logits[token] = NEG_INF;
    __syncthreads();  // also waits until the previous row has finished with the scratch memory
    find_segment_bests(logits, vocab, 0, THREADS, bests);
    __syncthreads();

    TopTokens top(block, logits, vocab, bests, bests + THREADS + PART_KEYS);
    top.gather(count, [](float) { return true; });
    const SortKey limit = top.top(count);
    int own = 0;
    top.each(limit, [&](SortKey) { own++; });
    int* candidates = all_candidates + o * count;
    int at = block.exclusive_sum(own);
    top.each(limit, [&](SortKey key) { candidates[at++] = token_of(key); });
    for (int i = block.reduce(own, Sum()) + threadIdx.x; i < count; i += THREADS) candidates[i] = NO_TOKEN;

    each_logit<THREADS>(logits, all, threadIdx.x, [&](int token, float logit) {
      if (key_of(token, logit) > limit) logits[token] = NEG_INF;
    });
  }
}
