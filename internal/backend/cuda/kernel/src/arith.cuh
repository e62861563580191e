// Number types, and the arithmetic of the Go package arith, bit for bit. Kernels are compiled with --fmad=false, so a
// multiplication and an addition fuse only where the source calls fmaf.
#pragma once
#include "host.cuh"
#include "ptx.cuh"

#define NEG_INF __uint_as_float(0xff800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)
constexpr float FLOAT_MAX = 0x1.fffffep127f;

DEVICE float widen(f32 v) { return v; }
DEVICE float widen(bf16 v) { return __uint_as_float(u32(v.bits) << 16); }
DEVICE float widen(f16 v) { return widen_f16(v.bits); }
DEVICE float widen(f8_e4m3 v) {
  return widen_f16(u16((v.bits & 0x80) << 8 | (v.bits & 0x7f) << 7));
}  // divided by FP8_UNIT
DEVICE float widen(cached8 v) { return widen(f8_e4m3{v.bits}) * FP8_UNIT; }

DEVICE void store(f32& to, float v) { to = v; }
DEVICE void store(bf16& to, float v) { to.bits = u16(pack_bf16(v, 0)); }
DEVICE void store(f16& to, float v) { to.bits = round_f16(v); }
DEVICE void store(cached8& to, float v) {
  const u32 bits = __float_as_uint(v) & 0x7fffffff;
  const u32 sign = v != v ? 0 : __float_as_uint(v) >> 24 & 0x80;
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  to.bits = u8(sign | (!(fabsf(v) < 448) ? 0x7e : fabsf(v) < 0x1p-6f ? __float_as_uint(fabsf(v) + 0x1p14f) : normal));
}

// Stores two neighbouring numbers with one instruction. The first has an even index.
template <class T>
DEVICE void store_pair(T* to, float first, float second) {
  struct alignas(2 * sizeof(T)) Pair {
    T first, second;
  } pair;
  store(pair.first, first);
  store(pair.second, second);
  *reinterpret_cast<Pair*>(to) = pair;
}

// Stores a number in an array whose type is known only at run time.
DEVICE void store_as(int format, void* array, i64 at, float v) {
  if (format == FORMAT_F32) store(static_cast<f32*>(array)[at], v);
  else if (format == FORMAT_BF16) store(static_cast<bf16*>(array)[at], v);
  else store(static_cast<f16*>(array)[at], v);
}

// Reports whether a number is still finite once it is rounded to a type.
template <class T>
DEVICE bool stays_finite(float v) {
  T rounded;
  store(rounded, v);
  return fabsf(widen(rounded)) <= FLOAT_MAX;
}

// Widens the FP8 numbers in the two low bytes to BF16, which holds them exactly. Once their bits are moved into place,
// only the exponent's bias needs correcting.
DEVICE u32 widen_pair(u32 bytes) {
  return fma_bf16(sign_extend_bytes(bytes) << 4 & 0x87f087f0, 0x7b807b80, 0x80008000);  // times 2^120, plus -0
}

// Copies eight numbers of the KV cache into shared memory as BF16, or zeros if they are not wanted. FP8 passes through
// registers.
DEVICE void stage_eight(bool wanted, u32 shared, const bf16* from) { copy_async_or_zero(wanted, shared, from); }
DEVICE void stage_eight(bool wanted, u32 shared, const cached8* from) {
  const u64 bytes = wanted ? *reinterpret_cast<const u64*>(from) : 0;
  const auto four = [](u32 word) { return widen_pair(word) | u64(widen_pair(word >> 16)) << 32; };
  char* base = &shared_memory<char>();
  *reinterpret_cast<Chunk*>(base + (shared - shared_address(base))) = {four(u32(bytes)), four(u32(bytes >> 32))};
}

// A row-major matrix in global memory.
template <class T>
struct Rows {
  T* data;
  i64 stride;
  DEVICE T* operator[](int row) const { return data + row * stride; }
};

DEVICE float exact_exp(float x) {
  if (x < EXP_MIN) return 0;
  if (x > EXP_MAX) x = EXP_MAX;
  const float rounded = fmaf(x, LOG2_E, EXP_ROUNDER);
  const float n = rounded - EXP_ROUNDER;
  const float r = fmaf(n, -LN2_LOW, fmaf(n, -LN2_HIGH, x));
  const float series[] = {EXP_SERIES};
  float p = series[0];
#pragma unroll
  for (int i = 1; i < int(sizeof series / sizeof p); i++) p = fmaf(p, r, series[i]);
  return p * __uint_as_float((__float_as_uint(rounded) + 127) << 23);
}

DEVICE double exact_log(double x) {
  int e;
  double m = frexp(x, &e);
  if (m < 0.70710678118654752440) {
    m += m;
    e--;
  }
  const double s = (m - 1) / (m + 1);
  double p = 2. / 11;
#pragma unroll
  for (int odd = 9; odd > 0; odd -= 2) p = fma(p, s * s, 2. / odd);
  return fma(double(e), 0.69314718055994530942, p * s);
}

DEVICE void exact_sincos(double angle, double& sine, double& cosine) {
  const double quarters = fma(angle, TWO_OVER_PI, ROUNDER_64) - ROUNDER_64;
  const double r = fma(quarters, -HALF_PI_LOW, fma(quarters, -HALF_PI_HIGH, angle));
  const double sin_series[] = {SIN_SERIES};
  const double cos_series[] = {COS_SERIES};
  static_assert(sizeof sin_series == sizeof cos_series);
  double s = sin_series[0], c = cos_series[0];
#pragma unroll
  for (int i = 1; i < int(sizeof sin_series / sizeof s); i++) {
    s = fma(s, r * r, sin_series[i]);
    c = fma(c, r * r, cos_series[i]);
  }
  s *= r;
  const int quadrant = i64(quarters) & 3;
  sine = quadrant & 1 ? c : s;
  cosine = quadrant & 1 ? -s : c;
  if (quadrant & 2) {
    sine = -sine;
    cosine = -cosine;
  }
}

DEVICE float silu_and_mul(float gate, float up) { return gate / (1 + exact_exp(-gate)) * up; }

DEVICE float sigmoid(float x, float scale, float out_scale) { return out_scale / (1 + exact_exp(-(x * scale))); }

// A limit other than zero first clamps gate from above, and up on both sides. An alpha other than zero selects
// gpt-oss's variant.
DEVICE float silu_and_mul(float gate, float up, float limit, float alpha = 0) {
  const float bound = limit == 0 ? -NEG_INF : limit;
  gate = gate > bound ? bound : gate;
  up = up > bound ? bound : up < -bound ? -bound : up;
  return alpha == 0 ? silu_and_mul(gate, up) : sigmoid(gate, alpha, 1) * gate * (up + 1);
}

DEVICE float tanh_gelu(float x) { return sigmoid(x * x * x * GELU_CUBE + x, GELU_SCALE, 1) * x; }

DEVICE float softplus(float x) { return x <= 20 ? float(exact_log(1 + double(exact_exp(x)))) : x; }

// Maps a float's bits to an integer that is smaller for a larger float. It is its own inverse.
DEVICE u32 flip(u32 bits) { return bits ^ u32(int(~bits) >> 31) >> 1; }
// A sort key for descending order. NaN counts as -infinity, and -0 as 0.
DEVICE u32 descending_key(float x) { return flip(__float_as_uint((x > NEG_INF ? x : NEG_INF) + 0)); }

DEVICE float inverse_rms(float squares, int n, float eps) { return 1 / sqrtf(squares / n + eps); }

DEVICE u64 split_mix(u64 seed, u64 i) {
  u64 x = seed + (i + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}
