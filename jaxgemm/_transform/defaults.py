"""The pass that finds the weights which are not quantized unless `where` asks for it.

It looks only at the function, and never at the device, so every machine computes the same thing.
"""

import collections
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxgemm._api.remat import PRODUCTS
from jaxgemm._primitives import deferred
from jaxgemm._transform.constants import counts_along
from jaxgemm._transform.graph import Graph, Op, Parameter, Value
from jaxgemm._transform.moves import MOVES
from jaxgemm._transform.products import Product

VOCABULARY, ROUTER, THIN, ADAPTER = "a vocabulary", "a router", "thin", "an adapter"
FEWEST_WORDS, MOST_EXPERTS, MOST_THIN = 16384, 1024, 32

JAX_PRODUCTS = ("dot_general", "ragged_dot_general")
_CHOICES = ("top_k", "approx_top_k", "argmax", "argmin", "sort")
_KEEP_ONE_HOT = (
    *MOVES,
    "convert_element_type",
    "mul",
    "div",
    "select_n",
    "reshard",
    "sharding_constraint",
    "pvary",
)

_Sources = dict[Value, list[Value]]


def spared_weights(graph: Graph, products: Sequence[Product]) -> dict[Parameter, str]:
    """What each such weight is."""
    sources, ops = _sources(graph), list(graph.all_ops())
    keys = (
        x for op in ops if op.name in _CHOICES for x in op.inputs[: op.params.get("num_keys", 1)]
    )
    choose = _upstream(keys, sources, stops=lambda value: _is_product(value.producer))
    # A sampled token ends the chain, and the products of a backward pass do not continue it.
    backward = set(_backward_ops(graph))
    forward = [product for product in products if product.op not in backward]
    feed_a_product = _upstream((each.x for each in forward), sources, lambda x: not _is_float(x))

    looked_up = (op.inputs[0] for op in ops if _looks_up_rows(op))
    tables = _upstream(looked_up, sources, lambda x: _is_product(x.producer) or not _is_float(x))
    spared = {table.weight.parameter: VOCABULARY for table in tables if table.weight}
    is_followed = (x for x in forward if x.is_inner or x.op.outputs[0] in feed_a_product)
    last = {product.parameter for product in forward} - {x.parameter for x in is_followed}
    for product in products:
        parameter, summed, outputs = product.parameter, *map(product.extent, ("summed", "free"))
        is_chosen_from = not product.is_inner and product.op.outputs[0] in choose
        is_last = parameter in last and product.op not in backward
        # Flax's name for a table shows it also to a method that looks up nothing in it.
        is_table = parameter.path[-1:] == ("embedding",) or _is_one_hot(product, sources)
        if is_chosen_from and not _is_at_least(outputs, MOST_EXPERTS + 1):
            spared[parameter] = ROUTER
        elif is_table or (is_last and _is_at_least(outputs, FEWEST_WORDS)):
            spared.setdefault(parameter, VOCABULARY)
        elif parameter.is_adapter:
            spared.setdefault(parameter, ADAPTER)
        elif not all(_is_at_least(size, MOST_THIN + 1) for size in (summed, outputs)):
            spared.setdefault(parameter, THIN)
    return spared


def _is_at_least(size: int, bound: int) -> bool:
    return jax.export.is_symbolic_dim(size) or size >= bound


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", int), jnp.inexact)


def _is_product(op: Op | None) -> bool:
    if op is None:
        return False
    is_ours = op.equation.primitive in (*PRODUCTS, deferred.primitive) or op.layer_call is not None
    return is_ours or op.name in (*JAX_PRODUCTS, "conv_general_dilated")


def _backward_ops(graph: Graph, is_backward: bool = False) -> Iterable[Op]:
    """What a checkpoint computes again belongs to the forward pass."""
    for op in graph.ops:
        names = str(op.names)
        own = (is_backward or "transpose(" in names) and "rematted_computation" not in names
        yield from [op] * own
        yield from (inner for body in op.bodies for inner in _backward_ops(body, own))


def _looks_up_rows(op: Op) -> bool:
    """Picking a layer's or an expert's whole matrix from a stack is no such lookup."""
    if op.name not in ("gather", "dynamic_slice") or op.outputs[0].weight:
        return False
    matrix = [axis for axis, size in enumerate(op.inputs[0].aval.shape) if size != 1][-2:]
    return any(op.params["slice_sizes"][axis] == 1 for axis in matrix)


def _is_one_hot(product: Product, sources: _Sources) -> bool:
    """Some models look up their rows as `one_hot(tokens) @ table`, maybe masked or scaled."""

    def stops(value: Value) -> bool:
        return value.producer is not None and value.producer.name not in _KEEP_ONE_HOT

    ends = (x.producer for x in _upstream([product.x], sources, stops) if x.producer)
    compared = (x for op in ends if op.name == "eq" for x in op.inputs)
    rows = product.extent("summed")
    return any(
        n == rows and counts_along(x, i) for x in compared for i, n in enumerate(x.aval.shape)
    )


def _sources(graph: Graph) -> _Sources:
    """The values that each one is computed from, also into, out of and around bodies."""
    sources: _Sources = collections.defaultdict(list)

    def link(targets: Iterable[Value], origins: Iterable[Value]) -> None:
        for target, origin in zip(targets, origins, strict=False):
            sources[target].append(origin)

    for op in graph.all_ops():
        if not op.kind and op.name != "custom_vjp_call":
            inner = (value for body in op.bodies for value in body.inputs)
            sources.update((value, list(op.inputs)) for value in (*op.outputs, *inner))
            continue
        for body in op.bodies:
            link(body.inputs, op.operands_of(body))
        for body in op.bodies if op.kind == "cond" else op.bodies[:1]:
            link(op.outputs, body.outputs)
        if op.kind in ("scan", "while"):
            link(op.bodies[0].inputs[slice(*op.loop_layout())], op.bodies[0].outputs)
    return sources


def _upstream(
    ends: Iterable[Value], sources: _Sources, stops: Callable[[Value], bool]
) -> set[Value]:
    """`ends` and all that they are computed from, up to and with each value that `stops`."""
    found, waiting = set(), list(ends)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if stops(value) else sources.get(value, ())
    return found
