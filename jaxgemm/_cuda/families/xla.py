"""When a dense product that `accelerate` took from XLA goes back to it.

On its own, such a product is only level with XLA's, which also fuses what lies around a short one.
So the kernels keep it where they fuse more than XLA can, or where they are measured to be ahead.
In float32 and complex64 they do other arithmetic than cuBLAS, and for a symmetric result half
of it, so there the two prices decide.
"""

import math

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.gemm import Gemm
from jaxgemm._cuda.plan.launch import Offer
from jaxgemm._spec.formats import BF16, C64, F16, F32, F64
from jaxgemm._spec.precision import is_highest

# The least side and the fewest microseconds at which a product gains, with and without fusion.
_FUSED, _ALONE = (256, 20), (1024, 150)
_FLOPS_A_MICROSECOND = 6e8  # A short product in 16 bits reaches about this.
_ALIGNMENT = 16  # On rows of other lengths in bytes, XLA pads, or runs a far slower kernel.

PRICED = F32, C64
# The most multiply-adds of real numbers that cuBLAS does on an SM in a microsecond.
_ON_CUDA_CORES, _IN_TF32, _IN_COMPLEX_TF32 = 2.05e5, 1.55e6, 8.7e5
_IN_OTHER_TYPES = {BF16: 3.1e6, F16: 3.1e6, F64: 2.5e5}
_LEAST_PRICED_MICROSECONDS = 30  # In less, the launches' latency outweighs the arithmetic.
_MARGIN = 1.15  # The kernels' predictions are off by about this much.


def may_gain(gpu: Gpu, batch: int, *sides: int) -> bool:
    """Whether any product of that size could, even with all that follows it fused."""
    microseconds = 2 * batch * math.prod(sides) / _FLOPS_A_MICROSECOND
    return gpu.is_hopper and min(sides) >= _FUSED[0] and microseconds >= _FUSED[1]


def chains_gain(gpu: Gpu) -> bool:
    """Whether our norms gain on XLA's. They do where they can overlap the products around them."""
    return gpu.is_hopper


def time_to_beat(gemm: Gemm, gpu: Gpu) -> float:
    """A product that is predicted to take fewer microseconds gains. It is 0 if none can.

    The models are Hopper's. They carry over only to an A100 at full precision, whose tensor cores
    are at least as far ahead of its CUDA cores.
    """
    highest, dtypes = is_highest(gemm.precision), {gemm.a.dtype, gemm.b.dtype}
    has_model = gpu.is_hopper or (highest and gpu.compute_capability == (8, 0))
    if gemm.symmetry and gemm.a.dtype in _IN_OTHER_TYPES:
        has_model = gpu.is_hopper
    else:
        has_model &= dtypes <= {*PRICED}
    if not has_model:
        return 0
    time = peak_time(gemm, gpu)
    return time / _MARGIN if time >= _LEAST_PRICED_MICROSECONDS else 0


def peak_time(gemm: Gemm, gpu: Gpu) -> float:
    """cuBLAS's microseconds at its best rate."""
    rate = _IN_COMPLEX_TF32 if gemm.is_complex else _IN_TF32
    rate = _IN_OTHER_TYPES.get(gemm.a.dtype, _ON_CUDA_CORES if is_highest(gemm.precision) else rate)
    terms = gemm.batch_size * gemm.rows * gemm.cols * gemm.depth * (4 if gemm.is_complex else 1)
    return terms / gpu.sm_count / rate


def why_xla_is_quicker(offer: Offer, gpu: Gpu) -> str | None:
    gemm = offer.gemm
    if offer.microseconds < time_to_beat(gemm, gpu):
        return None
    if gemm.is_complex:
        return "at this size XLA is as quick"
    # A bias and a residual are no gain, since cuBLAS adds them too.
    fuses = bool(gemm.steps or (gemm.epilogue and gemm.epilogue.activation))
    sides = gemm.rows, gemm.cols, gemm.depth
    is_aligned = all(side * gemm.a.dtype.itemsize % _ALIGNMENT == 0 for side in sides[1:])
    least_side, least_time = _FUSED if fuses or not is_aligned else _ALONE
    is_plain_tf32 = gemm.a.dtype == F32 and is_aligned and not (fuses or is_highest(gemm.precision))
    if not gpu.is_hopper or gemm.a.dtype == F64 or is_plain_tf32:
        return f"XLA's kernels for {gemm.a.dtype} are as quick on an {gpu.name}"
    if min(sides) < least_side or offer.microseconds < least_time:
        return "at this size XLA is as quick, and fuses it with its neighbours"
    copies = ("copy", "padding") if is_aligned else "copy"
    if any(text.startswith(copies) for text, _ in offer.work):
        return "a kernel would need a copy"
    return None
