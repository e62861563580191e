// The grouped GEMM for prefill on Hopper. Its twin is moe_grouped_gemm.cu, which explains the arithmetic. Here each
// chain is made of wgmma instructions, which take the same inputs in the same order.
//
// A block stays on its SM, and takes one job after another. A job is up to HEIGHT assignments to one expert, times two
// halves of HALF weight rows. If GATED, the halves are matching rows of the gate and of up. The producers load slices
// of DEPTH inputs. TMA loads the weights. The inputs are gathered with cp.async, because Hopper's TMA cannot gather.
// Repacked codes also come with cp.async, together with their scales, since only their own threads read them.
//
// The weights are wgmma's A operand. BF16 weights stay in shared memory, and quantized ones are widened in registers. A
// GEMM's inputs must be a multiple of 64, or of 32 if it is RAGGED and MXFP4. The block past its end then has a finite
// scale from the padding of the row's last word, and meets zeros. skip_vocab is ignored, since that only saves time in
// small steps.
#include "arith.cuh"
#include "gemm_epilogue.cuh"
#include "grouped_gemm.cuh"
#include "pipeline.cuh"
#include "swizzle.cuh"

constexpr int DEPTH = QUANTIZED ? 128 : 64;
constexpr int WIDTH = GATED ? HALF : 2 * HALF;  // a job's outputs
constexpr int PAIRS = HALF / 64;  // a consumer has this many weight rows of one half, and the same rows of the other
static_assert(HALF % BOX_ROWS == 0 && (QUANTIZED || PAIRS == 2));

// Concurrent jobs cover this many tiles, so that the L2 cache serves both their weights and their inputs.
constexpr int TILE_GROUP = 8;

using WeightTile = SwizzledTile<HALF>;
using InputTile = SwizzledTile<HEIGHT, DEPTH / PANEL_COLUMNS>;

using Scales = SliceValues<SCALE, DEPTH>;
using ZeroPoints = SliceValues<u8, DEPTH>;
constexpr int ROW_CHUNKS = DEPTH / CHUNK_INPUTS;

template <bool HAS_CODES>
struct StageOf {
  WeightTile weights[2];
  InputTile x;
};

// The padding puts eight consecutive rows of codes in different banks.
template <>
struct StageOf<true> {
  InputTile x;
  u32 codes[2][HALF][4 * (ROW_CHUNKS + 1)];
  Scales scales[2][HALF];
  ZeroPoints zero_points[2][BLOCK_ZERO_POINTS ? HALF : 1];
};

using Stage = StageOf<REPACKED>;

struct Job {
  const GroupedGEMM* gemm;
  int inputs;  // zero after the last job
  int matrix, first_out, count;
  i64 out_at[HEIGHT];  // where each assignment's outputs start; those past the count repeat the last
};

struct Shared {
  Stage stages[STAGES];
  Job jobs[2];
  Pipeline<STAGES> stage_pipeline;
  Pipeline<2> job_pipeline;
};

// One producer thread's share of copying a job's repacked codes. Rows past the expert's last and inputs past the GEMM's
// last keep stale codes. The former affect only results that are not stored, and the latter meet zeros.
struct CodeLoader {
  static constexpr int DOWN = WARPGROUP / ROW_CHUNKS;
  const Chunk* codes[2];
  const u32* scales[2];  // of the row that has this thread's number
  int pitch, zero_point_offset, outputs_left;

