"""Accelerates a function: takes its arguments into a trace, and its results and updates out."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.notes import note
from jaxgemm._api.recipes import find_recipe
from jaxgemm._primitives.deferred import examples_in
from jaxgemm._spec.formats import C64
from jaxgemm._spec.precision import is_highest
from jaxgemm._transform import nnx_graphs
from jaxgemm._transform.arguments import (
    Skeleton,
    Unchanged,
    is_array,
    is_quantized,
    parameters_among,
)
from jaxgemm._transform.defaults import JAX_PRODUCTS
from jaxgemm._transform.finding import Found
from jaxgemm._transform.grams import Gram
from jaxgemm._transform.graph import Op, Operand, Parameter, Path, Weight
from jaxgemm._transform.places import place_of
from jaxgemm._transform.plain import PlainProduct
from jaxgemm._transform.products import FUSED_WITH_LOSS, Product
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.rewriting import Trace
from jaxgemm._transform.selection import Selection, Where
from jaxgemm._transform.snapshot import has_snapshot, settings_of, snapshot, tracers_in
from jaxgemm._transform.view import View

Call = tuple[tuple[object, ...], dict[str, object]]  # With its NNX objects split.


class Options(NamedTuple):
    recipe: str | None
    where: Where | None
    positions: tuple[int, ...] = (0,)
    # Gives a parameter's path from its place in the arguments, or None if it is no parameter.
    rename: Callable[[Path], Path | None] | None = None
    expects_products: bool = True  # A model's lesser methods and layers need hold no product.
    may_decline: bool = False


class Declined(Exception):
    """A function that `may_decline` cannot be traced, or would gain nothing from it."""


@dataclasses.dataclass(frozen=True)
class _Key:
    """What `jit` needs of a call besides its arrays, compared by what that held at the time."""

    value: Hashable
    skeleton: Skeleton = dataclasses.field(compare=False)
    examples: int = 1


def accelerated(
    fn: Callable[..., object], options: Options, caches: bool = True
) -> Callable[..., Any]:
    """Unless it `caches`, it traces `fn` at each call, and compiles nothing itself."""

    def rewritten(key: _Key, arrays: list[jax.Array]) -> tuple[Skeleton, list[jax.Array]]:
        leaves = key.skeleton.leaves(arrays)
        results = _run(fn, options, key.skeleton.structure.unflatten(leaves), key.examples)
        # What comes back as it went in is neither copied by XLA nor taken from an older call.
        known = {id(leaf): _Argument(index) for index, leaf in enumerate(leaves)}
        return Skeleton.of(jax.tree.map(lambda leaf: known.get(id(leaf), leaf), results))

    rewritten.__name__ = name_of(fn)
    compiled = inlined_jit(rewritten, static_argnums=0) if caches else rewritten

    @functools.wraps(fn, updated=())
    def call(*args: object, **kwargs: object) -> object:
        with nnx_graphs.tracking_updates():
            split = nnx_graphs.split((args, kwargs))
            skeleton, arrays = Skeleton.of(split, traces_counters=True)
            with _declining(options.may_decline):
                key = _key_of(fn, skeleton) if caches else _Key(None, skeleton)
            key = dataclasses.replace(key, examples=examples_in(arrays))
            out, out_arrays = compiled(key, arrays)
            if not out.structure.num_leaves:
                raise Declined
            leaves = skeleton.leaves(arrays)
            (nodes, result), has_same_graphs = out.structure.unflatten(
                leaves[x.index]
                if isinstance(x, _Argument)
                else x
                if is_array(x)
                else copy.deepcopy(x)
                for x in out.leaves(out_arrays)
            )
            return nnx_graphs.update(nnx_graphs.splits_in(split), nodes, result, has_same_graphs)

    return call


@dataclasses.dataclass(frozen=True)
class _Argument:
    index: int


@contextlib.contextmanager
def _declining(may_decline: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if may_decline:
            raise Declined from error
        raise


def name_of(fn: object) -> str:
    return getattr(fn, "__name__", None) or getattr(
        getattr(fn, "func", fn), "__name__", type(fn).__name__
    )


def _key_of(fn: object, skeleton: Skeleton) -> _Key:
    for x in skeleton.others.values():
        if not has_snapshot(x):
            raise TypeError(
                f"An argument is a {type(x).__name__}, which is no array and cannot be compared by "
                "value. Pass what the function reads from it, or close over it if it never changes."
            )
    settings = [settings_of(x) for x in skeleton.others.values()]
    return _Key(snapshot((fn, skeleton.structure, skeleton.others, settings)), skeleton)


def traced(
    fn: Callable[..., object],
    call: Call,
    parameters: dict[int, Parameter],
    tracks: bool,
    may_decline: bool = False,
) -> tuple[Trace, list[Operand]]:
    """Also returns the call's leaves, with the form that each quantized weight is evaluated in."""
    leaves, structure = jax.tree.flatten(call, is_quantized)
    weights: list[Weight | None] = []
    for index, leaf in enumerate(leaves):
        if parameter := parameters.get(index):
            leaves[index] = Quantized.of(leaf, parameter) if parameter.is_quantized else leaf
            weights.append(Weight(parameter, View.of(parameter.shape)))
        else:
            weights += [None] * len(Skeleton.of(leaf)[1])
    skeleton, operands = Skeleton.of(leaves)

    def on_arrays(*arrays: jax.Array) -> tuple[Skeleton, list[jax.Array]]:
        split = jax.tree.unflatten(structure, skeleton.filled(arrays))
        args, kwargs = nnx_graphs.merge(split, is_inner=True if tracks else None)
        nodes, unchanged = nnx_graphs.nodes_in((args, kwargs)), Unchanged(args, kwargs)
        graphs = nnx_graphs.outline(nodes)
        held = tracers_in([fn])
        with _declining(may_decline):
            result = fn(*args, **kwargs)
            has_same_graphs = nnx_graphs.outline(nodes) == graphs
            out = Skeleton.of((nnx_graphs.split((nodes, result), tracks), has_same_graphs))
            _check_results(out[0].others.values(), skeleton.others.values())
        unchanged.check()
        if tracers_in([fn]) - held:
            raise ValueError(
                f"{name_of(fn)} stores an array on its own object, and that update would be lost. "
                "Return the array instead."
            )
        return out

    return Trace.of(on_arrays, operands, weights), leaves


