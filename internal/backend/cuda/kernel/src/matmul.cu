// The dense matmul (GEMM) on the tensor cores: out = x * weights^T + bias, from 16-bit operands of type WEIGHT.
//
// Every output is one chain of mma instructions over the inputs, 16 at a time and in order. A matrix with few outputs
// has CHAINS chains instead, which take those steps in turn and are added in order at the end. The tiling only decides
// which warp runs a chain, so all tilings give the same bits. There is no split-K among blocks.
//
// A block computes OUTS weight rows by ROWS rows of x, divided among OUT_WARPS by ROW_WARPS warps. Any other warps only
// load. Its pipeline holds STAGES slices of DEPTH inputs. The rows of both operands have STRIDE inputs, which is a
// multiple of DEPTH.
//
// A block's weight rows form two halves, and a thread holds the same position in both. If GATED, the matrix has the
// gate's rows and then up's, the halves are matching rows of the two, and out is their SwiGLU.
#include "arith.cuh"

constexpr int WORKERS = 32 * OUT_WARPS * ROW_WARPS;
constexpr int THREADS = WORKERS < 128 ? 128 : WORKERS;
constexpr int HALF = OUTS / 2;
constexpr int CHUNKS = DEPTH / 8;
constexpr int STEPS = DEPTH / 16;
constexpr int SLICES = STRIDE / DEPTH;
constexpr int OUT_TILES = HALF / OUT_WARPS / 8;
constexpr int ROW_TILES = ROWS / ROW_WARPS / 8;
constexpr int ROW_PAIRS = (ROW_TILES + 1) / 2;

// A stage holds the rows of both halves and then those of x, with DEPTH inputs each. It is swizzled: within every 128
// bytes, chunk c of row r lies at position c ^ r%8, so the eight rows that ldmatrix reads are in different banks.
constexpr int ROW_BYTES = 2 * DEPTH;
constexpr int X_AT = OUTS * ROW_BYTES;
constexpr int STAGE_BYTES = X_AT + ROWS * ROW_BYTES;

struct Shared {
  char stages[STAGES][STAGE_BYTES];
};

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// One thread's share of loading N rows. Its copies are a constant distance apart, in both global and shared memory.
template <int N>
struct Loader {
  static constexpr int DOWN = N < THREADS / 8 ? N : THREADS / 8;
  static constexpr int ACROSS = THREADS / DOWN;  // rows and chunks in one pass
  static_assert(CHUNKS % ACROSS == 0);
  const WEIGHT* from;
  u32 to;
  int valid;

  // Shared memory keeps stale data for the rows from `rows` on. That affects only outputs that are not stored.
  DEVICE Loader(const WEIGHT* matrix, int first, int rows, u32 at) {
    const int row = threadIdx.x / ACROSS;
    const int chunk = threadIdx.x % ACROSS;
    from = matrix + i64(first + row) * STRIDE + 8 * chunk;
    to = at + swizzled(row, chunk);
    valid = rows - row;
  }

  DEVICE void load(u32 stage, int slice) const {
    const int rows = slice < SLICES ? valid : 0;
#pragma unroll
    for (int down = 0; down < N; down += DOWN)
#pragma unroll
      for (int across = 0; across < CHUNKS; across += ACROSS)
        copy_async_if(down < rows, to + stage + down * ROW_BYTES + 16 * across,
                      from + slice * DEPTH + (down * STRIDE + 8 * across));
  }
};

// One warp's operands for 16 inputs.
struct Operands {
  u32 weights[OUT_TILES][4], x[ROW_PAIRS][4];

  // The arguments are the addresses of the lane's rows in the first step of a stage.
  DEVICE void load(u32 weights_at, u32 x_at, int step) {
#pragma unroll
    for (int i = 0; i < OUT_TILES; i++)
      load_matrices(weights[i], (weights_at ^ step % 4 * 32) + step / 4 * 128 + 8 * i * ROW_BYTES);
#pragma unroll
    for (int j = 0; j < ROW_PAIRS; j++)
      load_matrices(x[j], (x_at ^ step % 4 * 32) + step / 4 * 128 + 16 * j * ROW_BYTES);
  }

  DEVICE void multiply(float (&sums)[OUT_TILES][ROW_TILES][4]) const {
#pragma unroll
    for (int i = 0; i < OUT_TILES; i++)
#pragma unroll
      for (int j = 0; j < ROW_TILES; j++)
        mma(WEIGHT(), sums[i][j], weights[i], x[j / 2][j % 2 * 2], x[j / 2][j % 2 * 2 + 1]);
  }
};

