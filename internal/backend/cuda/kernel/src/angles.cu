// The cosines, then the sines, of one row's rotary angles. Every layer of the step shares them.
#include "step.cuh"

constexpr int THREADS = 64;

KERNEL(angles, THREADS, Nothing)(const Step* step, const Frequency* frequencies, int count, Rows<float> out) {
  release_next();
  await_inputs();
  if (blockIdx.x >= step->rows) return;
  const Row& row = step->row[blockIdx.x];
  const int base = row.placed ? 0 : index_of(step, row);
  for (int j = threadIdx.x; j < count; j += THREADS) {
    double sine, cosine;
    sincos((base + row.position[frequencies[j].axis] - frequencies[j].back) * frequencies[j].radians, &sine, &cosine);
    out[blockIdx.x][j] = float(cosine);
    out[blockIdx.x][count + j] = float(sine);
  }
}
