"""Run launches of the Triton kernels in Triton's interpreter, for the tests of internal/backend/cuda.

    TRITON_INTERPRET=1 .tools/triton/bin/python -m tools.triton_kernels.interpret EMULATOR

EMULATOR is the GPU emulator's library, whose tensor core and exp2f replace the interpreter's, so that the bits can be
compared. Each line of the input is a launch in JSON: a kernel's name and macros, its blocks, each argument's bytes,
and the device's allocations. Each allocation is a file. Once those are updated, the output gets an empty line.

The interpreter runs the source, so it says nothing of the code that Triton generates. It does fail if the kernel leaves
an allocation, or promises the compiler an alignment that does not hold.
"""

import base64
import ctypes
import importlib
import inspect
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The struct in the emulator's tensor_core.h.
MMA = np.dtype([("a", np.uint16, (16, 16)), ("b", np.uint16, (8, 16)), ("c", np.float32, (8, 16))])
CAPABILITY = 100


def widen(bf16: Any) -> Any:
    return (bf16.astype(np.uint32) << 16).view(np.float32)


def round_to_bf16(values: Any) -> Any:
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


class Memory:
    """The device's allocations, at the addresses that they have on the device."""

    def __init__(self, allocations: list[dict[str, Any]]) -> None:
        allocations = sorted(allocations, key=lambda a: a["Address"])
        self.files = [Path(a["File"]) for a in allocations]
        contents = [np.fromfile(file, np.uint8) for file in self.files]
        self.starts = np.array([a["Address"] for a in allocations], np.uint64)
        self.sizes = np.array([len(c) for c in contents], np.uint64)
        self.contents = contents
        self.on_host = np.array([c.ctypes.data for c in contents], np.uint64)

    def translate(self, pointers: TensorHandle, mask: Any) -> TensorHandle:
        size = pointers.get_element_ty().primitive_bitwidth // 8
        which = np.searchsorted(self.starts, pointers.data, "right") - 1
        offsets = pointers.data - self.starts[which]
        wrong = mask & ((which < 0) | (offsets + size > self.sizes[which]) | (offsets % size != 0))
        if wrong.any():
            raise MemoryError(f"access at {pointers.data[wrong][0]:#x}, which is unaligned or outside every allocation")
        return TensorHandle(self.on_host[which] + offsets, pointers.dtype)

    def save(self) -> None:
        for file, content in zip(self.files, self.contents, strict=True):
            content.tofile(file)


