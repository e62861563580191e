// The MoE grouped GEMM on the tensor cores. It also serves MLA's per-head matrices, and every quantized Linear as a
// group of one. One launch runs several independent GEMMs. If GATED, each has gate matrices and up matrices, and its
// output is their SwiGLU.
//
// An output is a chain of mma instructions over the inputs, 16 at a time and in their natural order, as in matmul.cu.
// weight_formats.cuh says how quantized weights are widened, and which have several chains. A drafter's INT4 weights
// are each scaled and rounded to BF16, and their inputs are not rounded to eight bits as they are on the CPU. The
// tiling only decides which warp runs a chain, so it changes no bit.
//
// A block takes one ExpertTile, which is up to 8 * ROW_TILES assignments to one expert. Weights, scales and inputs
// stream through a ring of STAGES slices of DEPTH inputs in shared memory. Each of OUT_WARPS warps takes OUT_TILES
// tiles of 16 weight rows. If DEPTH_WARPS is above one, that many warps divide the chains of each slice among them, so
// that a matrix with few rows still keeps every SM busy. RAGGED says that some GEMM's inputs are not a multiple of 64.
//
// If LOAD_WARPS is not zero, that many more warps do all the loading. That helps where an SM has few blocks.
// WHOLE_SLICES says that no GEMM ends within a slice or a chain, so the main loop needs no test for that.
#include "gemm_epilogue.cuh"
#include "grouped_gemm.cuh"
#include "last_block.cuh"
#include "weighted_sum.cuh"

constexpr int WORKERS = 32 * OUT_WARPS * DEPTH_WARPS;
constexpr int THREADS = WORKERS + 32 * LOAD_WARPS;
constexpr int LOADERS = LOAD_WARPS ? 32 * LOAD_WARPS : WORKERS;
constexpr int HEIGHT = 8 * ROW_TILES;
constexpr int WEIGHT_ROWS = 16 * OUT_TILES * OUT_WARPS;
constexpr int WIDTH = GATED ? WEIGHT_ROWS / 2 : WEIGHT_ROWS;  // a block's outputs
constexpr int WARP_DEPTH = DEPTH / DEPTH_WARPS;
constexpr int CHAIN_SLICES = CHAINED && DEPTH < BLOCK ? BLOCK / DEPTH : 1;  // that one chain spans
constexpr int UNIT = WARP_DEPTH < 64 ? WARP_DEPTH : 64;  // the inputs between two checks for a GEMM's end
constexpr bool TALL = HEIGHT >= 64;
// Neighbouring blocks take the same outputs of this many tiles. A matrix that is larger than the L2 cache is then read
// from device memory once for each such band, and not once for each tile.
constexpr int BAND = TALL ? 8 : 1;
static_assert(HEIGHT <= THREADS);
static_assert(DEPTH_WARPS == 1 || (CHAINED && WARP_DEPTH == BLOCK && BLOCK >= 64 && OUT_TILES * ROW_TILES == 1));

using Scales = SliceValues<SCALE, DEPTH>;
using ZeroPoints = SliceValues<u8, DEPTH>;
constexpr int ZERO_POINT_ROWS = BLOCK_ZERO_POINTS ? WEIGHT_ROWS : 1;

// Rows in shared memory, of which any eight consecutive ones have a column in different banks. Padding achieves that
// with the fewest registers, but cp.async takes over twice as long to fill rows that are not aligned.
template <int ROWS, int BYTES>
struct alignas(SWIZZLED ? 128 : 16) SharedRows {
  u8 bytes[ROWS][SWIZZLED ? BYTES : BYTES + 16];

  DEVICE const u8* at(u32 row, u32 byte) const {
    const u32 twist = BYTES >= 128 ? row % 8 : row * BYTES / 128 % (BYTES / 16);
    return &bytes[row][SWIZZLED ? byte ^ 16 * twist : byte];
  }
};

// If GATED, each tile has 8 rows of the gate and then the same rows of up.
struct Stage {
  SharedRows<WEIGHT_ROWS, DEPTH * WEIGHT_BITS / 8> weights;
  SharedRows<HEIGHT, 2 * DEPTH> x;
  Scales scales[WEIGHT_ROWS];
  ZeroPoints zero_points[ZERO_POINT_ROWS];
};

