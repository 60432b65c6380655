"""The pass that makes one product of those that share an input, as Q, K and V do.

The input is then read and quantized once, and its gradients are summed in the accumulator.
"""

import dataclasses
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._api.linear import linear
from jaxgemm._api.notes import note
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.resize import resized
from jaxgemm._primitives.deferred import Use, deferred
from jaxgemm._program.recipe import Recipe
from jaxgemm._spec.axes import Axes, N, positions
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.products import Product, is_alone, open_product, origin_of

# With this many tokens for each summed element, a copy of the weights is lost in their product.
_TOKENS_TO_HIDE_A_COPY = 8
_ALIGNMENT = 8
Projections = list[tuple[jax.Array, jax.Array | None]]  # Each weight, and its bias.


@dataclasses.dataclass(eq=False)
class Joined:
    products: list[Product]

    def __call__(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        operands, first = dict(zip(op.inputs, arrays, strict=True)), self.products[0]
        # The joined weight has its features first or last, as the first one is stored.
        is_first = first.axes.rhs[-1] in first.axes.summed

        def projection(product: Product) -> tuple[jax.Array, jax.Array | None]:
            (_, rhs, _), summed, own = product.axes, product.axes.summed, _stored_features(product)
            w = operands[product.weight].transpose(
                positions(own + summed if is_first else summed + own, rhs)
            )
            w = w.reshape((-1, *w.shape[len(own) :]) if is_first else (*w.shape[: len(summed)], -1))
            bias = product.bias(evaluator, operands)
            return w, bias if bias is None else bias.transpose(
                positions(own, product.features)
            ).ravel()

        def result(product: Product, out: jax.Array) -> jax.Array:
            lhs, _, labels = product.axes
            order = (*(x for x in lhs if x in labels), *_stored_features(product))
            shape = [product.result.shape[axis] for axis in positions(order, labels)]
            return out.reshape(shape).transpose(positions(labels, order))

        lhs, summed = first.axes.lhs, first.axes.summed
        axes = Axes(
            lhs,
            (N, *summed) if is_first else (*summed, N),
            (*(x for x in lhs if x not in summed), N),
        )
        options = axes, first.recipe, first.precision, first.result.dtype, first.yields
        outs = deferred(
            _multiply,
            first.data(evaluator, operands),
            list(map(projection, self.products)),
            *options,
        )
        return list(map(result, self.products, outs))


def _stored_features(product: Product) -> tuple[int, ...]:
    return tuple(label for label in product.axes.rhs if label in product.features)


def _multiply(
    use: Use,
    x: jax.Array,
    projections: Projections,
    axes: Axes,
    recipe: Recipe | None,
    precision: Precision,
    dtype: np.dtype,
    yields: bool,
) -> list[jax.Array]:
    axes, axis = axes.with_tokens(len(use.mapped)), axes.rhs.index(N)

    def multiply(w: jax.Array, bias: jax.Array | None) -> jax.Array:
        epilogue = Epilogue(
            bias=bias if bias is None else jnp.expand_dims(bias, range(len(axes.out) - 1))
        )
        return linear(x, w, axes, epilogue, recipe, precision, dtype, None, yields)

    moves = jax.tree.unflatten(jax.tree.structure(projections), use.moving) if use.moving else []
    if len({weight_moves for weight_moves, _ in moves}) > 1:
        note("accelerate: products of one input run apart, since only some have gradients")
        return list(itertools.starmap(multiply, projections))
    # Each weight starts on a block, so that it is quantized as it would be alone.
    block = recipe.activations.block_length(1) if recipe else _ALIGNMENT
    widths = [w.shape[axis] for w, _ in projections]
    padded = [width + -width % block for width in widths]
    weights, biases = [], []
    for (w, bias), width in zip(projections, padded, strict=True):
        weights.append(resized(w, (*w.shape[:axis], width, *w.shape[axis + 1 :])))
        biases.append(jnp.zeros(width, dtype) if bias is None else resized(bias, (width,)))
    has_bias = any(bias is not None for _, bias in projections)
    out = multiply(jnp.concatenate(weights, axis), jnp.concatenate(biases) if has_bias else None)
    pieces = jax.lax.split(out, padded, out.ndim - 1)
    return [piece[..., :width] for piece, width in zip(pieces, widths, strict=True)]


def join_products(graph: Graph) -> None:
    """A joined product runs where the first one did, and the others' weights move up to there."""
    places = {op: position for position, op in enumerate(graph.ops)}
    groups: dict[object, dict[Op, Product]] = {}
    for op in graph.ops:
        product = open_product(op.outputs[0], op) if op.outputs else None
        if product and (key := _kind(product)):
            groups.setdefault(key, {})[op] = product
    moved: dict[Op, float] = {}
    for group in groups.values():
        (first, product), *others = group.items()
        joined = Joined([product])
        for op, product in others:
            if (needed := _needed_after(places[first], product.inputs[1:], places)) is not None:
                moved = dict.fromkeys(needed, places[first] - 0.5) | moved
                joined.products.append(product)
                first.rewrite, first.inputs = joined, first.inputs + product.inputs[1:]
                first.outputs, op.outputs[0].producer, op.outputs = (
                    first.outputs + op.outputs,
                    first,
                    [],
                )
        for product in joined.products if joined.products[1:] else ():
            names = ", ".join(str(x.parameter) for x in joined.products if x is not product)
            product.outcome, product.remark = "converted", f"in one product with {names}"
    graph.ops.sort(key=(places | moved).__getitem__)
    graph.prune()


def _kind(product: Product) -> object:
    """What products must have in common to be joined, or None for one that stays alone."""
    op = product.op
    if product.blocks or product.activation or product.parameter.is_quantized:
        return None
    (lhs, _, out), bias = product.axes, product.terms.get("bias")
    is_plain = product.terms.keys() <= {"bias"} and (not bias or product.is_along_features(bias))
    is_sized = all(isinstance(size, int) and size for size in product.weight.aval.shape)
    if (
        not (is_plain and is_sized and product.features and product.axes.summed)
        or product.axes.shared
    ):
        return None
    # On a mesh, the weights may be split along the axis that would be joined.
    if (
        not is_alone(op.outputs[0])
        or not product.copies_cheaply(_TOKENS_TO_HIDE_A_COPY)
        or product.result.weak_type
    ):
        return None
    dtypes = (
        product.weight.aval.dtype,
        product.result.dtype,
        (bias.value.aval if bias else product.result).dtype,
    )
    summed = tuple(label not in out for label in lhs)
    return (
        origin_of(product.x),
        summed,
        dtypes,
        product.recipe,
        product.precision,
        product.yields,
        op.equation.ctx,
    )


def _needed_after(place: int, values: Iterable[Value], places: dict[Op, int]) -> set[Op] | None:
    """The operations from that place on which give the values, or None if they cannot move."""
    found, waiting = set(), [value.producer for value in values]
    while waiting:
        if (op := waiting.pop()) and op not in found and places[op] >= place:
            if op.rewrite or op.bodies or op.equation.effects:
                return None
            found.add(op)
            waiting += (value.producer for value in op.inputs)
    return found
