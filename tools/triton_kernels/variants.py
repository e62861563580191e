"""Lists the variants that are compiled. Every size of a model is an argument, so these serve all models."""

from dataclasses import dataclass
from typing import Any

from .attention import triton_paged_attention
from .grouped_gemm import triton_grouped_gemm


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    # The compiler may assume that the argument is a multiple of this. A pointer counts bytes.
    multiple: int = 1


@dataclass(frozen=True)
class Variant:
    kernel: Any
    parameters: tuple[Parameter, ...]
    constants: dict[str, int]
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def macros(self) -> str:
        """Returns the constants as in a kernel.Spec."""
        return " ".join(f"{name}={value}" for name, value in self.constants.items())


GROUPED_GEMM = (Parameter("live_rows", "*i32"), Parameter("gemms", "*i8"), Parameter("gemm_count", "i32"))

PAGED_ATTENTION = (
    Parameter("step", "*i8"),
    Parameter("work", "*i8"),
    Parameter("tile_list", "i32"),
    Parameter("queries", "*bf16", 16),
    Parameter("query_stride", "i32", 16),
    Parameter("cache", "*bf16", 16),
    Parameter("page_stride", "i32", 16),
    Parameter("table_at", "i32"),
    Parameter("kv_heads", "i32"),
    Parameter("group", "i32"),
    Parameter("window", "i32"),
    Parameter("scale", "fp32"),
    Parameter("partials", "*fp32", 16),
    Parameter("out", "i64"),  # an address, since its type varies
    Parameter("out_stride", "i32", 16),
    Parameter("out_format", "i32"),
)

# Triton waits for each FP8 chain before it widens the next weights. Two of the lower tiles fit an SM, so that one's
# arithmetic hides the other's waits. The taller tile loads a third less for each multiply-add.
VARIANTS = [
    Variant(
        triton_grouped_gemm,
        GROUPED_GEMM,
        {"SCALE_BLOCK": scale_block, "GATED": gated, "HEIGHT": height},
        warps=height // 16,
        stages=4,
    )
    for scale_block in (0, 64, 128)
    for gated in (0, 1)
    for height in (64, 128)
] + [
    # Of five stages, two wait for the page table and two for the keys.
    Variant(triton_paged_attention, PAGED_ATTENTION, {"DIM": dim, "HEIGHT": 128}, warps=8, stages=5)
    for dim in (128, 256)
]
