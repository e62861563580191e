"""The arithmetic of arith.cuh, operation for operation, and access to the tables that Go writes."""

import triton
import triton.language as tl

from . import host


@triton.jit
def read_int(at: tl.tensor) -> tl.tensor:
    """Returns the int32 at a byte pointer."""
    return tl.load(at.to(tl.pointer_type(tl.int32)))


@triton.jit
def read_address(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.int64)))


@triton.jit
def read_pointer(at: tl.tensor, target: tl.constexpr) -> tl.tensor:
    return read_address(at).to(tl.pointer_type(target))


@triton.jit
def store_as(out_format: tl.tensor, address: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores numbers in an array whose type is known only at run time. The array is aligned to 16 bytes.

    A thread stores four numbers at a time in either case. With two widths, Triton would compute the values twice.
    """
    if out_format == host.FORMAT_F32:
        tl.store(tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16) + at, values, mask)
    else:
        if out_format == host.FORMAT_BF16:
            bits = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
        else:
            bits = values.to(tl.float16).to(tl.int16, bitcast=True)
        tl.store(tl.multiple_of(address.to(tl.pointer_type(tl.int16)), 8) + at, bits, mask)


@triton.jit
def widen_fp8(codes: tl.tensor) -> tl.tensor:
    """Widens E4M3 codes, given as int8, to BF16. Once their bits are in place, only the exponent's bias is wrong."""
    bits = (codes.to(tl.int16) << 4) & -0x7810  # 0x87f0
    return bits.to(tl.bfloat16, bitcast=True) * tl.full((), 2.0**120, tl.bfloat16)


@triton.jit
def exact_exp(x: tl.tensor) -> tl.tensor:
    clamped = tl.where(x > host.EXP_MAX, host.EXP_MAX, x)
    rounded = tl.fma(clamped, host.LOG2_E, host.EXP_ROUNDER)
    n = rounded - host.EXP_ROUNDER
    r = tl.fma(n, -host.LN2_LOW, tl.fma(n, -host.LN2_HIGH, clamped))
    p = tl.full(x.shape, host.EXP_SERIES[0], tl.float32)
    for i in tl.static_range(1, len(host.EXP_SERIES.value)):
        p = tl.fma(p, r, host.EXP_SERIES[i])
    power = ((rounded.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < host.EXP_MIN, 0.0, p * power)


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A limit other than zero first clamps gate from above, and up on both sides."""
    bound = tl.where(limit == 0, float("inf"), limit)
    gate = tl.where(gate > bound, bound, gate)
    up = tl.where(up > bound, bound, tl.where(up < -bound, -bound, up))
    return tl.div_rn(gate, 1 + exact_exp(-gate)) * up  # Triton's `/` is approximate


@triton.jit
def computed_once(values: tl.tensor) -> tl.tensor:
    """Returns a vector unchanged, but makes one thread compute each element and share it.

    Otherwise every thread that reads part of a row works out that row's address again, and registers spill. Triton
    cannot move a computation past a reduction on this axis.
    """
    return tl.max(values[None, :].broadcast_to(2, values.shape[0]), 0)
