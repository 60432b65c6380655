"""Describes a product of data and a weight, and runs it on jaxgemm."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._api.linear import linear
from jaxgemm._api.promotion import ResultType
from jaxgemm._api.ragged_dot import ragged_product
from jaxgemm._api.signatures import OutSharding
from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.meshes import shard_count, sharding_like, with_partitions
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, K, Labels, positions
from jaxgemm._spec.formats import BF16, F16, F32
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.graph import Evaluator, Op, Operand, Parameter, Value
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.stored import as_stored, role_of, stored_roles, times_stored
from jaxgemm._transform.view import Unsupported

Operands = Mapping[Value, Operand]
FUSED_WITH_LOSS = "fused into linear_cross_entropy"


class Term(NamedTuple):
    """One of an epilogue's arrays. Its axes have the last of `labels`."""

    value: Value
    labels: Labels


@dataclasses.dataclass(eq=False)
class Product:
    """`activation(x @ weight + terms)`, with the weight as the `rhs` of `axes`."""

    op: Op
    x: Value
    weight: Value
    axes: Axes
    precision: Precision
    result: jax.core.ShapedArray
    group_sizes: Value | None = None
    terms: dict[str, Term] = dataclasses.field(default_factory=dict)
    activation: str | None = None
    recipe: Recipe | None = None
    yields: bool = False  # Whether XLA may still run it, where that is quicker.
    examples: int = 1  # A `vmap` around the function maps over so many.
    outcome: str = "converted"
    remark: str | None = None  # `explain` adds it.
    blocks: Blocks | None = None  # If the data is quantized, these are its values, `x` among them.
    is_inner: bool = False  # Another product of its layer follows it.

    @property
    def parameter(self) -> Parameter:
        assert self.weight.weight
        return self.weight.weight.parameter

    @property
    def inputs(self) -> list[Value]:
        sizes = [self.group_sizes] if self.group_sizes else []
        return [
            *jax.tree.leaves(self.blocks or self.x),
            self.weight,
            *sizes,
            *(term.value for term in self.terms.values()),
        ]

    @property
    def features(self) -> Labels:
        """The labels of the weight's output axes."""
        return tuple(label for label in self.axes.out if label not in self.axes.lhs)

    @property
    def depth(self) -> int:
        return math.prod(self.x.aval.shape[i] for i in positions(self.axes.summed, self.axes.lhs))

    @property
    def copies_its_weight(self) -> bool:
        """Whether each call casts or quantizes it anyway, so that a rearranged copy is free."""
        is_converted = bool(self.recipe) or self.weight.aval.dtype != self.parameter.dtype
        return is_converted and not self.parameter.is_quantized

    @property
    def has_only_a_bias(self) -> bool:
        return all(name == "bias" and self.is_along_features(x) for name, x in self.terms.items())

    def is_along_features(self, term: Term) -> bool:
        sizes = zip(term.labels[::-1], term.value.aval.shape[::-1], strict=False)
        return all(size == 1 or label in self.features for label, size in sizes)

    def parameter_axes(self, role: str) -> list[int]:
        """Those of the parameter's axes that are "summed", or "free" to give the outputs."""
        if self.weight.weight is None or self.weight.weight.view is None:
            raise Unsupported("its axes are mixed on the way to the product")
        roles = stored_roles(self.weight.weight.view, self.axes)
        return [axis for axis in sorted(roles) if roles[axis] == role]

    def extent(self, role: str) -> int:
        """The size of those axes in the whole parameter, which no mesh or slicing changes."""
        try:
            return math.prod(self.parameter.shape[axis] for axis in self.parameter_axes(role))
        except Unsupported:
            sizes = zip(self.axes.rhs, self.weight.aval.shape, strict=True)
            return math.prod(size for label, size in sizes if role_of(label, self.axes) == role)

    def __call__(self, evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
        return [self.run(evaluator, dict(zip(op.inputs, operands, strict=True)))]

    def run(self, evaluator: Evaluator, operands: Operands) -> jax.Array:
        x, weight = self.data(evaluator, operands), operands[self.weight]
        epilogue = self.epilogue(evaluator, operands, self.axes.out)
        sizes = operands[self.group_sizes] if self.group_sizes else None
        try:
            out = self._multiply(x, weight, epilogue, sizes)
        except Unsupported as reason:
            weight = placed_as(self.weight, evaluator.dense(weight, str(reason)))
            out = self._multiply(x, weight, epilogue, sizes)
        return ResultType(out.dtype, self.result.weak_type).mark(out)

    def data(self, evaluator: Evaluator, operands: Operands) -> Operand:
        if self.blocks:
            return ScaledArray._wrap(jax.tree.map(operands.get, self.blocks))
        return jnp.asarray(evaluator.dense(operands[self.x], "it multiplies another weight"))

    def epilogue(self, evaluator: Evaluator, operands: Operands, out: Labels) -> Epilogue:
        """For a result whose axes have the labels `out`."""

        def array(value: Value, labels: Labels) -> jax.Array:
            term = jnp.asarray(evaluator.dense(operands[value], "it is added to a product"))
            term = jnp.expand_dims(term, range(len(labels) - term.ndim))
            return term.transpose(positions(out, labels))

        arrays = {name: array(*term) for name, term in self.terms.items()}
        return Epilogue(**arrays, activation=self.activation)

    def bias(self, evaluator: Evaluator, operands: Operands) -> jax.Array | None:
        """A bias that lies along the features, with their shape."""
        tokens = tuple(label for label in self.axes.out if label not in self.features)
        bias = self.epilogue(evaluator, operands, tokens + self.features).bias
        if bias is None or not self.is_along_features(self.terms["bias"]):
            return None
        shape = [self.result.shape[axis] for axis in positions(self.features, self.axes.out)]
        return jnp.broadcast_to(bias.squeeze(range(len(tokens))), shape)

    def _multiply(
        self, x: jax.Array, weight: Operand, epilogue: Epilogue, sizes: jax.Array | None
    ) -> jax.Array:
        if sizes is not None and sizes.ndim == 2:  # Our own primitive has a batch axis of one.
            sharding, axes = sharding_like(self.result), Axes._make(x[1:] for x in self.axes)
            sharding = sharding and with_partitions(sharding, sharding.spec.partitions[1:])
            weight = (
                weight.reshaped(weight.view.shape[1:])
                if isinstance(weight, Quantized)
                else weight[0]
            )
            return self._grouped(x[0], weight, sizes[0], axes, sharding)[None]
        if sizes is not None:
            return self._grouped(x, weight, sizes, self.axes, sharding_like(self.result))
        options = self.recipe, self.precision, self.result.dtype, sharding_like(self.result)
        if isinstance(weight, Quantized):
            return times_stored(x, weight, self.axes, epilogue, *options)
        return linear(x, jnp.asarray(weight), self.axes, epilogue, *options, self.yields)

    def _grouped(
        self, x: jax.Array, weight: Operand, sizes: jax.Array, axes: Axes, sharding: OutSharding
    ) -> jax.Array:
        dtype, factor = self.result.dtype, None
        if isinstance(weight, Quantized):
            weight, factor = as_stored(weight, axes), weight.factor
        # Before its factor, the product may be past f16's range.
        wide = F32 if factor is not None and dtype == F16 else dtype
        options = self.precision, wide, sharding, self.recipe
        out = ragged_product(x, weight if axes.rhs[1] == K else weight.mT, sizes, *options)
        return out if factor is None else (out * factor).astype(dtype)


def open_product(value: Value, op: Op) -> Product | None:
    """The dense product that gives `value`, if it could run where `op` does."""
    product = value.producer and value.producer.rewrite
    if (
        not isinstance(product, Product)
        or product.group_sizes
        or value.aval.sharding.spec.unreduced
    ):
        return None
    return product if product.op.equation.ctx == op.equation.ctx else None


def origin_of(x: Value) -> Hashable:
    """Equal for equal values, where each layer casts or reshapes the same input for itself.

    Their gradients are then summed before the cast back, so its type must have float32's range.
    """
    op = x.producer
    if not op or op.rewrite or op.name not in ("convert_element_type", "reshape", "transpose"):
        return x
    if op.name == "convert_element_type" and x.aval.dtype not in (BF16, F32):
        return x
    order = op.params.get("permutation") or op.params.get("dimensions")
    return origin_of(op.inputs[0]), x.aval, order


def has_tokens(x: jax.Array | jax.core.ShapedArray, depth: int, times: int = 1) -> bool:
    """Whether `x` is known to have that many times as many rows as a row has elements."""
    spare = x.size - times * depth**2
    return not jax.export.is_symbolic_dim(spare) and spare >= 0


def is_alone(value: Value) -> bool:
    """Whether it is on one device, or is a device's own inside `shard_map`."""
    mesh = value.aval.sharding.mesh
    return shard_count((*mesh.auto_axes, *mesh.explicit_axes), mesh) == 1


def placed_as(value: Value, x: jax.Array) -> jax.Array:
    """A decoded weight, with the Explicit sharding that the function gave it."""
    sharding = sharding_like(value.aval)
    return x if sharding is None else jax.reshard(x, sharding)
