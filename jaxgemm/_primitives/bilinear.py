"""What the dense, scaled and grouped products share: their sharding and their derivatives."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.meshes import explicit_spec, mesh_of
from jaxgemm._arrays.node import Tree
from jaxgemm._primitives.gradient_layout import with_gradient_like
from jaxgemm._program.op import Result
from jaxgemm._program.product import Product
from jaxgemm._sharding.shard import Shard
from jaxgemm._spec.axes import Axes, Labels
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._spec.precision import Precision, is_highest

# Functions that take no `out_sharding` pass this, which picks one where the operands leave it open.
ANY_SHARDING: PartitionSpec = PartitionSpec.UNCONSTRAINED  # type: ignore[assignment]


def result_sharding(
    operands: Sequence[tuple[Operand, Labels]], out: Labels, out_sharding: object = None
) -> NamedSharding | None:
    """The result's Explicit sharding, or None. An axis is split as in the first operand that is."""
    if out_sharding is not None and out_sharding is not ANY_SHARDING:
        return _checked(out_sharding, len(out))
    leaves = [jax.tree.leaves(x)[0] for x, _ in operands]
    specs = [explicit_spec(leaf) for leaf in leaves]
    if not any(map(any, specs)):
        return None
    splits: dict[int, list[Any]] = {}
    for spec, (_, labels) in zip(specs, operands, strict=True):
        for label, split in zip(labels, spec, strict=False):
            if split:
                splits.setdefault(label, []).append(split)
    is_open = any(len(splits[label]) > 1 for label in splits if label not in out)
    result: list[Any] = []
    for label in out:
        split = splits.get(label, [None])[0]
        if set(jax.tree.leaves(split)) & set(jax.tree.leaves(result)):
            split, is_open = None, True
        result.append(split)
    if is_open and out_sharding is None:
        raise TypeError(
            f"Operands sharded as {' and '.join(map(str, specs))} leave the result's sharding "
            "open. Pass `out_sharding=`."
        )
    return NamedSharding(mesh_of([jax.typeof(leaf) for leaf in leaves]), PartitionSpec(*result))


def _checked(sharding: object, ndim: int) -> NamedSharding | None:
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    elif isinstance(sharding, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
    else:
        raise TypeError(f"out_sharding is a PartitionSpec or a NamedSharding, not {sharding!r}.")
    if spec.reduced:
        raise NotImplementedError(f"out_sharding={spec} has reduced axes. Use `jax.reshard`.")
    named = {*jax.tree.leaves(spec.partitions), *spec.unreduced}
    if mesh.empty or not named <= set(mesh.explicit_axes):
        raise ValueError(
            f"out_sharding={spec} needs a mesh with those axes Explicit, not {mesh}: call "
            "`jax.set_mesh`, or pass a NamedSharding."
        )
    if len(spec) > ndim:
        raise ValueError(f"out_sharding={spec} has more entries than the result's {ndim} axes.")
    padded = spec.update(partitions=spec.partitions + (None,) * (ndim - len(spec)))
    return NamedSharding(mesh, padded) if mesh.explicit_axes else None


def exchanged_dtype(result: np.dtype, precision: Precision) -> np.dtype:
    """The dtype of the partial sums that devices exchange. For bf16 it is as narrow as `jnp`'s."""
    is_narrow = result == BF16 and not is_highest(precision)
    is_float = jnp.issubdtype(result, jnp.floating)
    return accumulator_dtype(result) if is_float and not is_narrow else result


def summed_over_devices(
    multiply: Callable[..., jax.Array],
    shard: Shard,
    result: np.dtype,
    precision: Precision,
    *,
    dtype: np.dtype,
) -> jax.Array:
    """Adds up each device's `multiply(dtype=...)`, to `dtype`. The final dtype is `result`."""
    if not shard.summed:
        return multiply(dtype=dtype)
    partial = multiply(dtype=exchanged_dtype(result, precision))
    return shard.total(partial.astype(int) if result == np.bool_ else partial).astype(dtype)


def product_tangent(
    multiply: Callable[..., jax.Array], a: Operand, b: Operand, da: object, db: object
) -> jax.Array | None:
    """The product rule. A tangent with no leaves stands for zero."""
    terms: tuple[Any, ...] = ((da, b), da, a), ((a, db), db, b)
    return total(with_gradient_like(multiply(*x), own) for x, d, own in terms if jax.tree.leaves(d))


def jvp_of(
    function: Callable[[Tree], Result], primals: Tree, tangents: Tree
) -> tuple[Result, Result]:
    """`jax.jvp` on one tree, where None stands for the tangent of a leaf that does not move."""
    leaves, tree = jax.tree.flatten(primals)
    moves = tree.flatten_up_to(tangents)  # type: ignore[attr-defined]
    if not (moving := {i: t for i, t in enumerate(moves) if t is not None}):
        return (out := function(primals)), jax.tree.map(lambda _: None, out)

    def of_moving(some: dict[int, jax.Array]) -> Result:
        return function(jax.tree.unflatten(tree, (some.get(i, x) for i, x in enumerate(leaves))))

    return jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])


def total(terms: Iterable[jax.Array | None]) -> jax.Array | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(lax.add, present) if present else None


def linear_operand(op: Product) -> tuple[ad.UndefinedPrimal, Operand, Axes]:
    """The operand whose cotangent is wanted, the other one, and the axes in that order."""
    if ad.is_undefined_primal(op.lhs):
        return op.lhs, op.rhs, op.axes
    return op.rhs, op.lhs, op.axes.swapped()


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
