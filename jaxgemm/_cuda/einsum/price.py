"""The einsum kernel's cost model. Its constants are in costs.json, after "einsum."."""

import collections
import math
from typing import NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.einsum.tiling import (
    COLS,
    DEPTH,
    OUT,
    ROWS,
    VECTOR_BYTES,
    WARP,
    A,
    ArrayTile,
    B,
    Einsum,
    Tile,
    Tiling,
)
from jaxgemm._cuda.plan.costs import CYCLES_PER_MICROSECOND, Costs, slowest
from jaxgemm._spec.formats import ceil_div

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_BANKS, _BANK_BYTES = 32, 4
_STORE_WIDTH = 4
_L2_BYTES = 24e6  # An array that is read again must be smaller to be found there.
_LEAST_MICROSECONDS = 5
_MULTIPLICATIONS_A_CYCLE = {False: 64, True: 512}  # Shared memory feeds so many, with mma or not.


class _Cycles(NamedTuple):
    """What some work of a block takes."""

    issue: float  # An SM's schedulers are busy for so long,
    shared: float  # and its shared memory and L1 for so long.
    serial: float  # One warp takes so long, with its waits.


def kernel_time(tiling: Tiling, gpu: Gpu, costs: Costs) -> float:
    """The time is a launch, and then the slowest of the SMs, latency, L2 and memory."""
    own = _Constants(costs)
    tile, (tiles, k_tiles) = tiling.tile, tiling.tile.counts
    sums, blocks_per_sm = tiles * tiling.parts, ceil_div(tiling.blocks, gpu.sm_count)
    turns_a_sum = ceil_div(k_tiles, tiling.parts)
    each_turn = _load(tiling, own), _multiply(tiling, own)
    issue, shared, serial = (
        turns_a_sum * (load + multiply) + store
        for load, multiply, store in zip(*each_turn, _store(tiling, own), strict=True)
    )
    latency = turns_a_sum * own.load_latency / (tiling.stages - 1)
    sums_a_block = ceil_div(sums, tiling.blocks)
    sums_an_sm = min(ceil_div(sums, gpu.sm_count), sums_a_block * blocks_per_sm)
    cycles = slowest(
        own.core_overlap,
        sums_an_sm * issue,
        sums_an_sm * shared,
        sums_a_block * serial,
        sums_a_block * latency,
    )

    fetches = [tiles * k_tiles if x.moves else tiling.blocks for x in tile.arrays[:OUT]]
    overlap = tiles * tile.arrays[OUT].elements / tile.einsum.elements(OUT, tile.einsum.sizes)
    written = tiling.written_bytes * overlap
    through_l2, memory = written * own.l2_write * _overfetch(tile.arrays[OUT], own), 0.0
    for array, count in enumerate(fetches):
        x, size = tile.arrays[array], tile.einsum.array_bytes[array]
        fetched = count * x.elements * tile.einsum.element_bytes
        through_l2 = through_l2 + fetched * _overfetch(x, own)
        again = own.reread * max(fetched - size, 0) * min(size / _L2_BYTES, 1)
        memory = memory + (size + again) * own.read * _scatter(x, own.short_read, own.skewed_read)
    memory = memory + written * own.write * _scatter(
        tile.arrays[OUT], own.short_write, own.skewed_write
    ) * written / (written + own.kept_in_l2)
    start = own.launch + own.table * tile.table_bytes / tiling.threads
    start = start + own.drain * serial / turns_a_sum / CYCLES_PER_MICROSECOND
    return start + slowest(
        own.overlap,
        cycles / CYCLES_PER_MICROSECOND,
        through_l2 / own.l2_bandwidth,
        memory / gpu.memory_bandwidth * 1e6,
    )


def least_time(einsum: Einsum, gpu: Gpu) -> float:
    """No tiling is quicker than this."""
    rate = _MULTIPLICATIONS_A_CYCLE[einsum.may_use_mma] * CYCLES_PER_MICROSECOND * gpu.sm_count
    moving = sum(einsum.array_bytes) / gpu.memory_bandwidth * 1e6
    return _LEAST_MICROSECONDS + max(moving, math.prod(einsum.sizes) / rate)


class _Constants:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def __getattr__(self, name: str) -> float:
        return self._costs[f"einsum.{name}"]


def _overfetch(x: ArrayTile, own: _Constants) -> float:
    """L2 moves whole sectors, and is quickest with whole cache lines."""
    sectors = x.contiguous + _SECTOR_BYTES - min(x.alignment, _SECTOR_BYTES)
    return (sectors + own.l2_request * _lines(x)) / x.contiguous


def _lines(x: ArrayTile) -> float:
    """The cache lines that contiguous bytes touch, on average."""
    return max((x.contiguous + _LINE_BYTES - x.alignment) / _LINE_BYTES, 1)


def _scatter(x: ArrayTile, short: float, skewed: float) -> float:
    return 1 + (short + skewed * (x.alignment < _SECTOR_BYTES)) / x.contiguous


