"""Orders the passes that fuse, and takes what follows a product into `gemm`'s epilogue."""

import jax.numpy as jnp

from jaxgemm._arrays.epilogue import ACTIVATIONS, EXACT_GELU, accumulator_dtype
from jaxgemm._spec.axes import Labels
from jaxgemm._spec.formats import BF16, F16, F32
from jaxgemm._transform.activations import Formula
from jaxgemm._transform.graph import Graph, Op, Value, is_private
from jaxgemm._transform.layouts import restore_layouts
from jaxgemm._transform.losses import fuse_losses
from jaxgemm._transform.mlps import Policy, fuse_mlps
from jaxgemm._transform.products import Product, Term, is_alone, open_product
from jaxgemm._transform.shared_inputs import join_products

# Only an MLP's kernels have the erf form, so elsewhere it stays in JAX's own equations.
_IN_EPILOGUES = {name: x for name, x in ACTIVATIONS.items() if name != EXACT_GELU}


def fuse(graph: Graph, policy: Policy = None) -> None:
    """Rewrites the graph and its bodies, but for a `shard_map`'s, which needs its mesh entered."""
    for op in graph.ops:
        if op.kind and op.kind != "shard_map":
            for body in op.bodies:
                fuse(body, op.params["policy"] if op.kind == "checkpoint" else policy)
    if not any(op.rewrite or op.candidate for op in graph.ops):
        return
    fuse_losses(graph)
    restore_layouts(graph)
    _fuse_epilogues(graph, activates=False)  # An MLP has the first claim on an activation.
    fuse_mlps(graph, policy)
    _fuse_epilogues(graph, activates=True)
    join_products(graph)


def _fuse_epilogues(graph: Graph, activates: bool) -> None:
    """A product moves down to the last operation that it takes in, and `prune` drops the others."""
    for op in graph.ops:
        product = None if op.rewrite else _taking_in(op) or (_activated(op) if activates else None)
        if product:
            op.rewrite, op.inputs, product.result = product, product.inputs, op.outputs[0].aval
            steps = [*product.terms, *filter(None, [product.activation])]
            if steps and not product.recipe:
                product.outcome = f"fused into gemm, with {', '.join(steps)}"
    graph.prune()


def _activated(op: Op) -> Product | None:
    """Gives a product the activation that ends in `op`, which may be computed in float32."""
    if len(op.outputs) != 1:
        return None
    formula = Formula.of(op.outputs[0], lambda _: False)
    if op not in formula.ops or len(formula.arguments) != 1:
        return None
    (source,), dtype = formula.arguments, op.outputs[0].aval.dtype
    product = open_product(source, op)
    if not product or product.activation or not source.producer or source.aval.dtype != dtype:
        return None
    inner = (formula.ops | {source.producer}) - formula.constants - {op}
    if formula.dtypes <= {dtype, accumulator_dtype(dtype)} and is_private(inner, op):
        product.activation = formula.name_in(_IN_EPILOGUES, [source])
    return product if product.activation else None


def _taking_in(op: Op) -> Product | None:
    """Adds a transposition, a cast or an addition to the product that is its operand."""
    if op.name not in ("transpose", "convert_element_type", "add"):
        return None
    result = op.outputs[0].aval
    for side, value in enumerate(op.inputs):
        if value.uses != 1 or (product := open_product(value, op)) is None:
            continue
        if op.name == "transpose":
            out = tuple(product.axes.out[axis] for axis in op.params["permutation"])
            product.axes = product.axes._replace(out=out)
            return product
        if op.name == "convert_element_type":
            return product if _narrows(product, result.dtype) else None
        free = [name for name in ("bias", "c") if name not in product.terms]
        is_same = (value.aval.shape, value.aval.dtype) == (result.shape, result.dtype)
        if is_same and free and not product.activation:
            term = _term(op.inputs[1 - side], product.axes.out)
            product.terms[free[0] if product.is_along_features(term) else free[-1]] = term
            return product
    return None


def _term(value: Value, labels: Labels) -> Term:
    """Some layers first broadcast their bias to the result's shape."""
    op = value.producer
    if not op or op.name != "broadcast_in_dim" or op.rewrite or value.aval.ndim != len(labels):
        return Term(value, labels)
    kept = tuple(labels[axis] for axis in op.params["broadcast_dimensions"])
    return Term(op.inputs[0], (*(label for label in labels if label not in kept), *kept))


def _narrows(product: Product, dtype: jnp.dtype) -> bool:
    """Not on a mesh, where the partial results that devices exchange would narrow too.

    With a recipe the product is rounded before its epilogue, which f16's range may not bear.
    """
    fits = dtype == BF16 or (dtype == F16 and not product.recipe)
    return is_alone(product.op.outputs[0]) and product.result.dtype == F32 and fits
