"""The GEMM custom call: finds the quickest way to lay a product out, and calls its kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxgemm._cuda import cost_model, library, repack
from jaxgemm._cuda.kernel_table import DIRECT, LIGHT, SCALAR, VECTOR, WARP
from jaxgemm._cuda.launch import Request, problem_of, rehearse, schedule, time_of
from jaxgemm._cuda.layout import wants_swap
from jaxgemm._cuda.operands import Laid, Operands, lay_out
from jaxgemm._cuda.problem import Problem
from jaxgemm._cuda.sides import Padding, scale_attributes

# For each dense family, the one that takes its second operand unpadded.
SKEWED = {"half": "half_skewed", "tf32": "tf32_skewed"}
VECTOR_TAKES = ("half", "tf32", "f32")
LIGHT_TAKES = ("half", "tf32")
_SCALAR_TAKES = (*VECTOR_TAKES, "f64")
_UNALIGNED = "tf32_unaligned"
_PORTABLE = ("f32", "f64")


class _Way(NamedTuple):
    families: tuple[str, ...]
    operands: Operands
    paddings: tuple[Padding, Padding]
    k_major: str = ""
    free_result: bool = False

    def laid(self, request: Request) -> tuple[Laid, Problem, int]:
        """With the elements that XLA transposes."""
        b = self.operands.b
        column = b.labels[-2] if b.scale_rows > 1 else None
        plan = self.operands.plan(self.k_major, column, self.free_result)
        laid = lay_out(self.operands, plan, request, self.paddings)
        a, b_buffer = laid.arguments["a"], laid.arguments["b"]
        return laid, problem_of(self.families, a, b_buffer, laid.out), plan.copied

    def time(self, request: Request) -> float:
        laid, problem, transposed = self.laid(request)
        time = time_of(problem, laid.arguments, request.gpu)
        size = 2 * transposed * self.operands.a.dtype.itemsize
        return time + (cost_model.streaming_time(request.gpu, size) if size else 0)


def gemm(families: tuple[str, ...], operands: Operands, request: Request) -> jax.Array:
    """Every product that is one call. Only weights must be the second operand."""
    if not _takes_weights(families) and wants_swap(operands.axes, operands.sizes):
        operands = operands.swapped()
    # The kernels gain from square blocks only along N.
    a, b = operands.a.with_row_scales(), operands.b
    if b.scale_rows > 1 and b.labels[-2] in a.labels:
        b = b.with_row_scales()
    if b.scale_rows == 1:
        families = tuple(family for family in families if family != "fp8_block")

    way = _quickest_way(families, operands._replace(a=a, b=b), request)
    laid, problem, _ = way.laid(request)
    attributes = (
        laid.attributes
        | scale_attributes(way.operands.a, way.operands.b)
        | schedule(problem, request)
    )
    arrays = repack.call_repacking(library.GEMM, laid.arguments, {"out": laid.out}, attributes)
    return laid.result(arrays["out"], request)


def _takes_weights(families: tuple[str, ...]) -> bool:
    return families[0] in ("weights4", "weights8", *DIRECT)


def _quickest_way(families: tuple[str, ...], operands: Operands, request: Request) -> _Way:
    usual, others = (
        _usual_way(families, operands, request),
        _other_ways(families, operands, request),
    )
    if request.forced is None:
        ways = [usual, *others]
    else:
        ways = [way for way in others if request.forced.family in way.families] or [usual]
    if len(ways) == 1:
        return ways[0]
    return min(ways, key=lambda way: rehearse(lambda: way.time(request)))


def _usual_way(families: tuple[str, ...], operands: Operands, request: Request) -> _Way:
    if request.is_portable or families[0] in _PORTABLE:
        return _Way(families, operands, (Padding.PORTABLE, Padding.PORTABLE))
    scaled = operands.a.scales is not None or operands.b.scales is not None
    k_major = "ab" if scaled else "a" if families == ("tf32",) else ""
    padding = Padding.NONE if families[0] in DIRECT else Padding.LINES
    return _Way(families, operands, (padding, padding), k_major, _takes_weights(families))


def _other_ways(families: tuple[str, ...], operands: Operands, request: Request) -> Iterator[_Way]:
    """Those that pad less, start sooner, or have smaller tiles."""
    family, neither = families[0], (Padding.NONE, Padding.NONE)
    avoids_padding = request.forced is not None or not (
        operands.a.is_aligned and operands.b.is_aligned
    )
    orders = operands, operands.swapped()
    thinner = min(orders, key=lambda order: order.rows)
    if family in VECTOR_TAKES and request.weighs_vector(thinner.rows):
        yield _Way((VECTOR,), thinner, neither, free_result=True)
    if family in LIGHT_TAKES and request.weighs_light(thinner.rows, operands.depth):
        along_k = (order for order in orders if order.a.labels[-1:] == order.axes.summed[-1:])
        yield _Way((LIGHT,), next(along_k, operands), neither, "a", True)
    members, depth = operands.members, operands.depth
    if family in LIGHT_TAKES and request.weighs_warp(members, depth):
        yield _Way((WARP,), operands, neither)
    # Symbolic sizes could pass the scalar kernel's limits, which are lower than the others'.
    may_be_huge = operands.has_symbolic_sizes and request.forced is None
    m, n = (order.rows for order in orders)
    if family in _SCALAR_TAKES and not may_be_huge and request.weighs_scalar(members, m, n, depth):
        yield _Way((SCALAR,), operands, neither)
    if family in SKEWED and avoids_padding and request.gpu.is_hopper:
        for order in orders:
            yield _Way((SKEWED[family],), order, (Padding.LINES, Padding.NONE), "a", True)
    if family == "tf32" and avoids_padding and request.is_portable:
        yield _Way((_UNALIGNED,), operands, neither)
