"""Lays a product's operands and its epilogue out as a GEMM call's buffers."""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._axes import Axes, Labels
from jaxgemm._cuda.call import Buffer, nominal
from jaxgemm._cuda.launch import Request
from jaxgemm._cuda.layout import Plan, TooManyAxes, View, plan_layout
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.sides import Padding, Side
from jaxgemm._epilogue import Epilogue, sums_dtype
from jaxgemm._formats import BF16, F16, F32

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

    @property
    def rows(self) -> int:
        """Of the first operand, that meet one matrix of the second."""
        sizes = self.sizes
        return math.prod(nominal(sizes[x]) for x in self.a.labels if x not in self.b.labels)

    @property
    def members(self) -> int:
        sizes = self.sizes
        return math.prod(nominal(sizes[x]) for x in self.axes.shared)

    @property
    def has_symbolic_sizes(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, self.sizes.values()))

    @property
    def depth(self) -> int:
        sizes = self.sizes
        return math.prod(nominal(sizes[x]) for x in self.axes.summed)

    def swapped(self) -> "Operands":
        return self._replace(a=self.b, b=self.a)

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


def lay_out(
    operands: Operands, plan: Plan, request: Request, paddings: tuple[Padding, Padding]
) -> Laid:
    a, b, _, epilogue = operands
    arguments = a.buffers("a", plan.lhs, request.gpu, paddings[0])
    arguments |= b.buffers("b", plan.rhs, request.gpu, paddings[1])
    attributes: dict[str, int | str] = {}
    sums = sums_dtype(a.dtype)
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
