"""Lowers an operation so that each device runs it on its own share of the arrays.

XLA cannot see into a custom call, so left alone it gathers every operand. The wrapping happens as
late as the lowering rule: `vmap` of a `shard_map` would gather too, and one device pays nothing.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import ManualAxisType, NamedSharding

from jaxgemm._arrays.meshes import auto_devices, explicit_axes_of, mesh_of, placed_by_xla, unmarked
from jaxgemm._sharding import auto_mesh
from jaxgemm._sharding.share import Share
from jaxgemm._sharding.splits import Problem, Signature


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """One call of an `Operation`, which documents these fields."""

    name: str
    tree: Any  # Of the operands.
    params: dict[str, Any]
    result: Any
    signature: Signature | None
    on_share: Callable[..., Any] | None
    lowering: Callable[..., Any]
    # For where JAX cannot partition a custom call. None if `lowering` is plain JAX itself.
    in_plain_jax: Callable[..., Any] | None

    def lower(self, context: Any, *args: Any) -> Any:
        context = context.replace(avals_in=list(map(_as_stored, context.avals_in)))
        mesh = mesh_of([*context.avals_in, *context.avals_out])
        axis_context = context.module_context.axis_context
        if mesh.empty:
            xla_splits = getattr(axis_context, "num_devices", 1) > 1
        else:
            xla_splits = auto_devices(mesh) > 1
        shardings = [NamedSharding(mesh, aval.sharding.spec) for aval in context.avals_out]
        # With an empty array there is nothing to run, and Shardy cannot always split one.
        has_work = all(0 not in aval.shape for aval in (*context.avals_in, *context.avals_out))

        if has_work and mesh.explicit_axes and not xla_splits:
            function = self.on_explicit_axes(mesh, shardings)
        else:
            function = functools.partial(self._run, self.lowering)
            if has_work and xla_splits:
                context, function = self._on_auto_axes(context, mesh)
            if mesh.explicit_axes:
                function = _placed(function, mesh, shardings)
        return mlir.lower_fun(function, multiple_results=True)(context, *args)

    def on_explicit_axes(self, mesh: Any, shardings: list[NamedSharding]) -> Callable[..., Any]:
        def function(*leaves: jax.Array) -> list[jax.Array]:
            problem = self._problem(leaves)
            wanted = zip(shardings, problem.results, strict=True)
            share, in_specs, out_specs = problem.plan(
                mesh.shape,
                [explicit_axes_of(jax.typeof(x).sharding.spec, x.ndim) for x in leaves],
                [explicit_axes_of(sharding.spec, len(x.shape)) for sharding, x in wanted],
            )
            # The caller finishes the sums over an unreduced result's axes.
            deferred = shardings[0].spec.unreduced & set(share.summed)
            summed = tuple(name for name in share.summed if name not in deferred)
            on_each_device = jax.shard_map(
                functools.partial(self._run_share, dataclasses.replace(share, summed=summed)),
                in_specs=tuple(in_specs),
                out_specs=[spec.update(unreduced=deferred) for spec in out_specs],
                axis_names={*mesh.explicit_axes, *mesh.auto_axes},
                check_vma=False,
            )
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.reshard(on_each_device(*jax.reshard(list(leaves), in_specs)), shardings)

        return function

    def _on_auto_axes(self, context: Any, mesh: Any) -> tuple[Any, Callable[..., Any]]:
        if self.signature is None:
            return context, functools.partial(self._run, self.in_plain_jax or self.lowering)
        obstacle = auto_mesh.obstacle(context)
        if obstacle is None:
            problem = self._problem(context.avals_in)
            description = f"{self.name} {self.tree} {self.params}"
            return auto_mesh.partitioned(context, mesh, problem, self._run_share, description)
        if self.in_plain_jax is not None:
            warnings.warn(
                f"JAX cannot split jaxgemm's kernels over Auto mesh axes {obstacle}, so XLA's own "
                "operations run instead. Make those axes Explicit, or `shard_map` over them.",
                stacklevel=1,
            )
        return context, functools.partial(self._run, self.in_plain_jax or self.lowering)

    def _problem(self, leaves: Sequence[Any]) -> Problem:
        assert self.signature
        results = self.result if isinstance(self.result, tuple) else (self.result,)
        return Problem(self.tree.unflatten(leaves), results, self.signature)

    def _run_share(self, share: Share, *leaves: jax.Array) -> list[jax.Array]:
        if self.on_share is None or not share.splits:
            return self._run(self.lowering, *leaves)
        return self._run(functools.partial(self.on_share, self.lowering, share), *leaves)

    def _run(self, function: Callable[..., Any], *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*self.tree.unflatten(leaves), **self.params))


def _placed(function: Callable[..., Any], mesh: Any, shardings: list[Any]) -> Callable[..., Any]:
    """XLA finishes every sum, so an unreduced result is marked as such only afterwards."""
    placed = placed_by_xla(function, mesh, list(map(unmarked, shardings)))
    return lambda *leaves: jax.reshard(placed(*leaves), shardings)


def _as_stored(aval: Any) -> Any:
    """Without the marks that only differentiation needs, and that some of JAX's steps refuse."""
    return aval.update(sharding=unmarked(aval.sharding), manual_axis_type=ManualAxisType())
