// Replaces the kernels' ptx.cuh and CUDA's built-ins, so that g++ can compile the kernels.
#pragma once
#include "kernel.h"
#include "types.cuh"

#define DEVICE inline
#define INLINED __attribute__((always_inline)) inline
#define UNCHECKED __attribute__((no_sanitize("thread")))
#define threadIdx emulator_index(0)
#define blockIdx emulator_index(1)
#define gridDim emulator_index(2)
#define __syncthreads() emulator_sync_block(__LINE__)
#define __syncthreads_or(vote) emulator_sync_block_or(__LINE__, vote)
#define fence_device emulator_fence
#define atomicInc emulator_increment
#define store_release emulator_store_release
#define load_acquire emulator_load_acquire
#define back_off emulator_back_off
#define trap emulator_trap
#define ballot emulator_ballot
#define __popc __builtin_popcount
#define __syncwarp emulator_sync_warp
#define release_next() void()
#define await_inputs emulator_await_inputs
#define prefetch(address) void(address)
#define shuffle_from emulator_shuffle_from
#define commit_copies emulator_commit_copies
#define load_matrices(m, row) set_registers(m, emulator_load_matrices(&shared_memory<char>() + u32(row), false))
#define load_matrices_transposed(m, row) \
  set_registers(m, emulator_load_matrices(&shared_memory<char>() + u32(row), true))
#define __float_as_uint(v) __builtin_bit_cast(u32, float(v))
#define __uint_as_float(v) __builtin_bit_cast(float, u32(v))
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define sqrtf __builtin_sqrtf
#define frexp __builtin_frexp
#define fast_exp2 __builtin_exp2f

#define KERNEL(name, threads, Shared)              \
  extern "C" {                                     \
  int launch_shape[2] = {threads, sizeof(Shared)}; \
  }                                                \
  void kernel_##name

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return b > a ? b : a;
}
template <class Shared>
Shared& shared_memory() {
  return *static_cast<Shared*>(emulator_shared_memory());
}
template <int PENDING>
void await_copies() {
  emulator_await_copies(PENDING);
}
inline u32 shared_address(const void* p) { return static_cast<const char*>(p) - &shared_memory<char>(); }
inline void copy_async_or_zero(bool wanted, u32 shared, const void* global) {
  emulator_copy_async(&shared_memory<char>() + shared, global, 16, wanted);
}
inline void copy_async_if(bool wanted, u32 shared, const void* global) {
  wanted ? copy_async_or_zero(true, shared, global) : void();
}
inline void copy_word_async_if(bool wanted, u32 shared, const void* global) {
  if (wanted) emulator_copy_async(&shared_memory<char>() + shared, global, 4, true);
}
template <class T>
INLINED void set_registers(T (&to)[4], Words from) {
  to[0] = __builtin_bit_cast(T, from[0]);
  to[1] = __builtin_bit_cast(T, from[1]);
  to[2] = __builtin_bit_cast(T, from[2]);
  to[3] = __builtin_bit_cast(T, from[3]);
}
template <class Operand>
INLINED void mma(Operand, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Words sums = {__float_as_uint(c[0]), __float_as_uint(c[1]), __float_as_uint(c[2]), __float_as_uint(c[3])};
  set_registers(c, emulator_mma(sums, Words{a[0], a[1], a[2], a[3]}, b0, b1, __is_same(Operand, f16)));
}
inline int atomicAdd(int* p, int v) { return emulator_atomic(p, v, true); }
inline int atomicExch(int* p, int v) { return emulator_atomic(p, v, false); }
inline u32 pack_bf16(float low, float high) { return round_bf16(low) | round_bf16(high) << 16; }
inline u32 fma_bf16(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return fmaf(widen_half(a >> shift, false), widen_half(b >> shift, false), widen_half(c >> shift, false));
  };
  return pack_bf16(half(0), half(16));
}
inline u32 sign_extend_bytes(u32 bytes) {
  return u16(static_cast<signed char>(bytes)) | u32(static_cast<signed char>(bytes >> 8)) << 16;
}
inline u32 repeat_half(u32 pair, bool high) { return u16(pair >> 16 * high) * 0x10001u; }
inline u16 round_f16(float v) { return __builtin_bit_cast(u16, _Float16(v)); }
inline float widen_f16(u16 bits) { return widen_half(bits, true); }

template <class T>
T shuffle_xor(T v, int lanes) {
  if constexpr (sizeof v == 8) {
    const Words other = emulator_shuffle(__builtin_bit_cast(u64, v), lanes);
    return __builtin_bit_cast(T, u64(other[1]) << 32 | other[0]);
  } else {
    return __builtin_bit_cast(T, emulator_shuffle(__builtin_bit_cast(u32, v), lanes)[0]);
  }
}

inline u32 warp_min(u32 v) {
  for (int half = 16; half > 0; half /= 2) v = min(v, shuffle_xor(v, half));
  return v;
}
inline int warp_sum(int v) {
  for (int half = 16; half > 0; half /= 2) v += shuffle_xor(v, half);
  return v;
}

// The compiler appends EMULATE to a kernel's source. It gives the emulator one way to call any kernel.
template <class... Args, int... I>
UNCHECKED void call_with(void (*kernel)(Args...), const Argument* args, Indexes<I...>) {
  kernel(*reinterpret_cast<const Args*>(args[I].bytes)...);
}
template <class... Args>
constexpr int count_arguments(void (*)(Args...)) {
  return sizeof...(Args);
}
template <int N>
using FirstIndexes = Indexes<__integer_pack(N)...>;

#define EMULATE(name)                                                     \
  extern "C" const int name##_arguments = count_arguments(kernel_##name); \
  extern "C" void name##_run(const Argument* args) { call_with(kernel_##name, args, FirstIndexes<name##_arguments>()); }
