"""The GEMM custom call: finds the quickest way to lay a product out, and calls its kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxgemm._cuda import cost_model, library, repack
from jaxgemm._cuda.launch import Request, problem_of, schedule
from jaxgemm._cuda.layout import wants_swap
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.operands import Laid, Operands, lay_out
from jaxgemm._cuda.problem import Problem
from jaxgemm._cuda.sides import Padding

# For each dense family, the one that takes its second operand unpadded.
SKEWED = {"half": "half_skewed", "tf32": "tf32_skewed"}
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
        gpu, times = request.gpu, []

        def add_up() -> None:
            laid, problem, transposed = self.laid(request)
            times.append(cost_model.least_time(problem, gpu))
            times.append(
                cost_model.repacking_time(gpu, repack.bytes_moved(laid.arguments.values()))
            )
            if transposed:
                size = 2 * transposed * self.operands.a.dtype.itemsize
                times.append(cost_model.streaming_time(gpu, size))

        # Apart from the program, so that a way not taken leaves nothing in it.
        with note.listen():
            jax.eval_shape(add_up)
        return sum(times)


def gemm(families: tuple[str, ...], operands: Operands, request: Request) -> jax.Array:
    """Every product that is one call. Only weights must be the second operand."""
    if not families[0].startswith("weights") and wants_swap(operands.axes, operands.sizes):
        operands = operands.swapped()
    # The kernels gain from square blocks only along N.
    a, b = operands.a.with_row_scales(), operands.b
    if b.scale_rows > 1 and b.labels[-2] in a.labels:
        b = b.with_row_scales()
    if b.scale_rows == 1:
        families = tuple(family for family in families if family != "fp8_block")

    way = _quickest_way(families, operands._replace(a=a, b=b), request)
    laid, problem, _ = way.laid(request)
    attributes = laid.attributes | way.operands.b.attributes() | schedule(problem, request)
    arrays = repack.call_repacking(library.GEMM, laid.arguments, {"out": laid.out}, attributes)
    return laid.result(arrays["out"], request)


def _quickest_way(families: tuple[str, ...], operands: Operands, request: Request) -> _Way:
    usual, unpadded = _usual_way(families, operands, request), _unpadded_ways(families, operands)
    if request.forced is not None:
        ways = [way for way in unpadded if request.forced.family in way.families] or [usual]
    elif operands.a.is_aligned and operands.b.is_aligned:
        ways = [usual]
    else:
        ways = [usual, *(x for x in unpadded if request.gpu.is_hopper or _UNALIGNED in x.families)]
    return ways[0] if len(ways) == 1 else min(ways, key=lambda way: way.time(request))


def _usual_way(families: tuple[str, ...], operands: Operands, request: Request) -> _Way:
    if request.is_portable or families[0] in _PORTABLE:
        return _Way(families, operands, (Padding.PORTABLE, Padding.PORTABLE))
    scaled = operands.a.scales is not None or operands.b.scales is not None
    k_major = "ab" if scaled else "a" if families == ("tf32",) else ""
    is_weights = families[0].startswith("weights")
    return _Way(families, operands, (Padding.LINES, Padding.LINES), k_major, is_weights)


def _unpadded_ways(families: tuple[str, ...], operands: Operands) -> Iterator[_Way]:
    if families[0] in SKEWED:
        for order in (operands, operands.swapped()):
            yield _Way((SKEWED[families[0]],), order, (Padding.LINES, Padding.NONE), "a", True)
    if families == ("tf32",):
        yield _Way((_UNALIGNED,), operands, (Padding.NONE, Padding.NONE))
