"""A product's operands, in the forms that the kernels read."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm._axes import Labels, swap_last_two
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda.call import Buffer, pad_to_multiples
from jaxgemm._cuda.conversions import dequantize
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.layout import View
from jaxgemm._cuda.notes import note
from jaxgemm._formats import BF16, F32
from jaxgemm._nibbles import RUN
from jaxgemm._resize import cropped

_LINE_ALIGNMENT = 128  # Bits, for TMA and for vector loads alike.


class Side(NamedTuple):
    values: jax.Array
    labels: Labels
    scales: Any = None  # For blocks along the last axis, which is the only summed one.
    scale_rows: int = 1  # The rows and the columns that share a scale.
    scale_cols: int = 128
    factors: Any = None  # They multiply the sums: one in all, or one for each row.
    interleaved: bool = False

    def with_row_scales(self) -> "Side":
        if self.scale_rows == 1:
            return self
        scales = self.scales.repeat(self.scale_rows, axis=-2)
        scales = cropped(scales, (*self.values.shape[:-1], scales.shape[-1]))
        return self._replace(scales=scales, scale_rows=1)

    def buffers(self, name: str, view: View, aligned: str = "line") -> dict[str, Buffer]:
        """`aligned` pads the contiguous axis ("line"), K as well ("line and K"), or nothing."""
        values, layout = view.to_buffer(self.values)
        line = _LINE_ALIGNMENT // jax.dtypes.itemsize_bits(values.dtype)
        padded = {"nothing": "", "line": layout[-1], "line and K": layout[-1] + "c"}[aligned]
        multiples = [line if axis in padded else 1 for axis in layout]
        buffers = {name: Buffer(pad_to_multiples(values, *multiples), layout)}
        if self.scales is not None:
            buffers[f"{name}_scales"] = view.to_buffer(self.scales)
        if self.factors is not None:
            sizes = dict(zip(self.labels, self.values.shape, strict=True))
            buffers[f"{name}_factors"] = view.broadcast_buffer(self.factors, sizes)
        return buffers

    def attributes(self) -> dict[str, int | str]:
        """As the second operand."""
        if self.scales is None:
            return {}
        return {
            "b_scale_rows": self.scale_rows,
            "b_scale_cols": self.scale_cols,
            "b_interleaved": int(self.interleaved),
        }


def sums_along_blocks(x: Operand, labels: Labels, summed: Labels) -> bool:
    """Whether the product sums along the stored rows of a scaled operand, and nothing else."""
    return isinstance(x, Blocks) and summed == labels[-1:]


def can_stay_narrow(x: Operand, labels: Labels, summed: Labels) -> bool:
    """Square blocks also serve the other axis, after a transposition of their bytes."""
    square = isinstance(x, Blocks) and x.format.block_rows > 1
    return sums_along_blocks(x, labels, summed) or (square and summed == labels[-2:-1])


def narrow(x: Blocks, labels: Labels, summed: Labels, keep_interleaved: bool = False) -> Side:
    """`x` undecoded."""
    if x.interleaved and not (keep_interleaved and x.shape[-1] % RUN == 0):
        note("copy: a prepared operand goes back to its plain order")
        x = x.plain()
    values, scales, factors = x.values, x.scales, _factors(x)
    if summed != labels[-1:]:
        note(f"copy: {x.format} {list(x.shape)} is transposed, since FP8 is read only along K")
        values, scales, labels = values.mT, scales.mT, swap_last_two(labels)
    blocking = x.format.block_rows, x.format.block_cols
    return Side(values, labels, scales, *blocking, factors, x.interleaved)


def decoded(x: Operand, labels: Labels, dtype: np.dtype, gpu: Gpu) -> Side:
    if not isinstance(x, Blocks):
        return Side(x.astype(dtype), labels)
    note(f"copy: {x.format} {list(x.shape)} is decoded to {dtype}")
    # Without its tensor scale NVFP4 is exact in bf16, so that scale waits for the float32 sums.
    factors = _factors(x) if dtype == BF16 else None
    x = x if factors is None else x.replace(tensor_scale=None)
    values = dequantize(x, gpu=gpu, dtype=dtype if dtype == BF16 else F32, transposed=False)
    return Side(values.astype(dtype), labels, factors=factors)


def tensor_scale_is_summed(x: Operand, labels: Labels, summed: Labels) -> bool:
    if not isinstance(x, Blocks) or x.tensor_scale is None:
        return False
    return any(n != 1 and k in summed for k, n in zip(labels, x.tensor_scale.shape, strict=False))


def _factors(x: Blocks) -> jax.Array | None:
    return None if x.tensor_scale is None else x.broadcastable_tensor_scale()
