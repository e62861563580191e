// The layouts of mma and ldmatrix fragments: the row and column of each number in a warp's registers. A test compares
// them with CuTe's.
#pragma once

struct Place {
  int row, column;
};

// Across a warp, each register is an 8x8 matrix, of which a lane holds two adjacent numbers. Number i is half i%2 of
// register i/2.
constexpr Place in_matrix(int lane, int i) { return {lane / 4, lane % 4 * 2 + i % 2}; }

// The operands of mma: a is [m][k], b is [n][k] and c is [m][n].
constexpr Place in_a(int lane, int i) {
  return {in_matrix(lane, i).row + i / 2 % 2 * 8, in_matrix(lane, i).column + i / 4 * 8};
}
constexpr Place in_b(int lane, int i) { return {in_matrix(lane, i).row, in_matrix(lane, i).column + i / 2 * 8}; }
constexpr Place in_c(int lane, int i) { return {in_matrix(lane, i).row + i / 2 * 8, in_matrix(lane, i).column}; }

// A warp's 16 rows of wgmma's accumulators are a row of fragments of c. Its rows of A are one fragment of a.
constexpr Place in_d(int lane, int i) { return {in_c(lane, i % 4).row, in_c(lane, i % 4).column + i / 4 * 8}; }

// The numbers that ldmatrix gives a lane. Row r is the one whose address lane r supplied.
constexpr Place in_rows(int lane, int i, bool transposed) {
  const Place p = in_matrix(lane, i);
  return transposed ? Place{i / 2 * 8 + p.column, p.row} : Place{i / 2 * 8 + p.row, p.column};
}