struct Shared {
  Stage ring[STAGES];
  i64 out_rows[HEIGHT];  // where each assignment's outputs start
  // With several DEPTH_WARPS: each thread's four sums and their two scales, for the last two slices.
  float chains[2][6][DEPTH_WARPS > 1 ? WORKERS : 1];
};

// One thread's share of copying ROWS rows, each of COPIES pieces of BYTES bytes, in every slice.
template <int ROWS, int COPIES, int BYTES>
struct Loader {
  static constexpr int DOWN = LOADERS / COPIES;
  static constexpr int PASSES = (ROWS + DOWN - 1) / DOWN;
  static_assert(LOADERS % COPIES == 0);
  const u32 thread = LOAD_WARPS ? (threadIdx.x - WORKERS) % LOADERS : threadIdx.x;
  const char* from[PASSES];
  int bytes_left;  // in a row, from this thread's first piece on

  // row_at(r) returns where row r starts, or null. Shared memory keeps stale data in place of a null row. That affects
  // only results that are not stored.
  template <class RowAt>
  DEVICE Loader(int row_bytes, RowAt row_at) {
    const int offset = thread % COPIES * BYTES;
    bytes_left = row_bytes - offset;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int row = pass * DOWN + thread / COPIES;
      const char* start = row < ROWS ? reinterpret_cast<const char*>(row_at(row)) : nullptr;
      from[pass] = start ? start + offset : nullptr;
    }
  }

  DEVICE void load(SharedRows<ROWS, COPIES * BYTES>& rows, int slice) const {
    const int at = slice * COPIES * BYTES;
    const u32 first = shared_address(rows.at(thread / COPIES, thread % COPIES * BYTES));
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      // The swizzle repeats every eight rows.
      const u32 to = (first + pass * DOWN * sizeof rows.bytes[0]) ^ (SWIZZLED ? pass * DOWN % 8 * 16 : 0);
      copy_async_if(from[pass] && at < bytes_left, to, from[pass] + at);
    }
  }

  // Is load for scales or zero points.
  template <class Row>
  DEVICE void load(Row (&rows)[ROWS], int slice) const {
    const int at = slice * COPIES * BYTES;
    const u32 first = shared_address(rows) + thread / COPIES * sizeof rows[0] + thread % COPIES * BYTES;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      copy_word_async_if(from[pass] && at < bytes_left, first + pass * DOWN * sizeof rows[0], from[pass] + at);
  }
};

// A stored code, placed in the mantissa of BF16 128, makes a number that is 136 too large.
DEVICE u32 widen_int4_pair(u32 word, u32 scales) {
  const u32 codes = word >> threadIdx.x % 4 * 4 & 0x000f000f;
  return fma_bf16(fma_bf16(codes | 0x43004300, 0x3f803f80, 0xc308c308), scales, MINUS_ZERO);
}

// Loads the 16 weight rows from first_row on, at 16 inputs of a stage, as an operand of mma. They are not REPACKED.
DEVICE void load_weights(u32 (&a)[4], const Stage& stage, int first_row, int input) {
  const int lane = threadIdx.x % 32;
  if constexpr (WEIGHT_BITS == 16) {
    load_matrices(a, shared_address(stage.weights.at(first_row + lane % 16, 2 * input + lane / 16 * 16)));
  } else {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = first_row + 8 * half + lane / 4;
      if constexpr (DRAFT) {
        const u64 codes = *reinterpret_cast<const u64*>(stage.weights.at(row, input / 2));
        const u32 scales = reinterpret_cast<const u16*>(stage.scales[row].words)[input / INT4_GROUP] * 0x10001u;
        a[half] = widen_int4_pair(u32(codes), scales);
        a[2 + half] = widen_int4_pair(u32(codes >> 32), scales);
      } else {
        const u16* pairs = reinterpret_cast<const u16*>(stage.weights.at(row, input)) + lane % 4;
        a[half] = widen_pair(pairs[0]);
        a[2 + half] = widen_pair(pairs[4]);
      }
    }
  }
}

