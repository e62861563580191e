// Part of rows.cu: the operations that compute each column by itself. Each has the name of its type in package graph.
#pragma once
#include "rope.cuh"
#include "rows_value.cuh"
#include "weighted_sum.cuh"

template <class A, class B>
DEVICE auto add(A a, B b) {
  return value<A::WIDTH>([=](int c) { return a(c) + b(c); });
}

template <class X>
DEVICE auto scale(X x, float factor) {
  return value<X::WIDTH>([=](int c) { return x(c) * factor; });
}

template <bool HAS_ALPHA, class Gate, class Up>
DEVICE auto swiglu(Gate gate, Up up, float limit, float alpha) {
  if (!HAS_ALPHA) alpha = 0;  // a constant, so that the compiler leaves out the other variant
  return value<Gate::WIDTH>([=](int c) { return Operands{gate(c), up(c)}; },
                            [=](Operands x) { return silu_and_mul(x.first, x.second, limit, alpha); });
}

template <class Gate, class Up>
DEVICE auto geglu(Gate gate, Up up) {
  return value<Gate::WIDTH>([=](int c) { return Operands{gate(c), up(c)}; },
                            [=](Operands x) { return tanh_gelu(x.first) * x.second; });
}

template <class X>
DEVICE auto soft_cap(X x, float cap) {
  return value<X::WIDTH>([=](int c) { return x(c); }, [=](float in) { return sigmoid(in, 2 / cap, 2 * cap) - cap; });
}

template <class X, class Factor>
DEVICE auto learned_scale(X x, Factor factor) {
  return scale(x, factor(0));
}

template <class X, class By>
DEVICE auto sigmoid_gate(X x, By by, float in_scale, float out_scale) {
  return value<X::WIDTH>([=](int c) { return Operands{x(c), By::WIDTH ? by(c) : 1}; },
                         [=](Operands in) { return sigmoid(in.first, in_scale, out_scale) * in.second; });
}

template <int WIDTH, int GROUP_SIZE, int FIRST_WEIGHT, class X, class Weights, class Addend>
DEVICE auto weighted_sum(X x, Weights weights, Addend addend, float factor) {
  constexpr int TERMS = X::WIDTH / GROUP_SIZE;
  return value<WIDTH>([=](int c) {
    const auto term = [&](int j) { return x(j * GROUP_SIZE + c % GROUP_SIZE); };
    const auto weight = [&](int j) {
      return Weights::WIDTH ? weights(FIRST_WEIGHT + c / GROUP_SIZE * TERMS + j) : factor;
    };
    return add_weighted(addend(c), TERMS, term, weight);
  });
}

template <int COLUMN, class X, class Squares, class Weight>
DEVICE auto divide_by_rms(X x, Squares squares, Weight weight, float eps) {
  const float factor = inverse_rms(squares(COLUMN), 1, eps);
  return value<X::WIDTH>([=](int c) { return x(c) * factor * weight(c); });
}

template <int WIDTH, class X>
DEVICE auto expand_vocab(X x, const int* columns) {
  return value<WIDTH>([=](int c) { return columns[c] < 0 ? NEG_INF : x(columns[c]); });
}

template <int HEADS, class A, class B>
DEVICE auto concat(A a, B b) {
  constexpr int A_DIM = A::WIDTH / HEADS;
  constexpr int B_DIM = B::WIDTH / HEADS;
  return value<A::WIDTH + B::WIDTH>([=](int c) {
    const int head = c / (A_DIM + B_DIM);
    const int d = c % (A_DIM + B_DIM);
    return d < A_DIM ? a(head * A_DIM + d) : b(head * B_DIM + d - A_DIM);
  });
}

// Extends each head with zeros, to DIM columns.
template <int HEADS, int DIM, class X>
DEVICE auto pad_heads(X x) {
  constexpr int HEAD_DIM = X::WIDTH / HEADS;
  return value<HEADS * DIM>([=](int c) { return c % DIM < HEAD_DIM ? x(c / DIM * HEAD_DIM + c % DIM) : 0; });
}

template <int HEAD_DIM, int PAIRS, bool INTERLEAVED, class X>
DEVICE auto rotary(X x, Rows<float> angles) {
  return value<X::WIDTH>([=](int c) {
    const auto head = [&](int d) { return x(c - c % HEAD_DIM + d); };
    return rotated<PAIRS, INTERLEAVED>(head, c % HEAD_DIM, angles[blockIdx.x]);
  });
}

template <class X, class LogRate, class Bias>
DEVICE auto delta_gate(X x, LogRate log_rate, Bias bias, float floor) {
  return value<X::WIDTH>([=](int c) {
    const float logit = x(c) + bias(c);
    const float rate = exact_exp(log_rate(c / (X::WIDTH / LogRate::WIDTH)));
    return exact_exp(floor != 0 ? sigmoid(logit, rate, floor) : -(rate * softplus(logit)));
  });
}

template <int WIDTH>
DEVICE auto gather_output_rows(Rows<float> matrix, const Output* outputs) {
  return in_memory<WIDTH>(matrix[outputs[blockIdx.x].row]);
}

template <int WIDTH, class W>
DEVICE auto position_lookup(const W& work, const float* table) {
  return in_memory<WIDTH>(table + i64(work.index) * WIDTH);
}

// A block starts at the sequence's first token that is not yet computed, so a row's offset is its place in the block.
template <int WIDTH, int GROUP_SIZE, int FIRST_DELTA, class W, class Deltas, class Base>
DEVICE auto block_conv(const W& work, Rows<float> in, Deltas deltas, Base base) {
  const int before = work.row->offset;
  return value<WIDTH>([=](int c) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < Base::WIDTH / WIDTH; tap++) {
      const float weight = base(tap * WIDTH + c) + deltas(FIRST_DELTA + (tap * WIDTH + c) / GROUP_SIZE);
      const float x = in[blockIdx.x - min(tap, before)][c];
      sum = tap <= before ? fmaf(weight, x, sum) : sum;
    }
    return sum;
  });
}