class Device(InterpreterBuilder):  # type: ignore[misc]
    """Gives the interpreter the device's memory, and the arithmetic that it lacks or rounds differently."""

    memory: Memory
    emulator: ctypes.CDLL

    def create_masked_load(self, pointers: TensorHandle, mask: TensorHandle, other: Any, *rest: Any) -> Any:
        return super().create_masked_load(self.memory.translate(pointers, mask.data), mask, other, *rest)

    def create_masked_store(self, pointers: TensorHandle, value: Any, mask: TensorHandle, *rest: Any) -> Any:
        return super().create_masked_store(self.memory.translate(pointers, mask.data), value, mask, *rest)

    def create_atomic_rmw(self, op: Any, pointers: TensorHandle, value: Any, mask: TensorHandle, *rest: Any) -> Any:
        return super().create_atomic_rmw(op, self.memory.translate(pointers, mask.data), value, mask, *rest)

    def binary_op(self, a: TensorHandle, b: TensorHandle, op: Any) -> Any:
        result = super().binary_op(a, b, op)
        if result.data.dtype == bool:
            result.dtype = tl.int1  # the interpreter would keep the operands' type, which a broadcast then restores
        return result

    def cast_impl(self, source: TensorHandle, to: Any) -> Any:
        if source.dtype.scalar == tl.float32 and to.scalar == tl.bfloat16:
            return TensorHandle(round_to_bf16(source.data), tl.bfloat16)
        return super().cast_impl(source, to)

    def create_fmul(self, a: TensorHandle, b: TensorHandle) -> Any:
        if a.dtype.scalar == tl.bfloat16:
            return TensorHandle(round_to_bf16(widen(a.data) * widen(b.data)), tl.bfloat16)
        return super().create_fmul(a, b)

    def create_exp2(self, x: TensorHandle) -> TensorHandle:
        exp2f = ctypes.CDLL("libm.so.6").exp2f
        exp2f.argtypes, exp2f.restype = [ctypes.c_float], ctypes.c_float
        distinct, places = np.unique(x.data, return_inverse=True)
        return TensorHandle(np.array([*map(exp2f, distinct.tolist())], np.float32)[places], tl.float32)

    def create_dot(self, a: TensorHandle, b: TensorHandle, c: TensorHandle, *_: Any) -> TensorHandle:
        """Adds the products to the sums 16 at a time, in their natural order."""
        assert a.dtype.scalar == b.dtype.scalar == tl.bfloat16
        (rows, depth), columns = a.data.shape, b.data.shape[1]
        tiles = np.zeros((rows // 16, columns // 8), MMA)
        tiles["c"] = c.data.reshape(-1, 16, columns // 8, 8).transpose(0, 2, 3, 1)
        addresses = [ctypes.c_void_p(tiles.ctypes.data + i * MMA.itemsize) for i in range(tiles.size)]
        tensor_core = self.emulator.emulator_tensor_core
        for k in range(0, depth, 16):
            tiles["a"] = a.data[:, k : k + 16].reshape(-1, 1, 16, 16).swapaxes(2, 3)
            tiles["b"] = b.data[k : k + 16].T.reshape(1, -1, 8, 16)
            for address in addresses:
                tensor_core(address, False, CAPABILITY)
        return TensorHandle(tiles["c"].transpose(0, 3, 1, 2).reshape(rows, columns), tl.float32)


def check_multiple(value: tl.tensor, multiple: int) -> tl.tensor:
    if (value.handle.data % multiple).any():
        raise ValueError(f"the compiler was promised multiples of {multiple}, but got {value.handle.data}")
    return value


def argument(parameter: Any, data: bytes) -> tl.tensor:
    kind = tl.str_to_ty(parameter.type, None)
    (number,) = np.frombuffer(data, interpreter._get_np_dtype(kind))
    value = tl.tensor(TensorHandle(np.array([number]), kind), kind)
    return check_multiple(value, parameter.multiple) if parameter.multiple > 1 else value


def run(launch: dict[str, Any], device: Device) -> None:
    from .variants import VARIANTS  # only now that gdc_wait is replaced

    (variant,) = (v for v in VARIANTS if (v.name, v.macros) == (launch["Name"], launch["Macros"]))
    *own, global_scratch, profile_scratch = map(base64.b64decode, launch["Arguments"])
    assert global_scratch == profile_scratch == bytes(8)
    names = list(inspect.signature(variant.kernel.fn).parameters)
    assert names == [p.name for p in variant.parameters] + list(variant.constants)
    device.memory = Memory(launch["Allocations"])
    arguments = [argument(parameter, data) for parameter, data in zip(variant.parameters, own, strict=True)]
    with np.errstate(all="ignore"):
        variant.kernel[(launch["Blocks"],)](*arguments, **variant.constants)
    device.memory.save()


def main() -> None:
    (emulator,) = sys.argv[1:]
    vars(importlib.import_module("triton.language.extra.cuda"))["gdc_wait"] = lambda: None  # launches do not overlap
    device = interpreter.interpreter_builder
    device.__class__ = Device
    device.emulator = ctypes.CDLL(emulator)
    patch_language = interpreter._patch_lang_core

    def patch_with_checked_hints(language: Any, scope: Any) -> None:
        patch_language(language, scope)
        scope.set_attr(language, "multiple_of", check_multiple)

    interpreter._patch_lang_core = patch_with_checked_hints
    for line in sys.stdin:
        run(json.loads(line), device)
        print(flush=True)


if __name__ == "__main__":
    main()