def _check_results(results: Iterable[object], arguments: Iterable[object]) -> None:
    given = set(map(id, arguments))
    for x in results:
        if id(x) not in given and (not has_snapshot(x) or tracers_in(x)):
            raise TypeError(
                f"The function returns a {type(x).__name__}, which is no pytree but may hold "
                "arrays. Return the arrays, or register the class with `jax.tree_util`."
            )


def _run(fn: Callable[..., object], options: Options, call: Call, examples: int) -> object:
    parameters = parameters_among(call, options.positions, options.rename)
    trace, stand_ins = traced(fn, call, parameters, True, options.may_decline)
    recipe = None if options.recipe is None else find_recipe(options.recipe)
    selection = trace.selection(recipe, options.where)
    selection.examples = examples
    is_idle = not any(map(selection.converts, trace.products))
    is_idle = is_idle and all(map(selection.why_it_stays, trace.plain_products))
    if options.may_decline and is_idle and not any(x.is_quantized for x in parameters.values()):
        _report(name_of(fn), trace, selection, expects_products=False)
        return None
    (skeleton, results), evaluation = trace.run(selection)
    _report(name_of(fn), trace, selection, options.expects_products)

    given = jax.tree.leaves(call, is_quantized)
    originals = {parameter: (stand_ins[i], given[i]) for i, parameter in parameters.items()}

    def result(x: Operand) -> object:
        if not isinstance(x, Quantized) or x.parameter is None:
            return x
        whole, leaf = originals[x.parameter]
        is_whole = x.stored is whole.stored and x.factor is None
        is_whole &= (x.view, x.dtype) == (whole.view, whole.dtype)
        return leaf if is_whole else evaluation.dense(x, "it is a result")

    return skeleton.filled(list(map(result, results)))


def _report(name: str, trace: Trace, selection: Selection, expects_products: bool) -> None:
    is_quantizing = selection.recipe or any(x.parameter.is_quantized for x in trace.products)

    def outcome(product: Found) -> str:
        if isinstance(product, str):
            return f"left, since {product}"
        if isinstance(product, PlainProduct):
            is_moved = product.op.rewrite is not None
            return product.outcome if is_moved else f"left, since {selection.why_it_stays(product)}"
        if not selection.converts(product):
            return f"left, since {selection.refusal(product.parameter)}"
        if product in selection.small and product.outcome != FUSED_WITH_LOSS:
            return f"left, since {selection.small[product]}: {product.parameter}"
        is_spared = is_quantizing and not product.parameter.is_quantized
        reason = selection.exemption(product) if is_spared else None
        remarks = (
            product.recipe and f"in {product.recipe.name}",
            reason and f"not quantized since {reason}",
        )
        return ", ".join(
            filter(None, [f"{product.outcome}: {product.parameter}", *remarks, product.remark])
        )

    lines = [f"{_title_of(op, product)}: {outcome(product)}" for op, product in trace.found]
    found = list(filter(selection.converts, trace.products))
    count = sum(x not in selection.small or x.outcome == FUSED_WITH_LOSS for x in found)
    count += sum(x.op.rewrite is not None for x in trace.plain_products)
    if any(isinstance(x, Product) and "transpose(" in str(op.names) for op, x in trace.found):
        lines.append(
            "It takes a gradient. With that outside `accelerate`, more products convert and fuse."
        )
    note(f"accelerate({name}): {count} of {len(trace.found)} products", *lines)
    # A product that is jaxgemm's already, or that another rule hides, is no mistake in `weights=`.
    ops = trace.graph.all_ops()
    is_hidden = any(
        x.name.startswith("jaxgemm_")
        or x.layer_call
        or (x.name, x.kind) == ("custom_vjp_call", None)
        for x in ops
    )
    # Scientific code has no weights to miss, and is often tried at sizes too small to gain.
    is_scientific = any(
        isinstance(x, Gram) or is_highest(x.precision) or x.op.outputs[0].aval.dtype == C64
        for x in trace.plain_products
    )
    if expects_products and not (found or count or is_hidden or is_scientific):
        warnings.warn(
            f"accelerate found no product to convert in {name}. One operand must come from the "
            "arguments that `weights=` names, not from a closure, unless the product is a large "
            "one of float32 or complex64. `jaxgemm.explain` says more.",
            stacklevel=users_level(),
        )


def _title_of(op: Op, product: Found) -> str:
    operands: Sequence[Any] = op.equation.invars[:2]
    if isinstance(product, Product) and op.name not in JAX_PRODUCTS:
        operands = product.x, product.weight
    types = " x ".join(f"{x.aval.dtype}{list(x.aval.shape)}" for x in operands)
    return f"{types} at {place_of(op)}"
