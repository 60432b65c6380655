"""Which passes have a kernel, and how long a pass takes."""

import jax

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.chains import fits_norm_kernel
from jaxgemm._cuda.plan.costs import converting_time, streaming_time
from jaxgemm._cuda.plan.gemm import size_in_bytes
from jaxgemm._program.axpy import Axpy
from jaxgemm._program.conversions import (
    AS_STORED,
    TRANSPOSED,
    Dequantize,
    Quantize,
    QuantizeAndSum,
    Requantize,
)
from jaxgemm._program.norm import Norm
from jaxgemm._program.op import Op
from jaxgemm._program.product import Product
from jaxgemm._program.routing import Combine, Sort, Spread
from jaxgemm._program.steps.gate_gradient import QuantizedGateGradient

_MAX_EXPERTS = 4096
_SHARED_BYTES_PER_EXPERT = 40
_VECTOR = 8  # The kernels move rows in pieces of this many elements.


def has_kernel(op: Op, gpu: Gpu) -> bool:
    if not gpu.has_kernels or any(0 in leaf.shape for leaf in jax.tree.leaves(op)):
        return False
    match op:
        case Quantize(format=format):
            # Without blocks, a row's elements must lie together, and on one device.
            is_apart = op.forms == TRANSPOSED or op.row_split
            if format.is_integer:
                return op.forms in (AS_STORED, TRANSPOSED) and not op.row_split
            return bool(format.block_cols or not is_apart) and max(op.forms) < 2
        case Dequantize():
            return not op.blocks.format.is_integer
        case Sort():
            fits = op.count <= min(_MAX_EXPERTS, (gpu.shared_bytes - 1) // _SHARED_BYTES_PER_EXPERT)
            return fits and (op.x is None or op.x.shape[-1] % _VECTOR == 0)
        case Spread():
            return (op.transposed or op.rows is not None) and op.x.shape[-1] % _VECTOR == 0
        case Norm():  # It is only ever a link of a chain.
            return fits_norm_kernel(op)
        case Combine():
            return op.y.shape[-1] % _VECTOR == 0
    return isinstance(op, Axpy | QuantizeAndSum | QuantizedGateGradient | Requantize)


def pass_time(op: Op, gpu: Gpu) -> float:
    """A kernel, or XLA's fusion, reads each operand and writes each result once."""
    # What XLA adds to a product reads an accumulator, which is twice as large as the result.
    read = op.outputs * 2 if isinstance(op, Product) else op
    leaves = jax.tree.leaves((read, op.outputs))
    time = converting_time if isinstance(op, QuantizedGateGradient) else streaming_time
    return time(gpu, sum(size_in_bytes(leaf.shape, leaf.dtype) for leaf in leaves))
