// Part of rows.cu: the operations of vision towers, and those that take their results.
#pragma once
#include "rows_value.cuh"

DEVICE float exact_gelu(float x) {
  const float t = 1 / fmaf(fabsf(x), TAIL_STEP, 1), series[] = {TAIL_SERIES};
  float sum = 0;
#pragma unroll
  for (float c : series) sum = fmaf(sum, t, c);
  const float tail = exact_exp(x * x * -0.5f) * (sum * t);
  return x * (x > 0 ? 1 - tail : tail);
}

template <bool TANH, class X>
DEVICE auto gelu(X x) {
  return value<X::WIDTH>([=](int c) { return TANH ? tanh_gelu(x(c)) : exact_gelu(x(c)); });
}

// The table is a square of SIDE by SIDE embeddings.
template <int SIDE, class W, class X>
DEVICE auto add_pos_embed(const W& work, X in, const float* table) {
  const ImageSpan image = *work.row->image;
  const auto exact = [&](int axis, int size) {
    return float(position_of(*work.row, work.index, axis) * (SIDE - 1)) / float(max(size * image.side - 1, 1));
  };
  const float y = exact(1, image.height);
  const float x = exact(2, image.width);
  const float down = y - int(y);
  const float across = x - int(x);
  return value<X::WIDTH>([=](int c) {
    const auto line = [&](int row) {
      const float* entries = table + i64(row) * SIDE * X::WIDTH + c;
      return fmaf(entries[min(int(x) + 1, SIDE - 1) * X::WIDTH], across, entries[int(x) * X::WIDTH] * (1 - across));
    };
    return in(c) + fmaf(line(min(int(y) + 1, SIDE - 1)), down, line(int(y)) * (1 - down));
  });
}

template <int WIDTH, class W>
DEVICE auto patch_input(const W& work) {
  return in_memory<WIDTH>(work.row->embedding[0]);
}

template <class W, class X>
DEVICE void embedding_output(const W& work, X x) {
  store_columns(work, x, work.row->embedding[0]);
}

// `saved` has the hidden states that patches keep between segments.
template <class W, class X>
DEVICE void save_hidden(const W& work, X x, float* saved) {
  store_columns(work, x, saved + i64(work.index) * X::WIDTH);
}

template <int WIDTH, class W>
DEVICE auto load_hidden(const W& work, const float* saved) {
  return in_memory<WIDTH>(saved + i64(work.index) * WIDTH);
}

// A row of text adds -0, which changes no number, not even the sign of a zero.
template <int FIRST, class W, class X>
DEVICE auto add_image_features(const W& work, X x) {
  const float* embedding = work.row->embedding[0];
  return value<X::WIDTH>([=](int c) { return x(c) + (embedding ? embedding[FIRST + c] : -0.0f); });
}
