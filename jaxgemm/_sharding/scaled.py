"""Splits a block-scaled array over a mesh, and refuses any split that cuts a block.

Inside `shard_map` an array is only its device's shard. A shard of 224 rows, in blocks of 128, has
two rows of scales and looks valid, although its neighbour's rows start in the middle of a block.
Only a comparison with the whole array shows that. JAX carries a pytree across the boundary by
flattening it on one side and unflattening it on the other, so the static data records the shape.
"""

from typing import Self

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.meshes import shard_count
from jaxgemm._arrays.nibbles import RUN
from jaxgemm._spec.axes import oriented


def leaf_specs(
    blocks: Blocks, transposed: bool, spec: PartitionSpec, mesh: Mesh | AbstractMesh
) -> Blocks:
    """`blocks` with a PartitionSpec for each leaf. `spec` is for the logical shape."""
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"`spec` must be a PartitionSpec, not {type(spec).__name__}.")
    if spec.unreduced:
        raise ValueError(f"A ScaledArray cannot be a partial sum, so {spec} cannot be unreduced.")
    entries = spec.partitions  # It has no gradient either, so `reduced` would mean nothing.
    if len(entries) > blocks.ndim:
        raise ValueError(f"{spec} has more entries than the array's {blocks.ndim} axes.")
    entries = oriented(entries + (None,) * (blocks.ndim - len(entries)), transposed)
    logical_axes = oriented(tuple(range(blocks.ndim)), transposed)

    if blocks.order is not None and shard_count(entries[-1], mesh) > 1:
        raise ValueError(
            f"{spec} splits axis {logical_axes[-1]}, whose columns are stored sorted by group "
            "(GPTQ's desc_act), so that no shard holds consecutive ones. Split another axis."
        )
    for axis, entry in enumerate(entries):
        shards, size = shard_count(entry, mesh), blocks.shape[axis]
        unit, what = indivisible_unit(blocks, axis)
        if shards > 1 and size % (shards * unit):
            raise ValueError(
                f"{spec} splits axis {logical_axes[axis]}, of size {size}, {shards} ways, which "
                f"cuts {what}. Each shard must be a multiple of {unit}: split another axis, or "
                "over fewer devices."
            )

    def of_leaf(leaf: jax.Array) -> PartitionSpec:
        """An axis of size 1, as in a row's only scale or a matrix's order, is replicated."""
        pairs = zip(entries, leaf.shape, strict=False)
        return PartitionSpec(
            *(None if size == 1 < shard_count(x, mesh) else x for x, size in pairs)
        )

    return jax.tree.map(of_leaf, blocks)


def indivisible_unit(blocks: Blocks, axis: int) -> tuple[int, str]:
    """What each shard of a stored axis must be a multiple of, and its name."""
    format = blocks.format
    if axis == blocks.ndim - 1:
        if blocks.interleaved and (format.block_cols or 1) < RUN:
            return RUN, f"a block, or a run that `prepare` interleaves, of {format}"
        if format.block_cols:
            return format.block_cols, f"a block of {format}"
    if axis == blocks.ndim - 2 and format.block_rows > 1:
        return format.block_rows, f"a block of {format}"
    return 1, "it unevenly"


class StaticWithShape(tuple[object, ...]):
    """A pytree's static data that also remembers the shape of the values that were flattened.

    It compares, hashes and pickles as the plain tuple, so tree structures do not depend on shapes.
    """

    shape: tuple[int, ...] | None
    was_in_shard_map: bool

    @classmethod
    def of(cls, static: tuple[object, ...], values: object) -> Self:
        self = cls(static)
        self.shape = getattr(values, "shape", None)
        self.was_in_shard_map = _is_in_shard_map(values)
        return self

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return tuple, (tuple(self),)


def check_blocks_are_whole(static: tuple[object, ...], blocks: Blocks) -> None:
    """Raises if `blocks` were split or joined inside a block since `static` was taken from them."""
    if not isinstance(static, StaticWithShape):
        return
    before, after = static.shape, getattr(blocks.values, "shape", None)
    if not before or not after or before == after or len(before) != len(after):
        return
    if not (static.was_in_shard_map or _is_in_shard_map(blocks.values)):
        return
    # A tree map may make anything of the leaves. If they do not fit, every operation refuses them.
    if getattr(blocks.scales, "shape", None) != blocks.format.scales_shape(blocks.shape):
        return
    for axis, sizes in enumerate(zip(before, after, strict=True)):
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            _check_axis(blocks, axis, min(sizes), max(sizes))


def _check_axis(blocks: Blocks, axis: int, shard: int, whole: int) -> None:
    if shard in (0, whole) or whole % shard:
        return
    shards, is_last = whole // shard, axis == blocks.ndim - 1
    if is_last and blocks.has_bytes:
        shard, whole = (2 * length - blocks.odd for length in (shard, whole))
    unit, what = indivisible_unit(blocks, axis)
    if is_last and blocks.order is not None:
        problem = "whose columns are stored sorted by group (GPTQ's desc_act) and cannot be split"
    elif shard % unit and (whole > unit or (is_last and blocks.interleaved)):
        # The exception is an axis of one block, whose only scale is right for every shard.
        problem = f"which cuts {what}: each shard must be a multiple of {unit}"
    else:
        return
    raise ValueError(
        f"`shard_map` holds stored axis {axis} of a ScaledArray, of size {whole}, in {shards} "
        f"shards, {problem}. Split another axis, or over fewer devices, and take the specs from "
        "`partition_specs`."
    )


def _is_in_shard_map(values: object) -> bool:
    is_traced = isinstance(values, jax.core.Tracer)
    return is_traced and bool(jax.typeof(values).sharding.mesh.manual_axes)
