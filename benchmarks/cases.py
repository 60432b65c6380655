"""The benchmark cases. Sizes are batch, M, N, K unless noted."""

from typing import NamedTuple


class Case(NamedTuple):
    kind: str  # A dtype or a format.
    sizes: tuple[int, ...]
    label: str = ""
    axis: int = -1  # For `quantize`.
    in_mean: bool = True
    trains: bool = False  # For whole layers: with the gradients.
    top_k: int = 1
    layers: int = 1
    vocabulary: int = 0
    subscripts: str = ""  # For an einsum.

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.label}" if self.label else self.kind


def shrunk(cases: list[Case]) -> list[Case]:
    """A tiny case of each kind, for checking the benchmarks themselves on a CPU."""
    last_of_each_kind = {(case.kind, case.axis): case for case in cases}
    return [
        case._replace(
            sizes=tuple(map(min, case.sizes, (9,) * 6 if case.subscripts else (2, 32, 384, 512))),
            layers=1,
            vocabulary=min(case.vocabulary, 256),
        )
        for case in last_of_each_kind.values()
    ]


DENSE = [
    Case("bfloat16", (1, 4096, 4096, 4096)),
    Case("bfloat16", (1, 8192, 8192, 8192)),
    Case("bfloat16", (1, 4096, 14336, 4096)),
    Case("bfloat16", (64, 1024, 1024, 128)),
    Case("bfloat16", (32, 2048, 128, 2048)),
    Case("bfloat16", (2048, 64, 64, 64)),
    Case("bfloat16", (1, 16, 8192, 8192)),
    Case("bfloat16", (1, 2047, 3001, 1023), "odd sizes", in_mean=False),
    Case("float16", (16, 1024, 1024, 1024)),
    Case("float32", (1, 4096, 4096, 4096), "TF32"),
]

FLOAT32 = [
    *(
        Case("float32", sizes, "highest")
        for sizes in ((1, 8192, 8192, 8192), (1, 2048, 2048, 2048), (64, 512, 512, 512))
    ),
    Case("float32", (1, 3001, 2047, 5003), "highest"),
    Case("float32", (1, 1024, 1024, 65536), "highest, positive"),
    Case("float32", (1, 4096, 4096, 4096), "highest, wild", in_mean=False),
    *(Case("float32", (1, size, size, size), "default") for size in (8192, 4096)),
    Case("float32", (1, 4096, 4096, 4096), "default, wild", in_mean=False),
    *(Case("complex64", (1, 4096, 4096, 4096), precision) for precision in ("highest", "default")),
    Case("complex64", (1, 3000, 2500, 5000), "highest, adjoint"),
    Case("complex64", (64, 512, 512, 512), "highest"),
]

FLOAT64 = [
    Case("float64", (1, 4096, 4096, 4096)),
    Case("float64", (64, 512, 512, 512)),
    Case("float64", (160, 256, 256, 256)),
    Case("float64", (800, 96, 96, 96)),
    Case("float64", (1, 2047, 3001, 1023), "odd sizes"),
]

# Each letter has a size, in the alphabet's order.
EINSUMS = [
    Case(kind, sizes, f"`{subscripts}`", subscripts=subscripts)
    for kind, subscripts, sizes in (
        ("float32", "nui,uv->nvi", (3, 65536, 128, 128)),
        ("bfloat16", "abc,ade->bdce", (512, 256, 32, 256, 32)),
        ("float32", "bix,iox->box", (32, 64, 64, 4096)),
        ("bfloat16", "ikc,jkc->ijc", (128, 384, 384, 384)),
    )
]

BIAS_AND_GELU = [
    Case("bfloat16", (1, 4096, 4096, 4096)),
    Case("bfloat16", (1, 16, 8192, 8192)),
]

ACCUMULATE = [
    Case("bfloat16", (1, m, n, tokens))
    for m, n, tokens in ((4096, 4096, 256), (2048, 8192, 1024), (4096, 14336, 4096))
]

# These two have the sizes of `x`.
SYMMETRIC = [
    Case("bfloat16", (1, 4096, 14336)),
    Case("bfloat16", (16, 2048, 2048)),
    Case("float16", (64, 1024, 1024)),
    Case("float32", (4, 3072, 4096)),
    Case("float32 highest", (1, 4096, 4096)),
    Case("float64", (1, 4096, 4096)),
]

