"""Estimates the windows that the launcher gives a batch: see csrc/direct/small/layout.cc."""

import functools
import math
from typing import NamedTuple

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.plan.problem import Problem
from jaxgemm._cuda.plan.table import Kernel
from jaxgemm._spec.formats import ceil_div

_SECTOR_BYTES = 32
_FEWEST_ELEMENTS = 2048  # A batch level with fewer is too short for windows to span.
_RESERVED_BYTES, _LEAST_BYTES = 1024, 8192  # CUDA keeps the first of these for each block.


class Window(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Box(NamedTuple):
    """One tensor's part of a window."""

    bytes: float
    run: float  # This many of them are contiguous in global memory.
    shared_bytes: float
    is_shared: bool  # Whether all the window's matrices have the same.


class Boxes(NamedTuple):
    a: Box
    b: Box
    out: Box


class Windows(NamedTuple):
    window: Window
    tile: Window  # It is the kernel's, in the problem's orientation.
    total: int
    parts: int  # Each window goes through K in so many parts.
    boxes: Boxes
    loaded: tuple[Box, ...]  # A block keeps an operand that all windows share, and loads the rest.
    is_plain: bool  # Whether the kernel's shorter instance runs them.


def windows_of(problem: Problem, kernel: Kernel, depth: int, gpu: Gpu, per_sm: int) -> Windows:
    """With `per_sm` blocks on an SM. K is cut only at multiples of `depth`."""
    tile = _oriented_tile(problem, kernel, depth)
    largest = _largest_window(problem, tile, _budget(gpu, per_sm))
    window, count = _evened(problem, largest, per_sm * gpu.sm_count)
    a, b, _ = boxes = _boxes(problem, window)
    parts = ceil_div(problem.k, window.k)
    sides = (a, problem.a_batch, problem.m - window.m), (b, problem.b_batch, problem.n - window.n)
    loaded = tuple(box for box, batch, rest in sides if batch * parts > 1 or rest)

    is_whole = window[1:] == (problem.m, problem.n, problem.k)
    has_one_level = problem.inner in (1, problem.batch) and not a.is_shared and not b.is_shared
    is_bare = {*problem.element_bits} == {8 * problem.result_bytes} and not problem.epilogue_terms
    return Windows(
        window, tile, count, parts, boxes, loaded, is_whole and has_one_level and is_bare
    )


def fits_whole(problem: Problem, gpu: Gpu, per_sm: int) -> bool:
    """Whether a window can hold whole matrices, with `per_sm` blocks on an SM."""
    least = _boxes(problem, Window(_fewest_matrices(problem), problem.m, problem.n, problem.k))
    return sum(box.shared_bytes for box in least) <= _budget(gpu, per_sm)


def _budget(gpu: Gpu, per_sm: int) -> int:
    return max((gpu.shared_bytes + _RESERVED_BYTES) // per_sm - _RESERVED_BYTES, _LEAST_BYTES)


def _fewest_matrices(problem: Problem) -> int:
    """A contiguous batch is read in whole sectors."""
    least = _SECTOR_BYTES * 8 // min(problem.element_bits) if has_contiguous_batch(problem) else 1
    return min(least, _spanned_level(problem)[1])


def _spanned_level(problem: Problem) -> tuple[str, int]:
    """The batch level along which a window holds several matrices, and its size."""
    sizes = {"j": problem.inner, "i": problem.batch // problem.inner}
    level = next((x for x in reversed(problem.layouts[2]) if x in sizes), "j")
    elements = problem.m * problem.n + (problem.m + problem.n) * problem.k
    if sizes[level] * elements < _FEWEST_ELEMENTS:
        level = max(sizes, key=sizes.__getitem__)
    return level, sizes[level]


def has_contiguous_batch(problem: Problem) -> bool:
    return any(x.endswith(_spanned_level(problem)[0]) for x in problem.layouts)


@functools.lru_cache(maxsize=4096)
def _boxes(problem: Problem, window: Window) -> Boxes:
    level, batch = _spanned_level(problem)
    whole = Window(batch, problem.m, problem.n, problem.k)

    def box(layout: str, rows: int, cols: int, element: float, copies: float) -> Box:
        axes = [{level: 0, "r": rows, "c": cols}.get(x) for x in reversed(layout)]
        size = element * math.prod(window[axis] for axis in axes if axis is not None)
        run, padded = element, None
        for axis in axes:
            run *= 1 if axis is None else window[axis]
            padded = padded or (run if run % 64 == 0 and run < size else None)
            if axis is None or window[axis] < whole[axis]:
                break
        padding = 16 if element <= 2 or (element == 4 and axes[:1] == [3]) else 32
        return Box(size, run, size * (copies + padding / (padded or size)), 0 not in axes)

    # Decoding makes a copy in bf16, and a result in 16 bits needs float32 sums between parts of K.
    a, b = ((x / 8, 1 + 16 / x * (x < 16)) for x in problem.element_bits)
    result = problem.result_bytes
    copies = 1 + problem.c_bytes / result + 2 * (result == 2 and window.k < problem.k)
    a_layout, b_layout, out_layout = problem.layouts
    return Boxes(
        box(a_layout, 1, 3, *a), box(b_layout, 2, 3, *b), box(out_layout, 1, 2, result, copies)
    )


@functools.lru_cache(maxsize=4096)
def _largest_window(problem: Problem, granules: Window, budget: int) -> Window:
    """Cuts the matrices until a window fits in `budget` bytes, and then adds as many as fit."""
    whole = Window(_spanned_level(problem)[1], problem.m, problem.n, problem.k)

    def size(window: Window) -> float:
        return sum(box.shared_bytes for box in _boxes(problem, window))

    def traffic(window: Window) -> float:
        a, b, out = (x.bytes * (1 + _SECTOR_BYTES / x.run) for x in _boxes(problem, window))
        return (a + b + 2 * out) / math.prod(window[1:])

    def cut(window: Window, axis: int) -> Window:
        parts, granule = ceil_div(whole[axis], window[axis]), granules[axis]
        units = min(
            ceil_div(whole[axis], granule * (parts + ceil_div(parts, 3))),
            (window[axis] - 1) // granule,
        )
        return Window._make(units * granule if i == axis else x for i, x in enumerate(window))

    window = whole._replace(batch=_fewest_matrices(problem))
    while (used := size(window)) > budget:
        cuts = [cut(window, axis) for axis in (1, 2, 3) if window[axis] > granules[axis]]
        if not cuts:
            return window
        before = traffic(window)
        window = min(cuts, key=lambda x: (traffic(x) - before) / max(used - size(x), 1e-3))
    each = size(window._replace(batch=2 * window.batch)) - used
    turns = 1 + int((budget - used) / max(each, 1))
    return window._replace(batch=min(window.batch * turns, whole.batch))


def _oriented_tile(problem: Problem, kernel: Kernel, depth: int) -> Window:
    """The launcher transposes a problem that then fills its tiles better."""

    def count(tile: Window) -> tuple[int, bool]:
        is_across = problem.layouts[2].endswith("r") == (tile.m == kernel.tile_m)
        return ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n), is_across

    rows, cols = kernel.tile_m, kernel.tile_n
    return min(Window(1, rows, cols, depth), Window(1, cols, rows, depth), key=count)


def _evened(problem: Problem, window: Window, blocks_in_wave: int) -> tuple[Window, int]:
    """Shortens the window along the batch so that the last wave is full, and counts the windows."""
    batch = _spanned_level(problem)[1]
    across = problem.batch // batch * ceil_div(problem.m, window.m) * ceil_div(problem.n, window.n)
    if not has_contiguous_batch(problem):
        waves = ceil_div(across * ceil_div(batch, window.batch), blocks_in_wave)
        window = window._replace(batch=ceil_div(batch, waves * blocks_in_wave // across))
    return window, across * ceil_div(batch, window.batch)
