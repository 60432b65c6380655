"""What an array's type says about the mesh that it is on."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax


def explicit_spec(x: Any) -> tuple[Any, ...]:
    """The Explicit mesh axes that each axis of `x` is split over."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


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