  DEVICE CodeLoader(const GroupedGEMM& gemm, int matrix, int first_out) {
    if (!REPACKED) return;
    pitch = gemm.pitch / sizeof(Chunk);
    zero_point_offset = Scales::row_words(gemm.inputs);
    outputs_left = gemm.outputs - first_out;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int set = GATED ? half : 0;
      const int first = first_out + (GATED ? 0 : half * HALF);
      const i64 row = i64(matrix) * gemm.outputs + first + threadIdx.x / ROW_CHUNKS;
      codes[half] = reinterpret_cast<const Chunk*>(gemm.weights[set]) + row * pitch + threadIdx.x % ROW_CHUNKS;
      const ScaleRow own{gemm, set, matrix, min(first + int(threadIdx.x), gemm.outputs - 1)};
      scales[half] = reinterpret_cast<const u32*>(own.scales());
    }
  }

  DEVICE void load(StageOf<false>&, int, int) const {}

  DEVICE void load(StageOf<true>& to, int input, int inputs) const {
    const int first_row = threadIdx.x / ROW_CHUNKS;
    const int chunk = threadIdx.x % ROW_CHUNKS;
    const int rows_left = input + chunk * CHUNK_INPUTS < inputs ? outputs_left - first_row : 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Chunk* from = codes[half] + u32(input) / CHUNK_INPUTS;
#pragma unroll
      for (int row = 0; row < HALF; row += DOWN, from += DOWN * pitch)
        copy_async_if(row + (GATED ? 0 : half * HALF) < rows_left,
                      shared_address(&to.codes[half][first_row + row][4 * chunk]), from);
      if (threadIdx.x >= HALF) continue;
      if (BLOCK_SCALED) load_words(to.scales[half][threadIdx.x], scales[half], input, inputs);
      if (BLOCK_ZERO_POINTS)
        load_words(to.zero_points[half][threadIdx.x], scales[half] + zero_point_offset, input, inputs);
    }
  }

  template <class Values>
  static DEVICE void load_words(Values& to, const u32* row, int input, int inputs) {
#pragma unroll
    for (int i = 0; i < Values::WORDS; i++)
      copy_word_async_if(input + i * Values::WORD_INPUTS < inputs, shared_address(&to.words[i]),
                         row + u32(input) / Values::WORD_INPUTS + i);
  }
};

struct Producer {
  static constexpr int DOWN = WARPGROUP / 8;  // eight threads copy a row of a panel
  static constexpr int PASSES = HEIGHT / DOWN;
  static_assert(HEIGHT % DOWN == 0);

  Shared& shared = shared_memory<Shared>();
  Cursor<STAGES> stage;
  Cursor<2> job;

  // The jobs of all the GEMMs are numbered in one series, and the blocks take them in turn.
  DEVICE void run(const GroupedGEMM* gemms, int count, int rows) {
    int number = blockIdx.x;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      const GroupedGEMM& gemm = gemms[i];
      const int tiles = warp_uniform(gemm.sorted.count ? *gemm.sorted.count : unrouted_tiles<HEIGHT>(gemm, rows));
      const int across = warp_uniform((gemm.outputs + WIDTH - 1) / WIDTH);
      if (!REPACKED && threadIdx.x == 0) {
        acquire_tensor_map(gemm.maps[0]);
        if (GATED) acquire_tensor_map(gemm.maps[1]);
      }
#pragma unroll 1
      for (; number < tiles * across; number += gridDim.x) {
        const int first_tile = number / (TILE_GROUP * across) * TILE_GROUP;
        const int group = min(TILE_GROUP, tiles - first_tile);
        const int in_group = number - first_tile * across;
        const int tile = first_tile + in_group % group;
        load_job(gemm, gemm.sorted.count ? gemm.sorted.tiles[tile] : unrouted_tile<HEIGHT>(gemm, rows, tile),
                 in_group / group * WIDTH);
      }
      number -= tiles * across;
    }
    shared.job_pipeline.wait_until_empty(job);
    if (threadIdx.x == 0) shared.jobs[job.stage].inputs = 0;
    shared.job_pipeline.publish(job);
  }

  DEVICE void load_job(const GroupedGEMM& gemm, ExpertTile tile, int first_out) {
    announce(gemm, tile, first_out);
    u32 row_at[PASSES];  // where this thread's rows of x start, in chunks
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int row = min(int(pass * DOWN + threadIdx.x / 8), tile.count - 1);
      row_at[pass] = u64(input_at(gemm, assignment_of(gemm, tile, row))) / 8;
    }
    const Chunk* x = reinterpret_cast<const Chunk*>(gemm.x.data) + threadIdx.x % 8;
    const TensorMap* const maps[2] = {gemm.maps[0], gemm.maps[GATED]};
    const int inputs = warp_uniform(gemm.inputs);
    const int first_weight_row = warp_uniform(tile.matrix * gemm.outputs + first_out);
    const CodeLoader codes(gemm, tile.matrix, first_out);
    const int rows_left = tile.count - threadIdx.x / 8;
