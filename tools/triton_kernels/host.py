# Code generated from the Go types by the tests of package kernel. DO NOT EDIT.
"""The constants that the kernels share with Go, and the sizes and offsets of its types in bytes."""

from triton.language import constexpr

PAGE_TOKENS = constexpr(16)
SPAN_TOKENS = constexpr(256)
LONG_SPANS_FROM = constexpr(8192)
LONG_SPAN_TOKENS = constexpr(1024)
FORMAT_F32 = constexpr(2)
FORMAT_BF16 = constexpr(0)
EXP_MIN = constexpr(-87.0)
EXP_MAX = constexpr(88.0)
EXP_ROUNDER = constexpr(12582912.0)
LOG2_E = constexpr(1.4426950216293335)
LN2_HIGH = constexpr(0.693145751953125)
LN2_LOW = constexpr(0.000001428606765330187)
EXP_SERIES = constexpr(
    (
        0.00019841270113829523,
        0.0013888889225199819,
        0.008333333767950535,
        0.0416666679084301,
        0.1666666716337204,
        0.5,
        1.0,
        1.0,
    )
)

SIZEOF_GROUPED_GEMM = constexpr(176)
GROUPED_GEMM_WEIGHTS = constexpr(0)
GROUPED_GEMM_SCALES = constexpr(16)
GROUPED_GEMM_BIAS = constexpr(48)
GROUPED_GEMM_X = constexpr(56)
GROUPED_GEMM_OUT = constexpr(72)
GROUPED_GEMM_SORTED = constexpr(88)
GROUPED_GEMM_MATRICES = constexpr(124)
GROUPED_GEMM_OUTPUTS = constexpr(128)
GROUPED_GEMM_INPUTS = constexpr(132)
GROUPED_GEMM_PITCH = constexpr(140)
GROUPED_GEMM_ASSIGNMENTS = constexpr(144)
GROUPED_GEMM_INPUT_STRIDE = constexpr(148)
GROUPED_GEMM_BLOCK_OUTPUTS = constexpr(152)
GROUPED_GEMM_DOWN = constexpr(160)
GROUPED_GEMM_ACROSS = constexpr(164)
GROUPED_GEMM_OUT_FORMAT = constexpr(168)
GROUPED_GEMM_LIMIT = constexpr(172)

OPERAND_DATA = constexpr(0)
OPERAND_STRIDE = constexpr(12)

SORTED_COUNT = constexpr(0)
SORTED_TILES = constexpr(8)
SORTED_ASSIGNMENTS = constexpr(16)

SIZEOF_EXPERT_TILE = constexpr(12)
EXPERT_TILE_MATRIX = constexpr(0)
EXPERT_TILE_FIRST = constexpr(4)
EXPERT_TILE_COUNT = constexpr(8)

STEP_ROW = constexpr(16)
STEP_SLOT = constexpr(96)
STEP_PAGES = constexpr(112)
STEP_SLOT_PAGES = constexpr(124)

SIZEOF_SLOT = constexpr(200)
SLOT_COMPUTED = constexpr(0)

SIZEOF_ROW = constexpr(56)
ROW_SLOT = constexpr(0)
ROW_OFFSET = constexpr(4)

ATTENTION_WORK_TILES = constexpr(0)
ATTENTION_WORK_TILE = constexpr(16)
ATTENTION_WORK_ROW = constexpr(32)
ATTENTION_WORK_COUNTERS = constexpr(48)

SIZEOF_TILE = constexpr(28)
TILE_SLOT = constexpr(0)
TILE_FIRST_ROW = constexpr(4)
TILE_QUERIES = constexpr(8)
TILE_FIRST = constexpr(12)
TILE_SPAN = constexpr(16)
TILE_END_SPAN = constexpr(20)
TILE_PART = constexpr(24)

SIZEOF_QUERY_ROW = constexpr(16)
QUERY_ROW_ROW = constexpr(0)
QUERY_ROW_PARTIAL = constexpr(4)
