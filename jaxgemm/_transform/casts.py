"""The pass that moves a master weight's cast into the checkpoint that quantizes the weight.

There the cast joins the pass that quantizes. Outside, its result is kept for the backward pass.
"""

import dataclasses
from collections.abc import Sequence

from jaxgemm._transform.graph import Graph, Op, Value
from jaxgemm._transform.products import Product


def sink_casts(graph: Graph, products: Sequence[Product]) -> None:
    # An outer checkpoint comes first, so a cast can go on to an inner one.
    for op in graph.all_ops(lambda op: op.kind):
        if op.kind == "checkpoint":
            inside = set(op.bodies[0].all_ops())
            quantized = {x.parameter for x in products if x.recipe and x.op in inside}
            for position, value in enumerate(op.inputs, -len(op.inputs)):
                if value.weight and value.weight.parameter in quantized and not value.is_quantized:
                    _sink(op, position)
    graph.prune()


def _sink(op: Op, position: int) -> None:
    cast, (body,) = op.inputs[position].producer, op.bodies
    if cast and cast.name == "convert_element_type":
        (master,), narrow = cast.inputs, body.inputs[position]
        wide = Value(master.aval, uses=1, weight=master.weight)
        narrow.producer = dataclasses.replace(cast, inputs=[wide], outputs=[narrow])
        body.ops.insert(0, narrow.producer)
        op.inputs[position], body.inputs[position] = master, wide
