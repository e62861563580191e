// Copies the accepted speculative rows from a convolution's log into its state, which is a ring of recent tokens. The
// grid is [sequences][states].
#include "step.cuh"

constexpr int THREADS = 256;

KERNEL(commit_conv_state, THREADS, Nothing)(const Step* step, const ConvState* states) {
  release_next();
  await_inputs();
  if (blockIdx.x >= step->seqs) return;
  const Seq seq = step->seq[blockIdx.x];
  const Slot& slot = step->slot[seq.slot];
  const ConvState state = states[blockIdx.y];
  for (int r = max(slot.accepted - state.past, 0); r < slot.accepted && seq.log >= 0; r++)
    for (int c = threadIdx.x; c < state.log.width; c += THREADS)
      *cell_of(step->cells, seq.slot, state.first, state.log.width, (slot.computed + r) % state.past, c) =
          state.log.data[i64(seq.log + r) * state.log.stride + c];
}
