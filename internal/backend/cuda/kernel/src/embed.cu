// Looks up each row's token in an embedding table of type WEIGHT. This rank holds `entries` rows of the table, from
// `first` on.
//
// An MTP head has a lead of one, and so embeds the token after the row's. When a drafter extends its cache after the
// target model's pass, `extends` is set: the table of rows is still the target's, and the drafts in it are ignored.
//
// Unless mask_token is negative, the rows are a block drafter's, and all but a block's first embed that token.
#include "step.cuh"

KERNEL(embed, THREADS, Nothing)(const Step* step, Rows<const WEIGHT> table, int first, int entries, int lead,
                                int extends, int zero_first_token, int tokens_only, int mask_token, Rows<OUT> out,
                                int width) {
  release_next();
  await_inputs();
  if (blockIdx.x >= step->rows) return;
  const Row row = step->row[blockIdx.x];
  const int index = index_of(step, row);
  const int column = blockIdx.y * THREADS + threadIdx.x;
  int* known = tokens_of(step, row.slot) + index + lead;
  const bool drafted = row.draft >= 0 && !extends;
  const int token = mask_token >= 0 && row.offset > 0 ? mask_token : drafted ? row.draft : *known;
  // The penalties of later rows count this draft. It lies past the slot's length until it is accepted.
  if (column == 0 && drafted) *known = row.draft;
  if (column >= width) return;
  const float* given = tokens_only ? nullptr : lead ? row.embedding[1] : row.embedding[0];
  const bool held = given ? first == 0 : token >= first && token - first < entries;
  store(out[blockIdx.x][column], !held || (zero_first_token && index == 0) ? 0
                                 : given                                   ? given[column]
                                                                           : widen(table[token - first][column]));
}
