"""Traces a function, runs the passes over its graph in their order, and evaluates the result."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jaxgemm._layers.recording import is_recording
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._transform.casts import sink_casts
from jaxgemm._transform.chains import chain_products
from jaxgemm._transform.concatenations import separate_weights
from jaxgemm._transform.defaults import spared_weights
from jaxgemm._transform.evaluation import Evaluation
from jaxgemm._transform.finding import Found, find_products
from jaxgemm._transform.fusion import fuse
from jaxgemm._transform.graph import Graph, Op, Operand, Parameter, Weight
from jaxgemm._transform.plain import PlainProduct
from jaxgemm._transform.products import Product
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.scans import rewrite_scans
from jaxgemm._transform.selection import Selection, Where
from jaxgemm._transform.weights import find_weights


@dataclasses.dataclass
class Trace:
    """A function's graph, with its weights marked and its products described."""

    graph: Graph
    operands: Sequence[Operand]
    results: Any  # Their PyTreeDef.
    found: list[tuple[Op, Found]]

    @classmethod
    def of(
        cls,
        function: Callable[..., object],
        operands: Sequence[Operand],
        weights: Sequence[Weight | None],
    ) -> "Trace":
        """`function` sees a dense array for each quantized weight."""
        types = [x.dense_type() if isinstance(x, Quantized) else x for x in operands]
        with is_recording(True):
            jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*types)
        graph = Graph(jaxpr)
        find_weights(graph, weights)
        if separate_weights(graph):
            find_weights(graph, weights)
        return cls(graph, operands, jax.tree.structure(results), list(find_products(graph)))

    @property
    def products(self) -> list[Product]:
        return [product for _, product in self.found if isinstance(product, Product)]

    @property
    def plain_products(self) -> list[PlainProduct]:
        return [product for _, product in self.found if isinstance(product, PlainProduct)]

    def selection(self, recipe: Recipe | None, where: Where | None) -> Selection:
        return Selection(recipe, where, {} if where else spared_weights(self.graph, self.products))

    def run(
        self, selection: Selection, tangents: Collection[int] | None = None
    ) -> tuple[Any, Evaluation]:
        """A derivative rule's trace has `tangents`: the positions of any such operands."""
        selection.select(self.products, _downstream(self.graph, tangents or ()))
        selection.select_plain(self.plain_products)
        sink_casts(self.graph, self.products)
        fuse(self.graph)
        rewrite_scans(self.graph)
        if tangents is None:
            chain_products(self.graph)
        # A gradient sums across a weight's blocks, so it decodes it whatever the user does.
        reported: set[Parameter | None] | None = set() if tangents is None else None
        evaluation = Evaluation(functools.partial(_run_rule, selection), reported)
        return self.results.unflatten(evaluation.run(self.graph, self.operands)), evaluation


def _run_rule(
    selection: Selection,
    function: Callable[..., object],
    operands: Sequence[Operand],
    weights: Sequence[Weight | None],
    tangents: Collection[int] = (),
) -> tuple[Any, list[Weight | None]]:
    trace = Trace.of(function, operands, weights)
    return trace.run(selection, tangents)[0], [value.weight for value in trace.graph.outputs]


def _downstream(graph: Graph, inputs: Collection[int]) -> set[Op]:
    """The operations that depend on some of the inputs, with all that is in their bodies."""
    values = {graph.inputs[position] for position in inputs}
    ops: set[Op] = set()
    for op in graph.ops if values else ():
        if not values.isdisjoint(op.inputs):
            values.update(op.outputs)
            ops.update([op], *(body.all_ops() for body in op.bodies))
    return ops
