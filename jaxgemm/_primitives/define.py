"""What makes an Op a JAX primitive: eager calls, types, meshes, and the two lowerings."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.meshes import mesh_of, unmarked, varying_alike, with_partitions
from jaxgemm._arrays.node import Tree
from jaxgemm._cuda import lower
from jaxgemm._primitives import prologues, transposes
from jaxgemm._program.op import AnOp, Op, Run, in_plain_jax
from jaxgemm._program.product import Product
from jaxgemm._sharding.partitioning import Partitioned
from jaxgemm._sharding.shard import Shard
from jaxgemm._sharding.splits import Labelled
from jaxgemm._spec.axes import Labels, swap_last_two
from jaxgemm._spec.jax_probes import expand_if_unreduced

NOT_DIFFERENTIABLE = (
    "Quantized values have no useful derivative. To hold them fixed, wrap them in "
    "`jax.lax.stop_gradient`, or differentiate only with respect to dense operands. To train "
    "through quantization, use `jaxgemm.quantized_dot_general(recipe)` on the dense arrays."
)

Sharding = NamedSharding | None  # Only Explicit mesh axes show in it.
Context = mlir.LoweringRuleContext


class ToFront(Protocol):
    def __call__(self, tree: Tree, dims: object, /) -> Tree:
        """Moves the mapped axis of each leaf to the front, or broadcasts the leaf to have one."""


@dataclasses.dataclass(frozen=True, repr=False)
class Structure:
    """How a primitive's flat arguments form its operands."""

    tree: Any

    def __repr__(self) -> str:
        def kind(x: object) -> object:
            default = "dense" if isinstance(x, int) else type(x).__name__.lower()
            return getattr(x, "format", default)

        return "+".join(str(kind(x)) for x in self.of(range(self.tree.num_leaves)))

    def of(self, leaves: Iterable[object]) -> list[Any]:
        return self.tree.unflatten(list(leaves))


def op_of(
    leaves: Iterable[object], structure: Structure, out_sharding: object = None, **params: Any
) -> Any:
    """An equation's Op. That is its only operand, unless it spells out a plain Product."""
    operands = structure.of(leaves)
    if not params:
        return operands[0]
    return Product.of(*operands[:2], **params, epilogue=(*operands, None)[2])


