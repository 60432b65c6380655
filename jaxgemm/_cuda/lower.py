"""A product on a GPU: describe it, plan it, emit the plan."""

import contextvars
import os
import warnings
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.layer_step import Kind
from jaxgemm._arrays.order import Gathered
from jaxgemm._cuda import planner
from jaxgemm._cuda.device import H100, Gpu
from jaxgemm._cuda.emit.layer_step import can_chain, emit_chain, emit_with_step
from jaxgemm._cuda.emit.product import Arrays, emit
from jaxgemm._cuda.families import all_families
from jaxgemm._cuda.plan.launch import Plan
from jaxgemm._cuda.plan.product import Product, Tensor
from jaxgemm._cuda.plan.table import kernel_table
from jaxgemm._cuda.tuning import search, timing
from jaxgemm._cuda.tuning.cache import Winner
from jaxgemm._cuda.tuning.jobs import Job
from jaxgemm._spec.axes import Axes, Labels, grouped_axes, grouped_shape
from jaxgemm._spec.precision import Precision

# While this holds a list, each product that is lowered adds itself, and none is tuned.
lowered = contextvars.ContextVar[list[tuple[Job, Plan, Winner | None]] | None]("jobs", default=None)


def product(
    lhs: Operand,
    rhs: Operand,
    epilogue: Epilogue | None = None,
    *,
    gpu: Gpu,
    kernel: str | None,
    rounded_to: np.dtype | None = None,  # It matters only between devices.
    **params: Any,
) -> jax.Array:
    arrays = Arrays(lhs, rhs, epilogue)
    return emit(_planned(describe(arrays, **params), arrays, gpu, kernel), arrays, gpu)


def grouped_product(
    lhs: Operand,
    rhs: Operand,
    group_sizes: jax.Array,
    epilogue: Epilogue | None = None,
    *,
    gpu: Gpu,
    rhs_is_nk: bool | None = None,
    axes: Axes | None = None,
    **params: Any,
) -> jax.Array:
    """Without `rhs_is_nk` or `axes`, the outer product."""
    arrays = Arrays(lhs, rhs, epilogue, group_sizes)
    described = describe(arrays, axes=axes or grouped_axes(rhs_is_nk), **params)
    return emit(_planned(described, arrays, gpu), arrays, gpu)


def with_step(*operands: Any, gpu: Gpu, **params: Any) -> tuple[Any, ...] | None:
    """None, if the step is to be composed of plain products."""
    arrays, plan = _planned_with_step(*operands, gpu=gpu, **params)
    return emit_with_step(plan, arrays, gpu) if plan and plan.launch else None


def chain(
    first: tuple[Any, ...], params: dict[str, Any], then: Arrays, gpu: Gpu, **later: Any
) -> jax.Array | None:
    """`with_step` and then a product of its result, if one call can do both."""
    arrays, plan = _planned_with_step(*first, gpu=gpu, **params)
    second = _planned(describe(then, **later), then, gpu)
    return emit_chain(plan, arrays, second, then, gpu) if plan and can_chain(plan, second) else None


def _planned_with_step(
    lhs: Operand,
    rhs: Operand,
    epilogue: Epilogue,
    *more: Any,
    gpu: Gpu,
    gate_labels: Labels,
    group_sizes: jax.Array | None = None,
    **params: Any,
) -> tuple[Arrays, Plan | None]:
    arrays, kind = Arrays(lhs, rhs, epilogue.or_none(), group_sizes, more), params["step"].kind
    types, fits = _types(arrays), gate_labels == params["axes"].rhs
    if kind is Kind.GATE:
        terms = jax.tree.leaves((epilogue, more[1]))
        are_rows = group_sizes is not None or all(x.size == x.shape[-1] for x in terms)
        fits = fits and types.of_step[0] == types.rhs and are_rows
    if not (fits and (kind is not Kind.PAIR or types.of_step == types[:2])):
        return arrays, None
    return arrays, _planned(describe(arrays, **params), arrays, gpu)


def can_gather(gpu: Gpu) -> bool:
    return any(family.runs_on(gpu) for family in all_families(gathers=0))


def can_sum_groups_of_blocks(gpu: Gpu) -> bool:
    return any(x.runs_on(gpu) and x.sums_groups_of_blocks for x in all_families())


def check_kernel(lhs: Operand, rhs: Operand, *, kernel: str, **params: Any) -> None:
    """Raises at trace time, and on every device alike, if the kernel cannot run the product."""
    if kernel not in kernel_table():
        raise ValueError(f"Unknown kernel {kernel!r}. `jaxgemm.kernels()` lists them.")
    planner.plan(describe(Arrays(lhs, rhs), **params), H100, kernel)


def describe(
    arrays: Arrays, *, axes: Axes, dtype: np.dtype, precision: Precision, **hints: Any
) -> Product:
    lhs, rhs, epilogue, sizes, _ = _types(arrays)
    if sizes is None:
        shape, groups = axes.out_shape(lhs.shape, rhs.shape), None
    else:
        shape = grouped_shape(axes, lhs.shape, rhs.shape, sizes.shape)
        groups = sizes.shape[1]
    a, b, out = _tensor(lhs, axes.lhs, 0), _tensor(rhs, axes.rhs, 1), Tensor(axes.out, shape, dtype)
    return Product(a, b, out, precision, epilogue, groups, **hints)


def _tensor(x: Operand, labels: Labels, position: int) -> Tensor:
    if not isinstance(x, Blocks):
        is_gathered = isinstance(x, Gathered)
        return Tensor(labels, x.shape, x.dtype, position=position, is_gathered=is_gathered)
    factors = None if x.tensor_scale is None else (*x.tensor_scale.shape, *[1] * x.ndim)[: x.ndim]
    return Tensor(labels, x.shape, x.format.element, x.format, x.prepared, factors, position)


def _types(arrays: Arrays) -> Arrays:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def _planned(product: Product, arrays: Arrays, gpu: Gpu, kernel: str | None = None) -> Plan:
    job, listener = Job(product, _types(arrays), gpu, kernel), lowered.get()
    winner = search.known_winner(job)
    tunes = os.environ.get("JAXGEMM_AUTOTUNE", "0") not in ("", "0") and listener is None
    if tunes and winner is None and job.is_tunable and search.can_measure(gpu):
        try:
            winner = search.tune(job).winner
        except timing.ProfilerBusy as error:
            warnings.warn(f"{error} Until then, the cost model chooses.", stacklevel=1)
    plan = planner.plan(product, gpu, winner.pick if winner else kernel)
    if listener is not None:
        listener.append((job, plan, winner))
    return plan
