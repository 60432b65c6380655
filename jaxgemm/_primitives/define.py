"""What every primitive shares: pytree operands, eager calls, meshes, and the two lowerings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._blocks import Blocks
from jaxgemm._cuda import device
from jaxgemm._primitives.meshes import mesh_of, varying_alike

NOT_DIFFERENTIABLE = (
    "Quantized values have no useful derivative. To hold them fixed, wrap them in "
    "`jax.lax.stop_gradient`, or differentiate only with respect to dense operands. To train "
    "through quantization, use `jaxgemm.quantized_dot_general(recipe)` on the dense arrays."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Structure:
    """How a primitive's flat arguments form its operands."""

    tree: Any

    def __repr__(self) -> str:
        kinds = (
            "dense" if isinstance(x, int) else getattr(x, "format", "epilogue")
            for x in self.of(range(self.size))
        )
        return "+".join(map(str, kinds))

    @property
    def size(self) -> int:
        return self.tree.num_leaves

    def of(self, leaves: Any) -> list[Any]:
        return self.tree.unflatten(list(leaves))


class Operation:
    """A primitive whose operands and result are arrays or Blocks.

    Each function takes the operands, then the parameters by keyword. `result_type` returns the
    result with a ShapeDtypeStruct for each leaf. `cuda` also takes `gpu`, and runs on NVIDIA
    GPUs; `portable` runs everywhere else.
    """

    def __init__(
        self,
        name: str,
        result_type: Callable[..., Any],
        portable: Callable[..., Any],
        cuda: Callable[..., Any],
    ) -> None:
        self._result_type, self._portable, self._cuda = result_type, portable, cuda
        self.primitive = Primitive(f"jaxgemm_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_impl(self._run_eagerly)
        self.primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self.primitive, self._lower_portably)
        mlir.register_lowering(self.primitive, self._lower_for_cuda, platform="cuda")

    def __call__(self, *operands: Any, result_specs: Callable[[], Any], **params: Any) -> Any:
        """Binds the primitive. `result_specs` gives the result's Explicit sharding, or None."""
        leaves, tree = jax.tree.flatten(list(operands))
        bind = functools.partial(self.primitive.bind, structure=Structure(tree), **params)
        leaves = varying_alike(leaves)
        specs = result_specs()
        if specs is None:
            results = bind(*leaves)
        else:
            # XLA places the operation itself, and the result then takes the type it should have.
            mesh = mesh_of([jax.typeof(leaf) for leaf in leaves])
            with jax.sharding.use_abstract_mesh(mesh):
                placed = jax.sharding.auto_axes(
                    bind, axes=mesh.explicit_axes, out_sharding=jax.tree.leaves(specs)
                )
                results = jax.jit(placed)(*leaves)
        result_tree = jax.tree.structure(self._result_type(*operands, **params))
        return jax.tree.unflatten(result_tree, results)

    def define_batching(self, rule: Callable[..., Any]) -> None:
        """`rule(to_front, operands, dims, **params)` returns the result, batched along axis 0.

        `dims` has the operands' structure, and `to_front(operand, dims)` batches all its leaves.
        """

        def batcher(
            axis: Any, leaves: Any, dims: Any, *, structure: Structure, **params: Any
        ) -> tuple[list[Any], list[int | None]]:
            if all(dim is None for dim in dims):
                results = self.primitive.bind(*leaves, structure=structure, **params)
                return results, [None] * len(results)

            def leaf_to_front(leaf: jax.Array, dim: int | None) -> jax.Array:
                return batching.bdim_at_front(
                    leaf, dim, axis.size, mesh_axis=axis.explicit_mesh_axis
                )

            to_front = functools.partial(jax.tree.map, leaf_to_front)
            results = jax.tree.leaves(
                rule(to_front, structure.of(leaves), structure.of(dims), **params)
            )
            return results, [0] * len(results)

        batching.fancy_primitive_batchers[self.primitive] = batcher

    def define_jvp(self, rule: Callable[..., Any]) -> None:
        """`rule(operands, tangents, **params)` returns an array and its tangent. None is zero."""

        def jvp(primals: Any, tangents: Any, *, structure: Structure, **params: Any) -> Any:
            tangents = structure.of(None if isinstance(t, ad.Zero) else t for t in tangents)
            if any(isinstance(t, Blocks) and jax.tree.leaves(t) for t in tangents):
                raise _not_differentiable("with respect to a ScaledArray")
            tangents = [None if isinstance(t, Blocks) else t for t in tangents]
            out, tangent = rule(structure.of(primals), tangents, **params)
            if tangent is None or not jnp.issubdtype(out.dtype, jnp.inexact):
                tangent = ad.Zero(jax.typeof(out).to_tangent_aval())
            return [out], [tangent]

        ad.primitive_jvps[self.primitive] = jvp

    def define_transpose(self, rule: Callable[..., dict[int, jax.Array]]) -> None:
        """`rule(cotangent, operands, **params)` maps linear operands' positions to cotangents."""

        def transpose(cotangents: Any, *leaves: Any, structure: Structure, **params: Any) -> Any:
            results: list[Any] = [None] * len(leaves)
            if not isinstance(cotangents[0], ad.Zero):
                leaf_of = structure.of(range(len(leaves)))
                for position, result in rule(cotangents[0], structure.of(leaves), **params).items():
                    results[leaf_of[position]] = result
            return results

        ad.primitive_transposes[self.primitive] = transpose

    def forbid_differentiation(self, what: str) -> None:
        def refuse(*args: Any, **params: Any) -> Any:
            raise _not_differentiable(what)

        ad.primitive_jvps[self.primitive] = refuse

    def _run_eagerly(self, *leaves: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _jitted(self.primitive, **params)(*leaves)

    def _abstract_eval(self, *avals: Any, structure: Structure, **params: Any) -> list[Any]:
        results = self._result_type(*structure.of(avals), **params)
        return [
            jax.core.ShapedArray(
                result.shape,
                result.dtype,
                sharding=NamedSharding(mesh_of(avals), PartitionSpec()),
                manual_axis_type=avals[0].manual_axis_type,
            )
            for result in jax.tree.leaves(results)
        ]

    def _lower_portably(self, context: Any, *args: Any, **params: Any) -> Any:
        return _lowering(self._portable)(context, *args, **params)

    def _lower_for_cuda(self, context: Any, *args: Any, **params: Any) -> Any:
        gpu = device.lowering_target()
        return _lowering(functools.partial(self._cuda, gpu=gpu))(context, *args, **params)


def _not_differentiable(what: str) -> TypeError:
    return TypeError(f"Cannot differentiate {what}. {NOT_DIFFERENTIABLE}")


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., list[jax.Array]]:
    def run(*leaves: jax.Array) -> list[jax.Array]:
        return primitive.bind(*leaves, **params)

    run.__name__ = primitive.name
    return jax.jit(run)


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_leaves(*leaves: jax.Array, structure: Structure, **params: Any) -> list[jax.Array]:
        return jax.tree.leaves(function(*structure.of(leaves), **params))

    return mlir.lower_fun(on_leaves, multiple_results=True)