#pragma unroll 1
    for (int input = 0; input < inputs; input += DEPTH) {
      shared.stage_pipeline.wait_until_empty(stage);
      if (threadIdx.x == 0) load_weights(shared.stages[stage.stage], maps, first_weight_row, input);
      codes.load(shared.stages[stage.stage], input, inputs);
#pragma unroll
      for (int panel = 0; panel < DEPTH / PANEL_COLUMNS; panel++) {
        const int first = input + panel * PANEL_COLUMNS;
        const bool in_range = RAGGED ? first + int(threadIdx.x % 8 * 8) < inputs : panel == 0 || first < inputs;
        load_inputs(panel, x + (in_range ? first / 8 : 0), row_at, in_range ? rows_left : 0);
      }
      shared.stage_pipeline.publish_with_copies(stage);
      stage.advance();
    }
  }

  // Fills a panel. This thread's rows become zeros from rows_left on.
  DEVICE void load_inputs(int panel, const Chunk* x, const u32 (&row_at)[PASSES], int rows_left) const {
    const u32 to = shared_address(&shared.stages[stage.stage].x) + InputTile::offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      copy_async_or_zero(pass * DOWN < rows_left, to + InputTile::offset(pass * DOWN, 8 * panel), x + row_at[pass]);
  }

  // Describes a job to the consumers.
  DEVICE void announce(const GroupedGEMM& gemm, ExpertTile tile, int first_out) {
    shared.job_pipeline.wait_until_empty(job);
    Job& next = shared.jobs[job.stage];
#pragma unroll 1
    for (int row = threadIdx.x; row < HEIGHT; row += WARPGROUP)
      next.out_at[row] = output_at(gemm, assignment_of(gemm, tile, min(row, tile.count - 1)));
    if (threadIdx.x == 0) {
      next.gemm = &gemm;
      next.inputs = gemm.inputs;
      next.matrix = tile.matrix;
      next.first_out = first_out;
      next.count = tile.count;
    }
    shared.job_pipeline.publish(job);
    job.advance();
  }

  DEVICE void load_weights(StageOf<true>&, const TensorMap* const (&)[2], int, int) {}

  // Rows past the expert's last are the next expert's, or zeros. They affect only results that are not stored.
  DEVICE void load_weights(StageOf<false>& to, const TensorMap* const (&maps)[2], int first_row, int input) {
    const u32 barrier = shared_address(&shared.stage_pipeline.full[stage.stage]);
    mbarrier_expect_tx(barrier, 2 * sizeof(WeightTile));
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int row = 0; row < HALF; row += BOX_ROWS)
        tma_load_2d(shared_address(&to.weights[half]) + WeightTile::offset(row, 0), maps[half],
                    input * sizeof(WEIGHT), first_row + row + (GATED ? 0 : half * HALF), barrier);
  }
};

struct Consumer {
  static constexpr int SUMS = HEIGHT / 2;  // a thread's share of one wgmma's result

  const int warpgroup;
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32 - WARPGROUP / 32;  // among the consumers
  const int lane = threadIdx.x % 32;
  const int first_row = (QUANTIZED ? 8 : 16) * warp + lane / 4;  // of this thread's weight rows in each half
  Cursor<STAGES> stage;

  // If QUANTIZED, a wgmma covers one pair: a warp's first 8 rows are from one half, and its last 8 from the other.
  // With BF16 weights, a wgmma covers one half, and a warp's first and last 8 rows are the two pairs.
  using Sums = float[PAIRS][SUMS];
  using Constants = RowConstants[PAIRS][2];

  // Returns the sum for a weight row and the thread's nth assignment.
  static DEVICE float sum_of(const Sums& sums, int pair, int half, int n) {
    return QUANTIZED ? sums[pair][n / 2 * 4 + 2 * half + n % 2] : sums[half % PAIRS][n / 2 * 4 + 2 * pair + n % 2];
  }

  // Returns how far a weight row's output is from the thread's first.
  static DEVICE int output_offset(int pair, int half) {
    return (GATED ? 0 : half * HALF) + (QUANTIZED ? 64 : 8) * pair;
  }

  DEVICE int output_of(const Job& job, int pair, int half) const {
    return job.first_out + first_row + output_offset(pair, half);
  }

  DEVICE ScaleRow scale_row(const Job& job, int pair, int half) const {
    return {*job.gemm, GATED && half, job.matrix, min(output_of(job, pair, half), job.gemm->outputs - 1)};
  }

  DEVICE void run() {
#pragma unroll 1
    for (Cursor<2> at;; at.advance()) {
      shared.job_pipeline.wait_until_full(at);
      const Job& job = shared.jobs[at.stage];
      const int inputs = warp_uniform(job.inputs);
      if (inputs == 0) return;
      Sums sums = {};
      Constants constants;
#pragma unroll
      for (int n = 0; n < 2 * PAIRS; n++) constants[n / 2][n % 2].read(scale_row(job, n / 2, n % 2));
      if constexpr (QUANTIZED) multiply_quantized(job, inputs, constants, sums);
      else multiply_bf16(shared.stages, inputs, sums);
      if (job.gemm->out_format == FORMAT_F32) store_sums<f32>(job, constants, sums);
      else store_sums<bf16>(job, constants, sums);
      shared.job_pipeline.release(at);
    }
  }

