"""A product's operands, in the forms that the kernels read."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm._axes import Labels, swap_last_two
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda import repack
from jaxgemm._cuda.call import Buffer, pad_to_multiples
from jaxgemm._cuda.conversions import dequantize
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.layout import View
from jaxgemm._cuda.notes import note
from jaxgemm._formats import BF16, F32
from jaxgemm._nibbles import RUN
from jaxgemm._resize import cropped


class Padding(enum.Enum):
    NONE = enum.auto()
    LINES = enum.auto()  # The contiguous axis, to a multiple of 16 bytes or more,
    TIGHT = enum.auto()  # or to the very next one.
    PORTABLE = enum.auto()  # K as well, and by XLA.


class Side(NamedTuple):
    values: Any  # An array, or Blocks that are yet to be decoded to bf16.
    labels: Labels
    scales: Any = None  # For blocks along the last axis, which is the only summed one.
    scale_rows: int = 1  # The rows and the columns that share a scale.
    scale_cols: int = 128
    factors: Any = None  # They multiply the sums: one in all, or one for each row.
    interleaved: bool = False

    @property
    def dtype(self) -> np.dtype:
        return BF16 if isinstance(self.values, Blocks) else self.values.dtype

    @property
    def is_aligned(self) -> bool:
        """Whether its lines, as they lie or once decoded, need no padding."""
        if isinstance(self.values, Blocks):
            return True
        length = next((size for size in reversed(self.values.shape) if size != 1), 1)
        return repack.is_aligned(length, self.dtype)

    def with_row_scales(self) -> "Side":
        if self.scale_rows == 1:
            return self
        scales = self.scales.repeat(self.scale_rows, axis=-2)
        scales = cropped(scales, (*self.values.shape[:-1], scales.shape[-1]))
        return self._replace(scales=scales, scale_rows=1)

    def buffers(self, name: str, view: View, gpu: Gpu, padding: Padding) -> dict[str, Buffer]:
        buffers = {name: self._values_buffer(view, gpu, padding)}
        if self.scales is not None:
            buffers[f"{name}_scales"] = view.to_buffer(self.scales)
        if self.factors is not None:
            sizes = dict(zip(self.labels, self.values.shape, strict=True))
            buffers[f"{name}_factors"] = view.broadcast_buffer(self.factors, sizes)
        return buffers

    def _values_buffer(self, view: View, gpu: Gpu, padding: Padding) -> Buffer:
        values, layout, tight = self.values, view.layout, padding is Padding.TIGHT
        sizes = dict(zip(self.labels, values.shape, strict=True))
        shape = view.shape(sizes)
        # Where XLA transposes, it pads in the same pass.
        in_call = padding is not Padding.PORTABLE and not view.transposes(sizes)
        in_call = in_call and repack.can_repack(shape)
        if isinstance(values, Blocks):
            if in_call and shape[-1] == values.shape[-1]:
                return repack.workspace(values, shape, layout, tight)
            values = dequantize(values, gpu=gpu, dtype=BF16, transposed=False)
        buffer = view.to_buffer(values)
        if padding is Padding.NONE:
            return buffer
        if in_call and not repack.is_aligned(shape[-1], values.dtype):
            return repack.workspace(buffer.array, shape, layout, tight)
        padded = layout[-1] + "c" * (padding is Padding.PORTABLE)
        unit = 8 * repack.UNIT_BYTES // jax.dtypes.itemsize_bits(values.dtype)
        multiples = [unit if axis in padded else 1 for axis in layout]
        return Buffer(pad_to_multiples(buffer.array, *multiples), layout)


def scale_attributes(a: Side, b: Side) -> dict[str, int | str]:
    attributes: dict[str, int | str] = {}
    if a.scales is not None:
        attributes["a_scale_cols"] = a.scale_cols
    if b.scales is not None:
        attributes |= {
            "b_scale_rows": b.scale_rows,
            "b_scale_cols": b.scale_cols,
            "b_interleaved": int(b.interleaved),
        }
    return attributes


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
    if dtype == BF16:
        # Without its tensor scale NVFP4 is exact in bf16, so that scale waits for the float32 sums.
        return Side(x.replace(tensor_scale=None), labels, factors=_factors(x))
    return Side(dequantize(x, gpu=gpu, dtype=F32, transposed=False).astype(dtype), labels)


def tensor_scale_is_summed(x: Operand, labels: Labels, summed: Labels) -> bool:
    if not isinstance(x, Blocks) or x.tensor_scale is None:
        return False
    return any(n != 1 and k in summed for k, n in zip(labels, x.tensor_scale.shape, strict=False))


def _factors(x: Blocks) -> jax.Array | None:
    return None if x.tensor_scale is None else x.broadcastable_tensor_scale()
