"""The pass that finds an MLP, gated or not, and runs it as one `mlp`."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Recompute

from jaxgemm._arrays.epilogue import ACTIVATIONS, accumulator_dtype
from jaxgemm._arrays.meshes import explicit_axes_of, sharding_like, with_partitions
from jaxgemm._layers.activation import Activation
from jaxgemm._layers.layer import Options, Projection, Transposed, Weights
from jaxgemm._layers.mlp import run
from jaxgemm._primitives.bilinear import total
from jaxgemm._program.gating import GATINGS, Names
from jaxgemm._spec.axes import Axes, K, M, N, oriented, positions
from jaxgemm._spec.formats import BF16
from jaxgemm._transform.activations import Formula
from jaxgemm._transform.constants import known
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value, is_private
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.products import (
    Operands,
    Product,
    has_tokens,
    is_alone,
    open_product,
    origin_of,
)
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.stored import as_stored
from jaxgemm._transform.view import Part, Unsupported, View

Policy = Callable[..., object] | None
_LARGEST_FREE_COPY = 2**19  # So many elements are copied in the time of the launch that is saved.


class _Branch(NamedTuple):
    """The part of a product's result that is g or u. The view's stored axes are that result's."""

    product: Product
    view: View
    starts: tuple[int, ...]
    ops: frozenset[Op]  # These lie between.
    late_bias: Value | None = None  # It is added only after a cast, a name or a reshape.

    def transposed(self, order: Sequence[int]) -> Self:
        return self._replace(view=self.view.transposed(order))

    def reshaped(self, shape: Sequence[int]) -> Self:
        return self._replace(view=self.view.reshaped(shape))

    def sliced(self, axis: int, start: Operand, size: int, stride: int = 1) -> Self:
        if size == self.view.shape[axis]:
            return self
        start = known(start) if isinstance(start, Value) else start
        if start is None or len(self.view.axes[axis]) != 1:
            raise Unsupported("the slice is not known")
        axes, starts = list(self.view.axes), list(self.starts)
        ((stored, step, whole),) = axes[axis]
        starts[stored] += step * min(max(int(start), 0), whole - size)
        axes[axis] = (Part(stored, step * stride, size),) * (size != 1)
        return self._replace(view=View(tuple(axes)), starts=tuple(starts))

    def token_axes(self, hidden_axis: int) -> tuple[int, ...] | None:
        """The axes of `x` in the order of the hidden rows, if those are all its tokens, once."""
        lhs, _, out = self.product.axes
        rows = View(self.view.axes[:hidden_axis] + self.view.axes[hidden_axis + 1 :])
        found = [(out[x.axis], x.size) for x in rows.flattened()]
        sizes = dict(zip(out, self.product.result.shape, strict=True))
        if sorted(found) != sorted((x, n) for x, n in sizes.items() if x in lhs and n != 1):
            return None
        labels = dict.fromkeys([*dict(found), *(x for x in out if x in lhs)])
        return positions([*labels, *self.product.axes.summed], lhs)

    def projection(self, evaluator: Evaluator, operands: Operands, axis: int) -> Projection:
        product, (part,) = self.product, self.view.axes[axis]
        cuts = {x: (self.starts[product.axes.out.index(x)], 1, 1) for x in product.features}
        label = product.axes.out[part.axis]
        cuts[label] = cuts[label][0], part.size, part.stride
        weight, bias = operands[product.weight], product.bias(evaluator, operands)
        if self.late_bias:
            bias = evaluator.dense(operands[self.late_bias], "it is a bias").ravel()
        for each, cut in cuts.items():
            weight = _sliced(weight, product.axes.rhs.index(each), *cut)
            bias = bias if bias is None else _sliced(bias, product.features.index(each), *cut)
        is_transposed = product.axes.rhs.index(label) < product.axes.rhs.index(*product.axes.summed)
        shape = oriented((product.depth, part.size), is_transposed)
        bias = bias if bias is None else bias.ravel()
        if not isinstance(weight, Quantized):
            return (Transposed if is_transposed else Projection)(weight.reshape(shape), bias)
        if weight.factor is not None:
            raise Unsupported("it has a factor")
        weight = weight if weight.view.shape == shape else weight.reshaped(shape)
        weight = as_stored(weight, Axes((M, K), oriented((K, N), is_transposed), (M, N)))
        return Projection(weight.mT if is_transposed else weight, bias)


def _sliced(x: Operand, axis: int, start: int, size: int, stride: int) -> Operand:
    if isinstance(x, Quantized):
        return x.sliced(axis, start, size, stride)
    end = start + (size - 1) * stride + 1
    return x if size == x.shape[axis] else jax.lax.slice_in_dim(x, start, end, stride, axis)


