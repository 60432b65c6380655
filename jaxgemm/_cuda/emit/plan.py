"""Turns a Plan into custom calls and plain JAX. It decides nothing."""

from collections.abc import Callable
from typing import Any

import jax

from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit import conversions, routing, xla
from jaxgemm._cuda.emit.chain import emit_chain
from jaxgemm._cuda.emit.einsum import emit_einsum
from jaxgemm._cuda.emit.product import emit_product
from jaxgemm._cuda.emit.spellings import spelled_out
from jaxgemm._cuda.emit.unsorted import emit_unsorted
from jaxgemm._cuda.planner import Plan
from jaxgemm._program.axpy import Axpy
from jaxgemm._program.conversions import Dequantize, Quantize, QuantizeAndSum, Requantize
from jaxgemm._program.experts import Experts
from jaxgemm._program.op import Op, Result
from jaxgemm._program.product import Product
from jaxgemm._program.routing import Combine, Sort, Spread
from jaxgemm._program.steps.gate_gradient import QuantizedGateGradient

_PASSES: dict[type, Callable[..., Any]] = {
    Axpy: conversions.axpy,
    Combine: routing.combine,
    Dequantize: conversions.dequantize,
    Experts: emit_unsorted,
    Quantize: conversions.quantize,
    QuantizeAndSum: conversions.quantize_and_sum,
    QuantizedGateGradient: conversions.quantized_gate_gradient,
    Requantize: conversions.requantize,
    Sort: routing.sort,
    Spread: routing.spread,
}


def emit(plan: Plan, given: Op[Result], gpu: Gpu) -> Any:
    # The plan may be that of a variant, which takes the same arrays.
    op = jax.tree.unflatten(jax.tree.structure(plan.op), jax.tree.leaves(given))
    if plan.is_chained:
        return emit_chain([part.offer for part in plan.parts], op.series, gpu)
    if plan.offer:
        return emit_product(plan.offer, op, gpu)
    if plan.einsum:
        return emit_einsum(plan.einsum, op)
    if plan.spelling:
        return (spelled_out(op, plan.spelling),)
    if plan.has_kernel:
        return _PASSES[type(op)](op)
    if type(op) is Product and not plan.parts:
        return (xla.product(op, gpu),)
    parts = iter(plan.parts)
    return op.expand(lambda part: emit(next(parts), part, gpu))
