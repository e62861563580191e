// Part of rows.cu: the operations that reduce many columns to a few numbers. Each leaves those numbers in scratch,
// which is shared memory, and returns a Value that reads them.
#pragma once
#include "last_block.cuh"
#include "moe_sort.cuh"
#include "rows_value.cuh"

// RMSNorm or, with a bias, LayerNorm. The scratch has two numbers for each group of the block's part.
template <int GROUP_SIZE, class W, class X, class Weight, class Bias>
DEVICE auto norm(const W& work, Block<THREADS>& block, float* scratch, X x, Weight weight, Bias bias, float scale,
                 float eps) {
  constexpr int GROUPS = X::WIDTH / W::PARTS / GROUP_SIZE;
  // The threads that sum a group decide its bits, so their number must not depend on what else the kernel does.
  constexpr int LANES = EXACT || GROUP_SIZE <= 512 ? 16 : GROUP_SIZE <= 1024 ? 256 : 512;
  static_assert(LANES <= THREADS);
  constexpr int TEAM = LANES > 16 ? THREADS : 16;  // its threads beyond LANES add zeros
  constexpr bool CENTERED = Bias::WIDTH > 0;
  const int first = work.first(X::WIDTH);
  const int lane = threadIdx.x % TEAM;
  const auto total = [&](float part) { return LANES > 16 ? block.reduce(part, Sum()) : warp_reduce<16>(part, Sum()); };
#pragma unroll 1
  for (int base = 0; base < GROUPS; base += THREADS / TEAM) {
    const int group = base + threadIdx.x / TEAM;
    const int at = first + group * GROUP_SIZE;
    const int size = group < GROUPS && lane < LANES ? GROUP_SIZE : 0;
    float mean = 0;
    if (CENTERED) {
      float sum = 0;
#pragma unroll 8
      for (int c = lane; c < size; c += LANES) sum += x(at + c);
      mean = total(sum) / GROUP_SIZE;
    }
    float squares = 0;
#pragma unroll 16
    for (int c = lane; c < size; c += LANES) {
      const float centered = x(at + c) - mean;
      squares = fmaf(centered, centered, squares);
    }
    const float factor = inverse_rms(total(squares), GROUP_SIZE, eps);
    if (lane == 0 && group < GROUPS) {
      scratch[2 * group] = factor;
      scratch[2 * group + 1] = mean;
    }
  }
  __syncthreads();
  return value<X::WIDTH>([=](int c) {
    const float* moments = scratch + (GROUPS > 1 ? 2 * ((c - first) / GROUP_SIZE) : 0);
    const float gain = Weight::WIDTH ? weight(Weight::WIDTH == X::WIDTH ? c : c % GROUP_SIZE) : scale;
    return CENTERED ? (x(c) - moments[1]) * moments[0] * gain + bias(c % GROUP_SIZE) : x(c) * moments[0] * gain;
  });
}

// The whole block calls this, and thread 0 gets the result. As in norm, a fixed number of threads sum the row.
template <class X>
DEVICE float mean_square(Block<THREADS>& block, X x) {
  constexpr int LANES = EXACT || X::WIDTH <= 512 ? 16 : 256;
  static_assert(LANES <= THREADS);
  float squares = 0;
#pragma unroll 8
  for (int c = threadIdx.x < LANES ? threadIdx.x : X::WIDTH; c < X::WIDTH; c += LANES) {
    const float number = x(c);
    squares = fmaf(number, number, squares);
  }
  return (LANES > 16 ? block.reduce(squares, Sum()) : warp_reduce<16>(squares, Sum())) / X::WIDTH;
}

template <class A, class B>
DEVICE auto mean_squares(Block<THREADS>& block, float* out, A a, B b, float factor) {
  const float of_a = mean_square(block, a);
  const float of_b = mean_square(block, b);
  if (threadIdx.x == 0) {
    out[0] = of_a * factor;
    out[1] = of_b * factor;
  }
  __syncthreads();
  return in_memory<2>(out);
}

