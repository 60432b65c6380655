"""The tilings that are worth a price. A tile grows from one element, an axis at a time."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.einsum.tiling import (
    ARRAYS,
    BATCH,
    COLS,
    DEPTH,
    OUT,
    ROWS,
    VECTOR_BYTES,
    Core,
    Einsum,
    Extents,
    Tile,
    Tiling,
)
from jaxgemm._spec.formats import ceil_div

_THREAD_CORES = Core(False, 1, 1), Core(False, 4, 1), Core(False, 4, 4), Core(False, 8, 8)
_WARP_CORES = Core(True, 16, 8), Core(True, 32, 16), Core(True, 32, 32)
_RUN_BYTES = (32, 64, 128, 512)
_SIDES = ((4, 4), (16, 8), (16, 16), (32, 32), (64, 64), (96, 128), (128, 128))
_TILE_BYTES = (6_000, 12_000, 24_000)
_THREADS, _STAGES = (128, 256, 512), (2, 3)
_LONGEST_EXTENT, _MOST_JOBS = 8192, 2**15
_MOST_OVERLAP = 1.13  # A last tile moves back, and computes some of its neighbour again.


def tilings(einsum: Einsum, gpu: Gpu) -> Iterator[Tiling]:
    for extents in dict.fromkeys(_boxes(einsum)):
        if (tile := Tile(einsum, extents)).is_addressable:
            for core in _cores(tile):
                yield from _scheduled(tile, core, gpu)


def _boxes(einsum: Einsum) -> Iterator[Extents]:
    """A box first gets long runs in each array, then rows and columns, and then its volume."""
    sizes = einsum.array_bytes
    by_size = sorted(ARRAYS, key=sizes.__getitem__, reverse=True)
    summed = [x for i in by_size for x in einsum.orders[i] if einsum.roles[x] == DEPTH]
    summed, depth = list(dict.fromkeys(summed)), einsum.extent(DEPTH, einsum.sizes)
    seeds = []
    for run, (rows, cols) in itertools.product(_RUN_BYTES, _SIDES):
        box = (1,) * len(einsum.sizes)
        for array in by_size:
            # A small array stays in L2, where short runs cost less.
            least = run if 8 * sizes[array] >= sizes[by_size[0]] else run // 4
            box = _grown(einsum, box, einsum.orders[array], least / einsum.bytes_of(array), True)
        box = _grown(einsum, box, einsum.axes_of[COLS], cols)
        is_thin = cols <= 8 and not einsum.axes_of[COLS]  # Then a thread's four rows are enough.
        box = _grown(einsum, box, einsum.axes_of[ROWS], 4 if is_thin else rows)
        seeds.append(_grown(einsum, box, summed, 16 if depth > 32 else depth))
        if depth > 16 and _has_contiguous_batch(einsum):  # Such a tile is large with little of K.
            seeds.append(_grown(einsum, box, summed, 4))
        if 32 < depth <= 256:
            seeds.append(_grown(einsum, box, summed, depth))
    for box, size in itertools.product(dict.fromkeys(seeds), _TILE_BYTES):
        # A tile that does not hold all of K grows along K, since registers hold its sums.
        if einsum.extent(DEPTH, box) < depth:
            box = _filled(einsum, box, summed, size)
        if einsum.extent(DEPTH, box) == depth:
            box = _filled(einsum, box, einsum.orders[by_size[0]], size)
        yield box


def _filled(einsum: Einsum, box: Extents, axes: Iterable[int], size: int) -> Extents:
    """Grows along those axes until a turn moves at least that many bytes."""
    for axis in axes:
        moved = [einsum.elements(x, box) * einsum.bytes_of(x) for x in ARRAYS]
        moved[OUT] *= einsum.extent(DEPTH, box) == einsum.extent(DEPTH, einsum.sizes)
        growing = sum(moved[x] for x in ARRAYS if axis in einsum.orders[x])
        if growing >= size:
            break
        box = _grown(einsum, box, [axis], box[axis] * size / growing)
    return box


def _grown(
    einsum: Einsum, box: Extents, axes: Iterable[int], least: float, is_run: bool = False
) -> Extents:
    """Grows along those axes, in turn, until they have that many elements together.

    A run counts only its elements that are contiguous.
    """
    extents, axes = list(box), list(axes)
    for i, axis in enumerate(axes):
        others = axes[:i] if is_run else [*axes[:i], *axes[i + 1 :]]
        wanted = max(least / math.prod([extents[x] for x in others]), extents[axis])
        options = _extents_of(einsum, axis)
        extents[axis] = next((x for x in options if x >= wanted), options[-1])
        if extents[axis] >= wanted:
            break
    return tuple(extents)


@functools.lru_cache(maxsize=64)
def _extents_of(einsum: Einsum, axis: int) -> list[int]:
    """Besides 1, each keeps the runs that end in this axis as aligned as they can be."""
    size, unit = einsum.sizes[axis], 1
    for array in ARRAYS:
        stride = einsum.strides[array].get(axis, 0) * einsum.bytes_of(array)
        alignment = math.gcd(size * stride, VECTOR_BYTES)
        unit = max(unit, alignment // math.gcd(alignment, stride))
    small = [x for x in range(1, min(math.isqrt(size), _LONGEST_EXTENT) + 1) if size % x == 0]
    extents = {*small, *(size // x for x in small)}
    if einsum.roles[axis] != DEPTH:
        round_ones = (x << shift for x in (2, 3) for shift in range(13) if x << shift < size)
        extents |= {x for x in round_ones if ceil_div(size, x) * x <= _MOST_OVERLAP * size}
    return sorted(x for x in extents if x == 1 or (x % unit == 0 and x <= _LONGEST_EXTENT))


def _cores(tile: Tile) -> Iterator[Core]:
    """Of each kind, the two largest that the tile half fills."""
    cols, rows, depth, _ = tile.sides
    uses_mma = tile.einsum.may_use_mma and rows >= 8 and depth * cols >= 4
    if uses_mma:
        larger = (x for x in _WARP_CORES[1:] if 2 * cols > x.cols and 2 * rows > x.rows)
        yield from [_WARP_CORES[0], *larger][-2:]
    # Where a batch axis is contiguous, threads along it avoid the bank conflicts of mma's loads.
    if not (uses_mma and min(cols, depth) >= 8) or _has_contiguous_batch(tile.einsum):
        cores = _THREAD_CORES[:-1] if tile.einsum.element_bytes == 8 else _THREAD_CORES
        yield from [x for x in cores if 2 * rows >= x.rows and 2 * cols >= x.cols][-2:]


def _has_contiguous_batch(einsum: Einsum) -> bool:
    return any(einsum.roles[axis] == BATCH for order in einsum.orders for axis in order[:1])


def _scheduled(tile: Tile, core: Core, gpu: Gpu) -> Iterator[Tiling]:
    jobs, (tiles, k_tiles) = math.prod(tile.groups(core).values()), tile.counts
    steps = ceil_div(tile.sides[DEPTH], 32 // tile.einsum.element_bytes if core.uses_mma else 4)
    for threads, stages in itertools.product(_THREADS, _STAGES):
        cores = threads // core.threads
        tiling = Tiling(tile, core, max(min(cores // jobs, steps), 1), threads, stages)
        # The largest blocks serve only a tile that needs them for its sums, or that fills an SM.
        is_needless = threads == _THREADS[-1] and (2 * jobs <= cores or k_tiles == 1)
        fits = tiling.blocks_per_sm == 1 if is_needless else tiling.blocks_per_sm > 0
        if not fits or jobs > (cores if k_tiles > 1 else _MOST_JOBS):
            continue
        # Blocks share K to fill one wave, or three if that leaves much of it empty.
        resident = tiling.blocks_per_sm * gpu.sm_count
        waves = (1, 3) if 8 * tiles > resident else (1,)
        for parts in {max(min(count * resident // tiles, k_tiles), 1) for count in waves}:
            yield tiling._replace(parts=parts, blocks=min(tiles * parts, resident))
