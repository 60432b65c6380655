"""The block-scaled formats."""

import dataclasses
import enum
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

C64 = np.dtype(np.complex64)
F64 = np.dtype(np.float64)
F32 = np.dtype(jnp.float32)
BF16 = np.dtype(jnp.bfloat16)
F16 = np.dtype(jnp.float16)
E4M3 = np.dtype(jnp.float8_e4m3fn)
E5M2 = np.dtype(jnp.float8_e5m2)
E2M1 = np.dtype(jnp.float4_e2m1fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
I4 = np.dtype(jnp.int4)
I8 = np.dtype(jnp.int8)
I32 = np.dtype(jnp.int32)
# E8M0 scales are held as their codes: that dtype has no zero, so padding or a zero update is NaN.
E8M0_CODES = np.dtype(jnp.uint8)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Rule(enum.Enum):
    """How a block gets its scale: see `_portable/quantize.py`."""

    MX = enum.auto()
    NVFP4 = enum.auto()
    BLOCK_FP8 = enum.auto()
    FP8_ROW = enum.auto()
    INTEGER = enum.auto()


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    name: str
    rule: Rule
    element: np.dtype
    scale_dtypes: tuple[np.dtype, ...]  # These are the stored types. `quantize` gives the first.
    roundings: tuple[str, ...]  # The first is the default.
    block_cols: int | None  # With None, a block is a whole row.
    block_rows: int = 1
    since: int = 1  # The first version of prepared layouts, and of files, that holds it.

    def __repr__(self) -> str:
        return self.name

    @property
    def is_mx(self) -> bool:
        return self.rule is Rule.MX

    @property
    def is_block_fp8(self) -> bool:
        return self.rule is Rule.BLOCK_FP8

    @property
    def is_integer(self) -> bool:
        return self.rule is Rule.INTEGER

    @property
    def has_tensor_scale(self) -> bool:
        return self.rule is Rule.NVFP4

    @property
    def is_exact_in_bf16(self) -> bool:
        """Whether bf16 holds each value times its block's scale exactly."""
        return F32 not in self.scale_dtypes

    @property
    def has_nibbles(self) -> bool:
        """Whether two values share a byte. `prepare` reorders only those."""
        return self.element in (E2M1, I4)

    def block_length(self, cols: int) -> int:
        return self.block_cols or cols

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales, for values stored in `shape`."""
        *leading, cols = shape
        if leading:
            leading[-1] = ceil_div(leading[-1], self.block_rows)
        return (*leading, ceil_div(cols, self.block_cols) if self.block_cols else 1)

    def refines(self, other: "Format") -> bool:
        """Whether it holds all that `other` does, once the scales are repeated."""
        if self.element != other.element or self.is_exact_in_bf16 or other.is_exact_in_bf16:
            return self == other
        fits = not other.block_cols or (self.block_cols and other.block_cols % self.block_cols == 0)
        return bool(fits) and other.block_rows % self.block_rows == 0


_ANY_SCALES = F32, BF16, E8M0_CODES
_ROW_SCALES, _GROUP_SCALES = (F32, BF16, F16), (BF16, F16, F32)
FORMATS = {
    format.name: format
    for format in (
        Format("mxfp8", Rule.MX, E4M3, (E8M0_CODES,), ("up", "down"), 32),
        Format("mxfp8_e5m2", Rule.MX, E5M2, (E8M0_CODES,), ("up", "down"), 32),
        Format("mxfp4", Rule.MX, E2M1, (E8M0_CODES,), ("up", "down"), 32),
        Format("nvfp4", Rule.NVFP4, E2M1, (E4M3,), ("nearest",), 16),
        Format("fp8_1x128", Rule.BLOCK_FP8, E4M3, _ANY_SCALES, ("nearest", "up"), 128),
        Format("fp8_128x128", Rule.BLOCK_FP8, E4M3, _ANY_SCALES, ("nearest", "up"), 128, 128),
        Format("fp8_row", Rule.FP8_ROW, E4M3, _ROW_SCALES, ("nearest",), None, since=2),
        *(
            Format(f"{element}_{blocks}", Rule.INTEGER, element, scales, ("up",), cols, since=2)
            for element in (I4, I8)
            for blocks, scales, cols in (
                *((f"1x{cols}", _GROUP_SCALES, cols) for cols in (32, 64, 128)),
                ("row", _ROW_SCALES, None),
            )
        ),
    )
}
FP8_ROWS, FP8_SQUARES = FORMATS["fp8_1x128"], FORMATS["fp8_128x128"]
FP8_WHOLE_ROWS = FORMATS["fp8_row"]


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. Use one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[name]