// Returns a bit for each of the TOP_K best groups of experts, as graph.ExpertGroups defines them. A whole warp calls
// it, and each group has a run of neighbouring lanes.
template <int GROUPS, int TOP_K, int SIZE, class Score>
DEVICE u32 best_groups(int lane, Score biased_score) {
  constexpr int RUN = GROUPS <= 4 ? 8 : GROUPS <= 8 ? 4 : GROUPS <= 16 ? 2 : 1;
  const int group = lane / RUN;
  float first = NEG_INF, second = NEG_INF;
  const auto consider = [&](float score) {
    if (score > second) {
      second = score < first ? score : first;
      first = fmaxf(first, score);
    }
  };
  for (int c = lane % RUN; group < GROUPS && c < SIZE; c += RUN) consider(biased_score(group * SIZE + c));
#pragma unroll
  for (int half = RUN / 2; half > 0; half /= 2) {
    const float other_first = shuffle_xor(first, half);
    const float other_second = shuffle_xor(second, half);
    consider(other_first);
    consider(other_second);
  }
  // A run beyond the last group has the worst score and a higher number, so it beats no group.
  const u64 key = u64(descending_key(first + second)) << 32 | group;
  int better = 0;
#pragma unroll
  for (int distance = RUN; distance < 32; distance += RUN) better += shuffle_xor(key, distance) < key;
  return warp_reduce(better < TOP_K && lane % RUN == 0 ? 1u << group : 0u, Sum());
}

// Returns where a router reports the row's experts: at column FIRST of the WIDTH that a row has.
template <int WIDTH, int FIRST, class W>
DEVICE u16* reported_experts(const W& work) {
  return work.step->experts ? work.step->experts + i64(blockIdx.x) * WIDTH + FIRST : nullptr;
}

// The MoE router. This rank holds the LOCAL_EXPERTS experts from first_expert on. GROUPS is zero if the experts have no
// groups. `reported` is null unless the experts are reported.
//
// One warp does the work. For each selection, every lane finds the best of its own columns that are still unselected.
template <int TOP_K, int LOCAL_EXPERTS, bool SOFTMAX, bool NORMALIZE, int GROUPS, int TOP_K_GROUPS, class X, class Bias,
          class ExpertScales>
DEVICE auto topk_router(float* out, X x, Bias bias, int first_expert, float scale, ExpertScales expert_scales,
                        u16* reported) {
  const int lane = threadIdx.x;
  if (lane < 32) {
    constexpr int EACH = (X::WIDTH + 31) / 32;
    constexpr int GROUP_SIZE = X::WIDTH / (GROUPS ? GROUPS : 1);
    const auto biased_score = [&](int c) { return Bias::WIDTH ? x(c) + bias(c) : x(c); };
    u32 open_groups = 1;
    if constexpr (GROUPS > 0) open_groups = best_groups<GROUPS, TOP_K_GROUPS, GROUP_SIZE>(lane, biased_score);
    constexpr u32 TAKEN = ~0u, CLOSED = TAKEN - 1;  // both are worse than the key of any score
    u32 keys[EACH];
#pragma unroll
    for (int n = 0; n < EACH; n++) {
      const int c = min(32 * n + lane, X::WIDTH - 1);
      keys[n] = descending_key(biased_score(c));
      if (GROUPS > 0 && !(open_groups >> (c / GROUP_SIZE) & 1)) keys[n] = CLOSED;
      if (32 * n + lane >= X::WIDTH) keys[n] = TAKEN;
    }
#pragma unroll 1
    for (int i = 0; i < TOP_K; i++) {
      u32 best = TAKEN, expert = ~0u;
#pragma unroll
      for (int n = 0; n < EACH; n++) best = min(best, keys[n]);
      best = warp_min(best);
#pragma unroll
      for (int n = 0; n < EACH; n++) expert = min(expert, keys[n] == best ? u32(32 * n + lane) : ~0u);
      expert = warp_min(expert);
#pragma unroll
      for (int n = 0; n < EACH; n++) keys[n] = 32 * n + lane == expert ? TAKEN : keys[n];
      if (lane == 0) out[TOP_K + i] = expert;
    }
    __syncwarp();
    const float max_score = x(int(out[TOP_K]));
    for (int i = lane; i < TOP_K; i += 32) {
      const float score = x(int(out[TOP_K + i]));
      out[i] = SOFTMAX ? exact_exp(score - max_score) : score;
    }
    __syncwarp();
    float total = 1e-20f;
    for (int i = 0; i < TOP_K; i++) total += out[i];
    __syncwarp();
    if (!NORMALIZE) {
      float sum = 0;
      for (int c = lane % 16; SOFTMAX && c < X::WIDTH; c += 16) sum += exact_exp(x(c) - max_score);
      total = SOFTMAX ? warp_reduce<16>(sum, Sum()) : 1;
    }
    for (int i = lane; i < TOP_K; i += 32) {
      const int expert = int(out[TOP_K + i]) - first_expert;
      if (reported) reported[i] = u16(first_expert + expert);
      const bool local = expert >= 0 && expert < LOCAL_EXPERTS;
      const float expert_scale = ExpertScales::WIDTH ? expert_scales(first_expert + expert) : 1;
      out[i] = local ? out[i] / total * scale * expert_scale : 0;
      out[TOP_K + i] = local ? expert : -1;
    }
  }
  __syncthreads();
  return in_memory<2 * TOP_K>(out);
}

