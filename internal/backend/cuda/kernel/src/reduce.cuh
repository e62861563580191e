// Reductions whose result every thread receives. They fold the upper half onto the lower half, as arith.Lanes does, so
// a sum over the first 16 threads has the CPU's bits.
#pragma once
#include "ptx.cuh"

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Min {
  DEVICE u64 operator()(u64 a, u64 b) const { return a < b ? a : b; }
};
struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }  // ignores NaN
};

// Reduces each run of RUN neighbouring lanes.
template <int RUN = 32, class T, class Op>
DEVICE T warp_reduce(T v, Op op) {
#pragma unroll
  for (int half = RUN / 2; half > 0; half /= 2) v = op(v, shuffle_xor(v, half));
  return v;
}

// Integers have instructions of their own for a whole warp.
template <>
DEVICE int warp_reduce<32>(int v, Sum) {
  return warp_sum(v);
}

template <>
DEVICE u64 warp_reduce<32>(u64 v, Min) {
  const u32 high = warp_min(u32(v >> 32));
  return u64(high) << 32 | warp_min(v >> 32 == high ? u32(v) : ~0u);
}

// A reduction over a block of SIZE threads, which is a power of two. It must lie in shared memory.
template <int SIZE>
struct Block {
  static constexpr int CELLS = SIZE / 32;
  u64 cells[CELLS];

  template <class T, class Op>
  DEVICE T reduce(T v, Op op) {
    v = warp_reduce(v, op);
    if (CELLS == 1) return v;
    T* each = reinterpret_cast<T*>(cells);
    __syncthreads();
    if (threadIdx.x % 32 == 0) each[threadIdx.x / 32] = v;
    __syncthreads();
    return warp_reduce<CELLS>(each[threadIdx.x % CELLS], op);
  }

  // Returns the sum of the integers of all earlier threads.
  template <class T>
  DEVICE T exclusive_sum(T v) {
    T ahead = 0;
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const T other = shuffle_xor(v, lanes);
      if (threadIdx.x & lanes) ahead += other;
      v += other;
    }
    if (CELLS == 1) return ahead;
    T* each = reinterpret_cast<T*>(cells);
    __syncthreads();
    if (threadIdx.x % 32 == 0) each[threadIdx.x / 32] = v;
    __syncthreads();
    const int warp = threadIdx.x % CELLS;
    return ahead + warp_reduce<CELLS>(warp < threadIdx.x / 32 ? each[warp] : 0, Sum());
  }
};
