"""Chooses the route that a product takes, from its operands' types and axes and the cost model."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxgemm._axes import Axes, Labels
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda import cost_model, repack, sides
from jaxgemm._cuda.call import nominal
from jaxgemm._cuda.launch import Request
from jaxgemm._cuda.problem import Problem
from jaxgemm._cuda.sides import Side
from jaxgemm._formats import BF16, E2M1, F16, F32

_GUARD_MICROSECONDS = 7  # With the two launches after it, which usually have nothing to do.


class Factor(NamedTuple):
    array: Operand
    labels: Labels

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.array, Blocks)

    @property
    def size(self) -> int:
        return math.prod(map(nominal, self.array.shape))

    def repacked_bytes(self, decoded: bool) -> float:
        """What it takes to bring it to a kernel, decoded to bf16 or as it is."""
        values = self.array.values if isinstance(self.array, Blocks) else self.array
        own = self.size * jax.dtypes.itemsize_bits(values.dtype) / 8
        if decoded and self.is_scaled:
            return own + 2 * self.size
        return 0 if repack.is_aligned(nominal(values.shape[-1]), values.dtype) else 2 * own


class Route(NamedTuple):
    families: tuple[str, ...]
    a: Side
    b: Side


def estimate(a: Factor, b: Factor, out: Labels, request: Request) -> Problem:
    """The problem's sizes, before a layout settles which axes merge. It has no families yet."""
    axes = Axes(a.labels, b.labels, out)
    sizes = axes.sizes(a.array.shape, b.array.shape)
    batch, k = (math.prod(nominal(sizes[x]) for x in xs) for xs in (axes.shared, axes.summed))
    m, n = (x.size // (batch * k) for x in (a, b))
    return Problem((), batch, m, n, k, batch, batch, request.dtype.itemsize)


def choose_route(
    a: Factor, b: Factor, summed: Labels, sizes: Problem, request: Request, highest: bool
) -> Route:
    """Dense operands are floats of 16 bits or more, and beside scaled ones not f16.

    The route's sides may be in either order, unless the problem has groups.
    """
    formats = [x.array.format for x in (a, b) if isinstance(x.array, Blocks)]
    dense = {x.array.dtype for x in (a, b) if not isinstance(x.array, Blocks)}
    stays_narrow = [sides.can_stay_narrow(*x, summed) for x in (a, b)]

    def decoded(x: Factor, dtype: np.dtype) -> Side:
        return sides.decoded(*x, dtype, request.gpu)

    def narrow(x: Factor, keep_interleaved: bool = False) -> Side:
        assert isinstance(x.array, Blocks)
        return sides.narrow(x.array, x.labels, summed, keep_interleaved)

    def widened(side: Side) -> Side:
        return side._replace(values=side.values.astype(BF16))

    def in_wide_type(dtype: np.dtype, *families: str) -> Route:
        return Route(families, decoded(a, dtype), decoded(b, dtype))

    if np.dtype(np.float64) in (*dense, request.dtype):
        return in_wide_type(np.dtype(np.float64), "f64", "f64_tall")
    if F32 in dense:
        return in_wide_type(F32, "f32" if highest else "tf32")
    if not formats:
        return in_wide_type(F16 if F16 in dense else BF16, "half")
    if any(sides.tensor_scale_is_summed(*x, summed) for x in (a, b)):
        return in_wide_type(F32, "f32")

    rounds = [isinstance(x.array, Blocks) and x.array.format.is_block_fp8 for x in (a, b)]
    if highest and any(rounds):
        able = all(stays for stays, needed in zip(stays_narrow, rounds, strict=True) if needed)
        if not (able and request.allows("bf16_rows")):
            return in_wide_type(F32, "f32")
        # Decoding would round. The codes alone are exact in bf16, and the scales meet the sums.
        first, second = (
            widened(narrow(x)) if r else decoded(x, BF16)
            for x, r in zip((a, b), rounds, strict=True)
        )
        return Route(("bf16_rows",), first, second)
    if all(rounds) and all(stays_narrow) and request.allows("fp8_block", "fp8_rows"):
        return Route(("fp8_block", "fp8_rows"), narrow(a), narrow(b))

    times = _times(a, b, summed, sizes, request, highest)
    family, weights = min(times, key=times.__getitem__, default=("half", 1))
    if family == "fp8":
        return Route((family,), narrow(a), narrow(b))
    if family == "half":
        return in_wide_type(BF16, family)
    return Route((family,), decoded((a, b)[1 - weights], BF16), narrow((a, b)[weights], True))


def _times(
    a: Factor, b: Factor, summed: Labels, sizes: Problem, request: Request, highest: bool
) -> dict[tuple[str, int], float]:
    """For each open route's family, and the side that holds its weights, the predicted time."""

    def time(family: str, problem: Problem = sizes) -> float:
        return cost_model.least_time(dataclasses.replace(problem, families=(family,)), request.gpu)

    def repacking(*decoded: bool) -> float:
        moved = sum(x.repacked_bytes(each) for x, each in zip((a, b), decoded, strict=True))
        return cost_model.repacking_time(request.gpu, moved)

    times = {}
    if request.allows("half"):
        times["half", 1] = time("half") + repacking(True, True)
    swapped = dataclasses.replace(sizes, m=sizes.n, n=sizes.m)
    for side, weights in enumerate((a, b)):
        if not isinstance(weights.array, Blocks) or not sides.sums_along_blocks(*weights, summed):
            continue
        family = "weights4" if weights.array.format.element == E2M1 else "weights8"
        if request.allows(family) and (side == 1 or not sizes.row_groups):
            times[family, side] = time(family, sizes if side else swapped)
            times[family, side] += repacking(side != 0, side != 1)

    both_mx = all(isinstance(x.array, Blocks) and x.array.format.is_mx for x in (a, b))
    along = all(sides.sums_along_blocks(*x, summed) for x in (a, b))
    # The guard relies on b's stored rows being the result's columns.
    has_columns = len(b.labels) > 1 and b.labels[-2] not in a.labels and not sizes.row_groups
    if both_mx and along and has_columns and not highest and request.allows("fp8"):
        shift = cost_model.streaming_time(request.gpu, 2 * (a.size + b.size)) + repacking(
            False, False
        )
        times["fp8", 1] = time("fp8") + shift + _GUARD_MICROSECONDS
    return times
