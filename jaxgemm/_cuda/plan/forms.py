"""Other forms of a product, with the same result, for kernels that cannot take it as it is."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgemm._arrays.epilogue import sums_dtype
from jaxgemm._arrays.nibbles import RUN
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.layout import wants_swap
from jaxgemm._cuda.plan.product import Pass, Product, Tensor
from jaxgemm._spec.axes import swap_last_two
from jaxgemm._spec.formats import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    FORMATS,
    FP8_ROWS,
    FP8_SQUARES,
    FP8_WHOLE_ROWS,
    ceil_div,
)
from jaxgemm._spec.precision import is_highest

_LEAST_SLICE = 1024  # Of K. A shorter one is not worth the extra launch that sums the slices.
_LARGEST_TILE = 128 * 256
_BLOCK_FP8 = FP8_ROWS, FP8_SQUARES, FP8_WHOLE_ROWS
_WIDENED = {
    FORMATS["mxfp4"]: FP8_WHOLE_ROWS,
    FORMATS["int4_row"]: FP8_WHOLE_ROWS,
    FORMATS["int4_1x128"]: FP8_ROWS,
}


class Arithmetic(enum.Enum):
    """What dense operands are multiplied in."""

    HALF = enum.auto()
    TF32 = enum.auto()
    FLOAT32 = enum.auto()
    FLOAT64 = enum.auto()


def arithmetic(product: Product) -> Arithmetic:
    """The cheapest that keeps the product's bound, once its scaled operands are decoded."""
    highest, operands = is_highest(product.precision), (product.a, product.b)
    dense = [x.dtype for x in operands if not x.format]
    if F64 in (*dense, product.out.dtype):
        return Arithmetic.FLOAT64
    if F32 in dense:
        return Arithmetic.FLOAT32 if highest else Arithmetic.TF32
    rounds = highest and not all(format.is_exact_in_bf16 for format in product.formats)
    sums_factors = any(has_summed_factors(x, product) for x in operands)
    return Arithmetic.FLOAT32 if rounds or sums_factors else Arithmetic.HALF


def has_summed_factors(x: Tensor, product: Product) -> bool:
    sizes = zip(x.labels, x.factors or (), strict=False)
    return any(size != 1 and label in product.axes.summed for label, size in sizes)


def dense(product: Product, *taken: Arithmetic) -> Iterator[Product]:
    """The product with its operands decoded, if its arithmetic is one of those."""
    if (needed := arithmetic(product)) in taken:
        half = F16 if product.a.dtype == F16 else BF16
        dtype = {Arithmetic.HALF: half, Arithmetic.FLOAT64: F64}.get(needed, F32)
        yield oriented(product.replace(a=decoded(product.a, dtype), b=decoded(product.b, dtype)))


def oriented(product: Product) -> Product:
    """With the result's contiguous axis in the second operand."""
    return product.swapped() if not product.is_grouped and wants_swap(product) else product


def orders(product: Product) -> tuple[Product, ...]:
    return (product,) if product.is_grouped else (product, product.swapped())


