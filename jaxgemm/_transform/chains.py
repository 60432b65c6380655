"""The pass that gives one call to all that lies between two attentions of a decoding step.

It keeps the operations that it replaces, for a derivative and for where no such call is possible.
"""

import copy
import dataclasses
from collections.abc import Iterable

import jax
from jax.extend import source_info_util

from jaxgemm._cuda import device
from jaxgemm._cuda.families.xla import chains_gain
from jaxgemm._layers.recording import is_recording
from jaxgemm._primitives.series import chained, is_on_one_device
from jaxgemm._transform.finding import Layer
from jaxgemm._transform.graph import Evaluator, Graph, Op, Operand, Value
from jaxgemm._transform.links import Run, runs_in
from jaxgemm._transform.mlps import Mlp
from jaxgemm._transform.products import Product
from jaxgemm._transform.shared_inputs import Joined

_ENTERED = ("call", "checkpoint", "cond", "jit", "scan", "while")


@dataclasses.dataclass(eq=False)
class Chained:
    """A part of the graph in two forms, between which the lowering chooses."""

    links: Graph
    apart: Graph  # It has the same inputs, and perhaps more after them.

    def __call__(self, evaluator: Evaluator, op: Op, operands: list[Operand]) -> list[Operand]:
        leaves, tree = jax.tree.flatten(operands)

        def links(*arrays: jax.Array) -> list[jax.Array]:
            given = jax.tree.unflatten(tree, arrays)
            return evaluator.run(self.links, given[: len(self.links.inputs)])

        def apart(*arrays: jax.Array) -> list[jax.Array]:
            return evaluator.run(self.apart, jax.tree.unflatten(tree, arrays))

        # An outer `accelerate` must see each product, and will chain them itself.
        return apart(*leaves) if is_recording.value else chained(links, apart, *leaves)


def chain_products(graph: Graph) -> None:
    """With no GPU here, it chains as for an H100, which `explain` and an export assume."""
    if not chains_gain(device.local_gpu() or device.H100):
        return
    for op in graph.ops:
        for body in op.bodies if op.kind in _ENTERED else ():
            chain_products(body)
    for run in list(runs_in(graph)):
        if rewrite := _chained(graph, run):
            _insert(graph, rewrite)


def _chained(graph: Graph, run: Run) -> Chained | None:
    made = {x for op in run.links for x in op.outputs}
    read = (x for op in run.links for x in op.inputs if x not in made and not _is_known(x))
    links = copy.copy(graph)
    links.ops, links.inputs, links.outputs = run.links, list(dict.fromkeys(read)), run.outputs
    inner = _downstream(graph, links.inputs)
    apart = _part(graph, run.outputs, inner)
    apart.inputs = list(dict.fromkeys(links.inputs + apart.inputs))
    settings = run.links[0].equation.ctx
    holds = (
        inner.issuperset(run.outputs)
        and _downstream(graph, run.outputs).isdisjoint(apart.inputs)
        and all(_can_move(op) and op.equation.ctx == settings for op in apart.ops)
        and all(is_on_one_device(x.aval) for x in apart.inputs + apart.outputs)
    )
    return Chained(links, apart) if holds else None


def _is_known(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.core.Tracer)


def _can_move(op: Op) -> bool:
    is_product = isinstance(op.rewrite, Product | Joined | Mlp | Layer)
    return not op.equation.effects and (is_product or not (op.rewrite or op.has_rewrites))


def _insert(graph: Graph, rewrite: Chained) -> None:
    """The chain gets copies of the operations, since others may still read their inner values."""
    apart, last = rewrite.apart, rewrite.apart.ops[-1]
    names = source_info_util.NameStack()
    whole = Op(last.equation, "chain", apart.inputs, apart.outputs, names, last.callers)
    whole.rewrite = rewrite
    graph.ops.insert(graph.ops.index(last), whole)
    originals, apart.ops = apart.ops, [dataclasses.replace(op) for op in apart.ops]
    for op in originals:
        op.outputs = [Value(x.aval, producer=op) if x in apart.outputs else x for x in op.outputs]
    for value in apart.outputs:
        value.producer = whole
    graph.ops = _in_order(graph.ops)
    graph.prune()


def _part(graph: Graph, outputs: list[Value], inner: set[Value]) -> Graph:
    """The operations that give `outputs`, from the nearest values that are not inner ones."""
    ops, inputs, waiting = set[Op](), dict[Value, None](), list(outputs)
    while waiting:
        value = waiting.pop()
        if value.producer and value in inner:
            waiting += [] if value.producer in ops else value.producer.inputs
            ops.add(value.producer)
        elif not _is_known(value):
            inputs[value] = None
    part = copy.copy(graph)
    part.ops, part.inputs, part.outputs = [x for x in graph.ops if x in ops], [*inputs], outputs
    return part


def _downstream(graph: Graph, values: Iterable[Value]) -> set[Value]:
    found = set(given := set(values))
    for op in graph.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found - given


def _in_order(ops: list[Op]) -> list[Op]:
    """The operations, with each one put off until those that it reads have run."""
    ordered: list[Op] = []
    unrun, waiting = set(ops), list[Op]()
    for op in ops:
        waiting.append(op)
        while ready := next(
            (x for x in waiting if unrun.isdisjoint(y.producer for y in x.inputs)), None
        ):
            waiting.remove(ready)
            unrun.remove(ready)
            ordered.append(ready)
    assert not waiting
    return ordered
