"""Dense causal paged attention for prefill, with the tables and bits of paged_attention_wide.cu and softmax.cuh.

A block takes one Tile of HEIGHT queries for one KV head at a time. Keys and values are BF16, and DIM columns wide.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from . import host
from .arith import computed_once, read_int, read_pointer, store_as

# The keys in each step of the softmax. This decides the bits.
KEYS = tl.constexpr(64)
# The columns of the values that a job takes. Registers hold no more, so a wider head computes its scores again.
COLUMNS = tl.constexpr(128)
# The narrowest right operand of a dot. Every column of the softmax's sum is the same.
SUM_COLUMNS = tl.constexpr(16)
# The maximum starts finite, so that a span in which every key is masked has weights of zero and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
SHORT_SPANS = tl.constexpr(host.LONG_SPANS_FROM // host.SPAN_TOKENS)


@triton.jit
def span_of(key: tl.tensor, window: tl.tensor) -> tl.tensor:
    long_span = SHORT_SPANS + (key - host.LONG_SPANS_FROM) // host.LONG_SPAN_TOKENS
    return tl.where((window > 0) | (key < host.LONG_SPANS_FROM), key // host.SPAN_TOKENS, long_span)


@triton.jit
def span_start(span: tl.tensor, window: tl.tensor) -> tl.tensor:
    long_start = host.LONG_SPANS_FROM + (span - SHORT_SPANS) * host.LONG_SPAN_TOKENS
    return tl.where((window > 0) | (span < SHORT_SPANS), span * host.SPAN_TOKENS, long_start)


@triton.jit
def find_query(work: tl.tensor, tile: tl.tensor, query: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Returns a query's QueryRow, its head within the group, and whether it exists. If not, it repeats the last."""
    query += read_int(tile + host.TILE_FIRST)
    clamped = tl.minimum(query, read_int(tile + host.TILE_QUERIES) - 1)
    listed = read_int(tile + host.TILE_FIRST_ROW) + clamped // group
    query_row = read_pointer(work + host.ATTENTION_WORK_ROW, tl.int8) + listed * host.SIZEOF_QUERY_ROW
    return query_row, clamped % group, query == clamped


@triton.jit
def seen_keys(step: tl.tensor, query_row: tl.tensor, window: tl.tensor) -> tl.tuple:
    """Returns the first key that a row attends to, and the key after its last."""
    row = read_pointer(step + host.STEP_ROW, tl.int8) + read_int(query_row + host.QUERY_ROW_ROW) * host.SIZEOF_ROW
    slot = read_pointer(step + host.STEP_SLOT, tl.int8) + read_int(row + host.ROW_SLOT) * host.SIZEOF_SLOT
    end = read_int(slot + host.SLOT_COMPUTED) + read_int(row + host.ROW_OFFSET) + 1
    return tl.where(window > 0, tl.maximum(end - window, 0), 0), end


