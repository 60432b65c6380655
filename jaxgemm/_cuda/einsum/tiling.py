"""How the einsum kernel divides a product, and lays out a tile: see csrc/einsum/einsum.h."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxgemm._spec.formats import ceil_div

A, B, OUT = ARRAYS = range(3)
# An axis has the role of the array that lacks it.
COLS, ROWS, DEPTH, BATCH = ROLES = range(4)
WARP = 32
VECTOR_BYTES = 16
_LEAST_RUN_BYTES = 64  # A run has an entry of 8 bytes in the tables, and 16 bytes of padding.
_MOST_TILE_ELEMENTS = 2**16
_SM_BYTES, _SM_REGISTERS = 228 * 1024, 2**16
_RESERVED_BYTES = 1024  # CUDA takes this much shared memory for each block.

Extents = tuple[int, ...]  # It has one for each axis.


@dataclasses.dataclass(frozen=True)
class Einsum:
    """Its axes are numbered from 0, and none has size 1."""

    sizes: Extents
    orders: tuple[tuple[int, ...], ...]  # Each array's axes, from the contiguous one outwards.
    element_bytes: int
    result_bytes: int
    may_use_mma: bool

    @functools.cached_property
    def roles(self) -> tuple[int, ...]:
        axes = range(len(self.sizes))
        return tuple(next((x for x in ARRAYS if i not in self.orders[x]), BATCH) for i in axes)

    @functools.cached_property
    def strides(self) -> tuple[dict[int, int], ...]:
        return tuple(
            {axis: math.prod(self.sizes[x] for x in order[:i]) for i, axis in enumerate(order)}
            for order in self.orders
        )

    @functools.cached_property
    def array_bytes(self) -> tuple[int, ...]:
        return tuple(self.elements(x, self.sizes) * self.bytes_of(x) for x in ARRAYS)

    @functools.cached_property
    def axis_order(self) -> tuple[int, ...]:
        """Tiles that share cache lines of the largest arrays run together, and so do lanes."""
        largest = sorted(ARRAYS, key=self.array_bytes.__getitem__, reverse=True)
        large = [x for x in largest if 8 * self.array_bytes[x] >= max(self.array_bytes)]

        def key(axis: int) -> tuple[int, ...]:
            others = (self.strides[x][axis] for x in large if axis in self.strides[x])
            nearest = min([self.strides[large[0]].get(axis, 0), *others])
            return nearest, *(self.strides[x].get(axis, 0) for x in largest)

        return tuple(sorted(range(len(self.sizes)), key=key))

    @functools.cached_property
    def axes_of(self) -> tuple[tuple[int, ...], ...]:
        """The axes of each role."""
        return tuple(tuple(x for x in self.axis_order if self.roles[x] == role) for role in ROLES)

    def bytes_of(self, array: int) -> int:
        return self.result_bytes if array == OUT else self.element_bytes

    def elements(self, array: int, extents: Extents) -> int:
        return math.prod([extents[axis] for axis in self.orders[array]])

    def extent(self, role: int, extents: Extents) -> int:
        return math.prod([extents[axis] for axis in self.axes_of[role]])


class Core(NamedTuple):
    """What multiplies: a warp with mma, or a thread."""

    uses_mma: bool
    rows: int
    cols: int

    @property
    def threads(self) -> int:
        return WARP if self.uses_mma else 1

    @property
    def registers(self) -> int:
        return 64 if self.rows * self.cols <= 4 * self.threads else 128


class ArrayTile(NamedTuple):
    """One array's part of a tile."""

    elements: int
    contiguous: int  # So many bytes lie together in global memory,
    alignment: int  # and start at a multiple of this many.
    run: int  # So many elements also lie together in shared memory.
    shared_strides: dict[int, int]
    shared_bytes: int
    moves: bool  # If not, a block loads it only once.


