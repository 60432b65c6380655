"""Splitting a block-scaled array over a mesh, so that each device's share is one too."""

from typing import Any

from jax.sharding import PartitionSpec

from jaxgemm._axes import swap_last_two
from jaxgemm._blocks import Blocks
from jaxgemm._meshes import shard_count
from jaxgemm._nibbles import RUN


def leaf_specs(blocks: Blocks, transposed: bool, spec: PartitionSpec, mesh: Any) -> Blocks:
    """`blocks` with a PartitionSpec for each leaf. `spec` is for the logical shape."""
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"`spec` must be a PartitionSpec, not {type(spec).__name__}.")
    entries = tuple(spec)
    if len(entries) > blocks.ndim:
        raise ValueError(f"{spec} has more entries than the array's {blocks.ndim} axes.")
    entries += (None,) * (blocks.ndim - len(entries))
    logical_axes = tuple(range(blocks.ndim))
    if transposed:
        entries, logical_axes = swap_last_two(entries), swap_last_two(logical_axes)

    for axis, entry in enumerate(entries):
        shards, size = shard_count(entry, mesh), blocks.shape[axis]
        unit, what = indivisible_unit(blocks, axis)
        if shards > 1 and size % (shards * unit):
            raise ValueError(
                f"{spec} splits axis {logical_axes[axis]}, of size {size}, {shards} ways, which "
                f"cuts {what}. Each share must be a multiple of {unit}: split another axis, or "
                "over fewer devices."
            )
    tensor_scale = blocks.tensor_scale
    return blocks.replace(
        values=PartitionSpec(*entries),
        scales=PartitionSpec(*entries),
        tensor_scale=None if tensor_scale is None else PartitionSpec(*entries[: tensor_scale.ndim]),
    )


def indivisible_unit(blocks: Blocks, axis: int) -> tuple[int, str]:
    """What each share of a stored axis must be a multiple of, and its name."""
    format = blocks.format
    if axis == blocks.ndim - 1:
        if blocks.interleaved and format.block_cols < RUN:
            return RUN, f"a block, or a run that `prepare` interleaves, of {format}"
        return format.block_cols, f"a block of {format}"
    if axis == blocks.ndim - 2 and format.block_rows > 1:
        return format.block_rows, f"a block of {format}"
    return 1, "it unevenly"