@dataclasses.dataclass(eq=False)
class Operation(Generic[AnOp]):
    """A primitive and its rules. Those that take a Sharding get that of the first result.

    Attributes:
        batch: `batch(to_front, op, dims, sharding)` returns the result, batched along axis 0.
            `dims` is the Op with each leaf's mapped axis in its place.
        jvp: `jvp(op, tangents, sharding)` returns the result and its tangent. None is zero.
            A string instead says what the user cannot differentiate.
        transpose: `transpose(op, cotangent)` pairs each linear operand with its cotangent.
        labelled: Without it, the Op must not meet Explicit axes. On Auto ones, plain JAX then
            runs instead, and is split as its own operations are.
        on_shard: `on_shard(run, shard, op)` is for a device that must do more than run its shard
            of the Op, such as add its accumulator to the others'.
    """

    name: str
    batch: Callable[[ToFront, AnOp, AnOp, Sharding], object]
    jvp: Callable[[AnOp, AnOp, Sharding], tuple[object, object]] | str
    transpose: Callable[[AnOp, jax.Array], Iterable[tuple[object, jax.Array]]] | None = None
    labelled: Callable[[AnOp], Labelled] | None = None
    on_shard: Callable[[Run, Shard, AnOp], object] = lambda run, _, op: run(op)

    def __post_init__(self) -> None:
        # Only an uncached lowering rule sees where its arguments come from. It hands over to a
        # twin of the primitive, so that a model's many equal products are still lowered once.
        self.primitive, self._twin = (Primitive(f"jaxgemm_{self.name}") for _ in range(2))
        for primitive in (self.primitive, self._twin):
            primitive.multiple_results = True
            primitive.def_abstract_eval(self._abstract_eval)
        self.primitive.def_impl(self._run_eagerly)
        mlir.register_lowering(self.primitive, self._lower_portably)
        mlir.register_lowering(self.primitive, self._look_back, platform="cuda", cacheable=False)
        mlir.register_lowering(self._twin, self._lower_for_cuda)
        expand_if_unreduced(self.primitive, self._expand)
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        ad.primitive_jvps[self.primitive] = self._jvp
        if self.transpose:
            ad.primitive_transposes[self.primitive] = self._transpose

    def __call__(self, *operands: object, out_sharding: object = None, **params: object) -> Any:
        """Binds the primitive. `out_sharding` is None, or has a NamedSharding for each result."""
        leaves, tree = jax.tree.flatten(list(operands))
        results = self.primitive.bind(
            *varying_alike(leaves), structure=Structure(tree), out_sharding=out_sharding, **params
        )
        outputs = op_of(leaves, Structure(tree), **params).outputs
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    def _batch(
        self, axis: Any, leaves: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        if all(dim is None for dim in dims):
            results = self.primitive.bind(*leaves, **params)
            return results, [None] * len(results)

        def to_front(leaf: jax.Array, dim: int | None) -> jax.Array:
            return batching.bdim_at_front(leaf, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

        if (sharding := first_sharding(params["out_sharding"])) is not None:
            spec = axis.explicit_mesh_axis, *sharding.spec.partitions
            sharding = with_partitions(sharding, spec)
        rule = functools.partial(self.batch, functools.partial(jax.tree.map, to_front))
        results = jax.tree.leaves(rule(op_of(leaves, **params), op_of(dims, **params), sharding))
        return results, [0] * len(results)

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[object], **params: Any
    ) -> tuple[list[jax.Array], list[object]]:
        sharding = first_sharding(params["out_sharding"])
        moves = op_of((None if isinstance(t, ad.Zero) else t for t in tangents), **params)
        parts = jax.tree.leaves(moves, lambda x: isinstance(x, Blocks))
        if any(isinstance(x, Blocks) and jax.tree.leaves(x) for x in parts):
            raise not_differentiable("with respect to a ScaledArray")
        if isinstance(self.jvp, str):
            raise not_differentiable(self.jvp)
        out, tangent = self.jvp(op_of(primals, **params), moves, sharding)
        outs, tree = jax.tree.flatten(out)
        found = tree.flatten_up_to(tangent)  # type: ignore[attr-defined]
        for i, x in enumerate(outs):
            if found[i] is None or not jnp.issubdtype(x.dtype, jnp.inexact):
                found[i] = ad.Zero(jax.typeof(x).to_tangent_aval())
        return outs, found

    def _transpose(self, cotangents: Sequence[Any], *leaves: object, **params: Any) -> list[object]:
        assert self.transpose
        is_zero = isinstance(cotangents[0], ad.Zero)
        pairs = () if is_zero else self.transpose(op_of(leaves, **params), cotangents[0])
        found = {id(operand): cotangent for operand, cotangent in pairs}
        return [found.get(id(x)) if ad.is_undefined_primal(x) else None for x in leaves]

    def _run_eagerly(self, *leaves: jax.Array, **params: object) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _jitted(self.primitive, **params)(*leaves)

    def _abstract_eval(self, *avals: ShapedArray, **params: Any) -> list[ShapedArray]:
        for aval in avals:
            if aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced:
                raise TypeError(
                    f"An operand cannot be unreduced, as {aval} is. Finish its sum first, with "
                    "`jax.reshard`, or `lax.psum` inside `shard_map`."
                )
        results = jax.tree.leaves(op_of(avals, **params).outputs)
        whole = NamedSharding(mesh_of(avals), PartitionSpec())
        varying = ManualAxisType(varying=avals[0].manual_axis_type.varying)
        shardings = jax.tree.leaves(params["out_sharding"]) or [whole] * len(results)
        return [
            ShapedArray(result.shape, result.dtype, sharding=sharding, manual_axis_type=varying)
            for result, sharding in zip(results, shardings, strict=True)
        ]

    def _expand(
        self, *leaves: jax.Array, out_sharding: NamedSharding, **params: Any
    ) -> list[jax.Array]:
        if (mesh := out_sharding.mesh.abstract_mesh).auto_axes:
            summed = self.primitive.bind(*leaves, out_sharding=unmarked(out_sharding), **params)
            return jax.reshard(summed, out_sharding)
        partitioned = self._partitioned(self, None, op_of(map(jax.typeof, leaves), **params))
        return partitioned.on_explicit_axes(mesh, [out_sharding])(*leaves)

    def _look_back(self, context: Context, *args: ir.Value, **params: Any) -> Any:
        def bind(op: Op, swaps: bool) -> list[jax.Array]:
            (leaves, tree), sharding = jax.tree.flatten([op]), params["out_sharding"]
            if swaps and sharding is not None:
                sharding = with_partitions(sharding, swap_last_two(sharding.spec.partitions))
            return self._twin.bind(*leaves, structure=Structure(tree), out_sharding=sharding)

        return transposes.lower_without(bind, *prologues.joined(op_of(args, **params), context))

    def _lower_portably(self, context: Context, *args: ir.Value, **params: Any) -> Any:
        types = op_of(context.avals_in, **params)
        return self._partitioned(in_plain_jax, None, types).lower(context, *args)

    def _lower_for_cuda(self, context: Context, *args: ir.Value, **params: Any) -> Any:
        types = op_of(context.avals_in, **params)
        return self._partitioned(lower.on_gpu(), in_plain_jax, types).lower(context, *args)

    def _partitioned(self, run: Run, fallback: Run | None, types: AnOp) -> Partitioned:
        return Partitioned(self.name, types, self.labelled, self.on_shard, run, fallback)


def labelled(*pairs: tuple[object, Labels], results: Sequence[Labels]) -> Labelled:
    return Labelled(pairs, results)


def first_sharding(out_sharding: object) -> Sharding:
    return next(iter(jax.tree.leaves(out_sharding)), None)


def is_mapped(dims: object) -> bool:
    return bool(jax.tree.leaves(dims))


def not_differentiable(what: str) -> TypeError:
    return TypeError(f"Cannot differentiate {what}. {NOT_DIFFERENTIABLE}")


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: object) -> Callable[..., list[jax.Array]]:
    def run(*leaves: jax.Array) -> list[jax.Array]:
        return primitive.bind(*leaves, **params)

    run.__name__ = primitive.name
    return jax.jit(run)