@dataclasses.dataclass(eq=False)
class Mlp:
    first: list[_Branch]  # They are any gate, and up.
    down: _Branch
    activation: Activation
    unfused: Graph

    def __call__(self, evaluator: Evaluator, op: Op, arrays: list[Operand]) -> list[Operand]:
        up, down = self.first[-1], self.down.product
        operands, axis = dict(zip(op.inputs, arrays, strict=True)), _hidden_axis(down)
        try:
            first = [each.projection(evaluator, operands, axis) for each in self.first]
            last = self.down.projection(evaluator, operands, down.axes.out.index(*down.features))
        except Unsupported:
            return evaluator.run(self.unfused, arrays)
        for each in (*self.first, self.down):
            each.product.outcome = "fused into mlp"
        shape = down.x.aval.shape
        x = up.product.data(evaluator, operands).transpose(up.token_axes(axis))
        x = x.reshape(*shape[:axis], *shape[axis + 1 :], up.product.depth)
        labels = (*(label for label in down.axes.lhs if label in down.axes.out), *down.features)
        if (sharding := sharding_like(down.result)) is not None:
            splits = (sharding.spec.partitions[axis] for axis in positions(labels, down.axes.out))
            sharding = with_partitions(sharding, splits)
        yields = all(each.product.yields for each in (*self.first, self.down))
        options = Options(self.activation, down.recipe, down.precision, sharding, yields)
        terms = down.epilogue(evaluator, operands, labels)
        if x.ndim == 1:  # With one token a residual looks like a bias, and `vmap` may map it.
            last = last._replace(bias=None)
        residual = total([terms.c, terms.bias if last.bias is None else None])
        if (dtype := down.result.dtype) != x.dtype:  # `mlp` gives its residual's dtype.
            residual = jnp.asarray(0 if residual is None else residual, dtype)
        out = run(options, x, Weights._make([None, *first, last][-3:]), residual)
        return [out.astype(dtype).transpose(positions(down.axes.out, labels))]


def fuse_mlps(graph: Graph, policy: Policy) -> None:
    """`policy` is that of the checkpoint which the graph is in."""
    order = {op: position for position, op in enumerate(graph.ops)}
    for op in graph.ops:
        try:
            first, activation, ops = _layer_ending_at(op, policy)
        except Unsupported:
            continue
        down = cast(Product, op.rewrite)
        unfused = copy.copy(graph)
        unfused.ops = [*sorted(ops, key=order.__getitem__), dataclasses.replace(op)]
        inputs = [x for each in unfused.ops for x in each.inputs if x.producer not in ops]
        unfused.inputs, unfused.outputs = inputs, op.outputs
        op.rewrite, op.inputs = Mlp(first, _whole(down), activation, unfused), inputs
    graph.prune()


def _layer_ending_at(op: Op, policy: Policy) -> tuple[list[_Branch], Activation, set[Op]]:
    """The branches, the activation, and all the operations before the last product."""
    down = open_product(op.outputs[0], op) if op.outputs else None
    if not down or down.activation or len(down.features) != 1 or down.weight.aval.ndim != 2:
        raise Unsupported("no layer ends so")
    hidden, moves = down.x, list[Op]()
    while (move := hidden.producer) and move.name in ("reshape", "transpose") and _is_move(move):
        hidden, moves = move.inputs[0], [move, *moves]
    formula, axis = Formula.of(hidden, _changes_nothing, _row_added), _hidden_axis(down)
    if not 1 <= len(formula.arguments) <= 2:
        raise Unsupported("it is no activation")
    branches = {x: functools.reduce(_after, moves, _branch(x, op)) for x in formula.arguments}
    ops = formula.ops.union(*(each.ops for each in branches.values()))
    arguments, activation = _activation(formula, branches)
    first, dtype = [branches[x] for x in arguments], down.x.aval.dtype
    products = [*(each.product for each in first), down]
    dtypes = {x.aval.dtype for each in first for op in each.ops for x in op.outputs}
    holds = (
        dtypes | formula.dtypes | {down.result.dtype} <= {dtype, accumulator_dtype(dtype)}
        and not down.result.weak_type
        and all(_is_projection(each, dtype, down) for each in products)
        and all(len(each.view.axes[axis]) == 1 for each in first)
        and len(_whole(down).view.axes[down.axes.out.index(*down.features)]) == 1
        and len({(origin_of(x.product.x), x.token_axes(axis)) for x in first}) == 1
        and first[0].token_axes(axis) is not None
        and is_private(ops - formula.constants, dataclasses.replace(op, inputs=[down.x]))
    )
    names = _names(formula, arguments, first, policy)
    # In other dtypes `mlp` is only an epilogue, which would lose them.
    if not holds or not _pays(first) or (names != Names() and dtype != BF16):
        raise Unsupported("the products do not make a layer")
    # A policy that saves products would keep the kernel's hidden rows too. Only ReLU's are free,
    # since they stand in for u, and `everything_saveable` keeps them in JAX as well.
    keeps_hidden = hidden.producer and _is_saved(hidden.producer, policy)
    if dtype == BF16 and not keeps_hidden and (activation != "relu" or first[1:]):
        are_saved = names.are_saved or all(_is_saved(x.product.op, policy) for x in first)
        names = names._replace(are_saved=are_saved)
    return first, Activation(activation, None, names), ops


