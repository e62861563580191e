// Samples a draft token for each output row, as the Go package sample does, and writes it after the slot's last token.
// If the row has a hidden state, that is saved for load_draft_hidden.cu.
//
// Unless block_position is negative, `live` counts sequences, and the launch takes only that output row of each.
// has_margins says that draft_transition.cu has written the margins.
#include "sampling.cuh"

KERNEL(draft_sample, THREADS, Block<THREADS>)(const Step* step, const int* live, const Output* outputs,
                                              int lead, Rows<float> all_logits, int vocab, int band,
                                              Rows<const float> hidden, Rows<float> saved_hidden, int width,
                                              int block_position, int has_margins,
                                              Rows<float> adjusted, Rows<SortKey> keys, u32* arrivals, int phases) {
  release_next();
  await_inputs();
  RowSampler sampler(shared_memory<Block<THREADS>>(), vocab, phases, adjusted, keys, arrivals);
  for (int i = blockIdx.x; i < *live; i += gridDim.x) {
    if (block_position >= 0 && block_position >= step->seq[i].outputs) continue;
    const int o = block_position < 0 ? i : step->seq[i].first_output + block_position;
    const Row& row = step->row[outputs[o].row];
    Slot& slot = step->slot[row.slot];
    int* tokens = tokens_of(step, row.slot);
    const int next = index_of(step, row) + 1 + lead;
    for (int c = blockIdx.y * THREADS + threadIdx.x; c < width && phases & PREPARE; c += gridDim.y * THREADS)
      saved_hidden[row.slot][c] = hidden[o][c];
    if (next < slot.length) continue;

    float* logits = all_logits[o];
    const TokenRange own = sampler.own_tokens();
    const u64 skip_vocab = phases & PREPARE ? step->skip_vocab : 0;
    for (int token = own.first + threadIdx.x; skip_vocab && token < own.end; token += THREADS)
      if (skip_vocab >> token / band & 1) logits[token] = NEG_INF;
    __syncthreads();  // also waits until the previous row has finished with the scratch memory
    int token;
    if (!sampler.sample(logits, slot, outputs[o], tokens, next, fmaxf(slot.floor, DRAFT_FLOOR), token)) continue;
    float margin = 0;
    if (!has_margins && slot.scale == 0 && token != NO_TOKEN) {
      TopTokens likeliest = sampler.likeliest(sampler.logits);
      likeliest.gather(2, [](float) { return true; });
      margin = logit_of(likeliest.best) - logit_of(likeliest.after(likeliest.best));
    }
    if (threadIdx.x == 0) {
      tokens[next] = max(token, 0);
      if (!has_margins) slot.margins[next - slot.length] = margin;
    }
  }
}
