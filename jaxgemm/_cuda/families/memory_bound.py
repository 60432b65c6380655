"""What XLA offers for a dense product that memory limits. It runs those where no kernel is ahead.

XLA fuses a multiply-and-sum into one kernel that runs at the speed of a read, together with any
elementwise neighbours. That serves a matrix times a vector, and matrices with sides of 4 or less.
Its dot is near that speed too, on large matrices that have one short side.

The prices are XLA's best times, so that a kernel is kept only where it is no slower than JAX.
"""

import enum
import itertools
import math
from typing import NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import streaming_time
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm, Tensor
from jaxgemm._cuda.plan.launch import is_aligned
from jaxgemm._cuda.plan.layout import copied_for_a_dot
from jaxgemm._spec.formats import F32

_LEAST_BYTES = 16e6  # With fewer, a launch takes much of the time, and these prices say little.
_MOST_ELEMENTS = 2**30  # With more, XLA may need 64-bit indices, which were not measured.
_TINY_SIDE, _MANY_MATRICES = 4, 1024
_SHORT_SIDE, _LAYER_SIDE = 32, 256
_LEAST_MATRIX_BYTES = 2**16  # XLA's dot gives each matrix a block, and is slow on smaller ones.
_LINE_BYTES = 128
_READ_EFFICIENCY = 0.95
_DOT_MARGIN, _TRANSPOSE_MARGIN = 1.1, 1.3  # Neither is often as quick as a plain pass.
# Where a matrix's operands have fewer elements than the first, XLA's float32 dot is a plain loop.
# Below the second, XLA itself turns a product with a vector into a multiply-and-sum.
_LOOPS_BELOW, _SUMS_BELOW = 100, 1e7
# In a microsecond an SM makes so many elements of such a loop's result, and of an outer product.
_LOOP_RATE, _OUTER_RATES = 1550, {2: 6200, 4: 6200, 8: 2200}
_DOT_RATES = {  # These count multiply-adds.
    Arithmetic.HALF: 2.5e6,
    Arithmetic.TF32: 1.2e6,
    Arithmetic.FLOAT32: 1.8e5,
    Arithmetic.FLOAT64: 2e5,
}


class Spelling(enum.Enum):
    DOT = "its dot is predicted to be as quick as any kernel"
    SUM = "a multiply-and-sum runs at the speed of memory, and fuses with its neighbours"
    UNROLLED = "a few elementwise products run at the speed of memory, and fuse with neighbours"


class XlaOffer(NamedTuple):
    spelling: Spelling
    microseconds: float


def xla_offer(gemm: Gemm, gpu: Gpu) -> XlaOffer | None:
    dtype = gemm.a.dtype
    if not (gpu.is_hopper and gemm.is_plain and gemm.has_one_real_type):
        return None
    if math.prod(_largest(gemm).shape) > _MOST_ELEMENTS:
        return None
    reading = 1 + gemm.bytes / (_READ_EFFICIENCY * gpu.memory_bandwidth / 1e6)
    if max(gemm.rows, gemm.cols, gemm.depth) <= _TINY_SIDE and gemm.batch_size >= _MANY_MATRICES:
        return XlaOffer(Spelling.UNROLLED, reading) if not _crossing(gemm) else None
    if gemm.bytes < _LEAST_BYTES or _is_a_layer(gemm):
        return None
    each = math.prod(gemm.out.shape) / gpu.sm_count
    if gemm.depth == 1:
        return XlaOffer(Spelling.UNROLLED, max(reading, each / _OUTER_RATES[dtype.itemsize]))
    if min(gemm.rows, gemm.cols) == 1:
        return _times_a_vector(gemm, gpu, reading)
    if gemm.epilogue:  # Ours is fused, and XLA's might not be.
        return None
    copies = sum(streaming_time(gpu, 2 * x.bytes) for x in copied_for_a_dot(gemm))
    if _operand_elements(gemm) < _LOOPS_BELOW and dtype == F32:
        return XlaOffer(Spelling.DOT, max(reading, each / _LOOP_RATE) + copies)
    is_thin = min(gemm.rows, gemm.cols, gemm.depth) < _SHORT_SIDE
    if not is_thin or gemm.bytes / gemm.batch_size < _LEAST_MATRIX_BYTES:
        return None
    if (width := _long_sizes(_largest(gemm))[-1]) >= _LAYER_SIDE and not is_aligned(width, dtype):
        return None  # XLA pads such rows first, or reads them an element at a time.
    multiplying = each * gemm.depth / _DOT_RATES[forms.arithmetic(gemm)]
    return XlaOffer(Spelling.DOT, _DOT_MARGIN * (max(reading, multiplying) + copies))


def _times_a_vector(gemm: Gemm, gpu: Gpu, reading: float) -> XlaOffer:
    """The dot is JAX's own program. It is spelled out only where that would be the slower one."""
    sums = _operand_elements(gemm) < _SUMS_BELOW or gemm.rows == gemm.cols
    copied = copied_for_a_dot(gemm, batch_anywhere=sums)
    if not any(_is_large(x, gemm) for x in copied) and (sums or gemm.depth > _SHORT_SIDE):
        spelling = Spelling.DOT
    else:
        spelling = Spelling.SUM
    copies = sum(streaming_time(gpu, 2 * x.bytes) for x in _crossing(gemm) if x is not gemm.out)
    return XlaOffer(spelling, reading + _TRANSPOSE_MARGIN * copies)


def _is_a_layer(gemm: Gemm) -> bool:
    """Few tokens and one large weight. The kernels are tuned to those, and can chain them."""
    _, middle, _ = sorted((gemm.rows, gemm.cols, gemm.depth))
    width = (1, *_long_sizes(gemm.out))[-1]
    is_wide = gemm.batch_size == 1 and min(middle, width) >= _LAYER_SIDE
    return is_wide and len(_long_sizes(_largest(gemm))) == 2 and not copied_for_a_dot(gemm)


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
        return own != leading and run < _LINE_BYTES

    return [x for x in gemm.tensors if _is_large(x, gemm) and is_across(x)]
