"""The quantize and dequantize primitives. Both take arrays with at least two axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxgemm._axes import oriented
from jaxgemm._blocks import Blocks
from jaxgemm._cuda import conversions as cuda
from jaxgemm._formats import F32, Format
from jaxgemm._portable.dequantize import dequantize as portable_dequantize
from jaxgemm._portable.quantize import quantize as portable_quantize
from jaxgemm._portable.quantize import quantize_both as portable_quantize_both
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.meshes import explicit_spec


def quantize(x: jax.Array, format: Format, rounding: str, transposed: bool) -> Blocks:
    """Quantizes `x`, or `x.mT` if `transposed`."""
    specs = functools.partial(_quantized_specs, x, format, transposed)
    return _quantize(x, result_specs=specs, format=format, rounding=rounding, transposed=transposed)


def quantize_both(x: jax.Array, format: Format, rounding: str) -> tuple[Blocks, Blocks]:
    """Quantizes both `x` and `x.mT`, from one read."""

    def result_specs() -> tuple[Blocks | None, ...] | None:
        specs = tuple(_quantized_specs(x, format, transposed) for transposed in (False, True))
        return None if specs[0] is None else specs

    return _quantize_both(x, result_specs=result_specs, format=format, rounding=rounding)


def dequantize(blocks: Blocks, dtype: np.dtype, transposed: bool) -> jax.Array:
    """Decodes `blocks`, and swaps the last two axes if `transposed`."""

    def result_specs() -> PartitionSpec | None:
        if not any(any(explicit_spec(leaf)) for leaf in jax.tree.leaves(blocks)):
            return None
        return PartitionSpec(*oriented(explicit_spec(blocks.values), transposed))

    return _dequantize(blocks, result_specs=result_specs, dtype=dtype, transposed=transposed)


def _quantized_specs(x: jax.Array, format: Format, transposed: bool) -> Blocks | None:
    spec = oriented(explicit_spec(x), transposed)
    if not any(spec):
        return None
    mesh = jax.typeof(x).sharding.mesh
    counts = format.scales_shape(oriented(x.shape, transposed))
    scales = (a if n % _shards(mesh, a) == 0 else None for a, n in zip(spec, counts, strict=True))
    tensor = PartitionSpec(*spec[:-2]) if format.has_tensor_scale else None
    return Blocks(PartitionSpec(*spec), PartitionSpec(*scales), tensor, format)


def _shards(mesh: Any, axes: Any) -> int:
    names = axes if isinstance(axes, tuple) else (axes,)
    return math.prod(mesh.shape[name] for name in names if name is not None)


def _quantized_type(x: Any, *, format: Format, rounding: str, transposed: bool) -> Blocks:
    shape = oriented(x.shape, transposed)
    return Blocks(
        jax.ShapeDtypeStruct(shape, format.element),
        jax.ShapeDtypeStruct(format.scales_shape(shape), format.scale_dtypes[0]),
        jax.ShapeDtypeStruct(shape[:-2], F32) if format.has_tensor_scale else None,
        format,
    )


def _both_types(x: Any, **params: Any) -> tuple[Blocks, ...]:
    return tuple(_quantized_type(x, transposed=flag, **params) for flag in (False, True))


def _dequantized_type(blocks: Blocks, *, dtype: np.dtype, transposed: bool) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(oriented(blocks.shape, transposed), dtype)


def _batch_in_front(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(
        to_front: Callable[..., Any], operands: list[Any], dims: list[Any], **params: Any
    ) -> Any:
        return function(to_front(operands[0], dims[0]), **params)

    return rule


_quantize = Operation("quantize", _quantized_type, portable_quantize, cuda.quantize)
_quantize.define_batching(_batch_in_front(quantize))
_quantize.forbid_differentiation("through `quantize`")

_quantize_both = Operation("quantize_both", _both_types, portable_quantize_both, cuda.quantize_both)
_quantize_both.define_batching(_batch_in_front(quantize_both))
_quantize_both.forbid_differentiation("twice through `quantized_dot_general`")

_dequantize = Operation("dequantize", _dequantized_type, portable_dequantize, cuda.dequantize)
_dequantize.define_batching(_batch_in_front(dequantize))
_dequantize.forbid_differentiation("with respect to a ScaledArray")
