// The formats of the grouped GEMM's weights. weight_formats.go describes their layout, and sets these macros:
//
//   WEIGHT        the type of a weight or a code
//   SCALE         the type of a block's scale
//   SCALE_BLOCK   the inputs that share a scale, or WHOLE_ROW, or zero
//   ZERO_POINT    the integer code that stands for zero, or PER_BLOCK
//   GLOBAL_SCALE  zero, GLOBAL_FACTOR or GLOBAL_DIVISOR
//
// The tensor cores multiply exact BF16 numbers: an FP8 code, an integer code minus its zero point, or an FP4 code times
// its block's scale. FP8 and integers have a chain for each block, and the chains are scaled and added in order. FP4
// has one chain. So has a row with a single scale, which is applied at the end, ahead of any global scale.
#pragma once
#include "arith.cuh"

template <class A, class B>
constexpr bool SAME_TYPE = false;
template <class A>
constexpr bool SAME_TYPE<A, A> = true;

constexpr bool DRAFT = SAME_TYPE<WEIGHT, draft_int4>;
constexpr bool FP4 = SAME_TYPE<WEIGHT, f4_e2m1>;
constexpr bool INTEGERS = SAME_TYPE<WEIGHT, int4_code> || SAME_TYPE<WEIGHT, int8_code>;
constexpr int WEIGHT_BITS = DRAFT || FP4 || SAME_TYPE<WEIGHT, int4_code> ? 4 : 8 * sizeof(WEIGHT);
constexpr bool QUANTIZED = WEIGHT_BITS < 16;
constexpr bool BLOCK_SCALED = SCALE_BLOCK > 0;
constexpr bool CHAINED = BLOCK_SCALED && !FP4 && !DRAFT;  // each block has a chain of its own
constexpr bool BLOCK_ZERO_POINTS = BLOCK_SCALED && ZERO_POINT == PER_BLOCK;
constexpr int BLOCK = BLOCK_SCALED ? SCALE_BLOCK : 128;  // is SCALE_BLOCK, but can always divide

// Repacked codes are in the order of mma's fragments. Word q of a chunk has the inputs 8p + 2q and 8p + 2q + 1 as its
// pair p. They start at bit p * WEIGHT_BITS of the word's low half and of its high half.
constexpr bool REPACKED = FP4 || INTEGERS;
constexpr int CHUNK_INPUTS = 8 * sizeof(Chunk) / WEIGHT_BITS;

// Widening takes fewer instructions if it leaves the weights too small by this power of two.
constexpr float WEIGHT_UNIT = INTEGERS ? 64 : FP4 && SAME_TYPE<SCALE, f8_e4m3> ? 256 : 1;
constexpr u32 MINUS_ZERO = 0x80008000;  // a pair of BF16 -0, which adds nothing

// Returns 2^exponent as a pair of BF16.
DEVICE constexpr u32 power_pair(int exponent) { return (exponent + 127) * 0x00800080u; }

template <class T>
DEVICE float widen_scale(T scale) {
  return widen(scale);
}
DEVICE float widen_scale(f8_e4m3 scale) { return widen(scale) * FP8_UNIT; }
DEVICE float widen_scale(f8_e8m0 scale) { return __uint_as_float(max(u32(scale.bits) << 23, 1u << 22)); }

// The scales of one weight row in global memory. Set 0 is the gate's matrices or the only ones, and set 1 is up's.
struct ScaleRow {
  const GroupedGEMM& gemm;
  int set, matrix, output;

  DEVICE const u32* table() const { return set ? gemm.scales[1] : gemm.scales[0]; }
  DEVICE i64 first_word() const { return i64(matrix * gemm.down + output / gemm.block_outputs) * gemm.across; }
  DEVICE const SCALE* scales() const { return reinterpret_cast<const SCALE*>(table() + first_word()); }

  DEVICE const u8* zero_points() const {
    const int blocks = (gemm.inputs + gemm.block_inputs - 1) / gemm.block_inputs;
    return reinterpret_cast<const u8*>(table() + first_word() + (blocks * int(sizeof(SCALE)) + 3) / 4);
  }

  DEVICE u32 zero_point(int block) const { return ZERO_POINT == PER_BLOCK ? zero_points()[block] : ZERO_POINT; }

  DEVICE float global_scale() const {
    if (!GLOBAL_SCALE) return 1;
    const u32* all = table() + i64(gemm.matrices) * gemm.down * gemm.across;
    return __uint_as_float(all[i64(matrix) * gemm.outputs + output]);
  }
};

DEVICE float apply_global_scale(float sum, float scale) {
  return GLOBAL_SCALE == GLOBAL_FACTOR ? sum * scale : GLOBAL_SCALE == GLOBAL_DIVISOR ? sum / scale : sum;
}