def _is_saved(op: Op, policy: Policy) -> bool:
    types = (x.aval for x in op.equation.invars)
    answer = policy and policy(op.equation.primitive, *types, **op.params)
    return bool(answer) and answer is not Recompute


def _names(formula: Formula, arguments: list[Value], first: list[_Branch], policy: Policy) -> Names:
    """A name on the activated gate serves as one on g, which is as large."""
    before, after = [[op for op in each.ops if op.name == "name"] for each in first], []
    for op in (op for op in formula.ops if op.name == "name"):
        part = Formula.of(op.outputs[0], _changes_nothing, _row_added)
        is_bare = {x.name for x in part.ops} <= {"name", "convert_element_type"}
        if len(part.arguments) == 1 and (is_bare or arguments[1:]):
            before[arguments.index(part.arguments[0])].append(op)
        else:
            after.append(op)

    *of_first, of_hidden = (
        tuple(sorted(op.params["name"] for op in ops)) for ops in (*before, after)
    )
    are_saved = all(any(_is_saved(op, policy) for op in ops) for ops in before)
    return Names(tuple(of_first) * any(of_first), of_hidden, are_saved)


def _activation(formula: Formula, branches: dict[Value, _Branch]) -> tuple[list[Value], str]:
    """Its name, with g and u in that order. The user's own `gemm` may hold it already."""
    for arguments in (formula.arguments, formula.arguments[::-1]):
        own, *others = (branches[x].product.activation for x in arguments)
        known = GATINGS if others else ACTIVATIONS
        if not any(others) and (name := formula.name_in({own: _bare} if own else known, arguments)):
            return arguments, name
    raise Unsupported("it is no activation that `mlp` knows")


def _bare(g: jax.Array, u: jax.Array | int = 1) -> jax.Array:
    return g * u


def _hidden_axis(down: Product) -> int:
    return down.axes.lhs.index(down.axes.summed[0]) if down.axes.summed else 0


def _whole(product: Product, *ops: Op) -> _Branch:
    shape = product.result.shape
    return _Branch(product, View.of(shape), (0,) * len(shape), frozenset(ops))


def _changes_nothing(op: Op) -> bool:
    return op.name == "name" or (op.name == "sharding_constraint" and is_alone(op.outputs[0]))


def _is_move(op: Op) -> bool:
    """Explicit mesh axes may not let `x` be reshaped as the product's result is."""
    if op.name not in MOVES or op.rewrite:
        return False
    return op.name == "transpose" or not any(explicit_axes_of(op.inputs[0].aval.sharding.spec, 0))


def _row_added(op: Op) -> Value | None:
    """For an addition of the same vector to every token, that vector."""
    shape = op.outputs[0].aval.shape if op.name == "add" else None
    smaller = (x for x in op.inputs if shape and x.aval.shape != shape and x.aval.size != 1)
    return next((x for x in smaller if x.aval.size in x.aval.shape), None)


def _branch(value: Value, end: Op) -> _Branch:
    if (op := value.producer) and (product := open_product(value, end)):
        return _whole(product, op)
    if not op or op.rewrite:
        raise Unsupported("it comes from no product")
    if row := _row_added(op):
        branch = _branch(op.inputs[op.inputs[0] is row], end)
        product, parts = branch.product, branch.view.axes[row.aval.shape.index(row.aval.size)]
        whole = [_whole(product).view.axes[product.axes.out.index(x)] for x in product.features]
        if [parts] == whole and not (branch.late_bias or product.terms or product.activation):
            return _after(branch, op)._replace(late_bias=row)
    if not (_is_move(op) or op.name == "convert_element_type" or _changes_nothing(op)):
        raise Unsupported("it is computed from a product")
    return _after(_branch(op.inputs[0], end), op, op.outputs.index(value))


def _after(branch: _Branch, op: Op, position: int = 0) -> _Branch:
    moved = MOVES[op.name](op, branch, *op.inputs[1:])[position] if op.name in MOVES else branch
    return moved._replace(ops=branch.ops | {op})


def _is_projection(product: Product, dtype: jnp.dtype, down: Product) -> bool:
    """Whether it is rows in `dtype` times one weight, with at most a bias and down's residuals."""
    is_plain = len(product.axes.summed) == 1 and not product.axes.shared and not product.blocks
    is_alike = (product.recipe, product.precision) == (down.recipe, down.precision)
    has_dtype = product.weight.aval.dtype == dtype or product.parameter.is_quantized
    has_terms = product.has_only_a_bias or (
        product is down and product.terms.keys() <= {"bias", "c"}
    )
    return is_plain and is_alike and has_dtype and has_terms and product.x.aval.dtype == dtype


def _pays(first: list[_Branch]) -> bool:
    """XLA copies a slice of a weight, which with few tokens costs more than fusing saves."""
    product = first[0].product
    is_cheap = product.copies_its_weight or product.weight.aval.size <= _LARGEST_FREE_COPY
    is_cut = math.prod(first[0].view.shape) != product.result.size
    if not is_cut or is_cheap or has_tokens(product.x.aval, product.depth):
        return True
    product.remark = "not fused into mlp, since with so few tokens a copy of its halves costs more"
    return False
