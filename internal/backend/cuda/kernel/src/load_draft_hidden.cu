// Gives each row the hidden state that draft_sample.cu last saved for its slot, from column `first` on.
#include "step.cuh"

KERNEL(load_draft_hidden, THREADS, Nothing)(const Step* step, Rows<const float> saved_hidden, int first,
                                            Rows<OUT> out, int width) {
  release_next();
  await_inputs();
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (blockIdx.x < step->rows && column < width)
    store(out[blockIdx.x][column], saved_hidden[step->row[blockIdx.x].slot][first + column]);
}
