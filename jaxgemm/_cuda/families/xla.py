"""When a dense product that `accelerate` took from XLA goes back to it.

On its own, such a product is only level with XLA's, which also fuses what lies around a short one.
So the kernels keep it where they fuse more than XLA can, or where they are measured to be ahead.
"""

import math

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.launch import Offer
from jaxgemm._spec.formats import F32, F64
from jaxgemm._spec.precision import is_highest

# The least side and the fewest microseconds at which a product gains, with and without fusion.
_FUSED, _ALONE = (256, 20), (1024, 150)
_FLOPS_A_MICROSECOND = 6e8  # A short product in 16 bits reaches about this.
_ALIGNMENT = 16  # On rows of other lengths in bytes, XLA pads, or runs a far slower kernel.


def may_gain(gpu: Gpu, batch: int, *sides: int) -> bool:
    """Whether any product of that size could, even with all that follows it fused."""
    microseconds = 2 * batch * math.prod(sides) / _FLOPS_A_MICROSECOND
    return gpu.is_hopper and min(sides) >= _FUSED[0] and microseconds >= _FUSED[1]


def why_xla_is_quicker(offer: Offer, gpu: Gpu) -> str | None:
    gemm = offer.gemm
    # A bias and a residual are no gain, since cuBLAS adds them too.
    fuses = bool(gemm.steps or (gemm.epilogue and gemm.epilogue.activation))
    sides = gemm.rows, gemm.cols, gemm.depth
    is_aligned = all(side * gemm.a.dtype.itemsize % _ALIGNMENT == 0 for side in sides[1:])
    least_side, least_time = _FUSED if fuses or not is_aligned else _ALONE
    is_plain_tf32 = gemm.a.dtype == F32 and is_aligned and not (fuses or is_highest(gemm.precision))
    if not gpu.is_hopper or gemm.a.dtype == F64 or is_plain_tf32:
        return f"XLA's kernels for {gemm.a.dtype} are the quicker ones on an {gpu.name}"
    if min(sides) < least_side or offer.microseconds < least_time:
        return "at this size XLA is as quick, and fuses it with its neighbours"
    copies = ("copy", "padding") if is_aligned else "copy"
    if any(text.startswith(copies) for text, _ in offer.work):
        return "a kernel would need a copy"
    return None
