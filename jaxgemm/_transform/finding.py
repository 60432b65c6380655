"""The pass that describes JAX's products, and those of jaxgemm's own that have a weight."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxgemm._api.signatures import dot_general_axes
from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._layers.layer import Weights
from jaxgemm._layers.recording import LayerCall
from jaxgemm._primitives import grouped, product
from jaxgemm._primitives.define import op_of
from jaxgemm._program.recipe import QuantizedProduct
from jaxgemm._spec.axes import Axes, G, K, M, N, grouped_axes, oriented
from jaxgemm._spec.jax_probes import compute_type
from jaxgemm._spec.precision import Precision, resolve_precision
from jaxgemm._transform.defaults import JAX_PRODUCTS
from jaxgemm._transform.grams import as_gram
from jaxgemm._transform.graph import LINEAR_SOLVE, Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.plain import PlainGroups, PlainProduct, reader_of
from jaxgemm._transform.products import Product, Term, placed_as
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.stored import as_stored
from jaxgemm._transform.view import Unsupported

Found = Product | PlainProduct | str
_OURS = product.plain.primitive, grouped.operation.primitive


class _Parts(NamedTuple):
    operands: tuple[Value | Blocks, Value | Blocks]
    axes: Axes
    precision: Precision
    group_sizes: Value | None = None
    epilogue: Epilogue = Epilogue()


def find_products(graph: Graph, barrier: Op | None = None) -> Iterator[tuple[Op, Found]]:
    """Each product in the graph and its bodies, with its description or with why it has none."""
    readers = {value: op for op in graph.ops for value in op.inputs}
    # A linear solve is built again, but no weight is followed into it.
    is_closed = barrier is not None and barrier.name != LINEAR_SOLVE
    inside = f"it is inside `{barrier.name}`" if barrier else None
    for op in graph.ops:
        has_weight = any(value.weight for value in op.inputs)
        if op.name in JAX_PRODUCTS or (has_weight and op.equation.primitive in _OURS):
            reader = reader_of(op.outputs[0], readers)
            try:
                yield op, (is_closed and inside) or _described(op, reader, inside)
            except Unsupported as reason:
                yield op, str(reason)
        elif op.layer_call and not barrier:
            op.rewrite = layer = Layer.of(op, op.layer_call)
            yield from ((op, each) for each in layer.products)
        for body in op.bodies:
            yield from find_products(body, barrier if is_closed or op.kind else op)


def _described(op: Op, reader: Op | None, kind: str | None) -> Product | PlainProduct:
    operands, axes, precision, sizes, epilogue = _parts(op)
    weights = {side: x for side, x in enumerate(operands) if isinstance(x, Value) and x.weight}
    # A dense product would need a quantized weight decoded, so that one always converts.
    quantized = [side for side, x in weights.items() if x.is_quantized]
    sides = quantized[-1:] or list(weights)
    dense = [x for x in (*operands, *op.outputs) if isinstance(x, Value)]
    if place := compute_type(op.equation):
        raise Unsupported(f"it is computed on {place}")
    if not all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in dense):
        kind = kind or "it is not of real floats"
    elif len(sides) != 1:
        kind = kind or ("both operands are weights" if sides else "neither operand is a weight")
    elif sizes and sides == [0]:
        kind = kind or "its weight is the rows, and not the groups' matrices"
    if kind and (quantized or op.name not in JAX_PRODUCTS):
        raise Unsupported(kind)
    if kind and sizes:
        return PlainGroups(op, reader, axes, precision, kind)
    if kind:
        plain = PlainProduct(op, reader, axes, precision, kind)
        return as_gram(plain) or plain
    (side,) = sides
    data, axes = operands[1 - side], axes if side else axes.swapped()
    terms = {name: Term(cast(Value, x), axes.out) for name, x in epilogue.terms.items()}
    x, result = jax.tree.leaves(data)[0], op.outputs[0].aval
    blocks, activation = data if isinstance(data, Blocks) else None, epilogue.activation
    return Product(
        op, x, weights[side], axes, precision, result, sizes, terms, activation, blocks=blocks
    )


def _parts(op: Op) -> _Parts:
    lhs, rhs, *sizes = op.inputs
    if op.name == "dot_general":
        axes = dot_general_axes(op.params["dimension_numbers"], lhs.aval.shape, rhs.aval.shape)
        return _Parts((lhs, rhs), axes, resolve_precision(op.params["precision"]))
    if op.name == "ragged_dot_general":
        numbers = op.params["ragged_dot_dimension_numbers"]
        (rows, summed), (batch, _) = numbers.dot_dimension_numbers
        found = rows, batch, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
        ranks = [value.aval.ndim for value in op.inputs]
        is_plain = list(map(tuple, found)) == [(1,), (), (0,), (0,)] and ranks == [2, 3, 1]
        if is_plain and op.params["group_offset"] is None:
            axes = Axes((M, K), oriented((G, K, N), summed[0] == 2), (M, N))
            return _Parts((lhs, rhs), axes, resolve_precision(op.params["precision"]), sizes[0])
    else:
        own = op_of(op.inputs, **op.params)
        if own.kernel or own.coarse_scales or own.rounded_to or isinstance(own, QuantizedProduct):
            raise Unsupported("it names a kernel, or is a part of one of jaxgemm's own rules")
        if own.symmetry:
            raise Unsupported("it is one of jaxgemm's symmetric products already")
        is_one_batch = all(value.aval.shape[:1] == (1,) for value in op.inputs)
        if not own.group_sizes or (is_one_batch and own.axes in map(grouped_axes, (False, True))):
            return _Parts(
                (own.lhs, own.rhs), own.axes, own.precision, own.group_sizes, own.epilogue
            )
    raise Unsupported("its groups are not those of `ragged_dot`")


@dataclasses.dataclass
class Layer:
    """A call of `mlp` or `moe`, which is made again with its weights as they are stored."""

    call: LayerCall
    products: list[Product]
    has_only_weights: bool

    @classmethod
    def of(cls, op: Op, call: LayerCall) -> "Layer":
        x, *others = call.arguments.unflatten(op.inputs)
        weights = next(each for each in others if isinstance(each, Weights))
        products = []
        for projection in filter(None, weights):
            if isinstance(w := projection.weight, Value) and w.weight:
                axes = Axes((M, K), (G, K, N)[-w.aval.ndim :], (M, N))
                each = Product(op, x, w, axes, call.options.precision, op.outputs[0].aval)
                each.outcome = f"converted, in {call.name}"
                each.is_inner = projection is not weights.down
                products.append(each)
        return cls(call, products, len(products) == len(list(filter(None, weights))))

    def __call__(self, evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
        axes = {product.weight: product.axes for product in self.products}

        def argument(value: Value, x: Operand) -> Operand:
            reason = f"`{self.call.name}` takes it with a factor, or not as a weight"
            if isinstance(x, Quantized) and x.factor is None and value in axes:
                try:
                    return as_stored(x, axes[value])
                except Unsupported as unsupported:
                    reason = str(unsupported)
            return placed_as(value, evaluator.dense(x, reason)) if isinstance(x, Quantized) else x

        arguments = self.call.arguments.unflatten(map(argument, op.inputs, operands))
        # A layer has one recipe. That is its own, or else the one that all its weights are given.
        given = {product.recipe for product in self.products}
        common = given.pop() if len(given) == 1 and self.has_only_weights else None
        options = self.call.options._replace(recipe=self.call.options.recipe or common)
        for each in self.products:
            each.recipe = options.recipe
        return [self.call.layer(options, *arguments)]
