"""Runs the real FFI handlers on the CPU. They check a call in full before they ask for a stream."""

import functools

import jax
import numpy as np

from jaxgemm._cuda import library
from jaxgemm._cuda.emit.call import Buffer, call

ACCEPTED = "the call is valid, but not on a CUDA stream"


@functools.cache
def _register():
    loaded = library.load()
    for target in library.TARGETS:
        capsule = jax.ffi.pycapsule(getattr(loaded, target))
        jax.ffi.register_ffi_target(f"{target}_on_cpu", capsule, platform="cpu")


def buffer(shape, dtype, layout="ijrc"):
    return Buffer(jax.ShapeDtypeStruct(shape, dtype), layout)


def describe(target, arguments, results, attributes, overwrites=None):
    types = {name: buffer(x.array.shape, x.array.dtype, x.layout) for name, x in arguments.items()}
    return target, types, results, attributes, overwrites


def verdict(target, arguments, results, attributes, overwrites=None):
    """The error that the handler returns."""
    cpu = jax.devices("cpu")[0]
    _register()
    wide = any(x.array.dtype == np.float64 for x in results.values())
    with jax.enable_x64(wide):
        return _verdict(cpu, target, arguments, results, attributes, overwrites)


def _verdict(cpu, target, arguments, results, attributes, overwrites):
    zeros = {
        name: Buffer(jax.device_put(np.zeros(x.array.shape, x.array.dtype), cpu), x.layout)
        for name, x in arguments.items()
    }
    try:
        jax.block_until_ready(call(f"{target}_on_cpu", zeros, results, attributes, overwrites))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return str(error)
    raise AssertionError("a handler cannot succeed without a GPU")
