"""A product whose operands each device makes ready from its own share.

There it merges the summed axes, which lie together among each operand's last, and quantizes what is
dense. So a split of an inner axis moves no data, and blocks start afresh where the share does.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._cuda import lower
from jaxgemm._cuda.emit import conversions as cuda
from jaxgemm._portable import product as portable_product
from jaxgemm._portable import quantize as portable
from jaxgemm._primitives import product as whole
from jaxgemm._primitives.bilinear import on_share, result_sharding
from jaxgemm._primitives.define import Operation
from jaxgemm._spec.axes import Axes, Labels, oriented
from jaxgemm._spec.formats import Format


def local_product(
    lhs: Operand, rhs: Operand, axes: Axes, *, out_sharding: Any, **params: Any
) -> jax.Array:
    """Takes `formats` and `rounding` for dense operands, and otherwise `product`'s parameters."""
    sharding = result_sharding([(lhs, axes.lhs), (rhs, axes.rhs)], axes.out, out_sharding)
    return operation(lhs, rhs, out_sharding=sharding, axes=axes, **params)


def _lowering(
    quantize: Callable[..., Blocks],
    product: Callable[..., jax.Array],
    *operands: Any,
    axes: Axes,
    formats: tuple[Format, Format],
    rounding: str,
    **params: Any,
) -> jax.Array:
    def ready(x: Operand, labels: Labels, format: Format) -> tuple[Blocks, Labels]:
        start = labels.index(axes.summed[0])
        end = start + len(axes.summed)

        def merged(leaf: jax.Array) -> jax.Array:
            return leaf.reshape(
                *leaf.shape[:start], math.prod(leaf.shape[start:end]), *leaf.shape[end:]
            )

        x, transposed = jax.tree.map(merged, x), end < len(labels)
        if not isinstance(x, Blocks):
            x = quantize(x, format=format, rounding=rounding, transposed=transposed)
        return x, oriented(labels[: start + 1] + labels[end:], transposed)

    (lhs, lhs_labels), (rhs, rhs_labels) = map(ready, operands, axes[:2], formats)
    return product(lhs, rhs, axes=Axes(lhs_labels, rhs_labels, axes.out), kernel=None, **params)


def _for_cuda(*operands: Any, gpu: Any, **params: Any) -> jax.Array:
    quantize = functools.partial(cuda.quantize, gpu=gpu)
    return _lowering(quantize, functools.partial(lower.product, gpu=gpu), *operands, **params)


def _batch(
    to_front: Callable[..., Any], operands: list[Any], dims: list[Any], *, axes: Axes, **params: Any
) -> jax.Array:
    mapped = max(axes.unused_label(), 0)
    (lhs, lhs_labels), (rhs, rhs_labels) = (
        (to_front(x, dim), (mapped, *labels)) if jax.tree.leaves(dim) else (x, labels)
        for x, dim, labels in zip(operands, dims, axes, strict=False)
    )
    return local_product(lhs, rhs, Axes(lhs_labels, rhs_labels, (mapped, *axes.out)), **params)


_portably = functools.partial(_lowering, portable.quantize, portable_product.product)
operation = Operation("local_product", whole.result_type, _portably, _for_cuda)
operation.define_partitioning(whole.signature, on_share)
operation.define_batching(_batch)
operation.forbid_differentiation("twice through `quantized_dot_general`")
