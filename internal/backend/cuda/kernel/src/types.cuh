#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct f8_e4m3 {
  u8 bits;
};
struct f8_e8m0 {
  u8 bits;
};
// Bytes of repacked codes. See weight_formats.cuh.
struct f4_e2m1 {
  u8 bits;
};
struct int4_code {
  u8 bits;
};
struct int8_code {
  u8 bits;
};
// FP8 E4M3 in the KV cache, where it has no scale.
struct cached8 {
  u8 bits;
};
// A byte of a row of weights in the scheme quant.DraftInt4.
struct draft_int4 {
  u8 bits;
};
using f32 = float;

// The unit of wide copies.
struct alignas(16) Chunk {
  u64 low, high;
};

// The shared memory of a kernel that needs none.
struct Nothing {};
