// out = bf16(x * wᵀ) * v, with every kind of copy and of wgmma that Hopper's kernels use, and with planted bugs.
//
// x is [rows, depth], w is [64, depth], v is [64, 128] and out is [rows, 128]. A block takes tiles of 128 rows. TMA
// loads x and v, and cp.async loads w. The first product has both operands in shared memory. The second has A in
// registers, and a transposed B.
#include "bugs.cuh"
#include "pipeline.cuh"
#include "swizzle.cuh"

constexpr int STAGES = 2, TILE_ROWS = 128, HIDDEN = 64, WIDTH = 128;

struct Stage {
  SwizzledTile<TILE_ROWS> x;
  SwizzledTile<HIDDEN> w;
};

struct Shared {
  Stage stages[STAGES];
  SwizzledTile<HIDDEN, WIDTH / PANEL_COLUMNS> v;
  Pipeline<STAGES> inputs;
  Pipeline<1> values;
};

struct Problem {
  const TensorMap *x, *v;
  const bf16* w;
  float* out;
  int rows, depth, bug;
};

DEVICE void load_values(Shared& shared, const Problem& p) {
  const u32 full = shared_address(&shared.values.full[0]);
  int expected = sizeof shared.v;
  if (p.bug == TOO_MANY_BYTES) expected += 16;
  if (p.bug == TOO_FEW_BYTES) expected -= 16;
  if (p.bug == ONE_BOX_OF_BYTES) expected = shared.v.PANEL_BYTES;
  mbarrier_expect_tx(full, expected);
  for (int column = 0; column < WIDTH; column += PANEL_COLUMNS) {
    const u32 to = shared_address(&shared.v) + shared.v.offset(0, column / 8) + (p.bug == MISALIGNED_BOX ? 16 : 0);
    tma_load_2d(to, p.v, 2 * column + (p.bug == MISALIGNED_COLUMN ? 2 : 0), 0, full);
  }
  shared.values.publish({});
  if (p.bug == EXTRA_ARRIVAL) shared.values.publish({});
}

DEVICE void produce(Shared& shared, const Problem& p) {
  if (threadIdx.x == 0) {
    if (p.bug != NO_TENSOR_MAP_FENCE) acquire_tensor_map(p.x);
    acquire_tensor_map(p.v);
    load_values(shared, p);
  }
  Cursor<STAGES> at;
  for (int first = blockIdx.x * TILE_ROWS; first < p.rows; first += gridDim.x * TILE_ROWS)
    for (int k = 0; k < p.depth; k += PANEL_COLUMNS, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      const u32 full = shared_address(&shared.inputs.full[at.stage]);
      if (p.bug == WRONG_EMPTY_PARITY) shared.inputs.wait_until_empty({at.stage, at.parity ^ 1});
      else if (p.bug != NO_WAIT_FOR_EMPTY) shared.inputs.wait_until_empty(at);
      if (threadIdx.x == 0) {
        mbarrier_expect_tx(full, sizeof stage.x);
        tma_load_2d(shared_address(&stage.x), p.x, 2 * k, first, full);
      }
      for (int i = threadIdx.x; i < HIDDEN * 8; i += WARPGROUP)
        copy_async_if(true, shared_address(&stage.w) + stage.w.offset(i / 8, i % 8),
                      p.w + i / 8 * p.depth + k + i % 8 * 8);
      if (p.bug == COPIES_NOT_TIED) {
        shared.inputs.publish(at);
      } else if (p.bug == NONE_BUT_COPIES_AWAITED) {
        commit_copies();
        await_copies<0>();
        fence_proxy_async();
        shared.inputs.publish(at);
      } else {
        shared.inputs.publish_with_copies(at);
      }
    }
  if (p.bug == UNAWAITED_LOAD && threadIdx.x == 0) {
    shared.inputs.wait_until_empty(at);
    tma_load_2d(shared_address(&shared.stages[at.stage].x), p.x, 0, 0, shared_address(&shared.inputs.full[at.stage]));
  }
}

// One stage's products are still in flight while those of the next are issued.
DEVICE void first_product(float (&hidden)[HIDDEN / 2], Shared& shared, const Problem& p, int consumer,
                          Cursor<STAGES>& at) {
  Cursor<STAGES> previous;
  for (int k = 0; k < p.depth; k += PANEL_COLUMNS, at.advance()) {
    const Stage& stage = shared.stages[at.stage];
    if (p.bug == NO_PROXY_FENCE || p.bug == NONE_BUT_COPIES_AWAITED) shared.inputs.wait_until_full(at);
    else if (p.bug == WRONG_FULL_PARITY) shared.inputs.wait_for_operand({at.stage, at.parity ^ 1});
    else if (p.bug != NO_WAIT_FOR_FULL) shared.inputs.wait_for_operand(at);
    if (p.bug != NO_WGMMA_FENCE) wgmma_fence();
    for (int column = 0; column < PANEL_COLUMNS; column += 16) {
      const int row = p.bug == WARPS_DISAGREE   ? threadIdx.x / 32 % 2 * 8
                      : p.bug == LANES_DISAGREE ? threadIdx.x % 2 * 8
                                                : 64 * consumer;
      u64 b = stage.w.k_major(0, column);
      if (p.bug == WRONG_SWIZZLE_MODE) b ^= 3ull << 62;
      if (p.bug == RESERVED_BIT) b |= 1 << 14;
      wgmma(hidden, stage.x.k_major(row, column), b, k + column > 0);
    }
    wgmma_commit();
    if (p.bug == EARLY_RELEASE && k > 0) shared.inputs.release(previous);
    wgmma_wait<1>();
    if (p.bug != EARLY_RELEASE && k > 0) shared.inputs.release(previous);
    previous = at;
  }
  if (p.bug == ACCUMULATORS_READ_EARLY) p.out[threadIdx.x] = hidden[0];
  if (p.bug == ACCUMULATORS_WRITTEN_EARLY) hidden[0] = 0;
  wgmma_wait<0>();
  pin_registers(hidden);
  shared.inputs.release(previous);
}