def _load(tiling: Tiling, own: _Constants) -> _Cycles:
    warps, size = tiling.threads // WARP, tiling.tile.einsum.element_bytes
    issue, shared, serial = own.turn * warps, 0.0, own.turn_latency
    for x in (x for x in tiling.tile.arrays[:OUT] if x.moves):
        width = math.gcd(x.alignment, x.run * size, VECTOR_BYTES)
        copies = ceil_div(x.elements * size // width, WARP)
        issue = issue + own.copy * copies
        shared = shared + own.copy_shared * copies + own.narrow_copy * copies * (width < 16)
        shared = shared + own.copy_line * x.elements * size / x.contiguous * _lines(x)
        each = own.copy_latency + own.waiting_copy * (width < 4)
        serial = serial + each * ceil_div(copies, warps)
    return _Cycles(issue, shared, serial)


def _warp_jobs(tiling: Tiling) -> int:
    jobs = math.prod(tiling.tile.groups(tiling.core).values()) * tiling.slices
    return ceil_div(jobs * tiling.core.threads, WARP)


def _multiply(tiling: Tiling, own: _Constants) -> _Cycles:
    tile, core, size = tiling.tile, tiling.core, tiling.tile.einsum.element_bytes
    steps = ceil_div(tile.sides[DEPTH], tiling.slices * (32 // size if core.uses_mma else 1))
    loads = [x / size if core.uses_mma else x for x in (core.rows, core.cols)]
    if core.uses_mma:
        step = own.mma_step + (own.mma_load + own.rounding * (size == 4)) * sum(loads)
        latency = own.mma_latency + own.lone_mma * step
    else:
        step = own.step + own.load * sum(loads) + own.multiply * math.prod(loads) * max(size / 4, 1)
        latency = own.step_latency + own.lone * step
    accesses = 1 + sum(
        count * _conflicts(tiling, x) for x, count in zip((A, B), loads, strict=True)
    )
    jobs = _warp_jobs(tiling)
    return _Cycles(
        jobs * (own.job + steps * step),
        jobs * (own.job_shared + steps * accesses * own.access),
        ceil_div(jobs * WARP, tiling.threads) * (own.job_latency + steps * latency),
    )


def _store(tiling: Tiling, own: _Constants) -> _Cycles:
    x, core, jobs = tiling.tile.arrays[OUT], tiling.core, _warp_jobs(tiling)
    size = tiling.tile.einsum.result_bytes
    width = math.gcd(x.alignment // size, x.run, _STORE_WIDTH)
    copies, sums = ceil_div(x.elements // width, WARP), core.rows * core.cols / core.threads
    used = min(x.elements * tiling.slices / (jobs * WARP * sums), 1)
    handing_in = (
        jobs * sums * (own.hand_in_shared + own.out_access * used * _conflicts(tiling, OUT))
    )
    lines = x.elements * size / x.contiguous * _lines(x)
    rounds = ceil_div(copies * WARP, tiling.threads)
    return _Cycles(
        jobs * sums * own.hand_in + copies * (own.store + own.slice * tiling.slices),
        handing_in + copies * own.store_shared * width * tiling.slices + own.store_line * lines,
        own.sum_latency
        + ceil_div(jobs * WARP, tiling.threads) * sums * own.hand_in_latency
        + rounds * (own.store_latency + own.slice_latency * tiling.slices),
    )


def _conflicts(tiling: Tiling, array: int) -> int:
    """The turns that shared memory takes at the first access of a warp to that array."""
    tile, core = tiling.tile, tiling.core
    if not core.uses_mma:
        counts = tile.groups(core) | {DEPTH: tiling.slices}
        lanes = tuple((role, counts[role], 1) for role in tiling.core_order)
    elif array == OUT:
        lanes = (COLS, 4, 2), (ROWS, 8, 1)
    else:
        lanes = (DEPTH, 4, 1), (ROWS if array == A else COLS, 8, 1)
    offsets = [0]
    for role, count, step in lanes:
        if len(offsets) < WARP:
            count = min(count, ceil_div(WARP, len(offsets)))
            more = _first_offsets(tile, array, role, count * step)[::step]
            offsets = [x + y for y in more for x in offsets]
    size = max(tile.einsum.element_bytes, 4 * (array == OUT))
    words = {offset * size // _BANK_BYTES for offset in offsets[:WARP]}
    return max(collections.Counter(word % _BANKS for word in words).values())


def _first_offsets(tile: Tile, array: int, role: int, count: int) -> list[int]:
    offsets, strides = [0], tile.arrays[array].shared_strides
    for axis in tile.einsum.axes_of[role]:
        digits = range(min(tile.extents[axis], ceil_div(count, len(offsets))))
        offsets = [x + digit * strides.get(axis, 0) for digit in digits for x in offsets]
    return offsets[:count]
