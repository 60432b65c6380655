"""The quantize and dequantize primitives. Both take arrays with at least two axes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._axes import oriented
from jaxgemm._blocks import Blocks
from jaxgemm._cuda import conversions as cuda
from jaxgemm._formats import F32, Format
from jaxgemm._meshes import explicit_spec, where_even
from jaxgemm._portable.dequantize import dequantize as portable_dequantize
from jaxgemm._portable.float_bits import from_bits, to_bits
from jaxgemm._portable.quantize import finite_amax
from jaxgemm._portable.quantize import quantize as portable_quantize
from jaxgemm._portable.quantize import quantize_both as portable_quantize_both
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.share import Share
from jaxgemm._primitives.splits import Signature


def quantize(x: jax.Array, format: Format, rounding: str, transposed: bool) -> Blocks:
    """Quantizes `x`, or `x.mT` if `transposed`."""
    params = {"format": format, "rounding": rounding, "transposed": transposed}
    return _quantize(x, out_sharding=_quantized_sharding(x, format, transposed), **params)


def quantize_both(x: jax.Array, format: Format, rounding: str) -> tuple[Blocks, Blocks]:
    """Quantizes both `x` and `x.mT`, from one read."""
    both = tuple(_quantized_sharding(x, format, transposed) for transposed in (False, True))
    sharding = None if both[0] is None else both
    return _quantize_both(x, out_sharding=sharding, format=format, rounding=rounding)


def dequantize(blocks: Blocks, dtype: np.dtype, transposed: bool) -> jax.Array:
    """Decodes `blocks`, and swaps the last two axes if `transposed`."""
    spec = oriented(explicit_spec(blocks.values), transposed)
    sharding = _on_mesh_of(blocks.values, spec) if any(spec) else None
    return _dequantize(blocks, out_sharding=sharding, dtype=dtype, transposed=transposed)


def _quantized_sharding(x: jax.Array, format: Format, transposed: bool) -> Blocks | None:
    spec = oriented(explicit_spec(x), transposed)
    if not any(spec):
        return None
    mesh = jax.typeof(x).sharding.mesh
    scales = tuple(where_even(spec, format.scales_shape(oriented(x.shape, transposed)), mesh))
    tensor = _on_mesh_of(x, spec[:-2]) if format.has_tensor_scale else None
    return Blocks(_on_mesh_of(x, spec), _on_mesh_of(x, scales), tensor, format)


def _on_mesh_of(x: jax.Array, spec: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec(*spec))


def _signature(x: Any, *, transposed: bool | None = None, **_: Any) -> Signature:
    labels = tuple(range(x.ndim))
    flags = (False, True) if transposed is None else (transposed,)
    return Signature([labels], [oriented(labels, flag) for flag in flags])


def _quantize_share(
    lowering: Callable[..., Blocks], share: Share, x: jax.Array, *, format: Format, **params: Any
) -> Blocks:
    across = (*share.splits.get(x.ndim - 2, ()), *share.splits.get(x.ndim - 1, ()))
    if format.has_tensor_scale and across:
        # On the bits, which no device flushes to zero.
        params["amax"] = from_bits(lax.pmax(to_bits(finite_amax(x)), across))
    return lowering(x, format=format, **params)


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


def _transposed(_: int, order: tuple[int, ...], *, transposed: bool, **__: Any) -> Any:
    swaps_last_two = order == oriented(tuple(sorted(order)), True)
    return {"transposed": not transposed} if swaps_last_two else None


def _batch_in_front(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(
        to_front: Callable[..., Any], operands: list[Any], dims: list[Any], **params: Any
    ) -> Any:
        del params["out_sharding"]  # It follows from the operand's.
        return function(to_front(operands[0], dims[0]), **params)

    return rule


_quantize = Operation("quantize", _quantized_type, portable_quantize, cuda.quantize)
_quantize.define_partitioning(_signature, _quantize_share)
_quantize.define_transposed_operands(_transposed)
_quantize.define_batching(_batch_in_front(quantize))
_quantize.forbid_differentiation("through `quantize`")

_quantize_both = Operation("quantize_both", _both_types, portable_quantize_both, cuda.quantize_both)
_quantize_both.define_partitioning(_signature)
_quantize_both.define_batching(_batch_in_front(quantize_both))
_quantize_both.forbid_differentiation("twice through `quantized_dot_general`")

_dequantize = Operation("dequantize", _dequantized_type, portable_dequantize, cuda.dequantize)
_dequantize.define_partitioning(_signature)
_dequantize.define_batching(_batch_in_front(dequantize))
_dequantize.forbid_differentiation("with respect to a ScaledArray")
