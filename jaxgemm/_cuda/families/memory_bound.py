"""What XLA offers for a dense product that memory limits. It runs those where no kernel is ahead.

XLA fuses a multiply-and-sum into one kernel that runs at the speed of a read, together with any
elementwise neighbours. That serves a matrix times a vector, and matrices with sides of 4 or less.
Its dot is near that speed too, on matrices that fill its tiles.

The prices are on the low side, so that a kernel is kept only where it is no slower than JAX.
"""

import enum
import itertools
import math
from typing import NamedTuple

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.families.xla import peak_time
from jaxgemm._cuda.families.xla_dot import dot_time
from jaxgemm._cuda.plan.costs import fitted_costs, streaming_time
from jaxgemm._cuda.plan.gemm import Gemm, Tensor
from jaxgemm._cuda.plan.launch import is_aligned
from jaxgemm._cuda.plan.layout import copied_for_a_dot
from jaxgemm._spec.axes import Labels, are_adjacent
from jaxgemm._spec.formats import F32, F64

_LEAST_BYTES = 16e6  # With fewer, a launch takes much of the time, and these prices say little.
_MOST_ELEMENTS = 2**30  # With more, XLA may need 64-bit indices, which were not measured.
_TINY_SIDE, _MANY_MATRICES = 4, 1024
_SHORT_SIDE, _LAYER_SIDE, _LONG_SIDE = 32, 256, 512
_LONG_RUN_BYTES = 32
_READ_EFFICIENCY = 0.95
_DOT_MARGIN = 0.93  # Where memory sets the pace, our own predictions are often low by this much.
# XLA may fuse a transposition into a neighbour, or read its result back from L2.
_COPYING_MARGIN = 0.85
_NEAR_A_READ = 1.25  # No kernel was measured to be clearly ahead of a dot that is so near.
# A sum takes about so many times a read. In 16 bits it is slower, above all on separate axes.
_SUM_FACTOR, _HALF_SUM_FACTORS = 1.1, (1.4, 2)
# Below this many elements of the result, cuBLAS's product with a vector takes twice a read.
_FEW_OUTPUTS = 8
# Where a matrix's operands have fewer elements than the first, XLA's float32 dot is a plain loop.
# Below the second, XLA itself turns a product with a vector into a multiply-and-sum.
_LOOPS_BELOW, _SUMS_BELOW = 100, 1e7
_LOOP_RATE = 1550  # In a microsecond an SM makes so many elements of such a loop's result.


class Spelling(enum.Enum):
    DOT = "its dot is predicted to be as quick as any kernel"
    SUM = "a multiply-and-sum runs at the speed of memory, and fuses with its neighbours"
    UNROLLED = "a few elementwise products run at the speed of memory, and fuse with neighbours"


class XlaOffer(NamedTuple):
    spelling: Spelling
    microseconds: float


def xla_offer(gemm: Gemm, gpu: Gpu) -> XlaOffer | None:
    dtype, sides = gemm.a.dtype, (gemm.rows, gemm.cols, gemm.depth)
    if not (gpu.is_hopper and gemm.is_plain and gemm.has_one_real_type):
        return None
    if math.prod(_largest(gemm).shape) > _MOST_ELEMENTS:
        return None
    reading = 1 + gemm.bytes / (_READ_EFFICIENCY * gpu.memory_bandwidth / 1e6)
    is_tiny = max(sides) <= _TINY_SIDE and gemm.batch_size >= _MANY_MATRICES
    if not is_tiny and (gemm.bytes < _LEAST_BYTES or _is_a_layer(gemm)):
        return None
    if gemm.depth == 1:
        # Alone a kernel can be quicker, but in a backward pass XLA makes this and the other
        # gradient in one pass over the larger array.
        return XlaOffer(Spelling.DOT, 0)
    if is_tiny:
        spelling = Spelling.UNROLLED if min(sides) > 1 else Spelling.SUM
        return XlaOffer(spelling, reading) if not _crossing(gemm) else None
    if min(sides) == 1 and (offer := _times_a_vector(gemm, gpu, reading)):
        return offer
    copied = copied_for_a_dot(gemm)
    copies = sum(streaming_time(gpu, 2 * x.bytes) for x in copied)
    if gemm.epilogue:  # Ours is fused, and XLA's may be a pass over the accumulators.
        each = accumulator_dtype(dtype).itemsize + gemm.c_bytes
        copies += streaming_time(gpu, gemm.out.bytes + each * math.prod(gemm.out.shape))
    if _operand_elements(gemm) < _LOOPS_BELOW and dtype == F32:
        looping = math.prod(gemm.out.shape) / gpu.sm_count / _LOOP_RATE
        return XlaOffer(Spelling.DOT, max(reading, looping) + copies)
    is_thin = min(sides) <= _LAYER_SIDE
    is_fitted = is_thin or dtype == F64
    # On large matrices the kernels are only level with cuBLAS, so they must save a copy to gain.
    is_level = gemm.batch_size == 1 or max(sides) > _LONG_SIDE
    if not (is_fitted or (copied and is_level)):
        return None
    in_place = (x for x in gemm.tensors if _is_large(x, gemm) and x not in copied)
    if any(_has_awkward_rows(x, gemm) for x in in_place):
        return None
    time = dot_time(gemm, gpu, fitted_costs()) if is_fitted else peak_time(gemm, gpu)
    time = reading if time < _NEAR_A_READ * reading else time
    margin = (_DOT_MARGIN if is_thin else 1) * (_COPYING_MARGIN if copied else 1)
    return XlaOffer(Spelling.DOT, (time + copies) * margin)


