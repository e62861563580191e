// Where the kernels of the grouped GEMM find their tiles and operands.
#pragma once
#include "weight_formats.cuh"

// Without a router, assignment i of every row goes to matrix i. A tile then has up to TILE_ROWS consecutive rows.
template <int TILE_ROWS>
DEVICE int unrouted_tiles(const GroupedGEMM& gemm, int rows) {
  return gemm.assignments * ((rows + TILE_ROWS - 1) / TILE_ROWS);
}

template <int TILE_ROWS>
DEVICE ExpertTile unrouted_tile(const GroupedGEMM& gemm, int rows, int number) {
  const int first_row = number / gemm.assignments * TILE_ROWS;
  return {number % gemm.assignments, first_row, min(TILE_ROWS, rows - first_row)};
}

// Returns the number of a tile's ith assignment.
DEVICE int assignment_of(const GroupedGEMM& gemm, const ExpertTile& tile, int i) {
  if (gemm.sorted.count) return gemm.sorted.assignments[tile.first + i];
  return (tile.first + i) * gemm.assignments + tile.matrix;
}

// These return where an assignment's inputs start in x, and where its outputs start in out.
DEVICE i64 input_at(const GroupedGEMM& gemm, u32 assignment) {
  return i64(assignment / gemm.assignments) * gemm.x.stride + assignment % gemm.assignments * gemm.input_stride;
}

DEVICE i64 output_at(const GroupedGEMM& gemm, u32 assignment) {
  return i64(assignment / gemm.assignments) * gemm.out.stride + assignment % gemm.assignments * gemm.outputs;
}
