"""The GEMM custom call: lays the operands and the epilogue out, picks a kernel, and calls it."""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._axes import Axes, Labels
from jaxgemm._cuda import cost_model, library
from jaxgemm._cuda.call import Buffer, call, nominal
from jaxgemm._cuda.launch import Request, problem_of, schedule
from jaxgemm._cuda.layout import Plan, TooManyAxes, View, plan_layout, wants_swap
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.sides import Side
from jaxgemm._epilogue import Epilogue, sums_dtype
from jaxgemm._formats import BF16, F16, F32

_UNALIGNED = "tf32_unaligned"
_TERMS = ("alpha", "beta", "c", "bias")


class Operands(NamedTuple):
    a: Side
    b: Side
    out: Labels
    epilogue: Epilogue | None = None

    @property
    def axes(self) -> Axes:
        return Axes(self.a.labels, self.b.labels, self.out)

    @property
    def sizes(self) -> dict[int, int]:
        return self.axes.sizes(self.a.values.shape, self.b.values.shape)

    def plan(self, k_major: str, column: int | None, free_result: bool = False) -> Plan:
        """Keeps apart the axes that a broadcast array tells apart, unless that costs a copy."""
        broadcast = [(term, self.out) for term in jax.tree.leaves(self.epilogue)]
        broadcast += [(x.factors, x.labels) for x in (self.a, self.b) if x.factors is not None]
        apart = [
            tuple(label for label, size in zip(labels, x.shape, strict=True) if size != 1)
            for x, labels in broadcast
        ]
        plan = functools.partial(plan_layout, self.axes, self.sizes, k_major, column, free_result)
        merged = plan()
        with contextlib.suppress(TooManyAxes):
            if (separate := plan(apart)).copied <= merged.copied:
                return separate
        return merged


class Laid(NamedTuple):
    """A product's buffers, with as much of its epilogue as the kernels can do."""

    arguments: dict[str, Buffer]
    out: Buffer
    attributes: dict[str, int | str]
    view: View
    sizes: dict[int, int]
    unfused: Epilogue | None

    def result(self, out: jax.Array, request: Request) -> jax.Array:
        out = self.view.from_buffer(out, self.sizes)
        if self.unfused is not None:
            out = self.unfused.apply(out.astype(sums_dtype(request.dtype)))
        return out.astype(request.dtype)


def gemm(families: tuple[str, ...], operands: Operands, request: Request) -> jax.Array:
    """Every product that is one launch. Only weights must be the second operand."""
    weights = families[0].startswith("weights")
    if not weights and wants_swap(operands.axes, operands.sizes):
        operands = operands._replace(a=operands.b, b=operands.a)
    # The kernels gain from square blocks only along N.
    a, b = operands.a.with_row_scales(), operands.b
    if b.scale_rows > 1 and b.labels[-2] in a.labels:
        b = b.with_row_scales()
    if b.scale_rows == 1:
        families = tuple(family for family in families if family != "fp8_block")
    operands = operands._replace(a=a, b=b)

    if families == ("tf32",) and _is_quicker_unpadded(operands, request):
        families = (_UNALIGNED,)
    portable = request.is_portable or families[0] in ("f32", "f64", _UNALIGNED)
    aligned = "nothing" if _UNALIGNED in families else "line and K" if portable else "line"
    if a.scales is not None or b.scales is not None:
        k_major = "ab"
    else:
        k_major = "a" if families == ("tf32",) and not portable else ""
    plan = operands.plan(k_major, b.labels[-2] if b.scale_rows > 1 else None, free_result=weights)
    laid = lay_out(operands, plan, request, aligned)
    problem = problem_of(families, laid.arguments["a"], laid.arguments["b"], laid.out)
    attributes = laid.attributes | b.attributes() | schedule(problem, request)
    return laid.result(
        call(library.GEMM, laid.arguments, {"out": laid.out}, attributes)["out"], request
    )


def _is_quicker_unpadded(operands: Operands, request: Request) -> bool:
    """Whether a TF32 product gains from the slower kernel that needs no padding."""
    if request.forced is not None:
        return request.forced.family == _UNALIGNED
    with note.listen():
        laid = lay_out(operands, operands.plan("", None), request, "nothing")
    a, b = laid.arguments["a"], laid.arguments["b"]
    shapes = [[nominal(size) for size in x.array.shape] for x in (a, b)]
    copies = [2 * F32.itemsize * math.prod(shape) for shape in shapes if shape[-1] % 4]
    if not copies:
        return False
    unpadded, padded = (
        cost_model.least_time(problem_of((family,), a, b, laid.out), request.gpu)
        for family in (_UNALIGNED, "tf32")
    )
    return unpadded < padded + sum(cost_model.streaming_time(request.gpu, x) for x in copies)


def lay_out(operands: Operands, plan: Plan, request: Request, aligned: str = "line") -> Laid:
    a, b, _, epilogue = operands
    arguments = a.buffers("a", plan.lhs, aligned) | b.buffers("b", plan.rhs, aligned)
    attributes: dict[str, int | str] = {}
    sums = sums_dtype(a.values.dtype)
    stored = (sums,) if sums != F32 else (BF16, F16, F32)
    dtype = request.dtype if request.dtype in stored else sums

    if epilogue is not None and dtype == request.dtype and _is_fusible(epilogue, plan.out):
        for name in _TERMS:
            if (term := getattr(epilogue, name)) is not None:
                term = term if term.dtype in stored else term.astype(sums)
                arguments[name] = plan.out.broadcast_buffer(term, operands.sizes)
        attributes["activation"] = epilogue.activation or "none"
        epilogue = None
    elif epilogue is not None:
        note("XLA: applies the epilogue, whose types or shapes the kernels cannot fuse")
        dtype = sums
    sizes = operands.sizes
    out = Buffer(jax.ShapeDtypeStruct(plan.out.shape(sizes), dtype), plan.out.layout)
    return Laid(arguments, out, attributes, plan.out, sizes, epilogue)


def _is_fusible(epilogue: Epilogue, view: View) -> bool:
    """The kernels take one alpha and one beta for each batch member, and no complex term."""
    in_matrix = [x for axis in "rc" for x in view.groups[view.layout.index(axis)]]
    return not any(jnp.iscomplexobj(term) for term in jax.tree.leaves(epilogue)) and all(
        weight is None or all(weight.shape[view.labels.index(x)] == 1 for x in in_matrix)
        for weight in (epilogue.alpha, epilogue.beta)
    )
