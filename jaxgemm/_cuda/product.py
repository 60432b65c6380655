"""The product primitive on a GPU."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._axes import Axes
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda import cost_model, mx, xla
from jaxgemm._cuda.call import pad_to_multiples
from jaxgemm._cuda.coarse_scales import with_square_blocks
from jaxgemm._cuda.device import H100, Gpu
from jaxgemm._cuda.gemm import VECTOR_TAKES, gemm
from jaxgemm._cuda.kernel_table import VECTOR, kernel_table
from jaxgemm._cuda.launch import Pick, Request
from jaxgemm._cuda.layout import wants_swap
from jaxgemm._cuda.notes import note
from jaxgemm._cuda.operands import Operands
from jaxgemm._cuda.problem import Problem
from jaxgemm._cuda.routes import Factor, choose_route, estimate
from jaxgemm._cuda.tuning.jobs import tunable
from jaxgemm._epilogue import Epilogue
from jaxgemm._formats import BF16, F16, F32
from jaxgemm._precision import Precision, is_highest

_LEAST_SLICE = 1024  # Of K. A shorter one is not worth the extra launch that sums the slices.


def _product(
    lhs: Operand,
    rhs: Operand,
    epilogue: Epilogue | None = None,
    *,
    gpu: Gpu,
    axes: Axes,
    dtype: np.dtype,
    precision: Precision,
    kernel: Pick,
    coarse_scales: bool = False,
) -> jax.Array:
    request = Request(gpu, dtype, kernel)
    if xla.takes_over(lhs, rhs, request, precision):
        return xla.product(lhs, rhs, epilogue, gpu=gpu, axes=axes, dtype=dtype, precision=precision)
    multiply = functools.partial(_product, gpu=gpu, precision=precision, kernel=kernel)

    def summing_first_axis(stacked: Callable[..., jax.Array]) -> jax.Array:
        return (epilogue or Epilogue()).after(lambda dtype: stacked(dtype=dtype).sum(0), dtype)

    if splits_in_two(lhs, rhs, precision):
        if isinstance(lhs, Blocks):
            lhs, rhs, axes = rhs, lhs, axes.swapped()
        part = axes.unused_label()
        axes = Axes((part, *axes.lhs), axes.rhs, (part, *axes.out))
        return summing_first_axis(functools.partial(multiply, bf16_parts(lhs), rhs, axes=axes))

    a, b = Factor(lhs, axes.lhs), Factor(rhs, axes.rhs)
    sizes = estimate(a, b, axes.out, request)
    route = choose_route(a, b, axes.summed, sizes, request, is_highest(precision))
    operands = Operands(route.a, route.b, axes.out, epilogue)
    if route.families == ("fp8",):
        return mx.guarded_gemm(operands, request)
    if all(isinstance(x, Blocks) and x.format.is_mx for x in (lhs, rhs)):
        mx.log_exact_route(axes.out_shape(lhs.shape, rhs.shape))
    if coarse_scales and "fp8_block" in route.families and not wants_swap(axes, operands.sizes):
        operands = operands._replace(b=with_square_blocks(route.b))
    if not (a.is_scaled or b.is_scaled) and len(axes.summed) == 1:
        slices = _slice_count(dataclasses.replace(sizes, families=route.families), request)
        if slices > 1 and isinstance(operands.sizes[axes.summed[0]], int):
            sliced = _in_slices(operands, slices)
            return summing_first_axis(
                lambda dtype: gemm(route.families, sliced, request._replace(dtype=dtype))
            )
    return gemm(route.families, operands, request)


product = tunable("product", _product)


def check_forced_kernel(lhs: Operand, rhs: Operand, **params: Any) -> None:
    """Raises at trace time, and on every device alike, if the kernel cannot run the product."""
    if params["kernel"] not in kernel_table():
        raise ValueError(f"Unknown kernel {params['kernel']!r}. `jaxgemm.kernels()` lists them.")
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (lhs, rhs))
    jax.eval_shape(functools.partial(_product, gpu=H100, **params), *types)


def splits_in_two(lhs: Operand, rhs: Operand, precision: Precision) -> bool:
    """Whether the dense operand of a dense x scaled product goes in as two bf16 ones.

    Scales overflow f16, and two parts hold it exactly. They hold 16 bits of a float32, which beats
    TF32 provided that the scaled operand is exact in bf16 too.
    """
    if isinstance(lhs, Blocks):
        lhs, rhs = rhs, lhs
    if isinstance(lhs, Blocks) or not isinstance(rhs, Blocks):
        return False
    exact = not rhs.format.is_block_fp8
    return lhs.dtype == F16 or (lhs.dtype == F32 and exact and not is_highest(precision))


def bf16_parts(x: Any) -> jax.Array:
    note(f"copy: {x.dtype} {list(x.shape)} is split into two bf16 parts, whose products XLA sums")
    x = x.astype(F32)
    # Cut, not rounded: rounding up could overflow.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint32) >> 16 << 16, F32)
    finite = jnp.isfinite(x)
    return jnp.stack([jnp.where(finite, high, x), jnp.where(finite, x - high, 0)]).astype(BF16)


def _slice_count(problem: Problem, request: Request) -> int:
    """More than 1 if the result is too small to fill the GPU, even with K split in a cluster."""
    if problem.k < 4 * _LEAST_SLICE:
        return 1
    gpu = request.gpu
    if request.weighs_vector(min(problem.m, problem.n)) and problem.families[0] in VECTOR_TAKES:
        m, n = sorted((problem.m, problem.n))
        problem = dataclasses.replace(problem, families=(*problem.families, VECTOR), m=m, n=n)
    most = min(problem.k // _LEAST_SLICE, gpu.sm_count)

    def time(count: int) -> float:
        batches = {name: getattr(problem, name) * count for name in ("batch", "a_batch", "b_batch")}
        sliced = dataclasses.replace(problem, k=problem.k // count, **batches)
        if count == 1:
            return cost_model.least_time(problem, gpu)
        sums = sliced.batch * problem.m * problem.n * 8
        padding = (
            problem.k % (8 * count) and (problem.m + problem.n) * problem.k * problem.batch * 8
        )
        extra = sum(cost_model.streaming_time(gpu, size) for size in (sums, padding))
        return cost_model.least_time(sliced, gpu) + extra

    return min((2**power for power in range(int(math.log2(most)) + 1)), key=time)


def _in_slices(operands: Operands, count: int) -> Operands:
    """K as a batch of `count` shorter sums."""
    note(f"XLA: sums {count} slices of K, which the kernel multiplies as a batch")
    (k,), label = operands.axes.summed, operands.axes.unused_label()

    def sliced(side: Any) -> Any:
        at = side.labels.index(k)
        multiples = [8 * count if x == k else 1 for x in side.labels]
        values = pad_to_multiples(side.values, *multiples)
        values = values.reshape(*values.shape[:at], count, -1, *values.shape[at + 1 :])
        return side._replace(values=values, labels=(*side.labels[:at], label, *side.labels[at:]))

    return Operands(sliced(operands.a), sliced(operands.b), (label, *operands.out))
