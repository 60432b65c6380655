"""Tells a weight's format and orientation from the dtype and shape of its scales.

A block size is never found by dividing shapes, which misreads ragged weights: the scales must
have exactly the shape that a known format gives them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgemm._arrays.nibbles import pack
from jaxgemm._checkpoint.configs import Block
from jaxgemm._checkpoint.entry import packed_array
from jaxgemm._checkpoint.file import DTYPES, Deferred, Tensor
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._scaled.swizzle import from_tiles, swizzled_shape
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import (
    E2M1,
    E8M0,
    E8M0_CODES,
    F16,
    F32,
    FORMATS,
    FP8_ROWS,
    FP8_WHOLE_ROWS,
    Format,
    ceil_div,
)

PACKED = ("U8", "I8")
WIDE_SCALES = ("F32", "BF16", "F16")
E8M0_SCALES = ("U8", "F8_E8M0")
Shape = tuple[int, ...]


class Interpretation(NamedTuple):
    """One way to understand a weight and its scales."""

    format: Format
    transposed: bool  # Whether the blocks lie along the file's second to last axis.
    scales_shape: Shape  # This is their shape in the file.
    arrange: Callable[[np.ndarray], np.ndarray]  # It gives them the format's shape.

    def deferred(
        self, weight: Tensor, scales: Tensor, tensor_scale: np.ndarray | None
    ) -> ScaledArray:
        format, (*batch, rows, cols) = self.format, oriented(weight.shape, self.transposed)
        shape = (*batch, rows, cols * (2 if weight.dtype in PACKED else 1))
        stored = E8M0_CODES if scales.dtype in E8M0_SCALES else DTYPES[scales.dtype]
        dtype = stored if stored in format.scale_dtypes else F32

        def values() -> np.ndarray:
            codes = weight.array().mT if self.transposed else weight.array()
            if weight.dtype == "F4":  # The file packs it without regard to rows.
                return pack(codes)
            return codes.view(np.uint8) if weight.dtype in PACKED else codes

        def factors() -> np.ndarray:
            return self.arrange(scales.array().view(stored).astype(dtype, copy=False))

        if tensor_scale is not None:
            tensor_scale = np.broadcast_to(tensor_scale, batch)
        return packed_array(
            format,
            shape,
            values,
            scales=Deferred(format.scales_shape(shape), dtype, factors),
            transposed=self.transposed,
            tensor_scale=None if tensor_scale is None else Deferred.of(tensor_scale),
        )


def find_interpretation(
    weight: Tensor,
    scales: Tensor,
    *,
    fused: bool,
    out_axis: int,
    block: Block | None,
    swizzled: bool,
) -> Interpretation:
    """Only `fused` experts may be stored transposed. `block` is the config's FP8 block size."""
    element = E2M1 if weight.dtype in PACKED else DTYPES[weight.dtype]
    stored = {E8M0: E8M0_CODES, F16: F32}.get(DTYPES[scales.dtype], DTYPES[scales.dtype])
    blocked = (format for format in FORMATS.values() if format.block_cols)
    formats = [f for f in blocked if f.element == element and stored in f.scale_dtypes]
    candidates = [
        candidate
        for format in formats
        if element == E2M1 or block in (None, (format.block_rows, format.block_cols))
        for candidate in _by_block(weight, format, fused, swizzled)
    ]
    for format in (x for x in formats if x.is_mx and element != E2M1 and block == (32, 32)):
        candidates += (*_by_block(weight, format, fused, swizzled), _by_square(weight, format))
    known = ", ".join(f"{list(x.scales_shape)} for {x.format}" for x in candidates)
    if FP8_ROWS in formats and scales.dtype in WIDE_SCALES:
        is_one_block = scales.name.endswith("_inv") and max(weight.shape[-2:]) <= 128
        squares = [x for x in candidates if is_one_block and x.format.block_rows > 1]
        candidates = [*squares, *_by_channel(weight.shape, fused, out_axis, block), *candidates]
        known += f", or one scale for each of {weight.shape[out_axis]} outputs" * (block is None)
    for candidate in candidates:
        if candidate.scales_shape == scales.shape:
            return candidate
    hints = f"they need the shape {known}." if known else "no format has those dtypes."
    if block:
        hints += f" The config's block size is {list(block)}."
    if any(format.has_tensor_scale for format in formats):
        hints += f" If they are {'not ' * swizzled}swizzled, pass swizzled_scales={not swizzled}."
    raise ValueError(f"The scales {scales} do not fit {weight}: {hints}")


