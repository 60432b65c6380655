"""axpy as a custom call."""

import jax

from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import Buffer, call
from jaxgemm._portable.axpy import axpy as portable_axpy


def axpy(alpha: jax.Array, x: jax.Array, y: jax.Array, *, gpu: Gpu) -> jax.Array:
    if y.size == 0 or not gpu.has_kernels:
        return portable_axpy(alpha, x, y)
    # The kernel sees one flat run. Keeping the last axis apart lets that exceed an axis's limit.
    shape = (1, alpha.size, -1, y.shape[-1] if y.ndim > alpha.ndim else 1)
    arguments = {"alpha": Buffer(alpha.reshape(1, -1, 1, 1))}
    arguments |= {"x": Buffer(x.reshape(shape)), "y": Buffer(y.reshape(shape))}
    results = {"out": arguments["y"].like(y.dtype)}
    return call(library.AXPY, arguments, results, {}, overwrites="y")["out"].reshape(y.shape)