// A thread's share of its warp's results. Elements 0 and 1 belong to a weight row, and 2 and 3 to the row 8 below it.
struct Sums {
  float chain[OUT_TILES][ROW_TILES][4] = {};
  float total[OUT_TILES][ROW_TILES][4] = {};  // of the finished chains, if CHAINED
  RowConstants constants[OUT_TILES][2];
  const int first_row = threadIdx.x / 32 % OUT_WARPS * 16 * OUT_TILES;
  const int first_input = DEPTH_WARPS > 1 ? threadIdx.x / 32 / OUT_WARPS * WARP_DEPTH : 0;

  DEVICE int row_of(int tile, int half) const { return first_row + 16 * tile + 8 * half + threadIdx.x % 32 / 4; }

  DEVICE float scale(const Stage& stage, int slice, int tile, int half, int input) const {
    return widen_scale(stage.scales[row_of(tile, half)].at(slice, input));
  }

  // Reads a unit of a tile's repacked codes. To ldmatrix, a word of codes is a pair of 16-bit numbers.
  DEVICE void read_codes(Codes<UNIT> (&codes)[2], const Stage& stage, int slice, int tile, int input) const {
    const int lane = threadIdx.x % 32;
    const int row = first_row + 16 * tile + lane % 16;
    const int first = input * WEIGHT_BITS / 8 + lane / 16 * 16;
#pragma unroll
    for (int word = 0; word < Codes<UNIT>::WORDS; word += 2) {
      u32 four[4];
      load_matrices(four, shared_address(stage.weights.at(row, first + word * sizeof(Chunk))));
#pragma unroll
      for (int i = 0; i < 4; i++) codes[i % 2].words[word + i / 2] = four[i];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int own = row_of(tile, half);
      codes[half].read_blocks(stage.scales[own], stage.zero_points[BLOCK_ZERO_POINTS ? own : 0], constants[tile][half],
                              slice, input);
    }
  }

  // Multiplies the warp's part of a slice, for the first 8 * TILES assignments. The GEMM has `inputs` left, from the
  // slice's first on.
  template <int TILES>
  DEVICE void multiply(const Stage& stage, int slice, int inputs) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int unit = 0; unit < WARP_DEPTH; unit += UNIT) {
      if (!WHOLE_SLICES && first_input + unit >= inputs) break;
      Codes<UNIT> codes[OUT_TILES][2];
#pragma unroll
      for (int i = 0; i < OUT_TILES; i++)
        if (REPACKED) read_codes(codes[i], stage, slice, i, first_input + unit);
      u32 x[TILES][4];
#pragma unroll
      for (int step = 0; step < UNIT / 16; step++) {
        const int input = first_input + unit + 16 * step;
        if (RAGGED && input >= inputs) break;
        u32 weights[OUT_TILES][4];
#pragma unroll
        for (int i = 0; i < OUT_TILES; i++) {
          if (!REPACKED) load_weights(weights[i], stage, first_row + 16 * i, input);
#pragma unroll
          for (int n = 0; n < 4; n++)
            if (REPACKED) weights[i][n] = codes[i][n % 2].widen(16 * step + n / 2 * 8);
        }
#pragma unroll
        for (int j = 0; j < TILES; j++) {
          if (step % 2 == 0)
            load_matrices(x[j], shared_address(stage.x.at(8 * j + lane % 8, 2 * input + lane / 8 * 16)));
#pragma unroll
          for (int i = 0; i < OUT_TILES; i++)
            mma(OPERAND(), chain[i][j], weights[i], x[j][step % 2 * 2], x[j][step % 2 * 2 + 1]);
        }
        const bool ends_short_chain = (16 * step + 16) % BLOCK == 0 || (RAGGED && input + 16 >= inputs);
        if (CHAINED && BLOCK < UNIT && ends_short_chain) add_chain<TILES>(stage, slice, input);
      }
      const bool ends_chain = (slice % CHAIN_SLICES * DEPTH + unit + UNIT) % BLOCK == 0 || unit + UNIT >= inputs;
      if (CHAINED && BLOCK >= UNIT && DEPTH_WARPS == 1 && ends_chain) add_chain<TILES>(stage, slice, unit);
    }
  }

  template <int TILES>
  DEVICE void add_chain(const Stage& stage, int slice, int input) {
#pragma unroll
    for (int i = 0; i < OUT_TILES; i++) {
      const float scales[2] = {scale(stage, slice, i, 0, input), scale(stage, slice, i, 1, input)};
#pragma unroll
      for (int j = 0; j < TILES; j++)
#pragma unroll
        for (int e = 0; e < 4; e++) {
          total[i][j][e] = fmaf(chain[i][j][e], scales[e / 2], total[i][j][e]);
          chain[i][j][e] = 0;
        }
    }
  }

  // With several DEPTH_WARPS, each warp publishes its chain of a slice. After a barrier, the first warps add them up.
  DEVICE void publish_chain(const Stage& stage, int slice) {
    auto& to = shared_memory<Shared>().chains[slice % 2];
#pragma unroll
    for (int e = 0; e < 4; e++) {
      to[e][threadIdx.x] = chain[0][0][e];
      chain[0][0][e] = 0;
    }
    to[4][threadIdx.x] = scale(stage, slice, 0, 0, first_input);
    to[5][threadIdx.x] = scale(stage, slice, 0, 1, first_input);
  }

  DEVICE void add_published_chains(int slice, int inputs) {
    if (first_input > 0) return;
    const auto& from = shared_memory<Shared>().chains[slice % 2];
#pragma unroll
    for (int n = 0; n < DEPTH_WARPS; n++) {
      const int thread = n * 32 * OUT_WARPS + threadIdx.x;
#pragma unroll
      for (int e = 0; e < 4; e++)
        if (n * WARP_DEPTH < inputs) total[0][0][e] = fmaf(from[e][thread], from[4 + e / 2][thread], total[0][0][e]);
    }
  }
};

