"""Takes weights into functions with derivative rules of their own, and into those rules.

A rule is reached by differentiating the step as it was, and is then rewritten like any program.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxgemm._primitives.define import NOT_DIFFERENTIABLE
from jaxgemm._transform import control
from jaxgemm._transform.program import Step
from jaxgemm._transform.weight import Weight, is_scaled, is_weight


class Runner(control.Runner, Protocol):
    def call(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def for_rules(self, is_linear: bool) -> "Runner": ...


def _with_rule(define: Callable[..., Any]) -> Callable[[Runner, Step, list[Any]], list[Any]]:
    def rule(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
        if all(map(is_scaled, values)):  # Nothing has a derivative.
            return runner.run(step.bodies[0], values)
        weights: dict[int, Weight] = {}

        def primal(*values: Any) -> list[Any]:
            out = runner.run(step.bodies[0], values)
            own = ((i, x) for i, x in enumerate(out) if is_weight(x) and not x.is_scaled)
            weights.update((i, x.replace(data=None)) for i, x in own)
            return _dense(runner, out)

        out = define(runner, step, primal)(*values)
        return [weights[i].replace(data=x) if i in weights else x for i, x in enumerate(out)]

    return rule


def _dense(runner: Runner, values: list[Any]) -> list[Any]:
    return [runner.dense(x, "a function with a custom derivative returns it") for x in values]


def _along(step: Step, values: list[Any]) -> Callable[[dict[int, Any]], list[Any]]:
    """The step as a function of some of its operands."""
    return lambda some: step.run(*(some.get(i, x) for i, x in enumerate(values)))


def _custom_jvp(runner: Runner, step: Step, primal: Callable[..., Any]) -> Any:
    function = jax.custom_jvp(primal)

    def tangents_of(values: list[Any], moves: dict[int, Any]) -> list[Any]:
        return jax.jvp(_along(step, values), ({i: values[i] for i in moves},), (moves,))[1]

    def jvp(values: Any, tangents: Any) -> Any:
        moves = {}
        for i, tangent in enumerate(tangents):
            if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent)):
                if is_scaled(tangent):
                    raise TypeError(f"Cannot differentiate {tangent.origin}. {NOT_DIFFERENTIABLE}")
                moves[i] = tangent.data if is_weight(tangent) else tangent
        out = runner.for_rules(is_linear=True).call(tangents_of, list(values), moves)
        return function(*values), _dense(runner, out)

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _custom_vjp(runner: Runner, step: Step, primal: Callable[..., Any]) -> Any:
    function, inner = jax.custom_vjp(primal), runner.for_rules(is_linear=False)
    trees: list[Any] = []  # Of what is saved, and of the weights' gradients.

    def forward(*values: Any) -> Any:
        moving = [
            i
            for i, (x, node) in enumerate(zip(values, step.inputs, strict=True))
            if i >= step.params["num_consts"] and jnp.issubdtype(node.aval.dtype, jnp.inexact)
            if not is_scaled(x)
        ]
        out, pullback = inner.call(
            lambda values: jax.vjp(_along(step, values), {i: values[i] for i in moving}), values
        )
        saved, tree = jax.tree.flatten(pullback, is_weight)
        trees[:] = tree, {i: values[i].replace(data=None) for i in moving if is_weight(values[i])}
        return _dense(runner, out), saved

    def backward(saved: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        tree, weights = trees
        (found,) = inner.call(lambda saved, dy: tree.unflatten(saved)(dy), saved, cotangents)
        found = dict(zip(found, _dense(runner, list(found.values())), strict=True))
        found |= {i: weight.replace(data=found[i]) for i, weight in weights.items()}
        return tuple(map(found.get, range(len(step.inputs))))

    function.defvjp(forward, backward)
    return function


RULES = {"custom_jvp_call": _with_rule(_custom_jvp), "custom_vjp_call": _with_rule(_custom_vjp)}