// graph.HyperConnSinkhorn, for N streams. One warp normalises the matrix's rows and columns in turn. Each lane divides
// its own elements, because divisions in one thread do not overlap.
template <int N, int ROUNDS, class X, class Scale, class Base>
DEVICE auto sinkhorn(float* out, X x, Scale scale, Base base, float eps) {
  constexpr int EACH = (N * N + 31) / 32;
  const int line = threadIdx.x;
  float* matrix = out + 2 * N;
  const auto logit = [&](int part, int i) { return fmaf(x(part * N + i), scale(part), base(part * N + i)); };
  const auto normalize = [&](int line_stride, int stride, float sum_eps, float addend) {
    float normalized[EACH];
    __syncwarp();
#pragma unroll
    for (int n = 0; n < EACH; n++) {
      const int own = min(32 * n + int(threadIdx.x), N * N - 1);
      const float* elements = matrix + own / line_stride % N * line_stride;
      float sum = 0;
      for (int i = 0; i < N; i++) sum += elements[i * stride];
      normalized[n] = matrix[own] / (sum + sum_eps) + addend;
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < EACH; n++)
      if (32 * n + threadIdx.x < N * N) matrix[32 * n + threadIdx.x] = normalized[n];
  };
  if (line < N) {
    out[line] = sigmoid(logit(0, line), 1, 1) + eps;
    out[N + line] = sigmoid(logit(1, line), 1, 2);
    float max_logit = NEG_INF;
    for (int j = 0; j < N; j++) max_logit = fmaxf(max_logit, logit(2, line * N + j));
    for (int j = 0; j < N; j++) matrix[j * N + line] = exact_exp(logit(2, line * N + j) - max_logit);
  }
#pragma unroll 1
  for (int round = 0; round < ROUNDS && line < 32; round++) {
    normalize(1, N, round ? eps : 0, round ? 0 : eps);
    normalize(N, 1, eps, 0);
  }
  __syncthreads();
  return in_memory<X::WIDTH>(out);
}

// graph.NGramGate. Sixteen lanes compute each column of the output.
template <int WIDTH, class A, class B>
DEVICE auto ngram_gate(float* out, A a, B b) {
  constexpr int SIZE = A::WIDTH / WIDTH;
  for (int base = 0; base < WIDTH; base += THREADS / 16) {
    const int i = base + threadIdx.x / 16;
    float sum = 0;
#pragma unroll 8
    for (int c = threadIdx.x % 16; c < (i < WIDTH ? SIZE : 0); c += 16)
      sum = fmaf(a(i * SIZE + c), b(i * SIZE + c), sum);
    float x = warp_reduce<16>(sum, Sum()) / sqrtf(float(SIZE));
    if (x > 0 || x < 0) x = (x < 0 ? -1 : 1) * sqrtf(fmaxf(fabsf(x), 1e-6f));
    if (i < WIDTH && threadIdx.x % 16 == 0) out[i] = sigmoid(x, 1, 1);
  }
  __syncthreads();
  return in_memory<WIDTH>(out);
}

// Once every row has been routed, the block that finishes last sorts the assignments.
template <int EXPERTS, int TOP_K>
DEVICE void sort_when_routed(Block<THREADS>& block, float* scratch, int rows, Rows<float> routing, u32* arrivals,
                             const Sorted* sorted, int height) {
  if (!is_last_block(arrivals, rows)) return;
  sort_by_expert<EXPERTS, THREADS>(block, reinterpret_cast<int*>(scratch), rows, {routing.data, routing.stride}, TOP_K,
                                   *sorted, height);
}
