"""Refuses sizes past the kernels' limits while tracing, and on every kind of device alike.

csrc/ffi/call.cc and csrc/product/gemm.cc agree with these numbers.
"""

import math

import jax

from jaxgemm._arrays.blocks import Leaf
from jaxgemm._arrays.meshes import mesh_of, shard_count
from jaxgemm._spec.axes import Axes, Labels
from jaxgemm._spec.formats import ceil_div

MAX_AXIS = 2**31 - 4096
MAX_TILES = 2**30
TILE = 64  # Every kind of operand has a kernel whose tiles are at least this tall and wide.


def check_limit(what: str, size: int, limit: int = MAX_AXIS, devices: int = 1) -> None:
    """Raises if `size` is too large even when split over `devices`. A symbolic size passes."""
    if isinstance(size, int) and size > limit * devices:
        raise ValueError(
            f"{what} is {size}, over jaxgemm's limit of {limit} on a device. Split the arrays, "
            "and make one call for each part, or shard them over a mesh."
        )


def check_axes(x: Leaf) -> None:
    for axis, size in enumerate(x.shape):
        if isinstance(size, int) and size > MAX_AXIS:  # Eager calls stay quick without the rest.
            check_limit(f"Axis {axis} of the shape {x.shape}", size, devices=_devices(x))


def check_product(a: Leaf, b: Leaf, axes: Axes) -> None:
    """The kernels merge all axes of rows into one, and likewise the columns and the summed axes."""
    sizes, devices = axes.sizes(a.shape, b.shape), _devices(a, b)

    def merged(labels: Labels, without: Labels = ()) -> int:
        return math.prod(sizes[label] for label in labels if label not in without)

    rows, cols = merged(axes.out, without=axes.rhs), merged(axes.out, without=axes.lhs)
    tiles = merged(axes.shared) * ceil_div(rows, TILE) * ceil_div(cols, TILE)
    for name, count, limit in (
        ("rows", rows, MAX_AXIS),
        ("columns", cols, MAX_AXIS),
        ("terms in each sum", merged(axes.summed), MAX_AXIS),
        (f"{TILE} x {TILE} tiles", tiles, MAX_TILES),
    ):
        what = f"In a product of the shapes {a.shape} and {b.shape}, the number of {name}"
        check_limit(what, count, limit, devices)


def _devices(*arrays: Leaf) -> int:
    """Counts the devices that the arrays may be split over. The lowering checks actual shards."""
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)])
    return shard_count((mesh.explicit_axes, mesh.auto_axes), mesh)
