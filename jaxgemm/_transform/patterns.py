"""What shows in a program before it runs: its products, its activations and its routers."""

import functools
from typing import Any

import jax
import numpy as np

from jaxgemm._api.remat import PRODUCTS
from jaxgemm._arrays.epilogue import ACTIVATIONS
from jaxgemm._transform.program import Node, Program, Step

JAX_PRODUCTS = ("dot_general", "ragged_dot_general")
_MOST_EXPERTS = 1024  # A `top_k` of more columns picks tokens.


def name_activations(program: Program) -> None:
    """Makes one step of each run that is `jax.nn`'s activation of a value, to the letter."""
    for step in program.steps:
        if step.name not in ("mul", "custom_jvp_call") or len(step.outputs) != 1:
            continue
        dtype = step.outputs[0].aval.dtype
        for name in ACTIVATIONS if jax.dtypes.issubdtype(dtype, np.floating) else ():
            found = _matched(_template(name, dtype).outputs[0], step.outputs[0])
            if len(found) == 1 and None not in found:
                step.name, step.inputs = name, list(found)
                break
    program.prune()


@functools.cache
def _template(name: str, dtype: np.dtype) -> Program:
    return Program(jax.make_jaxpr(ACTIVATIONS[name])(jax.ShapeDtypeStruct((2,), dtype)))


def _matched(wanted: Node, node: Node) -> set[Any]:
    """The nodes that stand where the template has its input, and None if the two differ."""
    model, step = wanted.maker, node.maker
    if wanted.constant is not None:
        node = step.inputs[0] if step and step.name == "pvary" else node
        is_known = node.constant is not None and not isinstance(node.constant, jax.core.Tracer)
        return set() if is_known and np.array_equal(wanted.constant, node.constant) else {None}
    if model is None:
        return {node}
    if step is None or _identity(step) != _identity(model):
        return {None}
    for inputs in (step.inputs, step.inputs[::-1] if step.name in ("add", "mul") else step.inputs):
        found = set().union(*map(_matched, model.inputs, inputs))
        if len(found) <= 1 and None not in found:
            return found
    return {None}


def _identity(step: Step) -> Any:
    """A custom derivative counts only if it is that very function's."""
    if step.name == "custom_jvp_call":
        body = step.params["call_jaxpr"]
        return getattr(body, "jaxpr", body).debug_info.func_src_info
    return step.name, step.params.get("y"), step.outputs[0].aval.dtype


def mark_routers(program: Program, outputs: list[bool]) -> list[bool]:
    """Marks the products that reach a narrow `top_k`, or `outputs`, with no product between.

    Returns which inputs do.
    """
    reaching = {node for node, reaches in zip(program.outputs, outputs, strict=False) if reaches}
    for step in reversed(program.steps):
        reached = [node in reaching for node in step.outputs]
        if _is_product(step):
            step.feeds_router |= reached[0]
        elif any(_is_product(x) or _is_top_k(x) for b in step.bodies for x in b.all_steps()):
            for body in step.bodies:
                inputs = mark_routers(body, reached)
                pairs = zip(reversed(step.inputs), reversed(inputs), strict=False)
                reaching.update(node for node, reaches in pairs if reaches)
        elif _is_top_k(step) or any(reached):
            reaching.update(step.inputs)
    return [node in reaching for node in program.inputs]


def _is_product(step: Step) -> bool:
    return step.name in JAX_PRODUCTS or step.equation.primitive in PRODUCTS


def _is_top_k(step: Step) -> bool:
    if step.name not in ("top_k", "approx_top_k"):
        return False
    axis = step.params.get("axis", step.params.get("reduction_dimension"))
    columns = step.inputs[0].aval.shape[axis]
    return not jax.export.is_symbolic_dim(columns) and columns <= _MOST_EXPERTS
