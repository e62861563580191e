// Stands in for the wrappers of PTX that DeepGEMM's BF16 kernel for Hopper takes from its own headers, CuTe's and
// CUTLASS's. The test empties those headers. The names are theirs, and each function only calls the emulator.
#pragma once

// These come first, because the emulator's macros would break them.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cutlass/numeric_types.h>

#include <cute/arch/mma_sm100_desc.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/numeric/integer_sequence.hpp>
#include <cute/numeric/math.hpp>

#include "sm90.cuh"

// Changes a descriptor or a transposition on its way to the emulator, which is the same as the emulator misreading it.
void misread(u64& a, u64& b, bool& transpose_b);

// Loading the kernel would otherwise need the C++ runtime's start files, for <iostream>.
extern "C" {
void* __dso_handle;
}

#undef CUTLASS_GLOBAL
#undef __shared__
#undef __align__
#undef __grid_constant__
#undef __launch_bounds__
#define CUTLASS_GLOBAL
#define __shared__
#define __align__(bytes)
#define __grid_constant__
#define __launch_bounds__(...)
#define __CUDA_ARCH__ 900
#define __cvta_generic_to_shared shared_address
#define __shfl_sync(mask, value, lane) emulator_shuffle_from(value, lane)
#define cudaGridDependencySynchronize await_inputs
#define DG_DEVICE_ASSERT(condition) ((condition) ? void() : trap())
// The kernel's `extern uint8_t smem_buffer[]` then declares the function below.
#define smem_buffer (*shared_array())

namespace deep_gemm {

inline uint8_t (*shared_array())[] { return static_cast<uint8_t (*)[]>(emulator_shared_memory()); }

namespace comm {
inline void cluster_sync_with_relaxed_arrive() { trap(); }
}  // namespace comm

namespace ptx {
inline u32 get_lane_idx() { return threadIdx.x % 32; }
inline void warpgroup_arrive() { wgmma_fence(); }
inline void warpgroup_commit_batch() { wgmma_commit(); }
inline void warpgroup_fence_operand(float&) {}
template <int PENDING>
void warpgroup_wait() {
  wgmma_wait<PENDING>();
}
void st_shared(float2*, float2);

// stmatrix is the inverse of ldmatrix. Lane l gives the address of row l%8 of matrix l/8.
template <class Pair>
struct SM90_U32x2_STSM_N {
  static void copy(Pair first, Pair second, void* row) {
    for (int matrix = 0; matrix < 2; matrix++) {
      const int address = emulator_shuffle_from(shared_address(row), 8 * matrix + get_lane_idx() / 4);
      reinterpret_cast<Pair*>(&shared_memory<char>() + address)[get_lane_idx() % 4] = matrix ? second : first;
    }
  }
};
}  // namespace ptx
}  // namespace deep_gemm

namespace cutlass::arch {

struct ClusterTransactionBarrier {
  u64 state;

  void init(int arrivals) { mbarrier_init(shared_address(this), arrivals); }
  void wait(u32 parity) { mbarrier_try_wait(shared_address(this), parity); }
  void arrive() { mbarrier_arrive(shared_address(this)); }
  void arrive(u32 block_in_cluster);
  void arrive_and_expect_tx(int bytes) {
    mbarrier_expect_tx(shared_address(this), bytes);
    arrive();
  }
};

struct NamedBarrier {
  static void sync(int threads, int barrier) { emulator_sync_named(barrier, threads); }
};

// fence.mbarrier_init is a narrower fence, which covers only mbarrier_init.
inline void fence_barrier_init() { fence_proxy_async(); }

template <int REGISTERS>
void warpgroup_reg_alloc() {
  setmaxnreg_inc<REGISTERS>();
}
template <int REGISTERS>
void warpgroup_reg_dealloc() {
  setmaxnreg_dec<REGISTERS>();
}

}  // namespace cutlass::arch

namespace cute {

// The kernel takes its maps by value. The emulator's arguments are too small for that, so the value is a pointer.
struct TmaDescriptor {
  const TensorMap* map;