// A thread's finished outputs, which are 8 apart, for each of its assignments. The stores come after all the loads and
// arithmetic, and need no branches. A tall tile has 128 of them in a thread, and no other block on its SM to hide them.
struct Results {
  static constexpr int OUTPUTS = GATED ? OUT_TILES : 2 * OUT_TILES;
  float values[2 * ROW_TILES][OUTPUTS] = {};
  const int first_output;

  DEVICE static int row_of(int r) { return r / 2 * 8 + threadIdx.x % 4 * 2 + r % 2; }

  DEVICE Results(const Sums& sums, const GroupedGEMM& gemm, int matrix, int first_output, int count)
      : first_output(first_output) {
    GateBiases gate_biases[OUTPUTS];
#pragma unroll
    for (int n = 0; GATED && n < OUTPUTS; n++)
      gate_biases[n].read(gemm, matrix, min(first_output + 8 * n, gemm.outputs - 1));
#pragma unroll
    for (int n = 0; n < OUTPUTS; n++) {
      const int output = min(first_output + 8 * n, gemm.outputs - 1);
      const float bias = GATED ? 0 : (gemm.bias ? gemm.bias[first_bias(gemm, 0, matrix) + output] : 0);
      const int i = GATED ? n : n / 2;
#pragma unroll
      for (int r = 0; r < 2 * ROW_TILES; r++) {
        const float (&sum)[4] = CHAINED ? sums.total[i][r / 2] : sums.chain[i][r / 2];
        const auto finish = [&](int half) { return sums.constants[i][half].finish(sum[2 * half + r % 2]); };
        if (!GATED) values[r][n] = finish(n % 2) + bias;
        else if (row_of(r) < count) values[r][n] = gate_biases[n].activate(finish(0), finish(1), gemm.limit);
      }
    }
  }

  template <class T>
  DEVICE void store_all(const GroupedGEMM& gemm, int count) const {
    const i64 (&out_rows)[HEIGHT] = shared_memory<Shared>().out_rows;
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++) {
      T* to = reinterpret_cast<T*>(gemm.out.data) + first_output + out_rows[row_of(r)];
#pragma unroll
      for (int n = 0; n < OUTPUTS; n++)
        if (row_of(r) < count && first_output + 8 * n < gemm.outputs) store(to[8 * n], values[r][n]);
    }
  }
};