def _array_tile(einsum: Einsum, array: int, extents: Extents) -> ArrayTile:
    """Each stride outside a run is an odd number of vectors, which spreads it over the banks."""
    order, size = einsum.orders[array], max(einsum.element_bytes, 4 * (array == OUT))
    contiguous, alignment, run, inner = 1, 128, 1, 0
    for axis in order:
        contiguous *= extents[axis]
        if run * size < _LEAST_RUN_BYTES or run * size % VECTOR_BYTES:
            run, inner = contiguous, inner + 1
        if extents[axis] < einsum.sizes[axis]:
            whole = einsum.strides[array][axis] * einsum.sizes[axis]
            alignment = math.gcd(contiguous, whole) * einsum.bytes_of(array)
            break
    strides, span = {x: einsum.strides[array][x] for x in order[:inner]}, run
    vector = math.gcd(run, VECTOR_BYTES // size)
    for axis in order[inner:]:
        # In TF32's mma, eight lanes along contiguous rows take two vectors at each step of K.
        is_across = size == 4 and einsum.roles[axis] == DEPTH and einsum.roles[order[0]] < DEPTH
        unit = vector * (1 + (is_across and einsum.may_use_mma))
        strides[axis] = (ceil_div(span, unit) | 1) * unit
        span += (extents[axis] - 1) * strides[axis]
    elements = einsum.elements(array, extents)
    return ArrayTile(
        elements,
        contiguous * einsum.bytes_of(array),
        math.gcd(alignment, 128),
        run,
        strides,
        (ceil_div(span * size, VECTOR_BYTES) | 1) * VECTOR_BYTES,
        elements < einsum.elements(array, einsum.sizes),
    )


@dataclasses.dataclass(frozen=True)
class Tile:
    """A box with an extent along each axis. Along a summed axis, that divides the axis's size."""

    einsum: Einsum
    extents: Extents

    @functools.cached_property
    def arrays(self) -> tuple[ArrayTile, ...]:
        return tuple(_array_tile(self.einsum, array, self.extents) for array in ARRAYS)

    @functools.cached_property
    def sides(self) -> tuple[int, ...]:
        """Its extent in each role."""
        return tuple(self.einsum.extent(role, self.extents) for role in ROLES)

    @functools.cached_property
    def counts(self) -> tuple[int, int]:
        """The tiles of the result, and the tiles of K in each."""
        counts = tuple(map(ceil_div, self.einsum.sizes, self.extents))
        return self.einsum.elements(OUT, counts), self.einsum.extent(DEPTH, counts)

    @functools.cached_property
    def table_bytes(self) -> int:
        runs = [x.elements // x.run for x in self.arrays]
        entries = *self.sides, self.sides[BATCH], *runs, *runs
        return sum(4 * WARP * ceil_div(count, WARP) for count in entries)

    @property
    def is_addressable(self) -> bool:
        sizes = *[self.einsum.element_bytes] * 2, max(self.einsum.element_bytes, 4)
        pairs = zip(self.arrays, sizes, strict=True)
        return all(x.shared_bytes <= _MOST_TILE_ELEMENTS * size for x, size in pairs)

    def groups(self, core: Core) -> dict[int, int]:
        """How many jobs lie side by side in each role of the result."""
        rows, cols = ceil_div(self.sides[ROWS], core.rows), ceil_div(self.sides[COLS], core.cols)
        return {ROWS: rows, COLS: cols, BATCH: self.sides[BATCH]}


class Tiling(NamedTuple):
    """A tile, and the blocks that work through all of them: see `Problem` in einsum.h."""

    tile: Tile
    core: Core
    slices: int
    threads: int
    stages: int
    parts: int = 1
    blocks: int = 1

    def __str__(self) -> str:
        cols, rows, depth, batch = self.tile.sides
        cores = "tensor" if self.core.uses_mma else "CUDA"
        return f"einsum, in tiles of {batch} x {rows} x {cols} x {depth}, on the {cores} cores"

    @property
    def shared_bytes(self) -> int:
        a, b, out = self.tile.arrays
        operands = sum(x.shared_bytes * (self.stages if x.moves else 1) for x in (a, b))
        return self.tile.table_bytes + operands + out.shared_bytes * self.slices

    @property
    def written_bytes(self) -> int:
        """Parts of a sum stay in the accumulator's type."""
        einsum = self.tile.einsum
        size = max(einsum.result_bytes, 4 * (self.parts > 1))
        return self.parts * size * einsum.elements(OUT, einsum.sizes)

    @property
    def blocks_per_sm(self) -> int:
        by_registers = _SM_REGISTERS // (self.core.registers * self.threads)
        return min(by_registers, _SM_BYTES // (self.shared_bytes + _RESERVED_BYTES))

    @property
    def core_order(self) -> list[int]:
        """Adjacent cores differ in the role that lies innermost in the array they touch most."""
        tile, einsum = self.tile, self.tile.einsum
        arrays = sorted(ARRAYS, key=lambda x: -tile.arrays[x].elements)
        axes = [axis for x in arrays for axis in einsum.orders[x] if tile.extents[axis] > 1]
        return list(dict.fromkeys([*(einsum.roles[axis] for axis in axes), *ROLES]))

    @property
    def attributes(self) -> dict[str, int | str]:
        tile, einsum = self.tile, self.tile.einsum
        strides = *einsum.strides, *(x.shared_strides for x in tile.arrays)
        fields = [
            (einsum.sizes[axis], tile.extents[axis], *(x.get(axis, 0) for x in strides))
            for axis in einsum.axis_order
        ]
        return {
            "axes": " ".join(str(number) for axis in fields for number in axis),
            **{
                f"{name}_run": x.run for name, x in zip(("a", "b", "out"), tile.arrays, strict=True)
            },
            "uses_mma": int(self.core.uses_mma),
            "core_rows": self.core.rows,
            "core_cols": self.core.cols,
            "core_order": "".join("nmsb"[role] for role in self.core_order),
            **{x: getattr(self, x) for x in ("slices", "parts", "threads", "stages", "blocks")},
        }
