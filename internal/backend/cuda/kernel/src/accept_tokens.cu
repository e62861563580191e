// Draft acceptance, in place of vLLM's rejection sampler. It ends the target model's pass, with one thread for each
// sequence. A draft is accepted if it equals the token that was sampled at its position, and all earlier drafts were
// accepted. The kernel appends the sampled tokens to the slot.
//
// It also moves the slot past the accepted rows, unless the step has more to do on those rows. advance_slots.cu then
// moves it.
//
// earlier_accepted, unless it is null, receives each slot's count of accepted rows from the step before.
#include "step.cuh"

DEVICE bool is_stop_token(const Slot& slot, const Output& output, int token) {
  bool found = false;
  for (int i = 0; i < slot.stop_tokens; i++) found |= output.stop_tokens[i] == token;
  return found;
}

KERNEL(accept_tokens, THREADS, Nothing)(const Step* step, int* earlier_accepted) {
  await_inputs();
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= step->seqs) return;
  const Seq seq = step->seq[i];
  Slot& slot = step->slot[seq.slot];
  int* tokens = tokens_of(step, seq.slot);
  int next = slot.computed + seq.silent, length = slot.length;
  for (int j = 0; j < seq.device_drafts; j++)
    seq.drafted[j] = {tokens[length + seq.host_drafts + j], slot.margins[seq.host_drafts + j]};

  for (int o = seq.first_output, end = o + seq.outputs; o < end; o++) {
    next++;
    if (next < length) continue;  // the prompt already has this token
    const Output& output = step->output[o];
    const int token = step->sampled[o];
    const bool accepts_draft = o + 1 < end && token == tokens[next] && !is_stop_token(slot, output, token) &&
                               !is_stop_token(slot, output, tokens[next - 1]);
    // If sampling failed, a step that is already queued still needs a valid token.
    tokens[next] = max(token, 0);
    length = next + 1;
    if (!accepts_draft) break;
  }
  slot.length = length;
  if (earlier_accepted) earlier_accepted[seq.slot] = slot.accepted;
  slot.accepted = step->accepted[i] = next - slot.computed;
  if (!step->unfinished) {
    slot.computed = next;
    return;
  }

  // The MTP head reads the token after each row, even after a rejected row, so those tokens must be valid.
  tokens[length] = tokens[max(slot.computed + seq.rows, length)] = 0;
  if (seq.seed < 0) return;
  const Output& first = step->output[seq.first_output];
  step->seed[seq.seed] = {seq.first_row + slot.accepted - 1, 0, nullptr, first.bias, first.stop_tokens};
}
