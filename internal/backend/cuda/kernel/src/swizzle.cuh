// The layout of tiles in shared memory that TMA and wgmma call the 128-byte swizzle, and wgmma's matrix descriptors for
// it. A test compares both with CuTe's.
//
// A tile starts at a multiple of 1,024 bytes. Its rows are cut into panels of 128 bytes, and the panels are stored one
// after another. Within a panel, chunk c of row r lies at position c ^ r%8.
#pragma once
#include "ptx.cuh"

constexpr int PANEL_ROW_BYTES = 128;
constexpr int PANEL_COLUMNS = PANEL_ROW_BYTES / sizeof(bf16);

template <int ROWS, int PANELS = 1>
struct alignas(1024) SwizzledTile {
  static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  static_assert(ROWS % 8 == 0);
  char bytes[PANELS * PANEL_BYTES];

  // Returns the offset of a row's chunk of 16 bytes.
  static DEVICE u32 offset(u32 row, u32 chunk) {
    return chunk / 8 * PANEL_BYTES + row * PANEL_ROW_BYTES + (chunk % 8 ^ row % 8) * 16;
  }

  // Describes an operand whose rows are its M or N. It has 16 BF16 columns from `column` on, and starts at `row`, which
  // is a multiple of 8. PTX calls this K-major.
  DEVICE u64 k_major(int row, int column) const {
    const int first = column / PANEL_COLUMNS * PANEL_BYTES + row * PANEL_ROW_BYTES + column % PANEL_COLUMNS * 2;
    return descriptor(16, 8 * PANEL_ROW_BYTES, first);
  }

  // Describes a transposed operand, whose columns are its N. It has 16 rows from `row` on, and starts at `column`,
  // which starts a panel. PTX calls this MN-major.
  DEVICE u64 mn_major(int row, int column) const {
    return descriptor(PANEL_BYTES, 8 * PANEL_ROW_BYTES, column / PANEL_COLUMNS * PANEL_BYTES + row * PANEL_ROW_BYTES);
  }

  // A descriptor counts in units of 16 bytes. Its top bits select the swizzle. The offset is added last, so that the
  // descriptors of one tile differ by constants.
  DEVICE u64 descriptor(u32 leading_bytes, u32 stride_bytes, u32 first_byte) const {
    const u32 low = (shared_address(bytes) % (1 << 18) / 16 | leading_bytes / 16 << 16) + first_byte / 16;
    const u32 high = stride_bytes / 16 | 1 << 30;
    return u64(high) << 32 | low;
  }
};
