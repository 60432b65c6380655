"""The benchmark cases. Sizes are batch, M, N, K unless noted; a goal is a speed-up over peers."""

from typing import NamedTuple


class Case(NamedTuple):
    kind: str  # A dtype or a format.
    sizes: tuple[int, int, int, int]
    goal: float | None = None
    label: str = ""
    axis: int = -1  # For `quantize`.
    in_mean: bool = True
    trains: bool = False  # For whole layers: with the gradients.
    top_k: int = 1

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.label}" if self.label else self.kind


def shrunk(cases: list[Case]) -> list[Case]:
    """A tiny case of each kind, for checking the benchmarks themselves on a CPU."""
    last_of_each_kind = {(case.kind, case.axis): case for case in cases}
    return [
        case._replace(sizes=tuple(map(min, case.sizes, (2, 32, 384, 512))))
        for case in last_of_each_kind.values()
    ]


DENSE = [
    Case("bfloat16", (1, 4096, 4096, 4096), 0.95),
    Case("bfloat16", (1, 8192, 8192, 8192), 0.95),
    Case("bfloat16", (1, 4096, 14336, 4096), 0.95),
    Case("bfloat16", (64, 1024, 1024, 128), 0.95),
    Case("bfloat16", (32, 2048, 128, 2048), 0.95),
    Case("bfloat16", (2048, 64, 64, 64), 0.95),
    Case("bfloat16", (1, 16, 8192, 8192), 0.95),
    Case("bfloat16", (1, 2047, 3001, 1023), 2.3, "odd sizes", in_mean=False),
    Case("float16", (16, 1024, 1024, 1024), 0.95),
    Case("float32", (1, 4096, 4096, 4096), 0.95, "TF32"),
]

FLOAT64 = [Case("float64", (1, 4096, 4096, 4096), 0.85)]

BIAS_AND_GELU = [
    Case("bfloat16", (1, 4096, 4096, 4096), 1.0),
    Case("bfloat16", (1, 16, 8192, 8192), 1.0),
]

ACCUMULATE = [
    Case("bfloat16", (1, m, n, tokens), 1.0)
    for m, n, tokens in ((4096, 4096, 256), (2048, 8192, 1024), (4096, 14336, 4096))
]

# A matrix M x K.
AXPY = [Case(dtype, (1, 8192, 1, 8192)) for dtype in ("bfloat16", "float32", "float64")]

BLOCK_FP8 = [
    Case("block FP8", (1, 4096, 7168, 16384), 1.11),
    Case("block FP8", (1, 4096, 4096, 7168), 1.11),
    Case("block FP8", (1, 4096, 2112, 7168), 1.18),
    Case("block FP8", (1, 4096, 24576, 1536), 1.11),
    Case("block FP8", (1, 128, 7168, 16384), 1.10),
    Case("block FP8", (1, 16, 4096, 7168), 1.15),
    Case("block FP8", (16, 2048, 2048, 2048), 1.20),
]

MODEL_LAYERS = [
    Case("block FP8", (1, m, n, k), label=label)
    for label, m, n, k in (
        ("Llama-3-8B qkv", 1, 6144, 4096),
        ("Llama-3-8B gate+up", 32, 28672, 4096),
        ("Llama-3-8B down", 512, 4096, 14336),
        ("Llama-3-8B out", 16384, 4096, 4096),
        ("Llama-3-8B head", 8, 128256, 4096),
        ("Llama-3-70B qkv", 2048, 10240, 8192),
        ("Llama-3-70B down", 64, 8192, 28672),
        ("Llama-3-70B out", 256, 8192, 8192),
        ("DeepSeek-V3 q down", 1024, 1536, 7168),
        ("DeepSeek-V3 kv down", 8192, 576, 7168),
        ("DeepSeek-V3 kv up", 2048, 32768, 512),
        ("DeepSeek-V3 expert down", 384, 7168, 2048),
        ("DeepSeek-V3 dense down", 4, 7168, 18432),
        ("Qwen3-32B gate+up", 1024, 51200, 5120),
        ("Qwen3-32B down", 3000, 5120, 25600),
        ("Qwen3-32B out", 96, 5120, 8192),
        ("Qwen2.5-7B qkv", 8192, 4608, 3584),
        ("Qwen2.5-7B down", 192, 3584, 18944),
        ("Gemma-2-9B up", 768, 14336, 3584),
        ("Qwen3-30B-A3B expert up", 16384, 1536, 2048),
    )
]

MICROSCALING = [
    Case(format, (1, size, size, size), goal)
    for format, size, goal in (
        ("mxfp8", 4096, 1.5),
        ("mxfp8", 8192, 1.5),
        ("mxfp4", 4096, 1.7),
        ("mxfp4", 8192, 1.7),
        ("nvfp4", 4096, 1.05),
        ("nvfp4", 8192, 1.0),
    )
]

QUANTIZED_WEIGHTS = [
    Case("mxfp8", (1, 16, 8192, 8192), 1.8),
    Case("mxfp4", (1, 1, 8192, 8192), 2.6),
    Case("mxfp4", (1, 16, 8192, 8192), 2.7),
    Case("nvfp4", (1, 16, 28672, 8192), 3.0),
    Case("mxfp4", (1, 128, 8192, 8192), 1.5),
    Case("mxfp4", (1, 4096, 8192, 8192), 0.9),
    *(Case("int8_row", (1, m, 8192, 8192), 1.75) for m in (1, 16)),
    Case("fp8_row", (1, 16, 8192, 8192)),
]