def _by_block(
    weight: Tensor, format: Format, fused: bool, swizzled: bool
) -> Iterator[Interpretation]:
    *batch, rows, cols = weight.shape
    per_byte = 2 if weight.dtype in PACKED else 1
    plain = format.scales_shape((*batch, rows, cols * per_byte))
    if swizzled and format.has_tensor_scale:
        tiles = swizzled_shape(plain)
        padded = (*batch, 128 * tiles[-4], 4 * tiles[-3])
        yield Interpretation(format, False, padded, lambda x: from_tiles(x.reshape(tiles), plain))
        return
    yield Interpretation(format, False, plain, lambda x: x)
    if format.block_rows > 1:  # ModelOpt keeps the axes that it reduced.
        kept = (*plain[:-1], 1, plain[-1], 1)
        yield Interpretation(format, False, kept, lambda x: x.reshape(plain))
    elif fused:
        down = format.scales_shape((cols, rows * per_byte))[-1]
        yield Interpretation(format, True, (*batch, down, cols), lambda x: x.mT)


def _by_square(weight: Tensor, format: Format) -> Interpretation:
    """A scale for each 32 x 32 is MXFP8's, with each row of scales repeated."""
    *batch, rows, cols = format.scales_shape(weight.shape)
    stored = *batch, ceil_div(rows, 32), cols
    return Interpretation(format, False, stored, lambda x: x.repeat(32, -2)[..., :rows, :])


def _by_channel(
    shape: Shape, fused: bool, out_axis: int, block: Block | None
) -> Iterator[Interpretation]:
    """One scale for each output, or one for each matrix, which is repeated for its outputs."""
    *batch, rows, cols = shape

    def spread(stored: Shape, transposed: bool) -> Interpretation:
        target = FP8_WHOLE_ROWS.scales_shape((*batch, cols, rows) if transposed else shape)
        kept = (*batch, cols) if stored == (*batch, 1, cols) else stored
        column = kept + (1,) * (len(shape) - len(kept))
        return Interpretation(
            FP8_WHOLE_ROWS, transposed, stored, lambda x: np.broadcast_to(x.reshape(column), target)
        )

    # These cannot be blocks of another size, so they stand whatever the config says.
    shapes = [(), (1,), (*batch,)]
    if block is None:
        shapes += [(*batch, n, *end) for n in (1, shape[out_axis]) for end in ((), (1,))]
    yield from (spread(stored, out_axis == -1) for stored in shapes)
    if fused and block is None:
        yield spread((*batch, 1, cols), True)


def read_tensor_scale(tensor: Tensor, batch: Shape) -> np.ndarray:
    single = math.prod(tensor.shape) == 1
    if tensor.dtype not in WIDE_SCALES or not (single or tensor.shape in (batch, (*batch, 1, 1))):
        raise ValueError(f"The global scale {tensor} must be one float for each matrix.")
    with np.errstate(all="ignore"):
        stored = tensor.array().astype(F32).reshape(() if single else batch)
        # compressed-tensors stores a divisor, and ModelOpt a factor.
        factor = np.asarray(1 / stored, F32) if tensor.name.endswith("_global_scale") else stored
    if not np.isfinite(factor).all():
        raise ValueError(f"The global scale {tensor} is {stored}, so no weight would be finite.")
    return factor
