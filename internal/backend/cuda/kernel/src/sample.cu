// Samples the token after each output row, or takes it from the prompt, and computes its log-probabilities. The bits
// are those of the Go package sample. Rows do not wait for each other: a row after a draft assumes that the draft is
// right, and accept_tokens.cu decides later. Results go straight to pinned host memory.
#include "logprobs.cuh"

struct Shared {
  Block<THREADS> block;
  float weights[WINDOW];
};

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
    const bool in_prompt = next < slot.length;
    if (in_prompt) {
      if (blockIdx.y > 0 || !(phases & DRAW)) continue;
      token = tokens[next];
    } else if (!sampler.sample(logits, slot, output, tokens, next, slot.floor, token)) {
      continue;
    }
    if (threadIdx.x == 0) {
      step->sampled[o] = token;
      step->results[o] = {token, 0};
    }
    if (!slot.logprobs || token == NO_TOKEN) continue;
    __syncthreads();
    if (!in_prompt && (slot.logprobs & REPORT_PROCESSED)) logits = process_logits(sampler, slot);
    find_segment_bests(logits, vocab, 0, THREADS, sampler.bests);
    __syncthreads();
    const int given = in_prompt ? 0 : output.logprob_token_count;
    write_logprobs(sampler.likeliest(logits), slot, output, token, given, shared.weights, step->results[o]);
  }
}
