// Runs DeepGEMM's BF16 kernel for Hopper, with its own scheduler and descriptors: d = a * b, in tiles of 128 rows.
#include "deep_gemm_shims.cuh"

#include <deep_gemm/impls/sm90_bf16_gemm.cuh>

constexpr int TILE_ROWS = 128, TILE_DEPTH = 64, STAGES = 3, BLOCKS = 2;

// The test has the same list.
enum Misreading { NONE, OFFSETS_SWAPPED, LEADING_OFFSET_HALVED, SWIZZLE_CODES_REVERSED, TRANSPOSITION_IGNORED };

struct Shared {
  char theirs[132 << 10];
  int misreading;
};

void misread(u64& a, u64& b, bool& transpose_b) {
  for (u64* bits : {&a, &b}) {
    cute::GmmaDescriptor descriptor = *bits;
    auto& field = descriptor.bitfield;
    const auto before = field;
    switch (shared_memory<Shared>().misreading) {
      case OFFSETS_SWAPPED:
        field.leading_byte_offset_ = before.stride_byte_offset_;
        field.stride_byte_offset_ = before.leading_byte_offset_;
        break;
      case LEADING_OFFSET_HALVED: field.leading_byte_offset_ /= 2; break;
      case SWIZZLE_CODES_REVERSED: field.layout_type_ = 4 - before.layout_type_; break;
      case TRANSPOSITION_IGNORED: transpose_b = false; break;
    }
    *bits = descriptor;
  }
}

using cute::UMMA::Major;

template <Major MAJOR_B, int TILE_COLUMNS, int SWIZZLE_B, int SWIZZLE_D>
void multiply(const TensorMap* maps, int m, int n, int k) {
  deep_gemm::sm90_bf16_gemm_impl<Major::K, MAJOR_B, 0, 0, 0, 1, TILE_ROWS, TILE_COLUMNS, TILE_DEPTH, 128, SWIZZLE_B,
                                 SWIZZLE_D, STAGES, 128, 256, 1, false, BLOCKS, deep_gemm::GemmType::Normal, false,
                                 cutlass::bfloat16_t>(nullptr, m, n, k, {maps}, {maps + 1}, {maps + 2});
}

KERNEL(deep_gemm_bf16, 384, Shared)
(const TensorMap* maps, int m, int n, int k, int mn_major, int tile_columns, int misreading) {
  // A map that is passed by value needs no fence, so their kernel has none.
  for (int i = 0; i < 3; i++) acquire_tensor_map(maps + i);
  if (threadIdx.x == 0) shared_memory<Shared>().misreading = misreading;
  if (!mn_major) multiply<Major::K, 128, 128, 128>(maps, m, n, k);
  else if (tile_columns == 128) multiply<Major::MN, 128, 128, 128>(maps, m, n, k);
  else multiply<Major::MN, 96, 64, 64>(maps, m, n, k);
}
