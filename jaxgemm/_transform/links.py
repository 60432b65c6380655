"""Finds the runs of short products and norms in a graph that could share one call."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxgemm._arrays.epilogue import EXACT_GELU
from jaxgemm._layers.activation import Activation
from jaxgemm._program.series import MOST_ROWS
from jaxgemm._spec.formats import BF16
from jaxgemm._transform.finding import Layer
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.mlps import Mlp
from jaxgemm._transform.norms import FoundNorm, find_norm
from jaxgemm._transform.products import Product
from jaxgemm._transform.shared_inputs import Joined

_LEAST_DEPTH = 1024  # Chains are known to gain from this width on.
# A lookup of rows need not, but it comes only once in a step.
_STORE_THEIR_RESULTS = ("cond", "gather", "scan", "while")


class Run(NamedTuple):
    links: list[Op]  # These are no operations of the graph, but they have its values.
    outputs: list[Value]  # Something else reads these.


def runs_in(graph: Graph) -> Iterator[Run]:
    """Those that have a norm, and two products or more."""
    counts = {op: len(_short_products(op)) for op in graph.ops}
    if sum(counts.values()) < 2:
        return
    norms = _norms_before([op for op in graph.ops if counts[op]], graph)
    ops, products = list[Op](), dict[Op, int]()
    needed = set(graph.outputs)
    for op in reversed(graph.ops):
        if op.equation.effects or not needed.isdisjoint(op.outputs):
            ops.append(link := norms.get(op) or dataclasses.replace(op))
            needed.update(link.inputs)
            products[link] = counts[op]
            if counts[op] and isinstance(op.rewrite, Joined):
                link.rewrite = op.rewrite.one_by_one
    for links in _connected(ops[::-1], products):
        has_norm = any(isinstance(op.rewrite, FoundNorm) for op in links)
        if has_norm and sum(map(products.__getitem__, links)) > 1:
            read = {x for op in set(ops).difference(links) for x in op.inputs} | {*graph.outputs}
            yield Run(links, [x for op in links for x in op.outputs if x in read])


def _short_products(op: Op) -> list[Product]:
    """All the operation's products if it can be a link, and otherwise none."""
    match rewrite := op.rewrite:
        case Product():
            products = [rewrite]
        case Joined():
            products = rewrite.products
        case Mlp() if _runs_on_kernels(rewrite.activation, len(rewrite.first)):
            products = [branch.product for branch in (*rewrite.first, rewrite.down)]
        case Layer() if rewrite.call.name == "mlp" and rewrite.has_only_weights:
            products = rewrite.products
            if not _runs_on_kernels(rewrite.call.options.activation, len(products) - 1):
                return []
        case _:
            return []
    return products if all(map(_is_short, products)) else []


def _runs_on_kernels(activation: Activation, branches: int) -> bool:
    """With few rows XLA applies an ungated erf GELU, and such a link would undo its whole chain."""
    return branches > 1 or activation.name != EXACT_GELU


def _is_short(product: Product) -> bool:
    """Whether it is a few rows of bf16 times one matrix, and runs on the kernels anyway.

    A chain saves too little to win back a dense product from XLA, whose kernels start sooner.
    """
    x = product.x.aval
    if not all(isinstance(size, int) and size for size in x.shape):
        return False
    if product.recipe or product.blocks or product.group_sizes or product.axes.shared:
        return False
    depth = x.shape[-1] if product.op.layer_call else product.depth
    is_sized = depth >= _LEAST_DEPTH and product.examples * x.size <= MOST_ROWS * depth
    return is_sized and x.dtype == BF16 and (product.parameter.is_quantized or not product.yields)


def _norms_before(products: list[Op], graph: Graph) -> dict[Op, Op]:
    """By the last operation of each norm that they read, one that runs all of that norm.

    Each product may cast the norm's result for itself, and then the later casts repeat the first.
    """
    data = {_before_reshapes(_short_products(op)[0].x).producer for op in products}
    norms, taken = dict[Op, Op](), dict[FoundNorm, Value]()
    for op in graph.ops:
        is_open = op in data and not op.rewrite and len(op.outputs) == 1
        if not is_open or not (found := find_norm(op.outputs[0])):
            continue
        if not all(map(_is_in_memory, found.inputs)):
            continue
        if found in taken:
            norms[op] = dataclasses.replace(op, rewrite=_same, inputs=[taken[found]])
        else:
            norms[op] = dataclasses.replace(op, rewrite=found, inputs=found.inputs)
            taken[found] = op.outputs[0]
    return norms


def _is_in_memory(value: Value) -> bool:
    """If not, XLA would compute it inside its own norm, but needs a kernel of its own for ours."""
    op = _before_reshapes(value).producer
    if op and op.name in ("slice", "dynamic_slice") and not op.rewrite:
        return _is_in_memory(op.inputs[0])
    return not op or bool(op.rewrite) or op.name in _STORE_THEIR_RESULTS


def _before_reshapes(value: Value) -> Value:
    op = value.producer
    return _before_reshapes(op.inputs[0]) if op and _is_reshape(op) else value


def _same(evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
    return operands


def _is_reshape(op: Op) -> bool:
    if op.rewrite:
        return op.rewrite is _same
    return op.name == "squeeze" or (op.name == "reshape" and not op.params["dimensions"])


def _connected(ops: list[Op], products: dict[Op, int]) -> list[list[Op]]:
    """Each link reads an earlier one, and nothing that another operation has made of those."""
    runs: list[list[Op]] = [[]]
    made, later = set[Value](), set[Value]()
    for op in ops:
        follows, is_late = not made.isdisjoint(op.inputs), not later.isdisjoint(op.inputs)
        is_link = products[op] or isinstance(op.rewrite, FoundNorm)
        if op.equation.effects or (is_link and (is_late or not follows)):
            runs.append([])
            made, later = set(), set()
        if is_link or (follows and _is_reshape(op)):
            runs[-1].append(op)
            made.update(op.outputs)
        elif follows or is_late:
            later.update(op.outputs)
    return runs
