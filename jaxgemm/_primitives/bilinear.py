"""What the dense, scaled and grouped products share: their sharding and their derivatives."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._axes import Labels
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._formats import BF16, F32
from jaxgemm._precision import Precision, is_highest
from jaxgemm._primitives.meshes import explicit_spec


def result_spec(
    operands: Sequence[tuple[Operand, Labels]], out: Labels, out_sharding: Any = None
) -> Any:
    """The result's Explicit sharding, or None. An axis is split as in the first operand that is."""
    if isinstance(out_sharding, NamedSharding):
        return out_sharding
    if out_sharding is not None:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            raise ValueError(
                f"out_sharding={out_sharding} needs a mesh with Explicit axes: call "
                "`jax.set_mesh`, or pass a NamedSharding."
            )
        return out_sharding
    if not any(any(explicit_spec(leaf)) for x, _ in operands for leaf in jax.tree.leaves(x)):
        return None
    specs = [explicit_spec(jax.tree.leaves(x)[0]) for x, _ in operands]
    splits: dict[int, list[Any]] = {}
    for spec, (_, labels) in zip(specs, operands, strict=True):
        for label, split in zip(labels, spec, strict=True):
            if split:
                splits.setdefault(label, []).append(split)
    result = [splits.pop(label, [None])[0] for label in out]
    used = jax.tree.leaves(result)
    if len(set(used)) < len(used) or any(len(summed) > 1 for summed in splits.values()):
        raise TypeError(
            f"Operands sharded as {' and '.join(map(str, specs))} leave the result's sharding "
            "open. Pass `out_sharding=`."
        )
    return PartitionSpec(*result)


def product_tangent(
    multiply: Callable[..., jax.Array], operands: Sequence[Any], tangents: Sequence[Any]
) -> jax.Array | None:
    """The product rule, for the first two operands. None stands for zero."""
    (lhs, rhs, *_), (lhs_tangent, rhs_tangent, *_) = operands, tangents
    pairs = ((lhs_tangent, rhs), (lhs, rhs_tangent))
    return total(multiply(a, b) for a, b in pairs if a is not None and b is not None)


def total(terms: Iterable[jax.Array | None]) -> jax.Array | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(lax.add, present) if present else None


def gradient_operands(
    cotangent: jax.Array, other: Operand, dtype: np.dtype, precision: Precision
) -> tuple[jax.Array, Operand]:
    """The two factors of a gradient of type `dtype`, the dense ones in a common dtype."""
    # bf16 has float32's range, so the cotangent can join it on the tensor cores. f16 has not.
    if dtype == BF16 and cotangent.dtype == F32 and not is_highest(precision):
        cotangent = cotangent.astype(BF16)
    with jax.numpy_dtype_promotion("standard"):
        narrow = min(cotangent.dtype.itemsize, dtype.itemsize) == 1
        common = F32 if narrow else jnp.promote_types(cotangent.dtype, dtype)
    return cotangent.astype(common), other if isinstance(other, Blocks) else other.astype(common)
