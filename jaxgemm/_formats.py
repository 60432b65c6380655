"""The block-scaled formats."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

F32 = np.dtype(jnp.float32)
BF16 = np.dtype(jnp.bfloat16)
F16 = np.dtype(jnp.float16)
E4M3 = np.dtype(jnp.float8_e4m3fn)
E5M2 = np.dtype(jnp.float8_e5m2)
E2M1 = np.dtype(jnp.float4_e2m1fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
# E8M0 scales are held as their codes: that dtype has no zero, so padding or a zero update is NaN.
E8M0_CODES = np.dtype(jnp.uint8)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    name: str
    element: np.dtype
    scale_dtypes: tuple[np.dtype, ...]  # As stored. `quantize` makes the first.
    roundings: tuple[str, ...]  # The default first.
    block_cols: int
    block_rows: int = 1

    def __repr__(self) -> str:
        return self.name

    @property
    def is_mx(self) -> bool:
        return self.block_cols == 32

    @property
    def is_block_fp8(self) -> bool:
        return self.block_cols == 128

    @property
    def has_tensor_scale(self) -> bool:
        return self.name == "nvfp4"

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales, for values stored in `shape`."""
        *leading, cols = shape
        if leading:
            leading[-1] = ceil_div(leading[-1], self.block_rows)
        return (*leading, ceil_div(cols, self.block_cols))


FORMATS = {
    format.name: format
    for format in (
        Format("mxfp8", E4M3, (E8M0_CODES,), ("up", "down"), 32),
        Format("mxfp8_e5m2", E5M2, (E8M0_CODES,), ("up", "down"), 32),
        Format("mxfp4", E2M1, (E8M0_CODES,), ("up", "down"), 32),
        Format("nvfp4", E2M1, (E4M3,), ("nearest",), 16),
        Format("fp8_1x128", E4M3, (F32, BF16, E8M0_CODES), ("nearest", "up"), 128),
        Format("fp8_128x128", E4M3, (F32, BF16, E8M0_CODES), ("nearest", "up"), 128, 128),
    )
}
FP8_ROWS = FORMATS["fp8_1x128"]


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. Use one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[name]