ORTHOGONALIZE = [
    Case("bfloat16", sizes) for sizes in ((32, 2048, 2048), (128, 768, 2048), (8, 2048, 8192))
]

# A matrix M x K.
AXPY = [Case(dtype, (1, 8192, 1, 8192)) for dtype in ("bfloat16", "float32", "float64")]

BLOCK_FP8 = [
    Case("block FP8", (1, 4096, 7168, 16384)),
    Case("block FP8", (1, 4096, 4096, 7168)),
    Case("block FP8", (1, 4096, 2112, 7168)),
    Case("block FP8", (1, 4096, 24576, 1536)),
    Case("block FP8", (1, 128, 7168, 16384)),
    Case("block FP8", (1, 16, 4096, 7168)),
    Case("block FP8", (16, 2048, 2048, 2048)),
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
    Case(format, (1, size, size, size))
    for format in ("mxfp8", "mxfp4", "nvfp4")
    for size in (4096, 8192)
]

QUANTIZED_WEIGHTS = [
    Case("mxfp8", (1, 16, 8192, 8192)),
    Case("mxfp4", (1, 1, 8192, 8192)),
    Case("mxfp4", (1, 16, 8192, 8192)),
    Case("nvfp4", (1, 16, 28672, 8192)),
    Case("mxfp4", (1, 128, 8192, 8192)),
    Case("mxfp4", (1, 4096, 8192, 8192)),
    *(Case("int8_row", (1, m, 8192, 8192)) for m in (1, 16)),
    Case("fp8_row", (1, 16, 8192, 8192)),
]

FOUR_BITS = [
    Case("bfloat16", (1, m, n, k))
    for n, k in ((8192, 8192), (28672, 4096), (4096, 14336))
    for m in (1, 16, 64, 256, 512, 2048)
]

ROW_SCALES = [Case("fp8_row", (1, 8192, 8192, 8192))]

# A matrix M x K.
QUANTIZE = [
    Case("mxfp8", (1, 8192, 1, 8192)),
    Case("mxfp4", (1, 8192, 1, 8192)),
    Case("nvfp4", (1, 8192, 1, 8192)),
    Case("fp8_1x128", (1, 8192, 1, 8192)),
    Case("fp8_row", (1, 8192, 1, 8192)),
    Case("mxfp8", (1, 8192, 1, 8192), label="axis=-2", axis=-2),
]

# The batch is the number of groups, which divide the M rows among them.
GROUPED = [
    Case("bfloat16", (8, 16384, 4096, 7168)),
    Case("bfloat16", (32, 8192, 2880, 2880)),
    Case("bfloat16", (32, 256, 2880, 2880)),
]

QUANTIZED_EXPERTS = [
    Case("block FP8", GROUPED[0].sizes),
    Case("mxfp4", GROUPED[-1].sizes, "weights"),
]

PORTABLE = [
    *(Case(format, (1, m, 8192, 8192)) for format in ("mxfp4", "int4_1x128") for m in (1, 16, 64)),
    *(Case(format, (1, m, 8192, 8192)) for format in ("fp8_128x128", "int8_row") for m in (1, 16)),
    *(Case("int4_1x128", (1, 16, n, k)) for n, k in ((28672, 4096), (4096, 14336))),
]

PORTABLE_GROUPED = [
    case._replace(trains=trains, label="training" * trains)
    for case in GROUPED[:2]
    for trains in (False, True)
]

TRAINING = [
    Case("fp8_block", (1, 8192, 14336, 4096)),
    Case("mxfp8", (1, 8192, 14336, 4096)),
]

# Sequences, the tokens in each, the MLP's width and the model's, which are Llama-3-8B's.
DECODING = [Case("mxfp4", (batch, 256, 14336, 4096)) for batch in (1, 16)]