FOUR_BITS = [
    Case("bfloat16", (1, m, n, k))
    for n, k in ((8192, 8192), (28672, 4096), (4096, 14336))
    for m in (1, 16, 64, 256, 512, 2048)
]

ROW_SCALES = [Case("fp8_row", (1, 8192, 8192, 8192), 1.0)]

# A matrix M x K. The goals are 0.85 and 0.75 of a copy's time.
QUANTIZE = [
    Case("mxfp8", (1, 8192, 1, 8192), 1 / 0.85),
    Case("mxfp4", (1, 8192, 1, 8192), 1 / 0.75),
    Case("nvfp4", (1, 8192, 1, 8192)),
    Case("fp8_1x128", (1, 8192, 1, 8192)),
    Case("fp8_row", (1, 8192, 1, 8192)),
    Case("mxfp8", (1, 8192, 1, 8192), label="axis=-2", axis=-2),
]

# The batch is the number of groups, which share the M rows.
GROUPED = [
    Case("bfloat16", (8, 16384, 4096, 7168), 1.0),
    Case("bfloat16", (32, 8192, 2880, 2880), 1.15),
    Case("bfloat16", (32, 256, 2880, 2880), 1.15),
]

QUANTIZED_EXPERTS = [
    Case("block FP8", GROUPED[0].sizes, 1.6),
    Case("mxfp4", GROUPED[-1].sizes, 2.5, "weights"),
]

PORTABLE = [
    *(
        Case(format, (1, m, 8192, 8192), goal)
        for format in ("mxfp4", "int4_1x128")
        for m, goal in ((1, 2.2), (16, 2.2), (64, 1.3))
    ),
    *(
        Case(format, (1, m, 8192, 8192), 1.6)
        for format in ("fp8_128x128", "int8_row")
        for m in (1, 16)
    ),
    *(Case("int4_1x128", (1, 16, n, k)) for n, k in ((28672, 4096), (4096, 14336))),
]

PORTABLE_GROUPED = [
    case._replace(goal=1 / 1.15, trains=trains, label="training" * trains)
    for case in GROUPED[:2]
    for trains in (False, True)
]

TRAINING = [
    Case("fp8_block", (1, 8192, 14336, 4096), 1.45),
    Case("mxfp8", (1, 8192, 14336, 4096)),
]

# Sequences, the tokens in each, the MLP's width and the model's, which are Llama-3-8B's.
DECODING = [Case("mxfp4", (batch, 256, 14336, 4096), 2.2) for batch in (1, 16)]
TRAINING_STEP = [Case(recipe, (4, 2048, 14336, 4096)) for recipe in ("fp8_block", "mxfp8")]

# 1 x tokens x n x d.
MLP = [
    *(
        Case(kind, (1, *sizes), goal, "training", trains=True)
        for sizes, goals in (
            ((8192, 14336, 4096), (1.06, 1.68)),
            ((16384, 5632, 2048), (1.1, 1.55)),
        )
        for kind, goal in zip(("bfloat16", "bfloat16+fp8_block"), goals, strict=True)
    ),
    *(
        Case(kind, (1, tokens, 14336, 4096), goal)
        for kind, tokens, goal in (
            ("mxfp4", 1, 3.1),
            ("mxfp4", 16, 3.2),
            ("fp8_128x128+fp8_block", 16, 1.95),
            ("fp8_128x128+fp8_block", 2048, 1.7),
            ("mxfp4+fp8_block", 2048, 1.35),
        )
    ),
]

# Experts x tokens x n x d.
MOE = [
    *(
        Case(kind, sizes, goal, f"top {k}, training", trains=True, top_k=k)
        for sizes, k, goals in (
            ((128, 24576, 256, 1536), 8, (0.72, 0.72)),
            ((128, 32768, 512, 4096), 8, (0.8, 0.98)),
            ((64, 16384, 1280, 2560), 4, (0.82, 1.02)),
        )
        for kind, goal in zip(("bfloat16", "bfloat16+fp8_block"), goals, strict=True)
    ),
    *(
        Case("mxfp4" + "+fp8_block" * (m > 64), (32, m, 2880, 2880), goal, "gpt-oss-20b", top_k=4)
        for m, goal in ((1, 0.68), (16, 0.85), (64, 0.85), (4096, 1.05))
    ),
    *(
        Case("fp8_128x128+fp8_block", (128, m, 768, 2048), goal, "Qwen3-30B-A3B", top_k=8)
        for m, goal in ((1, 0.68), (16, 0.9), (64, 0.9), (4096, 1.05))
    ),
]

ACCELERATE = [
    *(case._replace(goal=2.3, label="decoding") for case in DECODING),
    *(
        Case(kind, TRAINING_STEP[0].sizes, goal, "training", trains=True)
        for kind, goal in (("bfloat16+fp8_block", 1.48), ("bfloat16", 1.0))
    ),
]
