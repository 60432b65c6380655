"""The pass that makes one product of those that share an input, as Q, K and V do.

The input is then read and quantized once, and its gradients are summed in the accumulator.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxgemm._api.linear import linear
from jaxgemm._api.training import recipe_products
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.resize import resized
from jaxgemm._layers.recording import is_recording
from jaxgemm._primitives.bilinear import gradient_operands, jvp_of, total
from jaxgemm._primitives.deferred import Mapped, deferred
from jaxgemm._spec.axes import Axes, Labels, N, positions
from jaxgemm._spec.precision import Precision
from jaxgemm._transform.defaults import JAX_PRODUCTS
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.products import Product, has_tokens, is_alone, open_product, origin_of

# With this many tokens for each summed element, a copy of the weights is lost in their product.
_TOKENS_TO_HIDE_A_COPY = 8
_ALIGNMENT = 8
# XLA fuses a slice of the joined result into its own operations, but must copy it for these.
_OPAQUE = ("custom_vjp_call", "ffi_call", "pallas_call")
Projection = tuple[jax.Array, jax.Array | None]  # A weight, and a bias of its features' shape.


class _Setup(NamedTuple):
    axes: tuple[Axes, ...]
    may_join: bool
    is_copied: bool  # The weights are cast anyway, and so joining them costs nothing more.
    precision: Precision
    dtype: np.dtype
    yields: bool

    def multiply(
        self, x: jax.Array, w: jax.Array, axes: Axes, **terms: jax.Array | None
    ) -> jax.Array:
        options = None, self.precision, self.dtype, None, self.yields
        return linear(x, w, axes, Epilogue().replace(**terms), *options)


@dataclasses.dataclass(eq=False)
class Joined:
    products: list[Product]
    may_join: bool = True

    def __call__(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        if is_recording.value:  # An outer `accelerate` must see each of them, and will join them.
            return self.one_by_one(evaluator, op, arrays)
        operands, first = dict(zip(op.inputs, arrays, strict=True)), self.products[0]
        x, each = first.data(evaluator, operands), tuple(x.axes for x in self.products)
        given = [(operands[x.weight], x.bias(evaluator, operands)) for x in self.products]
        options = first.precision, first.result.dtype
        if first.recipe is None:
            setup = _Setup(each, self.may_join, first.copies_its_weight, *options, first.yields)
            return deferred(_dense, x, given, setup)
        return deferred(
            recipe_products, x, given, each, first.recipe, *options, None, self.may_join
        )

    def one_by_one(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        operands = dict(zip(op.inputs, arrays, strict=True))
        operands |= {product.x: operands[self.products[0].x] for product in self.products}
        return [product.run(evaluator, operands) for product in self.products]


def _as_term(bias: jax.Array | None, axes: Axes) -> jax.Array | None:
    tokens = [axis for axis, label in enumerate(axes.out) if label in axes.lhs]
    return None if bias is None else jnp.expand_dims(bias, tokens)


def _dense(mapped: Mapped, x: jax.Array, given: list[Projection], setup: _Setup) -> list[jax.Array]:
    each = tuple(axes.with_tokens(len(mapped)) for axes in setup.axes)
    return _forward(setup._replace(axes=each), x, given)


def _apart(mapped: Mapped, x: jax.Array, given: list[Projection], setup: _Setup) -> list[jax.Array]:
    each = zip(given, (axes.with_tokens(len(mapped)) for axes in setup.axes), strict=True)
    return [setup.multiply(x, w, axes, bias=_as_term(bias, axes)) for (w, bias), axes in each]


def _input_gradient(
    dtype: np.dtype,
    mapped: Mapped,
    cotangents: list[jax.Array | None],
    given: list[Projection],
    setup: _Setup,
) -> jax.Array | None:
    """Joining the cotangents would take a pass, so each product adds to the one before it."""
    dx, setup = None, setup._replace(dtype=dtype)
    for dy, (w, _), own in zip(cotangents, given, setup.axes, strict=True):
        if dy is not None:
            lhs, rhs, out = own.with_tokens(len(mapped))
            dy, factor = gradient_operands(dy, w, dtype, setup.precision)
            dx = setup.multiply(dy, jnp.asarray(factor), Axes(out, rhs, lhs), c=dx)
    return dx


def _jvp(setup: _Setup, primals: tuple, tangents: tuple) -> tuple[list[jax.Array], list[jax.Array]]:
    (x, given), outs = primals, _joined(setup, *primals)
    dx, moves = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    terms = [jvp_of(lambda given: _apart((), x, given, setup), given, moves)[1]]
    if dx is not None:
        bare, transposed = (
            [(w, None) for w, _ in given],
            functools.partial(_input_gradient, x.dtype),
        )
        terms.append(deferred(_apart, dx, bare, setup, transposed=transposed))
    sums = map(total, zip(*terms, strict=True))
    return outs, [
        jnp.zeros_like(out) if t is None else t for out, t in zip(outs, sums, strict=True)
    ]


def _joined(setup: _Setup, x: jax.Array, given: list[Projection]) -> list[jax.Array]:
    each = setup.axes
    lhs, summed = each[0].lhs, each[0].summed
    depth = math.prod(x.shape[axis] for axis in positions(summed, lhs))
    if not setup.may_join or not (setup.is_copied or has_tokens(x, depth, _TOKENS_TO_HIDE_A_COPY)):
        return _apart((), x, given, setup)
    # The joined weight has its features first or last, as the first one is stored.
    axis = 0 if each[0].rhs[-1] in summed else len(summed)
    weights, biases = zip(*map(functools.partial(_flat, axis), given, each), strict=True)
    widths, bias = [w.shape[axis] for w in weights], None
    if present := [x for x in biases if x is not None]:
        pairs = zip(biases, widths, strict=True)
        bias = jnp.concatenate(
            [jnp.zeros(n, present[0].dtype) if x is None else x for x, n in pairs]
        )
    rows = tuple(label for label in lhs if label not in summed)
    axes = Axes(lhs, (*summed[:axis], N, *summed[axis:]), (*rows, N))
    out = setup.multiply(x, jnp.concatenate(weights, axis), axes, bias=_as_term(bias, axes))

    def result(piece: jax.Array, projection: Projection, axes: Axes) -> jax.Array:
        order = (*(x for x in axes.lhs if x in axes.out), *_features(axes, axes.rhs))
        sizes = axes.sizes(x.shape, projection[0].shape)
        width = math.prod(sizes[label] for label in order[len(rows) :])
        piece = piece[..., :width].reshape([sizes[label] for label in order])
        return piece.transpose(positions(axes.out, order))

    return list(map(result, jax.lax.split(out, widths, len(rows)), given, each))


_forward = jax.custom_jvp(_joined, nondiff_argnums=(0,))
_forward.defjvp(_jvp, symbolic_zeros=True)


def _features(axes: Axes, order: Labels) -> Labels:
    return tuple(label for label in order if label not in axes.lhs)


def _flat(axis: int, projection: Projection, axes: Axes) -> Projection:
    """With all its features along that one axis, padded so that the next one is aligned."""
    (w, bias), own = projection, _features(axes, axes.rhs)
    w = w.transpose(positions((*axes.summed[:axis], *own, *axes.summed[axis:]), axes.rhs))
    w = jax.lax.collapse(w, axis, axis + len(own))
    width = w.shape[axis] + -w.shape[axis] % _ALIGNMENT
    if bias is not None:
        bias = resized(bias.transpose(positions(own, _features(axes, axes.out))).ravel(), [width])
    return resized(w, (*w.shape[:axis], width, *w.shape[axis + 1 :])), bias


def join_products(graph: Graph) -> None:
    """A joined product runs where the first one did, and the others' weights move up to there."""
    places = {op: position for position, op in enumerate(graph.ops)}
    moved: dict[Op, float] = {}
    read_whole = {_before_moves(x) for op in graph.ops if op.name in _OPAQUE for x in op.inputs}
    for group in _groups(graph):
        (first, product), *others = group.items()
        joined = Joined([product])
        for op, product in others:
            if (needed := _needed_after(places[first], product.inputs[1:], places)) is not None:
                moved = dict.fromkeys(needed, places[first] - 0.5) | moved
                joined.products.append(product)
                first.rewrite, first.inputs = joined, first.inputs + product.inputs[1:]
                op.outputs[0].producer = first
                first.outputs, op.outputs = first.outputs + op.outputs, []
        joined.may_join = not read_whole.issuperset(first.outputs)
        for product in joined.products if joined.products[1:] else ():
            names = ", ".join(str(x.parameter) for x in joined.products if x is not product)
            product.outcome, product.remark = "converted", f"sharing its input with {names}"
    graph.ops.sort(key=(places | moved).__getitem__)
    graph.prune()


