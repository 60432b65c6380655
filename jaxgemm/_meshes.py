"""What an array's type says about the mesh that it is on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_spec(x: Any) -> tuple[Any, ...]:
    """The Explicit mesh axes that each axis of `x` is split over."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def explicit_axes_of(spec: PartitionSpec, ndim: int) -> tuple[tuple[str, ...], ...]:
    """A tuple of mesh axes for each of `ndim` axes."""
    entries = (*spec, *(None,) * (ndim - len(spec)))
    return tuple(tuple(jax.tree.leaves(entry)) for entry in entries)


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
    if not any(explicit_spec(x)):
        return function(x)
    mesh = jax.typeof(x).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        shape = jax.eval_shape(function, jax.ShapeDtypeStruct(x.shape, x.dtype)).shape
    return placed_by_xla(function, mesh, where_even(spec, shape, mesh))(x)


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


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    current = jax.sharding.get_abstract_mesh()
    return meshes[0] if meshes and current.empty else current


def varying_alike(leaves: list[Any]) -> list[Any]:
    """Inside `shard_map`, marks every leaf as varying wherever one does.

    The transpose of that mark is the sum that a replicated weight's gradient needs.
    """
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    union = frozenset().union(*varying)
    return [
        leaf if own == union else lax.pcast(leaf, tuple(sorted(union - own, key=str)), to="varying")
        for leaf, own in zip(leaves, varying, strict=True)
    ]
