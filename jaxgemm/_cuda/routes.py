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
from jaxgemm._cuda.kernel_table import DIRECT, LIGHT, VECTOR, WARP
from jaxgemm._cuda.launch import Request
from jaxgemm._cuda.problem import Problem
from jaxgemm._cuda.sides import Side
from jaxgemm._formats import BF16, E2M1, F16, F32, ceil_div


class Factor(NamedTuple):
    array: Operand
    labels: Labels

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.array, Blocks)

    @property
    def size(self) -> int:
        return math.prod(map(nominal, self.array.shape))

    @property
    def element(self) -> np.dtype:
        return self.array.format.element if isinstance(self.array, Blocks) else self.array.dtype

    @property
    def line_length(self) -> int:
        return nominal(self.array.shape[-1])

    # As it reaches a kernel: decoded to bf16 or as it is, and padded if need be or not.

    def bits(self, decoded: bool) -> int:
        return 16 if decoded else jax.dtypes.itemsize_bits(self.element)

    def alignment(self, decoded: bool, pads: bool) -> int:
        size = self.line_length * self.bits(decoded)
        if self.repacked_bytes(decoded, pads):
            return math.gcd(repack.padded_size(ceil_div(size, 8)), 128)
        return math.gcd(size, 8 * 128) // 8

    def repacked_bytes(self, decoded: bool, pads: bool) -> float:
        own = self.size * self.bits(False) / 8
        if decoded and self.is_scaled:
            return own + 2 * self.size
        is_aligned = repack.is_aligned(self.line_length, self.element)
        return 2 * own if pads and not is_aligned else 0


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

    times = _times(a, b, summed, sizes, request, highest, all(rounds) and all(stays_narrow))
    family, side = min(times, key=times.__getitem__, default=("half", 1))
    if family == "fp8_block":
        return Route((family, "fp8_rows"), narrow(a), narrow(b))
    if family == "fp8":
        return Route((family,), narrow(a), narrow(b))
    if family == "half":
        return in_wide_type(BF16, family)
    other, weights = (a, b) if side else (b, a)
    if family in DIRECT and _are_alike(other, weights, summed):
        return Route((family,), narrow(other), narrow(weights, True))
    return Route((family,), decoded(other, BF16), narrow(weights, True))


def _are_alike(a: Factor, b: Factor, summed: Labels) -> bool:
    """Whether a direct kernel can decode `a` as it does the scaled `b`."""
    return sides.sums_along_blocks(*a, summed) and a.element == b.element


def _times(
    a: Factor,
    b: Factor,
    summed: Labels,
    sizes: Problem,
    request: Request,
    highest: bool,
    block_fp8: bool,
) -> dict[tuple[str, int], float]:
    """For each open route's family, and the side that holds its weights, the predicted time."""
    gpu, times = request.gpu, {}

    def time(families: tuple[str, ...], side: int, *decodes: bool) -> float:
        """`decodes` is in the kernel's order, whose second operand is that side."""
        pairs = list(zip((a, b) if side else (b, a), decodes, strict=True))
        pads = families[0] not in DIRECT
        m, n = (sizes.m, sizes.n) if side else (sizes.n, sizes.m)
        lines = (x.alignment(each, pads) for x, each in pairs)
        problem = dataclasses.replace(
            sizes,
            families=families,
            m=m,
            n=n,
            result_is_m_major=not side,
            alignments=(*lines, math.gcd(sizes.n * sizes.result_bytes, 128)),
            element_bits=tuple(x.bits(each) for x, each in pairs),
        )
        moved = sum(x.repacked_bytes(each, pads) for x, each in pairs)
        own, weights = cost_model.least_time(problem, gpu), pairs[1][0].array
        if families == ("weights4",) and isinstance(weights, Blocks) and not weights.interleaved:
            own += cost_model.plain_fp4_time(own, m, not weights.format.is_mx)
        return own + cost_model.repacking_time(gpu, moved)

    # Decoding block FP8 to bf16 would round, so two such operands stay as they are if they can.
    stay_narrow = block_fp8 and request.allows("fp8_block", "fp8_rows")
    if stay_narrow:
        times["fp8_block", 1] = time(("fp8_block",), 1, False, False)
    elif request.allows("half"):
        has_warps = request.weighs_warp(sizes.batch, sizes.k) and not sizes.row_groups
        times["half", 1] = time(("half", WARP) if has_warps else ("half",), 1, True, True)
    for side, (weights, other) in enumerate(((a, b), (b, a))):
        if not sides.sums_along_blocks(*weights, summed) or (side == 0 and sizes.row_groups):
            continue
        family = "weights4" if weights.element == E2M1 else "weights8"
        if request.allows(family) and not stay_narrow:
            times[family, side] = time((family,), side, True, False)
        alike = _are_alike(other, weights, summed)
        rows = sizes.m if side else sizes.n
        if request.weighs_vector(rows, sizes.row_groups) and (alike or not stay_narrow):
            times[VECTOR, side] = time((VECTOR,), side, not alike, False)
        if request.weighs_light(min(sizes.m, sizes.n), sizes.k) and not stay_narrow:
            times[LIGHT, side] = time((LIGHT,), side, not alike, False)

    both_mx = all(isinstance(x.array, Blocks) and x.array.format.is_mx for x in (a, b))
    along = all(sides.sums_along_blocks(*x, summed) for x in (a, b))
    # The guard relies on b's stored rows being the result's columns.
    has_columns = len(b.labels) > 1 and b.labels[-2] not in a.labels and not sizes.row_groups
    if both_mx and along and has_columns and not highest and request.allows("fp8"):
        times["fp8", 1] = time(("fp8",), 1, False, False) + cost_model.guarding_time(gpu, sizes)
    return times
