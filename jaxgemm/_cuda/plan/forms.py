"""Other forms of a product, with the same result, for kernels that cannot take it as it is."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.nibbles import RUN
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.gemm import Gemm, Rewrite, Tensor
from jaxgemm._cuda.plan.layout import wants_swap
from jaxgemm._spec.axes import swap_last_two
from jaxgemm._spec.formats import (
    BF16,
    C64,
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

_LEAST_SLICE = 1024  # A shorter slice of K is not worth the extra launch that sums the slices.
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


def arithmetic(gemm: Gemm) -> Arithmetic:
    """The cheapest arithmetic that keeps the error bound, once the operands are decoded."""
    highest, operands = is_highest(gemm.precision), (gemm.a, gemm.b)
    dense = [x.dtype for x in operands if not x.format]
    if F64 in (*dense, gemm.out.dtype):
        return Arithmetic.FLOAT64
    if F32 in dense or C64 in dense:
        return Arithmetic.FLOAT32 if highest else Arithmetic.TF32
    rounds = highest and not all(format.is_exact_in_bf16 for format in gemm.formats)
    sums_factors = any(has_summed_factors(x, gemm) for x in operands)
    return Arithmetic.FLOAT32 if rounds or sums_factors else Arithmetic.HALF


def has_summed_factors(x: Tensor, gemm: Gemm) -> bool:
    sizes = zip(x.labels, x.factors or (), strict=False)
    return any(size != 1 and label in gemm.axes.summed for label, size in sizes)


def dense(gemm: Gemm, *taken: Arithmetic) -> Iterator[Gemm]:
    """The product with its operands decoded, if its arithmetic is one of those."""
    if (needed := arithmetic(gemm)) in taken and gemm.is_complex:
        # A real operand comes first, even if the result must then be transposed.
        yield next(x for x in (oriented(gemm), gemm, gemm.swapped()) if x.b.dtype == C64)
    elif needed in taken:
        half = F16 if gemm.a.dtype == F16 else BF16
        dtype = {Arithmetic.HALF: half, Arithmetic.FLOAT64: F64}.get(needed, F32)
        yield oriented(gemm.replace(a=decoded(gemm.a, dtype), b=decoded(gemm.b, dtype)))


def oriented(gemm: Gemm) -> Gemm:
    """Swaps the operands if need be, so that the second has the result's contiguous axis."""
    return gemm.swapped() if not gemm.is_grouped and wants_swap(gemm) else gemm


def orders(gemm: Gemm) -> tuple[Gemm, ...]:
    return (gemm,) if gemm.is_grouped else (gemm, gemm.swapped())


