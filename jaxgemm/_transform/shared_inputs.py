"""The pass that makes one product of those that share an input, as Q, K and V do.

The input is then read and quantized once, and its gradients are summed in the accumulator.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._api.linear import linear
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.resize import resized
from jaxgemm._primitives.deferred import Use, deferred
from jaxgemm._program.recipe import Recipe
from jaxgemm._spec.axes import Axes, Labels, N, positions
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.products import Product, has_tokens, is_alone, open_product, origin_of

# With this many tokens for each summed element, a copy of the weights is lost in their product. A
# backward pass repays it sooner, since it no longer adds up the input's gradients.
_TOKENS_TO_HIDE_A_COPY, _IN_TRAINING = 8, 1
_ALIGNMENT = 8
Projection = tuple[jax.Array, jax.Array | None]  # A weight, and a bias of its features' shape.


class _Setup(NamedTuple):
    axes: tuple[Axes, ...]
    is_copied: bool  # The weights are cast or quantized, and so joining them costs nothing more.
    options: tuple[Recipe | None, Precision, np.dtype, None, bool]  # As `linear` takes them.


@dataclasses.dataclass(eq=False)
class Joined:
    products: list[Product]

    def __call__(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        operands, first = dict(zip(op.inputs, arrays, strict=True)), self.products[0]
        given = [(operands[x.weight], x.bias(evaluator, operands)) for x in self.products]
        options = first.recipe, first.precision, first.result.dtype, None, first.yields
        setup = _Setup(tuple(x.axes for x in self.products), first.copies_its_weight, options)
        return deferred(_multiply, first.data(evaluator, operands), given, setup)


def _multiply(use: Use, x: jax.Array, given: list[Projection], setup: _Setup) -> list[jax.Array]:
    """Only here is it known how many tokens `vmap` brings, and which weights are trained."""
    each = [axes.with_tokens(len(use.mapped)) for axes in setup.axes]
    lhs, summed = each[0].lhs, each[0].summed
    depth = math.prod(x.shape[axis] for axis in positions(summed, lhs))
    is_trained = (
        {w for w, _ in jax.tree.structure(given).unflatten(use.moving)} if use.moving else {False}
    )
    enough = has_tokens(x, depth, _IN_TRAINING if use.moving else _TOKENS_TO_HIDE_A_COPY)

    def multiply(projection: Projection, axes: Axes) -> jax.Array:
        w, bias = projection
        tokens = [axis for axis, label in enumerate(axes.out) if label in axes.lhs]
        epilogue = Epilogue(bias=bias if bias is None else jnp.expand_dims(bias, tokens))
        return linear(x, w, axes, epilogue, *setup.options)

    if len(is_trained) > 1 or not (setup.is_copied or enough):
        return list(map(multiply, given, each))
    # The joined weight has its features first or last, as the first one is stored.
    axis = 0 if each[0].rhs[-1] in summed else len(summed)
    # Each weight starts on a block, so that it is quantized as it would be alone.
    block = recipe.activations.block_length(1) if (recipe := setup.options[0]) else _ALIGNMENT
    weights, biases = zip(
        *(_flat(*x, axis, block) for x in zip(given, each, strict=True)), strict=True
    )
    present = [bias for bias in biases if bias is not None]
    widths = [w.shape[axis] for w in weights]
    filled = (
        jnp.zeros(n, present[0].dtype) if b is None else b
        for b, n in zip(biases, widths, strict=True)
    )
    joined = jnp.concatenate(weights, axis), jnp.concatenate(list(filled)) if present else None
    rows = tuple(label for label in lhs if label not in summed)
    out = multiply(joined, Axes(lhs, (*summed[:axis], N, *summed[axis:]), (*rows, N)))

    def result(piece: jax.Array, projection: Projection, axes: Axes) -> jax.Array:
        order = (*(x for x in axes.lhs if x in axes.out), *_features(axes, axes.rhs))
        sizes = axes.sizes(x.shape, projection[0].shape)
        width = math.prod(sizes[label] for label in order[len(rows) :])
        piece = piece[..., :width].reshape([sizes[label] for label in order])
        return piece.transpose(positions(axes.out, order))

    return list(map(result, jax.lax.split(out, widths, len(rows)), given, each))


def _features(axes: Axes, order: Labels) -> Labels:
    return tuple(label for label in order if label not in axes.lhs)


def _flat(projection: Projection, axes: Axes, axis: int, multiple: int) -> Projection:
    """With all its features along that one axis, which is padded to a multiple."""
    (w, bias), own = projection, _features(axes, axes.rhs)
    w = w.transpose(positions((*axes.summed[:axis], *own, *axes.summed[axis:]), axes.rhs))
    w = jax.lax.collapse(w, axis, axis + len(own))
    width = w.shape[axis] + -w.shape[axis] % multiple
    if bias is not None:
        bias = resized(bias.transpose(positions(own, _features(axes, axes.out))).ravel(), [width])
    return resized(w, (*w.shape[:axis], width, *w.shape[axis + 1 :])), bias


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
            product.outcome, product.remark = "converted", f"sharing its input with {names}"
    graph.ops.sort(key=(places | moved).__getitem__)
    graph.prune()


def _kind(product: Product) -> object:
    """What products must have in common to be joined, or None for one that stays alone."""
    axes, bias, result = product.axes, product.terms.get("bias"), product.result
    is_plain = not (product.blocks or product.activation or product.terms.keys() - {"bias"})
    is_linear = product.features and axes.summed and not axes.shared and not result.weak_type
    is_sized = all(isinstance(size, int) and size for size in product.weight.aval.shape)
    if not (is_plain and is_linear and is_sized) or (bias and not product.is_along_features(bias)):
        return None
    # On a mesh, the weights may be split along the axis that would be joined.
    if product.parameter.is_quantized or not is_alone(product.op.outputs[0]):
        return None
    dtypes = product.weight.aval.dtype, result.dtype, (bias.value.aval if bias else result).dtype
    choices = product.recipe, product.precision, product.yields, product.copies_its_weight
    summed = tuple(label not in axes.out for label in axes.lhs)
    return origin_of(product.x), summed, dtypes, choices, product.op.equation.ctx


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
