// The grouped GEMM for prefill on Hopper. Its twin is moe_grouped_gemm.cu, which explains the arithmetic. Here each
// chain is made of wgmma instructions, which take the same inputs in the same order.
//
// A block stays on its SM, and takes one job after another. A job is up to HEIGHT assignments to one expert, times two
// halves of HALF weight rows. If GATED, the halves are matching rows of the gate and of up. The producers load slices
// of 128 bytes of each weight row with TMA. They gather the inputs with cp.async, because Hopper's TMA cannot gather.
//
// The weights are wgmma's A operand. BF16 weights stay in shared memory, and FP8 weights are widened in registers. A
// GEMM's inputs must be a multiple of 64. Its skip_vocab is ignored, since that only saves time in small steps.
#include "arith.cuh"
#include "grouped_gemm.cuh"
#include "pipeline.cuh"
#include "swizzle.cuh"

constexpr bool SCALED = sizeof(WEIGHT) == 1;
constexpr int DEPTH = PANEL_ROW_BYTES / sizeof(WEIGHT);  // the inputs in a slice
constexpr int WIDTH = GATED ? HALF : 2 * HALF;           // a job's outputs
constexpr int PAIRS = HALF / 64;  // a consumer has this many weight rows of one half, and the same rows of the other
static_assert(HALF % BOX_ROWS == 0 && (SCALED || PAIRS == 2));

// Concurrent jobs cover this many tiles, so that the L2 cache serves both their weights and their inputs.
constexpr int TILE_GROUP = 8;

using WeightTile = SwizzledTile<HALF>;
using InputTile = SwizzledTile<HEIGHT, DEPTH / PANEL_COLUMNS>;