// Computes the WIDTH outputs from first_out on, for a GEMM's tile of the given number.
DEVICE void multiply_tile(const GroupedGEMM gemm, int rows, int number, int first_out) {
  if (gemm.skip_vocab && *gemm.skip_vocab >> first_out / gemm.band & 1) return;
  // Without a router, the weights are known before the inputs are.
  ExpertTile tile = unrouted_tile<HEIGHT>(gemm, rows, number);
  if (gemm.sorted.count) {
    await_inputs();
    tile = gemm.sorted.tiles[number];
    if (number >= *gemm.sorted.count) return;
  }
  const auto output_of = [&](int row) { return first_out + (GATED ? row / 16 * 8 + row % 8 : row); };
  const auto is_up = [&](int row) { return GATED && row % 16 >= 8; };
  const auto weight_row = [&](int row) -> const WEIGHT* {
    if (output_of(row) >= gemm.outputs) return nullptr;
    const WEIGHT* all = reinterpret_cast<const WEIGHT*>(is_up(row) ? gemm.weights[1] : gemm.weights[0]);
    return all + (i64(tile.matrix) * gemm.outputs + output_of(row)) * gemm.pitch;
  };
  const auto scale_row = [&](int row) {
    return ScaleRow{gemm, is_up(row), tile.matrix, min(output_of(row), gemm.outputs - 1)};
  };
  const auto scales_of = [&](int row) -> const void* {
    if (!BLOCK_SCALED || output_of(row) >= gemm.outputs) return nullptr;
    if (DRAFT) return weight_row(row) + gemm.stride / 2;
    return scale_row(row).scales();
  };
  const auto zero_points_of = [&](int row) { return BLOCK_ZERO_POINTS ? scale_row(row).zero_points() : nullptr; };

  Stage (&ring)[STAGES] = shared_memory<Shared>().ring;
  const Loader<WEIGHT_ROWS, DEPTH * WEIGHT_BITS / 128, 16> weights(gemm.inputs * WEIGHT_BITS / 8, weight_row);
  const Loader<WEIGHT_ROWS, Scales::WORDS, 4> scales(4 * Scales::row_words(gemm.inputs), scales_of);
  const Loader<ZERO_POINT_ROWS, ZeroPoints::WORDS, 4> zero_points(4 * ZeroPoints::row_words(gemm.inputs),
                                                                  zero_points_of);
  const auto fetch_weights = [&](Stage& stage, u32 slice) {
    weights.load(stage.weights, slice);
    const bool past_end = int(slice * DEPTH) >= gemm.inputs;  // though perhaps within the last word
    if (BLOCK_SCALED && (Scales::SLICES == 1 || !past_end)) scales.load(stage.scales, slice / Scales::SLICES);
    if (BLOCK_ZERO_POINTS && (ZeroPoints::SLICES == 1 || !past_end))
      zero_points.load(stage.zero_points, slice / ZeroPoints::SLICES);
  };
  const bool loads = LOAD_WARPS == 0 || threadIdx.x >= WORKERS;
  const bool multiplies = LOAD_WARPS == 0 || threadIdx.x < WORKERS;
#pragma unroll
  for (int slice = 0; loads && slice < STAGES - 1; slice++) fetch_weights(ring[slice], slice);
  Sums sums;
#pragma unroll
  for (int i = 0; i < 2 * OUT_TILES; i++) sums.constants[i / 2][i % 2].read(scale_row(sums.row_of(i / 2, i % 2)));
  await_inputs();
  const Loader<HEIGHT, DEPTH / 8, 16> x(2 * gemm.inputs, [&](int i) -> const OPERAND* {
    if (i >= tile.count) return nullptr;
    return reinterpret_cast<const OPERAND*>(gemm.x.data) + input_at(gemm, assignment_of(gemm, tile, i));
  });
#pragma unroll
  for (int slice = 0; loads && slice < STAGES - 1; slice++) {
    x.load(ring[slice].x, slice);
    commit_copies();
  }
  if (threadIdx.x < HEIGHT) {
    const int assignment = assignment_of(gemm, tile, min(int(threadIdx.x), tile.count - 1));
    shared_memory<Shared>().out_rows[threadIdx.x] = output_at(gemm, assignment);
  }

  int slice = 0;
  int reading = 0, filling = STAGES - 1;
#pragma unroll 1
  for (; slice * DEPTH < gemm.inputs; slice++) {
    await_copies<STAGES - 2>();
    __syncthreads();  // this slice has arrived, and every warp has finished with the one before
    if (loads) {
      fetch_weights(ring[filling], slice + STAGES - 1);
      x.load(ring[filling].x, slice + STAGES - 1);
      commit_copies();
    }
    if (multiplies) {
      if (DEPTH_WARPS > 1 && slice > 0) sums.add_published_chains(slice - 1, DEPTH);
      const int inputs_left = WHOLE_SLICES ? 2 * DEPTH : gemm.inputs - slice * DEPTH;
      // An expert's last tile is often nearly empty.
      if (TALL && tile.count <= HEIGHT / 2) sums.multiply<(ROW_TILES + 1) / 2>(ring[reading], slice, inputs_left);
      else sums.multiply<ROW_TILES>(ring[reading], slice, inputs_left);
      if (DEPTH_WARPS > 1) sums.publish_chain(ring[reading], slice);
    }
    filling = reading;
    reading = reading == STAGES - 1 ? 0 : reading + 1;
  }
  if (DEPTH_WARPS > 1) __syncthreads();
  if (!multiplies) return;
  if (DEPTH_WARPS > 1) {
    sums.add_published_chains(slice - 1, gemm.inputs - (slice - 1) * DEPTH);
    if (sums.first_input > 0) return;
  }

  const Results results(sums, gemm, tile.matrix, output_of(sums.first_row + threadIdx.x % 32 / 4), tile.count);
  if (gemm.out_format == FORMAT_F32) results.store_all<f32>(gemm, tile.count);
  else if (gemm.out_format == FORMAT_BF16) results.store_all<bf16>(gemm, tile.count);
  else results.store_all<f16>(gemm, tile.count);
}

