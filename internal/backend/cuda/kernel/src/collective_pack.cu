// Packs or unpacks the column ranges of an all-gather or an all-to-all. In each layout, a row's ranges are a given
// stride apart. The grid is [rows][ranges]. If live_rows is null, the grid has no spare rows.
//
// from_rows or to_rows, unless it is null, gives the row of that side for each row of the grid. It has a list for each
// range, and the lists are list_stride apart.
#include "arith.cuh"

KERNEL(collective_pack, THREADS, Nothing)(const int* live_rows, int width, Rows<const FROM> from, i64 from_range_stride,
                                          Rows<TO> to, i64 to_range_stride, const int* from_rows, const int* to_rows,
                                          int list_stride) {
  release_next();
  await_inputs();
  if (live_rows && blockIdx.x >= *live_rows) return;
  const auto row_in = [&](const int* rows) { return rows ? rows[blockIdx.y * list_stride + blockIdx.x] : blockIdx.x; };
  const FROM* source = from[row_in(from_rows)] + blockIdx.y * from_range_stride;
  TO* target = to[row_in(to_rows)] + blockIdx.y * to_range_stride;
  for (int c = threadIdx.x; c < width; c += THREADS) store(target[c], widen(source[c]));
}