  static const TensorMap* at(const void* descriptor) { return static_cast<const TmaDescriptor*>(descriptor)->map; }
};

inline bool elect_one_sync() { return threadIdx.x % 32 == __builtin_ctz(ballot(true)); }
inline u32 block_rank_in_cluster() { return 0; }
inline void prefetch_tma_descriptor(const TmaDescriptor*) {}
inline void tma_store_fence() { fence_proxy_async(); }
inline void tma_store_arrive() { emulator_commit_tma_stores(); }
template <int PENDING>
void tma_store_wait() {
  static_assert(PENDING == 0);
  emulator_await_tma_stores();
}

struct SM90_TMA_LOAD_2D {
  static void copy(const void* descriptor, uint64_t* barrier, u64, void* box, int column, int row) {
    tma_load_2d(shared_address(box), TmaDescriptor::at(descriptor), column, row, shared_address(barrier));
  }
};
struct SM90_TMA_STORE_2D {
  static void copy(const void* descriptor, void* box, int column, int row) {
    emulator_tma_store(shared_address(box), TmaDescriptor::at(descriptor), column, row);
  }
};

// The kernel names these, but does not use them with the test's settings.
struct UnusedCopy {
  static void copy(...) { trap(); }
};
using SM90_TMA_LOAD_3D = UnusedCopy;
using SM90_TMA_LOAD_4D = UnusedCopy;
using SM90_TMA_LOAD_5D = UnusedCopy;
using SM90_TMA_STORE_3D = UnusedCopy;
#define UNUSED_COPIES(rank)                             \
  using SM90_TMA_LOAD_MULTICAST_##rank##D = UnusedCopy; \
  using SM100_TMA_2SM_LOAD_##rank##D = UnusedCopy;      \
  using SM90_TMA_REDUCE_ADD_##rank##D = UnusedCopy;
UNUSED_COPIES(2) UNUSED_COPIES(3) UNUSED_COPIES(4) UNUSED_COPIES(5)

namespace TMA {
enum class CacheHintSm90 : u64 { EVICT_NORMAL };
using CacheHintSm100 = CacheHintSm90;
}  // namespace TMA

namespace SM90::GMMA {

enum class Major { K, MN };
enum class ScaleOut { Zero, One };

template <int N, Major A, Major B>
struct Multiply {
  // The accumulators are the elements of one array, and the last argument says whether to add to them.
  template <class... Rest>
  static void multiply(u64 a, u64 b, float& first_sum, Rest&&... rest) {
    static_assert(A == Major::K && sizeof...(rest) == N / 2);
    ScaleOut scale;
    const auto keep_scale = [&](auto& argument) {
      if constexpr (!__is_same(decltype(argument), float&)) scale = argument;
    };
    (keep_scale(rest), ...);
    bool transpose_b = B == Major::MN;
    misread(a, b, transpose_b);
    emulator_wgmma(&first_sum, N, nullptr, a, b, transpose_b, scale == ScaleOut::One);
  }
};
#undef fma
#define fma multiply

#define SHAPE(n)                                           \
  template <Major A, Major B>                              \
  using MMA_64x##n##x16_F32BF16BF16_SS = Multiply<n, A, B>; \
  struct MMA_64x##n##x32_F32E4M3E4M3_SS_TN {};             \
  struct MMA_64x##n##x8_F32TF32TF32_RS_TN {};
SHAPE(8) SHAPE(16) SHAPE(24) SHAPE(32) SHAPE(40) SHAPE(48) SHAPE(56) SHAPE(64) SHAPE(72) SHAPE(80) SHAPE(88) SHAPE(96)
SHAPE(104) SHAPE(112) SHAPE(120) SHAPE(128) SHAPE(136) SHAPE(144) SHAPE(152) SHAPE(160) SHAPE(168) SHAPE(176)
SHAPE(184) SHAPE(192) SHAPE(200) SHAPE(208) SHAPE(216) SHAPE(224) SHAPE(232) SHAPE(240) SHAPE(248) SHAPE(256)

}  // namespace SM90::GMMA
}  // namespace cute
