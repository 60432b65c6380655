"""Builds branches, checkpoints, calls, linear solves and `shard_map` again."""

import functools

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxgemm._api.remat import remat_policy
from jaxgemm._transform.fusion import fuse
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, is_placed
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.view import Unsupported


def call(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    return evaluator.run(op.bodies[0], operands)


def cond(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    def branch(body: Graph) -> list[jax.Array | None]:
        return _used(evaluator, op, evaluator.run(body, operands[1:]))

    branches = [functools.partial(branch, body) for body in op.bodies]
    if (platforms := op.params.get("branches_platforms")) is None:
        return lax.switch(operands[0], branches)
    pairs = zip(platforms, branches, strict=True)
    return lax.platform_dependent(**{x: run for names, run in pairs for x in names or ["default"]})


def checkpoint(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    policy, prevents = op.params["policy"], op.params.get("prevent_cse", True)
    prevents = any(jax.tree.leaves(prevents))

    def frozen(x: Operand) -> Operand:
        return x.replace(stored=lax.stop_gradient(x.stored)) if isinstance(x, Quantized) else x

    if prevents and op.params.get("differentiated"):  # JAX would no longer know that it is.
        operands = list(map(frozen, lax.optimization_barrier(operands)))

    def function(operands: list[Operand]) -> list[Operand]:
        # `jax_remat3` may differentiate every operand.
        return call(evaluator, op, operands if op.name == "remat2" else list(map(frozen, operands)))

    policy = policy and remat_policy(policy)
    return jax.checkpoint(function, policy=policy, prevent_cse=prevents)(operands)


def placed_jit(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    """Quantized weights stay where they are."""

    def placed(x: Operand, sharding: jax.sharding.Sharding) -> Operand:
        if isinstance(x, Quantized) or not is_placed(sharding):
            return x
        is_explicit = getattr(getattr(sharding, "mesh", None), "explicit_axes", ())
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    results = call(evaluator, op, list(map(placed, operands, op.params["in_shardings"])))
    return list(map(placed, results, op.params["out_shardings"]))


def linear_solve(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    """It has a body for the matrix and one for its solver, and may have their transposes."""

    def traced(body: Graph) -> object:
        types = (value.aval for value in body.inputs)
        return jax.make_jaxpr(lambda *arrays: evaluator.run(body, arrays))(*types)

    given, bodies = op.params["jaxprs"], map(traced, op.bodies)
    arrays = (evaluator.dense(x, f"it is inside `{op.name}`") for x in operands)
    return op.bind(*arrays, jaxprs=given._make(x if x is None else next(bodies) for x in given))


def shard_map(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    (body,), mesh = op.bodies, op.params["mesh"]

    def with_specs(x: Operand, spec: PartitionSpec) -> tuple[Operand, PartitionSpec | Quantized]:
        try:
            return x, x.specs(spec, mesh) if isinstance(x, Quantized) else spec
        except Unsupported as reason:
            return evaluator.dense(x, str(reason)), spec

    def on_each_device(*shards: Operand) -> tuple[jax.Array | None, ...]:
        own = [
            x.replace(view=x.view.with_shape(value.aval.shape)) if isinstance(x, Quantized) else x
            for x, value in zip(shards, body.inputs, strict=True)
        ]
        fuse(body)
        return tuple(_used(evaluator, op, evaluator.run(body, own)))

    arrays, specs = zip(*map(with_specs, operands, op.params["in_specs"]), strict=True)
    options = {name: op.params[name] for name in ("mesh", "out_specs", "check_vma")}
    names = op.params["newly_manual_axes"]
    return list(jax.shard_map(on_each_device, in_specs=specs, axis_names=names, **options)(*arrays))


def _used(evaluator: Evaluator, op: Op, results: list[Operand]) -> list[jax.Array | None]:
    reason, pairs = f"`{op.name}` gives it as a result", zip(results, op.outputs, strict=True)
    return [evaluator.dense(x, reason) if value.uses else None for x, value in pairs]
