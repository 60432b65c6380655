"""What the einsum kernel offers for a product."""

import functools
import math
from typing import NamedTuple

from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.einsum.price import kernel_time, least_time
from jaxgemm._cuda.einsum.search import tilings
from jaxgemm._cuda.einsum.tiling import Einsum, Tiling
from jaxgemm._cuda.plan import forms
from jaxgemm._cuda.plan.costs import fitted_costs, streaming_time
from jaxgemm._cuda.plan.forms import Arithmetic
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Work
from jaxgemm._cuda.plan.layout import stored_axes

_MOST_AXES, _MOST_ELEMENTS = 8, 2**30  # See csrc/einsum/params.cc.
_MARGIN = 1.05  # The other kernels' prices are the surer ones.


class EinsumOffer(NamedTuple):
    work: tuple[Work, ...]
    tiling: Tiling
    swaps: bool  # The kernel's rows are those of the product's second operand.

    @property
    def microseconds(self) -> float:
        return sum(work.microseconds for work in self.work)


def einsum_of(gemm: Gemm) -> Einsum | None:
    """The product in the kernel's terms, if the kernel can run it. Its rows are the longer side."""
    a, b, out = gemm.a, gemm.b, gemm.out
    if gemm.symmetry and gemm.symmetry.is_gram and not gemm.epilogue:
        gemm = gemm.replace(symmetry=None)  # All sums have one order, so both triangles agree.
    if not (gemm.is_plain and gemm.has_one_real_type):
        return None
    gemm = gemm.swapped() if gemm.cols > gemm.rows else gemm
    axes = stored_axes(gemm)
    is_small = all(math.prod(x.shape) <= _MOST_ELEMENTS for x in (a, b, out))
    if not (0 < len(axes) <= _MOST_AXES and is_small):
        return None
    numbers = {labels[0]: number for number, labels in enumerate(axes)}
    return Einsum(
        tuple(math.prod(gemm.sizes[label] for label in labels) for labels in axes),
        tuple(tuple(numbers[x] for x in reversed(labels) if x in numbers) for labels in gemm.axes),
        a.dtype.itemsize,
        (accumulator_dtype(a.dtype) if gemm.epilogue else out.dtype).itemsize,
        forms.arithmetic(gemm) in (Arithmetic.HALF, Arithmetic.TF32),
    )


def einsum_offer(gemm: Gemm, gpu: Gpu, to_beat: float = math.inf) -> EinsumOffer | None:
    """There is an offer only if it is clearly quicker than `to_beat` microseconds."""
    if gpu.compute_capability != (9, 0) or (einsum := einsum_of(gemm)) is None:
        return None
    limit = to_beat / _MARGIN
    # The search takes longer than all other planning, so it starts only if it may succeed.
    if least_time(einsum, gpu) > limit or (tiling := _quickest(einsum, gpu)) is None:
        return None
    work = [Work(f"kernel: {tiling}", kernel_time(tiling, gpu, fitted_costs()))]
    if tiling.parts > 1:
        work.append(Work(f"XLA: sums the result's {tiling.parts} parts", summing_time(tiling, gpu)))
    if gemm.epilogue:
        time = streaming_time(
            gpu, einsum.array_bytes[-1] + gemm.out.bytes * (1 + bool(gemm.c_bytes))
        )
        work.append(Work("XLA: applies the epilogue", time))
    offer = EinsumOffer(tuple(work), tiling, gemm.cols > gemm.rows)
    return offer if offer.microseconds <= limit else None


def total_time(tiling: Tiling, gpu: Gpu) -> float:
    return kernel_time(tiling, gpu, fitted_costs()) + summing_time(tiling, gpu)


@functools.lru_cache(maxsize=256)
def _quickest(einsum: Einsum, gpu: Gpu) -> Tiling | None:
    return min(tilings(einsum, gpu), key=lambda x: total_time(x, gpu), default=None)


def summing_time(tiling: Tiling, gpu: Gpu) -> float:
    return streaming_time(gpu, tiling.written_bytes) if tiling.parts > 1 else 0
