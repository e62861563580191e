// Part of rows.cu: the values of one row, and a block's share of them.
#pragma once
#include "reduce.cuh"
#include "step.cuh"

// A Value is one row of W columns. Reading a column loads it or computes it, in two steps. Only the second step should
// have a division or another branch, because the compiler moves no later load ahead of one.
template <int W, class Load, class Finish>
struct Value {
  static constexpr int WIDTH = W;
  Load load;
  Finish finish;
  DEVICE float operator()(int column) const { return finish(load(column)); }
};

struct Unchanged {
  DEVICE float operator()(float x) const { return x; }
};

template <int W, class Load, class Finish = Unchanged>
DEVICE Value<W, Load, Finish> value(Load load, Finish finish = {}) {
  return {load, finish};
}

// What the first step of a Value with two operands gives.
struct Operands {
  float first, second;
};

// Stands for an optional operand that an operation does not have.
struct Absent {
  static constexpr int WIDTH = 0;
  DEVICE float operator()(int) const { return 0; }
};

struct Columns {
  const float* data;
  DEVICE float operator()(int c) const { return data[c]; }
};

template <int W>
DEVICE auto in_memory(const float* columns) {
  return value<W>(Columns{columns});
}

template <int W>
DEVICE auto load_row(Rows<float> matrix) {
  return in_memory<W>(matrix[blockIdx.x]);
}

// A block's work: one of PARTS equal parts of the columns of every value. It never reads another part of a value that
// the same launch computes.
template <int N>
struct Work {
  static constexpr int PARTS = N;
  int part;
  // The rest is only for launches on every row. `index` is that of the row in its sequence.
  const Step* step;
  const Row* row;
  int index;

  DEVICE int first(int width) const { return PARTS > 1 ? part * (width / PARTS) : 0; }
};

template <int PARTS>
DEVICE Work<PARTS> on_every_row(int part, const Step* step) {
  return {part, step, step->row + blockIdx.x, index_of(step, step->row[blockIdx.x])};
}

template <int PARTS>
DEVICE Work<PARTS> on_output_rows(int part) {
  return {part, nullptr, nullptr, 0};
}

// Returns a weight as a Value. It also starts to fetch the weight, while earlier kernels still run.
template <int LENGTH, class W>
DEVICE auto load_weight(const W& work, const float* weight) {
  constexpr int LINE = 32;
  for (int i = (work.part * THREADS + threadIdx.x) * LINE; i < LENGTH; i += W::PARTS * THREADS * LINE)
    prefetch(weight + i);
  return in_memory<LENGTH>(weight);
}

// Calls put(column, number) for this thread's columns of a value. It loads several columns before it puts any, since
// a store would hold back the loads that follow it.
template <class W, class V, class Put>
DEVICE void each_column(const W& work, V v, Put put) {
  constexpr int COLUMNS = V::WIDTH / W::PARTS;
  constexpr int EACH = (COLUMNS + THREADS - 1) / THREADS;
  constexpr int BATCH = EACH <= 6 ? EACH : EACH % 6 ? 4 : 6;
  constexpr bool WHOLE_BATCHES = COLUMNS % (BATCH * THREADS) == 0;
  const int first = work.first(V::WIDTH);
#pragma unroll 1
  for (int base = threadIdx.x; base < COLUMNS; base += BATCH * THREADS) {
    decltype(v.load(0)) x[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (WHOLE_BATCHES || base + i * THREADS < COLUMNS) x[i] = v.load(first + base + i * THREADS);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (WHOLE_BATCHES || base + i * THREADS < COLUMNS) put(first + base + i * THREADS, v.finish(x[i]));
  }
}

// Rounds a value into consecutive numbers in global memory.
template <class W, class V, class T>
DEVICE void store_columns(const W& work, V v, T* to) {
  each_column(work, v, [=](int c, float x) { store(to[c], x); });
}

template <class W, class V, class T>
DEVICE void store_row(const W& work, V v, Rows<T> matrix) {
  store_columns(work, v, matrix[blockIdx.x]);
}

// Computes a value once into shared memory, for operations that read it more than once. Any matrix gets a copy.
template <class W, class V, class... T>
DEVICE auto keep_in_shared(const W& work, V v, float* part, Rows<T>... matrix) {
  const int first = work.first(V::WIDTH);
  each_column(work, v, [=](int c, float x) {
    part[c - first] = x;
    (store(matrix[blockIdx.x][c], x), ...);
  });
  __syncthreads();
  return value<V::WIDTH>([=](int c) { return part[c - first]; });
}

// Like keep_in_shared, for a value that is too wide for shared memory.
template <class W, class V>
DEVICE auto keep_in_global(const W& work, V v, Rows<float> matrix) {
  store_row(work, v, matrix);
  __syncthreads();
  return load_row<V::WIDTH>(matrix);
}
