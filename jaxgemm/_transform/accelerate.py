"""The public function that moves any function's products to jaxgemm."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.notes import note
from jaxgemm._api.recipes import find_recipe
from jaxgemm._transform.arguments import Split, checked_positions, weights_among
from jaxgemm._transform.interpreter import Interpreter, Where
from jaxgemm._transform.program import Step
from jaxgemm._transform.weight import is_weight


def accelerate(
    fn: Callable[..., Any],
    recipe: str | None = None,
    *,
    weights: int | Sequence[int] = 0,
    where: Where | None = None,
) -> Callable[..., Any]:
    """`fn`, with its products of data and a weight on jaxgemm. `explain` lists them.

    Any parameter may be a ScaledArray, which `fn` sees as a dense array. `fn` is traced as by
    `jax.jit`, except that arguments other than arrays stay as they are. Take gradients outside.

    Args:
        recipe: "fp8_block" or "mxfp8" runs those products and their gradients in FP8.
        weights: The positional arguments that hold parameters.
        where: `where(path, weight)` picks weights by their keys, shape and dtype. By default all
            but routers are picked.
    """
    positions = checked_positions(fn, weights, where)
    options = None if recipe is None else find_recipe(recipe), where
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)

    def rewritten(call: Split) -> Split:
        interpreter = Interpreter(*options)
        out = interpreted(interpreter, fn, call, positions)
        _report(interpreter, name)
        return out

    rewritten.__name__ = name
    jitted = inlined_jit(rewritten)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return jitted(Split.of((args, kwargs))).joined()

    return accelerated


def interpreted(
    interpreter: Interpreter, fn: Callable[..., Any], call: Split, positions: Sequence[int]
) -> Split:
    weights = weights_among(call, positions)

    def on_arrays(call: Split) -> Split:
        args, kwargs = arguments = call.joined()
        out = Split.of(fn(*args, **kwargs))
        _warn_of_lost_updates(call, Split.of(arguments), out)
        return out

    out = interpreter.call(on_arrays, call.replace(weights))
    untouched = {id(weight): call.arrays[index] for index, weight in weights.items()}

    def result(x: Any) -> Any:
        return untouched[id(x)] if id(x) in untouched else interpreter.dense(x, "it is a result")

    return jax.tree.map(result, out, is_leaf=is_weight)


def _warn_of_lost_updates(before: Split, after: Split, out: Split) -> None:
    known = set(map(id, jax.tree.leaves((before, out))))
    if any(isinstance(x, jax.core.Tracer) and id(x) not in known for x in jax.tree.leaves(after)):
        warnings.warn(
            "The function updates an argument in place, and that update is lost. Return it; for an "
            "NNX module, pass and return its state, with `nnx.split` and `nnx.merge`.",
            stacklevel=users_level(),
        )


def _report(interpreter: Interpreter, name: str) -> None:
    unreached = "left, since no weight is seen to reach it"
    lines = [f"{_described(step)}: {x or unreached}" for step, x in interpreter.outcomes.items()]
    converted = sum(not (x or unreached).startswith("left") for x in interpreter.outcomes.values())
    note(f"accelerate({name}): {converted} of {len(lines)} products", *lines)
    if not converted:
        warnings.warn(
            f"accelerate found no product to convert in {name}. One operand must come from the "
            "arguments that `weights=` names, not from a closure. `jaxgemm.explain` says more.",
            stacklevel=users_level(),
        )


def _described(step: Step) -> str:
    operands = (f"{node.aval.dtype}{list(node.aval.shape)}" for node in step.inputs[:2])
    return f"{' x '.join(operands)} at {source_info_util.summarize(step.equation.source_info)}"
