"""Carries a layer's `out_sharding` over to a product whose axes are merged or reordered."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._spec.axes import Labels


def regrouped(sharding: Any, labels: Labels, groups: list[Labels]) -> Any:
    """A sharding of axes with `labels`, for an array that has one axis for each group of them."""
    if sharding is None:
        return None
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=regrouped(sharding.spec, labels, groups))
    if not isinstance(sharding, PartitionSpec) or len(sharding) > len(labels):
        raise ValueError(
            f"out_sharding must be a PartitionSpec or a NamedSharding for {len(labels)} axes, "
            f"not {sharding!r}."
        )
    entries = dict(zip(labels, sharding.partitions, strict=False))
    names = (tuple(jax.tree.leaves([entries.get(x) for x in group])) for group in groups)
    return sharding.update(partitions=[group or None for group in names])
