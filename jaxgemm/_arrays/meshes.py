"""What an array's type says about the mesh that it is on."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_spec(x: Any) -> tuple[Any, ...]:
    """The Explicit mesh axes that each axis of `x` is split over."""
    spec = jax.typeof(x).sharding.spec.partitions
    return spec + (None,) * (x.ndim - len(spec))


def explicit_axes_of(spec: PartitionSpec, ndim: int) -> tuple[tuple[str, ...], ...]:
    """A tuple of mesh axes for each of `ndim` axes."""
    entries = (*spec.partitions, *(None,) * (ndim - len(spec)))
    return tuple(tuple(jax.tree.leaves(entry)) for entry in entries)


def with_partitions(sharding: NamedSharding, partitions: Iterable[Any]) -> NamedSharding:
    """Splits the axes anew, and keeps the mesh axes that `sharding` is reduced or unreduced on."""
    return sharding.update(spec=sharding.spec.update(partitions=tuple(partitions)))


def unmarked(sharding: NamedSharding) -> NamedSharding:
    """`sharding`, without reduced or unreduced axes."""
    return sharding.update(spec=PartitionSpec(*sharding.spec.partitions))


def not_reduced(tree: Any) -> Any:
    """`tree` without `reduced` axes, which few operations take. Its gradient is summed at once."""

    def plain(leaf: Any) -> Any:
        reduced = isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.spec.reduced
        return jax.reshard(leaf, unmarked(jax.typeof(leaf).sharding)) if reduced else leaf

    return jax.tree.map(plain, tree)


def sharding_like(aval: Any, *others: Any) -> NamedSharding | None:
    """The Explicit sharding of `aval`. Unplaced, it is whole on the mesh of `others`."""
    mesh = mesh_of([aval, *others])
    return NamedSharding(mesh, aval.sharding.spec) if mesh.explicit_axes else None


def placed_by_xla(function: Callable[..., Any], mesh: Any, out_sharding: Any) -> Callable[..., Any]:
    """`function` with the Explicit axes as Auto ones, for steps that their types would refuse."""

    def placed(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            axes = mesh.explicit_axes
            return jax.jit(jax.sharding.auto_axes(function, axes=axes, out_sharding=out_sharding))(
                *args
            )

    return placed


def rearranged(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, spec: Sequence[Any]
) -> jax.Array:
    """`function(x)`, with its leading axes split as in `spec` wherever they divide.

    Explicit axes refuse to reshape, pad or repeat an axis that is split, so XLA places the steps.
    """
    x = not_reduced(x)
    if not any(explicit_spec(x)):
        return function(x)
    mesh = jax.typeof(x).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        shape = jax.eval_shape(function, jax.ShapeDtypeStruct(x.shape, x.dtype)).shape
    return placed_by_xla(function, mesh, where_even(spec, shape, mesh))(x)


def gathered(x: jax.Array, indices: Any, axis: int) -> jax.Array:
    """`jnp.take_along_axis`, with `axis` whole in the result and the others split as in `x`."""
    take = functools.partial(jnp.take_along_axis, axis=axis, mode="clip")
    x, spec = not_reduced(x), list(explicit_spec(x))
    if not any(spec) and not any(explicit_spec(indices)):
        return take(x, indices)
    spec[axis] = None
    mesh = mesh_of([jax.typeof(x), jax.typeof(indices)])
    return placed_by_xla(take, mesh, PartitionSpec(*spec))(x, indices)


def where_even(spec: Sequence[Any], shape: Sequence[int], mesh: Any) -> PartitionSpec:
    """`spec`, without the splits that would not divide their axis."""
    pairs = zip(spec, shape, strict=False)
    return PartitionSpec(*(x if size % shard_count(x, mesh) == 0 else None for x, size in pairs))


def shard_count(entry: Any, mesh: Any) -> int:
    """How many ways an entry of a PartitionSpec splits its axis."""
    names = jax.tree.leaves(entry)
    for name in names:
        if name not in mesh.shape:
            raise ValueError(f"The mesh has no axis {name!r}, only {tuple(mesh.shape)}.")
    return math.prod(mesh.shape[name] for name in names)


def auto_devices(mesh: Any) -> int:
    """How many ways the compiler may split an axis, unseen."""
    return shard_count(mesh.auto_axes, mesh)


def may_cut(size: int, split: Any, mesh: Any, block: int) -> bool:
    """Whether a device's share of an axis may start inside a block. `split` is its Explicit one."""
    shares = shard_count(split, mesh) * auto_devices(mesh)
    shares = shares if jax.export.is_symbolic_dim(size) else math.gcd(shares, size)
    return shares > 1 and size % (shares * block) != 0


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    current = jax.sharding.get_abstract_mesh()
    return meshes[0] if meshes and current.empty else current


def varying_alike(leaves: list[Any]) -> list[Any]:
    """Inside `shard_map`, marks every leaf as varying wherever one does.

    The transpose of that mark is the sum that a replicated weight's gradient needs.
    """
    types = [jax.typeof(leaf).manual_axis_type for leaf in leaves]
    union = frozenset().union(*(own.varying for own in types))

    def cast(leaf: Any, own: Any) -> Any:
        for axes in (union & own.reduced, union - own.reduced - own.varying):  # One kind at a time.
            leaf = lax.pcast(leaf, tuple(sorted(axes, key=str)), to="varying")
        return leaf

    return list(map(cast, leaves, types)) if union else leaves
