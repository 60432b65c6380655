"""The quantize and dequantize primitives. Both take arrays with at least two axes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.meshes import explicit_spec, where_even
from jaxgemm._cuda.emit import conversions as cuda
from jaxgemm._portable import quantize as portable
from jaxgemm._portable.dequantize import dequantize as portable_dequantize
from jaxgemm._portable.float_bits import from_bits, to_bits
from jaxgemm._primitives.define import Operation
from jaxgemm._sharding.share import Share
from jaxgemm._sharding.splits import Signature
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.formats import BF16, F16, F32, FP8_ROWS, I8, Format

_SLOPES_TURNED = 0, 1, 0, 1, 1


def quantizable(x: jax.Array) -> jax.Array:
    """`x` in a type that the two below take. float64 saturates."""
    if x.dtype.itemsize > F32.itemsize:
        largest = float(jnp.finfo(F32).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
    return x if x.dtype in (BF16, F16) else x.astype(F32)


def quantize(
    x: jax.Array, format: Format, rounding: str, transposed: bool, zero_points: bool = False
) -> Blocks:
    """Quantizes `x`, or `x.mT` if `transposed`."""
    sharding = _quantized_sharding(x, format, transposed, zero_points)
    params = {"format": format, "rounding": rounding, "transposed": transposed}
    return _quantize(x, out_sharding=sharding, zero_points=zero_points, **params)


def quantize_both(
    x: jax.Array, format: Format, rounding: str, row_axes: int = 1
) -> tuple[Blocks, Blocks]:
    """Quantizes both `x` and `x.mT`, from one read.

    The rows may lie along several axes, the last a multiple of the block, which stay apart.
    """
    both = tuple(_quantized_sharding(x, format, turned) for turned in (0, row_axes))
    sharding = None if both[0] is None else both
    params = {"format": format, "rounding": rounding, "row_axes": row_axes}
    return _quantize_both(x, out_sharding=sharding, **params)


def quantize_slopes(
    g: jax.Array, u: jax.Array, of_hidden: jax.Array, gating: Gating, rounding: str
) -> tuple[Blocks, ...]:
    """A gate's backward pass, on no mesh: see the portable one."""
    return _quantize_slopes(g, u, of_hidden, out_sharding=None, gating=gating, rounding=rounding)


def _turned(per_axis: tuple[Any, ...], rows: int) -> tuple[Any, ...]:
    """With the last axis before so many others."""
    start = len(per_axis) - 1 - rows
    return (*per_axis[:start], per_axis[-1], *per_axis[start:-1])


def _with_rows_merged(lowering: Callable[..., Any]) -> Callable[..., tuple[Blocks, Blocks]]:
    def lower(x: jax.Array, *, row_axes: int, **params: Any) -> tuple[Blocks, Blocks]:
        batch, rows = x.shape[: -1 - row_axes], x.shape[-1 - row_axes : -1]
        both = lowering(x.reshape(*batch, math.prod(rows), x.shape[-1]), **params)
        types = _both_types(x, row_axes=row_axes, format=params["format"])
        return jax.tree.map(lambda leaf, wanted: leaf.reshape(wanted.shape), tuple(both), types)

    return lower


def dequantize(blocks: Blocks, dtype: np.dtype, transposed: bool) -> jax.Array:
    """Decodes `blocks`, and swaps the last two axes if `transposed`."""
    spec = oriented(explicit_spec(blocks.values), transposed)
    sharding = _on_mesh_of(blocks.values, spec) if any(spec) else None
    return _dequantize(blocks, out_sharding=sharding, dtype=dtype, transposed=transposed)


def _quantized_sharding(
    x: jax.Array, format: Format, turned: int, zero_points: bool = False
) -> Blocks | None:
    spec = _turned(explicit_spec(x), turned)
    if not any(spec):
        return None
    mesh = jax.typeof(x).sharding.mesh
    shape = format.scales_shape(_turned(x.shape, turned))
    scales = _on_mesh_of(x, tuple(where_even(spec, shape, mesh)))
    tensor = _on_mesh_of(x, spec[:-2]) if format.has_tensor_scale else None
    return Blocks(_on_mesh_of(x, spec), scales, tensor, format, scales if zero_points else None)