// Neighbouring blocks take the same weights, so that the weights are read from device memory only once.
KERNEL(matmul, THREADS, Shared)(const int* live_rows, int row_blocks, const WEIGHT* x, const WEIGHT* weights,
                                const float* bias, int outputs, Rows<OUT> out) {
  release_next();
  const int first_row = blockIdx.x % row_blocks * ROWS;
  const int rows = *live_rows - first_row;
  if (rows <= 0) return;
  const int first_out = blockIdx.x / row_blocks * (GATED ? HALF : OUTS);
  const int to_second = GATED ? outputs : HALF;
  const u32 shared = shared_address(&shared_memory<Shared>());
  const Loader<HALF> first_half(weights, first_out, outputs - first_out, shared);
  const Loader<HALF> second_half(weights, first_out + to_second, outputs - first_out - (GATED ? 0 : HALF),
                                 shared + X_AT / 2);
  const Loader<ROWS> inputs(x, first_row, rows, shared + X_AT);

  // The first weights arrive while the kernel that computes x still runs.
  for (int s = 0; s < STAGES - 1; s++) {
    first_half.load(s * STAGE_BYTES, s);
    second_half.load(s * STAGE_BYTES, s);
  }
  await_inputs();
  for (int s = 0; s < STAGES - 1; s++) {
    inputs.load(s * STAGE_BYTES, s);
    commit_copies();
  }

  const bool worker = WORKERS == THREADS || threadIdx.x < WORKERS;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_out = warp % OUT_WARPS * 8 * OUT_TILES;
  const int warp_row = warp / OUT_WARPS * 8 * ROW_TILES;
  const u32 weights_at = shared + swizzled(lane / 8 % 2 * HALF + warp_out + lane % 8, lane / 16);
  const u32 x_at = shared + X_AT + swizzled(warp_row + (ROW_TILES > 1 ? lane / 16 * 8 : 0) + lane % 8, lane / 8 % 2);
  float chains[CHAINS][OUT_TILES][ROW_TILES][4] = {};
  Operands operands[2];
  await_copies<STAGES - 2>();
  __syncthreads();
  if (worker) operands[0].load(weights_at, x_at, 0);

  // Operands are loaded one step ahead, across slices too, so the barrier comes before a slice's last step. By then
  // every warp has read that slice, and the next iteration may refill its stage.
  u32 reading = 0, filling = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int ahead = STAGES - 1; ahead < SLICES + STAGES - 1; ahead++) {
    const auto refill = [&](int part) {
      if (part == 0) first_half.load(filling, ahead);
      if (part == 1) second_half.load(filling, ahead);
      if (part == 2) inputs.load(filling, ahead);
    };
    if (WORKERS < THREADS) {
      refill(0);
      refill(1);
      refill(2);
    }
    if (worker) {
#pragma unroll
      for (int step = 0; step < STEPS - 1; step++) {
        if (WORKERS == THREADS) refill(step);
        operands[(step + 1) % 2].load(weights_at + reading, x_at + reading, step + 1);
        operands[step % 2].multiply(chains[step % CHAINS]);
      }
    }
    commit_copies();
    await_copies<STAGES - 2>();
    __syncthreads();
    filling = reading;
    reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
    if (worker) {
      operands[0].load(weights_at + reading, x_at + reading, 0);
      operands[1].multiply(chains[CHAINS - 1]);
    }
  }

  if (!worker) return;
#pragma unroll
  for (int i = 0; i < OUT_TILES; i++) {
    const int column = first_out + warp_out + 8 * i + lane / 4;
    if (column >= outputs) continue;
    const bool has_second = GATED || column + HALF < outputs;
    const float first_bias = bias ? bias[column] : 0;
    const float second_bias = bias && has_second ? bias[column + to_second] : 0;
#pragma unroll
    for (int j = 0; j < 2 * ROW_TILES; j++) {
      const int row = warp_row + j / 2 * 8 + lane % 4 * 2 + j % 2;
      if (row >= rows) continue;
      const auto sum = [&](int e) {
        float total = chains[0][i][j / 2][e];
#pragma unroll
        for (int chain = 1; chain < CHAINS; chain++) total += chains[chain][i][j / 2][e];
        return total;
      };
      const float first = sum(j % 2) + first_bias;
      const float second = sum(2 + j % 2) + second_bias;
      OUT* to = out[first_row + row] + column;
      store(*to, GATED ? silu_and_mul(first, second) : first);
      if (!GATED && has_second) store(to[HALF], second);
    }
  }
}
