"""Lowers an operation so that each device runs it on its own shard of the arrays.

XLA cannot see into a custom call, so left alone it gathers every operand. The wrapping happens as
late as the lowering rule: `vmap` of a `shard_map` would gather too, and one device pays nothing.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding

from jaxgemm._arrays.meshes import auto_devices, explicit_axes_of, mesh_of, placed_by_xla, unmarked
from jaxgemm._sharding import auto_mesh
from jaxgemm._sharding.auto_mesh import LeafFunction
from jaxgemm._sharding.shard import Shard
from jaxgemm._sharding.splits import Labelled, LabelledOperation
from jaxgemm._spec.jax_probes import partitioned_devices, why_no_custom_partitioning

# A function of an Op, which returns a pytree of arrays.
Lowering = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """One call of an `Operation`, which documents these fields."""

    name: str
    types: Any  # The Op, with types in place of its arrays.
    labelled: Callable[..., Labelled] | None
    on_shard: Lowering
    lowering: Lowering
    # This runs where JAX cannot partition a custom call. It is None if `lowering` is plain JAX.
    in_plain_jax: Lowering | None

    def lower(
        self, context: mlir.LoweringRuleContext, *args: mlir.ir.Value
    ) -> Sequence[mlir.ir.Value]:
        operands = [_without_marks(cast(ShapedArray, aval)) for aval in context.avals_in]
        context, avals = context.replace(avals_in=operands), [*operands, *context.avals_out]
        mesh = mesh_of(avals)
        xla_splits = (partitioned_devices(context) if mesh.empty else auto_devices(mesh)) > 1
        shardings = [NamedSharding(mesh, aval.sharding.spec) for aval in context.avals_out]
        # With an empty array there is nothing to run, and Shardy cannot always split one.
        has_work = all(0 not in aval.shape for aval in avals)

        if has_work and mesh.explicit_axes and not xla_splits:
            function = self.on_explicit_axes(mesh, shardings)
        else:
            function = functools.partial(self._run, self.lowering)
            if has_work and xla_splits:
                context, function = self._on_auto_axes(context, mesh)
            if mesh.explicit_axes:
                function = _placed(function, mesh, shardings)
        return mlir.lower_fun(function, multiple_results=True)(context, *args)

    def on_explicit_axes(self, mesh: AbstractMesh, shardings: list[NamedSharding]) -> LeafFunction:
        def function(*leaves: jax.Array) -> list[jax.Array]:
            operation = self._labelled()
            wanted = zip(shardings, operation.results, strict=True)
            shard, in_specs, out_specs = operation.place(
                mesh.shape,
                [explicit_axes_of(jax.typeof(x).sharding.spec, x.ndim) for x in leaves],
                [explicit_axes_of(sharding.spec, len(x.shape)) for sharding, x in wanted],
            )
            # The caller finishes the sums over an unreduced result's axes.
            deferred = shardings[0].spec.unreduced & set(shard.summed)
            summed = tuple(name for name in shard.summed if name not in deferred)
            on_each_device = jax.shard_map(
                functools.partial(self._run_shard, dataclasses.replace(shard, summed=summed)),
                in_specs=tuple(in_specs),
                out_specs=[spec.update(unreduced=deferred) for spec in out_specs],
                axis_names={*mesh.explicit_axes, *mesh.auto_axes},
                check_vma=False,
            )
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.reshard(on_each_device(*jax.reshard(list(leaves), in_specs)), shardings)

        return function

    def _on_auto_axes(
        self, context: mlir.LoweringRuleContext, mesh: AbstractMesh
    ) -> tuple[mlir.LoweringRuleContext, LeafFunction]:
        obstacle = why_no_custom_partitioning(context)
        if self.labelled and obstacle is None:
            # The compilation cache tells operations apart by this text.
            text = f"{self.name} {jax.tree.structure(self.types)}"
            return auto_mesh.partitioned(context, mesh, self._labelled(), self._run_shard, text)
        if self.labelled and self.in_plain_jax:
            warnings.warn(
                f"JAX cannot split jaxgemm's kernels over Auto mesh axes {obstacle}, so XLA's own "
                "operations run instead. Make those axes Explicit, or `shard_map` over them.",
                stacklevel=1,
            )
        return context, functools.partial(self._run, self.in_plain_jax or self.lowering)

    def _labelled(self) -> LabelledOperation:
        assert self.labelled
        return LabelledOperation(self.labelled(self.types), self.types.outputs)

    def _run_shard(self, shard: Shard, *leaves: jax.Array) -> list[jax.Array]:
        on_shard = functools.partial(self.on_shard, self.lowering, shard)
        return self._run(on_shard if shard.splits else self.lowering, *leaves)

    def _run(self, function: Lowering, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(jax.tree.unflatten(jax.tree.structure(self.types), leaves)))


def _placed(
    function: LeafFunction, mesh: AbstractMesh, shardings: list[NamedSharding]
) -> LeafFunction:
    """XLA finishes every sum, so an unreduced result is marked as such only afterwards."""
    placed = placed_by_xla(function, mesh, list(map(unmarked, shardings)))
    return lambda *leaves: jax.reshard(placed(*leaves), shardings)


def _without_marks(aval: ShapedArray) -> ShapedArray:
    """The type without its reduced and varying marks, which only differentiation needs.

    Some of JAX's operations refuse those marks.
    """
    return aval.update(sharding=unmarked(aval.sharding), manual_axis_type=ManualAxisType())