def cast(x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else x.after(Pass.CAST, dtype=dtype)


def decoded(x: Tensor, dtype: np.dtype) -> Tensor:
    if x.format and dtype == BF16:
        # Without its tensor scale NVFP4 is exact in bf16, so that scale waits for the float32 sums.
        return x.after(Pass.DECODE, dtype=BF16, format=None)
    wide = x.after(Pass.DECODE, dtype=F32, format=None, factors=None) if x.format else x
    return cast(wide, dtype)


def sums_along_blocks(x: Tensor, product: Product) -> bool:
    """Whether the product sums along the stored rows of scaled values, and nothing else."""
    return x.format is not None and product.axes.summed == x.labels[-1:]


def can_stay_narrow(x: Tensor, product: Product) -> bool:
    """Square blocks also serve the other axis, after a transposition of their bytes."""
    return sums_along_blocks(x, product) or (x.is_square and product.axes.summed == x.labels[-2:-1])


def can_both_stay_narrow(product: Product) -> bool:
    """As two operands in block FP8."""
    both = product.a, product.b
    return all(x.format in _BLOCK_FP8 and can_stay_narrow(x, product) for x in both)


def narrow(x: Tensor, product: Product, reads_interleaved: bool = False) -> Tensor:
    """`x` undecoded, with its blocks along K."""
    if not sums_along_blocks(x, product):
        return x.after(Pass.TURN, labels=swap_last_two(x.labels), shape=swap_last_two(x.shape))
    return readable(x, reads_interleaved)


def readable(x: Tensor, reads_interleaved: bool) -> Tensor:
    """Kernels read only whole runs of a prepared operand."""
    stays = not x.interleaved or (reads_interleaved and x.shape[-1] % RUN == 0)
    return x if stays else x.after(Pass.PLAIN, prepared=False)


def with_row_scales(x: Tensor) -> Tensor:
    return x.after(Pass.ROW_SCALES, format=FP8_ROWS) if x.is_square else x


def in_blocks(x: Tensor) -> Tensor:
    """For a kernel that takes block FP8, but not one scale for each row."""
    return x.after(Pass.BLOCK_SCALES, format=FP8_ROWS) if x.format == FP8_WHOLE_ROWS else x


def with_factors(x: Tensor) -> Tensor:
    """For a kernel that takes FP8 with no scales."""
    if x.format != FP8_WHOLE_ROWS:
        return x
    return x.after(Pass.FACTORS, format=None, factors=(*x.shape[:-1], 1))


def with_four_bits_second(product: Product) -> Iterator[Product]:
    """Block FP8, times weights that FP8 can hold under one scale for each 128 of a row."""
    for order in orders(product) if arithmetic(product) is Arithmetic.HALF else ():
        a, b = order.a, order.b
        fits = a.format in (FP8_ROWS, FP8_WHOLE_ROWS) and b.format in _WIDENED
        if fits and all(sums_along_blocks(x, order) for x in (a, b)):
            yield order


def widened(product: Product) -> Iterator[Product]:
    """With such weights in FP8: see csrc/passes/widen/widen.h."""
    for order in with_four_bits_second(product):
        b = order.b
        is_whole = isinstance(b.shape[-1], int) and b.shape[-1] % RUN == 0
        if is_whole and b.format and oriented(order) is order:
            wide = b.after(Pass.WIDEN, dtype=E4M3, format=_WIDENED[b.format], prepared=False)
            yield order.replace(b=wide)


def with_floats_second(product: Product) -> Iterator[Product]:
    """For kernels that decode FP8 or FP4 in blocks, in their second operand or in both."""
    for form in with_weights_second(product, decodes_both=True):
        if not any(format.is_integer for format in form.formats):
            yield form.replace(a=in_blocks(form.a), b=in_blocks(form.b))


def with_weights_second(product: Product, decodes_both: bool = False) -> Iterator[Product]:
    """For kernels that decode their second operand, and with `decodes_both` a first one like it."""
    if arithmetic(product) is not Arithmetic.HALF:
        return
    for order in reversed(orders(product)):
        a, b = order.a, order.b
        if sums_along_blocks(b, order):
            is_alike = decodes_both and sums_along_blocks(a, order) and a.dtype == b.dtype
            first = narrow(a, order) if is_alike else decoded(a, BF16)
            yield order.replace(a=first, b=narrow(b, order, reads_interleaved=True))


def as_sums(product: Product, gpu: Gpu) -> Iterator[Product]:
    """The product itself, or batches of products that add up to it along a new label."""
    if _splits_in_two(product):
        yield _in_two_parts(product)
        return
    yield product
    summed = product.axes.summed
    if product.formats or product.is_grouped or len(summed) != 1:
        return
    # Only for a result that is too small to fill the GPU.
    depth, tiles = product.sizes[summed[0]], product.members * product.rows * product.cols
    if isinstance(depth, int) and depth >= 4 * _LEAST_SLICE:
        most = min(depth // _LEAST_SLICE, gpu.sm_count // ceil_div(tiles, _LARGEST_TILE))
        for power in range(1, int(math.log2(max(most, 1))) + 1):
            yield _in_slices(product, 2**power)


def _splits_in_two(product: Product) -> bool:
    """Whether the dense operand of a dense x scaled product goes in as two bf16 ones.

    Scales overflow f16, and two parts hold it exactly. They hold 16 bits of a float32, which beats
    TF32 provided that the scaled operand is exact in bf16 too.
    """
    if len(product.formats) != 1:
        return False
    dtype = (product.b if product.a.format else product.a).dtype
    is_enough = product.formats[0].is_exact_in_bf16 and not is_highest(product.precision)
    return dtype == F16 or (dtype == F32 and is_enough)


def _in_two_parts(product: Product) -> Product:
    label, at, out_at = product.axes.unused_label(), 0, 0
    x = product.b if product.a.format else product.a
    if product.is_grouped:  # Groups take the batch levels, so the parts join the rows or columns.
        at, out_at = x.labels.index(product.out.labels[-1]) if x is product.b else 2, 2
    parts = x.after(Pass.TWO_PARTS, dtype=BF16, **_with_axis(x, at, label, 2))
    other = product.a if product.a.format else product.b
    a, b = (other, parts) if product.is_grouped and x is product.b else (parts, other)
    return _summed_later(product.replace(a=a, b=b), out_at, label, 2)


def _in_slices(product: Product, count: int) -> Product:
    (k,), label = product.axes.summed, product.axes.unused_label()
    length = ceil_div(product.sizes[k], 8 * count) * 8

    def sliced(x: Tensor) -> Tensor:
        padded, part = (tuple((x.sizes | {k: n}).values()) for n in (count * length, length))
        x = x if padded == x.shape else x.after(Pass.PAD, shape=padded)
        changes = _with_axis(dataclasses.replace(x, shape=part), x.labels.index(k), label, count)
        return x.after(Pass.SLICE, **changes)

    return _summed_later(product.replace(a=sliced(product.a), b=sliced(product.b)), 0, label, count)


def _summed_later(product: Product, at: int, label: int, count: int) -> Product:
    changes = _with_axis(product.out, at, label, count)
    out = dataclasses.replace(product.out, dtype=sums_dtype(product.out.dtype), **changes)
    return product.replace(out=out, epilogue=None)


def _with_axis(x: Tensor, at: int, label: int, size: int) -> dict[str, Any]:
    labels, shape = (*x.labels[:at], label, *x.labels[at:]), (*x.shape[:at], size, *x.shape[at:])
    return {"labels": labels, "shape": shape}