// The two panels of v go to different accumulators, in two commit groups.
DEVICE void second_product(const float (&hidden)[HIDDEN / 2], Shared& shared, const Problem& p, int first_row) {
  u32 a[HIDDEN / 16][4];
  float left[PANEL_COLUMNS / 2], right[PANEL_COLUMNS / 2], both[WIDTH / 2];
  const auto store = [&](const float* sums, int first_column, int columns) {
    for (int i = 0; i < columns / 2; i++) {
      const int row = first_row + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
      if (row < p.rows) p.out[row * WIDTH + first_column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2] = sums[i];
    }
  };
  shared.values.wait_until_full({});
  if (p.bug == A_WRITTEN_AFTER_FENCE) wgmma_fence();
  for (int i = 0; i < HIDDEN / 4; i++) a[i / 4][i % 4] = pack_bf16(hidden[2 * i], hidden[2 * i + 1]);
  pin_registers(a);
  if (p.bug != A_WRITTEN_AFTER_FENCE) wgmma_fence();

  // Odd tiles take both panels in one instruction, which uses the descriptor's leading offset.
  if (first_row / TILE_ROWS % 2) {
    for (int k = 0; k < HIDDEN; k += 16) {
      u64 b = shared.v.mn_major(k, 0);
      if (p.bug == WRONG_LEADING_OFFSET) b -= u64(shared.v.PANEL_BYTES / 16) << 16;
      if (p.bug == WRONG_STRIDE_OFFSET) b -= u64(8 * PANEL_ROW_BYTES / 16) << 32;
      if (p.bug == OPERAND_OUT_OF_BOUNDS) b += sizeof shared.v / 8;
      wgmma<true>(both, a[k / 16], b, k > 0);
      if (p.bug == MIXED_SHAPES) wgmma<true>(reinterpret_cast<float(&)[4]>(both), a[0], b, true);
    }
    wgmma_commit();
    if (p.bug == A_WRITTEN_EARLY) a[0][0] = 0;
    wgmma_wait<0>();
    pin_registers(both);
    return store(both, 0, WIDTH);
  }
  for (int k = 0; k < HIDDEN; k += 16) wgmma<true>(left, a[k / 16], shared.v.mn_major(k, 0), k > 0);
  wgmma_commit();
  for (int k = 0; k < HIDDEN; k += 16) wgmma<true>(right, a[k / 16], shared.v.mn_major(k, PANEL_COLUMNS), k > 0);
  if (p.bug != NO_COMMIT) wgmma_commit();
  wgmma_wait<1>();
  pin_registers(left);
  store(left, 0, PANEL_COLUMNS);
  wgmma_wait<0>();
  pin_registers(right);
  store(right, PANEL_COLUMNS, PANEL_COLUMNS);
}

DEVICE void consume(Shared& shared, const Problem& p, int consumer) {
  Cursor<STAGES> at;
  float hidden[HIDDEN / 2];
  if (p.bug == TOO_MANY_REGISTERS) setmaxnreg_inc<240>();
  if (p.bug == ODD_REGISTERS) setmaxnreg_dec<100>();
  if (p.bug == REGISTERS_OF_ONE_WARP && threadIdx.x / 32 == 4) setmaxnreg_dec<96>();
  for (int first = blockIdx.x * TILE_ROWS; first < p.rows; first += gridDim.x * TILE_ROWS) {
    first_product(hidden, shared, p, consumer, at);
    second_product(hidden, shared, p, first + 64 * consumer);
  }
  if (p.bug == UNAWAITED_WGMMA) {
    wgmma_fence();
    wgmma(hidden, shared.v.k_major(0, 0), shared.v.k_major(0, 0), false);
  }
  if (p.bug == FENCE_OF_ONE_WARP && threadIdx.x / 32 == 4) wgmma_fence();
  if (p.bug == STORE_WITHOUT_BARRIER && threadIdx.x == THREADS - 1) shared.v.bytes[0] = 0;
}

KERNEL(two_products, THREADS, Shared)
(const TensorMap* maps, const bf16* w, float* out, int rows, int depth, int bug) {
  Shared& shared = shared_memory<Shared>();
  const int skipped_words = bug == MISALIGNED_MAP ? 2 : bug == NOT_A_MAP ? 8 : 0;
  const TensorMap* x = reinterpret_cast<const TensorMap*>(maps->opaque + skipped_words);
  const Problem p = {x, maps + 1, w, out, rows, depth, bug};
  const auto init = [&] {
    const int writers = WARPGROUP + (bug == TOO_MANY_WRITERS) - (bug == TOO_FEW_WRITERS ? 32 : 0);
    shared.inputs.init(writers, CONSUMERS / 32 - (bug == TOO_FEW_READERS ? 4 : 0));
    if (bug != NO_INIT) shared.values.init(1, CONSUMERS / 32);
  };
  const auto producer = [&] {
    if (bug == INIT_WITHOUT_FENCE && threadIdx.x == 0) shared.values.init(1, CONSUMERS / 32);
    if (bug == INIT_WITHOUT_BARRIER && threadIdx.x == 0) init();
    if (bug == INIT_WITHOUT_BARRIER) fence_proxy_async();
    if (bug == BYSTANDER && threadIdx.x / 32 == 3) shared.values.wait_until_full({0, 1});
    produce(shared, p);
  };
  specialize_warps<40>(init, producer, [&](int consumer) { consume(shared, p, consumer); });
}