def cast(x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else x.after(Rewrite.CAST, dtype=dtype)


def decoded(x: Tensor, dtype: np.dtype) -> Tensor:
    if x.format and dtype == BF16:
        # NVFP4 is exact in bf16 without its tensor scale, so that multiplies the accumulator.
        return x.after(Rewrite.DECODE, dtype=BF16, format=None)
    wide = x.after(Rewrite.DECODE, dtype=F32, format=None, factors=None) if x.format else x
    return cast(wide, dtype)


def sums_along_blocks(x: Tensor, gemm: Gemm) -> bool:
    """Whether the product sums along the stored rows of scaled values, and nothing else."""
    return x.format is not None and gemm.axes.summed == x.labels[-1:]


def can_stay_narrow(x: Tensor, gemm: Gemm) -> bool:
    """Square blocks also serve the other axis, after a transposition of their bytes."""
    return sums_along_blocks(x, gemm) or (x.is_square and gemm.axes.summed == x.labels[-2:-1])


def can_both_stay_narrow(gemm: Gemm) -> bool:
    """Whether both operands are in block FP8, and can be multiplied without decoding."""
    both = gemm.a, gemm.b
    return all(x.format in _BLOCK_FP8 and can_stay_narrow(x, gemm) for x in both)


def narrow(x: Tensor, gemm: Gemm, reads_interleaved: bool = False) -> Tensor:
    """`x` undecoded, with its blocks along K."""
    if not sums_along_blocks(x, gemm):
        labels, shape = swap_last_two(x.labels), swap_last_two(x.shape)
        return x.after(Rewrite.TRANSPOSE, labels=labels, shape=shape)
    return readable(x, reads_interleaved)


def readable(x: Tensor, reads_interleaved: bool) -> Tensor:
    """Kernels read only whole runs of a prepared operand."""
    stays = not x.interleaved or (reads_interleaved and x.shape[-1] % RUN == 0)
    return x if stays else x.after(Rewrite.PLAIN, prepared=False)


def with_row_scales(x: Tensor) -> Tensor:
    return x.after(Rewrite.ROW_SCALES, format=FP8_ROWS) if x.is_square else x


def in_blocks(x: Tensor) -> Tensor:
    """Repeats a row's one scale for each block, for a kernel that takes only block FP8."""
    return x.after(Rewrite.BLOCK_SCALES, format=FP8_ROWS) if x.format == FP8_WHOLE_ROWS else x


def with_factors(gemm: Gemm) -> Gemm:
    """Moves a row's one scale to the epilogue, for a kernel that takes FP8 with no scales."""

    def moved(x: Tensor) -> Tensor:
        bare = x.after(Rewrite.FACTORS, format=None, factors=(*x.shape[:-1], 1))
        return bare if x.format == FP8_WHOLE_ROWS else x

    return gemm.replace(a=moved(gemm.a), b=moved(gemm.b))


def with_four_bits_second(gemm: Gemm) -> Iterator[Gemm]:
    """Finds block FP8 times 4-bit weights that FP8 can hold with a scale for each 128."""
    for order in orders(gemm) if arithmetic(gemm) is Arithmetic.HALF else ():
        a, b = order.a, order.b
        fits = a.format in (FP8_ROWS, FP8_WHOLE_ROWS) and b.format in _WIDENED
        if fits and all(sums_along_blocks(x, order) for x in (a, b)):
            yield order


def widened(gemm: Gemm) -> Iterator[Gemm]:
    """The same product with its 4-bit weights widened to FP8: see csrc/passes/widen/widen.h."""
    for order in with_four_bits_second(gemm):
        b = order.b
        is_whole = isinstance(b.shape[-1], int) and b.shape[-1] % RUN == 0
        if is_whole and b.format and oriented(order) is order:
            wide = b.after(Rewrite.WIDEN, dtype=E4M3, format=_WIDENED[b.format], prepared=False)
            yield order.replace(b=wide)


def with_floats_second(gemm: Gemm) -> Iterator[Gemm]:
    """The forms for kernels that decode blocks of FP8 or FP4, in one operand or in both."""
    for form in with_weights_second(gemm, decodes_both=True):
        if not any(format.is_integer for format in form.formats):
            yield form.replace(a=in_blocks(form.a), b=in_blocks(form.b))


def with_weights_second(gemm: Gemm, decodes_both: bool = False) -> Iterator[Gemm]:
    """The forms for kernels that decode their second operand, or with `decodes_both` both."""
    if arithmetic(gemm) is not Arithmetic.HALF:
        return
    for order in reversed(orders(gemm)):
        a, b = order.a, order.b
        if sums_along_blocks(b, order):
            is_alike = decodes_both and sums_along_blocks(a, order) and a.dtype == b.dtype
            first = narrow(a, order) if is_alike else decoded(a, BF16)
            yield order.replace(a=first, b=narrow(b, order, reads_interleaved=True))


def as_sums(gemm: Gemm, gpu: Gpu) -> Iterator[Gemm]:
    """The product itself, or batches of products that add up to it along a new label."""
    if _splits_in_two(gemm):
        yield _in_two_parts(gemm)
        return
    yield gemm
    summed = gemm.axes.summed
    if gemm.formats or gemm.is_grouped or len(summed) != 1:
        return
    # Slicing K pays only where the result is too small to fill the GPU.
    depth, tiles = gemm.sizes[summed[0]], gemm.batch_size * gemm.rows * gemm.cols
    tiles = ceil_div(tiles, 2) if gemm.symmetry else tiles
    if isinstance(depth, int) and depth >= 4 * _LEAST_SLICE:
        most = min(depth // _LEAST_SLICE, gpu.sm_count // ceil_div(tiles, _LARGEST_TILE))
        for power in range(1, int(math.log2(max(most, 1))) + 1):
            yield _in_slices(gemm, 2**power)


def _splits_in_two(gemm: Gemm) -> bool:
    """Whether the dense operand of a dense x scaled product goes in as two bf16 ones.

    Scales overflow f16, and two parts hold it exactly. They hold 16 bits of a float32, which beats
    TF32 provided that the scaled operand is exact in bf16 too.
    """
    if len(gemm.formats) != 1:
        return False
    dtype = (gemm.b if gemm.a.format else gemm.a).dtype
    is_enough = gemm.formats[0].is_exact_in_bf16 and not is_highest(gemm.precision)
    return dtype == F16 or (dtype == F32 and is_enough)


def _in_two_parts(gemm: Gemm) -> Gemm:
    label, at, out_at = gemm.axes.unused_label(), 0, 0
    x = gemm.b if gemm.a.format else gemm.a
    if gemm.is_grouped:  # Groups take the batch levels, so the parts join the rows or columns.
        at, out_at = x.labels.index(gemm.out.labels[-1]) if x is gemm.b else 2, 2
    parts = x.after(Rewrite.TWO_PARTS, dtype=BF16, **_with_axis(x, at, label, 2))
    other = gemm.a if gemm.a.format else gemm.b
    a, b = (other, parts) if gemm.is_grouped and x is gemm.b else (parts, other)
    return _summed_later(gemm.replace(a=a, b=b), out_at, label, 2)


def _in_slices(gemm: Gemm, count: int) -> Gemm:
    (k,), label = gemm.axes.summed, gemm.axes.unused_label()
    length = ceil_div(gemm.sizes[k], 8 * count) * 8

    def sliced(x: Tensor) -> Tensor:
        padded, part = (tuple((x.sizes | {k: n}).values()) for n in (count * length, length))
        x = x if padded == x.shape else x.after(Rewrite.PAD, shape=padded)
        changes = _with_axis(dataclasses.replace(x, shape=part), x.labels.index(k), label, count)
        return x.after(Rewrite.SLICE, **changes)

    return _summed_later(gemm.replace(a=sliced(gemm.a), b=sliced(gemm.b)), 0, label, count)


def _summed_later(gemm: Gemm, at: int, label: int, count: int) -> Gemm:
    changes = _with_axis(gemm.out, at, label, count)
    out = dataclasses.replace(gemm.out, dtype=accumulator_dtype(gemm.out.dtype), **changes)
    return gemm.replace(out=out, epilogue=None)


def _with_axis(x: Tensor, at: int, label: int, size: int) -> dict[str, Any]:
    labels, shape = (*x.labels[:at], label, *x.labels[at:]), (*x.shape[:at], size, *x.shape[at:])
    return {"labels": labels, "shape": shape}
