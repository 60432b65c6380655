"""The pass that gives each product its weight with the axes in their stored order.

The weight's gradient then comes out laid as the parameter is, and a scan saves no copy of `w.T`.
"""

from collections.abc import Iterator

import jax

from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._spec.axes import positions
from jaxgemm._transform.graph import Graph, Op
from jaxgemm._transform.products import Product


def restore_layouts(graph: Graph) -> None:
    graph.ops = [each for op in graph.ops for each in (*_restoring(op), op)]
    graph.prune()


def _restoring(op: Op) -> Iterator[Op]:
    """Skips the transposes just before a product, and yields what undoes any earlier ones."""
    if not isinstance(product := op.rewrite, Product) or product.group_sizes:
        return
    rhs, weight = product.axes.rhs, product.weight
    while (move := weight.producer) and move.name == "transpose":
        rhs = tuple(rhs[i] for i in positions(range(len(rhs)), move.params["permutation"]))
        weight = move.inputs[0]
    known = None if weight.is_quantized else weight.weight
    if known and known.view and (order := known.view.stored_order()) != sorted(order):

        def undo(w: jax.Array) -> jax.Array:
            # XLA cancels it against the user's. The lowering would look past a plain transpose.
            moved = jax.typeof(w.transpose(order))
            return jax.lax.reshape(w, moved.shape, order, out_sharding=sharding_like(moved))

        with op.context():
            (added,) = Graph(jax.make_jaxpr(undo)(weight.aval)).ops
        added.inputs, (weight,), rhs = [weight], added.outputs, tuple(rhs[i] for i in order)
        weight.weight = known._replace(view=known.view.transposed(order))
        yield added
    product.weight, product.axes = weight, product.axes._replace(rhs=rhs)
    op.inputs = product.inputs