// What holds for the whole of a weight row on the tensor cores.
struct RowConstants {
  float scale = 1, global_scale = 1;
  u32 zero_point = ZERO_POINT == PER_BLOCK ? 0 : ZERO_POINT;

  DEVICE void read(const ScaleRow& row) {
    global_scale = row.global_scale();
    if (SCALE_BLOCK != WHOLE_ROW) return;
    scale = widen_scale(row.scales()[0]);
    zero_point = row.zero_point(0);
  }

  // Turns the sum of the row's chains into its output.
  DEVICE float finish(float sum) const {
    if (WEIGHT_UNIT != 1) sum *= WEIGHT_UNIT;
    if (SCALE_BLOCK == WHOLE_ROW) sum *= scale;
    return apply_global_scale(sum, global_scale);
  }
};

// A weight row's scales or zero points for a slice of INPUTS inputs, in shared memory. They are copied in whole words,
// so several slices may get the same word.
template <class T, int INPUTS>
struct SliceValues {
  static constexpr int WORD_INPUTS = 4 / sizeof(T) * BLOCK;
  static constexpr int WORDS = (INPUTS + WORD_INPUTS - 1) / WORD_INPUTS;
  static constexpr int SLICES = (WORD_INPUTS + INPUTS - 1) / INPUTS;  // that share a word
  u32 words[WORDS];

  static DEVICE int row_words(int inputs) { return (inputs + WORD_INPUTS - 1) / WORD_INPUTS; }

  DEVICE const T& at(u32 slice, u32 input) const {
    return reinterpret_cast<const T*>(words)[(slice % SLICES * INPUTS + input) / BLOCK];
  }
};

// One thread's share of INPUTS repacked codes of a weight row, with all that it takes to widen them.
template <int INPUTS>
struct Codes {
  static constexpr int WORDS = (INPUTS + CHUNK_INPUTS - 1) / CHUNK_INPUTS;
  static constexpr int BLOCKS = (INPUTS + BLOCK - 1) / BLOCK;
  static constexpr bool SCALE_PAIRS = FP4 && SAME_TYPE<SCALE, f8_e4m3>;
  u32 words[WORDS];  // one from each chunk
  // Each block's FP4 scale or negated zero point, as a pair of BF16. With SCALE_PAIRS, two blocks share an entry.
  u32 operands[BLOCKS];

  // The codes start at the input `first` of a slice.
  template <class Scales, class ZeroPoints>
  DEVICE void read_blocks(const Scales& scales, const ZeroPoints& zero_points, const RowConstants& row, int slice,
                          int first) {
#pragma unroll
    for (int block = 0; block < BLOCKS; block += SCALE_PAIRS ? 2 : 1) {
      const int input = first + block * BLOCK;
      if (SCALE_PAIRS) {
        const u32 pair = widen_pair(reinterpret_cast<const u16&>(scales.at(slice, input)));
        operands[block] = fma_bf16(pair, power_pair(126 - 8), MINUS_ZERO);
      } else if (FP4) {
        operands[block] = max(reinterpret_cast<const u8&>(scales.at(slice, input)) * 0x00800080u, 0x00400040u);
      } else {
        const u32 zero_point = BLOCK_ZERO_POINTS ? zero_points.at(slice, input) : row.zero_point;
        operands[block] = fma_bf16(zero_point * 0x10001, power_pair(127) | MINUS_ZERO, MINUS_ZERO);
      }
    }
  }

  // Returns the thread's two weights among the eight from `input` on.
  DEVICE u32 widen(int input) const {
    const int bit = input % CHUNK_INPUTS / 8 * WEIGHT_BITS;
    const int shift = bit % 8;
    const u32 mask = ((1 << WEIGHT_BITS % 16) - 1) * 0x10001u << shift;
    const u32 codes = words[input / CHUNK_INPUTS] >> bit / 8 * 8 & mask;
    const int block = input / BLOCK;
    // As the bits of a BF16 number, any byte b means b * 2^-133.
    if (INTEGERS) return fma_bf16(codes, power_pair(127 - shift), operands[block]);
    // The product has two copies of a code. One gives the sign, and the other the magnitude times 2^-126.
    const u32 tiny = codes * (0x1040 >> shift) & 0x81c081c0;
    if (SCALE_PAIRS) return fma_bf16(tiny, repeat_half(operands[block / 2 * 2], block % 2), MINUS_ZERO);
    return fma_bf16(fma_bf16(tiny, power_pair(126), MINUS_ZERO), operands[block], MINUS_ZERO);
  }
};