def _groups(graph: Graph) -> list[dict[Op, Product]]:
    """Any other product ends a group, or all layers' cross-attention would be in memory at once."""
    groups: list[dict[Op, Product]] = []
    last = None
    for op in graph.ops:
        product = open_product(op.outputs[0], op) if op.outputs else None
        if product and (kind := _kind(product)):
            weights = (origin_of(x.weight) for x in groups[-1].values()) if groups else ()
            if kind != last or origin_of(product.weight) in weights:
                groups.append({})
            groups[-1][op], last = product, kind
        elif op.rewrite or op.name in JAX_PRODUCTS or op.kind not in (None, "custom_jvp"):
            last = None
    return groups


def _before_moves(value: Value) -> Value:
    op = value.producer
    return _before_moves(op.inputs[0]) if op and op.name in MOVES and not op.rewrite else value


def _kind(product: Product) -> object:
    """What products must have in common to be joined, or None for one that stays alone."""
    axes, bias, result = product.axes, product.terms.get("bias"), product.result
    is_plain = product.has_only_a_bias and not (product.blocks or product.activation)
    is_linear = product.features and axes.summed and not axes.shared and not result.weak_type
    is_sized = all(isinstance(size, int) and size for size in product.weight.aval.shape)
    if not (is_plain and is_linear and is_sized):
        return None
    # On a mesh, the weights may be split along the axis that would be joined.
    is_on_mesh = result.sharding.mesh.explicit_axes or not is_alone(product.op.outputs[0])
    if product.parameter.is_quantized or is_on_mesh:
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
