"""A product with a LayerStep, alone or in one call with the product that reads its result."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import call
from jaxgemm._cuda.emit.conversions import quantize
from jaxgemm._cuda.emit.product import Arrays, call_of, restored
from jaxgemm._cuda.plan.launch import Plan
from jaxgemm._spec.formats import FP8_ROWS

_SECOND = "second_"


def emit_with_step(plan: Plan, arrays: Arrays, gpu: Gpu) -> tuple[Any, ...]:
    launch, step = plan.launch, plan.product.step
    assert launch and step
    outputs = call(launch.target, *call_of(plan, arrays, gpu))
    first, *more = (restored(outputs[name], launch.out) for name in ("out", *step.more_results))
    if "score_parts" in outputs:
        more.append(outputs["score_parts"][0])
    if "out_scales" in outputs:
        scales = restored(outputs["out_scales"], launch.out, FP8_ROWS.block_length(1))
        return Blocks(first, scales, None, FP8_ROWS), *more
    if step.rounding:
        options: Any = {"format": FP8_ROWS, "rounding": step.rounding, "transposed": False}
        return quantize(first, gpu=gpu, **options), *more
    return first, *more


def can_chain(first: Plan, second: Plan) -> bool:
    """Whether the second reads the first's result as it lies, and needs nothing after it."""
    launch = second.launch
    if not (first.launch and first.launch.is_one_product and launch and launch.is_one_product):
        return False
    a, written, product = launch.a, first.launch.out, second.product
    is_whole = launch.product.epilogue == product.epilogue and launch.out.tensor == product.out
    is_direct = a.tensor == product.a and not a.repacked and not a.view.transposes(a.tensor.sizes)
    lies_alike = (a.shape, a.dtype, a.view) == (written.shape, written.dtype, written.view)
    return is_whole and is_direct and lies_alike and launch.out.dtype == product.out.dtype


def emit_chain(first: Plan, arrays: Arrays, second: Plan, then: Arrays, gpu: Gpu) -> jax.Array:
    """`then.lhs` has only types."""
    assert second.launch
    unread = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), then.lhs)
    later = call_of(second, then._replace(lhs=unread), gpu)
    for name in ("a", "a_scales"):
        later.arguments.pop(name, None)
    outputs = call(library.CHAIN, *call_of(first, arrays, gpu).joined(_SECOND, later))
    return restored(outputs[f"{_SECOND}out"], second.launch.out)
