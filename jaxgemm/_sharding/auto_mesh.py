"""Partitioning over Auto mesh axes, where only the compiler knows how the arrays are split."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxgemm._arrays.meshes import explicit_axes_of
from jaxgemm._sharding.shard import MeshAxes
from jaxgemm._sharding.splits import LabelledLeaf, LabelledOperation, Spec
from jaxgemm._spec import jax_probes

# A function from the leaves of an operation's operands to those of its results.
LeafFunction = Callable[..., list[jax.Array]]
_Types = Sequence[jax.ShapeDtypeStruct]


def partitioned(
    context: mlir.LoweringRuleContext,
    mesh: AbstractMesh,
    operation: LabelledOperation,
    per_device: LeafFunction,
    description: str,
) -> tuple[mlir.LoweringRuleContext, LeafFunction]:
    """A function that runs `per_device` on each shard, and the context to lower it in."""
    devices = jax_probes.program_devices(context)
    known = jax_probes.program_mesh(context) if mesh.empty else mesh
    fine = _fine_mesh(devices, (len(devices),) if known is None else known.axis_sizes)
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]

    def partition(
        _: Mesh, operands: _Types, results: _Types
    ) -> tuple[Mesh, LeafFunction, list[NamedSharding], tuple[NamedSharding, ...]]:
        held, wanted = ([_spec(x, fine) for x in part] for part in (operands, results))
        shard, needed, made = operation.place(fine.shape, held, wanted)
        exchange = functools.partial(_Exchange.of, mesh=fine.shape)
        ins = list(map(exchange, (x.shape for x in operands), held, needed))
        outs = list(map(exchange, (x.shape for x in results), wanted, made))

        def on_each_device(*leaves: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                own = per_device(shard, *map(_Exchange.inward, ins, leaves))
                return list(map(_Exchange.outward, outs, own))

        given, taken = ([NamedSharding(fine, x.outside) for x in part] for part in (ins, outs))
        return fine, on_each_device, taken, tuple(given)

    # Only the function that `partition` returns ever runs. This one only gives the results' types,
    # and would fail loudly if it ran.
    function = custom_partitioning(lambda *xs: list(jax.ffi.ffi_call("unpartitioned", types)(*xs)))
    function.def_partition(partition, sharding_rule=_rule(operation), decode_shardings=False)

    def described(*leaves: jax.Array) -> list[jax.Array]:
        # The program otherwise holds only the address of `partition`. Addresses get reused, and
        # the persistent cache would then answer with another operation's executable.
        with set_xla_metadata(jaxgemm=description):
            return function(*leaves)

    return jax_probes.with_devices(context), described


def _fine_mesh(devices: Sequence[jax.Device], sizes: Sequence[int]) -> Mesh:
    """A mesh with axes of prime sizes, because the compiler may use just a part of an axis."""
    primes = [prime for size in sizes for prime in _prime_factors(size)]
    return Mesh(np.reshape(devices, primes), tuple(f"part{i}" for i in range(len(primes))))


def _prime_factors(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]


def _spec(x: jax.ShapeDtypeStruct, mesh: Mesh) -> Spec:
    """Which axes of `mesh` split each axis of `x`, found from where each device's shard starts.

    XLA reshards to the placement that is chosen, so a wrong answer here costs only time.
    """
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    all_starts: list[dict[str, int]] = [{} for _ in x.shape]
    for position, name in enumerate(mesh.axis_names):
        neighbour = mesh.devices.flat[math.prod(mesh.devices.shape[position + 1 :])]
        for starts, part in zip(all_starts, slices[neighbour], strict=True):
            if part.start:
                starts[name] = part.start
                break
    return tuple(
        tuple(sorted(starts, key=starts.__getitem__, reverse=True)) for starts in all_starts
    )


def _factor_name(label: int) -> str:
    return f"label{label}".replace("-", "_")


def _rule(operation: LabelledOperation) -> SdyShardingRule:
    """How shardings propagate. A blocked axis has two factors: its units, and their elements."""
    inner_sizes: dict[str, int] = {}
    whole: set[str] = set()

    def factor(label: int | None, size: int, private: str) -> str | CompoundFactor:
        if label is None:
            return private
        name = _factor_name(label)
        count, rest = divmod(operation.sizes[label], operation.units[label])
        if rest or count == 1:  # The axis cannot be split, so its scales get private factors.
            if size != operation.sizes[label]:
                return private
            count = size
        if size == count:
            whole.add(name)
            return name
        inner = f"{name}_by{size // count}"
        inner_sizes.update({name: count, inner: size // count})
        return CompoundFactor(name, inner)

    def mapping(leaf: LabelledLeaf, name: str) -> ArrayMapping:
        privates = (f"{name}_{axis}" for axis in range(len(leaf.shape)))
        return ArrayMapping(*map(factor, leaf.labels, leaf.shape, privates))

    operands = tuple(mapping(x, f"operand{i}") for i, x in enumerate(operation.operands))
    results = tuple(mapping(x, f"result{i}") for i, x in enumerate(operation.results))
    # mypy takes these keywords for values of the rule's other parameters.
    sizes: dict[str, Any] = {name: n for name, n in inner_sizes.items() if name not in whole}
    summed = set(map(_factor_name, operation.summed))
    # Shardy wants these in the order that they first appear in.
    names = [
        name for x in operands for dim in x for name in ([dim] if isinstance(dim, str) else dim)
    ]
    reduced = tuple(name for name in dict.fromkeys(names) if name.split("_by")[0] in summed)
    return SdyShardingRule(operands, results, reduction_factors=reduced, **sizes)


class _Exchange(NamedTuple):
    """Moves the splits of several axes of an array to one axis, where XLA would gather it."""

    outside: PartitionSpec  # XLA provides an operand, or takes a result, with this sharding.
    # Each move takes some mesh axes from one axis of the array to another.
    moves: tuple[tuple[MeshAxes, int, int], ...] = ()

    @classmethod
    def of(
        cls, shape: tuple[int, ...], outside: Spec, inside: PartitionSpec, mesh: Mapping[str, int]
    ) -> "_Exchange":
        needed = {i: names for i, names in enumerate(explicit_axes_of(inside, len(shape))) if names}
        sources = [i for i, names in enumerate(outside) if names and i not in needed]
        is_even = all(shape[i] % math.prod(mesh[x] for x in outside[i]) == 0 for i in sources)
        if len(needed) == 1 and len(sources) > 1 and is_even:
            ((target, names),) = needed.items()
            if names == sum((outside[i] for i in sources), outside[target]):
                spec = PartitionSpec(*(own or None for own in outside))
                return cls(spec, tuple((outside[i], i, target) for i in sources))
        return cls(inside)

    def inward(self, x: jax.Array) -> jax.Array:
        for names, source, target in self.moves:
            x = lax.all_to_all(x, names, split_axis=target, concat_axis=source, tiled=True)
        return x

    def outward(self, x: jax.Array) -> jax.Array:
        back = tuple((names, target, source) for names, source, target in reversed(self.moves))
        return self._replace(moves=back).inward(x)
