"""Partitioning over Auto mesh axes, where only the compiler knows how the arrays are split."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxgemm._sharding.exchange import Exchange
from jaxgemm._sharding.splits import LabelledLeaf, Problem, Spec


def obstacle(context: Any) -> str | None:
    """Why `custom_partitioning` cannot work here, if it cannot."""
    module = context.module_context
    if module.lowering_parameters.for_export:
        return "in an exported function"
    if not isinstance(module.axis_context, mlir.ShardingContext):
        return "inside a `shard_map` over other axes"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "with Shardy turned off"
    if len(_devices(module)) < module.axis_context.num_devices:
        return "without the mesh's devices"
    return None


def partitioned(
    context: Any,
    mesh: AbstractMesh,
    problem: Problem,
    per_device: Callable[..., list[jax.Array]],
    description: str,
) -> tuple[Any, Callable[..., Any]]:
    """A function of the operands' leaves, and the context to lower it in."""
    module = context.module_context
    devices = _devices(module)
    known = mesh if not mesh.empty else module.axis_context.abstract_mesh
    fine = _fine_mesh(devices, (len(devices),) if known is None else known.axis_sizes)
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]

    def partition(_: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        held, wanted = ([_spec(x, fine) for x in part] for part in (operands, results))
        share, needed, made = problem.plan(fine.shape, held, wanted)
        exchange = functools.partial(Exchange.of, mesh=fine.shape)
        ins = list(map(exchange, (x.shape for x in operands), held, needed))
        outs = list(map(exchange, (x.shape for x in results), wanted, made))

        def on_each_device(*leaves: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                own = per_device(share, *map(Exchange.inward, ins, leaves))
                return list(map(Exchange.outward, outs, own))

        given, taken = ([NamedSharding(fine, x.outside) for x in part] for part in (ins, outs))
        return fine, on_each_device, taken, tuple(given)

    # Only `partition`'s function ever runs. This one gives the types, and would fail loudly.
    function = custom_partitioning(lambda *xs: list(jax.ffi.ffi_call("unpartitioned", types)(*xs)))
    function.def_partition(partition, sharding_rule=_rule(problem), decode_shardings=False)

    def described(*leaves: jax.Array) -> list[jax.Array]:
        # The program otherwise holds only the address of `partition`. Addresses get reused, and
        # the persistent cache would then answer with another operation's executable.
        with set_xla_metadata(jaxgemm=description):
            return function(*leaves)

    # JAX names the devices only if it saw `custom_partitioning` while tracing. That would tax
    # every trace, and bar export on an AbstractMesh. This is behaviour, not contract.
    with_devices = mlir.ShardingContext(len(devices), devices)
    return context.replace(module_context=module.replace(axis_context=with_devices)), described


def _devices(module: Any) -> tuple[Any, ...]:
    """XLA numbers devices by their place in the program, so any of the right count will do."""
    available = jax.devices("cpu") if module.backend is None else module.backend.devices()
    return tuple(available[: module.axis_context.num_devices])


def _fine_mesh(devices: Sequence[Any], sizes: Sequence[int]) -> Mesh:
    """A mesh with axes of prime sizes, because the compiler may use just a part of an axis."""
    primes = [prime for size in sizes for prime in _prime_factors(size)]
    return Mesh(np.reshape(devices, primes), tuple(f"part{i}" for i in range(len(primes))))


def _prime_factors(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]


def _spec(x: Any, mesh: Mesh) -> Spec:
    """Which axes of `mesh` split each of `x`. XLA reshards to the plan, so this only steers it."""
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    steps: list[dict[str, int]] = [{} for _ in x.shape]
    for position, name in enumerate(mesh.axis_names):
        neighbour = mesh.devices.flat[math.prod(mesh.devices.shape[position + 1 :])]
        for step, part in zip(steps, slices[neighbour], strict=True):
            if part.start:
                step[name] = part.start
                break
    return tuple(tuple(sorted(step, key=step.__getitem__, reverse=True)) for step in steps)


def _factor_name(label: int) -> str:
    return f"label{label}".replace("-", "_")


def _rule(problem: Problem) -> SdyShardingRule:
    """How shardings propagate. A blocked axis is its count of units, times what is in each."""
    inner_sizes: dict[str, int] = {}
    whole: set[str] = set()

    def factor(label: int | None, size: int, private: str) -> Any:
        if label is None:
            return private
        name = _factor_name(label)
        count, rest = divmod(problem.sizes[label], problem.units[label])
        if rest or count == 1:  # It cannot be split, so its scales stay out of this.
            if size != problem.sizes[label]:
                return private
            count = size
        if size == count:
            whole.add(name)
            return name
        inner = f"{name}_by{size // count}"
        inner_sizes.update({name: count, inner: size // count})
        return CompoundFactor(name, inner)

    def mappings(leaves: Sequence[LabelledLeaf], kind: str) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(
                *(
                    factor(label, size, f"{kind}{position}_{axis}")
                    for axis, (label, size) in enumerate(zip(leaf.labels, leaf.shape, strict=True))
                )
            )
            for position, leaf in enumerate(leaves)
        )

    operands, results = mappings(problem.operands, "operand"), mappings(problem.results, "result")
    sizes: dict[str, Any] = {name: n for name, n in inner_sizes.items() if name not in whole}
    summed = set(map(_factor_name, problem.summed))
    # Shardy wants these in the order that they first appear in.
    names = [
        name for x in operands for dim in x for name in ([dim] if isinstance(dim, str) else dim)
    ]
    reduced = tuple(name for name in dict.fromkeys(names) if name.split("_by")[0] in summed)
    return SdyShardingRule(operands, results, reduction_factors=reduced, **sizes)
