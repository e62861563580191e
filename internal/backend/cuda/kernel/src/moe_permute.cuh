// The permuted order of a launch's assignments, in which cuBLASLt's grouped GEMM takes them. The launch's GEMMs follow
// each other, and within a GEMM each matrix's assignments are consecutive. The sort must have given each expert at most
// one tile.
//
// The library takes a chunk of that order at a time. A warp moves one of the chunk's assignments.
#pragma once
#include "arith.cuh"

constexpr int THREADS = 32 * WARPS;

// Counts a GEMM's assignments to the matrices that this rank holds.
DEVICE int count_assignments(const GroupedGEMM& gemm, int rows) {
  if (!gemm.sorted.count) return rows * gemm.assignments;
  const int tiles = *gemm.sorted.count;
  return tiles == 0 ? 0 : gemm.sorted.tiles[tiles - 1].first + gemm.sorted.tiles[tiles - 1].count;
}

// Returns one of a GEMM's `matrices` tiles, each of which has all the assignments to one matrix. Some may be empty.
DEVICE ExpertTile matrix_tile(const GroupedGEMM& gemm, int rows, int number) {
  if (!gemm.sorted.count) return {number, number * rows, rows};
  return number < *gemm.sorted.count ? gemm.sorted.tiles[number] : ExpertTile{0, 0, 0};
}

// Assignment number `slot` of a row, in one of the GEMMs.
struct Assignment {
  const GroupedGEMM* gemm;
  int row, slot;
};

// Returns the assignment at a position of the order. Past the end, its gemm is null.
DEVICE Assignment assignment_at(const GroupedGEMM* gemms, int count, int rows, int position) {
  for (const GroupedGEMM* gemm = gemms; gemm < gemms + count; gemm++) {
    const int assignments = count_assignments(*gemm, rows);
    if (position < assignments) {
      if (!gemm->sorted.count) return {gemm, position % rows, position / rows};
      const int number = gemm->sorted.assignments[position];
      return {gemm, number / gemm->assignments, number % gemm->assignments};
    }
    position -= assignments;
  }
  return {nullptr, 0, 0};
}

// Returns this warp's place in the chunk.
DEVICE int own_place() { return blockIdx.x * WARPS + threadIdx.x / 32; }