@triton.jit
def is_between(first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Returns a [queries, KEYS] mask of each query's keys from `first` up to `end`.

    A thread has half of a query's scores. Numbering the keys within that half makes their numbers constants, which
    need no registers.
    """
    half = (tl.arange(0, 2) * (KEYS // 2))[None, :, None]
    key = tl.arange(0, KEYS // 2)[None, None, :]
    mask = (key >= first[:, None, None] - half) & (key < end[:, None, None] - half)
    return mask.reshape(first.shape[0], KEYS)


@triton.jit
def attend(
    q: tl.tuple,
    own_keys: tl.tuple,
    cache: tl.tuple,
    first_key: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_column: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Returns the softmax's maximum and sum over the keys of one span, and their weighted values.

    q has the queries in pieces of COLUMNS. Each sees its own_keys, and none sees a key before first_key.
    """
    own_first, own_end = own_keys
    head_cache, page_stride, pages = cache
    HEIGHT: tl.constexpr = own_end.shape[0]
    column = tl.arange(0, COLUMNS)[None, :]
    max_score = tl.full((HEIGHT,), LOWEST, tl.float32)
    sums = tl.zeros((HEIGHT, SUM_COLUMNS), tl.float32)
    acc = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    ones = tl.full((KEYS, SUM_COLUMNS), 1, tl.bfloat16)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        present = (key >= first_key) & (key < end)
        page = tl.load(pages + key // host.PAGE_TOKENS, present, 0).to(tl.int64)
        keys = (head_cache + page * page_stride + tl.arange(0, KEYS) % host.PAGE_TOKENS * DIM)[:, None]
        scores = tl.zeros((HEIGHT, KEYS), tl.float32)
        for i in tl.static_range(DIM // COLUMNS):
            scores = tl.dot(q[i], tl.load(keys + column + i * COLUMNS).T, scores)
        # The mask replaces an absent key's score. A weight of zero would not hide a stale value that is not finite.
        values = tl.load(keys + host.PAGE_TOKENS * DIM + first_column + column, present[:, None], 0)

        scores = tl.where(is_between(own_first - start, own_end - start), scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
        rescale = tl.exp2(max_score - new_max)[:, None]
        weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None])).to(tl.bfloat16)
        max_score = new_max
        sums = tl.dot(weights, ones, sums * rescale)
        acc = tl.dot(weights, values, acc * rescale)
    return max_score, tl.max(sums, 1), acc


@triton.jit
def merge(total: tl.tuple, span: tl.tuple) -> tl.tuple:
    """Merges a span's result into that of the earlier spans, as Softmax::merge does."""
    total_max, total_sum, total_acc = total
    span_max, span_sum, span_acc = span
    new_max = tl.maximum(total_max, span_max)
    old_weight = tl.exp2(total_max - new_max)
    new_weight = tl.exp2(span_max - new_max)
    new_sum = tl.fma(span_sum, new_weight, total_sum * old_weight)
    return new_max, new_sum, tl.fma(span_acc, new_weight[:, None], total_acc * old_weight[:, None])


@triton.jit
def next_job(counter: tl.tensor, jobs: tl.tensor) -> tl.tensor:
    """Returns a block's next job. Every job ends with one call, and the last call makes the counter zero again."""
    taken = tl.atomic_add(counter, 1, sem="relaxed")
    tl.store(counter, 0, taken == jobs - 1)
    return tl.num_programs(0) + taken


@triton.jit
def triton_paged_attention(
    step: tl.tensor,
    work: tl.tensor,
    tile_list: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    table_at: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    out_format: tl.tensor,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """A window of zero means full attention. Nothing is hoisted out of the loops, since it would spill."""
    gdc_wait()
    PIECES: tl.constexpr = DIM // COLUMNS
    jobs = read_int(work + host.ATTENTION_WORK_TILES + 4 * tile_list) * kv_heads * PIECES
    tiles = read_pointer(work + host.ATTENTION_WORK_TILE + 8 * tile_list, tl.int8)
    counter = read_pointer(work + host.ATTENTION_WORK_COUNTERS, tl.int32) + tile_list
    query = tl.arange(0, HEIGHT)
    column = tl.arange(0, COLUMNS)[None, :]
    job = tl.program_id(0)
    while tl.condition(job < jobs, disable_licm=True):
        tile = tiles + job // PIECES // kv_heads * host.SIZEOF_TILE
        kv_head = job // PIECES % kv_heads
        first_column = job % PIECES * COLUMNS
        first_key = seen_keys(step, find_query(work, tile, 0, group)[0], window)[0]
        end_key = seen_keys(step, find_query(work, tile, HEIGHT - 1, group)[0], window)[1]
        first_span = span_of(first_key, window) + read_int(tile + host.TILE_SPAN)
        end_span = span_of(first_key, window) + read_int(tile + host.TILE_END_SPAN)
        begin = tl.maximum(span_start(first_span, window), first_key // KEYS * KEYS)
        end = tl.minimum(end_key, span_start(end_span, window))
        slot = read_int(tile + host.TILE_SLOT).to(tl.int64)
        pages = read_pointer(step + host.STEP_PAGES, tl.int32) + slot * read_int(step + host.STEP_SLOT_PAGES) + table_at
        head_cache = (cache + kv_head * (2 * host.PAGE_TOKENS * DIM), page_stride, pages)

        query_row, head, exists = find_query(work, tile, query, group)
        own_keys = seen_keys(step, query_row, window)
        row = read_int(query_row + host.QUERY_ROW_ROW).to(tl.int64)
        query_at = tl.multiple_of(computed_once(row * query_stride + (kv_head * group + head) * DIM), 16)[:, None]
        q: tl.tuple = ()
        for i in tl.static_range(PIECES):
            q += (tl.load(queries + query_at + column + i * COLUMNS),)

        max_score = tl.full((HEIGHT,), LOWEST, tl.float32)
        total = tl.zeros((HEIGHT,), tl.float32)
        acc = tl.zeros((HEIGHT, COLUMNS), tl.float32)
        start = begin
        while tl.condition(start < end, disable_licm=True):
            stop = tl.minimum(end, span_start(span_of(start, window) + 1, window))
            span = attend(q, own_keys, head_cache, first_key, start, stop, first_column, scale, DIM)
            max_score, total, acc = merge((max_score, total, acc), span)
            start = stop

        # The queries are looked up again, so that they take no registers in the loop. A negative place stores nothing.
        query_row, head, exists = find_query(work, tile, query, group)
        head += kv_head * group
        tile_part = read_int(tile + host.TILE_PART)
        if tile_part < 0:
            row = read_int(query_row + host.QUERY_ROW_ROW).to(tl.int64)
            out_at = tl.where(exists, row * out_stride + head * DIM + first_column, -16)
            out_at = tl.multiple_of(computed_once(out_at), 16)[:, None]
            store_as(out_format, out, out_at + column, acc * tl.div_rn(1.0, total)[:, None], out_at >= 0)
        elif begin < end:  # a tile has no keys if the host allowed for drafts that were then rejected
            # A query has no partial for a span that is behind its window.
            own_span = span_of(seen_keys(step, query_row, window)[0], window)
            part = tl.where(window > 0, first_span - own_span, tile_part)
            number = (read_int(query_row + host.QUERY_ROW_PARTIAL) + part).to(tl.int64) * kv_heads * group + head
            number = computed_once(tl.where(exists & (part >= 0), number, -1))
            partial = partials + number * (2 + DIM)
            tl.store(partial, max_score, (number >= 0) & (first_column == 0))
            tl.store(partial + 1, total, (number >= 0) & (first_column == 0))
            tl.store(partial[:, None] + 2 + first_column + column, acc, number[:, None] >= 0)
        job = next_job(counter, jobs)