struct Stage {
  WeightTile weights[2];
  InputTile x;
};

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
      if (threadIdx.x == 0) {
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
    const int rows_left = tile.count - threadIdx.x / 8;
#pragma unroll 1
    for (int input = 0; input < inputs; input += DEPTH) {
      shared.stage_pipeline.wait_until_empty(stage);
      if (threadIdx.x == 0) load_weights(maps, first_weight_row, input);
#pragma unroll
      for (int panel = 0; panel < DEPTH / PANEL_COLUMNS; panel++) {
        const int first = input + panel * PANEL_COLUMNS;
        const bool in_range = panel == 0 || first < inputs;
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

  // Rows past the expert's last are the next expert's, or zeros. They affect only results that are not stored.
  DEVICE void load_weights(const TensorMap* const (&maps)[2], int first_row, int input) {
    const u32 barrier = shared_address(&shared.stage_pipeline.full[stage.stage]);
    mbarrier_expect_tx(barrier, 2 * sizeof(WeightTile));
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int row = 0; row < HALF; row += BOX_ROWS)
        tma_load_2d(shared_address(&shared.stages[stage.stage].weights[half]) + WeightTile::offset(row, 0),
                    maps[half], input * sizeof(WEIGHT), first_row + row + (GATED ? 0 : half * HALF), barrier);
  }
};

struct Consumer {
  static constexpr int SUMS = HEIGHT / 2;  // a thread's share of one wgmma's result

  const int warpgroup;
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32 - WARPGROUP / 32;  // among the consumers
  const int lane = threadIdx.x % 32;
  const int first_row = (SCALED ? 8 : 16) * warp + lane / 4;  // of this thread's weight rows in each half
  Cursor<STAGES> stage;

  // With FP8 weights, a wgmma covers one pair: a warp's first 8 rows are from one half, and its last 8 from the other.
  // With BF16 weights, a wgmma covers one half, and a warp's first and last 8 rows are the two pairs.
  using Sums = float[PAIRS][SUMS];

  // Returns the sum for a weight row and the thread's nth assignment.
  static DEVICE float sum_of(const Sums& sums, int pair, int half, int n) {
    return SCALED ? sums[pair][n / 2 * 4 + 2 * half + n % 2] : sums[half % PAIRS][n / 2 * 4 + 2 * pair + n % 2];
  }

  // Returns how far a weight row's output is from the thread's first.
  static DEVICE int output_offset(int pair, int half) { return (GATED ? 0 : half * HALF) + (SCALED ? 64 : 8) * pair; }

  DEVICE int output_of(const Job& job, int pair, int half) const {
    return job.first_out + first_row + output_offset(pair, half);
  }

  DEVICE void run() {
#pragma unroll 1
    for (Cursor<2> at;; at.advance()) {
      shared.job_pipeline.wait_until_full(at);
      const Job& job = shared.jobs[at.stage];
      const int inputs = warp_uniform(job.inputs);
      if (inputs == 0) return;
      Sums sums = {};
      if constexpr (SCALED) multiply_fp8(job, inputs, sums);
      else multiply_bf16(inputs, sums);
      if (job.gemm->out_format == FORMAT_F32) store_sums<f32>(job, sums);
      else store_sums<bf16>(job, sums);
      shared.job_pipeline.release(at);
    }
  }

  // One slice is multiplied while the instructions for the next are issued.
  DEVICE void multiply_bf16(int inputs, Sums& sums) {
    Cursor<STAGES> previous;
    pin_registers(sums);
#pragma unroll 1
    for (int input = 0; input < inputs; input += DEPTH) {
      shared.stage_pipeline.wait_for_operand(stage);
      const Stage& slice = shared.stages[stage.stage];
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

  // While one warpgroup scales its chain, the other has the tensor cores.
  DEVICE void multiply_fp8(const Job& job, int inputs, Sums& totals) {
    const GroupedGEMM& gemm = *job.gemm;
    u32 scales_at[PAIRS][2];
#pragma unroll
    for (int n = 0; n < 2 * PAIRS; n++)
      scales_at[n / 2][n % 2] =
          ScaleRow{gemm, 0, job.matrix, min(output_of(job, n / 2, n % 2), gemm.outputs - 1)}.first_word();
    const float* const scales[2] = {reinterpret_cast<const float*>(gemm.scales[0]),
                                    reinterpret_cast<const float*>(gemm.scales[GATED])};

#pragma unroll 1
    for (int input = 0; input < inputs; input += BLOCK) {
      const int in_slice = BLOCK == DEPTH ? 0 : input % DEPTH;
      const bool ends_slice = in_slice + BLOCK == DEPTH || input + BLOCK >= inputs;
      if (in_slice == 0) shared.stage_pipeline.wait_for_operand(stage);
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++) {
        const float scale[2] = {scales[0][scales_at[pair][0]++], scales[1][scales_at[pair][1]++]};
        float chain[SUMS];
        multiply_chain(chain, pair, in_slice);
        if (pair == PAIRS - 1 && ends_slice) shared.stage_pipeline.release(stage);
#pragma unroll
        for (int i = 0; i < SUMS; i++) totals[pair][i] = fmaf(chain[i], scale[i / 2 % 2], totals[pair][i]);
      }
      if (ends_slice) stage.advance();
    }
  }

  // Computes the chain that starts at an input of the current slice. Each step's weights are widened while the
  // tensor cores work on the steps before, and are read from shared memory some steps earlier still.
  DEVICE void multiply_chain(float (&chain)[SUMS], int pair, int first) const {
    constexpr int STEPS = BLOCK / 16, AHEAD = 2;
    const Stage& slice = shared.stages[stage.stage];
    u32 weights[STEPS][4];
#pragma unroll
    for (int step = 0; step < AHEAD; step++) read_codes(weights[step], slice, pair, first + 16 * step);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step + AHEAD < STEPS) read_codes(weights[step + AHEAD], slice, pair, first + 16 * (step + AHEAD));
#pragma unroll
      for (int i = 0; i < 4; i++) weights[step][i] = widen_pair(weights[step][i]);
      pin_registers(weights[step]);
      wgmma_fence();
      wgmma(chain, weights[step], slice.x.k_major(0, first + 16 * step), step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(chain);
  }

  // Reads 16 inputs of a pair's FP8 weights. Once widened, they are a fragment of mma's a.
  DEVICE void read_codes(u32 (&a)[4], const Stage& slice, int pair, int input) const {
    const u32 at = WeightTile::offset(first_row, input / 16) + WeightTile::offset(64 * pair, 0) + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = *reinterpret_cast<const u16*>(slice.weights[i % 2].bytes + at + i / 2 * 8);
  }

  // The tensor cores are idle meanwhile. The compiler moves no load past a store, so a load before each store would
  // make them wait for one another. Instead, the stores for two assignments share one wait.
  template <class Out>
  DEVICE void store_sums(const Job& job, const Sums& sums) const {
    constexpr int OUTPUTS = GATED ? PAIRS : 2 * PAIRS;  // for each assignment
    const GroupedGEMM& gemm = *job.gemm;
    const int count = job.count;
    const float limit = gemm.limit;
    const int first = output_of(job, 0, 0);
    const int outputs_left = gemm.outputs - first;
    Out* const out = reinterpret_cast<Out*>(gemm.out.data) + first;
    float bias[OUTPUTS];
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) {
      const int offset = output_offset(i % PAIRS, i / PAIRS);
      bias[i] = gemm.bias && offset < outputs_left ? gemm.bias[first + offset] : 0;
    }
#pragma unroll
    for (int group = 0; group < HEIGHT / 8; group++) {
      if (8 * group >= count) break;
      const int row = 8 * group + lane % 4 * 2;
      Out* const rows[2] = {out + job.out_at[row], out + job.out_at[row + 1]};
#pragma unroll
      for (int i = 0; i < 2 * OUTPUTS; i++) {
        const int r = i / OUTPUTS, pair = i % PAIRS, half = i % OUTPUTS / PAIRS;
        const float sum = sum_of(sums, pair, half, 2 * group + r);
        Out result;
        store(result, GATED ? silu_and_mul(sum, sum_of(sums, pair, 1, 2 * group + r), limit) : sum + bias[i % OUTPUTS]);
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
