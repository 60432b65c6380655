"""The GEMM custom calls: lays the operands out, picks a kernel, and calls it."""

import dataclasses
import os
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._axes import Axes, Labels
from jaxgemm._cuda import cost_model, library
from jaxgemm._cuda.call import Buffer, call, pad_to_multiples
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._cuda.layout import Plan, View, plan_layout, wants_swap
from jaxgemm._formats import BF16, E2M1, E4M3, F32, ceil_div

_TMA_ALIGNMENT = 16  # Bytes.


class Side(NamedTuple):
    """One operand, in a type that the kernels read."""

    values: jax.Array
    labels: Labels
    scales: Any = None  # For blocks along the last axis, which is the only summed one.
    scale_rows: int = 1  # Rows that share a scale.
    factors: Any = None  # They multiply the sums: one in all, or one for each row.

    def with_row_scales(self) -> "Side":
        if self.scale_rows == 1:
            return self
        scales = self.scales.repeat(self.scale_rows, axis=-2)[..., : self.values.shape[-2], :]
        return self._replace(scales=scales, scale_rows=1)


class Request(NamedTuple):
    gpu: Gpu
    labels: Labels  # The result's.
    dtype: np.dtype
    kernel: str | None


def gemm(a: Side, b: Side, request: Request) -> jax.Array:
    """A dense or block FP8 product."""
    axes, sizes = _axes_and_sizes(a, b, request)
    if wants_swap(axes, sizes):
        a, b, axes = b, a, axes.swapped()
    # The kernels gain from square blocks only along N.
    a = a.with_row_scales()
    if b.scale_rows > 1 and b.labels[-2] in a.labels:
        b = b.with_row_scales()
    scaled = a.scales is not None or b.scales is not None
    plan = plan_layout(
        axes, sizes, k_major=scaled, column=b.labels[-2] if b.scale_rows > 1 else None
    )

    if not scaled:
        families: tuple[str, ...] = ("half",)
    elif a.values.dtype == BF16:
        families = ("bf16_rows",)
    else:
        families = ("fp8_block", "fp8_rows") if b.scale_rows > 1 else ("fp8_rows",)
    arguments = _buffers("a", a, plan.lhs) | _buffers("b", b, plan.rhs)
    out = _result(plan, sizes, request)
    problem = _problem(families, arguments["a"], arguments["b"], out)
    attributes = _choose(problem, request.gpu, request.kernel)
    if b.scales is not None:
        attributes["b_scale_rows"] = b.scale_rows
        attributes["b_scale_cols"] = 128
    results = call(library.GEMM, arguments, {"out": out}, attributes)
    return plan.out.from_buffer(results["out"], sizes)


def mx_gemm(a: Side, b: Side, request: Request) -> jax.Array:
    """MX x MX on FP8 tensor cores, with its guard: see csrc/mx/route.h."""
    axes, sizes = _axes_and_sizes(a, b, request)
    # Members of a batch must not share N, or one could send another's rows to the exact route.
    plan = plan_layout(axes, sizes, k_major=True, column=b.labels[-2])
    arguments = _buffers("a", a, plan.lhs) | _buffers("b", b, plan.rhs)

    out = _result(plan, sizes, request)
    results = {"out": out}
    for name in "ab":
        values = arguments[name]
        results |= {
            f"{name}_shifted": values.like(
                E4M3 if values.array.dtype == E2M1 else values.array.dtype
            ),
            f"{name}_factors": values.like(F32, cols=1),
            f"{name}_bounds": values.like(F32, cols=2),
            f"{name}_decoded": values.like(BF16),
        }
    members, rows = out.size("i") * out.size("j"), out.size("r")
    results["redone"] = Buffer(jax.ShapeDtypeStruct((members, ceil_div(rows, 32)), jnp.uint32))
    results["any_redone"] = Buffer(jax.ShapeDtypeStruct((1,), jnp.uint32))

    fast = _problem(("fp8",), results["a_shifted"], results["b_shifted"], out)
    exact = _problem(("half",), results["a_decoded"], results["b_decoded"], out)
    attributes = _choose(fast, request.gpu, request.kernel)
    attributes |= {f"exact_{name}": x for name, x in _choose(exact, request.gpu, None).items()}
    arrays = call(library.MX_GEMM, arguments, results, attributes)
    if os.environ.get("JAXGEMM_LOG_ROUTES", "0") not in ("", "0"):
        _log_route(fast, arrays["redone"])
    return plan.out.from_buffer(arrays["out"], sizes)


def _log_route(problem: cost_model.Problem, redone: jax.Array) -> None:
    def report(exact_rows: int) -> None:
        print(
            f"jaxgemm: MX product {problem.batch}x{problem.m}x{problem.n}x{problem.k}: "
            f"{problem.batch * problem.m - exact_rows} rows fast, {exact_rows} rows exact",
            file=sys.stderr,
        )

    jax.debug.callback(report, lax.population_count(redone).sum())


def _axes_and_sizes(a: Side, b: Side, request: Request) -> tuple[Axes, dict[int, int]]:
    axes = Axes(a.labels, b.labels, request.labels)
    sizes = axes.sizes(a.values.shape, b.values.shape)
    if a.scales is not None:  # Its K is padded, and b's may not be.
        sizes[a.labels[-1]] = a.values.shape[-1]
    return axes, sizes


def _buffers(name: str, side: Side, view: View) -> dict[str, Buffer]:
    values, layout = view.to_buffer(side.values)
    buffers = {name: Buffer(pad_to_multiples(values, _TMA_ALIGNMENT // values.itemsize), layout)}
    if side.scales is not None:
        buffers[f"{name}_scales"] = view.to_buffer(side.scales)
    if side.factors is not None:
        buffers[f"{name}_factors"] = view.to_buffer(side.factors)
    return buffers


def _result(plan: Plan, sizes: dict[int, int], request: Request) -> Buffer:
    return Buffer(jax.ShapeDtypeStruct(plan.out.shape(sizes), request.dtype), plan.out.layout)


def _problem(families: tuple[str, ...], a: Buffer, b: Buffer, out: Buffer) -> cost_model.Problem:
    return cost_model.Problem(
        families=families,
        batch=out.size("i") * out.size("j"),
        m=out.size("r"),
        n=out.size("c"),
        k=min(a.size("c"), b.size("c")),
        a_batch=a.size("i") * a.size("j"),
        b_batch=b.size("i") * b.size("j"),
        operand_bytes=a.array.dtype.itemsize,
        result_bytes=out.array.dtype.itemsize,
    )


def _choose(problem: cost_model.Problem, gpu: Gpu, forced: str | None) -> dict[str, int | str]:
    if forced is not None and kernel_table()[forced].family not in problem.families:
        able = [
            name for name, kernel in kernel_table().items() if kernel.family in problem.families
        ]
        raise ValueError(
            f"Kernel {forced!r} cannot run this product. Pass `kernel=None`, or one of {able}."
        )
    return dataclasses.asdict(cost_model.choose(problem, gpu, forced))
