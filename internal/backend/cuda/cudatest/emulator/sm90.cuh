// Replaces the kernels' sm90.cuh and wgmma.cuh.
#pragma once
#include "host.cuh"
#include "ptx.cuh"

#ifndef TARGET_SM_90A
#error "Hopper's instructions need the target sm_90a"
#endif

// The emulator checks the shared memory of a kernel that has this symbol by happens-before.
extern "C" const bool uses_sm90 = true;

// An error in a function of pipeline.cuh then also names the kernel's own line.
#undef DEVICE
#define DEVICE INLINED

#define mbarrier_init emulator_mbarrier_init
#define mbarrier_arrive emulator_mbarrier_arrive
#define mbarrier_expect_tx emulator_mbarrier_expect_tx
#define mbarrier_try_wait emulator_mbarrier_try_wait
#define cp_async_mbarrier_arrive emulator_cp_async_mbarrier_arrive
#define fence_proxy_async emulator_fence_proxy_async
#define acquire_tensor_map emulator_acquire_tensor_map
#define tma_load_2d emulator_tma_load
#define wgmma_fence emulator_wgmma_fence
#define wgmma_commit emulator_wgmma_commit
#define store_to_null emulator_trap
#define warp_uniform(value) emulator_shuffle_from(value, 0)

template <int REGISTERS>
INLINED void setmaxnreg_dec() {
  emulator_setmaxnreg(REGISTERS, false);
}
template <int REGISTERS>
INLINED void setmaxnreg_inc() {
  emulator_setmaxnreg(REGISTERS, true);
}
template <int PENDING>
INLINED void wgmma_wait() {
  emulator_wgmma_wait(PENDING);
}
template <bool TRANSPOSE_B = false, int COUNT>
INLINED void wgmma(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  static_assert(COUNT % 4 == 0 && COUNT <= 128);
  emulator_wgmma(d, 2 * COUNT, nullptr, a, b, TRANSPOSE_B, accumulate);
}
template <bool TRANSPOSE_B = false, int COUNT>
INLINED void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(COUNT % 4 == 0 && COUNT <= 128);
  emulator_wgmma(d, 2 * COUNT, a, 0, b, TRANSPOSE_B, accumulate);
}
INLINED void pin_register(float&) {}
INLINED void pin_register(u32&) {}
