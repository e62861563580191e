// The instructions that only Hopper runs, under their names in PTX. A kernel that includes this file is compiled for
// sm_90a. As with ptx.cuh, the emulator replaces this file, so each function is one instruction with no logic.
//
// Barriers and tiles are given by their shared_address.
#pragma once
#include "host.cuh"
#include "ptx.cuh"
#include "wgmma.cuh"

// An mbarrier's phase completes once it has had all its arrivals, and all the bytes that it was told to expect.
DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_expect_tx(u32 barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Makes the current phase also wait for this thread's copy_async calls so far. It does not count as an arrival.
DEVICE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Reports whether the last phase of the given parity is complete. It sleeps for a short time before it gives up.
DEVICE bool mbarrier_try_wait(u32 barrier, u32 parity) {
  u32 complete;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(complete)
               : "r"(barrier), "r"(parity)
               : "memory");
  return complete;
}

// TMA and wgmma access shared memory through the async proxy. They see an ordinary store, a copy_async or an
// mbarrier_init only if this fence comes between the two.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A block must call this before it uses a tensor map that the host copied to global memory.
DEVICE void acquire_tensor_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// TMA: starts copying the map's box at a column and a row into shared memory. Its bytes count towards the barrier's
// phase, even those that lie outside the matrix and so become zeros.
DEVICE void tma_load_2d(u32 shared, const TensorMap* map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          shared),
      "l"(map), "r"(barrier), "r"(column), "r"(row)
      : "memory");
}

// These move registers between warpgroups. All the threads of a warpgroup call one of them.
template <int REGISTERS>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Must come between any other access to registers and a wgmma that uses them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but this warp's last PENDING commits.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's accesses across this point. It is not an instruction.
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Returns lane 0's value. The compiler then knows that it is the same in every lane.
DEVICE int warp_uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

// Ends the kernel with an illegal address. It stands in for trap, with which the assembler gives up using the registers
// that setmaxnreg_inc provides.
DEVICE void store_to_null() { asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull)); }
