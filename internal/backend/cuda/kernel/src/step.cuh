// Reads the tables that describe a step. They change only between CUDA graphs, and in accept_tokens.cu and
// advance_slots.cu, so any other kernel may read them before await_inputs. A slot's tokens and margins are the
// exception.
#pragma once
#include "arith.cuh"

// Returns a row's index in its sequence. While drafts are in flight, only the device knows it.
DEVICE int index_of(const Step* step, const Row& row) { return step->slot[row.slot].computed + row.offset; }

// Returns the RoPE position on one axis of a token of the row's sequence, as graph.ImageSpans.Position does.
DEVICE int position_of(const Row& row, int index, int axis) {
  for (int i = row.images - 1; i >= 0; i--) {
    const ImageSpan p = row.image[i];
    const int n = index - p.at;
    const int square = p.side * p.side;
    const int after = n - p.height * p.width * square;
    if (n < 0) continue;
    if (after >= 0) return p.start + max(p.height, p.width) + after;
    return p.start + (axis == 0   ? 0
                      : axis == 1 ? n / square / p.width * p.side + n % square / p.side
                                  : n / square % p.width * p.side + n % p.side);
  }
  return index;
}

// The macro NON_CAUSAL is true in a vision tower, and has this value in a block drafter's bidirectional layers.
constexpr int WITHIN_BLOCK = 2;

// Returns the index of the last token that a row attends to. A sliding window ends there too. In sparse
// attention, it is the index of the row that made the selection.
DEVICE int last_seen(const Step* step, const Row& row, int non_causal, bool sparse = false) {
  if (sparse) return index_of(step, row) - row.lag;
  if (non_causal == WITHIN_BLOCK) return index_of(step, row) + row.after;
  return non_causal ? step->slot[row.slot].length - 1 : index_of(step, row);
}

// Returns the index of the first token that the row at an index attends to. A window of zero means full attention.
DEVICE int first_seen(int index, int window) { return window ? max(index + 1 - window, 0) : 0; }

DEVICE int* tokens_of(const Step* step, int slot) { return step->tokens + i64(slot) * step->slot_tokens; }

// Returns a slot's main page table. Its window tables follow, and their entries behind the window must not be used.
DEVICE const int* pages_of(const Step* step, int slot) { return step->pages + i64(slot) * step->slot_pages; }

// Returns the address of a column of one head of a sequence's recurrent state. Memory is contiguous only to the end of
// that cell. A head has `columns` columns, and the state starts at cell `first`.
DEVICE float* cell_of(const Cells& c, int slot, int first, u32 columns, int head, u32 column) {
  const u32 cell = first + head * ((columns + c.floats - 1) / c.floats) + column / c.floats;
  const u32 rest = cell % c.per_page;
  const i64 plane = i64(rest / c.per_plane) * c.pool_pages + c.pages[i64(slot) * c.slot_pages + cell / c.per_page];
  return c.pool + plane * c.plane_floats + rest % c.per_plane * c.floats + column % c.floats;
}

// Returns the number of tokens that a row attends to, if an indexer selects top_k pools. A top_k of zero means all
// tokens.
DEVICE int selected_count(int index, int top_k, int pool) {
  return top_k ? min((index + 1) / pool, top_k) * pool + (index + 1) % pool : index + 1;
}

// Returns how many of the first `entries` entries of a sharded cache belong to one shard.
DEVICE int shard_entries(int entries, int shards, int shard) { return (entries + shards - 1 - shard) / shards; }

// Like selected_count, but counts only the tokens in this rank's shard of the KV cache. In sparse attention, a rank's
// list of tokens ends with its length.
template <int SHARD_COUNT>
DEVICE int listed_count(const float* list, int index, int top_k, int pool, int shard) {
  if (SHARD_COUNT == 1) return selected_count(index, top_k, pool);
  return top_k ? int(list[(top_k + 1) * pool - 1]) : shard_entries(index + 1, SHARD_COUNT, shard);
}

// One layer's paged KV cache: [page][KV head][keys, values][token][COLUMNS], with each head padded by zeros to COLUMNS.
// In MLA's latent cache, the keys serve as the values. With several shards, the ranks take the tokens in turn.
template <class T, int COLUMNS, bool IS_LATENT = false, int SHARD_COUNT = 1>
struct KVCache {
  static constexpr int TO_VALUES = IS_LATENT ? 0 : PAGE_TOKENS * COLUMNS;
  T* data;
  i64 page_stride;

  DEVICE T* keys(int page, int head) const {
    return data + page * page_stride + head * (PAGE_TOKENS * COLUMNS + TO_VALUES);
  }
  DEVICE T* key_in(int page, u32 index, int head) const {
    return keys(page, head) + index % PAGE_TOKENS / SHARD_COUNT * COLUMNS;
  }
  DEVICE T* key(const int* pages, int index, int head) const { return key_in(pages[index / PAGE_TOKENS], index, head); }
};