  // One slice is multiplied while the instructions for the next are issued.
  template <class Slice>
  DEVICE void multiply_bf16(const Slice (&slices)[STAGES], int inputs, Sums& sums) {
    Cursor<STAGES> previous;
    pin_registers(sums);
#pragma unroll 1
    for (int input = 0; input < inputs; input += DEPTH) {
      shared.stage_pipeline.wait_for_operand(stage);
      const Slice& slice = slices[stage.stage];
      wgmma_fence();
#pragma unroll
      for (int column = 0; column < DEPTH; column += 16)
#pragma unroll
        for (int half = 0; half < PAIRS; half++)
          wgmma(sums[half], slice.weights[half].k_major(64 * warpgroup, column), slice.x.k_major(0, column), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (input > 0) shared.stage_pipeline.release(previous);
      previous = stage;
      stage.advance();
    }
    wgmma_wait<0>();
    pin_registers(sums);
    shared.stage_pipeline.release(previous);
  }

  // A segment is a block's chain, or else a piece of the row's only chain.
  static constexpr int SEGMENT = CHAINED ? BLOCK : 64;
  static constexpr int STEPS = SEGMENT / 16;

  // While one warpgroup scales its chain or reads its next codes, the other has the tensor cores.
  DEVICE void multiply_quantized(const Job& job, int inputs, const Constants& constants, Sums& totals) {
    // FP8 has few scales, so they come straight from global memory.
    u32 scales_at[PAIRS][2];
#pragma unroll
    for (int n = 0; n < 2 * PAIRS; n++) scales_at[n / 2][n % 2] = scale_row(job, n / 2, n % 2).first_word();
    const u32* const scales[2] = {job.gemm->scales[0], job.gemm->scales[GATED]};

#pragma unroll 1
    for (int input = 0; input < inputs; input += SEGMENT) {
      const bool ends_slice = in_slice(input) + SEGMENT == DEPTH || input + SEGMENT >= inputs;
      if (in_slice(input) == 0) shared.stage_pipeline.wait_for_operand(stage);
      const Stage& slice = shared.stages[stage.stage];
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++) {
        float scale[2], chain[SUMS];
#pragma unroll
        for (int half = 0; half < 2; half++)
          if (CHAINED) scale[half] = chain_scale(slice, pair, half, input, scales[half] + scales_at[pair][half]++);
        if (!CHAINED) pin_registers(totals[pair]);
        multiply_segment(CHAINED ? chain : totals[pair], slice, constants[pair], pair, input);
        if (pair == PAIRS - 1 && ends_slice) shared.stage_pipeline.release(stage);
#pragma unroll
        for (int i = 0; i < SUMS; i++)
          if (CHAINED) totals[pair][i] = fmaf(chain[i], scale[i / 2 % 2], totals[pair][i]);
      }
      if (ends_slice) stage.advance();
    }
  }

  static DEVICE int in_slice(u32 input) { return SEGMENT == DEPTH ? 0 : input % DEPTH; }

  DEVICE float chain_scale(const StageOf<false>&, int, int, int, const u32* global) const {
    return __uint_as_float(*global);
  }

  DEVICE float chain_scale(const StageOf<true>& slice, int pair, int half, u32 input, const u32*) const {
    return widen_scale(slice.scales[half][64 * pair + first_row].at(input / DEPTH, in_slice(input)));
  }

