"""Takes weights into the steps that hold programs: loops, branches, checkpoints and `shard_map`.

Each is built again with JAX's public function. A weight that does not change is closed over.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._api.remat import remat_policy
from jaxgemm._transform.program import Program, Step, is_placed
from jaxgemm._transform.view import Lost, View
from jaxgemm._transform.weight import Weight, is_matrix, is_scaled, is_weight


class Runner(Protocol):
    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]: ...

    def dense(self, value: Any, reason: str) -> Any: ...


def _loop_state(runner: Runner, body: Program, first: int, values: list[Any]) -> dict[int, Any]:
    """The carried `values` that change, by position. The body takes them from `first` on."""
    changing = (i for i in range(len(values)) if body.outputs[i] is not body.inputs[first + i])
    return {i: runner.dense(values[i], "a loop changes it") for i in changing}


def _merged(values: Sequence[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(position, value) for position, value in enumerate(values)]


def _dense_at(runner: Runner, values: list[Any], positions: Any) -> dict[int, Any]:
    return {i: runner.dense(values[i], "a loop gives it as a result") for i in positions}


def _scan(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
    (body,) = step.bodies

    def unstacked_count(outer: Any, inner: Any) -> int:
        return sum(x.aval.shape == y.aval.shape for x, y in zip(outer, inner, strict=True))

    fixed, carried = (
        unstacked_count(step.inputs, body.inputs),
        unstacked_count(step.outputs, body.outputs),
    )
    first = fixed - carried
    constants, carry, stacks = values[:first], values[first:fixed], values[fixed:]
    layers = [_unstacked(runner, stack) for stack in stacks]
    passed_on = dict(zip(body.inputs[fixed:], stacks, strict=True))
    results = {
        i: passed_on[x] for i, x in enumerate(body.outputs) if i >= carried and x in passed_on
    }
    made = [i for i in range(carried, len(body.outputs)) if i not in results]

    def one_step(state: dict[int, Any], slices: list[Any]) -> Any:
        own = (restore(x) for (_, restore), x in zip(layers, slices, strict=True))
        out = runner.run(body, [*constants, *_merged(carry, state), *own])
        return _dense_at(runner, out, state), _dense_at(runner, out, made)

    options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    state = _loop_state(runner, body, first, carry)
    state, stacked = lax.scan(one_step, state, [xs for xs, _ in layers], **options)
    return _merged([*carry, *body.outputs[carried:]], state | stacked | results)


def _unstacked(runner: Runner, stack: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What to scan over, and what makes a step's value from a slice of that."""
    if not is_weight(stack):
        return stack, lambda x: x
    view = stack.view
    if not stack.is_scaled:
        layer = stack.replace(view=view and View(view.axes[1:]))
        return stack.data, lambda x: layer.replace(data=x) if is_matrix(x.shape) else x
    if not view.axes[0]:
        return None, lambda _: stack.replace(view=View(view.axes[1:]))
    leading, (part, *_) = range(stack.data.ndim - 2), view.axes[0]
    if part.axis not in leading or view.parts_of(part.axis) != view.axes[0]:
        reason = "`scan` slices an axis that is not a leading one of the stored array"
        return _unstacked(runner, stack.holding(runner.dense(stack, reason)))
    stack = stack.stored_as(sorted(leading, key=lambda axis: axis != part.axis))
    view = View(stack.view.axes[1:]).renumbered(range(1, stack.data.ndim))
    return stack.data, lambda q: stack.replace(data=q, view=view)


def _while(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
    (body, test), tested = step.bodies, step.params["cond_nconsts"]
    fixed = tested + step.params["body_nconsts"]
    carry = values[fixed:]

    def goes_on(state: dict[int, Any]) -> Any:
        return runner.run(test, [*values[:tested], *_merged(carry, state)])[0]

    def one_step(state: dict[int, Any]) -> dict[int, Any]:
        out = runner.run(body, [*values[tested:fixed], *_merged(carry, state)])
        new = _dense_at(runner, out, state)
        if not test.outputs[0].aval.shape:
            return new
        # Under `vmap`, the members that have finished keep their state.
        running = goes_on(state)
        masks = {i: jnp.expand_dims(running, range(running.ndim, x.ndim)) for i, x in new.items()}
        return jax.tree.map(jnp.where, masks, new, state)

    state = _loop_state(runner, body, fixed - tested, carry)
    return _merged(carry, lax.while_loop(lambda state: jnp.any(goes_on(state)), one_step, state))


def _cond(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
    def branch(body: Program) -> list[Any]:
        return [
            runner.dense(x, "a branch gives it as a result") for x in runner.run(body, values[1:])
        ]

    branches = [functools.partial(branch, body) for body in step.bodies]
    if (platforms := step.params.get("branches_platforms")) is None:
        return lax.switch(values[0], branches)
    pairs = zip(platforms, branches, strict=True)
    return lax.platform_dependent(**{x: run for names, run in pairs for x in names or ["default"]})


def _checkpoint(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
    if "policy" not in step.params:
        raise Lost(f"it enters {type(step.equation.params['_prim']).__name__}")
    policy, prevents = step.params["policy"], step.params.get("prevent_cse", True)
    prevents = any(jax.tree.leaves(prevents))
    if prevents and step.params.get("differentiated"):  # JAX would no longer know that it is.
        values = lax.optimization_barrier(values)

    def function(values: list[Any]) -> list[Any]:
        if step.name != "remat2":  # `jax_remat3` may differentiate every operand.
            values = [lax.stop_gradient(x) if is_scaled(x) else x for x in values]
        return runner.run(step.bodies[0], values)

    policy = policy and remat_policy(policy)
    return jax.checkpoint(function, policy=policy, prevent_cse=prevents)(values)


def _placed_jit(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
    """Weights stay where they are."""

    def placed(x: Any, sharding: Any) -> Any:
        if is_weight(x) or not is_placed(sharding):
            return x
        is_explicit = getattr(getattr(sharding, "mesh", None), "explicit_axes", ())
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    out = runner.run(step.bodies[0], list(map(placed, values, step.params["in_shardings"])))
    return list(map(placed, out, step.params["out_shardings"]))


def _shard_map(runner: Runner, step: Step, values: list[Any]) -> list[Any]:
    (body,), mesh = step.bodies, step.params["mesh"]

    def with_specs(x: Any, spec: Any) -> tuple[Any, Any]:
        try:
            return x, x.specs(spec, mesh) if is_weight(x) else spec
        except Lost as reason:
            return with_specs(x.holding(runner.dense(x, str(reason))), spec)

    def on_each_device(*shares: Any) -> tuple[Any, ...]:
        pairs = zip(shares, body.inputs, strict=True)
        own = [x.with_shape(node.aval.shape) if isinstance(x, Weight) else x for x, node in pairs]
        reason = "`shard_map` gives it as a result"
        return tuple(runner.dense(x, reason) for x in runner.run(body, own))

    operands, specs = zip(*map(with_specs, values, step.params["in_specs"]), strict=True)
    options = {name: step.params[name] for name in ("mesh", "out_specs", "check_vma")}
    names = step.params["newly_manual_axes"]
    function = jax.shard_map(on_each_device, in_specs=specs, axis_names=names, **options)
    return list(function(*operands))


RULES: dict[str, Callable[[Runner, Step, list[Any]], list[Any]]] = {
    **dict.fromkeys(("remat2", "call_hi_primitive"), _checkpoint),
    "closed_call": lambda runner, step, values: runner.run(step.bodies[0], values),
    "cond": _cond,
    "jit": _placed_jit,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
