// Prepares one position of a block drafter's blocks for draft_sample.cu, as graph.Transition and graph.Confidence
// describe, with the CPU's bits. The grid is [sequences][parts]. Every 16 threads score one candidate. If there is a
// confidence head, the last part computes that instead, and writes the draft's margin.
#include "reduce.cuh"
#include "step.cuh"

constexpr int LANES = 16;

KERNEL(draft_transition, THREADS, Nothing)(const Step* step, int position, Rows<float> logits, const int* candidates,
                                           int count, Rows<const PREDECESSOR> predecessors,
                                           Rows<const SUCCESSOR> successors, Rows<const float> gate,
                                           Rows<const float> hidden, int hidden_width, const float* weights,
                                           int confidence_width, const float* bias) {
  release_next();
  await_inputs();
  if (blockIdx.x >= step->seqs) return;
  const Seq& seq = step->seq[blockIdx.x];
  if (position >= seq.outputs) return;
  Slot& slot = step->slot[seq.slot];
  const int o = seq.first_output + position;
  const int draft = seq.host_drafts + position;
  const PREDECESSOR* previous = predecessors[tokens_of(step, seq.slot)[slot.length + draft - 1]];
  const int lane = threadIdx.x % LANES;
  float sum = 0;

  if (confidence_width && blockIdx.y == gridDim.y - 1) {
    if (threadIdx.x >= 32) return;
#pragma unroll 16
    for (int c = lane; c < hidden_width; c += LANES) sum = fmaf(hidden[o][c], weights[c], sum);
#pragma unroll 16
    for (int c = lane; c < confidence_width - hidden_width; c += LANES)
      sum = fmaf(weights[hidden_width + c], widen(previous[c]), sum);
    const float margin = softplus(warp_reduce<LANES>(sum, Sum()) + bias[0]);
    if (threadIdx.x == 0) slot.margins[draft] = margin;
    return;
  }

  const int i = (blockIdx.y * THREADS + threadIdx.x) / LANES;
  const int token = i < count ? candidates[o * count + i] : NO_TOKEN;
  const SUCCESSOR* own = successors[max(token, 0)];
  const float* factors = gate.data ? gate[o] : nullptr;
#pragma unroll 8
  for (int c = lane; c < RANK; c += LANES)
    sum = fmaf(widen(previous[c]) * (factors ? factors[c] : 1), widen(own[c]), sum);
  sum = warp_reduce<LANES>(sum, Sum());
  if (lane == 0 && token != NO_TOKEN) logits[o][token] += sum;
}
