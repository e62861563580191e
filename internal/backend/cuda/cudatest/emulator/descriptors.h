// The swizzles of shared memory, and wgmma's matrix descriptors. A test compares them with CuTe's.
#pragma once
#include <cstdint>

// A swizzle permutes the chunks of 16 bytes within each span of 32, 64 or 128 bytes. It depends only on the bits of the
// address. A span of 16 bytes means no swizzle.
constexpr unsigned swizzle(unsigned address, unsigned span) { return address ^ (address >> 3 & (span - 16)); }

struct Descriptor {
  // The other bits are reserved, or hold the base offset, which only a misaligned tile needs.
  static constexpr uint64_t KNOWN_BITS = 0xc000'3fff'3fff'3fff;

  unsigned start, leading, stride, span;  // in bytes

  explicit constexpr Descriptor(uint64_t bits)
      : start((bits & 0x3fff) * 16),
        leading((bits >> 16 & 0x3fff) * 16),
        stride((bits >> 32 & 0x3fff) * 16),
        span(bits >> 62 ? 256 >> (bits >> 62) : 16) {}

  // These return the address of a 16-bit number. mn is its index along M or N, and k is below 16.

  constexpr unsigned k_major(unsigned mn, unsigned k) const {
    const unsigned along_k = span == 16 ? k / 8 * leading + k % 8 * 2 : k * 2;
    return swizzle(start + mn / 8 * stride + mn % 8 * span + along_k, span);
  }

  constexpr unsigned mn_major(unsigned mn, unsigned k) const {
    const unsigned between_spans = span == 16 ? stride : leading;
    const unsigned between_halves = span == 16 ? leading : stride;
    const unsigned along_mn = mn * 2 / span * between_spans + mn * 2 % span;
    return swizzle(start + along_mn + k / 8 * between_halves + k % 8 * span, span);
  }
};