// Adds up each row's experts, in the WIDTH columns from first_out on.
DEVICE void add_up_experts(const ExpertSum sum, int rows, int first_out) {
  const auto row_of = [](const Operand& matrix, int row) { return matrix.data + i64(row) * matrix.stride; };
  const int width = sum.out.width;
  for (int i = threadIdx.x; i < rows * WIDTH; i += THREADS) {
    const int row = i / WIDTH;
    const int column = first_out + i % WIDTH;
    if (column >= width) continue;
    const auto term = [&](int j) { return row_of(sum.experts, row)[j * width + column]; };
    const auto weight = [&](int j) { return row_of(sum.routing, row)[j]; };
    const float addend = sum.addend.data ? row_of(sum.addend, row)[column] : 0;
    row_of(sum.out, row)[column] = add_weighted(addend, sum.routing.width / 2, term, weight);
  }
}

// Bounds a GEMM's tiles, as groupedGEMM.maxTiles does on the host.
DEVICE int max_tiles(const GroupedGEMM& gemm, int rows) {
  const int assignments = rows * gemm.assignments;
  if (gemm.sorted.count) return min(assignments, assignments / HEIGHT + gemm.matrices);
  return unrouted_tiles<HEIGHT>(gemm, rows);
}

// If `sum` is not null, all the GEMMs have the same outputs, and the last block to finish some columns adds them up.
KERNEL(moe_grouped_gemm, THREADS, Shared)(const int* live_rows, const GroupedGEMM* gemms, int count,
                                          const ExpertSum* sum) {
  release_next();
  const int rows = *live_rows;
  int own = -1, tile = 0, column_block = 0;
  int all_tiles = 0;
  int block = blockIdx.x;
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    const int tiles = max_tiles(gemms[i], rows);
    const int across = (gemms[i].outputs + WIDTH - 1) / WIDTH;
    if (block >= 0 && block < tiles * across) {
      own = i;
      const int first_tile = block / (BAND * across) * BAND;
      const int band_tiles = BAND > 1 ? min(BAND, tiles - first_tile) : 1;
      const int in_band = block - first_tile * across;
      tile = first_tile + in_band % band_tiles;
      column_block = in_band / band_tiles;
    }
    block -= tiles * across;
    all_tiles += tiles;
  }
  if (own < 0) return;
  multiply_tile(gemms[own], rows, tile, column_block * WIDTH);
  await_inputs();
  if (!GATED && sum && is_last_block(sum->arrivals + column_block, all_tiles))
    add_up_experts(*sum, rows, column_block * WIDTH);
}
