// The instructions of sm90.cuh and wgmma.cuh, through our wrappers or, if THEIRS, NVIDIA's. The test defines
// ALL_PRODUCTS as PRODUCTS(n) for each of wgmma's widths.
#include "sm90.cuh"
#if THEIRS
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cuda/ptx>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/numeric/integer_sequence.hpp>

using namespace cute::SM90::GMMA;
#endif

struct Shared {
  Chunk box[64];
  u64 barrier;
};

// MULTIPLY issues one wgmma with A in shared memory, and one with A in registers.
#if THEIRS
template <class MMA, int... I, class... Operands>
DEVICE void multiply(cute::int_sequence<I...>, float* d, bool accumulate, Operands... operands) {
  MMA::fma(operands..., d[I]..., ScaleOut(accumulate));
}

#define CALL(n, kind, transposed, ...)                                                       \
  multiply<MMA_64x##n##x16_F32BF16BF16_##kind<Major::K, transposed ? Major::MN : Major::K>>( \
      cute::make_int_sequence<n / 2>(), __VA_ARGS__)
#define MULTIPLY(n, d, transposed)                         \
  CALL(n, SS, transposed, d, accumulate, a_descriptor, b); \
  CALL(n, RS, transposed, d, true, a[0], a[1], a[2], a[3], b)
#define wgmma_fence cute::warpgroup_arrive
#define wgmma_commit cute::warpgroup_commit_batch
#define wgmma_wait cute::warpgroup_wait
#define pin_register cute::warpgroup_fence_operand
#else
#define MULTIPLY(n, d, transposed)                   \
  wgmma<transposed>(d, a_descriptor, b, accumulate); \
  wgmma<transposed && !MISTAKE>(d, a, b, true)
#endif

#define FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

// Reads and writes every accumulator, so that their order shows in the machine code.
#define PRODUCTS(n)                        \
  {                                        \
    float d[n / 2];                        \
    FOR_EACH(i, n / 2) d[i] = out[i];      \
    FOR_EACH(i, n / 2) pin_register(d[i]); \
    FOR_EACH(i, 4) pin_register(a[i]);     \
    wgmma_fence();                         \
    MULTIPLY(n, d, false);                 \
    wgmma_commit();                        \
    wgmma_fence();                         \
    MULTIPLY(n, d, true);                  \
    wgmma_commit();                        \
    wgmma_wait<1>();                       \
    wgmma_wait<0>();                       \
    FOR_EACH(i, n / 2) pin_register(d[i]); \
    FOR_EACH(i, n / 2) out[i] = d[i];      \
  }

KERNEL(wrappers_sm90, 384, Shared)
(const TensorMap* map, const u32* in, volatile float* out, u64 a_descriptor, u64 b, int column, int row, int bytes,
 u32 parity) {
  Shared& shared = shared_memory<Shared>();
  in += 4 * threadIdx.x;
  out += 128 * threadIdx.x;
  u32 a[4] = {in[0], in[1], in[2], in[3]};
#if THEIRS
  namespace ptx = cuda::ptx;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  uint64_t* barrier = reinterpret_cast<uint64_t*>(&shared.barrier);
  const int coordinates[2] = {column, row};
  Barrier::init(barrier, 3);
  cutlass::arch::fence_view_async_shared();
  ptx::fence_proxy_tensormap_generic(ptx::sem_acquire, ptx::scope_sys, map, ptx::n32_t<128>());
  Barrier::expect_transaction(barrier, bytes);
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared.box, map, coordinates, barrier);
  cutlass::arch::cpasync_barrier_arrive(barrier);
  Barrier::arrive(barrier);
  const bool accumulate = Barrier::try_wait(barrier, parity);
  if (cutlass::canonical_warp_group_idx() == 0) return cutlass::arch::warpgroup_reg_dealloc<40>();
  cutlass::arch::warpgroup_reg_alloc<232>();
#else
  const u32 barrier = shared_address(&shared.barrier);
  mbarrier_init(barrier, 3);
  fence_proxy_async();
  acquire_tensor_map(map);
  mbarrier_expect_tx(barrier, bytes);
  tma_load_2d(shared_address(shared.box), map, column, row, barrier);
  cp_async_mbarrier_arrive(barrier);
  mbarrier_arrive(barrier);
  const bool accumulate = mbarrier_try_wait(barrier, parity);
  if (warp_uniform(threadIdx.x / 128) == 0) return setmaxnreg_dec<40>();
  setmaxnreg_inc<232>();
#endif
  ALL_PRODUCTS
}