  // Multiplies a segment of FP8 weights. Each step's weights are widened while the tensor cores work on the steps
  // before, and are read from shared memory some steps earlier still.
  DEVICE void multiply_segment(float (&chain)[SUMS], const StageOf<false>& slice, const RowConstants (&)[2], int pair,
                               int input) const {
    constexpr int AHEAD = 2;
    const int first = in_slice(input);
    u32 weights[STEPS][4];
#pragma unroll
    for (int step = 0; step < AHEAD; step++) read_fp8(weights[step], slice, pair, first + 16 * step);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step + AHEAD < STEPS) read_fp8(weights[step + AHEAD], slice, pair, first + 16 * (step + AHEAD));
#pragma unroll
      for (int i = 0; i < 4; i++) weights[step][i] = widen_pair(weights[step][i]);
      start_step(chain, weights[step], slice.x, first, step);
    }
    finish_steps(chain);
  }

  // Reads 16 inputs of a pair's FP8 weights. Once widened, they are a fragment of mma's a.
  DEVICE void read_fp8(u32 (&a)[4], const StageOf<false>& slice, int pair, int input) const {
    const u32 at = WeightTile::offset(first_row, input / 16) + WeightTile::offset(64 * pair, 0) + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = *reinterpret_cast<const u16*>(slice.weights[i % 2].bytes + at + i / 2 * 8);
  }

  // Multiplies a segment of repacked codes.
  DEVICE void multiply_segment(float (&chain)[SUMS], const StageOf<true>& slice, const RowConstants (&constants)[2],
                               int pair, u32 input) const {
    const int first = in_slice(input);
    const int row = 64 * pair + first_row;
    Codes<SEGMENT> codes[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int i = 0; i < Codes<SEGMENT>::WORDS; i++)
        codes[half].words[i] = slice.codes[half][row][4 * (first / CHUNK_INPUTS + i) + lane % 4];
      codes[half].read_blocks(slice.scales[half][row], slice.zero_points[half][BLOCK_ZERO_POINTS ? row : 0],
                              constants[half], input / DEPTH, first);
    }
    u32 weights[STEPS][4];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
#pragma unroll
      for (int i = 0; i < 4; i++) weights[step][i] = codes[i % 2].widen(16 * step + i / 2 * 8);
      start_step(chain, weights[step], slice.x, first, step);
    }
    finish_steps(chain);
  }

  static DEVICE void start_step(float (&chain)[SUMS], u32 (&weights)[4], const InputTile& x, int first, int step) {
    pin_registers(weights);
    wgmma_fence();
    wgmma(chain, weights, x.k_major(0, first + 16 * step), !CHAINED || step > 0);
  }

  static DEVICE void finish_steps(float (&chain)[SUMS]) {
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(chain);
  }

  // The tensor cores are idle meanwhile. The compiler moves no load past a store, so a load before each store would
  // make them wait for one another. Instead, the stores for two assignments share one wait.
  template <class Out>
  DEVICE void store_sums(const Job& job, const Constants& constants, const Sums& sums) const {
    constexpr int OUTPUTS = GATED ? PAIRS : 2 * PAIRS;  // for each assignment
    const GroupedGEMM& gemm = *job.gemm;
    const int count = job.count;
    const float limit = gemm.limit;
    const int first = output_of(job, 0, 0);
    const int outputs_left = gemm.outputs - first;
    Out* const out = reinterpret_cast<Out*>(gemm.out.data) + first;
    float bias[OUTPUTS];
    GateBiases gate_biases[OUTPUTS];
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) {
      const int offset = output_offset(i % PAIRS, i / PAIRS);
      bias[i] = gemm.bias && offset < outputs_left ? gemm.bias[first_bias(gemm, 0, job.matrix) + first + offset] : 0;
      if (GATED && offset < outputs_left) gate_biases[i].read(gemm, job.matrix, first + offset);
    }
#pragma unroll
    for (int group = 0; group < HEIGHT / 8; group++) {
      if (8 * group >= count) break;
      const int row = 8 * group + lane % 4 * 2;
      Out* const rows[2] = {out + job.out_at[row], out + job.out_at[row + 1]};
#pragma unroll
      for (int i = 0; i < 2 * OUTPUTS; i++) {
        const int r = i / OUTPUTS, pair = i % PAIRS, half = i % OUTPUTS / PAIRS;
        const auto sum = [&](int of) { return constants[pair][of].finish(sum_of(sums, pair, of, 2 * group + r)); };
        Out result;
        store(result, GATED ? gate_biases[pair].activate(sum(0), sum(1), limit) : sum(half) + bias[i % OUTPUTS]);
        if (row + r < count && output_offset(pair, half) < outputs_left) rows[r][output_offset(pair, half)] = result;
      }
    }
  }
};

KERNEL(moe_grouped_gemm_sm90, THREADS, Shared)(const int* live_rows, const GroupedGEMM* gemms, int count) {
  release_next();
  specialize_warps<56>(
      [] {
        shared_memory<Shared>().stage_pipeline.init(WARPGROUP, CONSUMERS / 32);
        shared_memory<Shared>().job_pipeline.init(WARPGROUP, CONSUMERS / 32);
      },
      [=] { Producer().run(gemms, count, *live_rows); }, [](int warpgroup) { Consumer{warpgroup}.run(); });
}