def _on_mesh_of(x: jax.Array, spec: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec(*spec))


def _signature(x: Any, *, transposed: bool = False, row_axes: int = 0, **_: Any) -> Signature:
    labels, turns = tuple(range(x.ndim)), (0, row_axes) if row_axes else (transposed,)
    return Signature([labels], [_turned(labels, turned) for turned in turns])


def _quantize_share(
    lowering: Callable[..., Blocks], share: Share, x: jax.Array, *, format: Format, **params: Any
) -> Blocks:
    across = (*share.splits.get(x.ndim - 2, ()), *share.splits.get(x.ndim - 1, ()))
    if format.has_tensor_scale and across:
        # On the bits, which no device flushes to zero.
        params["amax"] = from_bits(lax.pmax(to_bits(portable.finite_amax(x)), across))
    if format.block_cols is None:
        params["row_split"] = share.splits.get(x.ndim - 1 - params["transposed"], ())
    return lowering(x, format=format, **params)


def _quantized_type(
    x: Any, *, format: Format, transposed: int, zero_points: bool = False, **_: Any
) -> Blocks:
    shape = _turned(x.shape, transposed)
    return Blocks(
        jax.ShapeDtypeStruct(shape, format.element),
        jax.ShapeDtypeStruct(format.scales_shape(shape), format.scale_dtypes[0]),
        jax.ShapeDtypeStruct(shape[:-2], F32) if format.has_tensor_scale else None,
        format,
        jax.ShapeDtypeStruct(format.scales_shape(shape), I8) if zero_points else None,
    )


def _both_types(x: Any, *, row_axes: int, **params: Any) -> tuple[Blocks, ...]:
    return tuple(_quantized_type(x, transposed=turned, **params) for turned in (0, row_axes))


def _slopes_types(g: Any, *_: Any, **__: Any) -> tuple[Blocks, ...]:
    return tuple(_quantized_type(g, format=FP8_ROWS, transposed=x) for x in _SLOPES_TURNED)


def _slopes_signature(g: Any, *_: Any, **__: Any) -> Signature:
    labels = tuple(range(g.ndim))
    return Signature([labels] * 3, [_turned(labels, x) for x in _SLOPES_TURNED])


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
        return function(*map(to_front, operands, dims), **params)

    return rule


_quantize = Operation("quantize", _quantized_type, portable.quantize, cuda.quantize)
_quantize.define_partitioning(_signature, _quantize_share)
_quantize.define_transposed_operands(_transposed)
_quantize.define_batching(_batch_in_front(quantize))
_quantize.forbid_differentiation("through `quantize`")

_quantize_both = Operation(
    "quantize_both",
    _both_types,
    _with_rows_merged(portable.quantize_both),
    _with_rows_merged(cuda.quantize_both),
)
_quantize_both.define_partitioning(_signature)
_quantize_both.define_batching(_batch_in_front(quantize_both))
_quantize_both.forbid_differentiation("twice through `quantized_dot_general`")

_quantize_slopes = Operation(
    "quantize_slopes", _slopes_types, portable.quantize_slopes, cuda.quantize_slopes
)
_quantize_slopes.define_partitioning(_slopes_signature)
_quantize_slopes.define_batching(_batch_in_front(quantize_slopes))
_quantize_slopes.forbid_differentiation("twice through `mlp` with a recipe")

_dequantize = Operation("dequantize", _dequantized_type, portable_dequantize, cuda.dequantize)
_dequantize.define_partitioning(_signature)
_dequantize.define_batching(_batch_in_front(dequantize))
_dequantize.forbid_differentiation("with respect to a ScaledArray")
