"""Each of `accelerate`'s passes, on a graph alone."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._transform.defaults import spared_weights
from jaxgemm._transform.finding import find_products
from jaxgemm._transform.fusion import fuse
from jaxgemm._transform.graph import Graph, Parameter, Weight
from jaxgemm._transform.view import View
from jaxgemm._transform.weights import find_weights
from tests.reference import F32

W = Parameter(("w",), (64, 128), F32)


def marked(function):
    types = (jax.ShapeDtypeStruct(shape, F32) for shape in (W.shape, (4, 64)))
    graph = Graph(jax.make_jaxpr(function)(*types))
    return graph, find_weights(graph, [Weight(W, View.of(W.shape)), None])


def test_a_graph_inlines_jit_drops_dead_code_and_passes_operands_on():
    graph, _ = marked(
        lambda w, x: (jax.jit(jnp.sin)(x), jnp.cos(x), jax.checkpoint(lambda w: w)(w))[::2]
    )
    assert [op.name for op in graph.ops] == ["sin"] and graph.outputs[1] is graph.inputs[0]


def test_a_weight_is_followed_through_moves_but_not_through_arithmetic():
    _, found = marked(lambda w, x: [2 * w.T, w.reshape(64, 2, 64)[:, 1], w[0], w + 1])
    assert [weight and weight.view.shape for weight in found] == [(128, 64), (64, 64), None, None]


def test_products_and_defaults():
    graph, _ = marked(lambda w, x: (lax.top_k(x @ w, 2), x @ x.T))
    (_, product), (_, plain) = find_products(graph)
    assert (product.extent("summed"), product.extent("free")) == (64, 128)
    assert plain.kind == "neither operand is a weight"
    assert spared_weights(graph, [product]) == {W: "a router"}


def test_fusion_leaves_one_operation():
    graph, _ = marked(lambda w, x: jax.nn.gelu((x @ w).T + 1))
    ((op, product),) = find_products(graph)
    op.rewrite = product
    fuse(graph)
    assert [op.rewrite for op in graph.ops] == [product]
    assert (list(product.terms), product.activation) == (["bias"], "gelu")