def _times_a_vector(gemm: Gemm, gpu: Gpu, reading: float) -> XlaOffer | None:
    """The dot is JAX's own program. It is spelled out only where that would be the slower one."""
    largest, crossing = _largest(gemm), _crossing(gemm)
    summed = _in_order(largest, gemm.axes.summed)
    copies = sum(streaming_time(gpu, 2 * x.bytes) for x in crossing if x is not gemm.out)
    # How XLA lays out its own multiply-and-sum is hard to foresee, so that counts as one read.
    sums = _operand_elements(gemm) < _SUMS_BELOW or gemm.rows == gemm.cols
    copies_none = not any(_is_large(x, gemm) for x in copied_for_a_dot(gemm))
    if sums or (gemm.depth >= _SHORT_SIDE and copies_none) or _has_split_rows(largest, gemm):
        is_slow = not sums and math.prod(gemm.out.shape) < _FEW_OUTPUTS
        time = reading * (2 if is_slow else _DOT_MARGIN) + copies
        return XlaOffer(Spelling.DOT, time * (_COPYING_MARGIN if copies else 1))
    labels = _in_order(largest, largest.labels)
    if labels[-1] not in summed and largest.sizes[labels[-1]] < _FEW_OUTPUTS:
        return None  # A sum down such narrow columns takes several times a read.
    lies_apart = not are_adjacent(summed, labels)
    factor = _HALF_SUM_FACTORS[lies_apart] if largest.dtype.itemsize == 2 else _SUM_FACTOR
    return XlaOffer(Spelling.SUM, factor * reading + copies)


def _has_awkward_rows(x: Tensor, gemm: Gemm) -> bool:
    """XLA pads such rows first, or reads them an element at a time."""
    labels = reversed(_in_order(x, x.labels))
    _, merged = next(itertools.groupby(labels, lambda label: [label in y for y in gemm.axes]))
    width = math.prod(x.sizes[label] for label in merged)
    return not is_aligned(width if width >= _LAYER_SIDE else 2 * width, x.dtype)


def _has_split_rows(x: Tensor, gemm: Gemm) -> bool:
    """XLA's dot reads K between two axes of rows in place, if the inner one is a power of two."""
    labels = _in_order(x, x.labels)
    if len(labels) != 3 or _in_order(x, gemm.axes.summed) != labels[1:2] or gemm.batch_size > 1:
        return False
    return x.sizes[labels[2]].bit_count() == 1


def _is_a_layer(gemm: Gemm) -> bool:
    """Few tokens and one large weight. The kernels are tuned to those, and can chain them."""
    width = (1, *_long_sizes(gemm.out))[-1]
    is_wide = gemm.batch_size == 1 and min(gemm.depth, width) >= _LAYER_SIDE
    is_weight = _largest(gemm) is not gemm.out and len(_long_sizes(_largest(gemm))) == 2
    tokens = min(gemm.a, gemm.b, key=lambda x: x.bytes)
    has_rows = {*_in_order(tokens, tokens.labels)[-1:]} <= {*gemm.axes.summed}
    is_half = gemm.a.dtype.itemsize == 2
    return is_wide and is_weight and has_rows and is_half and not copied_for_a_dot(gemm)


def _in_order(x: Tensor, labels: Labels) -> Labels:
    """Those of the labels that are longer than 1, in the order of `x`'s axes."""
    return tuple(label for label, size in x.sizes.items() if label in labels and size > 1)


def _largest(gemm: Gemm) -> Tensor:
    return max(gemm.tensors, key=lambda x: x.bytes)


def _long_sizes(x: Tensor) -> list[int]:
    return [size for size in x.shape if size > 1]


def _operand_elements(gemm: Gemm) -> int:
    return (gemm.rows + gemm.cols) * gemm.depth


def _is_large(x: Tensor, gemm: Gemm) -> bool:
    return 16 * x.bytes > gemm.bytes


def _crossing(gemm: Gemm) -> list[Tensor]:
    """A fusion follows the largest array. These large ones share no long runs with it."""
    largest = _largest(gemm)

    def is_across(x: Tensor) -> bool:
        common = {label for label in x.labels if largest.sizes.get(label, 1) > 1}
        own, leading = ([y for y in reversed(z.labels) if y in common] for z in (x, largest))
        alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(own, leading, strict=True))
        run = math.prod(x.sizes[label] for label, _ in alike) * x.dtype.itemsize
        return own != leading and run < _LONG_RUN_BYTES

    return [x for x in gemm.tensors if _is_large(x, gemm) and is_across(x)]
