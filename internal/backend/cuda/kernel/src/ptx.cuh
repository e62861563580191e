// Everything that only a GPU can run. The emulator replaces this file and no other, so each function here is one
// instruction with no logic. NVRTC has no standard headers.
#pragma once
#include "types.cuh"

#define DEVICE __device__ __forceinline__

// Opens a kernel's definition, and tells the host its block size and its shared memory.
#define KERNEL(name, threads, Shared)                              \
  extern "C" {                                                     \
  __device__ int launch_shape[2] = {threads, int(sizeof(Shared))}; \
  }                                                                \
  extern "C" __global__ void __launch_bounds__(threads, 1) name

template <class Shared>
DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// Programmatic dependent launch. From sm_90 on, a kernel starts while earlier kernels still run, which hides its launch
// and its first loads. Until await_inputs returns, the kernel must write no global memory, and read only what no kernel
// of its CUDA graph writes. At least one thread must call await_inputs, or later kernels would not wait for the earlier
// ones either. A second call returns at once.
//
// No pointer is __restrict__, since that would let the compiler move loads above the wait.
DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Orders this thread's earlier and later accesses to memory, as every thread of the GPU sees them.
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// These pass a flag between GPUs. A thread that loads the stored value then sees what preceded the store.
DEVICE void store_release(u32* flag, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// A loop that waits for another GPU calls this after each failed poll.
DEVICE void back_off() { __nanosleep(20); }

// Ends the kernel with an error, which the host sees.
DEVICE void trap() { __trap(); }

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// The instructions below take a shared-memory address in this form, and can add a constant to it for free.
DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// Starts copying 16 bytes into shared memory, if wanted. A branch would cost more than the copy.
DEVICE void copy_async_if(bool wanted, u32 shared, const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(shared),
      "l"(global), "r"(int(wanted))
      : "memory");
}

// Like copy_async_if, but writes zeros if the bytes are not wanted.
DEVICE void copy_async_or_zero(bool wanted, u32 shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
}

// Like copy_async_if, for four bytes.
DEVICE void copy_word_async_if(bool wanted, u32 shared, const void* global) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(shared),
               "l"(global), "r"(int(wanted))
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last PENDING commits.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ldmatrix: loads four 8x8 matrices. Lane l gives the address of row l%8 of matrix l/8. From each matrix it receives
// columns 2*(l%4) and 2*(l%4)+1 of row l/4.
DEVICE void load_matrices(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

// c[16x8] += a[16x16] * b[8x16]^T on the tensor cores. Each register is one 8x8 matrix, laid out as
// load_matrices gives it: a[1] is below a[0] and a[2] beside it; c[0], c[1] lie above c[2], c[3].
#define MMA(type)                                                                 \
  DEVICE void mma(type, float (&c)[4], const u32(&a)[4], u32 b0, u32 b1) {        \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type         \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
MMA(bf16)
MMA(f16)

// Rounds two numbers to BF16, the first into the low half.
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c on pairs of BF16, subnormal ones included.
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// Extends each of the two low bytes to 16 bits, with copies of its sign.
DEVICE u32 sign_extend_bytes(u32 bytes) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pair) : "r"(bytes));
  return pair;
}

// Returns one half of a pair in both halves. This is free if fma_bf16 takes the result.
DEVICE u32 repeat_half(u32 pair, bool high) {
  u32 twice;
  if (high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(twice) : "r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(twice) : "r"(pair));
  return twice;
}

DEVICE u16 round_f16(float v) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
  return bits;
}

DEVICE float widen_f16(u16 bits) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
  return v;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Returns a mask of the lanes whose vote is true.
DEVICE u32 ballot(bool vote) { return __ballot_sync(0xffffffff, vote); }

DEVICE u32 warp_min(u32 v) { return __reduce_min_sync(0xffffffff, v); }
DEVICE int warp_sum(int v) { return __reduce_add_sync(0xffffffff, v); }

// Returns the value that a lane has.
DEVICE u32 shuffle_from(u32 v, int lane) { return __shfl_sync(0xffffffff, v, lane); }

template <class T>
DEVICE T shuffle_xor(T v, int lanes) {
  return __shfl_xor_sync(0xffffffff, v, lanes);
}