# The sizes are 1, the tokens, the vocabulary and the model's width.
LOSS = [
    Case(kind, (1, 8192, *sizes), reduction, trains=True)
    for sizes in ((151936, 1024), (128256, 4096))
    for kind in ("bfloat16", "fp8_block")
    for reduction in ("none", "mean")
]
# These lie on both sides of the choice between the loss's routes.
HEADS = [
    Case(kind, (1, *sizes), "mean" if trains else "mean, no gradients", trains=trains)
    for trains in (True, False)
    for kind, sizes in (
        ("bfloat16", (200, 1500, 384)),
        ("bfloat16", (1200, 5000, 320)),
        ("bfloat16", (1800, 7200, 448)),
        ("bfloat16", (100000, 100, 192)),
        ("float16", (3000, 24000, 640)),
        ("float32", (3000, 24000, 640)),
    )
] + [
    Case(kind, (1, *sizes), "none", trains=True)
    for kind, sizes in (
        ("bfloat16", (8192, 50257, 768)),
        ("bfloat16", (100000, 1000, 1024)),
        ("float32", (1000, 8000, 256)),
        ("float32", (3000, 24000, 640)),
    )
]

# The sizes are 1, the tokens, the MLP's width and the model's.
MLP = [
    *(
        Case(kind, (1, *sizes), "training", trains=True)
        for sizes in ((8192, 14336, 4096), (16384, 5632, 2048))
        for kind in ("bfloat16", "bfloat16+fp8_block")
    ),
    *(
        Case(kind, (1, tokens, 14336, 4096))
        for kind, tokens in (
            ("mxfp4", 1),
            ("mxfp4", 16),
            ("fp8_128x128+fp8_block", 16),
            ("fp8_128x128+fp8_block", 2048),
            ("mxfp4+fp8_block", 2048),
        )
    ),
]

# The sizes are the experts, the tokens, an expert's width and the model's.
MOE = [
    *(
        Case(kind, sizes, f"top {k}, training", trains=True, top_k=k)
        for sizes, k in (
            ((128, 24576, 256, 1536), 8),
            ((128, 32768, 512, 4096), 8),
            ((64, 16384, 1280, 2560), 4),
        )
        for kind in ("bfloat16", "bfloat16+fp8_block")
    ),
    *(
        Case("mxfp4" + "+fp8_block" * (m > 64), (32, m, 2880, 2880), "gpt-oss-20b", top_k=4)
        for m in (1, 16, 64, 4096)
    ),
    *(
        Case("fp8_128x128+fp8_block", (128, m, 768, 2048), "Qwen3-30B-A3B", top_k=8)
        for m in (1, 16, 64, 4096)
    ),
]

FEW_TOKENS = [
    Case(kind, (count, m, n, d), name, top_k=k)
    for kind, name, count, k, n, d in (
        ("mxfp4", "gpt-oss-20b", 32, 4, 2880, 2880),
        ("fp8_128x128+fp8_block", "Qwen3-30B-A3B", 128, 8, 768, 2048),
        ("int4_1x128", "Qwen3-30B-A3B", 128, 8, 768, 2048),
        ("bfloat16", "Qwen3-30B-A3B", 128, 8, 768, 2048),
    )
    for m in (1, 2, 4)
]

ACCELERATE = [
    *(case._replace(label="decoding") for case in DECODING),
    *(
        Case(kind, (4, 2048, 14336, 4096), "training", trains=True)
        for kind in ("bfloat16+fp8_block", "bfloat16")
    ),
]

# The sizes are the batch, the tokens of each example, the MLP's width and the model's.
_GEMMA = Case("bfloat16", (8, 1024, 6912, 1152), "gemma", layers=6, vocabulary=262144)
_QWEN = Case("bfloat16", (16, 512, 6144, 2048), "qwen", layers=4, vocabulary=151936)
_VIT = Case("bfloat16", (128, 196, 4096, 1024), "vit", layers=4)
MODELS = [
    *(_GEMMA, _QWEN, _VIT),
    *(case._replace(kind="fp8_block") for case in (_VIT, _QWEN, _GEMMA)),
    _QWEN._replace(kind="mxfp8"),
]

# Here the second size is the length of the cache.
WHOLE_DECODING = [
    Case(kind, (batch, 1024, *widths), label, layers=8, vocabulary=1024)
    for kind, label, batch, widths in (
        ("int4_1x128", "llama-8b", 1, (14336, 4096)),
        ("int4_1x128", "llama-8b", 16, (14336, 4096)),
        ("int4_1x128", "qwen-0.6b", 1, (3072, 1024)),
        ("bfloat16", "llama-8b", 1, (14336, 4096)),
    )
]

# The sizes are the models, the rows of each, and a layer's width twice.
ENSEMBLES = [Case("bfloat16", x, layers=3) for x in ((10, 256, 512, 512), (1024, 128, 64, 64))]
