"""Takes weights into the steps that hold programs: loops, branches, checkpoints and `shard_map`.

Each is built again with JAX's public function.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxgemm._api.remat import remat_policy
from jaxgemm._transform import loops
from jaxgemm._transform.loops import Runner
from jaxgemm._transform.program import Program, Step, is_placed
from jaxgemm._transform.view import Lost
from jaxgemm._transform.weight import Weight, is_scaled, is_weight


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
    "scan": loops.scan,
    "shard_map": _shard_map,
    "while": loops.while_loop,
}
