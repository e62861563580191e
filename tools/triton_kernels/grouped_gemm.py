"""The grouped GEMM of moe_grouped_gemm.cu for large buckets, with that kernel's tables and bits.

A block takes one ExpertTile of up to HEIGHT assignments, and WEIGHT_ROWS rows of its matrix. The weights are the dot's
left operand, because the tensor cores can take that one from tensor memory, where widened FP8 weights are put.

It also computes the outputs that SkipVocab would skip, which nothing reads.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from . import host
from .arith import read_address, read_int, read_pointer, silu_and_mul, store_as, widen_fp8

WEIGHT_ROWS = tl.constexpr(128)


@triton.jit
def max_tiles(gemm: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Bounds a GEMM's tiles, as gemm.maxTiles does on the host."""
    per_row = read_int(gemm + host.GROUPED_GEMM_ASSIGNMENTS)
    matrices = read_int(gemm + host.GROUPED_GEMM_MATRICES)
    routed = read_address(gemm + host.GROUPED_GEMM_SORTED + host.SORTED_COUNT) != 0
    return tl.where(
        routed, tl.minimum(rows * per_row, rows * per_row // HEIGHT + matrices), per_row * tl.cdiv(rows, HEIGHT)
    )


@triton.jit
def find_tile(gemm: tl.tensor, rows: tl.tensor, number: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """Returns the fields of a GEMM's ExpertTile. Its count is zero if the router made fewer tiles."""
    table = gemm + host.GROUPED_GEMM_SORTED
    if read_address(table + host.SORTED_COUNT) != 0:
        tile = read_pointer(table + host.SORTED_TILES, tl.int8) + number * host.SIZEOF_EXPERT_TILE
        matrix = read_int(tile + host.EXPERT_TILE_MATRIX)
        first = read_int(tile + host.EXPERT_TILE_FIRST)
        exists = number < tl.load(read_pointer(table + host.SORTED_COUNT, tl.int32))
        count = tl.where(exists, read_int(tile + host.EXPERT_TILE_COUNT), 0)
    else:  # assignment i of every row goes to matrix i
        per_row = read_int(gemm + host.GROUPED_GEMM_ASSIGNMENTS)
        matrix = number % per_row
        first = number // per_row * HEIGHT
        count = tl.minimum(HEIGHT, rows - first)
    return matrix, first, count


@triton.jit
def find_assignments(
    gemm: tl.tensor, matrix: tl.tensor, first: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tuple:
    """Returns each assignment's row, and its place in that row. Those past the tile's count repeat the last."""
    per_row = read_int(gemm + host.GROUPED_GEMM_ASSIGNMENTS)
    listed = read_address(gemm + host.GROUPED_GEMM_SORTED + host.SORTED_ASSIGNMENTS)
    i = first + tl.minimum(tl.arange(0, HEIGHT), count - 1)
    routed = tl.load(listed.to(tl.pointer_type(tl.int32)) + i, listed != 0)
    assignments = tl.where(listed != 0, routed, i * per_row + matrix)
    return (assignments // per_row).to(tl.int64), assignments % per_row


@triton.jit
def multiply(
    gemm: tl.tensor,
    matrix: tl.tensor,
    x_rows: tl.tensor,
    first_out: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """Returns [WEIGHT_ROWS, HEIGHT] sums. If GATED, a row of the gate alternates with the same row of up."""
    DEPTH: tl.constexpr = SCALE_BLOCK if SCALE_BLOCK else 64
    WEIGHT: tl.constexpr = tl.int8 if SCALE_BLOCK else tl.bfloat16
    outputs = read_int(gemm + host.GROUPED_GEMM_OUTPUTS)
    inputs = tl.multiple_of(read_int(gemm + host.GROUPED_GEMM_INPUTS), 16)
    row = tl.arange(0, WEIGHT_ROWS)
    is_up = row % 2 if GATED else row * 0
    output = tl.minimum(first_out + (row // 2 if GATED else row), outputs - 1)
    weight_rows = read_pointer(gemm + host.GROUPED_GEMM_WEIGHTS + 8 * is_up, WEIGHT)
    weight_rows += (matrix.to(tl.int64) * outputs + output) * read_int(gemm + host.GROUPED_GEMM_PITCH)
    weight_rows = tl.multiple_of(weight_rows, 16)
    if SCALE_BLOCK:
        scale_row = matrix * read_int(gemm + host.GROUPED_GEMM_DOWN)
        scale_row += output // read_int(gemm + host.GROUPED_GEMM_BLOCK_OUTPUTS)
        scales = read_pointer(gemm + host.GROUPED_GEMM_SCALES + 8 * is_up, tl.float32)
        scales += scale_row.to(tl.int64) * read_int(gemm + host.GROUPED_GEMM_ACROSS)

    total = tl.zeros((WEIGHT_ROWS, HEIGHT), tl.float32)
    for block in range(tl.cdiv(inputs, DEPTH)):
        k = (block * DEPTH + tl.arange(0, DEPTH))[None, :]
        # A group of 16 zero products leaves a chain as it is, so a ragged tail changes no bit.
        weights = tl.load(weight_rows[:, None] + k, k < inputs, 0)
        x = tl.load(x_rows[:, None] + k, k < inputs, 0)
        if SCALE_BLOCK:
            scale = tl.load(scales + block)
            chain = tl.dot(widen_fp8(weights), x.T)
            total = tl.fma(chain, scale[:, None], total)
        else:
            total = tl.dot(weights, x.T, total)
    return total


@triton.jit
def triton_grouped_gemm(
    live_rows: tl.tensor,
    gemms: tl.tensor,
    gemm_count: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """SCALE_BLOCK is zero for BF16 weights. Every GEMM's inputs are a multiple of 16, and its outputs one of 4."""
    gdc_wait()
    WIDTH: tl.constexpr = WEIGHT_ROWS // 2 if GATED else WEIGHT_ROWS
    rows = tl.load(live_rows)
    own, number, first_out = -1, 0, 0
    block = tl.program_id(0)
    for i in range(gemm_count):
        gemm = gemms + i * host.SIZEOF_GROUPED_GEMM
        across = tl.cdiv(read_int(gemm + host.GROUPED_GEMM_OUTPUTS), WIDTH)
        blocks = max_tiles(gemm, rows, HEIGHT) * across
        if (block >= 0) & (block < blocks):
            own, number, first_out = i, block // across, block % across * WIDTH
        block -= blocks
    gemm = gemms + tl.maximum(own, 0) * host.SIZEOF_GROUPED_GEMM
    matrix, first, count = find_tile(gemm, rows, number, HEIGHT)
    if (own >= 0) & (count > 0):
        row, place = find_assignments(gemm, matrix, first, count, HEIGHT)
        x = gemm + host.GROUPED_GEMM_X
        x_rows = read_pointer(x + host.OPERAND_DATA, tl.bfloat16) + row * read_int(x + host.OPERAND_STRIDE)
        x_rows = tl.multiple_of(x_rows + place * read_int(gemm + host.GROUPED_GEMM_INPUT_STRIDE), 16)
        sums = multiply(gemm, matrix, x_rows, first_out, SCALE_BLOCK, GATED, HEIGHT).T

        outputs = tl.multiple_of(read_int(gemm + host.GROUPED_GEMM_OUTPUTS), 4)
        output = first_out + tl.arange(0, WIDTH)
        if GATED:
            gate, up = sums.reshape(HEIGHT, WIDTH, 2).split()
            limit = read_int(gemm + host.GROUPED_GEMM_LIMIT).to(tl.float32, bitcast=True)
            results = silu_and_mul(gate, up, limit)
        else:
            bias = read_address(gemm + host.GROUPED_GEMM_BIAS)
            wanted = (bias != 0) & (output < outputs)
            results = sums + tl.load(bias.to(tl.pointer_type(tl.float32)) + output, wanted, 0.0)[None, :]
        out = gemm + host.GROUPED_GEMM_OUT
        out_rows = tl.multiple_of(row * read_int(out + host.OPERAND_STRIDE) + place * outputs, 4)
        stored = (tl.arange(0, HEIGHT) < count)[:, None] & (output < outputs)[None, :]
        out_format = read_int(gemm + host.GROUPED_GEMM_OUT_FORMAT)
        at = out_rows[:, None] + output[None, :]
        store_as(out_format, read_address(out + host.OPERAND_DATA), at, results, stored)
